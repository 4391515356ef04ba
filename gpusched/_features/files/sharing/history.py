"""Works out whose version of a file plain Python would leave.

Trials side by side see old values of a record such as `best`, so some save where plain Python would
not. Each file therefore has a set of rules that could explain its writers: "every writer's version
replaces the last", and "it is written when this record is broken". Evidence removes rules.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

LAST_WRITER = ""  # the first rule. Each other is the name of a record


@dataclass
class History:
    rules: set[str]
    writers: set[int] = field(default_factory=set)
    placed: int | None = None  # whose version is at the path
    stored: set[int] = field(default_factory=set)  # whose versions are in the run folder

    def rules_with(self, records: Set[str]) -> set[str]:
        """Those that remain after a write by a trial that has assigned these records."""
        return self.rules & {LAST_WRITER, *records}

    def add(self, number: int, records: Set[str], has_read_it: bool) -> None:
        """A trial that has read the file builds on all earlier versions, whatever their numbers."""
        self.rules = self.rules_with(records)
        if has_read_it:
            self.writers.clear()
        self.writers.add(number)

    def note_skipped(self, records: Set[str]) -> None:
        """A trial that wrote the file has run again on current records, and has not written it."""
        self.rules -= {LAST_WRITER, *records}

    def candidates(self, holders: Mapping[str, int]) -> list[int]:
        """The trials whose versions may have to stay. The first is the most likely."""
        last = max(self.writers)
        by_record = {holders.get(rule, last) for rule in self.rules - {LAST_WRITER}} & self.writers
        found = sorted(by_record, reverse=True)
        is_last_possible = LAST_WRITER in self.rules or not found
        return found + [last] * (is_last_possible and last not in found)
