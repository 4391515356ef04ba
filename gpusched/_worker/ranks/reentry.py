"""A trial's child that runs the study's script again must not begin a search of its own."""

import json
import os
import sys
from contextlib import suppress
from functools import wraps
from types import FrameType
from typing import Any, NoReturn

from gpusched._model.assignment import assignment
from gpusched._model.errors import SetupError

_JOINED = "GPUSCHED_JOINED"
_OBJECTIVE_ONLY = "GPUSCHED_OBJECTIVE_ONLY"  # what would follow `python` to run that file again
_AS_RANK = "import sys, gpusched._script.program as rerun; rerun.run_as_rank(sys.argv[1:])"
_WORKER_SIGNS = ("--multiprocessing-fork", "from multiprocessing.forkserver import main")

ADVICE = (
    "A search was started from inside a trial, probably because the study's script was "
    "run again. Move the code that the child needs to a file of its own, or put the search under "
    '`if __name__ == "__main__":` and behind a flag that the child does not pass.'
)


def note_objective_only(main: Any) -> None:
    """The study's file makes no `optimize` call, at which a rank could join its trial."""
    program = ["-m", main.__spec__.name] if main.__spec__ else [os.path.abspath(sys.argv[0])]
    os.environ[_OBJECTIVE_ONLY] = json.dumps([*program, *sys.argv[1:]])


def _is_new_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") != "0" and _JOINED not in os.environ


def start_rank() -> None:
    """In a Python that a launcher such as Lightning's has started as a further rank."""
    if not _is_new_rank():
        return
    words = sys.orig_argv[1:]
    if os.environ.get(_OBJECTIVE_ONLY) == json.dumps(words):
        os.execv(sys.executable, [sys.executable, "-c", _AS_RANK, *words])
    _guard_mask()


def guard_worker(_: object) -> None:
    """A worker of `multiprocessing` that is not forked runs the script's top level again."""
    if any(sign in word for word in sys.orig_argv for sign in _WORKER_SIGNS):
        _guard_mask()


def _guard_mask() -> None:
    with suppress(ImportError):  # This Python has no gpusched, so it is not running the script.
        from gpusched._worker.environ import MaskGuard

        MaskGuard().install()


def _script_is_rerun() -> bool:
    """Whether the script is running from its top, and not inside an objective."""
    given = assignment()
    frame: FrameType | None = sys._getframe()
    while given and frame and frame.f_code.co_name not in ("call_objective", "share_or_refuse"):
        code = frame.f_code
        if code.co_name == "<module>" and os.path.realpath(code.co_filename) == given.entry_script:
            return True
        frame = frame.f_back
    return False


def guard_search(optuna: Any) -> None:
    optimize, create_study = optuna.Study.optimize, optuna.create_study

    @wraps(optimize)
    def guarded_optimize(study: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        if _script_is_rerun():
            share_or_refuse(study, func)
        return optimize(study, func, *args, **kwargs)

    @wraps(create_study)
    def guarded_create_study(*args: Any, **kwargs: Any) -> Any:
        if not _script_is_rerun():
            return create_study(*args, **kwargs)
        if args:  # Optuna 4 still takes the storage by position
            return create_study(None, *args[1:], **kwargs)
        return create_study(**kwargs | {"storage": None})

    optuna.Study.optimize = guarded_optimize
    optuna.create_study = optuna.study.create_study = guarded_create_study


def share_or_refuse(study: Any, objective: Any) -> NoReturn:
    """A rank, as Lightning starts them, runs the objective on its parent's trial and exits."""
    from gpusched._worker.ranks.group import run_started_rank

    given = assignment()
    if not (_is_new_rank() and given and given.address):
        raise SetupError(ADVICE)
    os.environ[_JOINED] = "1"
    sys.exit(run_started_rank(study, objective, given.address))
