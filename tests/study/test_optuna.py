"""Optuna's features keep their meaning on the pool."""

import itertools
import operator
import pickle
import tempfile
import time
from importlib.util import find_spec
from types import SimpleNamespace

import optuna
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optuna import pruners, samplers
from optuna.trial import TrialState

import gpusched

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def optimize(tmp_path):
    folders = (tmp_path / f"run-{count}" for count in itertools.count())

    def optimize(study, objective, n_trials, slots=1, **options):
        gpusched.optimize(
            study, objective, n_trials, cpu_slots=slots, run_dir=next(folders), **options
        )

    return optimize


# ---- the differential test ----

SAMPLERS = {
    "random": lambda: samplers.RandomSampler(seed=1),
    "tpe": lambda: samplers.TPESampler(seed=1, n_startup_trials=3),
    "tpe-group": lambda: samplers.TPESampler(
        seed=1, n_startup_trials=3, multivariate=True, group=True, constant_liar=True
    ),
    "nsgaii": lambda: samplers.NSGAIISampler(seed=1, population_size=3),
    "nsgaiii": lambda: samplers.NSGAIIISampler(seed=1, population_size=3),
    "partial": lambda: samplers.PartialFixedSampler({"root": 1}, samplers.TPESampler(seed=1)),
    "bruteforce": lambda: samplers.BruteForceSampler(seed=1),
    "qmc": lambda: samplers.QMCSampler(seed=1, independent_sampler=samplers.RandomSampler(2)),
    "cmaes": lambda: samplers.CmaEsSampler(seed=1),
    "gp": lambda: samplers.GPSampler(seed=1, n_startup_trials=6),
}
NEEDS = {"qmc": "scipy", "cmaes": "cmaes", "gp": "torch", "wilcoxon": "scipy"}
PRUNERS = {
    "none": pruners.NopPruner,
    "median": lambda: pruners.MedianPruner(n_startup_trials=1),
    "percentile": lambda: pruners.PercentilePruner(25, n_startup_trials=1),
    "halving": pruners.SuccessiveHalvingPruner,
    "hyperband": lambda: pruners.HyperbandPruner(max_resource=4, reduction_factor=2),
    "patient": lambda: pruners.PatientPruner(pruners.MedianPruner(1), patience=1),
    "threshold": lambda: pruners.ThresholdPruner(upper=4),
    "wilcoxon": lambda: pruners.WilcoxonPruner(p_threshold=0.5),
}

parameters = st.sampled_from(
    [
        ("float", 0.0, 2.0, {}),
        ("float", 0.01, 1.0, {"log": True}),
        ("float", 0.0, 1.0, {"step": 0.25}),
        ("int", 1, 5, {"step": 2}),
        ("int", 3, 3, {}),
        ("categorical", [0, 1, 2.5], {}),
    ]
)
# The value of `root` picks a branch, and each branch has its own parameters.
spaces = st.lists(st.lists(parameters, max_size=3), min_size=2, max_size=3)


def history(study):
    return [(t.state, t.params, t.values, t.intermediate_values) for t in study.trials]


