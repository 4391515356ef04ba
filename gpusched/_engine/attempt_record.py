"""Records an attempt's end, and gives its GPUs back to the pool."""

from msgspec.structs import replace

from gpusched._engine.attempt import Attempt
from gpusched._engine.pool import Pool
from gpusched._model.devices import Usage
from gpusched._model.events import AttemptDiscarded, AttemptEnded, ResultReceived
from gpusched._model.outcome import SUSPENDED, Outcome
from gpusched._record import checkpoints
from gpusched._record.error_log import site_of
from gpusched._record.recorder import Recorder, append_error


class AttemptRecord:
    def __init__(self, attempt: Attempt, recorder: Recorder, pool: Pool) -> None:
        self._attempt, self._recorder, self._pool = attempt, recorder, pool
        self._who = attempt.number, attempt.index
        self._usage: Usage | None = None
        self._is_held = False

    def take_usage(self) -> Usage:
        self._usage = self._pool.usage_of(self._attempt.grant)
        return self._usage

    def hold(self, outcome: Outcome) -> None:
        """Frees the GPUs of an attempt that can be neither accepted nor discarded yet."""
        if not self._is_held:
            self._is_held = True
            self._end(AttemptEnded(*self._who, _brief(outcome), False, self._usage, held=True))

    def clear_up(self, outcome: Outcome) -> None:
        """Writes a failure to error.log, or removes a discarded attempt's checkpoint. It blocks."""
        run, folder, number = self._recorder.summary, self._recorder.folder, self._attempt.number
        if outcome.cause == "conflict":
            checkpoints.discard(folder.checkpoint(number))
        elif outcome.cause != SUSPENDED:
            output = self._attempt.ended.output_tail
            append_error(folder.error(number), run, run.trials[number], outcome, output)

    def close(self, outcome: Outcome, final: bool) -> None:
        if not self._is_held:
            self._end(AttemptEnded(*self._who, _brief(outcome), final, self._usage))
        elif final:
            self._recorder.write(ResultReceived(self._attempt.number, _brief(outcome)))
        else:
            self._recorder.write(AttemptDiscarded(*self._who, outcome))

    def _end(self, event: AttemptEnded) -> None:
        self._recorder.write(event)
        self._pool.give_back(self._attempt.grant)


def _brief(outcome: Outcome) -> Outcome:
    """Leaves the details to error.log, so that the event log stays small."""
    return replace(outcome, details="", exception=b"", site=site_of(outcome.details))
