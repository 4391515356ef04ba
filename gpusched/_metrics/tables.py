"""Follows a column of a printed table: a line of names, then rows of numbers."""

import itertools
import re
from dataclasses import dataclass

from gpusched._metrics.numbers import Printed, read_number, with_ascii_minus

_LONGEST_ROW = 2000
_SEPARATORS = [re.compile(mark) for mark in (r"[|│┃]", r"\t", r",", r"\s{2,}", r"\s+")]
_BAR = re.compile(r": +\d+%.*")  # YOLO prints its table as the labels of progress bars
_NUMERIC = re.compile(r"[+-]?(?:\.?\d[^\s=]*(?: \S+)?|nan|inf)|-*|No log", re.IGNORECASE)
_WORD = re.compile(r"\w")
_TOTALS = ("all", "total", "overall")


def _cells(line: str, separator: re.Pattern[str]) -> list[str]:
    line = _BAR.sub("", line).strip().strip("|│┃")
    return [cell.strip().strip('"') for cell in separator.split(line)]


def _are_names(cells: list[str]) -> bool:
    return len(cells) > 1 and not any((c and _NUMERIC.fullmatch(c)) or "=" in c for c in cells)


def _is_row(cells: list[str]) -> bool:
    """Its first cell may be a label, and in a wide table one more."""
    words = [cell for cell in cells[1:] if not _NUMERIC.fullmatch(cell)]
    return len(words) <= (len(cells) > 3) and not cells[0].endswith(":")


def _title(cell: str) -> str:
    """Ultralytics brackets a run of columns: Box(P  R  mAP50  mAP50-95)."""
    return cell.rpartition("(")[2].rstrip(")") if ("(" in cell) != (")" in cell) else cell


@dataclass(frozen=True)
class _Layout:
    separator: re.Pattern[str]
    width: int
    places: list[int]


class Column:
    def __init__(self, name: str) -> None:
        self._name = name
        self._candidates: list[_Layout] = []  # of the line before, if a row follows it
        self._layout: _Layout | None = None
        self._label: str | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._layout or self._candidates)

    def read(self, line: str) -> Printed | None:
        """Give it each line with the name, and every line while it is open."""
        if len(line) > _LONGEST_ROW or not _WORD.search(line):
            return None
        line, candidates, self._candidates = with_ascii_minus(line), self._candidates, []
        for layout in [*candidates, *filter(None, [self._layout])]:
            cells = _cells(line, layout.separator)
            if len(cells) == layout.width and _is_row(cells):
                if layout is not self._layout:
                    self._layout, self._label = layout, None
                return self._from_row(cells, layout)
        if self._name in line:
            self._candidates = self._layouts(line)
        if self._layout and self._is_another_header(line, self._layout):
            self._layout = None
        return None

    def _layouts(self, line: str) -> list[_Layout]:
        layouts = []
        for separator in _SEPARATORS:
            cells = _cells(line, separator)
            places = [place for place, cell in enumerate(cells) if _title(cell) == self._name]
            if places and _are_names(cells):
                layouts.append(_Layout(separator, len(cells), places))
        return layouts

    @staticmethod
    def _is_another_header(line: str, layout: _Layout) -> bool:
        """A sentence with as many words as the table has columns is none."""
        cells = _cells(line, layout.separator)
        is_spaced = layout.separator is not _SEPARATORS[-1] or "  " in line
        return is_spaced and len(cells) == layout.width and _are_names(cells)

    def _from_row(self, cells: list[str], layout: _Layout) -> Printed | None:
        label = "" if _NUMERIC.fullmatch(cells[0]) else re.sub(r"\d", "", cells[0].lower())
        if self._label is None or label in _TOTALS:
            self._label = label
        if label != self._label:
            return None if self._label in _TOTALS else Printed(None, "its table has several rows")
        if len({cells[place] for place in layout.places}) > 1:
            return Printed(None, "several columns have that name")
        return read_number(cells[layout.places[0]])


def column_names(output: str) -> list[str]:
    lines = [line for line in output.splitlines() if _WORD.search(line)]
    names: list[str] = []
    for header, row in dict.fromkeys(itertools.pairwise(lines)):
        for separator in _SEPARATORS if len(header) + len(row) <= _LONGEST_ROW else ():
            titles = _cells(header, separator)
            if _are_names(titles) and len(cells := _cells(row, separator)) == len(titles):
                names += map(_title, titles) if _is_row(cells) else ()
                break
    return [name for name in names if name[:1].isalpha()]
