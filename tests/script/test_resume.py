"""Resume, replay, and trouble with the storage."""

import signal
import sqlite3
import sys
from contextlib import closing

import optuna
import pytest

COUNTS = """
STORAGE = os.environ.get("STORAGE")
study = optuna.create_study(storage=STORAGE, sampler=optuna.samplers.TPESampler(seed=0))
study.enqueue_trial({"x": 0.5})

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    saved = gpusched.current().checkpoint_dir / "x"
    if saved.exists():
        return -float(saved.read_text())
    if trial.number in (2, 3):
        saved.write_text(str(x))
        meet(trial, 2)
        Path("ready").touch()
        time.sleep(600)
    return x

study.optimize(objective, n_trials=int(sys.argv[1]))
print(len(study.trials))
"""


def stop_when_ready(lab, *words, number=signal.SIGKILL, env=None):
    job = lab.start(*words, env=env)
    lab.wait_for_file("ready")
    job.process.send_signal(number)
    job.process.wait()
    (lab.path / "ready").unlink()


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("storage", [None, "sqlite:///{}/study.db"])
def test_resume_ends_with_the_total_that_was_asked_for(lab, storage, number):
    storage = storage and storage.format(lab.path)
    env = {"STORAGE": storage} if storage else {}
    lab.write(COUNTS)
    stop_when_ready(lab, "run", "study.py", "--cpu-slots", 2, "--", 8, number=number, env=env)
    before = lab.trials()
    for torn in lab.folder.glob("*.j*l"):
        with torn.open("a") as file:
            file.write('{"half a li')
    assert lab.cli("resume", env=env).out == "10\n"
    trials = lab.study(storage).trials
    assert [t.state.name for t in trials] == ["COMPLETE"] * 2 + ["FAIL"] * 2 + ["COMPLETE"] * 6
    assert [t.values for t in trials[:2]] == [t["values"] for t in before[:2]]
    assert [-t.value for t in trials[4:6]] == [t["params"]["x"] for t in before[2:]]
    assert len({t.params["x"] for t in trials}) == 8  # the seed does not replay, nor the queue
    assert lab.cli("resume", env=env).out == ""


def test_the_library_resumes_with_a_keyword_or_from_the_command_line(lab):
    call = "gpusched.optimize(study, objective, cpu_slots=2, resume=True, n_trials="
    lab.write(COUNTS.replace("study.optimize(objective, n_trials=", call))
    job = lab.spawn(sys.executable, "study.py", 5)
    lab.wait_for_file("ready")
    job.process.kill()
    job.process.wait()
    assert lab.spawn(sys.executable, "study.py", 5).finish().out == "7\n"
    assert lab.cli("resume", "--trials", 6).out == "8\n"


def test_a_script_with_several_searches_resumes_where_it_stood(lab):
    source = """
    def objective(trial):
        x = trial.suggest_categorical("x", [int, float, str])
        if trial.study.study_name == "second" and trial.number == 3 and not Path("go").exists():
            Path("ready").touch()
            time.sleep(600)
        return [int, float, str].index(x)

    first = optuna.create_study()
    first.optimize(objective, 2)
    second = optuna.create_study(study_name="second")
    second.optimize(objective, 2)
    print(len(first.trials), len(second.trials), first.trials[0].params["x"](1) is not None)
    second.enqueue_trial({"x": str})
    second.optimize(objective, 3)
    print([trial.state.name[0] for trial in second.trials], second.trials[2].params)
    """
    lab.write(source)
    stop_when_ready(lab, "run", "study.py", "--cpu-slots", 1)
    (lab.path / "go").touch()
    assert (
        lab.cli("resume").out == "2 2 True\n['C', 'C', 'C', 'F', 'C', 'C'] {'x': <class 'str'>}\n"
    )


@pytest.mark.parametrize(
    "sampler", ["GridSampler({'a': [0, 1, 2], 'b': [0, 1]})", "BruteForceSampler()"]
)
def test_a_grid_is_covered_once_across_a_kill(lab, sampler):
    source = f"""
    study = optuna.create_study(sampler=optuna.samplers.{sampler})

    def objective(trial):
        a = trial.suggest_int("a", 0, 2)
        if trial.number == 4:
            Path("ready").touch()
            time.sleep(600)
        return 10 * a + trial.suggest_int("b", 0, 1)
    """
    lab.write(source)
    stop_when_ready(lab, "run", "study.py", "--cpu-slots", 2)
    lab.cli("resume")
    values = sorted(trial.value for trial in lab.study().trials if trial.values)
    assert values == [0, 1, 10, 11, 20, 21]


