"""Run Optuna studies on a machine's GPUs, one isolated process per trial.

The names in ``__all__`` are the whole public interface.
"""

TYPE_CHECKING = False  # Importing typing would slow the start of each Python in a trial.
if TYPE_CHECKING:
    from gpusched._api.library import Run, optimize, optimize_async, start
    from gpusched._features.early_stop.pruner import EarlyStopPruner
    from gpusched._model.errors import GpuschedError, RunFailed, SetupError
    from gpusched._worker.context import atomic_checkpoint, current, log, report

__all__ = [
    "EarlyStopPruner",
    "GpuschedError",
    "Run",
    "RunFailed",
    "SetupError",
    "atomic_checkpoint",
    "current",
    "log",
    "optimize",
    "optimize_async",
    "report",
    "start",
]

# Loaded on first use, so that a script which only reports never pays for Optuna.
_HOMES = {
    "EarlyStopPruner": "_features.early_stop.pruner",
    **dict.fromkeys(["Run", "optimize", "optimize_async", "start"], "_api.library"),
    **dict.fromkeys(["GpuschedError", "RunFailed", "SetupError"], "_model.errors"),
    **dict.fromkeys(["atomic_checkpoint", "current", "log", "report"], "_worker.context"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _HOMES:
            raise AttributeError(f"module 'gpusched' has no attribute {name!r}")
        if _HOMES[name].startswith("_api"):
            import_module("gpusched._model.errors").require_linux()
        return getattr(import_module(f"gpusched.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
