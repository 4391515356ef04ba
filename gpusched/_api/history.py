"""Where an `optimize` call stands in what its run folder already holds."""

import os
from dataclasses import dataclass

import optuna

from gpusched._api.budget import recorded_budget
from gpusched._api.session import AUTO_NAME, StudyState, current_session
from gpusched._model.errors import RunFailed, SetupError
from gpusched._model.settings import BUDGET, Settings
from gpusched._record.folder import in_the_way
from gpusched._record.summary import CallSummary, RunSummary
from gpusched._study import compat
from gpusched._study.enqueued import left_out_warning
from gpusched._study.factory import directions_of
from gpusched._study.storage.journal_reading import restore
from gpusched._study.storage.proxy import is_in_memory
from gpusched._study.system_attrs import counted_trials


@dataclass(frozen=True)
class CallPosition:
    call: int
    earlier: CallSummary | None = None  # the record of this same call, if it is being resumed
    is_past: bool = False  # the script went on after it, so it starts no new trial
    is_done: bool = False  # and none of its trials has to run again


def locate_call(
    study: optuna.Study, state: StudyState, run: RunSummary, settings: Settings, any_name: bool
) -> CallPosition:
    """Also fills an in-memory study with the trials that it had at this point."""
    resume = settings.resume
    if not run.calls:
        if is_in_memory(compat.storage_of(study)) and os.path.lexists(state.folder.journal):
            raise in_the_way(state.folder.journal)
        return CallPosition(0)
    if state.next_call is None and not resume:
        raise state.folder.already_used()
    has_script = run.header is not None and run.header.invocation is not None
    first = 0 if has_script else len(run.calls) - 1  # a notebook does not repeat earlier cells
    call = (first if state.next_call is None else state.next_call) if resume else len(run.calls)
    if resume and all(getattr(settings, name) is None for name in BUDGET) and not has_script:
        call = min(call, len(run.calls) - 1)  # the cell was run once more; it asks for nothing new
    earlier = run.call_numbered(call)
    is_past = call < len(run.calls) - 1
    is_done = is_past and not run.to_run_again(call, settings.rerun_failed)
    if resume and not (is_done or settings.accept_changes) and _may_start(run, earlier, settings):
        session = current_session()
        session.provenance.refuse_changed_code(state.folder, run, session.invocation())
    if not state.restored:
        _check_same_study(study, run, state, any_name)
        if is_in_memory(compat.storage_of(study)) and (run.trials or state.folder.journal.exists()):
            size = earlier.ended.study_size if is_done and earlier and earlier.ended else None
            for trial in restore(study, state.folder.journal, size):
                current_session().warn(left_out_warning(trial))
    return CallPosition(call, earlier, is_past, is_done)


def _may_start(run: RunSummary, earlier: CallSummary | None, settings: Settings) -> bool:
    """False if this call has finished before, and is asked for no further trial."""
    if not (earlier and earlier.ended and earlier.ended.reason == "finished"):
        return True
    session, limits = current_session(), recorded_budget(earlier)
    asked = limits.keys() - session.kept_budget(settings)
    is_new = any(getattr(settings, name) != limits[name] for name in asked)
    is_raised = is_new or any(session.more.values())
    return bool(is_raised or run.to_run_again(earlier.started.call, settings.rerun_failed))


def _check_same_study(
    study: optuna.Study, run: RunSummary, state: StudyState, any_name: bool
) -> None:
    recorded, storage = run.calls[-1].started, compat.storage_of(study)
    in_memory, last = is_in_memory(storage), max(run.trials, default=-1)
    unnamed = in_memory and (any_name or study.study_name.startswith(AUTO_NAME))
    if directions_of(study) != recorded.directions:
        fault = f"was to {' and '.join(recorded.directions)}"
    elif in_memory != (recorded.storage is None):
        fault = f"was kept in {recorded.storage or 'memory'}"
    elif study.study_name != recorded.study_name and not unnamed:
        fault = f"was named {recorded.study_name}"
    elif not in_memory and last >= storage.get_n_trials(compat.study_id(study)):
        fault = f"had trials that {recorded.storage} no longer holds"
    else:
        return
    raise SetupError(f"{state.folder.path} cannot be resumed with this study: its own {fault}.")


def refuse_overflow(study: optuna.Study, run: RunSummary) -> None:
    """Raises RunFailed if a trial could not use its number as an index, since others were replaced.

    A replacement has a new number, so the last trials have numbers that plain Optuna never gives.
    The script would go on with an array that lacks their results.
    """
    trials = run.trials.values()
    errors = ("IndexError", "KeyError")
    failed = [t for t in trials if t.replaced_by is None and t.message.startswith(errors)]
    if not (failed and any(trial.replaces is not None for trial in trials)):
        return
    count = counted_trials(study.get_trials(deepcopy=False))
    if beyond := [trial for trial in failed if trial.number >= count]:
        raise RunFailed(
            f"Trial {beyond[0].number} failed with {beyond[0].message}\nTrials that ran again got "
            f"new numbers, so the numbers of these {count} trials go up to {max(run.trials)}, with "
            "gaps. If trial.number indexes an array, give it room for "
            f"{max(run.trials) + len(failed) + 1} items. Then: gpusched resume --rerun-failed "
            "--accept-changes"
        )
