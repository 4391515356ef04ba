"""Starts the trial that the plan names, in a study of the run's own or in a stored one."""

import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import optuna
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from gpusched._model.events import Notice, ResultReceived
from gpusched._model.outcome import Supply, failure
from gpusched._model.units import counted
from gpusched._study import compat, system_attrs
from gpusched._study.nodes.coordination import is_surplus, plan_in_turn
from gpusched._study.nodes.lease import Heartbeat, Lease
from gpusched._study.planning import Budget, Plan, plan_next, still_due
from gpusched._study.sampling.exhaustive import draws_by_turns
from gpusched._study.system_attrs import DIED, host_of, node_of, owner_is_dead
from gpusched._study.trial_store import TrialStore

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_PAUSE_PER_READ = 10  # so that waiting runs leave the storage to the working ones
_MOST_DEATHS = 3
_SURPLUS = failure("interrupted", "another node took its place while this one was out of reach")


class Starter:
    """Starts trials in a study that no other process can reach."""

    def __init__(self, store: TrialStore, running: Collection[int], heartbeat: Heartbeat) -> None:
        self._store, self._running, self._heartbeat = store, running, heartbeat
        self._study, self._recorder = store.study, store.recorder
        self.redo: list[FrozenTrial] = []  # trials that must run again
        self.predecessors: dict[int, list[FrozenTrial]] = {}  # of each replacement, latest first

    def start_next(self, budget: Budget) -> optuna.Trial | Supply:
        self._heartbeat.fail_stale()
        plan = self._plan(self.read_trials() if budget.is_common(self._study) else [], budget, None)
        if plan.replaces:
            return self._store.open_replacement(self.redo.pop(0))
        if plan.supply is not Supply.READY:
            return plan.supply
        return self._store.open_new() or Supply.LATER

    def _plan(self, trials: list[FrozenTrial], budget: Budget, met: Collection[str] | None) -> Plan:
        plan = plan_next(self._study, trials, budget, self.redo, self._running, met)
        if plan.supply is Supply.SPENT and budget.left and budget.room(trials) > 0:
            self._recorder.write(Notice("Every point of the search space has been tried."))
        return plan

    def read_trials(self) -> list[FrozenTrial]:
        return self._store.all_trials()

    def drawing(self) -> AbstractContextManager[None]:
        """Wraps a suggestion."""
        return nullcontext()

    def wake(self) -> None:
        """Ends a pause, since a trial of this run has changed what there is to do."""


