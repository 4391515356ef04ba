"""Code that is edited while a run is live, or before it is resumed."""

import sys

import pytest
from lab import needs, wait_for

ONE_SLOT = ("--cpu-slots", 1)
SWEEP = ("sweep", *ONE_SLOT, "-p", "x=uniform(0, 1)", "--metric", "loss", "--direction", "min")
# The first trial stays until the test has made its edit.
HOLD = "touch began; while [ ! -e edited ]; do sleep 0.02; done"
TRAIN = f"import os, model\nprint('loss:', model.SCORE * 1)\nos.system({HOLD!r})\n"


def values(lab):
    return [trial["values"][0] for trial in lab.trials() if trial["values"]]


def edit_during_first_trial(lab, job, name, old, new):
    lab.wait_for_file("began")
    path = lab.path / name
    before = path.read_text()
    path.write_text(before.replace(old, new))
    (lab.path / "edited").touch()
    job.wait_to_say("so the run is paused")
    assert f"{name} has changed" in job.err
    wait_for(lambda: lab.trials()[0]["attempts"][1:] or values(lab))
    return lambda: path.write_text(before)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("train.py", "* 1", "* 22"), ("model.py", "1", "22"), ("run.sh", "\n", "; echo loss: 22\n")],
)
def test_a_sweep_waits_until_an_edit_is_undone(lab, name, old, new):
    lab.write(TRAIN, "train.py", "")
    lab.write("SCORE = 1\n", "model.py", "")
    lab.write(f"{sys.executable} $(echo train).py\n", "run.sh", "")
    job = lab.start(*SWEEP, "--trials", 3, "--", "sh", "run.sh", "{x}")
    undo = edit_during_first_trial(lab, job, name, old, new)
    undo()
    job.finish()
    assert values(lab) == [1, 1, 1]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_run_takes_an_edit_only_on_its_owners_word(lab, method):
    lab.write("SCORE = 1\n", "model.py", "")
    lab.write(f"def objective(trial):\n import model\n os.system({HOLD!r})\n return model.SCORE")
    job = lab.start("run", "study.py", *ONE_SLOT, "--trials", 3, "--start-method", method)
    edit_during_first_trial(lab, job, "model.py", "1", "22")
    assert values(lab) == [1]
    lab.cli("control", "continue")
    assert "model.py has changed: trial 1 is the first" in job.finish().err
    assert values(lab) == [1, 22, 22]


def test_a_run_waits_for_a_configuration_that_its_objective_reads(lab):
    lab.write("1", "c.json", "")
    read = "score = json.loads(Path('c.json').read_text())"
    lab.write(f"def objective(trial):\n {read}\n os.system({HOLD!r})\n return score")
    job = lab.start("run", "study.py", *ONE_SLOT, "--trials", 2, "--", "--config", "c.json")
    edit_during_first_trial(lab, job, "c.json", "1", "22")()
    job.finish()
    assert values(lab) == [1, 1]


@needs("omegaconf")
@pytest.mark.frameworks
def test_a_configuration_that_hydra_loads_counts_as_code(lab):
    source = "from omegaconf import OmegaConf\nmodel = OmegaConf.load(open('model.yaml'))\n"
    lab.write(source + TRAIN.replace("os, model", "os"), "train.py", "")
    lab.write("SCORE: 1\n", "model.yaml", "")
    job = lab.start(*SWEEP, "--trials", 2, "--", sys.executable, "train.py", "{x}")
    edit_during_first_trial(lab, job, "model.yaml", "1", "22")()
    job.finish()
    assert values(lab) == [1, 1]


def test_no_pause_for_what_trials_have_inherited_or_write_themselves(lab):
    lab.write("SCORE = 100\n", "early.py", "")
    lab.write("SCORE = -1\n", "generated.py", "")
    source = """
        import early
        sys.dont_write_bytecode = True

        def objective(trial):
            for name in ("early.py", "generated.py"):
                Path(name).write_text(f"SCORE = {trial.number}")
            import generated
            return early.SCORE + generated.SCORE
    """
    lab.run(source, *ONE_SLOT, "--trials", 3)
    assert values(lab) == [100, 101, 102]


def test_a_script_may_ask_to_resume_but_not_change_its_objective_unasked(lab):
    source = "gpusched.optimize(optuna.create_study(), lambda t: {}, cpu_slots=1, {})".format
    lab.python(source(1, "n_trials=1"))
    lab.python(source(1, "n_trials=2, resume=True"))
    assert "accept_changes=True" in lab.python(source(2, "n_trials=3, resume=True"), status=1).err
    lab.python(source(2, "n_trials=3, resume=True, accept_changes=True"))
    assert values(lab) == [1, 1, 2]


def test_a_run_without_results_resumes_on_mended_code_and_keeps_its_space(lab):
    lab.write("exit 1\n", "t.sh", "")
    space = lab.write("parameters: {y: {min: 0.0, max: 1.0}}\n", "space.yaml", "")
    lab.cli(*SWEEP, "--space", space.name, "--trials", 1, "--", "sh", "t.sh", status=1)
    lab.write("echo loss: 1\n", "t.sh", "")
    space.write_text("parameters: {y: {min: 5.0, max: 6.0}}\n")
    said = lab.cli("resume", "--rerun-failed").err
    assert "space.yaml has changed: the run keeps the version that it began with." in said
    assert values(lab) == [1]
