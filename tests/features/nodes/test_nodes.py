"""One study on several nodes. A node is a process here, in a pid namespace if it is to be far."""

import sys
import time
from collections import Counter

import optuna
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import wait_for
from nodes import FAR, Nodes

from gpusched._study.nodes.lease import BEATS_PER_LEASE, Silences

cluster = pytest.mark.cluster
BOTH = ["journal", pytest.param("postgres", marks=cluster)]
BOTH_SLOW = [pytest.param(kind, marks=cluster) for kind in ("journal", "postgres")]


@pytest.fixture
def nodes(lab, request):
    kind = getattr(request, "param", "journal")
    if kind == "postgres":
        return Nodes(lab, request.getfixturevalue("postgres").url.replace("+psycopg2", ""))
    return Nodes(lab, "study.journal")


def on(kinds):
    return pytest.mark.parametrize("nodes", kinds, indirect=True)


def together(count):
    """A script's top that lets no node go on before all have come so far."""
    return f"""
Path(f"up-{{NODE}}").touch()
while len(list(Path().glob("up-*"))) < {count}:
    time.sleep(0.001)
"""


# No node gets past its first trial before each has one.
ALL_TAKE_PART = """
def take_part(count):
    Path(f"in-{NODE}").touch()
    while len(list(Path().glob("in-*"))) < count:
        time.sleep(0.01)
"""


@on(BOTH)
def test_nodes_that_start_at_once_make_one_study_of_the_total(nodes):
    source = """
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=99))
study.enqueue_trial({"x": 0.5})  # on each node, and wanted once

def objective(trial):
    take_part(3)
    trial.set_user_attr("node", NODE)
    return trial.suggest_float("x", 0, 1)
"""
    nodes.write("import optuna.storages._rdb.models\n" + together(3) + ALL_TAKE_PART + source)
    jobs = [nodes.start(name, "--total-trials", 40, "--cpu-slots", 3) for name in "abc"]
    for job in jobs:
        assert "The study has 40 trials from all its runs" in job.finish().err
    trials = nodes.trials()
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * 40
    assert len({trial.params["x"] for trial in trials}) == 40
    assert {trial.user_attrs["node"] for trial in trials} == set("abc")


@cluster
@on(BOTH_SLOW)
def test_the_last_trials_of_many_small_totals_are_never_one_too_many(nodes):
    source = """
for total in range(1, 45, 3):
    while len(list(Path().glob(f"done-{total - 3}-*"))) < 4 and total > 1:
        time.sleep(0.001)
    gpusched.optimize(study, lambda trial: 0, total_trials=total)
    assert len(study.trials) >= total
    Path(f"done-{total}-{NODE}").touch()
    assert len(study.trials) == total or len(list(Path().glob(f"done-{total}-*"))) == 4
"""
    nodes.write("study = optuna.create_study()" + together(4) + source)
    for job in [nodes.start(name, "--cpu-slots", 2, "--quiet") for name in "abcd"]:
        job.finish()
    assert [trial.state.name for trial in nodes.trials()] == ["COMPLETE"] * 43


def test_a_late_node_catches_up_with_the_scripts_next_call(nodes):
    source = """
study = optuna.create_study()
gpusched.optimize(study, lambda trial: 0, total_trials=1)
gpusched.optimize(study, lambda trial: meet(trial, 2) or 0, total_trials=3)
"""
    nodes.write(source)
    early = nodes.start("a", "--cpu-slots", 1)
    nodes.lab.wait_for_file("here-1")
    nodes.start("b", "--cpu-slots", 1).finish()
    early.finish()
    assert len(nodes.trials()) == 3


