"""The keys under `hydra.launcher` and `hydra.sweeper`. One that is null keeps its default."""

from difflib import get_close_matches
from typing import Any

from omegaconf import DictConfig, OmegaConf

from gpusched._model.errors import SetupError
from gpusched._model.settings import RUN_OPTIONS, parse_options
from gpusched._worker import patches

LAUNCHER = "hydra_plugins.gpusched_plugin.GpuschedLauncher"
SWEEPER = "hydra_plugins.gpusched_plugin.GpuschedSweeper"
# The Optuna sweeper's, with its defaults where they are not null.
STUDY_KEYS: dict[str, Any] = {
    "sampler": None,
    "direction": "minimize",
    "storage": None,
    "study_name": None,
    "n_trials": 20,
    "n_jobs": None,
    "max_failure_rate": None,
    "params": None,
    "search_space": None,
    "custom_search_space": None,
}

_TPE = "consider_prior prior_weight consider_magic_clip consider_endpoints n_startup_trials"
_FALLBACK = "independent_sampler warn_independent_sampling"
# Each one's class, and the keys that the Optuna sweeper gives it besides `seed`.
_SAMPLERS = {
    "tpe": ("TPESampler", f"{_TPE} n_ei_candidates multivariate warn_independent_sampling"),
    "motpe": ("TPESampler", f"{_TPE} n_ehvi_candidates"),
    "random": ("RandomSampler", ""),
    "grid": ("GridSampler", ""),
    "cmaes": (
        "CmaEsSampler",
        f"{_FALLBACK} x0 sigma0 consider_pruned_trials restart_strategy inc_popsize "
        "use_separable_cma source_trials",
    ),
    "nsgaii": (
        "NSGAIISampler",
        "population_size mutation_prob crossover_prob swapping_prob constraints_func",
    ),
    "gp": ("GPSampler", f"{_FALLBACK} n_startup_trials deterministic_objective constraints_func"),
    "qmc": ("QMCSampler", f"{_FALLBACK} qmc_type scramble warn_asynchronous_seeding"),
}
_OPTIONS = {
    name: option for name, option in RUN_OPTIONS.items() if option.flag and name not in STUDY_KEYS
}


def default_config(group: str, name: str) -> DictConfig:
    keys: dict[str, Any] = {"_recursive_": False, **dict.fromkeys(_OPTIONS)}
    if group == "hydra/launcher":
        return OmegaConf.create({"_target_": LAUNCHER, **keys})
    if group == "hydra/sweeper":
        patches.enable_here("hydra")
        launcher = {"override /hydra/launcher@_global_.hydra.launcher": "gpusched"}
        defaults = ["_self_", {"sampler": "tpe"}, launcher]
        return OmegaConf.create({"defaults": defaults, "_target_": SWEEPER, **STUDY_KEYS, **keys})
    sampler, arguments = _SAMPLERS[name]
    keys = dict.fromkeys(["seed", *arguments.split()])
    return OmegaConf.create({"_target_": f"optuna.samplers.{sampler}", **keys})


def values_of(node: DictConfig) -> dict[str, Any]:
    """Without the nulls, and without the keys that are meant for Hydra."""
    values: Any = OmegaConf.to_container(node, resolve=True, enum_to_str=True)
    return {k: v for k, v in values.items() if v is not None and not k.startswith("_")}


def checked_options(values: dict[str, Any], place: str) -> dict[str, Any]:
    """gpusched's options, as keywords of `optimize`."""
    for name in values.keys() - _OPTIONS.keys():
        known = [*_OPTIONS, *(STUDY_KEYS if place == "hydra.sweeper" else ())]
        hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, n=1))
        raise SetupError(f"gpusched has no option {place}.{name}.{hint}")
    parse_options(_OPTIONS, values, place + ".{name}={value!r}")
    return values
