"""Gives an order to the nodes of a run."""

from collections.abc import Sequence

from gpusched._features.control.client import give_order
from gpusched._model import features, orders
from gpusched._model.errors import GpuschedError, SetupError
from gpusched._record.folder import RunFolder


class BatchJobs:
    """The batch jobs that run the nodes. There are none unless a feature provides them."""

    def queued(self) -> list[str]:
        """The nodes whose jobs are still queued."""
        return []

    def cancel_unstarted(self, only: str | None) -> dict[str, str]:
        """Cancels the jobs that take no orders yet. Returns the state that each node was in."""
        return {}

    def relay(self, name: str, node: RunFolder, words: Sequence[str]) -> str | None:
        """Runs `gpusched control WORDS` in the node's job, if that is on another machine."""
        return None


def give_to_nodes(
    folder: RunFolder, order: orders.Order, words: Sequence[str], only: str | None
) -> tuple[list[str], bool]:
    """Returns the nodes' answers, and whether all obeyed. `words` are the order as it is typed."""
    jobs: BatchJobs = features.call_first("cli", "batch_jobs", folder) or BatchJobs()
    addressees, answers, obeyed = _addressees(folder, order, only), [], True
    if isinstance(order, orders.Stop | orders.Finish):
        for name, state in jobs.cancel_unstarted(only).items():
            addressees.pop(name, None)
            answers.append(f"{name}: Its job was still {state}, and is cancelled.")
    elif isinstance(order, orders.Pause) and only is None:
        for name in jobs.queued():
            answers.append(f"{name}: It is still queued, and will not start paused.")
    for name, node in addressees.items():
        try:
            answers.append(f"{name}: {jobs.relay(name, node, words) or give_order(node, order)}")
        except GpuschedError as error:
            answers.append(f"{name}: {error}")
            obeyed = False
    if not answers:
        subject = f"Node {only}" if only else f"The run in {folder.path}"
        raise SetupError(f"{subject} is not running, so it takes no orders.")
    return answers, obeyed


def _addressees(folder: RunFolder, order: orders.Order, name: str | None) -> dict[str, RunFolder]:
    nodes = folder.nodes()
    if isinstance(order, orders.SetTrials):
        raise SetupError(
            "The budget of several nodes cannot change while they run. Let them end, or tell "
            "them to finish; then `gpusched resume --total-trials N`."
        )
    if name is not None and name not in nodes:
        raise SetupError(f"The run has no node {name}. It has {', '.join(nodes)}.")
    if name is None and isinstance(order, orders.GiveBack | orders.AddGpu):
        raise SetupError(f"Say whose GPU it is, with --node and one of {', '.join(nodes)}.")
    if name is None and isinstance(order, orders.Kill):
        if (trial := folder.summary().trials.get(order.number)) is None or trial.finished:
            raise SetupError(f"Trial {order.number} is not running.")
        name = trial.node
    return {
        node: place for node, place in nodes.items() if name in (None, node) and place.is_live()
    }