def compare_with_plain_optuna(sampler, pruner, space):
    for needed in filter(None, map(NEEDS.get, (sampler, pruner))):
        if not find_spec(needed):
            pytest.skip(f"needs {needed}")

    def objective(trial):
        root = trial.suggest_int("root", 0, len(space) - 1)
        total = root + trial.suggest_float("shared", 0, 1, step=0.5)
        for index, (kind, *args, options) in enumerate(space[root]):
            if sampler != "bruteforce" or kind != "float" or "step" in options:
                # With getattr, all of this module would be sent, and Hypothesis's part cannot be.
                suggest = operator.methodcaller(
                    f"suggest_{kind}", f"p{root}{index}", *args, **options
                )
                total += suggest(trial)
        for step in range(4):
            trial.report(total + step * (total % 1 - 0.5), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return total

    plain, pooled = (
        optuna.create_study(study_name="s", sampler=SAMPLERS[sampler](), pruner=PRUNERS[pruner]())
        for _ in range(2)
    )
    plain.optimize(objective, 8)
    with tempfile.TemporaryDirectory() as folder:
        gpusched.optimize(pooled, objective, 8, cpu_slots=1, run_dir=folder)
    assert history(pooled) == history(plain)


PAIRS = [
    pytest.param(sampler, pruner, marks=[pytest.mark.frameworks] * (NEEDS.get(sampler) == "torch"))
    for sampler, pruner in zip(SAMPLERS, itertools.cycle(PRUNERS))
]


@pytest.mark.parametrize(("sampler", "pruner"), PAIRS)
def test_each_sampler_and_pruner_equals_plain_optuna(sampler, pruner):
    space = [[("float", 0.0, 2.0, {})], [("int", 1, 5, {}), ("categorical", [0, 1], {})]]
    compare_with_plain_optuna(sampler, pruner, space)


@settings(max_examples=20)
@given(
    st.sampled_from([name for name in SAMPLERS if name not in NEEDS]),
    st.sampled_from([name for name in PRUNERS if name not in NEEDS]),
    spaces,
)
@pytest.mark.slow
def test_generated_conditional_spaces_equal_plain_optuna(sampler, pruner, space):
    compare_with_plain_optuna(sampler, pruner, space)


# ---- what ask and tell alone would get wrong ----


@pytest.mark.parametrize("slots", [3, 12])
@pytest.mark.parametrize("kind", ["grid", "bruteforce"])
def test_each_point_runs_exactly_once(optimize, kind, slots):
    def objective(trial):
        a = trial.suggest_int("a", 0, 2)
        time.sleep(trial.number % 3 * 0.01)  # so that trials draw out of step
        return 10 * a + trial.suggest_int("b", 0, 2)

    grid = samplers.GridSampler({"a": [0, 1, 2], "b": [0, 1, 2]})
    study = optuna.create_study(sampler=grid if kind == "grid" else samplers.BruteForceSampler())
    optimize(study, objective, 100, slots)
    assert sorted(trial.value for trial in study.trials) == [0, 1, 2, 10, 11, 12, 20, 21, 22]


def test_stop_works_from_an_objective_and_from_a_callback(optimize):
    study = optuna.create_study()
    optimize(study, lambda trial: (trial.number == 2 and trial.study.stop()) or 0, 100)
    assert len(study.trials) == 3
    optimize(study, lambda _: 0, 100, callbacks=[optuna.study.MaxTrialsCallback(5)])
    assert len(study.trials) == 5


def test_timeout_starts_no_trial_once_it_has_passed(optimize, monkeypatch):
    study, ended = optuna.create_study(), []  # by the scheduler's clock, each trial takes 400 s
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 400 * len(ended))
    monkeypatch.setattr("gpusched._engine.scheduler.time", clock)
    optimize(study, lambda _: 0, 6, timeout=1100, callbacks=[lambda _, trial: ended.append(trial)])
    assert len(study.trials) == 3


def excess(trial):
    return [trial.user_attrs["excess"]]


def test_the_whole_interface_of_a_trial_works(optimize, tmp_path):
    store = optuna.artifacts.FileSystemArtifactStore(tmp_path)

    def objective(trial):
        for name in dir(optuna.Trial):
            getattr(trial, name, None) if name.startswith("_") else getattr(trial, name)
        x = trial.suggest_float("x", 0, 1)
        assert trial.suggest_float("x", 0, 1) == x and trial.suggest_uniform("u", 2, 2) == 2
        with pytest.raises(ValueError, match="different distribution kind"):
            trial.suggest_int("x", 0, 1)
        trial.set_user_attr("excess", x - 0.5)
        assert (trial.params, trial.user_attrs["excess"]) == ({"x": x, "u": 2}, x - 0.5)
        assert set(trial.distributions) == {"x", "u"} and trial.datetime_start
        assert trial.storage.get_trial(trial._trial_id).number == trial.number
        (path := gpusched.current().dir / "plot.txt").write_text("plot")
        optuna.artifacts.upload_artifact(artifact_store=store, file_path=path, study_or_trial=trial)
        (tmp_path / "saved").write_bytes(pickle.dumps(trial.study))
        return -x

    sampler = samplers.TPESampler(constraints_func=excess)
    study = optuna.create_study(sampler=sampler)
    for x in (0.25, 0.75):
        study.enqueue_trial({"x": x})
    optimize(study, objective, 2)
    assert study.best_params["x"] == 0.25  # the better value breaks the constraint
    (meta,) = optuna.artifacts.get_all_artifact_meta(study.trials[1], storage=study._storage)
    assert (tmp_path / meta.artifact_id).read_text() == "plot"
    saved = pickle.loads((tmp_path / "saved").read_bytes())
    assert type(saved) is optuna.Study and len(saved.trials) == 2


def test_a_callback_can_pickle_the_study_and_trip_over_a_failed_trial(optimize):
    study, saved = optuna.create_study(), []
    callbacks = [lambda study, _: saved.append(pickle.dumps(study)), lambda _, t: t.value + 1]
    optimize(study, lambda trial: 1 / trial.number, 2, callbacks=callbacks)
    assert b"gpusched._" not in saved[-1] and pickle.loads(saved[-1]).best_value == 1


@pytest.mark.parametrize("kind", ["random", "grid"])
def test_choices_may_be_objects(lab, kind):
    source = f"""
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

    CHOICES = [Scaler(1), Scaler(2), lambda: 0, Scaler]

    def objective(trial):
        choice = trial.suggest_categorical("choice", CHOICES)
        return [choice is known for known in CHOICES].index(True)

    grid = optuna.samplers.GridSampler({{"choice": CHOICES}})
    study = optuna.create_study(sampler=grid if {kind == "grid"} else optuna.samplers.RandomSampler())
    study.optimize(objective, 14)
    print(len(study.trials), all(t.state.name == "COMPLETE" for t in study.trials))
    """
    assert lab.run(source, "--cpu-slots", 2).out == f"{4 if kind == 'grid' else 14} True\n"
    assert all(isinstance(trial.params["choice"], str) for trial in lab.study().trials)