def test_a_stopped_study_stays_stopped_but_its_failed_trials_can_run_again(lab):
    source = """
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if trial.number == 2:
            trial.study.stop()
        return x if trial.number != 1 else None
    """
    lab.run(source, "--cpu-slots", 1)
    lab.cli("resume")
    assert len(lab.trials()) == 3
    lab.cli("resume", "--rerun-failed")
    _, failed, _, again = lab.trials()
    assert (again["replaces"], again["values"]) == (1, [failed["params"]["x"]])


@pytest.mark.slow
def test_the_next_run_closes_dead_trials_and_leaves_a_live_workers_alone(lab):
    url = f"sqlite:///{lab.path}/study.db"
    source = """
    def objective(trial):
        Path(f"running-{trial.number}").touch()
        if trial.number < 2:
            Path("ready").touch() if trial.number else None
            until("go")
        return 0
    """
    lab.write(source)
    words = ["run", "study.py", "--storage", url, "--study-name", "s", "--cpu-slots", 1]
    live = lab.start(*words, "--trials", 1)
    lab.wait_for_file("running-0")
    stop_when_ready(lab, *words)
    lab.study(url).ask()  # a plain Optuna worker's
    assert "Marked 1 trial as failed" in lab.cli(*words, "--trials", 1).err
    states = [trial.state.name for trial in lab.study(url).trials]
    assert states == ["RUNNING", "FAIL", "RUNNING", "COMPLETE"]
    (lab.path / "go").touch()
    live.finish()


LOCKED = """
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    Path("ready").touch()
    until("go")
    trial.report(0.25, 0)
    return x
"""


@pytest.mark.parametrize("ending", ["waited out", "interrupted", "killed", "failed by another"])
@pytest.mark.slow
def test_a_locked_database_loses_no_result(lab, ending):
    url = f"sqlite:///{lab.path}/study.db?timeout=0.1"
    lab.write(LOCKED)
    job = lab.start("run", "study.py", "--storage", url, "--trials", 1, "--cpu-slots", 1)
    lab.wait_for_file("ready")
    with closing(sqlite3.connect(lab.path / "study.db")) as database:
        database.execute("BEGIN EXCLUSIVE")
        (lab.path / "go").touch()
        job.wait_to_say("Waiting for storage: OperationalError: database is locked")
        lab.wait_for_event("ResultReceived")
        if ending == "interrupted":
            job.process.send_signal(signal.SIGINT)
            assert "It is kept in the run folder" in job.finish(130).err
        elif ending != "waited out":
            job.process.kill()
            job.process.wait()
    if ending == "failed by another":
        lab.study(url).tell(0, state=optuna.trial.TrialState.FAIL)
    (lab.path / "ready").unlink()
    job.finish() if ending == "waited out" else lab.cli("resume")
    trial = lab.study(url).trials[-1]
    assert trial.value == trial.params["x"]
    assert trial.intermediate_values == {0: 0.25} or ending == "failed by another"
    assert not (lab.path / "ready").exists()  # it was not computed again


REPLAYED = """
import random, numpy

def objective(trial):
    kind = trial.suggest_categorical("kind", [abs, round])
    x = trial.suggest_float("x", 0, 1)
    print(trial.number, kind.__name__, x, random.random(), numpy.random.rand())
    trial.study.set_user_attr("touched", os.getpid())
    (gpusched.current().checkpoint_dir / "model").write_text(str(os.getpid()))
    if trial.number == 2:
        raise ValueError("a bug")
    return x

study = optuna.create_study(storage=os.environ.get("STORAGE"))
study.optimize(objective, 3)
print("the rest of the script")
"""


@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_replay_repeats_a_trial_and_changes_nothing(lab, storage):
    env = {"STORAGE": storage} if storage else {}
    source = REPLAYED.replace("[abs, round]", "['a', 'b']").replace(".__name__", "")
    lab.run(source if storage else REPLAYED, "--cpu-slots", 2, env=env)
    files = {path: path.read_bytes() for path in lab.path.rglob("*") if path.is_file()}
    assert lab.cli("replay", 1, env=env).out == lab.log(1, "output.log").splitlines(True)[-1]
    debugged = lab.cli("replay", 2, "--pdb", env=env, stdin="p trial.number + 40\nq\n", status=1)
    assert "(Pdb) 42" in debugged.out and "ValueError: a bug" in debugged.err
    assert "There is no trial 9" in lab.cli("replay", 9, status=2).err
    assert files == {path: path.read_bytes() for path in lab.path.rglob("*") if path.is_file()}
    assert lab.temporary_files() == []


