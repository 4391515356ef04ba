import json
import re
import signal
import sys

import pytest
from lab import wait_for

from gpusched._features.commands.sweep.appending import with_arguments
from gpusched._model.errors import SetupError

# Trial 0 is lucky in the search, and x=1 is the best on fresh seeds.
SCRIPT = """
    import argparse, random
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int)
    epochs = parser.parse_args().epochs
    Path("top.txt").write_text(str(epochs))

    def objective(trial):
        x = trial.suggest_int("x", 0, 9)
        trial.report(x, 0)
        if trial.number > 1 and trial.should_prune():
            raise optuna.TrialPruned
        value = -1 if trial.number == 0 else x + random.random() / 100
        if trial.number == 0 or value < trial.study.best_value:
            Path("model.txt").write_text(f"x={x} epochs={epochs}")
        return value

    pruner = optuna.pruners.ThresholdPruner(upper=0)
    study = optuna.create_study(storage="sqlite:///s.db", study_name=f"e{epochs}", pruner=pruner)
    for x in (5, 1):
        study.enqueue_trial({"x": x})
    study.optimize(objective, 2)
    Path("model.txt").write_text("after the search")
"""


def folders(lab, job):
    return [lab.path / path for path in re.findall(r"Folder: (.*)", job.out)]


def users_files(lab):
    return {path.name: path.read_bytes() for path in lab.path.iterdir() if path.is_file()}


@pytest.mark.slow
def test_it_trains_the_best_or_the_confirmed_winner_and_changes_nothing(lab):
    lab.run(SCRIPT, "--cpu-slots", 1, "--", "--epochs", 3)
    before = users_files(lab)
    job = lab.cli("retrain", "--", "--epochs", 30)
    (folder,) = folders(lab, job)
    assert "[I " not in job.err  # Optuna's line about the copy of the study
    assert "trial 0, the best of the search" in job.err and "Value: 5.00" in job.out
    assert (folder / "written-files/files/model.txt").read_text() == "x=5 epochs=30"
    assert "BestElsewhere" not in (folder.parents[1] / "events.jsonl").read_text()

    lab.cli("confirm", "--seeds", 2, "--cpu-slots", 2)
    job = lab.cli("retrain", "--seeds", 2)
    assert "trial 1, which confirm ranked first" in job.err
    models = [
        (folder / "written-files/files/model.txt").read_text() for folder in folders(lab, job)
    ]
    assert models == ["x=1 epochs=3"] * 2 and users_files(lab) == before


@pytest.mark.slow
def test_a_killed_retraining_goes_on_with_its_files(lab):
    source = """
        def objective(trial):
            x = trial.suggest_int("x", 0, 9)
            if sys.argv[1:] and not Path("first-half").exists():  # a checkpoint of its own
                Path("first-half").write_text(str(x))
                (gpusched.current().dir / "half").touch()
                until("never")
            Path("second-half").write_text(str(x))
            return x
        """
    lab.run(source, "--cpu-slots", 1, "--trials", 2)
    assert "has no trial 7" in lab.cli("retrain", "--trial", 7, status=2).err
    job = lab.start("retrain", "--trial", 1, "--", "long")
    lab.wait_for_file("gpusched-runs/*/retrain/trials/*/half")
    assert "retrain` is at work" in lab.cli("clean", "--yes", status=2).err
    lab.cli("control", "pause")  # it finds the retraining
    job.process.kill()
    job.finish(-signal.SIGKILL)
    wait_for(lambda: not lab.processes())
    (folder,) = folders(lab, lab.cli("resume", lab.folder / "retrain"))
    assert folder.parent.parent.name == "retrain"
    x = str(lab.trials()[1]["params"]["x"])
    assert [
        (folder / "written-files/files" / name).read_text()
        for name in ("first-half", "second-half")
    ] == [
        x,
        x,
    ]


@pytest.mark.slow
def test_a_failed_retraining_without_a_checkpoint_starts_afresh_and_loses_no_file(lab):
    source = """
        def objective(trial):
            os.mkdir(f"out-{trial.number}")
            Path(f"out-{trial.number}/model").write_text(os.environ.get("VALUE", "none"))
            return float(os.environ["VALUE"])
        """
    lab.run(source, "--cpu-slots", 1, "--trials", 1, env={"VALUE": "1"})
    lab.cli("retrain", status=1)
    (folder,) = folders(lab, lab.cli("retrain", env={"VALUE": "2"}))
    models = {path.parts[-4]: path.read_text() for path in folder.parent.rglob("model")}
    assert models == {"failed-files": "none", "written-files": "2"}


@pytest.mark.slow
def test_a_sweeps_command_gets_the_arguments_last(lab):
    train = (
        "import sys; open('out', 'w').write(' '.join(sys.argv[1:])); print('loss:', sys.argv[1])"
    )
    lab.write(train, "train.py", prelude="")
    options = "-p", "x=choice(1,5)", "--sampler", "grid", "--metric", "loss", "--direction", "max"
    lab.cli("sweep", "--cpu-slots", 1, *options, "--", sys.executable, "train.py", "{x}", "-e", 1)
    (folder,) = folders(lab, lab.cli("retrain", "--", "-e", 30))
    assert (folder / "written-files/files/out").read_text() == "5 -e 1 -e 30"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["python", "-c", "x"], ["python", "-c", "x", "-e", "a b"]),
        (["bash", "run.sh", "-c", "x"], ["bash", "run.sh", "-c", "x", "-e", "a b"]),
        (["bash", "-lc", "cd a && fit 2>&1"], ["bash", "-lc", "cd a && fit 2>&1 -e 'a b'"]),
        (["sh", "-c", 'fit "$@" | tee'], ["sh", "-c", 'fit "$@" | tee', "sh", "-e", "a b"]),
        (["bash", "-eo", "pipefail", "-c", "fit | tee log"], None),
    ],
)
def test_a_shell_line_gets_the_arguments_or_is_refused(words, expected):
    if expected is None:
        with pytest.raises(SetupError, match="no clear place"):
            with_arguments(words, ["-e", "a b"])
    else:
        assert list(with_arguments(words, ["-e", "a b"])) == expected


@pytest.mark.parametrize(
    ("body", "repeats"),
    [
        ("random.seed(0); return x + random.random()", 3),
        pytest.param("random.random(); return x", 8, marks=pytest.mark.slow),  # equal by chance
    ],
)
def test_confirm_stops_once_two_repeats_show_a_fixed_seed(lab, body, repeats):
    source = f"import random\ndef objective(trial):\n    x = trial.suggest_int('x', 0, 1); {body}"
    lab.run(source, "--cpu-slots", 1, "--sampler", "grid")
    result = json.loads(lab.cli("confirm", "--seeds", 4, "--json").out)
    assert (result["state"], result["verdict"]) == ("finished", "fixed seed")
    assert sum(len(row["values"]) for row in result["ranking"]) == repeats
    assert len(list(lab.folder.glob("confirm/trials/*"))) <= repeats + 1  # one may be cut short


@pytest.mark.slow
def test_a_set_that_draws_nothing_is_no_sign_of_a_fixed_seed(lab):
    source = """
        import random
        def objective(trial):
            return trial.suggest_int("x", 0, 1) and 1 + random.random()
        """
    lab.run(source, "--cpu-slots", 1, "--sampler", "grid")
    result = json.loads(lab.cli("confirm", "--seeds", 3, "--json").out)
    assert [len(set(row["values"])) for row in result["ranking"]] == [1, 3]
