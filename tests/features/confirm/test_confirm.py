import json
import random
import signal
import sys
from pathlib import Path

import numpy
import pytest
from lab import needs, wait_for

SLOTS = ("--cpu-slots", 2)


def confirm(lab, *options, **kwargs):
    return json.loads(lab.cli("confirm", "--json", *options, **kwargs).out)


def xs(result):
    return [row["params"]["x"] for row in result["ranking"]]


def files_in(folder):
    own = (
        p for p in folder.rglob("*") if p.is_file() and "confirm" not in p.relative_to(folder).parts
    )
    return {path: path.read_bytes() for path in own}


def test_a_lucky_winner_is_found_out_and_the_search_is_left_alone(lab):
    lab.run(
        """
        import random, numpy
        print("loading")
        seen = {}

        def objective(trial):
            x, here = trial.suggest_int("x", 0, 9), gpusched.current()
            if trial.number < 5:
                (here.checkpoint_dir / "model").write_text("the search's")
                Path(f"model-{trial.number}").write_text("the search's")
                return [-3, -2, -1, 0, 5][trial.number]
            for earlier in trial.study.trials:  # as in Optuna's FAQ
                if earlier.params == trial.params and earlier.value is not None:
                    return earlier.value
            assert not seen and not list(here.checkpoint_dir.iterdir())
            assert not Path(f"model-{trial.number}").exists()
            assert trial.study.best_value <= -3 and trial.study.user_attrs == {"data": "cifar"}
            seen[x] = True
            trial.report(99, 0)
            assert not trial.should_prune()
            trial.study.stop()
            print("seed", here.seed)
            (here.checkpoint_dir / "model").write_text(f"{x} {here.seed}")
            return x + 10 * random.random() + numpy.random.rand() * x / 100

        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1))
        study.set_user_attr("data", "cifar")
        for x in (3, 3, 1, 2, 0):
            study.enqueue_trial({"x": x})
        try:
            study.optimize(objective, 5, callbacks=[lambda *_: Path("after").touch()])
        except BaseException:
            Path("after").touch()
        finally:
            Path("after").touch()
        """,
        *SLOTS, "--keep-checkpoints", 1,
    )  # fmt: skip
    (lab.path / "after").unlink()
    assert "no confirmed winner" in lab.cli("best", "--confirmed", status=2).err
    before, result = files_in(lab.folder), confirm(lab)
    assert files_in(lab.folder) == before and not (lab.path / "after").exists()
    assert [(row["trial"], row["search_value"]) for row in result["ranking"]] == [
        (2, -1),
        (3, 0),
        (0, -3),
    ]
    assert (result["verdict"], result["winner"], len(set(result["seeds"]))) == (
        "clear winner",
        2,
        5,
    )
    for x, row in zip((1, 2, 3), result["ranking"], strict=True):
        assert row["values"] == [
            x + 10 * random.Random(seed).random() + numpy.random.RandomState(seed).rand() * x / 100
            for seed in result["seeds"]
        ]
        assert row["interval"][0] < row["mean"] == pytest.approx(numpy.mean(row["values"]))
        for repeat in row["repeats"]:
            assert Path(repeat["dir"], "checkpoint/model").read_text() == f"{x} {repeat['seed']}"
            assert Path(repeat["dir"], "output.log").read_text() == f"seed {repeat['seed']}\n"

    again = lab.cli("confirm", "--top", 1, "--seeds", 1)
    assert "1 of 1 repeat done before" in again.err
    assert "No verdict" in again.out and again.out.endswith("confirm/trials/5\n")
    assert json.loads(lab.cli("status", "--json").out)["confirmation"] == result
    assert result["explanation"] in lab.cli("status").out
    best, confirmed = lab.cli("best"), lab.cli("best", "--confirmed")
    assert (json.loads(best.out), json.loads(confirmed.out)) == ({"x": 3}, {"x": 1})
    assert "ranked trial 2 first" in best.err and "ranked trial 2 first" in confirmed.err


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_a_stopped_confirmation_goes_on_and_grows(lab, stop):
    lab.run(
        """
        def objective(trial):
            x, here = trial.suggest_float("x", 0, 1), gpusched.current()
            saved = here.checkpoint_dir / "seed"
            print("went on:", saved.exists() and saved.read_text() == str(here.seed), flush=True)
            if trial.number == 10_002 and not saved.exists():
                saved.write_text(str(here.seed))
                (here.dir / "waiting").touch()
                until("never")
            return x + here.seed
        """,
        "--cpu-slots", 1, "--trials", 3,
    )  # fmt: skip
    job = lab.start("confirm", "--seeds", 50)
    lab.wait_for_file("gpusched-runs/*/confirm/trials/*/waiting")
    if stop == signal.SIGINT:
        assert "under way" in lab.cli("confirm", status=2).err
    job.process.send_signal(stop)
    job.finish(130 if stop == signal.SIGINT else -stop)
    wait_for(lambda: not lab.processes())
    if stop == signal.SIGINT:
        assert "2 of 150 repeats done" in job.out and "To go on: gpusched confirm" in job.out
    result = confirm(lab, "--seeds", 2)
    starts = [log.read_text() for log in lab.folder.glob("confirm/trials/*/output.log")]
    assert sorted("went on: True" in log for log in starts) == [False] * 6 + [True]
    assert xs(result) == sorted(xs(result))
    for row in result["ranking"]:
        assert row["values"] == [row["params"]["x"] + seed for seed in result["seeds"]]


