"""Lets the scheduler check each of the user's files before a process of a trial runs it.

Every Python that a trial starts loads this, so it imports next to nothing. The scheduler's side
is `_features/code_changes`.
"""

from __future__ import annotations

import os
import sys

from gpusched._model.installed import is_installed_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

VARIABLE = "GPUSCHED_CODE_CHECK"  # the scheduler's address for checks, and the trial's number
FILE, COMMAND = "file", "command"
LONGEST_REQUEST = 2**16

_PROMPT_SECONDS = 0.2

_listeners: list[Callable[[str], object]] = []


def watch_imports(listener: Callable[[str], object]) -> None:
    """Call `listener`, and no earlier one, with each source file that is about to be imported."""
    if not _listeners:
        loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
        original = loader.get_code

        def get_code(self: Any, name: str) -> Any:
            if not is_installed_file(os.fspath(self.path)):
                _listeners[0](os.fspath(self.path))
            return original(self, name)

        loader.get_code = get_code
    _listeners[:] = [listener]


def check_imports() -> None:
    watch_imports(lambda path: _wait_for_check(FILE, [path]))


def check_own_command() -> None:
    """In a new Python, which has yet to read its script."""
    if sys.argv[1:] or os.path.isfile(sys.argv[0]):
        tell_of_command(sys.argv)


def check_loaded_configs(omegaconf: Any) -> None:
    """Hydra reads its YAML files with `OmegaConf.load`, anew in each trial."""
    load = omegaconf.OmegaConf.load

    def checked_load(file_: Any, *args: Any, **kwargs: Any) -> Any:
        path = file_ if isinstance(file_, os.PathLike) else getattr(file_, "name", file_)
        if isinstance(path, (str, os.PathLike)) and _wait_for_check(FILE, [os.fspath(path)]):
            file_ = path  # The file that is open may have been replaced meanwhile.
        return load(file_, *args, **kwargs)

    omegaconf.OmegaConf.load = staticmethod(checked_load)


def tell_of_command(arguments: Sequence[str]) -> None:
    """Returns once the files that the command names are those that the run is to use."""
    _wait_for_check(COMMAND, arguments)


def _wait_for_check(kind: str, words: Sequence[str]) -> bool:
    """Returns whether the answer was long in coming, as it is while a file is changed."""
    if VARIABLE not in os.environ:  # a replay
        return False
    import _socket  # `socket` would import a dozen more modules.

    address, number = os.environ[VARIABLE].split()
    connection, waiting = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET), None
    try:
        request = os.fsencode("\0".join([number, kind, os.getcwd(), *words]))
        connection.settimeout(None)
        connection.connect(f"\0{address}")
        connection.send(request[:LONGEST_REQUEST], _socket.MSG_NOSIGNAL)
        connection.settimeout(_PROMPT_SECONDS)
        try:
            connection.recv(1)
        except _socket.timeout:
            waiting = _socket.socket(_socket.AF_UNIX)
            waiting.connect_ex(_waiting_address())  # It is refused if there is no time limit.
            connection.settimeout(None)
            connection.recv(1)
    except (ConnectionError, FileNotFoundError):  # The run is over, or on another machine.
        pass
    finally:
        for each in filter(None, [connection, waiting]):
            each.close()
    return waiting is not None


def _waiting_address() -> str:
    """As `client.waiting_address`, which a Python without gpusched's dependencies cannot import."""
    import json

    address = json.loads(os.environ.get("GPUSCHED_TRIAL", "{}")).get("address", "")
    return f"\0{address}-waiting"
