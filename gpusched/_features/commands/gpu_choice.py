"""Refuses commands that choose GPUs themselves, and so would leave those that they are given."""

from collections.abc import Iterable
from contextlib import closing

from gpusched._devices.allocation import current_allocation
from gpusched._devices.discovery import Devices, discover
from gpusched._devices.mask import order_is_unknown
from gpusched._devices.probe import Probe
from gpusched._features.commands.gpu_masks import OWN_CHOICE_REMEDY
from gpusched._model.assignment import MASK, ORDER
from gpusched._model.errors import SetupError
from gpusched._model.text import known_secrets, shorten
from gpusched._script.command_session import CommandSession


def devices_for(session: CommandSession) -> Devices:
    """The devices that the run is about to get."""
    with closing(Probe()) as probe:
        return discover(session.settings, probe, current_allocation())


def check_own_gpus(masks: Iterable[tuple[str, str]], session: CommandSession) -> None:
    """`masks`: each word that `masks_in` found, and the command that has it."""
    commands = dict(masks)
    if not commands:
        return
    devices = devices_for(session)
    gpus = [str(gpu.index) for gpu in devices.chosen]
    order_matters = devices.by_index and order_is_unknown(devices.machine, {MASK: "0"})
    for mask, command in commands.items():
        if not gpus or gpus == [mask.partition("=")[2]]:  # it names the run's only GPU
            continue
        if ORDER in mask.partition("=")[0] and not order_matters:
            continue
        remedy = OWN_CHOICE_REMEDY
        if not session.settings.resume:
            shown = shorten(known_secrets().hide(command), 120)
            raise SetupError(
                f"`{shown}` has {mask}, and so would not run on the GPU that it is given. {remedy}"
            )
        session.warn(f"A command with {mask} does not run on the GPU that it is given. {remedy}")
