"""Work on the run folder that must not hold up the loop."""

import anyio

from gpusched._logic.retention import beyond_best
from gpusched._logic.trial_summary import TrialSummary
from gpusched._record import checkpoints
from gpusched._scheduler.services import Services

_SYNC_SECONDS = 1.0


def sync(services: Services) -> None:
    services.recorder.sync()
    services.study.sync()


async def keep_synced(services: Services) -> None:
    """A written line survives `kill -9` at once, and a power cut once it has been synced."""
    while True:
        await anyio.sleep(_SYNC_SECONDS)
        try:
            await services.disk_thread.call(sync, services)
        except OSError as error:
            services.recorder.on_error(error)


class CheckpointThinner:
    """Failed and interrupted trials keep theirs: resume may need them."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._kept = [t for t in services.recorder.summary.trials.values() if _is_ranked(t)]

    def consider(self, number: int) -> None:
        services, keep = self._services, self._services.settings.keep_checkpoints
        summary = services.recorder.summary
        if keep is None or not _is_ranked(summary.trials[number]):
            return
        self._kept.append(summary.trials[number])
        dropped = beyond_best(self._kept, keep, summary.calls[-1].started.directions)
        self._kept = [trial for trial in self._kept if trial.number not in dropped]
        for loser in dropped:
            services.disk_thread.submit(self._discard, loser)

    def _discard(self, number: int) -> None:
        checkpoints.discard(self._services.recorder.folder.checkpoint(number))
        self._services.uploads.finish(number, was_emptied=True)


def _is_ranked(trial: TrialSummary) -> bool:
    return trial.state in ("COMPLETE", "PRUNED")
