"""Process-wide settings that pickling alone would leave behind: how to read and to set each."""

import linecache
import logging
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy

from gpusched._worker.modules import is_library_file
from gpusched._worker.patches import on_import
from gpusched._worker.references import cell_sources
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


def read_settings() -> Iterator[tuple[str, Step]]:
    """Each with a name, for the message if it cannot be pickled."""
    for module, settings in _SETTINGS.items():
        for setting in settings if module in sys.modules else ():
            try:
                value = _read(sys.modules[module], setting)
            except (AttributeError, RuntimeError):  # this version of the library lacks it
                continue
            yield f"a setting of {module}", (_restore, (module, setting, value))
    yield from _library_state()
    yield "NumPy's error handling", (partial(numpy.seterr, **numpy.geterr()), ())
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


def _restore(name: str, setting: tuple[str, str] | str, value: object) -> None:
    def write(module: object) -> None:
        if _read(module, setting) == value:
            return
        if isinstance(setting, str):
            owner, _, attribute = setting.rpartition(".")
            setattr(attrgetter(owner)(module), attribute, value)
        else:
            attrgetter(setting[1])(module)(value)

    on_import(name, write)


def _library_state() -> Iterator[tuple[str, Step]]:
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() not in default_pool_sizes():
        threads = ("get_num_threads", "set_num_threads")
        yield "torch's threads", (_restore, ("torch", threads, torch.get_num_threads()))
    if jax := sys.modules.get("jax"):
        for name in ("jax_enable_x64", "jax_default_matmul_precision"):
            yield name, (_jax_option, (name, getattr(jax.config, name)))
    if (flags := sys.modules.get("absl.flags")) and flags.FLAGS.is_parsed():
        for name, value in flags.FLAGS.flag_values_dict().items():
            yield f"the flag --{name}", (_absl_flag, (name, value))
    if hydra := sys.modules.get("hydra.core.hydra_config"):
        yield "Hydra's configuration", (_hydra, (hydra.HydraConfig.instance().cfg,))


def _jax_option(name: str, value: object) -> None:
    on_import("jax", lambda jax: jax.config.update(name, value))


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
