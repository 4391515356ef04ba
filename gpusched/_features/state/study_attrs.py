"""In the scheduler: makes `study.set_user_attr` take effect in the order of the trials' numbers."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpusched._engine.attempt import Attempt
from gpusched._engine.protocols import Hook
from gpusched._model.outcome import Outcome
from gpusched._study import compat
from gpusched._study.parts import Parts
from gpusched._study.storage.proxy import is_in_memory
from gpusched._worker.pickling import dumps
from gpusched._worker.remote import study_id


@dataclass
class _Uses:
    """What an attempt has done with the study's attributes."""

    written: dict[str, Any] = field(default_factory=dict)  # The study gets them with the result.
    seen: dict[str, Any] | None = None  # the study's own, when it first read them
    written_before: frozenset[str] = frozenset()  # by then
    is_accepted: bool = False


class StudyAttrsHook(Hook):
    def __init__(self, parts: Parts) -> None:
        self._parts, self._id = parts, study_id(parts.study)
        self._uses: dict[int, _Uses] = defaultdict(_Uses)
        self._overlapping: set[int] = set()
        parts.source.storage_calls.update(
            get_study_user_attrs=self._get, set_study_user_attr=self._set
        )

    @property
    def _storage(self) -> Any:
        return compat.storage_of(self._parts.study)

    def _stored(self) -> dict[str, Any]:
        return dict(self._storage.get_study_user_attrs(self._id))

    def _get(self, number: int, study_id: int) -> Any:
        if study_id != self._id:
            return self._storage.get_study_user_attrs(study_id)
        uses = self._uses[number]
        if uses.seen is None:
            uses.seen, uses.written_before = self._stored(), frozenset(uses.written)
        return self._stored() | uses.written

    def _set(self, number: int, study_id: int, key: str, value: Any) -> None:
        if study_id != self._id:
            self._storage.set_study_user_attr(study_id, key, value)
            return
        is_json = not is_in_memory(self._storage.real)  # A bad value must raise in the trial.
        self._uses[number].written[key] = json.loads(json.dumps(value)) if is_json else value

    async def before_attempt(self, attempt: Attempt) -> None:
        earlier = self._parts.recorder.summary.trials[attempt.number].attempts[: attempt.index]
        if not (earlier and earlier[-1].resized):  # A resized trial goes on where it was.
            self._uses.pop(attempt.number, None)
        if self._parts.isolation.is_first(attempt.number):
            self._overlapping.discard(attempt.number)
        else:
            self._overlapping.add(attempt.number)

    def on_result(self, attempt: Attempt) -> None:
        attempt.provisional |= attempt.number in self._uses

    async def validate(self, attempt: Attempt, outcome: Outcome) -> None:
        number, isolation = attempt.number, self._parts.isolation
        if (uses := self._uses.get(number)) is None:
            return
        await isolation.turn(number)
        if (seen := uses.seen) is None or number not in self._overlapping:
            return
        now = await self._parts.study_thread.call(self._stored)
        for key in sorted(now.keys() - uses.written_before, key=str):
            if key not in seen or _differ(seen[key], now[key]):
                isolation.serialize(
                    "Trials run one at a time from now on, since they read `study.user_attrs` "
                    f"while others set {key!r} there. To use all GPUs, call trial.set_user_attr "
                    "instead. With --discard-state, trials do not wait for one another."
                )
                isolation.discard(number, "another trial changed `study.user_attrs`")

    async def accept(self, attempt: Attempt, outcome: Outcome) -> None:
        if uses := self._uses.get(attempt.number):
            uses.is_accepted = True

    @contextmanager
    def around_tell(self, number: int, outcome: Outcome) -> Iterator[None]:
        self._overlapping.discard(number)
        if (uses := self._uses.pop(number, None)) and uses.is_accepted:
            for key, value in uses.written.items():
                self._storage.set_study_user_attr(self._id, key, value)
        yield


def _differ(old: object, new: object) -> bool:
    return old is not new and dumps(old) != dumps(new)
