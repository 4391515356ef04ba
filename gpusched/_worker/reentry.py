"""A trial's child that runs the study's script again must not begin a search of its own."""

import os
import sys
from contextlib import suppress
from functools import wraps
from types import FrameType
from typing import Any, NoReturn

from gpusched._worker.modules import on_import

SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")
_JOINED = "GPUSCHED_JOINED"

ADVICE = (
    "A search was started from inside a trial, probably because the study's script was "
    "run again. Move the code that the child needs to a file of its own, or put the search under "
    '`if __name__ == "__main__":` and behind a flag that the child does not pass.'
)


def watch() -> None:
    on_import("optuna", _guard)


def _script_is_rerun() -> bool:
    """Whether the script is running from its top, and not inside an objective."""
    from gpusched._values.context import assignment

    given = assignment()
    frame: FrameType | None = sys._getframe()
    while given and frame and frame.f_code.co_name not in ("perform", "share_or_refuse"):
        code = frame.f_code
        if code.co_name == "<module>" and os.path.realpath(code.co_filename) == given.entry_script:
            return True
        frame = frame.f_back
    return False


def _guard(optuna: Any) -> None:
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
    import optuna

    from gpusched._values.context import assignment
    from gpusched._values.errors import SetupError
    from gpusched._worker.remote import join

    given = assignment()
    is_rank = os.environ.get("LOCAL_RANK", "0") != "0" and _JOINED not in os.environ
    if not (is_rank and given and given.address):
        raise SetupError(ADVICE)
    os.environ[_JOINED] = "1"
    with suppress(optuna.TrialPruned):
        objective(join(study, given.address))
    sys.exit(0)