@pytest.mark.slow
def test_a_stored_study_that_the_script_counts_with_objects_and_constraints(lab):
    source = """
        import random, warnings
        warnings.simplefilter("ignore")

        def objective(trial):
            x = trial.suggest_int("x", 0, 9)
            sizes = trial.suggest_categorical("sizes", [(1,), (2, 2)])
            assert type(sizes) is tuple
            trial.set_user_attr("excess", int(x == 9 or (x == 8 and trial.number > 3)))
            return x + len(sizes) + random.random() / 2, -x

        sampler = optuna.samplers.NSGAIISampler(constraints_func=lambda t: [t.user_attrs["excess"]])
        study = optuna.create_study(
            storage="sqlite:///s.db", study_name="s", directions=["maximize"] * 2, sampler=sampler
        )
        if not study.trials:
            for x, sizes in (9, (1,)), (8, (1,)), (5, (2, 2)), (1, (1,)):
                study.enqueue_trial({"x": x, "sizes": sizes})
            study.optimize(objective, 4)
        print("after the search")
        """
    lab.run(source, *SLOTS)
    stored = (lab.path / "s.db").read_bytes()
    assert "--objective 1 (to maximize)" in lab.cli("confirm", status=2).err
    job = lab.cli(
        "confirm", "--objective", 0, "--seeds", 3, "--json", "--start-method", "forkserver"
    )
    result = json.loads(job.out)
    assert (xs(result), result["winner"]) == ([5, 1, 8], 2)
    assert 7 < result["ranking"][0]["mean"] < 7.5
    assert "Trial 1: 3 of 3 repeats broke a constraint." in result["notes"]
    assert (lab.path / "s.db").read_bytes() == stored and "after the search" not in job.err


def test_failed_repeats_and_changed_code(lab):
    source = """
        def objective(trial):
            x = trial.suggest_categorical("x", [1, 2])
            assert not (x == 1 and Path("broken").exists()), "no data"
            return x
        """
    lab.run(source, *SLOTS, "--sampler", "grid")
    (lab.path / "broken").touch()
    result = confirm(lab, "--seeds", 2)
    assert [row["mean"] for row in result["ranking"]] == [2, None] and not result["winner"]
    notes = "\n".join(result["notes"])
    assert "only 2 parameter sets" in notes and "2 of 2 repeats gave no value" in notes
    assert "no data" in notes and "--rerun-failed" in notes
    (lab.path / "broken").unlink()
    resumed = lab.cli("resume", lab.folder / "confirm", "--rerun-failed")
    assert "the script fixes its own seed" in resumed.out and "no value" not in resumed.out

    lab.write(source.replace("return x", "return x + trial.suggest_float('y', 0, 1)"))
    result = confirm(lab, "--seeds", 1, status=1)
    notes = "\n".join(result["notes"])
    assert "study.py has changed since" in notes and "the objective asks for y" in notes
    repeats = [Path(row["repeats"][0]["dir"]) for row in result["ranking"]]
    assert repeats == [lab.folder / "confirm-2/trials" / number for number in ("8", "9")]


