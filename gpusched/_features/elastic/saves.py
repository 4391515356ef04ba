"""Finds the moments at which a trial can be stopped and lose nothing, from its checkpoint's files.

A step is over when it has been saved, reported, and followed by the trial's usual further calls
(`should_prune`, `log`). Scripts do these in any order, which is learned from the steps before.
"""

from gpusched._record.saved_files import Files, Stamp

_CLOCK_SLACK = 0.02  # a file's time comes from a coarser clock
_AT_ONCE = 0.15  # seconds
_PATIENCE = 10  # reports
_SHORT_STEP = 0.25  # too short to catch between its save and the next report, and cheap to repeat


class SavePoints:
    """Follows one attempt. The `at_` and `between_` methods say whether it can be stopped now."""

    def __init__(self, files: Files) -> None:
        self.has_saved = self.saved_lately = False
        self._at_report = files
        self._reported_at: float | None = None
        self._saves_before_reporting = False
        self._step_is_saved = self._skips_saves = False
        self._files_to_follow = 0  # how many a save has, where it comes after the report
        self._reports = 0
        self._calls = 0  # since the last report
        self._usual_calls: int | None = None

    def at_report(self, files: Files, now: float) -> bool:
        changed, before = self._changed(files), self._reported_at
        if before is not None:
            usual = self._usual_calls
            self._usual_calls = self._calls if usual is None else min(usual, self._calls)
        self._reports += 1
        self.saved_lately, follows = bool(changed), False
        if changed:
            self.has_saved |= before is not None  # what it wrote at its start may be no state
            self._saves_before_reporting |= before is None
            follows = self._followed_last_report(changed, now)
            self._files_to_follow = len(changed) if follows else 0
        self._skips_saves |= before is not None and not changed
        self._step_is_saved = bool(changed) and not follows
        self._at_report, self._reported_at, self._calls = files, now, 0
        return self._step_is_saved and self._has_made_its_calls()

    def at_further_call(self, files: Files) -> bool:
        self._calls += 1
        return self.between_calls(files) or (self._step_is_saved and self._has_made_its_calls())

    @property
    def saves_nothing(self) -> bool:
        return self._reports >= _PATIENCE and not self.has_saved

    @property
    def expects_save(self) -> bool:
        """Whether a save is likely to come next, with no call after it."""
        return self._files_to_follow > 0 and self._has_made_its_calls()

    def between_calls(self, files: Files) -> bool:
        return self.expects_save and len(self._changed(files)) >= self._files_to_follow

    def _has_made_its_calls(self) -> bool:
        return self._calls >= (self._usual_calls or 0)

    def _changed(self, files: Files) -> list[Stamp]:
        return [stamp for name, stamp in files.items() if self._at_report.get(name) != stamp]

    def _followed_last_report(self, changed: list[Stamp], now: float) -> bool:
        """Whether the save belongs to the step that was reported last.

        An unclear case counts as no, so that a step is at worst done again, and never unreported.
        """
        before = self._reported_at
        if before is None or self._saves_before_reporting or now - before < _SHORT_STEP:
            return False
        # Where it saves at some steps only, an early save may be one that validation follows.
        soon = before + max(_AT_ONCE, 0 if self._skips_saves else (now - before) / 4)
        return all(before - _CLOCK_SLACK <= stamp.modified < soon for stamp in changed)
