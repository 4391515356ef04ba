"""Steering a live run, from the command line and through the handle."""

import json
import os
import socket
import sys

import psutil
import pytest
from lab import wait_for

# A trial runs until the test lets it, or all, go.
HELD = """
def objective(trial):
    trial.suggest_float("x", 0, 1)
    Path(f"began-{trial.number}-{gpusched.current().attempt}").touch()
    while not (Path(f"go-{trial.number}").exists() or Path("go-all").exists()):
        time.sleep(0.01)
    return trial.number
"""


def begin(lab, *options, running):
    lab.write(HELD)
    job = lab.start("run", "study.py", *options)
    for number in range(running):
        lab.wait_for_file(f"began-{number}-0")
    return job


def release(lab, *which):
    for name in which:
        (lab.path / f"go-{name}").touch()


def places(lab):
    return [[a["gpus"][0] for a in trial["attempts"]] for trial in lab.trials()]


def test_a_gpu_is_given_back_after_its_trial_and_another_is_added(lab):
    first, second, third = (gpu.uuid for gpu in lab.machine(3))
    job = begin(lab, "--gpus", 2, "--trials", 6, running=2)
    assert "GPU 0 is free after the end of trial 0" in lab.cli("control", "give-back", 0).out
    assert "GPU 2 is added" in lab.cli("control", "add-gpu", third[:16]).out
    lab.wait_for_file("began-2-0")
    release(lab, 0)
    job.wait_to_say("Trial 0 finished")
    release(lab, "all")
    job.finish()
    used = places(lab)
    assert used[:3] == [[first], [second], [third]]
    assert len(used) == 6 and [first] not in used[1:]


def test_giving_back_now_moves_the_trial_even_from_the_last_gpu(lab):
    first, second = (gpu.uuid for gpu in lab.machine(2))
    job = begin(lab, "--gpus", 1, "--trials", 1, running=1)
    assert "waits until one is added" in lab.cli("control", "give-back", 0, "--now").out
    job.wait_to_say("Trial 0 runs again")
    lab.cli("control", "add-gpu", 1)
    release(lab, "all")
    job.finish()
    assert places(lab) == [[first, second]]
    assert lab.trials()[0]["state"] == "COMPLETE"


def test_finish_does_not_wait_for_trials_that_have_no_gpu(lab):
    lab.machine(1)
    job = begin(lab, "--trials", 3, running=1)
    lab.cli("control", "give-back", 0, "--now")
    job.wait_to_say("Trial 0 runs again")
    lab.cli("control", "finish")
    job.finish()
    assert [trial["cause"] for trial in lab.trials()] == ["interrupted"]


def test_pause_kill_budget_and_continue(lab):
    job = begin(lab, "--cpu-slots", 2, "--trials", 3, "--retries", 2, running=2)
    assert "Still running: trials 0, 1" in lab.cli("control", "pause").out
    lab.cli("control", "kill", 1)
    release(lab, "all")
    job.wait_to_say("Trial 0 finished")
    job.wait_to_say("[killed]")
    assert "now 5 trials; 2 started" in lab.cli("control", "trials", "+2").out
    lab.cli("control", "continue")
    job.finish()
    trials = lab.trials()
    assert [trial["cause"] for trial in trials] == [None, "killed", None, None, None]
    assert len(trials[1]["attempts"]) == 1
    assert not (lab.folder / "control").exists()


def test_finish_keeps_the_running_trials_and_resume_does_the_rest(lab):
    job = begin(lab, "--cpu-slots", 2, "--trials", 5, running=2)
    lab.cli("control", "finish")
    release(lab, "all")
    assert job.finish().err.splitlines()[-1].startswith("To resume")
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 2
    assert "is not running" in lab.cli("control", "pause", status=2).err
    lab.cli("resume")
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 5


def test_a_new_budget_replaces_a_total(lab):
    job = begin(lab, "--cpu-slots", 1, "--total-trials", 2, running=1)
    assert "takes the place of --total-trials" in lab.cli("control", "trials", 4).out
    release(lab, "all")
    job.finish()
    assert len(lab.trials()) == 4