@pytest.mark.slow
def test_the_searchs_files_stay_and_early_stopping_is_off(lab):
    lab.run(
        """
        best = float("inf")

        def objective(trial):
            global best
            x = trial.suggest_categorical("x", [3, 2, 1])
            assert not Path("private.pt").exists()
            for step in range(30):
                trial.report(x if trial.number < 3 else 100 * trial.number, step)
            names = ["private.pt", f"model-{x}.pt", *(["best.pt"] if x < best else [])]
            for name in names:
                Path(name).write_text(str(trial.number))
            best = min(best, x)
            return x

        study = optuna.create_study()
        for x in (3, 2, 1):
            study.enqueue_trial({"x": x})
        """,
        "--cpu-slots", 1, "--trials", 3, "--private", "private.pt", "--early-stop", "report",
    )  # fmt: skip
    before = {path.name: path.read_text() for path in lab.path.glob("*.pt")}
    assert before["best.pt"] == before["private.pt"] == "2"
    result = confirm(lab, "--top", 2, "--seeds", 2)
    assert {path.name: path.read_text() for path in lab.path.glob("*.pt")} == before
    assert [row["values"] for row in result["ranking"]] == [[1, 1], [2]]  # no seed matters


def test_a_sweeps_command_gets_the_seed(lab):
    train = "import random, sys; print('seed', sys.argv[2], 'loss:', int(sys.argv[1]) + random.random())"
    lab.write(train, "train.py", prelude="")
    options = "-p", "x=choice(1,5)", "--sampler", "grid", "--metric", "loss", "--direction", "max"
    lab.cli("sweep", *SLOTS, *options, "--", sys.executable, "train.py", "{x}", "{seed}")
    assert len({int(lab.log(number, "output.log").split()[1]) for number in (0, 1)}) == 2
    result = confirm(lab, "--seeds", 2)
    for x, row in zip((5, 1), result["ranking"], strict=True):
        assert row["values"] == [x + random.Random(seed).random() for seed in result["seeds"]]
        logs = [Path(repeat["dir"], "output.log").read_text() for repeat in row["repeats"]]
        assert [int(log.split()[1]) for log in logs] == result["seeds"]


@pytest.mark.slow
def test_a_library_script_is_repeated_at_the_call_of_its_best_trial_on_the_gpus(lab):
    lab.machine(2)
    lab.python(
        """
        study, seen = optuna.create_study(), []
        for epochs in (1, 100, 10):
            def objective(trial):
                assert epochs != 100 or seen == [1]  # a repeat has the earlier call's changes too
                seen.append(epochs)
                assert len(gpusched.current().gpus) == 1
                return trial.suggest_float("x", 0, 1) - epochs
            gpusched.optimize(study, objective, 1, gpus=2)
            print("trained for", epochs)
        """
    )
    job = lab.cli("confirm", "--seeds", 1, "--json")
    result = json.loads(job.out)
    assert [row["mean"] for row in result["ranking"]] == [x - 100 for x in sorted(xs(result))]
    assert "trained for 100" not in job.err and "in another call" in result["notes"][0]


@pytest.mark.slow
def test_what_cannot_be_repeated_is_refused(lab):
    def refusal(*options):
        return lab.cli("confirm", *options, status=2).err

    assert "There is no run" in refusal()
    lab.cli("queue", "-", *SLOTS, stdin="true\n")
    assert "a list of jobs" in refusal()
    lab.write(
        "method: grid\ncommand: ['true', '${args}']\nparameters: {x: {values: [1]}}",
        "s.yaml",
        prelude="",
    )
    lab.cli("sweep", "--space", "s.yaml", *SLOTS)
    assert "without a metric" in refusal()
    cell = "import gpusched, optuna; gpusched.optimize(optuna.create_study(), lambda t: 0, 1, cpu_slots=1)"
    lab.spawn(sys.executable, "-c", cell).finish()
    assert "a notebook or a prompt" in refusal()
    lab.run("def objective(trial): 1 / 0", *SLOTS, "--trials", 1, status=1)
    assert "no trial is complete" in refusal()

    lab.write("def objective(trial): Path('live').touch(); until('go'); return 0")
    job = lab.start("run", "study.py", *SLOTS, "--trials", 1, "--storage", "s.journal")
    lab.wait_for_file("live")
    assert "still going" in refusal()
    (lab.path / "go").touch()
    job.finish()
    assert "--seeds" in refusal("--seeds", 0)
    (lab.path / "s.journal").unlink()
    assert "is no longer in" in refusal()
    lab.write("sys.exit()")
    assert "ended before it came to the optimize call" in refusal()
    assert not (lab.folder / "confirm").exists()