def test_a_node_alone_equals_plain_optuna_and_a_later_one_draws_other_points(nodes):
    nodes.write("objective = lambda trial: trial.suggest_float('x', 0, 1)")
    for name, total in [("a", 12), ("b", 16)]:
        flags = ["--seed", 3, "--sampler", "random", "--cpu-slots", 1, "--total-trials", total]
        nodes.start(name, *flags).finish()
    plain = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=3))
    plain.optimize(lambda trial: trial.suggest_float("x", 0, 1), 12)
    values = [trial.value for trial in nodes.trials()]
    assert values[:12] == [trial.value for trial in plain.trials]
    assert len(set(values)) == 16


@cluster
@on(BOTH_SLOW)
@pytest.mark.parametrize(
    "sampler",
    ["GridSampler({'a': range(6), 'b': range(5)})", "BruteForceSampler(seed=0)"],
    ids=["grid", "brute-force"],
)
def test_a_grid_is_covered_once_though_a_node_dies(nodes, sampler):
    source = f"""
study = optuna.create_study(sampler=optuna.samplers.{sampler})

def objective(trial):
    value = 10 * trial.suggest_int("a", 0, 5) + trial.suggest_int("b", 0, 4)
    take_part(3)
    if NODE == "a":
        Path("ready").touch()
        time.sleep(600)
    return value
"""
    nodes.write(together(3) + ALL_TAKE_PART + source)
    doomed, *others = [nodes.start(name, "--cpu-slots", 2, "--lease", 5) for name in "abc"]
    nodes.lab.wait_for_file("ready")
    doomed.process.kill()
    for job in others:
        job.finish()
    values = sorted(trial.value for trial in nodes.trials() if trial.values)
    assert values == [10 * a + b for a in range(6) for b in range(5)]


@cluster
def test_a_quasi_random_sequence_is_shared_out(nodes):
    pytest.importorskip("scipy")
    source = "def objective(trial):\n    take_part(3)\n    return trial.suggest_float('x', 0, 1)"
    nodes.write(ALL_TAKE_PART + source)
    flags = ["--sampler", "qmc", "--seed", 0, "--total-trials", 90, "--cpu-slots", 2]
    for job in [nodes.start(name, *flags) for name in "abc"]:
        job.finish()
    assert len({trial.value for trial in nodes.trials()}) == 90


@cluster
def test_a_sweep_and_the_library_join_as_well(lab, nodes):
    command = "touch in-$NODE; until [ -e in-a -a -e in-b ]; do sleep 0.01; done; echo v={a}{b}"
    words = [
        *["sweep", "--storage", nodes.storage, "--study-name", "s", "--cpu-slots", 2],
        *["-p", "a=int(1,4)", "-p", "b=int(1,3)", "--sampler", "grid", "--direction", "min"],
        *["--metric", "v", "--", "sh", "-c", command],
    ]
    for job in [lab.start(*words, env={"NODE": name}) for name in "ab"]:
        job.finish()
    assert sorted(t.value for t in nodes.trials()) == [
        10 * a + b for a in range(1, 5) for b in range(1, 4)
    ]
    source = """
journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.journal"))
study = optuna.load_study(study_name="s", storage=journal, sampler=optuna.samplers.RandomSampler(0))
objective = lambda trial: take_part(4) or trial.suggest_float("x", 0, 1)
gpusched.optimize(study, objective, total_trials=30, cpu_slots=2)
"""
    nodes.write(ALL_TAKE_PART + source)
    for job in [lab.spawn(sys.executable, "study.py", env={"NODE": name}) for name in "cd"]:
        job.finish()
    assert len({trial.value for trial in nodes.trials()}) == len(nodes.trials()) == 30


# Node a's trials save a checkpoint and wait. Whoever finds one returns what it holds.
SAVES = """
import random

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    saved = gpusched.current().checkpoint_dir / "x"
    trial.set_user_attr("random", trial.user_attrs.get("random", []) + [random.random()])
    if saved.exists():
        return -float(saved.read_text())
    if NODE == "a":
        saved.write_text(str(x))
        with open(f"returned-{trial.number}", "w") as note:  # later, a frozen node would hold it up
            meet(trial, 2)
            Path("ready").touch()
            until("go")
            note.write("yes")
    return x
"""
STAYS = "This node stays in case another one dies"


