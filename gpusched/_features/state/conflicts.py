"""Decides whether an attempt's changes agree with those of the trials that it overlapped."""

import enum
import operator
from collections.abc import Sequence
from typing import NamedTuple

from gpusched._features.state.log import Accepted, Delta, Form

Unseen = Sequence[tuple[Accepted, Delta]]
"""What has been accepted, and was not among the values that the attempt started from."""

EXCLUSIVE = (Form.FILLED, Form.EXCLUSIVE)


class Finding(enum.Enum):
    """The gravest is last."""

    STALE = 1  # it has read a value that another trial changed, which may never change again
    CONFLICT = 2


class Disagreement(NamedTuple):
    finding: Finding
    delta: Delta  # the other trial's


def is_exclusive(delta: Delta, read_results: bool) -> bool:
    """A trial that looks at others' results may assign only because it has not seen them all."""
    return delta.form in EXCLUSIVE or (delta.form is Form.CONDITIONAL and read_results)


def disagreement(own: Sequence[Delta], unseen: Unseen, read_results: bool) -> Disagreement | None:
    compared = {d.label: d for d in own if is_exclusive(d, read_results) or d.form is Form.CACHED}
    assigned = {each.label for each in own if each.form is Form.ASSIGNED}
    found = []
    for _, other in unseen:
        if (mine := compared.get(other.label)) is None:
            is_missed = other.form is Form.ASSIGNED and other.label not in assigned
            if is_missed or other.form in EXCLUSIVE:
                found.append(Disagreement(Finding.STALE, other))
        elif not (mine.digest and mine.digest == other.digest):
            is_first_use = mine.form in (Form.CACHED, Form.FILLED)
            found.append(Disagreement(Finding.STALE if is_first_use else Finding.CONFLICT, other))
        elif mine.form is Form.EXCLUSIVE:  # Making it twice may differ from making it once.
            found.append(Disagreement(Finding.STALE, other))
    return max(found, key=lambda each: each.finding.value, default=None)


def voids(number: int, own: Sequence[Delta], unseen: Unseen) -> set[tuple[str, int]]:
    """The deltas, its own or others', that would not have been made one trial after another."""
    void = set()
    for entry, other in unseen:
        for mine in (each for each in own if each.form is not Form.ASSIGNED):
            if mine.digest and (mine.label, mine.digest) == (other.label, other.digest):
                void.add(mine.key)
            elif mine.record and other.record and mine.record[0] == other.record[0]:
                first, later = (other, mine) if entry.number < number else (mine, other)
                assert first.record and later.record
                wins = getattr(operator, later.record[1])
                if not wins(float(later.record[2]), float(first.record[2])):
                    void.add(later.key)
    return void
