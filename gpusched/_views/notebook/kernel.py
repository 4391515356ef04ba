"""What the views need of the Jupyter kernel that they run in."""

import io
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TextIO, cast


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def publish(data: dict[str, str], display_id: str, update: bool) -> None:
    """Shows a display, or updates every copy of it that the front end knows."""
    sys.modules["IPython"].display.display(data, raw=True, display_id=display_id, update=update)


@dataclass(frozen=True)
class Cell:
    name: str  # its id, or its code where the front end sends none
    execution: str


def current_cell() -> Cell:
    request = getattr(_shell(), "parent_header", None) or {}
    name = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code", "")
    return Cell(name, request.get("header", {}).get("msg_id", ""))


def before_each_cell(callback: Callable[[], None]) -> Callable[[], None]:
    """Calls back before any cell runs. Returns the function that ends this."""
    events = _shell().events

    def listener(*info: object) -> None:
        callback()

    events.register("pre_run_cell", listener)
    return lambda: events.unregister("pre_run_cell", listener)


def cell_name(file: str) -> str | None:
    """The name, such as "Cell In[3]", of the cell whose code has this file name."""
    name_of = getattr(getattr(_shell(), "compile", None), "format_code_name", None)
    parts = name_of and name_of(file)
    return " ".join(parts) if parts else None


def cell_stream() -> TextIO | None:
    """Gives a stream into the current cell. sys.stderr writes to whichever cell ran last."""
    is_kernels = all(hasattr(sys.stderr, name) for name in ("session", "pub_thread", "topic"))
    return cast(TextIO, _CellStream(sys.stderr)) if is_kernels else None


class _CellStream(io.TextIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream, self._parent = stream, dict(stream.parent_header)

    def write(self, text: str) -> int:
        stream, content = self._stream, {"name": "stderr", "text": text}
        stream.session.send(
            stream.pub_thread, "stream", content, parent=self._parent, ident=stream.topic
        )
        return len(text)
