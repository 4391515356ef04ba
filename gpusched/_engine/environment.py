"""The variables through which an attempt learns its device, its folders and its pipe."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from gpusched._devices.discovery import Devices
from gpusched._engine.memory_growth import without_preallocation
from gpusched._model import assignment as context
from gpusched._model.settings import Settings
from gpusched._placement.policy import Grant
from gpusched._record.recorder import Recorder
from gpusched._worker.modules import entry_script
from gpusched._worker.seeds import trial_seeds
from gpusched._worker.thread_pools import usable_cpus


class Environments:
    def __init__(self, devices: Devices, recorder: Recorder) -> None:
        self._devices, self._recorder, script = devices, recorder, entry_script()
        self._entry_script = script and os.path.realpath(script)
        self._cpus = usable_cpus(devices.allocation.cpus)
        self._ports: set[int] = set()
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
        port = self._free_port()
        self._ports.add(port)
        try:
            own = {context.VARIABLE: assignment.to_text(), "MASTER_PORT": str(port)}
            sharing = without_preallocation() if grant.may_share else {}
            own |= self._devices.allocation.trial_variables(len(grant.gpus))
            yield self._common | sharing | self._devices.variables(grant) | own
        finally:
            self._ports.remove(port)

    def _free_port(self) -> int:
        while True:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                if (port := int(probe.getsockname()[1])) not in self._ports:
                    return port
