"""No result is lost or bent: edits, other writers, secrets, retries, and other people's files."""

import json
import math
import os

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from gpusched._model.errors import SetupError
from gpusched._model.text import Secrets
from gpusched._record import checkpoints
from gpusched._record.folder import refuse_overwriting
from gpusched._study import system_attrs
from gpusched._study.storage.opening import open_storage


def journal(path):
    return optuna.storages.JournalStorage(JournalFileBackend(str(path)))


@pytest.mark.slow
def test_a_change_that_optuna_refuses_is_refused_once_and_costs_no_trial(lab):
    source = """
    def objective(trial):
        return trial.suggest_float("x", 1, 2) + trial.suggest_categorical("c", [0, 1])
    """
    lab.run(source, "--cpu-slots", 2, "--trials", 2)
    for old, new in [("2)", "2, log=True)"), ("0, 1", "0, 1, 2"), ("_float", "_int")]:
        lab.write(source.replace(old, new))
        refused = lab.cli("resume", "--trials", 8, "--accept-changes", status=1)
        assert "give the parameter a new name" in refused.err
    lab.write(source.replace("1, 2", "1, 3") + "\n")
    lab.cli("resume", "--accept-changes")
    complete = [t for t in lab.study().trials if t.state.name == "COMPLETE"]
    assert [t.value for t in complete] == [t.params["x"] + t.params["c"] for t in complete]
    assert len(complete) == 8


def test_a_grid_has_a_limit(lab):
    source = "def objective(trial): return trial.suggest_int('a', 1, 10**9)"
    job = lab.run(source, "--sampler", "grid", "--cpu-slots", 1, status=1)
    assert "more than 100,000 points: a alone" in job.err and len(lab.study().trials) == 1


@pytest.mark.slow
def test_what_others_add_to_the_mirror_is_kept(lab):
    lab.run("def objective(t): return t.suggest_float('x', 0, 1)", "--cpu-slots", 1, "--trials", 2)
    old, mirrored = lab.folder, lab.study()
    path, name = old / "study.journal", mirrored.study_name
    mirrored.enqueue_trial({"x": 0.25})
    mirrored._storage.set_study_system_attr(0, "dashboard:note", "mine")
    flags = ["--storage", path, "--study-name", "other", "--cpu-slots", 1, "--trials", 3]
    lab.cli("run", "study.py", *flags)
    before = path.read_bytes()
    lab.cli("resume", old, "--trials", 4)
    assert path.read_bytes().startswith(before)
    first, other = (optuna.load_study(study_name=n, storage=journal(path)) for n in (name, "other"))
    assert [t.params["x"] for t in first.trials] == [t["values"][0] for t in lab.trials(old)]
    assert [t.value for t in other.trials] == [t.params["x"] for t in other.trials]
    assert (len(first.trials), len(other.trials), first.trials[2].value) == (4, 3, 0.25)


BESIDE = """
def objective(trial):
    x = trial.suggest_float("x", 1, 2, log=True)
    until("go")
    return x

def on_disk(name="study.journal"):
    backend = optuna.storages.journal.JournalFileBackend(f"run/{name}")
    return optuna.load_study(study_name=None, storage=optuna.storages.JournalStorage(backend))

def facts(study):
    return [[t.state.name, t.values, t.params] for t in study.trials], study.user_attrs

study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
linear = {"x": optuna.distributions.FloatDistribution(1, 2)}
study.add_trial(optuna.create_trial(value=7, params={"x": 1}, distributions=linear))
early = study.ask()
run = gpusched.start(study, objective, 30, cpu_slots=2, run_dir="run")
for n in range(20):
    study.enqueue_trial({"x": 1 + n / 20})
    study.set_user_attr("n", n)
    asked = study.ask() if n % 5 == 0 else None
    if asked:
        study.tell(asked, asked.suggest_float("x", 1, 2, log=True))
study.tell(early, early.suggest_int("k", 3, 3))
Path("go").touch()
run.wait()
assert facts(study) == facts(on_disk()), (facts(study), facts(on_disk()))

Path("go").unlink()
run = gpusched.start(study, objective, 2, cpu_slots=1, run_dir="run")
while study.trials[-1].state.is_finished() or not study.trials[-1].params:
    time.sleep(0.01)
on_disk().enqueue_trial({"x": 1.125})
Path("go").touch()
run.wait()
assert study.trials[-1].value == 1.125

on_disk().enqueue_trial({"x": 1.5})
study.enqueue_trial({"x": 1.75})
gpusched.optimize(study, objective, 1, cpu_slots=1, run_dir="run")
assert on_disk("study-kept-1.journal").trials[-1].system_attrs["fixed_params"] == {"x": 1.5}
assert facts(study) == facts(on_disk())
print(json.dumps(facts(study)[0]))
"""


