"""Works out which files a trial has written only because it saw an old value of a record.

Trials side by side see old values of a record such as `best`, so some save where plain Python would
not. Each file therefore has a set of rules that could explain its writers: "it is written whatever
the records are", and "it is written when this record is broken". Evidence removes rules.
"""

import time
from collections import Counter
from collections.abc import Mapping, Set

from gpusched._features.files.lookups import shape
from gpusched._features.files.sharing.writes import Writer

ALWAYS = ""  # the first rule. Each other is the name of a record
_BEST_VALUE = "the study's best value"  # a record for a trial that asks the study for results


class Records:
    def __init__(self) -> None:
        self._rules: dict[str, set[str]] = {}  # by path
        self._in_common: dict[str, frozenset[str]] = {}  # by shape, what all its writers assigned
        self._assigned: list[tuple[float, int, frozenset[str]]] = []  # when, and by which trial
        self._best: list[tuple[float, float, int]] = []  # when it was set, the loss, the trial
        self._run_again: dict[int, tuple[list[str], frozenset[str]]] = {}

    def best_value(self, number: int, loss: float | None, started: float) -> set[str]:
        """That record, if the trial has beaten all results that the study had at its start."""
        known = (best[1:] for best in self._best if best[0] < started)
        is_best = loss is not None and all((loss, number) < best for best in known)
        return {_BEST_VALUE} if is_best else set()

    def in_doubt(
        self, trial: Writer, started: float, lost: Set[str], paths: list[str], private: Set[str]
    ) -> list[str]:
        """The paths that plain Python may not have written. A second run will show."""
        stale = {
            name
            for at, number, records in self._assigned
            if at > started and number < trial.number
            for name in records & trial.records
        }
        lost, shapes = stale & {*lost, _BEST_VALUE}, Counter(map(shape, paths))

        def is_in_doubt(path: str) -> bool:
            # Of several files such as best-epoch-3, a trial that wins may have written too many.
            records = stale if shapes[shape(path)] > 1 else lost
            if path not in self._rules:
                return bool(records & self._in_common.get(shape(path), records))
            rules = self._rules_with(path, trial.records)
            return bool(rules & records) and (len(rules) > 1 or path not in private)

        if found := [*filter(is_in_doubt, paths)]:
            self._run_again[trial.number] = found, trial.records
        return found

    def _rules_with(self, path: str, records: Set[str]) -> set[str]:
        possible = {ALWAYS, *records}
        return self._rules.get(path, possible) & possible

    def accept(self, trial: Writer, loss: float | None, paths: Set[str]) -> None:
        """Takes in the evidence of a trial that has written these paths."""
        now, number = time.time(), trial.number
        records = trial.records
        if loss is not None and not (self._best and self._best[-1][1:] < (loss, number)):
            self._best.append((now, loss, number))
            records |= {_BEST_VALUE}  # the first trial may save without asking for results
        if records:
            self._assigned.append((now, number, records))
        for path in paths:
            self._rules[path] = self._rules_with(path, records)
            self._in_common[shape(path)] = self._in_common.get(shape(path), records) & records
        written, assigned = self._run_again.pop(number, ([], frozenset()))
        for path in set(written) - paths if trial.is_complete else ():
            self._rules[path] = self._rules.get(path, {*assigned}) & (assigned - trial.records)

    def is_superseded(self, trial: Writer, path: str, holders: Mapping[str, int]) -> bool:
        """Whether the file goes with a record that an earlier trial holds."""
        if self._best:
            holders = {**holders, _BEST_VALUE: self._best[-1][2]}
        rules = self._rules_with(path, trial.records)
        return {holders.get(rule, trial.number) < trial.number for rule in rules} == {True}
