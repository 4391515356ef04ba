"""Text in columns, and the room that a terminal has for it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len, set_cell_size

from gpusched._model.text import printable


@dataclass(frozen=True)
class Screen:
    """A terminal's size. The defaults are for output that goes to a file or a pipe."""

    columns: int = 200
    rows: int = 40

    @classmethod
    def of(cls, stream: TextIO) -> "Screen":
        with suppress(OSError, ValueError):
            columns, rows = os.get_terminal_size(stream.fileno())
            if columns and rows:
                return cls(max(columns, 40), max(rows, 24) - 1)  # the prompt takes a row
        return cls()

    def rows_for(self, lines: Sequence[str]) -> int:
        parts = (part for line in lines for part in printable(line).split("\n"))
        return sum(max(1, -(-cell_len(part) // self.columns)) for part in parts)


def clipped(text: str, width: int) -> str:
    """Puts a text on one line, and cuts it to a width."""
    text = printable(text).replace("\n", "\\n").replace("\t", " ")
    return text if cell_len(text) <= width else set_cell_size(text, width - 3) + "..."


def table(rows: Sequence[Sequence[str]], widest_cell: int = 1000) -> list[str]:
    cells = [[clipped(cell, widest_cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells]
