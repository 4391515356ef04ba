"""Random faults in the trials, and `kill -9` of the scheduler at random moments.

The short form runs with the other tests; `nox -s chaos` sets CHAOS for the long one.
"""

import os
import random
import re
import time
from collections import Counter

import pytest
from lab import wait_for

TRIALS, KILLS = map(int, os.environ.get("CHAOS", "80 5").split())

STUDY = """
import ctypes, psutil, random

def fault(kind):
    if kind == 0:
        raise ValueError("chaos")
    if kind == 1:
        ctypes.string_at(0)
    if kind == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == 3:
        sys.exit(0)
    if kind == 4:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    if kind == 5:
        subprocess.run(["setsid", "-f", "sleep", "600"])
    if kind == 6:
        raise optuna.TrialPruned
    return float("nan") if kind == 7 else 0

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    dice = random.Random(trial.number)
    for step in range(3):
        trial.report(x, step)
        time.sleep(dice.random() * 0.03)
    return x + fault(dice.randrange(40))

study = optuna.create_study(storage=os.environ.get("STORAGE"), sampler=optuna.samplers.RandomSampler(0))
before = psutil.Process().num_fds()
study.optimize(objective, int(sys.argv[1]))
print(psutil.Process().num_fds() - before)
"""
SHOWN = re.compile(r"^Trial (\d+) finished[^:]*: (\S+) ", re.MULTILINE)


def logged(lab, kind):
    return sum(log.read_text().count(f'"{kind}"') for log in lab.path.glob("*/*/events.jsonl"))


def kill_after(lab, words, env, finished, delay):
    """Once the run has begun, and so many more trials have finished."""
    starts, goal = logged(lab, "RunStarted"), logged(lab, "TrialFinished") + finished
    job = lab.start(*words, env=env)

    def reached():
        assert job.process.poll() is None, job.err
        return logged(lab, "RunStarted") > starts and logged(lab, "TrialFinished") >= goal

    wait_for(reached)
    time.sleep(delay)
    job.process.kill()
    return job.finish(-9)


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("storage", [None, "sqlite:///{}/study.db"], ids=["memory", "sqlite"])
@pytest.mark.slow
def test_no_result_is_lost_or_doubled(lab, storage):
    storage = storage and storage.format(lab.path)
    env, dice = {"STORAGE": storage} if storage else {}, random.Random(0)
    lab.write(STUDY)
    words = ["run", "study.py", "--cpu-slots", 4, "--trial-timeout", 5, "--grace", 0.1]
    words += ["--max-failures", 0, "--", TRIALS]
    jobs = []
    for kill in range(KILLS):
        # One kill in five falls into the recovery from the last one.
        finished = 0 if kill % 5 == 1 else dice.randrange(TRIALS // KILLS)
        jobs.append(
            kill_after(lab, ["resume"] if kill else words, env, finished, dice.random() / 50)
        )
    (lab.folder / ".gpusched-partial-0").touch()  # as a kill leaves it while the study is written
    jobs.append(last := lab.cli("resume", env=env))

    stored, shown = lab.study(storage).trials, lab.trials()
    assert [(t.state.name, t.values) for t in stored] == [(t["state"], t["values"]) for t in shown]
    assert not any(trial.state.name in ("RUNNING", "WAITING") for trial in stored)
    announced = [match for job in jobs for match in SHOWN.findall(job.err)]
    assert len(announced) == len(dict(announced)) > 0
    assert all(f"{stored[int(number)].value:.6g}" == value for number, value in announced)
    interrupted = [trial["number"] for trial in shown if trial["cause"] == "interrupted"]
    assert sorted(t["replaces"] for t in shown if t["replaces"] is not None) == interrupted
    assert len(stored) - len(interrupted) == TRIALS
    results = [trial.value for trial in stored if trial.state.name == "COMPLETE"]
    assert len(results) == len(set(results))
    wait_for(lambda: not lab.processes())
    assert int(last.out) <= (1 if storage else 0)  # SQLAlchemy's pool may keep a connection
    assert lab.temporary_files() == [] and not list(lab.folder.rglob("*partial*"))
    causes = Counter(trial["cause"] or trial["state"] for trial in shown)
    print(f"\n{TRIALS} trials, {KILLS} kills, {len(announced)} results shown: {dict(causes)}")
