"""The study, its mirror, the event log and the views agree after any mix of stops and edits.

The short form runs with the other tests; `nox -s chaos` sets CHAOS for the long one.
"""

import csv
import io
import json
import os
import random
import re
import signal
import sys
import time

import optuna
import pytest
from lab import wait_for

from gpusched._record.folder import RunFolder
from gpusched._views.lines import show_params, show_values
from gpusched._views.report.page import write_report
from gpusched._views.status import all_lines, run_state, status_json
from gpusched._views.timeline import csv_of

SEEDS, ROUNDS = (range(8), 4) if "CHAOS" in os.environ else ([0], 1)
ENDINGS = ["kill", "kill", "interrupt", "terminate", "finish", "refused"]
CHANGES = ["nothing", "range", "parameter", "enqueue", "enqueue", "attribute"]

SCRIPT = """
import random

EDITS = json.loads(Path("edits").read_text())

def objective(trial):
    dice = random.Random(f"{trial.number} {gpusched.current().attempt}")
    metric = trial.suggest_categorical("metric", ["val_loss", "accuracy"])
    x = trial.suggest_float("x", 0.1, EDITS["high"], log=EDITS["log"])
    x += sum(trial.suggest_int(name, 0, 3) for name in EDITS["further"])
    for step in range(dice.randint(1, 4)):
        trial.report(x + dice.random(), step)
        time.sleep(dice.random() / 50)
    fate = dice.randrange(8)
    if fate == 0:
        raise optuna.TrialPruned
    if fate == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if fate == 2:
        trial.study.enqueue_trial({"metric": metric})
    return x

def callback(study, trial):
    if trial.number % 7 == 0:
        study.add_trial(optuna.create_trial(value=9, params=trial.params, distributions=trial.distributions))

study = optuna.create_study(storage=os.environ.get("STORAGE"), sampler=optuna.samplers.RandomSampler())
study.enqueue_trial({"metric": "val_loss", "x": 0.5})
try:
    study.optimize(objective, 100_000, callbacks=[callback])
finally:
    Path("live").write_text(json.dumps([[t.state.name, t.values, t.params, list(t.intermediate_values.items())] for t in study.trials]))
"""


def facts(trial):
    is_waiting = trial.state.name == "WAITING"
    params = trial.system_attrs["fixed_params"] if is_waiting else trial.params
    return trial.state.name, trial.values, params


def from_table(columns, rows):
    records = [dict(zip(columns, map(str, row), strict=True)) for row in rows]
    cells = [{k: v for k, v in record.items() if v not in ("", "None")} for record in records]
    return [
        (
            cell["state"],
            [float(cell["value"])] if "value" in cell else None,
            {k[7:]: v if v[0].isalpha() else float(v) for k, v in cell.items() if "params_" in k},
        )
        for cell in cells
    ]


def check_views(lab, expected):
    folder = RunFolder(lab.folder)
    run = folder.summary()
    shown = status_json(run, folder, run_state(run, False))["trials"]
    assert [(t["state"], t["values"], t["params"]) for t in shown] == expected
    columns, *rows = csv.reader(io.StringIO(csv_of(folder)))
    assert from_table(columns, rows) == expected
    write_report(folder, None)
    page = (lab.folder / "report.html").read_text()
    data = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page)[1])
    states = {"failed": "FAIL", "interrupted": "FAIL"}  # the page has words of its own
    listed = from_table(data["columns"], data["rows"])
    assert [(states.get(word, word.upper()), *rest) for word, *rest in listed] == expected
    text = "\n".join(all_lines(run, folder, run_state(run, False)))
    for number in run.trials:
        state, values, params = expected[number]
        line = re.search(rf"^Trial {number} .*", text, re.MULTILINE)[0]
        if state == "COMPLETE":
            assert show_values(values) in line and show_params(params) in line
        assert ("finished" in line.split(":")[0]) == (state == "COMPLETE")


def finished(lab):
    logs = lab.path.glob("*/*/events.jsonl")
    return sum(log.read_text().count('"TrialFinished"') for log in logs)


def run_until(ending, lab, words, env, dice):
    goal = finished(lab) + dice.randint(3, 9)
    job = lab.start(*words, env=env)
    if ending == "refused":
        assert "Optuna refuses that change" in job.finish(1).err
        return
    wait_for(lambda: finished(lab) >= goal or job.process.poll() is not None)
    time.sleep(dice.random() / 20)
    if ending == "finish":
        lab.cli("control", "finish")
    else:
        numbers = {"kill": signal.SIGKILL, "interrupt": signal.SIGINT, "terminate": signal.SIGTERM}
        job.process.send_signal(numbers[ending])
    assert job.process.wait(120) not in (1, 2), job.err


def change(kind, edits, study, dice):
    if kind == "range":
        edits["high"] += 1
    elif kind == "parameter":
        edits["further"].append(f"n{len(edits['further'])}")
    elif kind == "enqueue":
        study.enqueue_trial({"metric": "val_loss", "x": dice.uniform(0.1, 1)})
    elif kind == "attribute":
        study.set_user_attr("note", "kept")


@pytest.mark.timeout(1000)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("storage", [None, "sqlite:///{}/study.db"], ids=["memory", "sqlite"])
@pytest.mark.slow
def test_all_records_agree(lab, storage, seed):
    storage, dice = storage and storage.format(lab.path), random.Random(f"{seed} {storage is None}")
    env = {"SORT_KEY": "accuracy", "MY_KEY": "val_loss"} | ({"STORAGE": storage} if storage else {})
    lab.write(SCRIPT)
    edits, settled = {"high": 1, "log": False, "further": []}, {}
    words = ["run", "study.py", "--cpu-slots", 3, "--retries", 1, "--grace", 0.1]
    count = len(ENDINGS) * ROUNDS
    endings = ["kill", *dice.sample(ENDINGS * ROUNDS, count), "interrupt"]
    changes = ["nothing", *dice.sample(CHANGES * ROUNDS, count), "nothing"]
    for ending, kind in zip(endings, changes, strict=True):
        print(ending, kind, file=sys.stderr)
        (lab.path / "edits").write_text(json.dumps(edits | {"log": ending == "refused"}))
        (lab.path / "live").unlink(missing_ok=True)
        run_until(ending, lab, words, env, dice)
        words, study = ["resume"], lab.study(storage)
        stored = list(map(facts, study.trials))
        assert all(stored[number] == result for number, result in settled.items())
        settled = {t.number: facts(t) for t in study.trials if t.state.is_finished()}
        if ending != "kill":  # which may fall between two records, for the next resume to mend
            check_views(lab, stored)
        if ending != "kill" and (lab.path / "live").exists():
            live = json.loads((lab.path / "live").read_text())
            for trial, (*own, curve) in zip(study.trials, live, strict=True):
                assert [trial.state.name, trial.values, trial.params] == own
                assert {s: v for s, v in trial.intermediate_values.items() if v == v} == dict(curve)
        change(kind, edits, study, dice)
    assert study.user_attrs == {"note": "kept"}
    assert not study.get_trials(states=[optuna.trial.TrialState.RUNNING])
    assert not list(lab.folder.glob("*kept*"))