def test_bad_orders_are_refused_and_the_run_goes_on(lab):
    lab.machine(3)
    lab.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    job = begin(lab, "--gpus", 1, "--trials", 1, running=1)
    for words, reason in [
        (("give-back", 1), "no single GPU of this run, which has GPU 0"),
        (("give-back", "0,1"), "is not one GPU"),
        (("add-gpu", 2), "hidden by CUDA_VISIBLE_DEVICES"),
        (("add-gpu", 9), "There is no GPU 9"),
        (("kill", 7), "Trial 7 is not running. Running now: trial 0"),
        (("trials", "many"), "is not a whole number"),
    ]:
        assert reason in lab.cli("control", *words, status=2).err
    name = json.loads((lab.folder / "control").read_text())["name"]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + name)
        connection.sendall(b'{"type": "FromALaterRelease"}\n')
        assert json.loads(connection.recv(4096))["done"] is False
    assert psutil.Process(job.process.pid).net_connections("inet") == []
    release(lab, "all")
    job.finish()


def test_an_order_never_goes_to_a_guessed_run(lab):
    jobs = [begin(lab, "--cpu-slots", 1, "--trials", 1, running=1) for _ in range(2)]
    wait_for(lambda: len(list(lab.path.glob("gpusched-runs/*/trials/0"))) == 2)
    assert "Several runs are live" in lab.cli("control", "stop", status=2).err
    stopped, other = (each.parent for each in lab.path.glob("gpusched-runs/*/events.jsonl"))
    lab.cli("control", "stop", stopped)
    wait_for(lambda: lab.trials(stopped)[0]["cause"] == "interrupted")
    release(lab, "all")
    assert [job.process.wait(60) for job in jobs] == [0, 0]
    assert lab.trials(other)[0]["state"] == "COMPLETE"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_cannot_steer(lab):
    job = begin(lab, "--cpu-slots", 1, "--trials", 1, running=1)
    assert (lab.folder / "control").stat().st_mode & 0o077 == 0
    name = json.loads((lab.folder / "control").read_text())["name"]
    as_nobody = f"""
import contextlib, os, socket
os.setuid(65534)
connection = socket.socket(socket.AF_UNIX)
connection.connect("\\0{name}")
with contextlib.suppress(ConnectionError):
    connection.sendall(b'{{"type": "Stop"}}\\n')
    assert connection.recv(100) == b""
"""
    lab.spawn(sys.executable, "-c", as_nobody).finish()
    release(lab, "all")
    job.finish()
    assert lab.trials()[0]["state"] == "COMPLETE"


def test_the_handle_offers_the_same(lab):
    first, second = (gpu.uuid for gpu in lab.machine(2))
    lab.python(
        HELD
        + """
study = optuna.create_study()
run = gpusched.start(study, objective, n_trials=2, gpus=[0])
run.set_trials(9)
until("began-0-0")
run.pause()
run.add_gpu(1)
run.give_back(0, now=True)
until("began-0-1")
run.kill(0)
run.unpause()
until("began-1-0")
run.finish()
Path("go-all").touch()
run.wait()
try:
    run.pause()
except gpusched.SetupError as error:
    assert "has ended" in str(error)
else:
    sys.exit("an ended run took an order")
"""
    )
    assert places(lab) == [[first, second], [second]]
    assert [trial["cause"] for trial in lab.trials()] == ["killed", None]


def test_a_trial_that_waits_for_a_further_attempt_can_be_killed(lab):
    lab.machine(1)
    job = begin(lab, "--trials", 2, running=1)
    lab.cli("control", "give-back", 0, "--now")
    job.wait_to_say("Trial 0 runs again")
    lab.cli("control", "kill", 0)
    release(lab, "all")
    lab.cli("control", "add-gpu", 0)
    job.finish()
    assert [(t["cause"], len(t["attempts"])) for t in lab.trials()] == [("killed", 1), (None, 1)]


def test_no_trial_starts_on_a_gpu_that_was_given_back_while_the_sampler_made_it(lab):
    _, second = (gpu.uuid for gpu in lab.machine(2))
    source = """
    class Slow(optuna.samplers.RandomSampler):
        def before_trial(self, study, trial):
            Path("asked").touch()
            until("go")

    optuna.create_study(sampler=Slow()).optimize(lambda trial: 0, 1)
    """
    lab.write(source)
    job = lab.start("run", "study.py")
    lab.wait_for_file("asked")
    lab.cli("control", "give-back", 0)
    (lab.path / "go").touch()
    job.finish()
    assert places(lab) == [[second]]
