"""Patches Optuna for a script under `gpusched run`, so that its searches run on the pool."""

import gc
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

from gpusched._model.assignment import assignment
from gpusched._model.errors import SetupError
from gpusched._model.settings import STUDY_OPTIONS
from gpusched._script.command_session import CommandSession
from gpusched._study import compat
from gpusched._views.console import say

# Optuna 4 still takes these by position.
_POSITIONS = {
    "create_study": ("storage", "sampler", "pruner", "study_name", "direction", "load_if_exists"),
    "load_study": ("study_name", "storage", "sampler", "pruner"),
    "delete_study": ("study_name", "storage"),
}
_TUNER = (
    "LightGBMTuner runs in the script's own process, not on the pool: it keeps the best "
    "booster in its objective, where a trial's process could not leave it."
)
_WORKER = (
    "study.optimize was called in a worker process of the script's own, so it runs there, "
    "not on the pool. Call it once in the main process: gpusched runs the trials in parallel."
)


def _stored_as(keywords: dict[str, Any]) -> tuple[object, object]:
    from gpusched._study.storage.proxy import storage_label

    storage = keywords.get("storage")
    place = storage if isinstance(storage, str | None) else storage_label(storage)
    return place, keywords.get("study_name")


class Interception:
    """Also applies the flags, and keeps a resumed script from changing its study twice."""

    def __init__(self, session: CommandSession) -> None:
        self.reports_overrides = True  # It says so when a flag overrides the script's call.
        self.asked = False
        self.reasons_without_pool: set[str] = set()
        self._session, self._pid = session, os.getpid()
        self._created = 0
        self._numbers: dict[tuple[object, object], int] = {}  # by the script's storage and name
        self._additions: Any = None
        self._restore_ask: Callable[[], None] = lambda: None
        self._one_at_a_time = threading.Lock()
        starts = [run.calls[0].started for run in session.recorded_runs if run.calls]
        self._stored_names = [start.study_name for start in starts if start.storage]

    def install(self, optuna: Any) -> None:
        gc.freeze()  # the libraries' objects: leaving them out saves a tenth of a second at exit
        modules = [optuna, optuna.study, optuna.study.study]
        self._replace("create_study", modules, self._create_study)
        self._replace("load_study", modules, self._load_study)
        self._replace("optimize", [optuna.Study], self._optimize)
        self._replace("__init__", [optuna.storages.RDBStorage], self._open_database)
        self._restore_ask = partial(setattr, optuna.Study, "ask", optuna.Study.ask)
        self._replace("ask", [optuna.Study], self._ask)
        session = self._session
        if session.catching_up or session.study_flags.study_name:
            self._replace("delete_study", modules, self._delete_study)
        if session.catching_up:
            for storage in (optuna.storages.RDBStorage, optuna.storages.JournalStorage):
                self._replace("delete_study", [storage], self._delete_in_storage)
        if session.catching_up or session.shares_budget:
            self._replace("add_trial", [optuna.Study], self._add_trial)

    def _replace(self, name: str, owners: list[Any], instead: Callable[..., Any]) -> None:
        original = getattr(owners[0], name)

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            is_callback = threading.get_ident() in self._session.serving
            if is_callback or assignment() is not None:
                return original(*args, **kwargs)
            if name in _POSITIONS and not isinstance(owners[0], type):
                return instead(original, dict(zip(_POSITIONS[name], args, strict=False), **kwargs))
            return instead(original, *args, **kwargs)

        for owner in owners:
            setattr(owner, name, patched)

    def _optimize(self, original: Any, *args: Any, **kwargs: Any) -> None:
        from gpusched._api.library import optimize

        given = inspect.signature(original).bind(*args, **kwargs).arguments
        is_tuner = compat.is_lightgbm_tuner(given["func"])
        if why_not := _TUNER if is_tuner else _WORKER if os.getpid() != self._pid else None:
            if why_not not in self.reasons_without_pool:
                self._session.warn(why_not)
            self.reasons_without_pool.add(why_not)
            original(*args, **kwargs)
            return
        self._restore_ask()  # `ask` was watched only to explain a script without this call.
        with self._one_at_a_time:  # Each call has the whole pool, so threads take turns.
            optimize(given.pop("self"), given.pop("func"), **given)

    def _open_database(self, original: Any, *args: Any, **kwargs: Any) -> None:
        from gpusched._study.storage.opening import despite_races

        self._restore_storages()
        despite_races(lambda: original(*args, **kwargs))

    def _ask(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.asked = True
        return original(*args, **kwargs)

    def _create_study(self, original: Any, keywords: dict[str, Any]) -> Any:
        from gpusched._study.quiet import quiet_optuna

        keywords = self._with_flags(keywords, "create_study")
        if self._session.catching_up and keywords.get("storage") is not None:
            keywords |= {"study_name": self._recorded_name(keywords), "load_if_exists": True}
        # Optuna logs the study's name, which matters only for a study that is really stored.
        is_stored = keywords.get("storage") and not self._session.rerun
        with nullcontext() if is_stored else quiet_optuna():
            return self._checked(original(**self._session.redirected(keywords)))

    def _load_study(self, original: Any, keywords: dict[str, Any]) -> Any:
        keywords = self._with_flags(keywords, "load_study")
        for name in ("load_if_exists", "direction", "directions"):
            keywords.pop(name, None)
        return self._checked(original(**self._session.redirected(keywords)))

    def _with_flags(self, keywords: dict[str, Any], call: str) -> dict[str, Any]:
        from gpusched._study.factory import study_arguments

        self._restore_storages()
        overrides = study_arguments(self._session.study_flags)
        if "study_name" in overrides and (number := self._number_of(keywords)) > 1:
            overrides["study_name"] += f"-{number}"
        for name, option in STUDY_OPTIONS.items():
            if name in overrides and self.reports_overrides:
                say([f"{option.flag} overrides the script's {call}."])
        return keywords | overrides

    def _number_of(self, keywords: dict[str, Any]) -> int:
        """Which of the script's studies this is. It may open a stored one more than once."""
        if (key := _stored_as(keywords)) in self._numbers:
            return self._numbers[key]
        self._created += 1
        if None not in key:
            self._numbers[key] = self._created
        return self._created

    def _checked(self, study: Any) -> Any:
        from gpusched._study.factory import directions_of
        from gpusched._study.ties import break_ties_in_database

        break_ties_in_database(study)
        wanted = self._session.study_flags.direction
        if wanted and wanted != directions_of(study):
            stored = " and ".join(directions_of(study))
            raise SetupError(f"--direction differs from the stored study, which is to {stored}.")
        return study

    # A resumed script runs from its top again, but the storage has seen that part already.

    def _restore_storages(self) -> None:
        """Undoes the script's removal of its database or journal, which it now opens."""
        if self._session.file_backup:
            self._session.file_backup.restore_storages()
        elif self._session.rerun:
            from gpusched._script.rerun import show_storages_again

            show_storages_again(self._session.recorded_runs)

    def _recorded_name(self, keywords: dict[str, Any]) -> Any:
        """A name that is left out, or made from the time, would be another one now."""
        import optuna

        name, present = keywords.get("study_name"), optuna.get_all_study_names(keywords["storage"])
        if name not in present:
            name = next((stored for stored in self._stored_names if stored in present), name)
        if name in self._stored_names:
            self._stored_names.remove(name)
        return name

    def _delete_study(self, original: Any, keywords: dict[str, Any]) -> None:
        self._numbers.pop(_stored_as(keywords), None)
        if not self._session.catching_up:
            original(**keywords)

    def _delete_in_storage(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not self._session.catching_up:
            original(*args, **kwargs)

    def _add_trial(self, original: Any, study: Any, trial: Any) -> None:
        from gpusched._study.enqueued import Additions, left_out_warning, never_queued
        from gpusched._study.storage.proxy import is_in_memory

        settings, in_memory = self._session.settings, is_in_memory(compat.storage_of(study))
        is_new = in_memory and not self._session.knows(study)
        if not is_new and self._session.catching_up:
            if not in_memory:  # its later trials are not restored yet
                for lost in never_queued([trial], study.get_trials(deepcopy=False)):
                    self._session.warn(left_out_warning(lost))
            return
        if not self._session.shares_budget:
            original(study, trial)
        else:
            self._additions = self._additions or Additions(settings.lease)
            self._additions.add_once(study, trial, lambda marked: original(study, marked))
