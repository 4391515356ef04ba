"""The throughput of several nodes on one PostgreSQL, and a trial's CPU cost on each storage.

python benchmarks/nodes.py [throughput] [costs] [--repeats 3]

It starts a server of its own on loopback, and needs psycopg2; for the proxy, grpcio and protobuf.
"""

import argparse
import contextlib
import importlib.util
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import optuna
import psutil
import sqlalchemy

import gpusched
from gpusched._study.storage.opening import open_storage

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests" / "support"))
from postgres_server import Postgres, grpc_proxy  # noqa: E402

SLOTS, TRIALS_PER_NODE, TARGET = 4, 120, 3.4
PARAMETERS, REPORTS = 5, 10
OTHERS_RUNNING, WARM_UP, TIMED = 32, 8, 20
SPACE = {f"x{i}": optuna.distributions.FloatDistribution(0, 1) for i in range(PARAMETERS)}
_names = (f"study-{number}" for number in itertools.count())


def cpu_seconds(processes):
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def run_nodes(server, nodes):
    """Trials a second: from the first trial's start to the last one's end, and with start-up."""
    name, total = next(_names), TRIALS_PER_NODE * nodes
    words = [
        *[sys.executable, "-m", "gpusched", "run", HERE / "workloads" / "waiting.py", "--quiet"],
        *["--study-name", name, "--total-trials", str(total), "--cpu-slots", str(SLOTS)],
    ]
    env = os.environ | {"GPUSCHED_STORAGE": server.url}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        jobs = [subprocess.Popen(words, cwd=folder, env=env, stderr=log) for _ in range(nodes)]
        if any([job.wait() for job in jobs]):  # noqa: C419
            log.seek(0)
            sys.exit(f"A node failed:\n{log.read()[-2000:]}")
        whole = time.perf_counter() - began
    trials = optuna.load_study(study_name=name, storage=server.url).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE"] * total
    span = max(t.datetime_complete for t in trials) - min(t.datetime_start for t in trials)
    return total / span.total_seconds(), total / whole


def throughput(server, repeats):
    print(f"One-second trials with ten reports, TPE, {SLOTS} slots and {TRIALS_PER_NODE} a node")
    rates = {}
    for nodes in (1, 4):
        rounds = [run_nodes(server, nodes) for _ in range(repeats)]
        working, whole = rates[nodes] = list(map(statistics.median, zip(*rounds, strict=True)))
        print(f"  {nodes} x: {working:.2f} trials/s; with start-up and exit, {whole:.2f}")
    working, whole = (many / one for one, many in zip(rates[1], rates[4], strict=True))
    print(f"  ratio {working:.2f}; with start-up and exit, {whole:.2f} (target {TARGET})")


def objective(trial):
    value = sum(trial.suggest_float(name, 0, 1) for name in SPACE)
    for step in range(REPORTS):
        trial.report(value, step)
        trial.should_prune()
    return value


def add_running_trials(study):
    """Stands for the trials of other nodes, which Optuna reads again at each look at the study."""
    sampler = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(OTHERS_RUNNING):
        params = sampler.ask(SPACE).params
        trial = optuna.create_trial(
            state=optuna.trial.TrialState.RUNNING,
            params=params,
            distributions=SPACE,
            intermediate_values=dict.fromkeys(range(REPORTS // 2), sum(params.values())),
        )
        study.add_trial(trial)


class Cost(NamedTuple):
    """CPU seconds for one trial."""

    scheduler: float
    server: float


def cost(place, name, servers):
    """Measures empty trials in one slot. The median pruner reads the study for every report."""
    marks = []

    def mark(study, trial):
        marks.append(Cost(time.process_time(), cpu_seconds(servers())))

    pruner = optuna.pruners.MedianPruner()
    sampler, storage = optuna.samplers.RandomSampler(), open_storage(place)
    study = optuna.load_study(study_name=name, storage=storage, sampler=sampler, pruner=pruner)
    total = len(study.get_trials(deepcopy=False)) + WARM_UP + TIMED
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        options = {"cpu_slots": 1, "run_dir": folder, "callbacks": [mark], "quiet": True}
        gpusched.optimize(study, objective, total_trials=total, **options)
    first, last = marks[WARM_UP - 1], marks[-1]
    return Cost((last.scheduler - first.scheduler) / TIMED, (last.server - first.server) / TIMED)


def storage_costs(label, place, direct, servers):
    """`direct` is the same storage, without a proxy."""
    name = next(_names)
    study = optuna.create_study(study_name=name, storage=open_storage(direct))
    alone = cost(place, name, servers)
    add_running_trials(study)
    among_others = cost(place, name, servers)
    for kind, one, many in zip(Cost._fields, alone, among_others, strict=True):
        if many:
            figures = f"{one * 1e3:.0f} ms; {many * 1e3:.0f} ms among {OTHERS_RUNNING}"
            print(f"  {label}, the {kind}'s CPU: {figures}")


def connections_of_a_node(server):
    engine = sqlalchemy.create_engine(server.url, poolclass=sqlalchemy.NullPool)
    query = sqlalchemy.text("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'node'")
    counts = []

    def count(study, trial):
        with engine.connect() as connection:
            counts.append(connection.scalar(query))

    study = optuna.create_study(storage=open_storage(f"{server.url}?application_name=node"))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        options = {"cpu_slots": 8, "run_dir": folder, "callbacks": [count], "lease": 1}
        gpusched.optimize(study, objective, total_trials=TIMED, **options)
    return max(counts)


def costs(server):
    print(f"One trial with {PARAMETERS} parameters, and {REPORTS} reports that ask the pruner")
    storage_costs("PostgreSQL", server.url, server.url, server.processes)
    print(f"    connections of a node: {connections_of_a_node(server)}")
    with tempfile.TemporaryDirectory() as folder:
        journal = f"{folder}/study.journal"
        storage_costs("journal file", journal, journal, list)
    if importlib.util.find_spec("grpc"):
        with grpc_proxy(server.url) as (address, proxy):
            storage_costs("gRPC proxy", address, server.url, lambda: [psutil.Process(proxy.pid)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="throughput, costs; both by default")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Optuna {optuna.__version__}")
    with contextlib.closing(Postgres(fsync=True)) as server:
        server.start()
        if "throughput" in (options.parts or ["throughput"]):
            throughput(server, options.repeats)
        if "costs" in (options.parts or ["costs"]):
            costs(server)


if __name__ == "__main__":
    main()
