"""Whether a run's script has reached its end, so that `resume` need not run it again."""

from contextlib import suppress

from gpusched._record.folder import RunFolder

_NAME = ".script-state"


def write(folder: RunFolder, has_ended: bool) -> None:
    with suppress(OSError):  # a full disk or a moved folder has been reported already
        (folder.home / _NAME).write_text("ended" if has_ended else "running")


def has_ended(folder: RunFolder) -> bool | None:
    """None for a run of an earlier release, which did not record it."""
    try:
        return (folder.home / _NAME).read_bytes() == b"ended"
    except FileNotFoundError:
        return None
