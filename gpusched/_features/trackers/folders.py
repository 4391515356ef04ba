"""Libraries that choose an output folder in a way that trials side by side would share."""

import os
import re
from typing import Any

from gpusched._model.assignment import assignment

_DEEPEST_REFERENCE = 5


def reserve_csv_versions(module: Any) -> None:
    _reserve_versions(module, module.CSVLogger)


def reserve_tensorboard_versions(module: Any) -> None:
    _reserve_versions(module, module.TensorBoardLogger)


def _reserve_versions(module: Any, kind: Any) -> None:
    """A logger takes the next free version_N, but makes that folder only later."""
    next_version = kind._get_next_version

    def reserve(logger: Any) -> int:
        version: int = next_version(logger)
        if "://" in os.fspath(logger.root_dir) or vars(module.rank_zero_only).get("rank"):
            return version
        while True:
            logger._version = version
            folder = logger.log_dir.removesuffix(f"/{getattr(logger, 'sub_dir', None)}")
            logger._version = None
            try:
                os.makedirs(os.path.expanduser(os.path.expandvars(folder)))
            except FileExistsError as error:
                if os.path.basename(error.filename) == f"version_{version}":
                    version += 1
                    continue
            except OSError:  # Lightning says so when it writes
                pass
            return version

    kind._get_next_version = reserve


def number_output_folders(module: Any) -> None:
    """Hydra names a folder after the second in which the program starts."""
    loader, given = module.ConfigLoaderImpl, assignment()
    load = loader.load_configuration
    if given is None:
        return
    suffix = f"-trial{given.number}"

    def load_configuration(*args: Any, **kwargs: Any) -> Any:
        from omegaconf import OmegaConf, read_write

        config = load(*args, **kwargs)
        if "GPUSCHED_HYDRA_JOB" in os.environ:  # a job of our Hydra plugin has its own subfolder
            return config
        unresolved = OmegaConf.to_container(config, resolve=False)
        for kind in ("run", "sweep"):
            if _tells_the_time(folder := _text_at(unresolved, f"hydra.{kind}.dir"), unresolved):
                with read_write(config.hydra[kind]):
                    config.hydra[kind].dir = folder.rstrip("/") + suffix
        return config

    loader.load_configuration = load_configuration


def _text_at(config: Any, key: str) -> str:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, dict) else None
    return config if isinstance(config, str) else ""


def _tells_the_time(text: str, config: Any, depth: int = _DEEPEST_REFERENCE) -> bool:
    keys = re.findall(r"\$\{([\w.]+)\}", text) if depth else []
    inner = (_tells_the_time(_text_at(config, key), config, depth - 1) for key in keys)
    return "${now:" in text or any(inner)
