"""Keeps an in-memory study on disk, as a journal that Optuna itself can open.

Lines are written directly: a JournalStorage would hold every trial a second time, and lock and
sync the file for each call. What others append to the file is taken into the study, and such a
file is from then on only appended to.
"""

import copy
import inspect
import itertools
import os
import shutil
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.errors import SetupError
from gpusched._record.atomic import replacing
from gpusched._record.eventlog import LineFile
from gpusched._record.recorder import Recorder
from gpusched._study import compat
from gpusched._study.enqueued import queued_params
from gpusched._study.storage import journal_reading as reading
from gpusched._study.storage.journal_lines import (
    DROPPED,
    Line,
    LineMaker,
    Op,
    encode,
    line_of,
    reported,
    state_of,
)
from gpusched._study.storage.opening import mend_last_line


class Mirror:
    """Passes storage calls on, from any thread, and writes each change under the storage's lock."""

    def __init__(
        self, study: optuna.Study, recorder: Recorder, on_change: Callable[[int], None]
    ) -> None:
        """`on_change` gets the id of a trial that was changed other than through a call here."""
        self._study, self._recorder, self._on_change = study, recorder, on_change
        self._memory = compat.MemoryStudy(study)
        self._storage, self._info = self._memory.storage, self._memory.content
        self._path = recorder.folder.journal
        self._is_closed = False
        with self._memory.lock:
            self._reset()
            self._is_shared = self._path.exists() and reading.has_lines_of_others(
                self._path.read_bytes()
            )
            if not (self._is_shared and self._continue_file()):
                self._write_anew()

    def _reset(self) -> None:
        self._lines = LineMaker(self._recorder.secrets)
        self._unwritten: deque[Line] = deque()
        self._ids: list[int] = []  # in the file, by trial number
        self._next_id = self._offset = 0
        self._unfinished: dict[int, FrozenTrial | None] = {}  # each as it was last written
        self._attrs: dict[tuple[Op, str], object] = {}
        self._needs_rewriting = False

    def __call__(self, method: str, *args: object, **kwargs: object) -> Any:
        call = getattr(self._storage, method)
        if not (method.startswith("set_") or method == "create_new_trial"):
            return call(*args, **kwargs)
        if kwargs:
            signature = inspect.signature(getattr(BaseStorage, method))
            args = signature.bind(None, *args, **kwargs).args[1:]
        with self._memory.lock:
            if self._is_closed:  # a trial from `ask` may outlive the run
                return call(*args)
            self._take_in()
            number = self._memory.number_of(args[0]) if method.startswith("set_trial") else None
            if self._info.trials:
                self._write(self._missed(len(self._info.trials) - 1 if number is None else number))
            result = call(*args)
            if method.startswith("set_study"):  # it may be the same object, with other content
                self._attrs.pop((Op[method[4:].upper()], str(args[1])), None)
            if number is None:
                self._write(self._study_attrs())
                self._write(self._new_trials())
            else:
                self._write(self._change(method, number, args[1:]))
            return result

    def revise(
        self,
        trial_id: int,
        reports: dict[int, float],
        dropped: set[Any],
        user_keys: Collection[str] = (),
    ) -> None:
        """Stores many reports at once, and removes the steps or attributes in `dropped`."""
        with self._memory.lock:
            self._take_in()
            trial = self._storage.get_trial(trial_id)
            self._storage.check_trial_is_updatable(trial_id, trial.state)
            self._write(self._missed(trial.number))
            trial = copy.copy(trial)
            trial.intermediate_values = trial.intermediate_values | reports
            trial.user_attrs = {k: v for k, v in trial.user_attrs.items() if k not in user_keys}
            self._needs_rewriting |= bool(user_keys)
            for key in dropped:
                if isinstance(key, str):
                    trial.system_attrs = {k: v for k, v in trial.system_attrs.items() if k != key}
                else:
                    trial.intermediate_values.pop(key, None)
                self._needs_rewriting = True  # a journal cannot take anything back
            self._memory.put(trial)
            self._unfinished[trial.number] = trial
            trial_id = self._ids[trial.number]
            lines = (reported(trial_id, step, value) for step, value in reports.items())
            self._write(
                line | {DROPPED: True} if line["step"] in dropped else line for line in lines
            )

    def sync(self) -> None:
        with self._memory.lock:
            self._catch_up()
        self._file.sync()

    def close(self) -> None:
        with self._memory.lock:
            self._catch_up()
            self._is_closed = True
            if self._needs_rewriting and not self._is_shared:
                with suppress(OSError):
                    self._write_anew(self._file)
            self._file.close()

    # ---- from the study to the file ----

    def _write_anew(self, open_file: LineFile | None = None) -> None:
        self._reset()
        name, directions = self._study.study_name, self._study.directions
        first = line_of(Op.CREATE_STUDY, study_name=name, directions=directions)
        with replacing(self._path, durably=self._path.exists()) as partial:
            with partial.open("wb") as file:
                whole = itertools.chain([first], self._study_attrs(), self._new_trials())
                file.writelines(map(encode, whole))
                self._offset = file.tell()
            if self._is_shared:
                self._keep_copy()
        if open_file:
            open_file.reopen()
        else:
            self._file = LineFile(self._path)

    def _keep_copy(self) -> None:
        names = (self._path.with_name(f"study-kept-{n}.journal") for n in itertools.count(1))
        kept = next(path for path in names if not os.path.lexists(path))
        shutil.copyfile(self._path, kept)
        self._is_shared = False
        self._recorder.warn(
            f"Another program has changed {self._path} in a way that does not fit the study in "
            f"memory. That file is kept as {kept.name}, and the mirror is written anew."
        )

    def _write(self, lines: Iterable[Line]) -> None:
        """Appends lines. After an error they wait, since a gap would shift the trials' numbers."""
        self._unwritten.extend(lines)
        try:
            while self._unwritten:
                self._file.append(text := encode(self._unwritten[0]))
                line, start = self._unwritten.popleft(), self._file.position - len(text)
                passed, self._offset = self._offset, start + len(text)
                if passed < start:  # another writer came between the last look and this line
                    is_new = any(x["op_code"] == Op.CREATE_TRIAL for x in (line, *self._unwritten))
                    self._adopt(self._file.read_from(passed)[: start - passed], is_new)
        except OSError as error:
            self._recorder.on_error(error)

    def _catch_up(self) -> None:
        """Writes the changes made past the mirror, as by a trial that `ask` made before the run."""
        self._take_in()
        self._write(self._study_attrs())
        for number in [*self._unfinished, *range(len(self._ids), len(self._info.trials))]:
            self._write(self._missed(number))

    def _missed(self, number: int) -> list[Line]:
        """The lines that a trial lacks. A trial has changed if the storage has a new object."""
        known, trial = len(self._ids), self._info.trials[number]
        if number >= known:
            lines, changed = [*self._new_trials()], self._info.trials[known:]
        elif self._unfinished.get(number, trial) is not trial:
            lines, changed = [*self._lines.changed_trial(self._ids[number], trial)], [trial]
            self._note(trial)
        else:
            return []
        for trial in changed:
            self._on_change(compat.trial_id(trial))
        return lines

    def _note(self, trial: FrozenTrial) -> None:
        if trial.state.is_finished():
            self._unfinished.pop(trial.number, None)
        else:
            self._unfinished[trial.number] = trial

    def _new_trials(self) -> Iterator[Line]:
        for trial in self._info.trials[len(self._ids) :]:
            self._ids.append(self._next_id)
            self._next_id += 1
            self._note(trial)
            yield from self._lines.new_trial(self._ids[-1], trial)

    def _current_attrs(self) -> dict[tuple[Op, str], object]:
        user = {(Op.STUDY_USER_ATTR, k): v for k, v in self._info.user_attrs.items()}
        return user | {(Op.STUDY_SYSTEM_ATTR, k): v for k, v in self._info.system_attrs.items()}

    def _study_attrs(self) -> Iterator[Line]:
        for key, value in self._current_attrs().items():
            if key not in self._attrs or self._attrs[key] is not value:
                self._attrs[key] = value
                yield self._lines.attr(*key, value, study_id=0)

    def _change(self, method: str, number: int, args: tuple[Any, ...]) -> Iterator[Line]:
        trial, trial_id = self._info.trials[number], self._ids[number]
        self._note(trial)
        if method == "set_trial_param":
            self._needs_rewriting |= self._lines.clashes(args[0], args[2])
            yield self._lines.param(trial_id, *args)
        elif method == "set_trial_intermediate_value":
            yield reported(trial_id, *args)
        elif method == "set_trial_state_values":
            yield state_of(trial_id, trial)
        else:
            yield self._lines.attr(Op[method[4:].upper()], *args, trial_id=trial_id)

    # ---- from the file to the study ----

    def _continue_file(self) -> bool:
        """Opens the file for appending. Returns False if it no longer fits the study."""
        with self._path.open("r+b") as file:
            mend_last_line(file)
        try:
            held = reading.read_mirror(self._path, self._recorder.secrets)
        except SetupError:
            return False
        if not all(map(_may_become, held.trials, self._info.trials)):
            return False
        self._file, self._offset, self._next_id = LineFile(self._path), held.size, held.next_id
        self._info.user_attrs = held.user_attrs | self._info.user_attrs
        notes = {k: v for k, v in held.system_attrs.items() if k.startswith("dashboard:")}
        self._info.system_attrs = held.system_attrs | self._info.system_attrs | notes
        for trial in held.trials:
            self._ids.append(compat.trial_id(trial))
            if trial.number == len(self._info.trials):
                self._storage.create_new_trial(self._memory.id, trial)
            if not trial.state.is_finished():
                self._unfinished[trial.number] = None
        self._catch_up()
        return True

    def _take_in(self) -> None:
        if data := self._file.read_from(self._offset):
            whole = data[: data.rfind(b"\n") + 1]
            self._offset += len(whole)
            self._adopt(whole, bool(self._unwritten) or len(self._ids) < len(self._info.trials))

    def _adopt(self, data: bytes, id_is_taken: bool) -> None:
        """Applies others' lines. `id_is_taken` says that an unwritten trial has the next id."""
        study_id = self._memory.id
        for line in filter(None, map(reading.parse_line, data.splitlines())):
            self._is_shared, is_ours = True, line.get("study_id") == 0
            if line["op_code"] == Op.CREATE_TRIAL:
                if id_is_taken:
                    self._write_anew(self._file)
                    return
                self._next_id += 1
                if is_ours:
                    self._ids.append(self._next_id - 1)
                    self._storage.create_new_trial(study_id, reading.trial_in(line))
                    self._adopted(len(self._ids) - 1)
            elif is_ours:
                reading.apply_line(line, self._storage, study_id)
                self._attrs = self._current_attrs()
            elif line.get("trial_id") in self._ids:
                number = self._ids.index(line["trial_id"])
                reading.apply_line(line, self._storage, compat.trial_id(self._info.trials[number]))
                self._adopted(number)

    def _adopted(self, number: int) -> None:
        self._note(self._info.trials[number])
        self._on_change(compat.trial_id(self._info.trials[number]))


def _may_become(held: FrozenTrial, trial: FrozenTrial) -> bool:
    """Whether appending to the file can make its trial the study's."""
    if held.state.is_finished():
        return (held.state, held.values) == (trial.state, trial.values)
    if held.state == TrialState.WAITING:
        return queued_params(held) == queued_params(trial)
    return trial.state != TrialState.WAITING and held.params.keys() <= trial.params.keys()
