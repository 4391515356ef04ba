"""In a trial's process: starts from the accepted changes, and writes down its own."""

import gc
import os
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import _lru_cache_wrapper, cached_property
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import optuna

from gpusched._features.state import changes, gpu_values, positions
from gpusched._features.state.arrays import ArrayWatch
from gpusched._features.state.changes import Op
from gpusched._features.state.deltas import CannotCarry, DeltaWriter
from gpusched._features.state.environment import EnvironmentWatch
from gpusched._features.state.log import Accepted, ChangeLog, Delta, Manifest, private
from gpusched._features.state.replay import Replay
from gpusched._features.state.rules import Judge, Stack, Verdict
from gpusched._features.state.sentinels import Sentinels
from gpusched._features.state.source.accesses import READS, Accesses
from gpusched._features.state.source.reader import read_accesses
from gpusched._features.state.source.scope import TRIAL
from gpusched._model.assignment import FOLLOWER
from gpusched._worker.modules import is_library_file
from gpusched._worker.objects.kinds import is_users_function
from gpusched._worker.objects.snapshot import Snapshot
from gpusched._worker.objects.sources import Sources

VIEW = "GPUSCHED_VARIABLES"


class View(msgspec.Struct, frozen=True):
    """The part of the log from which an attempt starts."""

    number: int
    attempt: int
    folder: str
    size: int
    order: int  # its trial's place among the entries, which is nearly always its number
    lowest_open: int  # no entry will come before those of lower trials
    also_read: frozenset[str]  # variables to load, although no access was seen to read them

    def has(self, entry: Accepted, delta: Delta) -> bool:
        """A trial that runs again must not see what later trials have done."""
        is_earlier = entry.order <= self.order or entry.attempt is None
        return is_earlier and (delta.is_read or delta.label in self.also_read)


_decode_view = msgspec.json.Decoder(View).decode


class Variables:
    """The objective's variables in one process."""

    def __init__(
        self, objective: object, snapshot: Snapshot, sources: Sources | None = None
    ) -> None:
        self.snapshot, self.sources = snapshot, sources or Sources()
        self._objective, self.functions = objective, [*self.snapshot.functions]
        self.files = positions.files_being_read(snapshot)

    @cached_property
    def accesses(self) -> Accesses:
        call = self._objective, [frozenset([TRIAL])]
        return read_accesses(self.snapshot, self.sources, [call], self.functions)


class _TrialWatch:
    """Finds what one trial changes. Make it just before the objective runs."""

    def __init__(self, variables: Variables, number: int, assigns: bool, is_unsure: bool) -> None:
        self._variables, self._number, self._assigns = variables, number, assigns
        snapshot, self._sentinels = variables.snapshot, None
        if is_unsure:
            self._sentinels = Sentinels(snapshot, variables.accesses, number)
            self._sentinels.put()
        self._marked = self._sentinels.places if self._sentinels else {}
        unmarked = [a for key, a in snapshot.arrays.items() if (key, None) not in self._marked]
        self._arrays = ArrayWatch(unmarked, may_fork=True) if unmarked else None
        self._files = [*map(positions.PositionWatch, variables.files)]
        self._environment = EnvironmentWatch()

    def verdicts(self, raised_at: Stack | None) -> list[Verdict]:
        """Raises CannotCarry."""
        variables, snapshot = self._variables, self._variables.snapshot
        verdicts = [*self._environment.verdicts()]
        for file in self._files:
            verdicts += file.verdicts(snapshot, variables.accesses)
        found = [*self._sentinels.take()] if self._sentinels else []
        found += map(changes.of_array, self._arrays.changes() if self._arrays else ())
        found += changes.changes_in(snapshot, [*snapshot.objects.values()])
        if found or self._assigns:
            judge = Judge(snapshot, variables.accesses, self._number, self._marked)
            verdicts += judge.verdicts(found, raised_at)
            _refuse_cached_calls(snapshot, verdicts)
        return verdicts

    def close(self) -> None:
        if self._arrays:
            self._arrays.close()
        self._environment.close()


def _refuse_cached_calls(snapshot: Snapshot, verdicts: list[Verdict]) -> None:
    """Each process has its own `functools.cache`, so each would make the change again."""
    caches = (v for v in snapshot.objects.values() if type(v) is _lru_cache_wrapper)
    for code in (c.__wrapped__.__code__ for c in caches if is_users_function(c.__wrapped__)):
        lines = {(code.co_filename, line) for *_, line in code.co_lines()}
        for verdict in verdicts:
            change = verdict.change
            if verdict.site in lines and change.op in (Op.ADD, Op.EXTEND):
                reason = f"`{code.co_name}` does it, whose cache each trial fills anew"
                label = snapshot.label_of(change.owner, change.step)
                raise CannotCarry(label, verdict.site, reason)