def begin_on_a(nodes, *flags, **keywords):
    nodes.write(SAVES)
    job = nodes.start("a", "--total-trials", 6, "--cpu-slots", 2, *flags, **keywords)
    nodes.lab.wait_for_file("ready")
    return job


def join_as(nodes, name, *flags, **keywords):
    job = nodes.start(name, "--total-trials", 6, "--cpu-slots", 2, *flags, **keywords)
    job.wait_to_say(STAYS)
    return job


def assert_taken_over_once(nodes):
    trials = nodes.trials()
    assert [t.state.name for t in trials] == ["FAIL"] * 2 + ["COMPLETE"] * 6
    again = sorted(trials[6:], key=lambda trial: trial.system_attrs["gpusched:replaces"])
    for old, new in zip(trials[:2], again, strict=True):
        assert (new.params, new.value) == (old.params, -old.params["x"])
        assert new.user_attrs["random"] == old.user_attrs["random"] * 2  # the same seeds


@on(BOTH)
@pytest.mark.slow
def test_a_killed_nodes_trials_run_again_on_nodes_that_had_nothing_left_to_do(nodes):
    doomed = begin_on_a(nodes)
    others = [join_as(nodes, name) for name in "bc"]
    doomed.process.kill()
    assert sum(job.finish().err.count("takes over trial") for job in others) == 2
    assert_taken_over_once(nodes)
    nodes.lab.cli("resume", nodes.folder("a"), env=nodes.env("a"))
    assert_taken_over_once(nodes)


@cluster
def test_a_node_that_leaves_hands_its_trials_to_one_that_comes_later(nodes):
    leaver = begin_on_a(nodes)
    leaver.process.terminate()
    leaver.finish(143)
    nodes.start("b", "--total-trials", 6, "--cpu-slots", 2).finish()
    trials = nodes.trials()
    assert [t.state.name for t in trials] == ["FAIL"] * 2 + ["COMPLETE"] * 6
    assert [t.value for t in trials[2:4]] == [-t.params["x"] for t in trials[:2]]


@cluster
@pytest.mark.skipif(optuna.__version__ < "4.3", reason="a journal's lock never expires")
def test_a_node_that_dies_in_the_middle_of_a_line_leaves_the_journal_usable(nodes):
    doomed = begin_on_a(nodes)
    other = join_as(nodes, "b")
    journal = nodes.lab.path / nodes.storage
    optuna.storages.journal.JournalFileSymlinkLock(str(journal)).acquire()
    with journal.open("a") as file:
        file.write('{"op_code":5,"wor')
    doomed.process.kill()
    other.finish()
    assert_taken_over_once(nodes)


@FAR
@cluster
@pytest.mark.parametrize("sampler", ["RandomSampler()", "GridSampler({'x': [0, 1, 2]})"])
def test_a_node_that_was_frozen_in_its_turn_adds_no_trial_to_the_total(nodes, sampler):
    source = f"""
study = optuna.create_study(sampler=optuna.samplers.{sampler})
objective = lambda trial: trial.suggest_int("x", 0, 2)
create = study._storage.create_new_trial

def freeze_and_create(*args):
    Path("ready").touch()
    until("go")
    return create(*args)

if NODE == "a":
    study._storage.create_new_trial = freeze_and_create
"""
    nodes.write(source)
    flags = ["--cpu-slots", 1, "--lease", 3, *["--total-trials", 3] * ("Grid" not in sampler)]
    frozen = nodes.start("a", *flags, far=True)
    nodes.lab.wait_for_file("ready")
    scheduler = freeze(frozen)
    nodes.start("b", *flags).finish()
    (nodes.lab.path / "go").touch()
    scheduler.resume()
    frozen.finish()
    nodes.lab.cli("resume", nodes.folder("a"), env=nodes.env("a"))
    assert [trial.state.name for trial in nodes.trials()] == ["COMPLETE"] * 3 + ["FAIL"]