class StoredStarter(Starter):
    """Starts trials in a stored study, in which other runs may have left trials, or may join."""

    def __init__(
        self, store: TrialStore, running: Collection[int], heartbeat: Heartbeat, lease: Lease
    ) -> None:
        super().__init__(store, running, heartbeat)
        self._lease = lease
        self._paused_until: float | None = None
        self._paused_for = Supply.LATER
        self._read_seconds = 0.0
        self._has_started = False

    def start_next(self, budget: Budget) -> optuna.Trial | Supply:
        if self._paused_until is not None and time.monotonic() < self._paused_until:
            return self._paused_for
        self._heartbeat.fail_stale()
        # A run that had nothing to do reads first, and so writes nothing while it waits.
        supply = Supply.READY if self._paused_until is None else self._read_and_plan(budget).supply
        answer = self._start_in_turn(budget) if supply is Supply.READY else supply
        self._paused_until = None
        if answer is Supply.LATER or answer is Supply.STANDBY:
            pause = min(max(_SHORTEST_PAUSE, _PAUSE_PER_READ * self._read_seconds), _LONGEST_PAUSE)
            self._paused_until, self._paused_for = time.monotonic() + pause, answer
        elif isinstance(answer, optuna.Trial) and not self._has_started:
            self._has_started = True
            if any(map(self._is_anothers, self._store.all_trials())):
                reseed_apart(self._study.sampler, answer.number)
        return answer

    def wake(self) -> None:
        if self._paused_until is not None:
            self._paused_until = 0.0

    @contextmanager
    def drawing(self) -> Iterator[None]:
        if draws_by_turns(self._study):
            with self._lease.exclusive():
                yield
            self.wake()
        else:
            yield

    def _read_and_plan(self, budget: Budget) -> Plan:
        trials = self.read_trials()
        if self.redo:
            self.redo = still_due(self.redo, trials, budget)
        plan = self._plan(trials, budget, self._lease.met)
        if plan.supply is Supply.STANDBY and not self._running:
            text = "No trial is left to start. This node stays in case another one dies."
            self._recorder.write(Notice(text))
        is_over = plan.supply is Supply.SPENT and budget.left and not self._running
        if is_over and any(map(system_attrs.is_from_another_process, trials)):
            size = counted(system_attrs.counted_trials(trials), "trial")
            self._recorder.write(Notice(f"The study has {size} from all its runs."))
        return plan

    def _start_in_turn(self, budget: Budget) -> optuna.Trial | Supply:
        """Starts a trial. It takes a turn only if the trial uses a budget that runs share."""
        lease = self._lease
        with lease.turn():
            plan = None if budget.is_common(self._study) else self._read_and_plan(budget)
            if plan is None or plan.replaces:
                plan = plan_in_turn(lease, budget, self._read_and_plan)
            if plan.supply is not Supply.READY:
                return plan.supply
            is_queued = any(t.state == TrialState.WAITING for t in plan.seen)
            old = plan.replaces
            trial = self._replace(old, plan.seen) if old else self._store.open_new(is_queued)
        if trial is None:
            return Supply.LATER
        if is_surplus(self._store, trial.number, plan, budget):
            self._mark(trial, system_attrs.SURPLUS)
            self._store.close(trial, _SURPLUS)
            return Supply.LATER
        line = self.predecessors.get(trial.number, [])
        if system_attrs.deaths_without_progress(line) >= _MOST_DEATHS:
            self._give_up(trial, line)
            return Supply.LATER
        return trial

    def _replace(self, old: FrozenTrial, trials: list[FrozenTrial]) -> optuna.Trial:
        line = system_attrs.lineage(old, trials)
        trial = self._store.open_replacement(old, line[-1])
        self.predecessors[trial.number] = line
        if system_attrs.run_of(old) != self._store.run_id:
            text = f"Trial {trial.number} takes over trial {old.number} from {host_of(old)}."
            self._recorder.write(Notice(text))
        return trial

    def _give_up(self, trial: optuna.Trial, line: list[FrozenTrial]) -> None:
        """Fails a trial whose nodes keep dying, since it may be what brings them down."""
        hosts = ", ".join(host_of(old) for old in reversed(line) if DIED in old.system_attrs)
        reason = f"the runs on {hosts} all died while they ran these parameters"
        outcome = failure("start-failed", reason)
        self._store.copy_params(max(line, key=lambda old: len(old.params)), trial)
        self._recorder.warn(
            f"Trial {trial.number} is not started: {reason}. If they are not the cause, "
            "`gpusched resume --rerun-failed` runs them again."
        )
        self._recorder.write(ResultReceived(trial.number, outcome))
        self._store.close(trial, outcome)

    def read_trials(self) -> list[FrozenTrial]:
        """The study's trials, after those of dead runs have been failed."""
        began = time.thread_time()
        trials = self._store.all_trials()
        self._read_seconds = time.thread_time() - began
        others = [
            t for t in trials if t.state == TrialState.RUNNING and t.number not in self._running
        ]
        # Any with this run's mark was made by a call whose answer was lost on the way.
        strays = [t for t in others if node_of(t) == self._lease.node]
        dead = self._of_dead_runs([t for t in others if node_of(t) != self._lease.node])
        for trial in dead:
            self._mark(trial, DIED)
        for trial in [*strays, *dead]:
            self._store.abandon(compat.trial_id(trial), "interrupted")
        for node in filter(None, set(map(node_of, dead))):
            self._lease.revoke(node)
        if dead:
            numbers = ", ".join(str(trial.number) for trial in dead)
            hosts = ", ".join(sorted(set(map(host_of, dead))))
            text = f"Marked {counted(len(dead), 'trial')} as failed that a dead run on {hosts}"
            self._recorder.write(Notice(f"{text} left running: {numbers}."))
        return self._store.all_trials() if strays or dead else trials

    def _of_dead_runs(self, trials: list[FrozenTrial]) -> list[FrozenTrial]:
        by_node = {node: trial for trial in trials if (node := node_of(trial))}
        dead = self._lease.dead_among(set(by_node))
        dead |= {node for node, trial in by_node.items() if owner_is_dead(trial)}
        return [t for t in trials if (node_of(t) in dead if node_of(t) else owner_is_dead(t))]

    def _mark(self, trial: optuna.Trial | FrozenTrial, key: str) -> None:
        with suppress(RuntimeError):  # another run has failed it already
            self._store.storage.set_trial_system_attr(compat.trial_id(trial), key, True)

    def _is_anothers(self, trial: FrozenTrial) -> bool:
        if trial.state == TrialState.RUNNING and node_of(trial) != self._lease.node:
            # An enqueued trial gets its owner's mark a moment after it has been taken.
            return not trial.system_attrs.keys().isdisjoint((system_attrs.OWNER, "fixed_params"))
        return system_attrs.is_from_another_process(trial)


def reseed_apart(sampler: BaseSampler, number: int) -> None:
    """Gives the sampler numbers that no other run's copy has, and that follow from its seed."""
    generators = compat.random_generators(sampler)
    seeds = [[*generator.bytes(8), number] for generator in generators]
    sampler.reseed_rng()  # for the generators of other people's samplers
    for generator, seed in zip(generators, seeds, strict=True):
        generator.seed(seed)
