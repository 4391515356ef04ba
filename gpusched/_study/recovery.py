"""Brings the storage and the event log back into step after a stop of any kind."""

from contextlib import suppress
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from gpusched._model.events import AttemptEnded, Reported, TrialStarted
from gpusched._model.outcome import Outcome, failure
from gpusched._record import checkpoints
from gpusched._record.error_log import end_of
from gpusched._record.eventlog import EventReader
from gpusched._record.recorder import append_error
from gpusched._study import compat, system_attrs
from gpusched._study.reports import Reports, with_last_value
from gpusched._study.storage.proxy import is_in_memory
from gpusched._study.trial_store import TrialStore

_KILLED = failure("interrupted", "its scheduler was killed")


def recover(store: TrialStore, reports: Reports, rerun_failed: bool) -> list[FrozenTrial]:
    """Close this run's open trials. Returns those that must run again."""
    summary = store.recorder.summary
    in_memory = is_in_memory(store.storage)
    while in_memory and max(summary.trials, default=-1) >= len(store.all_trials()):
        # The mirror lost its end to a full disk.
        store.storage.create_new_trial(compat.study_id(store.study))
    for frozen in store.all_trials():
        is_added = frozen.number in summary.added or system_attrs.owner_of(frozen)
        unlogged = in_memory and frozen.state == TrialState.RUNNING and not is_added
        is_ours = unlogged or system_attrs.run_of(frozen) == store.run_id
        if is_ours and frozen.number not in summary.trials and frozen.state != TrialState.WAITING:
            replaces = frozen.system_attrs.get(system_attrs.REPLACES)
            store.recorder.write(
                TrialStarted(frozen.number, replaces, system_attrs.given_seeding(frozen))
            )
        if frozen.number in summary.trials:
            _settle(store, reports, frozen)
    trials = store.all_trials()
    retried = system_attrs.replaced_numbers(trials)  # by another run
    again = summary.to_run_again(summary.calls[-1].started.call, rerun_failed)
    return [trials[trial.number] for trial in again if trial.number not in retried]


def _settle(store: TrialStore, reports: Reports, frozen: FrozenTrial) -> None:
    recorder = store.recorder
    trial = recorder.summary.trials[frozen.number]
    if trial.finished and frozen.state.is_finished():
        return
    outcome = trial.outcome or _outcome_in_storage(frozen)
    if trial.attempts and trial.attempts[-1].ended is None:
        recorder.write(AttemptEnded(trial.number, len(trial.attempts) - 1, outcome, final=True))
        checkpoints.drop_partial(recorder.folder.checkpoint(trial.number))
        if outcome.cause:
            with suppress(OSError):
                tail, _ = end_of(recorder.folder.output(trial.number), 2**14)
                path = recorder.folder.error(trial.number)
                append_error(path, recorder.summary, trial, outcome, tail)
    if frozen.state == TrialState.FAIL and outcome.state != "FAIL":
        _store_copy(store, frozen, outcome)
        return
    if not frozen.state.is_finished():
        _store_params(store, frozen, trial.params)
        if outcome.cause is None:
            outcome = with_last_value(outcome, _store_reports(store, reports, frozen))
    store.close(frozen, outcome)


def _outcome_in_storage(frozen: FrozenTrial) -> Outcome:
    if frozen.state == TrialState.COMPLETE:
        return Outcome("COMPLETE", tuple(frozen.values))
    return Outcome("PRUNED") if frozen.state == TrialState.PRUNED else _KILLED


def _store_params(store: TrialStore, frozen: FrozenTrial, logged: dict[str, Any]) -> None:
    """Stores the logged parameters that the mirror has lost to a power cut or a full disk."""
    for name in [name for name in logged if name not in frozen.params]:
        known = (t.distributions[name] for t in reversed(store.all_trials()) if name in t.params)
        try:
            span = next(known)
            value = span.to_internal_repr(logged[name])
            store.storage.set_trial_param(compat.trial_id(frozen), name, value, span)
        except (StopIteration, ValueError):
            store.recorder.warn(
                f"The study has lost the parameter {name} of trial {frozen.number}, which was "
                f"{logged[name]!r}."
            )


def _store_reports(store: TrialStore, reports: Reports, frozen: FrozenTrial) -> dict[int, float]:
    """Returns the trial's curve, in which each attempt takes over from its first step on."""
    curve, attempt = dict[int, float](), 0
    logged, stored = set[int](), frozen.intermediate_values
    for event in EventReader(store.recorder.folder.events).read():
        if isinstance(event, Reported) and event.number == frozen.number:
            if event.attempt != attempt:
                curve = {step: value for step, value in curve.items() if step < event.step}
                attempt = event.attempt
            curve.setdefault(event.step, event.value)
            logged.add(event.step)
    missing = {step: value for step, value in curve.items() if stored.get(step) != value}
    reports.revise(compat.trial_id(frozen), missing, (logged & stored.keys()) - curve.keys())
    return curve


def _store_copy(store: TrialStore, frozen: FrozenTrial, outcome: Outcome) -> None:
    """Stores a result as a new trial, since another worker has marked its own as failed."""
    store.note_finished(frozen, _KILLED)
    if frozen.number in system_attrs.replaced_numbers(store.all_trials()):
        return  # another node runs it again, and there must be only one result
    copy = store.open_replacement(frozen)
    store.copy_params(frozen, copy)
    for step, value in frozen.intermediate_values.items():
        store.storage.set_trial_intermediate_value(compat.trial_id(copy), step, value)
    store.close(copy, outcome)
