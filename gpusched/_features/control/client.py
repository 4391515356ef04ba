"""Finds a live run, and gives it an order."""

import os
import socket
import time

import msgspec

from gpusched._api.folders import find_folder, recent_folders
from gpusched._model import orders
from gpusched._model.errors import GpuschedError, SetupError, one_line
from gpusched._model.messages import peer_user
from gpusched._record.folder import CONTROL_FILE, RunFolder
from gpusched._record.repeat_plan import plans_in

_TIMEOUT_SECONDS = 60.0
_NOT_THE_OWNER = "Only the user who started a run can steer it."


def live_folder(path: str | None) -> RunFolder:
    """Finds the run that is named, or the only live one. It never picks among several."""
    roots = recent_folders() if path is None else [find_folder(path)]
    live = [found for root in roots if (found := _live_study(root))]
    if len(live) > 1:
        names = "".join(f"\n  {folder.path}" for folder in live)
        raise SetupError(f"Several runs are live here. Name one of these folders:{names}")
    if live:
        return live[0]
    if (latest := find_folder(path)).is_shared:  # its jobs may be queued
        return latest
    raise _not_running(latest)


def _live_study(root: RunFolder) -> RunFolder | None:
    studies = [*reversed(root.later_studies()), root]
    studies += [repeats for study in studies for repeats, _ in plans_in(study)]
    return next((folder for folder in studies if folder.is_live()), None)


def _not_running(folder: RunFolder) -> SetupError:
    return SetupError(f"The run in {folder.path} is not running, so it takes no orders.")


def give_order(folder: RunFolder, order: orders.Order) -> str:
    """Sends an order, and returns the run's answer. Raises SetupError if it is refused."""
    with _connect(folder) as connection, connection.makefile("rb") as answers:
        if peer_user(connection) != os.geteuid():
            raise SetupError(_NOT_THE_OWNER)
        try:
            connection.sendall(msgspec.json.encode(order) + b"\n", socket.MSG_NOSIGNAL)
            answer = msgspec.json.decode(answers.readline(orders.LONGEST_LINE), type=orders.Answer)
        except TimeoutError:
            raise GpuschedError(
                "The run does not answer. If it is suspended, it follows the order on waking."
            ) from None
        except (OSError, msgspec.DecodeError):
            raise _not_running(folder) from None
    if not answer.done:
        raise SetupError(answer.text)
    return answer.text


def _connect(folder: RunFolder) -> socket.socket:
    """Waits for a run that is still starting."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while folder.is_live():
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_TIMEOUT_SECONDS)
        try:
            connection.connect("\0" + _address(folder).name)
        except (OSError, msgspec.DecodeError) as error:
            connection.close()
            if time.monotonic() > deadline:
                is_early = isinstance(error, FileNotFoundError)
                why = "its script is not in an optimize call." if is_early else one_line(error)
                raise GpuschedError(f"The run cannot be reached: {why}") from None
            time.sleep(0.05)
        except BaseException:
            connection.close()
            raise
        else:
            return connection
    raise _not_running(folder)


def _address(folder: RunFolder) -> orders.Address:
    try:
        written = (folder.home / CONTROL_FILE).read_bytes()
    except PermissionError:
        raise SetupError(_NOT_THE_OWNER) from None
    address = msgspec.json.decode(written, type=orders.Address)
    if address.host != socket.gethostname():
        raise SetupError(f"The run is on {address.host}. Give the order on that machine.")
    return address
