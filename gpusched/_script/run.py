"""Runs a study's file as `python` would, and optimises its objective if it does not itself."""

import os
import sys
from types import ModuleType

from gpusched._api.before_search import show_one_trials_gpus, show_replayed_gpus
from gpusched._api.session import use_session
from gpusched._model import features
from gpusched._model.errors import RunFailed, SetupError
from gpusched._model.events import Invocation
from gpusched._script import optimize_calls
from gpusched._script.catching_up import begin_resume
from gpusched._script.command_session import CommandSession
from gpusched._script.interception import Interception
from gpusched._script.program import load_program
from gpusched._study.quiet import quiet_optuna
from gpusched._views.console import say
from gpusched._worker.patches import on_import
from gpusched._worker.ranks.reentry import note_objective_only
from gpusched._worker.sources import watch_imports

DEFAULT_TRIALS = 100

_ASK_AND_TELL = (
    "nothing ran on the pool. The script drives study.ask() and study.tell() itself, so "
    "its trials ran in its own process. Put the loop's body in an objective(trial), and call "
    "study.optimize."
)
_CALL_NOT_MADE = (
    "nothing ran on the pool. The script did not come to its optimize call in its main process."
)
_NOT_CAUGHT_UP = (
    "The script ended before the optimize call at which the run had stopped, so that call was not "
    "resumed. If it counts the study's trials to decide, let it count finished ones only."
)


def run_program(typed: Invocation, session: CommandSession) -> None:
    """Runs a script, or has a feature run its own kind of program."""
    runner = features.call_first("cli", "runner_for", typed.command) or _run_script
    runner(typed, session)


def _run_script(typed: Invocation, session: CommandSession) -> None:
    main, code = load_program(typed)
    session.check_early()
    use_session(session)
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if session.rerun == "replay":
        show_replayed_gpus(session.settings)
    else:
        show_one_trials_gpus(session.settings, session)
    session.recorded_calls = sum(len(run.calls) for run in session.recorded_runs)
    optuna = Interception(session)
    on_import("optuna", optuna.install)  # not imported here: the script may set variables first
    _command_line = sys.modules["__main__"]  # This keeps the running frames' globals alive.
    sys.modules["__main__"] = main
    watch_imports(lambda path: session.provenance.note_loading([path]))
    compiled = code()
    session.provenance.note_loading([str(main.__file__)])
    if session.root and session.catching_up and not session.rerun:
        begin_resume(session, session.root)
    try:
        exec(compiled, vars(main))
    except SystemExit as ending:
        if ending.code or session.pending_stop or session.interrupted_by:
            raise
        if session.catching_up and not session.shown and _is_unfinished(session):
            raise RunFailed(_NOT_CAUGHT_UP) from None
        if not (session.calls or optuna.reasons_without_pool or {"-h", "--help"} & set(typed.args)):
            session.warn(_ASK_AND_TELL if optuna.asked else _CALL_NOT_MADE)
        _record_end(session)
        raise
    optuna.reports_overrides = False
    if not (session.pending_stop or session.refused) and (session.catching_up or not session.calls):
        _after_missing_call(main, session, optuna)
    _record_end(session)


def _record_end(session: CommandSession) -> None:
    if not (session.pending_stop or session.refused or session.catching_up):
        session.record_script_end()


def _after_missing_call(main: ModuleType, session: CommandSession, optuna: Interception) -> None:
    """The script has ended without an `optimize` call, or before the one that is to be resumed."""
    uses = optimize_calls.find(str(main.__file__))
    if session.catching_up and (uses or session.calls):
        if not (uses and all(map(optimize_calls.is_plain, uses)) and hasattr(main, "study")):
            raise RunFailed(_NOT_CAUGHT_UP)
        while session.catching_up:  # The script has counted interrupted trials as done.
            _optimize_objective(main, session)
    elif optuna.reasons_without_pool:
        return
    elif optuna.asked or uses:
        # `objective` is not run in its place: the script's study may have another direction.
        session.warn(_ASK_AND_TELL if optuna.asked else _CALL_NOT_MADE)
    else:
        _optimize_objective(main, session)


def _is_unfinished(session: CommandSession) -> bool:
    folders = [session.root, *session.root.later_studies()] if session.root else []
    ends = (call.ended for folder in folders for call in folder.summary().calls[-1:])
    return any(not end or end.reason != "finished" for end in ends)


def _optimize_objective(main: ModuleType, session: CommandSession) -> None:
    objective, study = getattr(main, "objective", None), getattr(main, "study", None)
    if not callable(objective):
        raise SetupError(
            f"Nothing to optimise in {os.path.relpath(str(main.__file__))}: it neither calls "
            "study.optimize nor defines a function objective(trial)."
        )
    import optuna

    from gpusched._api.library import optimize

    note_objective_only(main)
    if not isinstance(study, optuna.Study):
        with quiet_optuna():
            study = optuna.create_study()
    settings, n_trials = session.settings, None
    budget = settings.n_trials, settings.total_trials, settings.timeout
    if budget == (None, None, None):
        n_trials = DEFAULT_TRIALS  # a resumed call keeps its recorded budget
        if not settings.resume:
            say([f"No budget was given, so {n_trials} trials will run. --trials N sets it."])
    optimize(study, objective, n_trials)