# ---- storages ----


def test_heartbeats_are_recorded_and_stale_trials_retried(optimize, tmp_path):
    retry = optuna.storages.RetryFailedTrialCallback()
    url = f"sqlite:///{tmp_path}/study.db"
    storage = optuna.storages.RDBStorage(
        url, heartbeat_interval=1, grace_period=1, failed_trial_callback=retry
    )
    study = optuna.create_study(storage=storage)
    dead = study.ask()
    x = dead.suggest_float("x", 0, 1)
    storage.record_heartbeat(dead._trial_id)
    while not storage._get_stale_trial_ids(study._study_id):
        time.sleep(0.05)

    def objective(trial):
        import sqlite3

        query, beats = "select heartbeat from trial_heartbeats where trial_id = ?", set()
        while len(beats) < 2:
            beats.update(sqlite3.connect(tmp_path / "study.db").execute(query, [trial._trial_id]))
            time.sleep(0.1)
        return trial.suggest_float("x", 0, 1)

    optimize(study, objective, 1)
    assert [(t.state, t.value) for t in study.trials] == [
        (TrialState.FAIL, None),
        (TrialState.COMPLETE, x),
    ]


@pytest.mark.slow
def test_many_slots_share_one_sqlite_file_and_no_trial_opens_it(lab):
    source = """
    import sqlalchemy

    @sqlalchemy.event.listens_for(sqlalchemy.Engine, "before_cursor_execute")
    def only_in_the_scheduler(*args):
        assert os.getpid() == SCHEDULER

    SCHEDULER = os.getpid()
    storage = optuna.storages.RDBStorage("sqlite:///s.db")
    study = optuna.create_study(storage=storage)

    def objective(trial):
        meet(trial, 32)
        assert storage.get_n_trials(study._study_id) == len(study.trials) == 32
        return trial.suggest_float("x", 0, 1)
    """
    lab.run(source, "--cpu-slots", 32, "--trials", 32)
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 32


def test_an_sqlite_database_in_memory_works(optimize):
    study = optuna.create_study(storage="sqlite:///:memory:")
    optimize(study, lambda trial: trial.suggest_int("n", 3, 3), 2)
    assert study.best_value == 3


@pytest.mark.slow
def test_postgresql_is_used_and_a_restart_is_waited_out(lab, postgres):
    source = """
    def objective(trial):
        meet(trial, 2)
        until("go")
        return trial.suggest_float("x", 0, 1)
    """
    lab.write(source)
    env = {"GPUSCHED_STORAGE": postgres.url}
    job = lab.start("run", "study.py", "--cpu-slots", 2, "--trials", 6, env=env)
    lab.wait_for_file("here-1")
    postgres.stop()
    (lab.path / "go").touch()
    job.wait_to_say("Waiting for storage")
    postgres.start()
    job.finish()
    assert [trial.state for trial in lab.study(postgres.url).trials] == [TrialState.COMPLETE] * 6
    assert postgres.password not in job.err + (lab.folder / "events.jsonl").read_text()
    assert "set GPUSCHED_STORAGE" in lab.cli("resume", status=2).err
    lab.cli("resume", env=env)


def test_trials_that_read_another_study_do_not_share_a_connection(lab, postgres):
    source = f"""
    first = optuna.create_study(storage={postgres.url!r})
    first.add_trial(optuna.create_trial(value=7))

    def objective(trial):
        meet(trial, 4)
        return max(first.best_value for _ in range(10))
    """
    lab.run(source, "--cpu-slots", 4, "--trials", 4, "--trial-timeout", 60)
    assert [trial["values"] for trial in lab.trials()] == [[7]] * 4


def test_a_trial_that_breaks_a_constraint_is_not_the_best(lab):
    source = """
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(constraints_func=lambda t: [t.number]))

    def objective(trial):
        (gpusched.current().checkpoint_dir / "model").touch()
        return -trial.number
    """
    job = lab.run(source, "--cpu-slots", 1, "--trials", 2, "--keep-checkpoints", 1)
    assert "Best: trial 0" in job.err
    assert [path.parts[-3] for path in lab.folder.glob("trials/*/checkpoint/model")] == ["0"]


def test_a_crash_before_the_first_parameter_takes_no_point_of_the_grid(lab):
    source = """
    import shutil

    def objective(trial):
        if trial.number == 0:
            shutil.rmtree(gpusched.current().dir)
            os.abort()
        return trial.suggest_int("a", 0, 2)
    """
    lab.run(source, "--cpu-slots", 1, "--sampler", "grid")
    assert sorted(trial.value for trial in lab.study().trials[1:]) == [0, 1, 2]