def test_a_failed_trial_runs_again_with_the_objective_of_its_own_call(lab):
    source = """
    study = optuna.create_study(study_name=f"at {time.time()}")
    study.optimize(lambda trial: 1 if trial.number else None, 2)
    study.enqueue_trial({})
    study.optimize(lambda trial: 2, 1)
    print([trial.value for trial in study.trials])
    """
    lab.run(source, "--cpu-slots", 1)
    assert lab.cli("resume", "--rerun-failed").out == "[None, 1.0, 2.0, 1.0]\n"
    assert lab.cli("resume", "--trials", "+0").out == "[None, 1.0, 2.0, 1.0]\n"


KILLS_ITS_SCHEDULER = """
SCHEDULER = os.getpid()

def objective(trial):
    x = trial.suggest_int("x", 0, 3)
    if trial.number == 3:
        os.kill(SCHEDULER, signal.SIGKILL)
        time.sleep(600)
    return x
"""


@pytest.mark.slow
def test_a_loop_that_counts_trials_resumes_under_a_name_made_from_the_time(lab):
    url = f"sqlite:///{lab.path}/study.db"
    loop = f"""
study = optuna.create_study(storage={url!r}, study_name=str(time.time()))
while len(study.trials) < 4:
    study.optimize(objective, n_trials=2)
"""
    lab.run(KILLS_ITS_SCHEDULER + loop, "--cpu-slots", 1, status=-9)
    lab.cli("resume")
    assert [t.state.name for t in lab.study(url).trials] == ["COMPLETE"] * 3 + ["FAIL", "COMPLETE"]


@pytest.mark.slow
def test_a_new_run_takes_up_the_grid_point_that_a_killed_one_left(lab):
    url = f"sqlite:///{lab.path}/study.db"
    grid = "study = optuna.create_study(sampler=optuna.samplers.GridSampler({'x': range(4)}))"
    flags = ["--cpu-slots", 1, "--storage", url, "--study-name", "s"]
    lab.run(KILLS_ITS_SCHEDULER + grid, *flags, status=-9)
    killed = lab.folder
    lab.cli("run", "study.py", *flags)
    lab.cli("resume", killed)
    assert sorted(trial.value for trial in lab.study(url).trials if trial.values) == [0, 1, 2, 3]


def test_a_torn_journal_is_mended_and_a_lost_password_is_asked_for(lab):
    url = "postgresql://me:pw@db/x"
    flags = ["--cpu-slots", 1, "--trials", 4, "--storage", "s.journal", "--", f"--db={url}"]
    lab.run(KILLS_ITS_SCHEDULER + "print(sys.argv[1])", *flags, status=-9)
    with (lab.path / "s.journal").open("a") as journal:
        journal.write('{"op_code":5,"wor')
    assert "me:***@db/x lacks its password" in lab.cli("resume", status=2).err
    assert lab.cli("resume", env={"DB": url}).out == f"--db={url}\n"
    assert lab.trials()[-1]["state"] == "COMPLETE"


def test_resume_does_not_adopt_a_run_that_had_other_arguments(lab):
    source = """
    study = optuna.create_study()
    gpusched.optimize(study, lambda trial: int(sys.argv[1]), 1, cpu_slots=1, resume=True)
    print(study.best_value, len(study.trials))
    """
    assert [lab.python(source, n).out for n in (1, 2, 1)] == ["1.0 1\n", "2.0 1\n", "1.0 1\n"]
    assert len(list(lab.path.glob("gpusched-runs/*/events.jsonl"))) == 2


INDEXED_BY_NUMBER = """
import numpy as np

scores, models = np.zeros(3), []

def objective(trial):
    if trial.number == 1:
        Path("ready").touch()
        time.sleep(600)
    models.append(f"model {trial.number}")
    scores[trial.number] = value = trial.number + 1
    return value

study = optuna.create_study(direction="maximize")
study.optimize(objective, n_trials=3)
print(scores.tolist(), models[study.best_trial.number])
"""


@pytest.mark.slow
def test_a_resume_stops_if_its_new_numbers_overflow_an_array_and_its_remedy_works(lab):
    lab.write(INDEXED_BY_NUMBER)
    stop_when_ready(lab, "run", "study.py", "--cpu-slots", 1)
    for _ in range(2):
        stopped = lab.cli("resume", status=1)
        assert stopped.out == "" and "give it room for 5 items" in stopped.err
    lab.write(INDEXED_BY_NUMBER.replace("zeros(3)", "zeros(5)"))
    done = lab.cli("resume", "--rerun-failed", "--accept-changes")
    assert done.out == "[1.0, 0.0, 3.0, 0.0, 5.0] model 4\n"
