"""Runs one recorded trial again, in this process, and changes nothing that is stored."""

import os
import pdb
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

from gpusched._api.provenance import changes_since
from gpusched._devices.allocation import current_allocation
from gpusched._devices.discovery import discover
from gpusched._devices.probe import Probe
from gpusched._model import assignment
from gpusched._model.assignment import MASK
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation, Suggested
from gpusched._placement.policy import Grant
from gpusched._record.eventlog import EventReader
from gpusched._record.folder import RunFolder
from gpusched._script.command_session import ProgramOver, run_and_exit
from gpusched._script.rerun import Rerun
from gpusched._script.run import run_program
from gpusched._views.console import say
from gpusched._views.lines import bracketed, show_values
from gpusched._views.logs import no_such_trial


class Replay(Rerun):
    command, writes_to_run_folder = "replay", False

    def __init__(
        self, typed: Invocation, root: RunFolder, folder: RunFolder, number: int, debug: bool
    ) -> None:
        run = folder.summary()
        if typed.command == "confirm":
            raise SetupError(
                "A repeat cannot be replayed. Replay its trial in the search's folder."
            )
        if number not in run.trials:
            raise no_such_trial(number, run, folder)
        super().__init__(typed, root, folder, run, run.trials[number])
        self._typed, self._debug = typed, debug
        self._gpus: list[str] = []

    def run(self) -> NoReturn:
        def program() -> None:
            self._take_gpus()
            run_program(self._typed, self.session)
            number = self._trial.number
            raise SetupError(f"The script ended before it came to the search of trial {number}.")

        for change in changes_since(self._run, self._trial.number):
            self.session.warn(change)
        run_and_exit(program, self.session)

    def _take_gpus(self) -> None:
        """Takes the device now, before the script can start CUDA."""
        if not self._run.calls[-1].started.gpus and self.session.settings.gpus is None:
            os.environ[MASK] = ""
            return
        with closing(Probe()) as probe:
            devices = discover(self.session.settings, probe, current_allocation())
        had = self._trial.attempts[-1].gpus if self._trial.attempts else ()
        freest = sorted(
            devices.chosen, key=lambda gpu: (-(gpu.free_memory or 0), gpu.uuid not in had)
        )
        width = 1 if self.session.settings.ddp else len(had) or 1
        self._gpus = [gpu.uuid for gpu in freest[:width]]
        os.environ.update(devices.variables(Grant(0, tuple(self._gpus))))

    def _at_call(self, search: Any) -> NoReturn:
        from gpusched._study.replay_copies import recorded_trial
        from gpusched._worker.objective import call_objective
        from gpusched._worker.ranks.group import torchrun_variables
        from gpusched._worker.seeds import apply_seeds, generators_of, note_generators, trial_seeds

        work, number = search.work, self._trial.number
        events = EventReader(self._folder.events).read()
        suggested = [e for e in events if isinstance(e, Suggested) and e.number == number]
        trial = recorded_trial(work.study, number, suggested)
        seeds = trial_seeds(*self._run.seeding_of(number))
        scratch = Path(tempfile.mkdtemp(prefix="gpusched-replay-"))
        try:
            (scratch / "checkpoint").mkdir()
            os.environ[assignment.VARIABLE] = assignment.Assignment(
                number, 0, self._gpus, str(scratch), str(scratch / "checkpoint"), seeds=seeds
            ).to_text()
            if self.session.settings.ddp:  # as the only rank, so that the debugger has the terminal
                os.environ.update(torchrun_variables(0, 1, "replay"), MASTER_PORT="0")
            say([f"Replaying trial {number}{bracketed(self._trial.params)}"])
            note_generators(generators_of(work.snapshot))
            apply_seeds(seeds)
            work.objective = self._debugged(work.objective) if self._debug else work.objective
            outcome, _ = call_objective(work, trial)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        if outcome.state == "FAIL":
            say([outcome.details.rstrip(), f"Trial {number} failed: {outcome.message}"])
            raise ProgramOver(1)
        result = f"finished: {show_values(outcome.values)}" if outcome.values else "was pruned"
        say([f"Trial {number} {result}"])
        raise ProgramOver(0)

    @staticmethod
    def _debugged(objective: Any) -> Any:
        def run(trial: Any) -> Any:
            try:
                return objective(trial)
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
                pdb.post_mortem(error.__traceback__)
                raise

        return run