@pytest.mark.frameworks
@needs("torch")
def test_torch_gets_the_seed_and_a_fixed_one_is_named_despite_other_noise(lab):
    lab.run(
        """
        import torch

        def objective(trial):
            assert trial.number == 0 or torch.initial_seed() == gpusched.current().seed
            torch.manual_seed(42)
            return float(torch.rand(())) + trial.number * 1e-6
        """,
        "--cpu-slots", 1, "--trials", 1,
    )  # fmt: skip
    result = confirm(lab, "--top", 1, "--seeds", 2)
    assert len(result["ranking"][0]["values"]) == 2
    assert "seeds torch itself, with 42" in result["notes"][0]


@pytest.mark.slow
def test_repeats_keep_clear_of_the_numbers_of_a_search_that_has_gone_on(lab):
    lab.run(
        """
        def objective(trial):
            if trial.number == 10_001 and not (gpusched.current().dir / 'stopped').exists():
                (gpusched.current().dir / "stopped").touch()
                until("never")
            return trial.suggest_float("x", 0, 1) + trial.number
        """,
        "--cpu-slots", 1, "--trials", 1,
    )  # fmt: skip
    job = lab.start("confirm", "--seeds", 4)
    lab.wait_for_file("gpusched-runs/*/confirm/trials/*/stopped")
    assert "confirm` is at work" in lab.cli("clean", lab.folder, "--yes", status=2).err
    assert "gpusched: 4 repeats, 1 at once, on 1 CPU slot\n" in job.err
    lab.cli("control", "stop", lab.folder / "confirm")
    assert "1 of 4 repeats done" in job.finish().out
    lab.cli("resume", "--trials", "+6")
    (row,) = confirm(lab, "--top", 1, "--seeds", 4)["ranking"]
    numbers = [int(Path(repeat["dir"]).name) for repeat in row["repeats"]]
    assert numbers[0] == 1 and sorted(numbers[1:]) == [7, 8, 9]


def test_a_repeats_number_is_never_a_trials(lab):
    lab.run(
        """
        import random
        def objective(trial):
            x, path = trial.suggest_float("x", 0, 1), Path(f"ck_{trial.number}")
            print(trial.number)
            assert not path.exists()
            path.write_text(str(x))
            return x + random.random()
        """,
        *SLOTS, "--trials", 2,
    )  # fmt: skip
    confirm(lab, "--top", 1, "--seeds", 2)
    lab.cli("resume", "--trials", "+2")
    assert all(len(row["values"]) == 2 for row in confirm(lab, "--top", 2, "--seeds", 2)["ranking"])
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 4
    numbers = [int(log.read_text()) for log in lab.folder.glob("confirm/trials/*/output.log")]
    assert sorted(numbers) == list(range(10_000, 10_000 + len(numbers))) and len(numbers) >= 4


def test_a_verdict_says_that_the_search_has_since_found_a_better_trial(lab):
    source = """
        import random
        def objective(trial):
            return random.random() / 100 - trial.suggest_int("n", 0, 9)
        study = optuna.create_study()
        for n in range(3):
            study.enqueue_trial({"n": n})
        """
    lab.run(source, "--cpu-slots", 1, "--trials", 2)
    assert confirm(lab, "--seeds", 2)["winner"] == 1
    assert "since" not in lab.cli("status").out
    lab.cli("resume", lab.folder, "--trials", "+1")
    assert "has since found trial 2, which is not compared" in lab.cli("status").out
    said = lab.cli("best").err
    assert "ranked trial 1 first" in said and "trial 2 was found since" in said