def test_the_study_can_be_used_beside_a_run(lab):
    job = lab.python(BESIDE)
    assert [[t["state"], t["values"], t["params"]] for t in lab.trials("run")] == json.loads(
        job.out
    )
    assert "kept as study-kept-1.journal" in job.err


def test_parameters_and_settings_are_not_taken_for_secrets(lab):
    source = """
    study = optuna.create_study()
    study.enqueue_trial({"metric": "val_loss"})

    def objective(trial):
        trial.set_user_attr("seen", [trial.suggest_categorical("metric", ["val_loss"]), "s3cr3t-s3cr3t"])
        return 0

    study.optimize(objective, 2)
    print(study.trials[0].user_attrs)
    """
    env = {"MY_KEY": "val_loss", "HF_TOKEN": "s3cr3t-s3cr3t"}
    first = lab.run(source, "--cpu-slots", 1, env=env)
    stored = "".join(path.read_text() for path in lab.folder.glob("*.j*l"))
    assert "s3cr3t" not in stored and "[secret:MY_KEY]" not in stored
    lab.write(source.replace("study.optimize", "study.enqueue_trial({'y': 1}); study.optimize"))
    again = lab.cli("resume", "--trials", "+0", env=env)
    assert again.out == first.out and "The trial {'y': 1} is not queued" in again.err


@pytest.mark.parametrize(
    ("name", "value", "in_logs", "in_data"),
    [
        ("METRIC_KEY", "val_loss", True, True),
        ("MONITOR_KEY", "metrics/mAP50-95", True, True),
        ("PAD_TOKEN", "<|endoftext|>", True, True),
        ("MY_KEY", "val_accuracy", False, True),
        ("CACHE_KEY", "9f86d081884c7d65", False, False),
        ("OPENAI_KEY", "sk-proj-aB3dE9xQ7", False, False),
        ("API_KEY", "plainwords", False, False),
        ("DB_PASS", "swordfish", False, False),
        ("HF_TOKEN", "hf_abcdefgh", False, False),
    ],
)
def test_what_is_shown_of_a_variable(name, value, in_logs, in_data):
    secrets = Secrets({name: value})
    assert (secrets.hide(value) == value, secrets.hide_in_data(value) == value) == (
        in_logs,
        in_data,
    )


RETRIED = """
# For each trial and attempt, what it reports. The first attempt then dies.
CURVES = [
    [{0: 0.5, 1: 0.6, 2: 99}, {0: 0.1, 1: 0.2}],
    [{0: 0.5, 1: 0.6, 2: 99, 3: 99}, {2: 0.3}],
    [{0: 0.5, 1: 0.6, 2: 0.7}, {0: 5}],
    [{0: 99}, {}],
]

def objective(trial):
    attempt = gpusched.current().attempt
    if trial.should_prune():
        return -1
    for step, value in CURVES[trial.number][attempt].items():
        trial.report(value, step)
        if trial.should_prune() and attempt:
            raise optuna.TrialPruned
    return 0 if attempt else sys.exit(1)

def halved(trial):
    is_doomed = trial.number == 1 and not gpusched.current().attempt
    trial.report(0 if is_doomed else trial.number + 1, 1)
    if trial.should_prune():
        raise optuna.TrialPruned
    return sys.exit(1) if is_doomed else 0

for storage in [None, "sqlite:///s.db", optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("j"))]:
    study = optuna.create_study(storage=storage, pruner=optuna.pruners.ThresholdPruner(upper=1))
    study.optimize(objective, 4)
    halving = optuna.create_study(storage=storage, pruner=optuna.pruners.SuccessiveHalvingPruner(1))
    halving.optimize(halved, 2)
    print(json.dumps([[t.state.name, t.value, t.intermediate_values] for t in [*study.trials, halving.trials[1]]]))
"""


@pytest.mark.slow
def test_a_retry_is_judged_on_its_own_reports(lab):
    job = lab.run(RETRIED, "--cpu-slots", 1, "--retries", 1)
    memory, database, in_journal = map(json.loads, job.out.splitlines())
    for trial in in_journal:
        trial[2] = {step: value for step, value in trial[2].items() if not math.isnan(value)}
    expected = [
        ["COMPLETE", 0, {"0": 0.1, "1": 0.2}],
        ["COMPLETE", 0, {"0": 0.5, "1": 0.6, "2": 0.3}],
        ["PRUNED", 5, {"0": 5}],
        ["COMPLETE", 0, {}],
        ["PRUNED", 2, {"1": 2}],
    ]
    assert memory == database == in_journal == expected
    assert lab.study().trials[2].intermediate_values == {0: 5}