def freeze(job):
    (scheduler,) = psutil.Process(job.process.pid).children()
    scheduler.suspend()
    return scheduler


def beats(nodes, count):
    """Returns once each node that holds a lease has renewed it so many times."""
    seen, read_leases = set(), nodes.lease_reader()

    def enough():
        leases = read_leases()
        seen.update((node, lease["beat"]) for node, lease in leases.items())
        counts = Counter(node for node, _ in seen)
        return all(counts[node] > count for node in leases)

    wait_for(enough)


@FAR
@on(BOTH)
@pytest.mark.slow
def test_a_far_node_is_left_alone_until_its_lease_runs_out(nodes):
    doomed = begin_on_a(nodes, "--lease", 3, far=True)
    other = join_as(nodes, "b", "--lease", 3, far=True)
    beats(nodes, BEATS_PER_LEASE + 2)
    assert [t.state.name for t in nodes.trials()] == ["RUNNING"] * 2 + ["COMPLETE"] * 4
    doomed.process.kill()
    other.finish()
    assert_taken_over_once(nodes)


@FAR
@cluster
@on(BOTH_SLOW)
@pytest.mark.parametrize("meanwhile", ["has finished", "still runs"])
def test_a_frozen_node_that_comes_back_doubles_no_result(nodes, meanwhile):
    frozen = begin_on_a(nodes, "--lease", 3, far=True)
    other = join_as(nodes, "b", "--lease", 3)
    scheduler = freeze(frozen)
    other.finish()
    if meanwhile == "has finished":
        (nodes.lab.path / "go").touch()
        wait_for(lambda: [f.read_text() for f in nodes.lab.path.glob("returned-*")] == ["yes"] * 2)
    scheduler.resume()
    frozen.finish()
    assert_taken_over_once(nodes)
    nodes.lab.cli("resume", nodes.folder("a"), env=nodes.env("a"))
    assert_taken_over_once(nodes)


@FAR
@cluster
@on(["postgres"])
@pytest.mark.parametrize("outage", ["restart", "hang"])
def test_an_outage_longer_than_the_lease_makes_no_node_look_dead(nodes, postgres, outage):
    busy = begin_on_a(nodes, "--lease", 3, far=True)
    other = join_as(nodes, "b", "--lease", 3, far=True)
    with postgres.stopped() if outage == "restart" else postgres.frozen():
        time.sleep(7)  # the outage's length, not a wait for anything
    beats(nodes, BEATS_PER_LEASE + 2)
    (nodes.lab.path / "go").touch()
    busy.finish(), other.finish()
    assert [trial.state.name for trial in nodes.trials()] == ["COMPLETE"] * 6


@cluster
@on(["postgres"])
def test_a_late_heartbeat_does_not_fail_a_trial_whose_node_has_its_lease(lab, nodes, postgres):
    source = f"""
storage = optuna.storages.RDBStorage(
    {postgres.url!r}, heartbeat_interval=600 if NODE == "a" else 1, grace_period=1
)
study = optuna.create_study(storage=storage, study_name="s", load_if_exists=True)
while NODE == "b" and len(storage._get_stale_trial_ids(study._study_id)) < 2:
    time.sleep(0.05)
"""
    nodes.write(SAVES + source)
    words = ["run", "study.py", "--total-trials", 6, "--cpu-slots", 2]
    busy = lab.start(*words, env={"NODE": "a"})
    lab.wait_for_file("ready")
    other = lab.start(*words, env={"NODE": "b"})
    other.wait_to_say(STAYS)
    (lab.path / "go").touch()
    busy.finish(), other.finish()
    assert [trial.state.name for trial in nodes.trials()] == ["COMPLETE"] * 6


