"""What a run says about itself: its best, its warnings, its code, its budget and its ending."""

import hashlib
import json
import shutil
import subprocess
import sys

import pytest
from lab import wait_for

from gpusched._api import budget
from gpusched._model import events as ev
from gpusched._record.sources import named_in, run_by
from gpusched._record.summary import CallSummary, summarize
from gpusched._views import lines
from gpusched._views.feed import LiveSummary
from gpusched._views.panel import make_panel

ONE_SLOT = ("--cpu-slots", 1)
PLAIN = "def objective(trial):\n    return trial.suggest_float('x', 0, 1)\n"
HOLDS_TRIAL_2 = """
    def objective(trial):
        if trial.number == 2:
            Path("waiting").touch()
            until("go")
        return trial.number + 0.5
"""


def status(lab, *folder):
    return json.loads(lab.cli("status", "--json", *folder).out)


def start(directions=("minimize",), **limits):
    return ev.RunStarted(0, "s", directions, None, (), 1, "fork", {}, "host", 1, **limits)


def finished(number, *values):
    return ev.TrialFinished(number, "COMPLETE", values)


def test_the_best_is_the_studys_with_this_runs_beside_it(lab):
    source = """
        def objective(trial):
            if trial.number == 3:  # another worker, meanwhile
                code = "import optuna; s = optuna.load_study(study_name='s', storage=%r); " % URL
                code += "s.add_trial(optuna.create_trial(value=0.25))"
                subprocess.run([sys.executable, "-c", code], check=True)
            return 10.0 - trial.number

        URL = "sqlite:///s.db"
        study = optuna.create_study(study_name="s", storage=URL)
        study.add_trials([optuna.create_trial(value=1.0), optuna.create_trial(value=20.0)])
        gpusched.optimize(study, objective, 2, cpu_slots=1)
    """
    said = lab.python(source).err
    assert "Best: trial 4, 0.25, from outside this run\nThis run's best: trial 3, 7\n" in said
    assert ", the best so far" not in said
    shown = status(lab)
    assert (shown["best_trial"], shown["best"]["values"]) == (4, [0.25])
    assert shown["run_best"]["number"] == 3
    lab.cli("report")
    assert "<dt>Best</dt><dd>0.25 (trial 4)" in (lab.folder / "report.html").read_text()


def test_the_front_has_earlier_trials_but_none_that_breaks_a_constraint(lab):
    source = """
        sampler = optuna.samplers.TPESampler(constraints_func=lambda trial: [0])
        study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler)
        for values, breach in [([1, 5], 0), ([0, 99], 1)]:
            attrs = {"constraints": [breach]}
            study.add_trial(optuna.create_trial(values=values, system_attrs=attrs))
        study.optimize(lambda trial: [(2, 4), (3, 9)][trial.number - 2], n_trials=2)
        print(sorted(trial.number for trial in study.best_trials))
    """
    job = lab.run(source, *ONE_SLOT)
    assert job.out == "[0, 3]\n" and "Pareto front: 2 trials (1 of this run)" in job.err
    assert [trial["number"] for trial in status(lab)["pareto_front"]] == [0, 3]


def test_the_live_view_shows_the_studys_best_until_this_run_beats_it():
    state = LiveSummary()
    earlier = ev.BestElsewhere((0,), (ev.OtherTrial(0, (1.0,), {"x": 1}),))
    for event in (start(), earlier, finished(1, 2.0)):
        state.apply(event)
    assert make_panel(state, 0).best == ["#0 1 [this run's: #1 2] (x=1)"]
    state.apply(finished(2, 1.0))
    assert state.run.best.number == 0
    state.apply(finished(3, 0.5))
    assert make_panel(state, 0).best == ["#3 0.5"] and state.run.best.number == 3


def test_many_warnings_of_one_kind_do_not_hide_another():
    texts = ["The only one.", *(f"Trial {n} was slow." for n in range(100))]
    run = summarize([start(), *(ev.Notice(text, warning=True) for text in texts), ev.Notice("No.")])
    assert list(run.warnings) == texts
    shown = lines.warnings(run)
    assert shown[:2] == ["101 warnings:", "  The only one."] and "97 more" in shown[-1]


def test_warnings_from_before_and_after_the_search_are_kept(lab):
    source = """
        from gpusched._api.session import current_session
        current_session().warn("Early.")
        optuna.create_study().optimize(lambda trial: 1, n_trials=1)
        current_session().warn("Late.")
    """
    said = lab.run(source, *ONE_SLOT).err
    assert said.count("Warning: Early.") == said.count("Early.") == 1
    assert status(lab)["warnings"] == ["Early.", "Late."]
    assert "2 warnings:\n  Early.\n  Late.\n" in lab.cli("status").out


