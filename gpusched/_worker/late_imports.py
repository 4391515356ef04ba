"""Notes the libraries that a trial imports, so that the template can load them for later ones."""

import itertools
import os
import sys
from types import FrameType
from typing import Any

from gpusched._worker.modules import is_library, is_library_file


class LateImports:
    """Stops noting once the user's code sets a variable, which the next import may depend on."""

    def __init__(self) -> None:
        self._last_before = next(reversed(sys.modules))
        self._noted: list[str] | None = None
        self._putenv = os.putenv
        os.putenv = self._watched_putenv

    def names(self) -> tuple[str, ...]:
        return tuple(filter(is_library, self._so_far() if self._noted is None else self._noted))

    def _so_far(self) -> list[str]:
        # From the end: touching every name would copy pages that are shared with the template.
        newest_first = reversed(sys.modules)
        return list(itertools.takewhile(self._last_before.__ne__, newest_first))[::-1]

    def _watched_putenv(self, name: Any, value: Any) -> None:
        changed = os.environb.get(os.fsencode(name)) != os.fsencode(value)
        if changed and self._noted is None and _is_users(sys._getframe(1)):
            self._noted = self._so_far()
        self._putenv(name, value)


def _is_users(frame: FrameType) -> bool:
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    from_file = frame.f_globals.get("__name__", "").startswith("dotenv")
    return from_file or not is_library_file(frame.f_code.co_filename)
