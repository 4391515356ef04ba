"""Runs a study's file as `python` would, and carries out its `optimize` calls on the pool."""

import gc
import inspect
import os
import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from gpusched._api.command_session import CommandSession
from gpusched._api.program import load_program
from gpusched._api.session import AUTO_NAME, use_session
from gpusched._values.context import assignment
from gpusched._values.errors import SetupError
from gpusched._values.events import Invocation
from gpusched._values.study_flags import STUDY_FLAGS
from gpusched._views.console import say
from gpusched._worker.modules import on_import

DEFAULT_TRIALS = 100


class Script:
    def __init__(self, session: CommandSession) -> None:
        self._session = session
        self._created = 0
        self._asked = self._ran_elsewhere = self._scripts_own = False
        root = session.root if session.settings.resume else None
        recorded = [f.summary() for f in [root, *root.later_studies()]] if root else []
        self._recorded_calls = sum(len(run.calls) for run in recorded)
        starts = [run.calls[0].started for run in recorded if run.calls]
        self._stored_names = [start.study_name for start in starts if start.storage]

    @property
    def _catching_up(self) -> bool:
        """Whether a resumed script has yet to reach the call at which it stopped."""
        return self._session.calls < self._recorded_calls

    def run(self, typed: Invocation) -> None:
        main, code = load_program(typed)
        self._session.check_early()
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        use_session(self._session)
        on_import("optuna", self._patch)  # not imported here: the script may set variables first
        self._command_line = sys.modules["__main__"]  # its frames still need their globals
        sys.modules["__main__"] = main
        self._scripts_own = True
        exec(code(), vars(main))
        self._scripts_own = False
        if self._session.calls or self._ran_elsewhere:
            return
        if self._asked:
            say([_ASK_AND_TELL])
        else:
            self._optimize_objective(main, typed.script or str(typed.module))

    def _optimize_objective(self, main: ModuleType, name: str) -> None:
        objective, study = getattr(main, "objective", None), getattr(main, "study", None)
        if not callable(objective):
            raise SetupError(
                f"Nothing to optimise in {name}: it neither calls study.optimize nor defines a "
                "function objective(trial)."
            )
        import optuna

        from gpusched._api.library import optimize

        if not isinstance(study, optuna.Study):
            study = optuna.create_study()
        settings, n_trials = self._session.settings, None
        if (settings.n_trials, settings.total_trials, settings.timeout) == (None, None, None):
            n_trials = DEFAULT_TRIALS
            say([f"No budget was given, so {n_trials} trials will run. --trials N sets it."])
        optimize(study, objective, n_trials)

    # ---- Optuna, as the script sees it ----

    def _patch(self, optuna: Any) -> None:
        def replace(name: str, owners: list[Any], instead: Callable[..., Any]) -> None:
            original = getattr(owners[0], name)

            @wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                if self._session.is_serving() or assignment() is not None:  # a callback; a trial
                    return original(*args, **kwargs)
                return instead(original, *args, **kwargs)

            for owner in owners:
                setattr(owner, name, patched)

        gc.freeze()  # the libraries' objects: leaving them out saves a tenth of a second at exit
        modules = [optuna, optuna.study, optuna.study.study]
        replace("create_study", modules, self._create_study)
        replace("load_study", modules, self._load_study)
        replace("delete_study", modules, self._delete_study)
        replace("optimize", [optuna.Study], self._optimize)
        replace("ask", [optuna.Study], self._ask)
        replace("add_trial", [optuna.Study], self._add_trial)

    def _optimize(self, original: Any, *args: Any, **kwargs: Any) -> None:
        from gpusched._api.library import optimize

        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if "._lightgbm_tuner" in type(given["func"]).__module__:
            if not self._ran_elsewhere:
                say([_TUNER])
            self._ran_elsewhere = True
            original(*args, **kwargs)
        else:
            optimize(given.pop("self"), given.pop("func"), **given)

    def _ask(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._asked = True
        return original(*args, **kwargs)

    def _overrides(self, kwargs: dict[str, Any], call: str) -> dict[str, Any]:
        from gpusched._study.factory import study_arguments

        overrides = study_arguments(self._session.study_flags)
        self._created += 1
        if "study_name" in overrides and self._created > 1:
            overrides["study_name"] += f"-{self._created}"
        for name, flag in STUDY_FLAGS.items():
            if name in overrides and self._scripts_own:
                say([f"{flag.name} overrides the script's {call}."])
        return kwargs | overrides

    def _create_study(self, original: Any, **kwargs: Any) -> Any:
        from gpusched._study.factory import directions_of

        kwargs = self._overrides(kwargs, "create_study")
        if self._catching_up and kwargs.get("storage") is not None:
            unnamed = [name for name in self._stored_names if name.startswith(AUTO_NAME)]
            if kwargs.get("study_name") is None and unnamed:
                kwargs["study_name"] = unnamed[0]
                self._stored_names.remove(unnamed[0])
            kwargs["load_if_exists"] = True
        study = original(**self._session.redirected(kwargs))
        wanted = self._session.study_flags.directions
        if wanted and wanted != directions_of(study):
            stored = " and ".join(directions_of(study))
            raise SetupError(f"--direction differs from the stored study, which is to {stored}.")
        return study

    def _load_study(self, original: Any, **kwargs: Any) -> Any:
        kwargs = self._overrides(kwargs, "load_study")
        for name in ("load_if_exists", "direction", "directions"):
            kwargs.pop(name, None)
        return original(**self._session.redirected(kwargs))

    # A resumed script runs from its top again, but the storage has seen that part already.

    def _delete_study(self, original: Any, **kwargs: Any) -> None:
        if not self._catching_up:
            original(**kwargs)

    def _add_trial(self, original: Any, study: Any, *args: Any, **kwargs: Any) -> None:
        from gpusched._study.watched import is_in_memory

        if not self._catching_up or is_in_memory(study._storage):
            original(study, *args, **kwargs)


_TUNER = (
    "Warning: LightGBMTuner runs in the script's own process, not on the pool: it keeps the best "
    "booster in its objective, where a trial's process could not leave it."
)
_ASK_AND_TELL = (
    "Warning: nothing ran on the pool. The script drives study.ask() and study.tell() itself, so "
    "its trials ran in its own process. Put the loop's body in an objective(trial), and call "
    "study.optimize."
)
