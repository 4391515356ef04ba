"""Guesses which changes overlapping trials could miss, so that they are accepted in order.

A change that is expected in vain costs time. One that comes unexpected and late stops the run.
"""

from collections import deque
from collections.abc import Iterator
from functools import cached_property

from gpusched._features.state import environment, positions
from gpusched._features.state.extension import Variables
from gpusched._features.state.sentinels import Sentinels
from gpusched._features.state.source.accesses import Path, Use, suspects, value_at
from gpusched._worker.objects.kinds import ATTRIBUTE, Kind, is_of_library, kind_of

AT_ANY_TIME, BY_A_LIBRARY, IN_EVERY_TRIAL = "at any time", "by a library", "in every trial"
FIRST_TRIALS = 8  # A library that has changed nothing by their end is no longer expected to.


def expected_changes(variables: Variables) -> Iterator[str]:
    """Gives the constants above, and the labels of variables that are filled on first use."""
    snapshot, accesses = variables.snapshot, variables.accesses
    writes = [a for a in accesses.writes if not a.context.fill or a.use is Use.MUTATE]
    added_to = {a.path for a in writes if a.use in (Use.ADD, Use.JOIN)}
    resets = [a for a in writes if a.use is Use.ASSIGN and a.path in added_to]
    likely = [*suspects(writes, accesses.reads), *resets]
    if any(a.context.certain and not a.context.record for a in likely):
        yield IN_EVERY_TRIAL
    held = {type(v) for v in snapshot.objects.values() if kind_of(v) is not Kind.BOOKKEEPING}
    if (
        likely
        or cached_property in held
        or any(_cannot_be_summed(value_at(snapshot, path)) for path in added_to)
        or not Sentinels(snapshot, accesses, 0).are_complete
        or any(positions.is_used_directly(file, accesses) for file in variables.files)
        or any(environment.may_be_assigned_by(f, variables.sources) for f in variables.functions)
    ):
        yield AT_ANY_TIME
    for root, steps in (a.path for a in accesses.writes if a.context.fill):
        owner = value_at(snapshot, Path(root, steps[:-1]))
        is_named = steps and steps[-1][0] == ATTRIBUTE and id(owner) in snapshot.objects
        yield snapshot.label_of(owner, steps[-1]) if is_named else AT_ANY_TIME
    if any(map(is_of_library, held)):
        yield BY_A_LIBRARY


def _cannot_be_summed(value: object) -> bool:
    return isinstance(value, bool) or (isinstance(value, deque) and value.maxlen is not None)
