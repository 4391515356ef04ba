import os
import signal
import subprocess
from contextlib import closing

import fake_gpu
import loopback
import pytest
from hypothesis import settings
from lab import ROOT, START_METHODS, Lab
from postgres_server import Postgres, find_pg_ctl

from gpusched._devices.allocation import current_allocation
from gpusched._devices.discovery import discover
from gpusched._devices.probe import Probe
from gpusched._model.errors import SetupError
from gpusched._model.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# `nohup pytest &` ignores these. Children would inherit that, and outlive the tests' signals.
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """More than there are cores, since many tests wait for a time limit to pass."""
    return len(os.sched_getaffinity(0)) * 3 // 2


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The folder of the stand-in libnvidia-ml.so.1 and libcuda.so.1."""
    folder = tmp_path_factory.mktemp("driver")
    fake_gpu.build(folder)
    source = ROOT / "tests" / "support" / "fake_nvml" / "fake_cuda.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    return str(folder)


@pytest.fixture(scope="session")
def loopback_only(tmp_path_factory):
    return loopback.build(tmp_path_factory.mktemp("loopback"))


@pytest.fixture
def lab(tmp_path, tmp_path_factory, driver, loopback_only):
    lab = Lab(tmp_path, tmp_path_factory.mktemp("scratch"), driver)
    lab.env |= loopback_only
    yield lab
    lab.close()


@pytest.fixture(
    params=[pytest.param(m, marks=[pytest.mark.slow] * (m == "spawn")) for m in START_METHODS]
)
def method(request):
    return request.param


@pytest.fixture(scope="session")
def real_gpu():
    """Skips the test unless this machine has a working NVIDIA driver and a usable GPU."""
    with closing(Probe()) as probe:
        try:
            return discover(Settings(gpus=1), probe, current_allocation()).chosen[0]
        except SetupError as error:
            pytest.skip(f"needs a real GPU: {error}")


@pytest.fixture
def postgres():
    pytest.importorskip("psycopg2")
    if not find_pg_ctl():
        pytest.skip("needs a PostgreSQL server (pg_ctl)")
    with closing(Postgres()) as server:
        server.start()
        yield server