def test_a_run_records_its_program_and_tells_of_edits_at_resume_and_replay(lab):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *words]
        return subprocess.check_output(command, cwd=lab.path, text=True).strip()

    script = lab.write("import model\ndef objective(trial):\n    return model.SCORE\n")
    lab.write("SCORE = 1\n", "model.py", "")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    words = ["run", "study.py", "--trials", "2", "--cpu-slots", "1", "--", "--api-key"]
    lab.cli(*words, "a8f3c91b77de")
    shown = status(lab)
    assert shown["command"] == ["gpusched", *words, "[secret:API_KEY]"]
    assert (shown["commit"], shown["dirty"]) == (git("rev-parse", "HEAD"), False)
    digest = hashlib.sha256(script.read_bytes()).hexdigest()
    assert shown["files"]["study.py"] == [{"sha256": digest, "from_trial": 0}]

    lab.write("SCORE = 22\n", "model.py", "")
    assert "model.py has changed since trial 1 ran" in lab.cli("replay", 1).err
    refusal = lab.cli("resume", "--trials", "+1", status=2).err
    assert "model.py has changed" in refusal and len(lab.trials()) == 2
    lab.cli(*refusal.splitlines()[-1].split()[1:])
    shown = status(lab)
    assert shown["warnings"] == [
        "model.py has changed: trial 2 is the first to run the new version."
    ]
    assert [launch["dirty"] for launch in shown["launches"]] == [False, True]
    assert [trial["values"] for trial in shown["trials"]] == [[1], [1], [22]]
    assert "has changed" not in lab.cli("replay", 2).err


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (["python", "-u", "a b.py", "--out", "best.json"], ["a b.py", "b.py"]),
        (["python", "-m", "pkg.train"], ["pkg/train.py", "pkg/train/__main__.py"]),
        (["t", "--config=c.yaml", "--cfg", "d.toml"], ["c.yaml", "d.toml"]),
        (
            ["python", "t.py", "c.yaml", "--hparams", "h.json", "--save", "b.yaml"],
            ["t.py", "c.yaml", "h.json"],
        ),
        (["bash", "-c", "echo 1 > c.yaml; t --config c.yaml"], []),
        (["bash", "-c", "cd sub&&python t.py>made.py; sh u.sh # v.sh"], ["sub/t.py", "sub/u.sh"]),
        (["bash", "-c", "bash -c 'python t.py'"], ["t.py"]),
        (["bash", "-c", "python t.py <<E\nit's\nE"], ["t.py"]),
    ],
)
def test_the_files_that_a_command_names(command, files):
    assert list(named_in(command)) == files


def test_the_files_behind_a_shell_script(tmp_path, monkeypatch):
    files = {
        "run.sh": "# it's not unused.py\nset -e\n./inner $@\nbash run.sh\n",
        "inner": "#!/usr/bin/env bash\npython train.py --config c.yaml missing.py\n",
        "train.py": "",
        "c.yaml": "",
    }
    monkeypatch.chdir(tmp_path)
    for name, text in {**files, "unused.py": ""}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "inner").chmod(0o755)
    found = run_by(["sh", "run.sh"], str(tmp_path))
    assert sorted(found) == sorted(str(tmp_path / name) for name in files)


def test_a_resume_tells_of_an_edited_script_and_config_even_if_it_starts_no_trial(lab):
    config = lab.write("{}", "c.json", "")
    lab.run("objective = lambda trial: 1", *ONE_SLOT, "--trials", 1, "--", "--config", "c.json")
    assert "has changed" not in lab.cli("resume", "--trials", "+0").err
    config.write_text('{"lr": 1}')
    lab.write("objective = lambda trial: 2")
    said = lab.cli("resume", "--trials", "+0").err
    for name in ("study.py", "c.json"):
        assert f"{name} has changed: the results are those of the old version." in said
    said = lab.cli("resume", "--trials", "+1", "--accept-changes").err
    assert "c.json has changed: trial 1 is the first" in said


def test_a_queue_tells_of_an_edit_to_a_module_of_its_script(lab):
    lab.write("import model\nopen('model.py', 'w').write('X = 22')\n", "t.py", "")
    lab.write("X = 1\n", "model.py", "")
    lab.cli("queue", "-", *ONE_SLOT, stdin=f"{sys.executable} t.py\n" * 2)
    changed = "model.py has changed: trial 1 is the first to run the new version."
    assert status(lab)["warnings"] == [changed]


def test_a_grid_is_pruned_only_if_that_was_asked_for(lab):
    source = """
        def objective(trial):
            x = trial.suggest_int("x", 0, 7)
            trial.report(trial.number, 0)
            if trial.should_prune():
                raise optuna.TrialPruned
            return x
    """
    said = lab.run(source, *ONE_SLOT, "--sampler", "grid").err
    assert "sampler BruteForceSampler (a grid), pruner none" in said and ": 8 complete." in said
    said = lab.run(source, *ONE_SLOT, "--sampler", "grid", "--pruner", "median").err
    assert "pruner MedianPruner" in said and "5 complete, 3 pruned" in said