@pytest.mark.parametrize(
    ("last_steps", "deaths"), [([-1, -1, -1], 3), ([5, -1, 5], 3), ([5, 9, 14], 1), ([5, 9, -1], 2)]
)
def test_a_trial_that_gets_further_is_not_blamed_for_its_nodes(last_steps, deaths):
    attrs = {system_attrs.DIED: True, system_attrs.CAUSE: "interrupted"}
    line = [
        optuna.create_trial(
            state=optuna.trial.TrialState.FAIL,
            system_attrs=attrs,
            intermediate_values=dict.fromkeys(range(step + 1), 0.0),
        )
        for step in reversed(last_steps)
    ]
    assert system_attrs.deaths_without_progress(line) == deaths


@pytest.mark.slow
def test_a_trial_that_brings_its_node_down_is_not_handed_on_for_ever(lab):
    source = """
    SCHEDULER = os.getpid()

    def objective(trial):
        if trial.suggest_int("x", 0, 2) == 1:
            os.kill(SCHEDULER, signal.SIGKILL)
            time.sleep(600)
        return 0

    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"x": [0, 1, 2]}))
    """
    flags = ["--storage", "s.journal", "--study-name", "s", "--total-trials", 3, "--cpu-slots", 1]
    for _ in range(3):
        lab.run(source, *flags, status=-9)
    job = lab.start("run", "study.py", *flags)
    job.wait_to_say("all died while they ran these parameters")
    assert job.process.wait() in (0, 1)
    trials = lab.study(journal(lab.path / "s.journal")).trials
    counted = {t.params["x"]: t.state.name for t in trials if not system_attrs.was_cut_short(t)}
    assert counted == {0: "COMPLETE", 1: "FAIL", 2: "COMPLETE"}


@pytest.mark.parametrize(
    "name", ["lock", "control", "events.jsonl", "trials/0/checkpoint/model", "nodes/list"]
)
def test_a_folder_with_other_peoples_files_is_refused(tmp_path, name):
    (tmp_path / "notes.txt").write_text("no obstacle")
    refuse_overwriting(tmp_path)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine\n")
    with pytest.raises(SetupError, match="would write over it"):
        refuse_overwriting(tmp_path)


@pytest.mark.parametrize("name", ["study.journal", "lock"])
def test_a_run_leaves_the_files_in_its_folder_alone(lab, name):
    path = lab.write("mine", f"out/{name}", prelude="")
    job = lab.run("def objective(trial): return 0", "--dir", "out", "--cpu-slots", 1, status=2)
    assert "would write over it" in job.err and path.read_text() == "mine"


def test_only_the_runs_own_checkpoints_are_emptied(tmp_path):
    for name in ["mine/.partial-x/model", "0/checkpoint/model", "1/log", "2/log", "3/log"]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    for number, target in [(1, "../0/checkpoint"), (2, "../mine"), (3, "../2/checkpoint")]:
        (link := tmp_path / f"{number}/checkpoint").symlink_to(target)
        checkpoints.drop_partial(link)
        checkpoints.discard(link)
    assert (tmp_path / "mine/.partial-x/model").exists()
    assert os.listdir(tmp_path / "0/checkpoint") == []


def test_a_journals_last_line_is_kept_if_it_only_lacks_its_end(tmp_path):
    path = tmp_path / "journal"
    optuna.create_study(storage=journal(path), study_name="s").set_user_attr("last", 1)
    path.write_text(path.read_text().rstrip())
    assert optuna.load_study(study_name="s", storage=open_storage(str(path))).user_attrs
    path.write_text("{")
    with pytest.raises(SetupError, match="no Optuna journal"):
        open_storage(str(path))


@pytest.mark.skipif(not hasattr(optuna.Trial, "set_constraint"), reason="needs Optuna 5")
def test_a_retry_sets_its_own_constraints(lab):
    source = """
    def objective(trial):
        attempt = gpusched.current().attempt
        trial.set_constraint("size", 1 if attempt else -1)
        return 0 if attempt else None
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 1, "--retries", 1)
    assert lab.study().trials[0].constraints == {"size": 1}
