"""Process-wide settings that pickling alone would leave behind: how to read and to set each."""

import inspect
import linecache
import logging
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from typing import Any

from gpusched._worker.modules import is_library_file
from gpusched._worker.objects.sources import cell_sources
from gpusched._worker.patches import on_import
from gpusched._worker.thread_pools import default_pool_sizes

Step = tuple[Callable[..., object], tuple[Any, ...]]

# Per module: a getter and its setter, or an attribute.
_SETTINGS: dict[str, list[tuple[str, str] | str]] = {
    "sys": [("getrecursionlimit", "setrecursionlimit")],
    "optuna": [("logging.get_verbosity", "logging.set_verbosity")],
    "torch": [
        ("get_default_dtype", "set_default_dtype"),
        ("get_float32_matmul_precision", "set_float32_matmul_precision"),
        ("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
        ("is_grad_enabled", "set_grad_enabled"),
        ("is_anomaly_enabled", "set_anomaly_enabled"),
        "backends.cudnn.enabled",
        "backends.cudnn.benchmark",
        "backends.cudnn.deterministic",
        "backends.cudnn.allow_tf32",
    ],
    "numpy": [("geterr", "seterr")],
    "sklearn": [("get_config", "set_config")],
    "xgboost": [("get_config", "set_config")],
    "pandas._config.config": ["_global_config"],
    "keras": [
        ("backend.floatx", "backend.set_floatx"),
        ("backend.image_data_format", "backend.set_image_data_format"),
        ("mixed_precision.global_policy", "mixed_precision.set_global_policy"),
    ],
    "tensorflow": [
        (
            "config.experimental.tensor_float_32_execution_enabled",
            "config.experimental.enable_tensor_float_32_execution",
        ),
        ("config.functions_run_eagerly", "config.run_functions_eagerly"),
    ],
    "tensorflow.python.util._pywrap_determinism": [("is_enabled", "enable")],
}
_OF_DEVICES = re.compile("platform|visible_devices")


def read_settings() -> Iterator[tuple[str, Step]]:
    """Each with a name, for the message if it cannot be pickled."""
    for module, settings in _SETTINGS.items():
        for setting in settings if module in sys.modules else ():
            try:
                value = _read(sys.modules[module], setting)
            except (AttributeError, RuntimeError):  # this version of the library lacks it
                continue
            yield f"a setting of {module}", (restore, (module, setting, value))
    yield from _library_state()
    yield "logging", (_logging, _describe_logging())
    for entry in reversed(warnings.filters):
        if entry[2].__module__ == "builtins":  # another class would need its library imported
            yield "a warnings filter", (_warnings_filter, (entry,))
    for number in signal.valid_signals():
        code = getattr(handler := signal.getsignal(number), "__code__", None)
        if code and not is_library_file(code.co_filename):
            yield f"the handler of signal {number}", (signal.signal, (number, handler))
    yield "the source of notebook cells", (_cells, (cell_sources(),))


def _read(module: object, setting: tuple[str, str] | str) -> Any:
    if isinstance(setting, str):
        return attrgetter(setting)(module)
    value = attrgetter(setting[0])(module)()
    return value.name if setting[0].endswith("policy") else value


def restore(name: str, setting: tuple[str, str] | str, value: Any) -> None:
    def write(module: object) -> None:
        with suppress(AttributeError):
            if _read(module, setting) == value:
                return
        if not isinstance(setting, str):
            setter = attrgetter(setting[1])(module)
            is_keywords = isinstance(value, dict) and not _takes_one_argument(setter)
            setter(**value) if is_keywords else setter(value)
        elif isinstance(value, dict) and isinstance(table := _read(module, setting), dict):
            _update(table, value)  # Other modules hold the same table.
        else:
            owner, _, attribute = setting.rpartition(".")
            setattr(attrgetter(owner)(module) if owner else module, attribute, value)

    on_import(name, write)


def _takes_one_argument(function: Callable[..., object]) -> bool:
    first, *others = inspect.signature(function).parameters.values()
    return not others and first.kind is not first.VAR_KEYWORD


def _update(table: dict[Any, Any], values: dict[Any, Any]) -> None:
    for key, value in dict.items(values):
        if type(value) is dict and type(inner := table.get(key)) is dict:
            _update(inner, value)
        else:
            dict.__setitem__(table, key, value)


def _library_state() -> Iterator[tuple[str, Step]]:
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() not in default_pool_sizes():
        threads = ("get_num_threads", "set_num_threads")
        yield "torch's threads", (restore, ("torch", threads, torch.get_num_threads()))
    if jax := sys.modules.get("jax"):
        options = {n: v for n, v in jax.config.values.items() if not _OF_DEVICES.search(n)}
        yield "JAX's options", (_jax_options, (options,))
    if matplotlib := sys.modules.get("matplotlib"):
        plots = {n: v for n, v in dict.items(matplotlib.rcParams) if n != "backend"}
        yield "Matplotlib's settings", (restore, ("matplotlib", "rcParams", plots))
    if (flags := sys.modules.get("absl.flags")) and flags.FLAGS.is_parsed():
        if (app := sys.modules.get("absl.app")) and "helpfull" in flags.FLAGS:
            yield "absl's own flags", (app.define_help_flags, ())  # as app.run has defined them
        for name, value in flags.FLAGS.flag_values_dict().items():
            yield f"the flag --{name}", (_absl_flag, (name, value))
    if hydra := sys.modules.get("hydra.core.hydra_config"):
        yield "Hydra's configuration", (_hydra, (hydra.HydraConfig.instance().cfg,))


def _jax_options(options: dict[str, object]) -> None:
    def write(jax: Any) -> None:
        for name, value in jax.config.values.items():
            if options.get(name, value) != value:
                jax.config.update(name, options[name])

    on_import("jax", write)


def absl_flags() -> Any:
    return import_module("absl.flags").FLAGS


def _absl_flag(name: str, value: object) -> None:
    flags = import_module("absl.flags")
    if name not in flags.FLAGS:  # the script defined it, and the script is not run again
        flags.DEFINE(flags.ArgumentParser(), name, None, "", allow_override=True)
    flag = flags.FLAGS[name]
    flag.value, flag.using_default_value = value, False
    flags.FLAGS.mark_as_parsed()


def _hydra(config: object) -> None:
    import_module("hydra.core.utils").setup_globals()
    import_module("hydra.core.hydra_config").HydraConfig.instance().cfg = config


def _describe_logging() -> tuple[int, list[tuple[str | None, int, str | None]]]:
    handlers = [
        (getattr(handler, "baseFilename", None), handler.level, getattr(form, "_fmt", None))
        for handler in logging.root.handlers
        if type(handler) in (logging.StreamHandler, logging.FileHandler)
        for form in [handler.formatter]
    ]
    return logging.root.level, handlers


def _logging(level: int, handlers: list[tuple[str | None, int, str | None]]) -> None:
    logging.root.setLevel(level)
    for path, handler_level, form in [] if logging.root.handlers else handlers:
        handler = logging.FileHandler(path) if path else logging.StreamHandler()
        handler.setLevel(handler_level)
        handler.setFormatter(logging.Formatter(form))
        logging.root.addHandler(handler)


def _warnings_filter(entry: Any) -> None:
    action, message, category, module, line = entry
    patterns = [getattr(pattern, "pattern", pattern) or "" for pattern in (message, module)]
    warnings.filterwarnings(action, patterns[0], category, patterns[1], line)


def _cells(sources: dict[str, Any]) -> None:
    linecache.cache.update(sources)
