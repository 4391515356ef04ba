"""Takes the owner's orders to a live run."""

from typing import TYPE_CHECKING

from gpusched._scheduler.services import Services

if TYPE_CHECKING:
    from gpusched._scheduler.scheduler import Scheduler


async def serve_control(scheduler: "Scheduler", services: Services) -> None:
    """Runs beside the scheduler, and is cancelled when the last trial has ended."""
