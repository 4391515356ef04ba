"""A scratch folder and a stand-in machine, in which tests run gpusched as a user would."""

import io
import itertools
import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import fake_gpu
import psutil
import pytest

from gpusched._cli.main import app

ROOT = Path(__file__).resolve().parents[2]
START_METHODS = ["fork", "forkserver", "spawn"]
TWO_RANKS = ("--gpus-per-trial", "2", "--ddp")

# Heads every script that a test writes. `meet` returns once so many trials have called it.
PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
import optuna
import gpusched

def until(path):
    while not Path(path).exists():
        time.sleep(0.01)

def meet(trial, count):
    Path(f"here-{trial.number}").write_text(str(os.getpid()))
    while len(list(Path().glob("here-*"))) < count:
        time.sleep(0.01)

"""


def needs(*modules):
    missing = [name for name in modules if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited event did not happen"
        time.sleep(0.02)
    return value


def signal_all(processes, number):
    """Some may end by themselves once the first have the signal."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Job:
    """A process whose two streams go to files, so that no descendant can hold up a reader."""

    def __init__(self, command, lab, stem, env, stdin):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        stem.with_suffix(".in").write_text(stdin)
        with (
            self._out.open("w") as out,
            self._err.open("w") as err,
            stem.with_suffix(".in").open() as typed,
        ):
            self.process = subprocess.Popen(
                command, cwd=lab.path, env=env, stdin=typed, stdout=out, stderr=err,
                start_new_session=True,
            )  # fmt: skip

    @property
    def out(self):
        return self._out.read_text(errors="replace")

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    def wait_to_say(self, text):
        wait_for(lambda: text in self.err or self.process.poll() is not None)
        assert text in self.err, self.err

    def finish(self, status=0):
        with suppress(subprocess.TimeoutExpired):  # so that a hang shows its output too
            self.process.wait(540)
        assert self.process.returncode == status, self.out + self.err
        return self


class Lab:
    def __init__(self, path, scratch, driver):
        self.path, self._scratch, self._driver = path, scratch, driver
        self._mark = uuid.uuid4().hex
        self._jobs, self._counter = [], itertools.count()
        (scratch / "tmp").mkdir()
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CUDA_", "GPUSCHED_", "SLURM_"))
            and not name.endswith("_THREADS")
        }
        self.env = inherited | {
            "GPUSCHED_TEST": self._mark,
            "OPENBLAS_THREAD_TIMEOUT": "4",  # or its threads spin for a while in each interpreter
            "TMPDIR": str(scratch / "tmp"),
            "PYTHONPATH": os.pathsep.join(
                [str(ROOT), str(ROOT / "tests" / "support" / "fake_nvml")]
            ),
        }

    def machine(self, gpus, *args, **kwargs):
        """Install or change the stand-in GPUs: a count, or a list of fake_gpu.Gpu."""
        if "FAKE_NVML_STATE" not in self.env:
            (self._scratch / "allocs").mkdir()
            self.env |= {
                "LD_LIBRARY_PATH": self._driver,
                "FAKE_NVML_STATE": str(self._scratch / "state"),
                "FAKE_NVML_ALLOCS": str(self._scratch / "allocs"),
                # So that the driver's files are not taken for a trial's.
                "CUDA_CACHE_PATH": str(self._scratch / "allocs"),
            }
        if isinstance(gpus, int):  # tests that run side by side must not share a GPU
            gpus = [fake_gpu.Gpu()] * gpus
        own = [gpu if gpu.uuid else replace(gpu, uuid=f"GPU-{uuid.uuid4()}") for gpu in gpus]
        return fake_gpu.write_state(self.env["FAKE_NVML_STATE"], own, *args, **kwargs)

    def write(self, source, name="study.py", prelude=PRELUDE):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source))
        return path

    def spawn(self, *command, env=None, stdin=""):
        stem = self._scratch / f"job-{next(self._counter)}"
        self._jobs.append(Job(list(map(str, command)), self, stem, self.env | (env or {}), stdin))
        return self._jobs[-1]

    def start(self, *args, **kwargs):
        """`gpusched ARGS`, in the background."""
        return self.spawn(sys.executable, "-m", "gpusched", *args, **kwargs)

    def cli(self, *args, status=0, **kwargs):
        return self.start(*args, **kwargs).finish(status)

    def run(self, source, *options, **kwargs):
        """Write study.py, and `gpusched run` it to its end."""
        self.write(source)
        return self.cli("run", "study.py", *options, **kwargs)

    def python(self, source, *args, status=0, **kwargs):
        script = self.write(source, "program.py")
        return self.spawn(sys.executable, script, *args, **kwargs).finish(status)

    @property
    def folder(self):
        """The latest run's."""
        return max(self.path.glob("gpusched-runs/*/events.jsonl"), key=os.path.getmtime).parent

    def trials(self, *folder):
        """From `gpusched status --json`, called here: an interpreter for each look is slow."""
        with (
            pytest.MonkeyPatch.context() as patch,
            mock.patch.dict(os.environ, self.env, clear=True),
            redirect_stdout(io.StringIO()) as out,
        ):
            patch.chdir(self.path)
            app(["status", "--json", *map(str, folder)], standalone_mode=False)
        return json.loads(out.getvalue())["trials"]

    def study(self, storage=None):
        """From a storage URL, or else from the latest run's mirror."""
        import optuna
        from optuna.storages.journal import JournalFileBackend

        if storage is None:
            journal = JournalFileBackend(str(self.folder / "study.journal"))
            storage = optuna.storages.JournalStorage(journal)
        return optuna.load_study(study_name=None, storage=storage)

    def log(self, number, name="error.log"):
        return (self.folder / "trials" / str(number) / name).read_text()

    def wait_for_file(self, name):
        return wait_for(lambda: next(self.path.glob(name), None))

    def wait_for_event(self, kind):
        wait_for(lambda: f'"type":"{kind}"' in (self.folder / "events.jsonl").read_text())

    def processes(self):
        """All that this lab has started, and their descendants, that are alive."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("GPUSCHED_TEST") == self._mark:
                    found.append(process)
        return found

    def command_lines(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found.append(process.cmdline())
        return found

    def temporary_files(self):
        return sorted(path.name for path in (self._scratch / "tmp").iterdir())

    def close(self):
        """Every test also proves that it leaves no process behind."""
        for job in self._jobs:
            job.process.kill()
            job.process.wait()
        try:
            wait_for(lambda: not self.processes(), timeout=20)
        except BaseException:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()
            raise