@cluster
@on(["postgres"])
def test_the_total_is_exact_across_restarts_of_the_database(nodes, postgres):
    source = """
def objective(trial):
    take_part(3)
    trial.report(trial.suggest_float("x", 0, 1), 0)
    Path(f"ran-{trial.number}").touch()
    return trial.params["x"]
"""
    nodes.write(ALL_TAKE_PART + source)
    jobs = [nodes.start(name, "--total-trials", 90, "--cpu-slots", 2) for name in "abc"]
    for number in (15, 40, 65):
        wait_for(lambda: len(list(nodes.lab.path.glob("ran-*"))) > number)  # noqa: B023
        with postgres.stopped():
            pass
    for job in jobs:
        job.finish()
    done = [trial for trial in nodes.trials() if trial.state.name == "COMPLETE"]
    assert len(done) == 90 and all(t.intermediate_values == {0: t.value} for t in done)
    assert all(trial.state.is_finished() for trial in nodes.trials())


def test_a_call_is_tried_again_after_optuna_has_reused_a_lost_connection(lab):
    source = """
from sqlalchemy.exc import PendingRollbackError

storage = optuna.storages.RDBStorage("sqlite:///s.db")
study = optuna.create_study(storage=storage)
create, errors = storage._create_new_trial, [PendingRollbackError("Can't reconnect")]

def fail_once(*args, **kwargs):
    if errors:
        raise optuna.exceptions.StorageInternalError("during the commit") from errors.pop()
    return create(*args, **kwargs)

storage._create_new_trial = fail_once
study.optimize(lambda trial: 0, 2)
"""
    job = lab.run(source, "--cpu-slots", 2)
    assert "Waiting for storage: PendingRollbackError" in job.err and "2 complete" in job.err


def test_a_run_that_is_alone_keeps_to_its_total_on_each_storage(lab):
    source = """
from optuna.storages.journal import JournalFileBackend
for storage in [None, "sqlite:///s.db", optuna.storages.JournalStorage(JournalFileBackend("j"))]:
    study = optuna.create_study(storage=storage, sampler=optuna.samplers.BruteForceSampler())
    study.enqueue_trial({"x": 1})
    study.optimize(lambda trial: trial.suggest_int("x", 0, 5))
    assert len(study.trials) == 2
"""
    assert "2 complete" in lab.run(source, "--total-trials", 2).err


@pytest.mark.slow
def test_a_second_node_on_sqlite_is_refused_with_the_reason(lab):
    nodes = Nodes(lab, "sqlite:///study.db")
    first = begin_on_a(nodes)
    refused = nodes.start("b", "--total-trials", 6, "--cpu-slots", 2).finish(2)
    assert "SQLite is for one node" in refused.err and "Traceback" not in refused.err
    first.process.kill()
    first.process.wait()
    later = nodes.start("c", "--total-trials", 6, "--cpu-slots", 2).finish()
    assert later.err.count("takes over trial") == 2 and "coordination" not in later.out
    assert Counter(t.state.name for t in nodes.trials()) == {"FAIL": 2, "COMPLETE": 6}


@given(st.lists(st.floats(0, 1e6) | st.none()), st.floats(1, 600), st.floats(1, 600))
def test_neither_one_long_round_nor_an_outage_ends_a_lease(rounds, own, theirs):
    silences, beat = Silences(own), {"lease": theirs}
    silences.observe({"n": beat}, 0)
    in_a_row, waited = 0, 0.0
    for passed in rounds:
        if passed is None:
            silences.start_over()
            in_a_row, waited = 0, 0.0
        else:
            silences.observe({"n": beat}, passed)
            in_a_row, waited = in_a_row + 1, waited + passed
        assert not silences.has_expired("n", beat) or (in_a_row >= 3 and waited >= theirs)
    for _ in range(BEATS_PER_LEASE * 600):
        silences.observe({"n": beat}, own / BEATS_PER_LEASE + 0.001)
    assert silences.has_expired("n", beat)
    assert not silences.has_expired("n", beat | {"beat": "new"})