class VariablesExtension:
    def __init__(self, objective: object, variables: Variables) -> None:
        self._objective, self._sources = objective, variables.sources
        self._assigns = any(each.context.certain for each in variables.accesses.writes)
        self._is_unsure = bool(variables.accesses.uncertain)
        held = variables.snapshot.objects
        self._for_gpu = [each for each in gpu_values.tensors_from_gpus() if id(each) in held]
        self._variables: Variables | None = variables
        self._replay: Replay | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A new interpreter takes a snapshot of its own copies."""
        return vars(self) | {"_variables": None}

    def advance(self, environment: dict[str, str]) -> None:
        """Makes the settled changes in a supervisor, so that not each of its trials has to."""
        view = _decode_view(environment[VIEW]) if VIEW in environment else None
        if view and view.size and self._variables:
            self._replay_for(view, self._variables).catch_up(
                lambda entry, delta: entry.order < view.lowest_open and view.has(entry, delta),
                plain_only=True,
            )
            gc.freeze()

    def _replay_for(self, view: View, variables: Variables) -> Replay:
        self._replay = self._replay or Replay(variables.snapshot, ChangeLog(Path(view.folder)))
        self._replay.log.read(view.size)
        return self._replay

    @contextmanager
    def around(self, trial: optuna.Trial) -> Iterator[None]:
        if (text := os.environ.get(VIEW)) is None:  # a replay of one trial
            yield
            return
        # Each step is skipped where it can be, since its code's pages would be copied.
        view, pid = _decode_view(text), os.getpid()
        variables = self._variables or Variables(
            self._objective, Snapshot.of(self._objective, trial.study), self._sources
        )
        try:
            if view.size:
                self._replay_for(view, variables).catch_up(view.has)
        except CannotCarry as obstacle:
            _write(view, Manifest(obstacle=str(obstacle)))
            raise
        if self._for_gpu or gpu_values.stand_ins():
            self._use_own_gpu(variables, view.number)
        _watch_imports(variables.snapshot)
        raised_at = None
        with closing(_TrialWatch(variables, view.number, self._assigns, self._is_unsure)) as watch:
            try:
                yield
            except BaseException as error:
                frames = traceback.walk_tb(error.__traceback__)
                raised_at = [(frame.f_code, line) for frame, line in frames]
                raise
            finally:
                if os.getpid() == pid and not os.environ.get(FOLLOWER):  # rank 0's changes count
                    _send(variables.snapshot, watch, view, raised_at)

    def _use_own_gpu(self, variables: Variables, number: int) -> None:
        """Of what earlier searches left, only that which the objective computes with goes there."""

        def is_read(value: object) -> bool:
            matches = variables.accesses.concerning(value, None, number)
            return any(each.access.use in READS for each in matches)

        gpu_values.note_tensors(self._for_gpu)
        gpu_values.move_to_gpu([*filter(is_read, self._for_gpu)])
        for stand_in in filter(is_read, gpu_values.stand_ins()):
            variables.snapshot.replace(stand_in, stand_in.load())


def _send(snapshot: Snapshot, watch: _TrialWatch, view: View, raised_at: Stack | None) -> None:
    try:
        if not (verdicts := watch.verdicts(raised_at)):
            return
        writer = DeltaWriter(snapshot, Path(view.folder), f"{view.number}-{view.attempt}")
        manifest = Manifest(tuple(writer.write(verdicts)))
    except CannotCarry as obstacle:
        manifest = Manifest(obstacle=str(obstacle))
    except Exception as error:
        traceback.print_exc()
        manifest = Manifest(obstacle=str(CannotCarry("the variables", None, repr(error))))
    _write(view, manifest)


def _write(view: View, manifest: Manifest) -> None:
    path = ChangeLog(Path(view.folder)).manifest(view.number, view.attempt)
    with open(path, "wb", opener=private) as file:
        file.write(msgspec.json.encode(manifest))


def _watch_imports(snapshot: Snapshot) -> None:
    """Adds the user's modules that only the trial imports, as their import leaves them."""
    execute, loading, loaded = SourceFileLoader.exec_module, list[object](), list[ModuleType]()

    def exec_module(loader: Any, module: ModuleType) -> None:
        if is_library_file(str(loader.path)):
            execute(loader, module)
            return
        loading.append(module)
        try:
            execute(loader, module)
            loaded.append(module)
        finally:
            loading.pop()
        while loaded and not loading:  # modules fill one another's registries while they load
            snapshot.add_module(loaded.pop())

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]


def catch_up_in_rank(objective: object, study: optuna.Study) -> None:
    """Gives a rank that has run the script again the same values as rank 0 has."""
    view = _decode_view(os.environ[VIEW])
    replay = Replay(Snapshot.of(objective, study), ChangeLog(Path(view.folder)))
    replay.log.read(view.size)
    replay.catch_up(view.has)
