"""The variables through which an attempt learns its device, its folders and its pipe."""

import errno
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from gpusched._devices.discovery import Devices
from gpusched._engine.memory_growth import without_preallocation
from gpusched._model import assignment as context
from gpusched._model.errors import SetupError
from gpusched._model.settings import Settings
from gpusched._placement.policy import Grant
from gpusched._record.recorder import Recorder
from gpusched._worker.modules import entry_script
from gpusched._worker.seeds import trial_seeds
from gpusched._worker.thread_pools import usable_cpus

# Linux gives ports from 32768 up to any socket that asks, also just before a trial would listen.
_PORTS = range(20_000, 29_000)


class Environments:
    def __init__(self, devices: Devices, recorder: Recorder) -> None:
        self._devices, self._recorder, script = devices, recorder, entry_script()
        self._entry_script = script and os.path.realpath(script)
        self._cpus = usable_cpus(devices.allocation.cpus)
        self._common = {
            "PYTHONUNBUFFERED": "1",
            "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),
        }

    @property
    def threads(self) -> int:
        return max(1, self._cpus // max(1, self._devices.policy.aim))

    @contextmanager
    def for_attempt(
        self, number: int, attempt: int, grant: Grant, address: str, settings: Settings
    ) -> Iterator[dict[str, str]]:
        """Gives an attempt's variables, and keeps its MASTER_PORT from others during the block."""
        folder, summary = self._recorder.folder, self._recorder.summary
        trial = summary.trials[number]
        assignment = context.Assignment(
            number,
            attempt,
            list(grant.gpus),
            str(folder.trial(number)),
            str(folder.checkpoint(number)),
            address,
            trial_seeds(*summary.seeding_of(number)),
            self._entry_script,
            settings.ddp,
            trial.step if len(trial.resize_chain) > 1 else None,
        )
        with _reserved_port() as port:
            own = {context.VARIABLE: assignment.to_text(), "MASTER_PORT": str(port)}
            sharing = without_preallocation() if grant.may_share else {}
            own |= self._devices.allocation.trial_variables(len(grant.gpus))
            yield self._common | sharing | self._devices.variables(grant) | own


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Gives a free port, which no attempt of any run on this machine gets during the block."""
    first = secrets.randbelow(len(_PORTS))
    for port in chain(_PORTS[first:], _PORTS[:first]):
        with socket.socket(socket.AF_UNIX) as reservation:
            try:
                reservation.bind(f"\0gpusched-port-{port}")
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                raise
            yield port
            return
    raise SetupError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free for a trial's MASTER_PORT.")