def test_resume_adds_to_the_budget_and_says_when_it_is_spent(lab):
    lab.run(PLAIN, *ONE_SLOT, "--trials", 2)
    assert "already spent" not in lab.cli("resume", "--trials", "+3").err
    assert len(lab.trials()) == 5
    said = lab.cli("resume", "--timeout", "1h").err
    assert "budget of 5 trials is already spent. For more: gpusched resume --trials +N" in said
    assert "--trials '+x'" in lab.cli("resume", "--trials", "+x", status=2).err


@pytest.mark.parametrize(
    ("before", "more", "after"),
    [
        ((10, None, None), {"n_trials": 20}, (30, None, None)),
        ((50, None, None), {"total_trials": 20}, (70, None, None)),
        ((None, None, 60), {"n_trials": 20}, (30, None, 60)),
        ((None, 40, None), {"n_trials": 20}, (None, 60, None)),
        ((None, 12, None), {"total_trials": 20}, (None, 35, None)),
        ((10, None, 60), {"timeout": 30}, (10, None, 130)),
    ],
)
def test_an_increment_adds_to_the_limit_or_to_what_was_used(before, more, after):
    limits = dict(zip(("n_trials", "total_trials", "timeout"), before, strict=True))
    call = CallSummary(start(), new_trials=10, elapsed=100)
    assert tuple(budget.raised(limits, more, call, study_size=15).values()) == after


@pytest.mark.parametrize(
    ("limits", "way"),
    [
        ({"timeout": 60}, "gpusched resume --timeout +1h"),
        ({"total_trials": 15}, "gpusched resume --total-trials +N"),
        ({"n_trials": 11, "timeout": 101}, ""),
    ],
)
def test_each_spent_limit_is_named(limits, way):
    call = CallSummary(start(**limits), new_trials=10, elapsed=100)
    assert budget.why_none_started(call, 15, True).partition("For more: ")[2] == way


def test_a_script_that_catches_its_refusal_exits_with_2(lab):
    ending = "try: optuna.create_study().optimize(objective, timeout='soon')\nexcept: pass"
    assert "timeout='soon'" in lab.run(PLAIN + ending, *ONE_SLOT, status=2).err


@pytest.mark.parametrize(
    ("order", "loop"),
    [
        ("stop", "while len(study.trials) < 6:\n    study.optimize(objective, n_trials=2)"),
        ("finish", "for _ in range(3):\n    optuna.create_study().optimize(objective, n_trials=2)"),
        (
            "stop",
            "while len(study.trials) < 6:\n    try: study.optimize(objective, n_trials=2)\n"
            "    except: pass",
        ),
    ],
)
def test_the_owners_stop_ends_a_loop_of_calls(lab, order, loop):
    lab.write(
        "def objective(trial):\n"
        "    with open('started', 'a') as file: file.write('x')\n"
        "    if Path('started').read_text() == 'xxx': until('go')\n"
        "    return 1\n"
        f"study = optuna.create_study()\n{loop}\nprint('end')"
    )
    job, started = lab.start("run", "study.py", *ONE_SLOT, "--dir", "run"), lab.path / "started"
    wait_for(lambda: started.exists() and started.read_text() == "xxx")
    lab.cli("control", order, "run")
    (lab.path / "go").touch()
    assert "stopped by its owner" in job.finish().err and started.read_text() == "xxx"
    assert lab.cli("resume", "run").out == "end\n" and len(started.read_text()) >= 6


def test_a_run_whose_folder_is_moved_stops_and_can_be_resumed_there(lab):
    lab.write(HOLDS_TRIAL_2)
    job = lab.start("run", "study.py", *ONE_SLOT, "--trials", 4, "--dir", "run")
    lab.wait_for_file("waiting")
    (lab.path / "run").rename(lab.path / "moved")
    said = job.finish(1).err
    assert (
        f"was moved to {lab.path / 'moved'}" in said and "To resume: gpusched resume moved" in said
    )
    (lab.path / "go").touch()
    assert ": 4 complete." in lab.cli("resume", "moved").err


def test_a_run_whose_folder_is_removed_prints_its_results(lab):
    lab.write(HOLDS_TRIAL_2)
    job = lab.start("run", "study.py", *ONE_SLOT, "--trials", 3, "--dir", "run", "--quiet")
    lab.wait_for_file("waiting")
    shutil.rmtree(lab.path / "run")
    (lab.path / "go").touch()  # so the run may end before its next look at the folder
    said = job.finish(1).err
    assert "was removed" in said and "Best: trial 0, 0.5" in said and "Trial 1 finished" in said
    assert "To resume" not in said and "a view" not in said
