"""--detach, and jobs for a queue that runs in the background."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from lab import wait_for

STUDY = """
def objective(trial):
    until("go")
    return trial.number

print("loading")
Path("loading").touch()
until("loaded")
optuna.create_study().optimize(objective, 2)
print("the end", sys.stdin.read())
"""


def test_the_run_outlasts_its_terminal(lab):
    lab.write(STUDY)
    (lab.path / "loaded").touch()
    ours, theirs = pty.openpty()
    command = '"$0" -m gpusched run study.py --cpu-slots 1 --detach; echo $? > status; cat'
    shell = subprocess.Popen(
        ["setsid", "--ctty", "sh", "-c", command, sys.executable],
        cwd=lab.path, env=lab.env, stdin=theirs, stdout=theirs, stderr=theirs,
    )  # fmt: skip
    os.close(theirs)
    assert wait_for(lambda: lab.wait_for_file("status").read_text()) == "0\n"
    shown = os.read(ours, 2**16).decode()
    assert "loading" in shown and "gpusched status --watch gpusched-runs/study-" in shown
    os.close(ours)
    assert shell.wait(60) == -signal.SIGHUP
    (lab.path / "go").touch()
    wait_for(lambda: not lab.processes())
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 2
    log = (lab.folder / "detached.log").read_text()
    assert log.startswith("loading\n") and "2 complete" in log and log.endswith("the end \n")
    assert "background" not in lab.cli("resume", "--trials", "+1").err


def test_until_it_has_started_it_ends_as_any_run_does(lab):
    lab.write(STUDY)
    job = lab.start("run", "study.py", "--cpu-slots", 1, "--detach")
    lab.wait_for_file("loading")
    job.process.send_signal(signal.SIGINT)
    job.finish(130)
    lab.write("gpusched.optimize(optuna.create_study(), print, 1, retries=-1)")
    refused = lab.cli("run", "study.py", "--detach", status=2)
    assert "retries=-1" in refused.err and "background" not in refused.err
    assert not (lab.path / "gpusched-runs").exists()


@pytest.mark.slow
def test_jobs_are_added_to_a_live_queue_and_outlast_a_stop(lab):
    lab.machine(1)
    lab.env["MY_TOKEN"] = "s3cr3t-0123456789"
    jobs = "export WORD=set\nuntil [ -e go ]; do sleep 0.01; done\n"
    lab.cli("queue", "-", "--detach", stdin=jobs)
    first = "echo $WORD $CUDA_VISIBLE_DEVICES s3cr3t-0123456789 >> done"
    assert lab.cli("control", "add", first).out == "Job 2 is added.\n"
    assert "Job 3 is added, behind 1 waiting job" in lab.cli("control", "add", "exit 3").out
    for bad, why in {"CUDA_VISIBLE_DEVICES=3 true": "Remove it", "a\nb": "one command"}.items():
        assert why in lab.cli("control", "add", bad, status=2).err
    assert "is waiting: exit 3" in lab.cli("status", "--all").out
    lab.cli("control", "stop")
    wait_for(lambda: not lab.processes())

    lab.cli("resume", "--detach")
    lab.cli("control", "add", "echo last >> done")
    (lab.path / "go").touch()
    wait_for(lambda: not lab.processes())
    assert (lab.path / "done").read_text() == "set 0 s3cr3t-0123456789\nlast\n"
    ended = {t["params"]["job"]: t["state"] for t in lab.trials() if t["cause"] != "interrupted"}
    assert ended == {1: "COMPLETE", 2: "COMPLETE", 3: "FAIL", 4: "COMPLETE"}
    assert not any(b"s3cr3t" in p.read_bytes() for p in lab.folder.rglob("*") if p.is_file())
    assert "not running" in lab.cli("control", "add", "true", status=2).err
    (run,) = json.loads(lab.cli("list", "--json").out)["runs"]
    assert (run["trials"], run["best_value"]) == (4, None)
    number = next(t["number"] for t in lab.trials() if t["params"]["job"] == 4)
    lab.cli("replay", number)
    assert (lab.path / "done").read_text().count("last") == 1  # a replay changes no file
    assert "Keeps everything" in lab.cli("clean", "--yes").out
