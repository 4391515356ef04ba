"""A live run is known to be live, also where other machines do not see its flock."""

import json
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from lab import wait_for
from nodes import FAR

from gpusched._record import lock
from gpusched._record.folder import RunFolder

STUDY = "def objective(trial):\n    Path('here').touch()\n    until('go')\n    return 0"
RUN = ("run", "study.py", "--trials", 2, "--cpu-slots", 1, "--dir", "run")
# Another machine has its own name and its own processes.
ELSEWHERE = [
    *("unshare", "--map-root-user", "--uts", "--pid", "--mount-proc", "--kill-child"),
    *(sys.executable, "-c"),
    "import socket; socket.sethostname('elsewhere')\n"
    "from gpusched._record import lock; lock.SILENT_SECONDS = SECONDS\n"
    "from gpusched._cli.main import main; main()",
]


@pytest.fixture
def live(lab, tmp_path_factory):
    """A run with a trial under way, on a file system that grants every flock."""
    library = tmp_path_factory.mktemp("flock") / "flock.so"
    source = "int flock(int descriptor, int operation) { return 0; }"
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", library], input=source.encode(), check=True)
    lab.env["LD_PRELOAD"] += f" {library}"
    lab.write(STUDY)
    job = lab.start(*RUN)
    lab.wait_for_file("here")
    return job


def elsewhere(lab, *args, seconds=lock.SILENT_SECONDS):
    return lab.spawn(*ELSEWHERE[:-1], ELSEWHERE[-1].replace("= SECONDS", f"= {seconds}"), *args)


def state(job):
    return json.loads(job.finish().out)["state"]


def test_on_its_own_machine_a_run_is_live_for_as_long_as_its_process(lab, live):
    assert state(lab.start("status", "--json", "run")) == "running"
    assert "still going" in lab.cli("resume", "run", status=2).err
    assert not RunFolder(shutil.copytree(lab.path / "run", lab.path / "copy")).is_live()
    live.process.kill()
    wait_for(lambda: not RunFolder(lab.path / "run").is_live())


@FAR
@pytest.mark.slow
def test_another_machine_goes_by_the_heartbeat(lab, live):
    assert state(elsewhere(lab, "status", "--json", "run")) == "running"
    refusal = elsewhere(lab, "resume", "run").finish(2).err
    assert f"whether the run on {socket.gethostname()}" in refusal and "still going" in refusal
    (lab.path / "go").touch()
    live.finish()
    assert state(elsewhere(lab, "status", "--json", "run")) == "finished"


@FAR
@pytest.mark.slow
def test_a_frozen_run_that_was_taken_over_does_not_go_on(lab, live):
    live.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: psutil.Process(live.process.pid).status() == psutil.STATUS_STOPPED)
    (lab.path / "here").unlink()
    resumed = elsewhere(lab, "resume", "run", seconds=0.5)
    lab.wait_for_file("here")
    live.process.send_signal(signal.SIGCONT)
    assert "another has taken over" in live.finish(1).err
    (lab.path / "go").touch()
    resumed.finish()
    assert [trial["state"] for trial in lab.trials("run")] == ["FAIL", "COMPLETE", "COMPLETE"]
