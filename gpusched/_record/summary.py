"""The state of a run, folded from its events."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpusched._model import events as ev
from gpusched._model.devices import Gpu
from gpusched._record.relocation import Move, Project, earlier_folder, script_of
from gpusched._record.trial_summary import (
    UNFINISHED_CAUSES,
    TrialSummary,
    pareto_front,
    sign_of,
    without_numbers,
)

_CHANGES_OCCUPANCY = (
    ev.RunStarted,
    ev.RunEnded,
    ev.AttemptStarted,
    ev.AttemptEnded,
    ev.GpuAdded,
    ev.GpuWithdrawn,
)


class CallSummary(Struct):
    """One `optimize` call, over all the times that it was resumed."""

    started: ev.RunStarted
    ended: ev.RunEnded | None = None
    elapsed: float = 0.0
    stopped: bool = False
    steering: ev.Steered | None = None  # the owner's latest order since it was last resumed
    new_trials: int = 0  # replacements left out: each takes the place of a trial counted here
    gpu_seconds: float = 0.0  # how long the run had its GPUs, summed over them
    busy_gpu_seconds: float = 0.0  # how much of that time they held a trial
    cpu_seconds: float = 0.0  # the same two for CPU slots
    busy_cpu_seconds: float = 0.0
    closing_note: str = ""
    is_serial: bool = False  # its trials share state, so they run one at a time
    cut_trials: bool = False  # since it was last resumed, a trial has been interrupted

    @property
    def paused(self) -> bool:
        return bool(self.steering and self.steering.paused)

    @property
    def draining(self) -> bool:
        return bool(self.steering and self.steering.draining)

    @property
    def finished_early(self) -> bool:
        """It ended on the order `finish`, which the log has as an interruption."""
        is_ordered = self.ended and self.ended.reason == "interrupted" and not self.ended.signal
        return bool(is_ordered and self.draining and not self.cut_trials)


class Version(Struct, frozen=True):
    digest: str
    from_trial: int | None


class RunSummary(Struct):
    header: ev.Header | None = None
    calls: list[CallSummary] = []  # the one that ran last is last
    trials: dict[int, TrialSummary] = {}
    queued: dict[int, dict[str, Any]] = {}
    added: dict[int, TrialSummary] = {}  # no run's own, and in no budget
    added_jobs: dict[int, str] = {}  # as in JobAdded
    gpus: dict[str, Gpu] = {}
    withdrawn: dict[str, str] = {}
    waiting: dict[str, str] = {}
    own_best: TrialSummary | None = None  # of this run's trials, in a study with one objective
    elsewhere: dict[int, TrialSummary] = {}  # as in BestElsewhere
    launches: list[ev.Launched] = []
    sources: dict[str, list[Version]] = {}  # by path, the latest last
    inputs: set[str] = set()  # the sources whose text the run stores
    warnings: dict[str, None] = {}  # each once, the oldest first
    space: dict[str, ev.Range] = {}  # each spans all that it has had
    objective_names: tuple[str, ...] = ()  # empty unless the study names them
    location: ev.Located | None = None
    unrecorded_location: ev.Located | None = None  # found by `locate`, and not yet in the log
    moves: list[Move] = []  # of the project, the earliest first
    last_time: float = 0.0
    pool: set[str] = set()  # the GPUs that may take a trial
    active: dict[int, TrialSummary] = {}  # an attempt is under way
    _described: dict[int, TrialSummary] = {}
    _gpus_held: int = 0
    _gpus_busy: int = 0
    _cpu_slots: int = 0
    _cpu_slots_busy: int = 0

    def apply(self, event: ev.Event) -> None:
        if type(event) is ev.Located:  # it is written between runs, so no time has passed
            self._relocate(event)
            return
        self._advance_clock(event)
        if type(event) is ev.Reported and (trial := self.trials.get(event.number)):
            trial.step, trial.latest_value = event.step, event.value  # most events are these
            return
        self._apply(event)
        if isinstance(event, _CHANGES_OCCUPANCY):
            held = [trial.attempts[-1].gpus for trial in self.active.values()]
            busy = set(itertools.chain.from_iterable(held))
            self._gpus_busy, self._gpus_held = len(busy), len(busy | self.pool)
            self._cpu_slots = sum(start.slots for start in self.current_starts() if not start.gpus)
            self._cpu_slots_busy = held.count(())

    def advance_to(self, now: float) -> None:
        """Counts the time that has passed since a live run's last event."""
        self._add_time(now - self.last_time)
        self.last_time = max(self.last_time, now)

    def _advance_clock(self, event: ev.Event) -> None:
        if type(event) is not ev.RunStarted:  # the time until a resume does not count
            self._add_time(event.time - self.last_time)
        self.last_time = event.time

    def _add_time(self, passed: float) -> None:
        if self.calls and passed > 0 and not (call := self.calls[-1]).ended:
            call.elapsed += passed
            call.gpu_seconds += passed * self._gpus_held
            call.busy_gpu_seconds += passed * self._gpus_busy
            call.cpu_seconds += passed * self._cpu_slots
            call.busy_cpu_seconds += passed * self._cpu_slots_busy

    def _apply(self, event: ev.Event) -> None:
        match event:
            case ev.Header():
                self.header = event
            case ev.RunStarted():
                self._begin_call(event)
            case ev.RunEnded() if self.calls:
                self.calls[-1].ended = event
                self.waiting = {}
            case ev.StudyStopped() if self.calls:
                self.calls[-1].stopped = True
            case ev.Steered() if self.calls:
                self.calls[-1].steering = event
            case ev.ObjectivesNamed():
                self.objective_names = event.names
            case ev.RangeSeen():
                self.space[event.name] = widened(self.space.get(event.name), event.range)
            case ev.GpuAdded():
                self.gpus[event.gpu.uuid] = event.gpu
                self.withdrawn.pop(event.gpu.uuid, None)
                self.pool.add(event.gpu.uuid)
            case ev.JobAdded():
                self.added_jobs[event.job] = event.command
            case ev.TrialQueued():
                self.queued[event.number] = event.params
            case ev.TrialAdded() | ev.BestElsewhere() if self.is_confirmation:
                pass  # its study begins as a copy of the search
            case ev.TrialAdded():
                self.queued.pop(event.number, None)
                self.added[event.number] = TrialSummary(
                    event.number,
                    -1,
                    state=event.state,
                    values=event.values,
                    params=event.params,
                    feasible=event.feasible,
                )
            case ev.GpusSampled():
                self.gpus.update((gpu.uuid, gpu) for gpu in event.gpus)
            case ev.GpuWithdrawn():
                self.withdrawn[event.uuid] = event.reason
                self.pool.discard(event.uuid)
                self._warn(self.withdrawal(event), event.node)
            case ev.Notice(warning=True):
                self._warn(event.text, event.node)
                if event.serial and self.calls:
                    self.calls[-1].is_serial = True
            case ev.Notice(closing=True) if self.calls:
                self.calls[-1].closing_note = event.text
            case ev.Waiting():
                self.waiting = event.reasons
            case ev.Launched():
                self.launches.append(event)
            case ev.SourcesSeen():
                self._see_sources(event)
            case ev.BestElsewhere():
                for other in event.new:
                    self._described[other.number] = TrialSummary(
                        other.number, -1, state="COMPLETE", values=other.values, params=other.params
                    )
                known = self._described
                self.elsewhere = {n: known[n] for n in event.numbers if n in known}
            case _ if self.calls and (number := getattr(event, "number", None)) is not None:
                self._apply_to_trial(number, event)

    def project(self, folder: Path) -> Project | None:
        """Says where the program was when the run was last located. `folder` is the run's now."""
        if not (self.header and (typed := self.invocation)):
            return None
        script = script_of(typed)
        files = [script] if script else [path for path in self.sources if path not in self.inputs]
        command = self.launches[0].command if self.launches and not self.header.study_index else ()
        then = Path(self.location.folder) if self.location else None
        return Project(
            Path(typed.cwd), list(map(Path, files)), then or earlier_folder(typed, command, folder)
        )

    def locate(self, folder: str) -> None:
        """Moves the recorded paths along, if the project has moved with the run folder."""
        if self.location is None or self.location.folder != folder:
            project = self.project(Path(folder))
            if move := project and project.find_move(Path(folder)):
                self._move(move)
            self.unrecorded_location = ev.Located(folder, *((move.old, move.new) if move else ()))

    def _relocate(self, event: ev.Located) -> None:
        is_applied = event is self.unrecorded_location
        if event.old and event.new and not is_applied:
            move = Move(event.old, event.new)
            if event.asked or move not in self.moves[-1:]:  # each node tells of the same move
                self._move(move)
        self.location, self.unrecorded_location = event, None

    def _move(self, move: Move) -> None:
        self.moves.append(move)
        if self.header and (typed := self.header.invocation):
            self.header = replace(self.header, invocation=move.invocation(typed))
        self.sources = {move.path(path): versions for path, versions in self.sources.items()}
        self.inputs, self.added_jobs = set(map(move.path, self.inputs)), move.texts(self.added_jobs)
        for call in self.calls:
            state, jobs = move.texts((call.started.program_state, call.started.jobs))
            call.started = replace(call.started, program_state=state, jobs=jobs)

    def _see_sources(self, event: ev.SourcesSeen) -> None:
        for path, digest in event.files.items():
            if self.digest_of(path) != digest:  # each node tells of the same change
                self.sources.setdefault(path, []).append(Version(digest, event.from_trial))
        if event.from_trial is None:
            self.inputs.update(event.files)

    def digest_of(self, path: str) -> str | None:
        return self.sources[path][-1].digest if path in self.sources else None

    def sources_of(self, number: int) -> dict[str, str]:
        """The digests that held when a trial started."""
        return {
            path: version.digest
            for path, versions in self.sources.items()
            for version in versions
            if (version.from_trial or 0) <= number
        }

    def name_of(self, path: str) -> str:
        """Returns a path as it is shown: relative if it lies below the program's folder."""
        return path.removeprefix(f"{self.invocation.cwd}/") if self.invocation else path

    def _warn(self, text: str, node: str) -> None:
        self.warnings[f"[{node}] {text}" if node else text] = None

    def withdrawal(self, event: ev.GpuWithdrawn) -> str:
        return f"{self.where([event.uuid])} is withdrawn: {event.reason}."

    def warning_groups(self) -> list[list[str]]:
        """Warnings that differ only in numbers, in the order of each group's first."""
        groups: dict[str, list[str]] = {}
        for text in self.warnings:
            groups.setdefault(without_numbers(text), []).append(text)
        return list(groups.values())

    def has_trials_to_rerun(self) -> bool:
        """Whether a trial is still open, or was cut short and has not been run again."""
        return bool(self.calls and self.to_run_again(self.calls[-1].started.call, False))

    def _begin_call(self, event: ev.RunStarted) -> None:
        call = self.call_numbered(event.call) or CallSummary(event)
        call.started, call.ended = event, None
        self.calls = [*(other for other in self.calls if other is not call), call]
        self.gpus.update((gpu.uuid, gpu) for gpu in event.gpus)
        self.withdrawn, self.waiting, self.queued = {}, {}, {}
        self.pool, self.active = {gpu.uuid for gpu in event.gpus}, {}
        call.steering, call.cut_trials = None, False

    def _apply_to_trial(self, number: int, event: ev.Event) -> None:
        # Any event opens a trial, so that one damaged line loses no more than itself.
        trial = self.trials.get(number) or self._open_trial(number, event)
        trial.apply(event)
        if isinstance(event, ev.AttemptStarted):
            self.active[number] = trial
        elif isinstance(event, ev.AttemptEnded | ev.TrialFinished):
            self.active.pop(number, None)
        if isinstance(event, ev.AttemptEnded) and event.outcome.cause == "interrupted":
            self.calls[-1].cut_trials |= event.final
        if isinstance(event, ev.TrialFinished) and self._beats(trial, self.own_best):
            self.own_best = trial

    def _open_trial(self, number: int, event: ev.Event) -> TrialSummary:
        trial = self.trials[number] = TrialSummary(number, self.calls[-1].started.call)
        self.queued.pop(number, None)
        self.added.pop(number, None)
        if isinstance(event, ev.TrialStarted):
            trial.replaces, trial.seeded_as = event.replaces, event.seeded_as
        if trial.replaces is None:
            self.calls[-1].new_trials += 1
        elif trial.replaces in self.trials:
            self.trials[trial.replaces].replaced_by = number
        return trial

    def current_starts(self) -> list[ev.RunStarted]:
        """How each scheduler that works on the latest call was started."""
        return [call.started for call in self.calls[-1:]]

    @property
    def invocation(self) -> ev.Invocation | None:
        return self.header.invocation if self.header else None

    @property
    def kind(self) -> str:
        """The `RunKind` that the run has stated."""
        return (self.calls and self.calls[-1].started.kind) or self._unstated_kind()

    def _unstated_kind(self) -> ev.RunKind:
        """Stands in for the kind in the logs of earlier releases, and before the first call."""
        command = self.invocation.command if self.invocation else None
        if command == "queue" or (self.calls and self.calls[0].started.jobs):
            return "queue"
        if command == "confirm":
            return "confirmation"
        return "unranked" if self.objective_names == ("exit status",) else "search"

    @property
    def is_queue(self) -> bool:
        return self.kind == "queue"

    @property
    def is_confirmation(self) -> bool:
        return self.kind in ("confirmation", "retraining")

    @property
    def directions(self) -> tuple[str, ...]:
        return self.calls[-1].started.directions if self.calls else ()

    @property
    def is_ranked(self) -> bool:
        """Whether one value can be better than another."""
        return self.kind not in ("unranked", "confirmation", "retraining")

    def objective_name(self, index: int) -> str:
        if index < len(self.objective_names):
            return self.objective_names[index]
        return f"objective {index}" if len(self.directions) > 1 else "value"

    @property
    def best(self) -> TrialSummary | None:
        """The best trial of the whole study, if it has one objective."""
        other = next(iter(self.elsewhere.values()), None) if len(self.directions) == 1 else None
        if other is None or (self.own_best and self._beats(self.own_best, other)):
            return self.own_best
        return self.trials[other.number] if self.has_run(other) else other

    def has_run(self, trial: TrialSummary) -> bool:
        """Whether a complete trial is this run's, on any of its nodes."""
        return trial.number in self.trials and self.trials[trial.number].state == "COMPLETE"

    def best_elsewhere(self) -> list[TrialSummary]:
        """The study's best trials that are not this run's."""
        return [trial for trial in self.elsewhere.values() if not self.has_run(trial)]

    def front(self) -> list[TrialSummary]:
        """Returns the Pareto front of the whole study, if it has several objectives."""
        if len(self.directions) < 2 or not self.is_ranked:
            return []
        return pareto_front([*self.trials.values(), *self.best_elsewhere()], self.directions)

    def _beats(self, trial: TrialSummary, other: TrialSummary | None) -> bool:
        directions = self.directions
        if not (trial.is_candidate and trial.values and len(directions) == 1 and self.is_ranked):
            return False
        if other is None or not other.values:
            return True
        sign = sign_of(directions[0])
        return (sign * trial.values[0], trial.number) < (sign * other.values[0], other.number)

    def every_trial(self) -> list[TrialSummary]:
        """Returns the trials by number, with those that wait and those that the program added."""
        queued = {n: TrialSummary(n, 0, state="WAITING", params=p) for n, p in self.queued.items()}
        return [trial for _, trial in sorted((queued | self.added | self.trials).items())]

    def failure_groups(self) -> list[list[TrialSummary]]:
        """Failed trials by their kind of failure, the largest group first."""
        groups: dict[object, list[TrialSummary]] = {}
        for trial in self.trials.values():
            if trial.cause not in (None, "interrupted") and trial.replaced_by is None:
                groups.setdefault(trial.kind_of_failure, []).append(trial)
        return sorted(groups.values(), key=len, reverse=True)

    def trials_on(self, uuid: str) -> list[TrialSummary]:
        return [trial for trial in self.active.values() if uuid in trial.gpus]

    def origin_of(self, number: int) -> int:
        """The first trial in the chain of replacements that leads to this one."""
        while (replaces := self.trials[number].replaces) is not None and replaces in self.trials:
            number = replaces
        return number

    def call_numbered(self, number: int) -> CallSummary | None:
        return next((call for call in reversed(self.calls) if call.started.call == number), None)

    def to_run_again(self, call: int, failed_too: bool) -> list[TrialSummary]:
        """The trials of one `optimize` call that a resume must settle or replace."""
        # A notebook does not repeat its earlier calls, so this one answers for them too.
        any_call = self.header is not None and self.invocation is None
        return [
            trial
            for trial in self.trials.values()
            if (any_call or trial.call == call)
            and trial.replaced_by is None
            and (
                not trial.finished
                or trial.cause in UNFINISHED_CAUSES
                or (failed_too and trial.state == "FAIL")
            )
        ]

    def seeding_of(self, number: int) -> tuple[dict[str, int], int]:
        """The run's seeds and the trial number from which a trial's own seeds follow."""
        origin = self.trials[self.origin_of(number)]
        return origin.seeded_as or (self.seeds_for(origin), origin.number)

    def seeds_for(self, trial: TrialSummary) -> dict[str, int]:
        return next(c.started.seeds for c in reversed(self.calls) if c.started.call == trial.call)

    def place_of(self, trial: TrialSummary) -> str:
        """Names where the trial's last attempt ran."""
        return self.where(trial.gpus) if trial.gpus else trial.host or "CPU"

    def where(self, gpus: Iterable[str]) -> str:
        return ", ".join(self.gpus[g].label if g in self.gpus else g for g in gpus) or "CPU"


def widened(old: ev.Range | None, new: ev.Range) -> ev.Range:
    """One range that spans both."""
    if old and old.choices and new.choices:
        return ev.Range(choices=(*old.choices, *(c for c in new.choices if c not in old.choices)))
    if not old or old.low is None or old.high is None or new.low is None or new.high is None:
        return new
    step = new.step if new.step == old.step else None
    return ev.Range(min(old.low, new.low), max(old.high, new.high), old.log and new.log, step)


def summarize(events: Iterable[ev.Event], empty: RunSummary | None = None) -> RunSummary:
    summary = empty or RunSummary()
    for event in events:
        summary.apply(event)
    return summary
