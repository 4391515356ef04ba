"""The errors that gpusched raises on purpose."""

import sys


class GpuschedError(Exception):
    """Base of gpusched's errors. The message names the cause and, where known, the remedy."""


class SetupError(GpuschedError, ValueError):
    """The run could not start; no trial was created."""

    def _render_traceback_(self) -> list[str]:
        """Has IPython show the message alone, without a page of gpusched's own frames."""
        return [f"{type(self).__name__}: {self}"]


class RunFailed(GpuschedError, RuntimeError):
    """Most trials failed, or a failure stopped the run. Finished trials are kept."""

    _exception = b""  # the objective's, packed, if the run was to stop at its first


class StorageFailed(RunFailed):
    """The storage could not do what was asked, and waiting will not help or was given up."""


def require_linux() -> None:
    platform: str = sys.platform
    if platform != "linux":
        raise SetupError(
            f"gpusched runs on Linux and WSL only, and this is {platform}. "
            "On Windows, run it inside WSL 2."
        )


def one_line(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    try:
        lines = str(error).strip().splitlines()
    except Exception:  # a broken __str__ must not hide the error itself
        lines = []
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
