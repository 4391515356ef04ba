"""Passes on the numbers that a sweep's command gives to wandb.

wandb's files cannot serve for this: an offline run has no summary file and buffers its history,
and a disabled run writes nothing. The command's Python may be old, and need not have gpusched.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every interpreter's start
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

SWEEP_ID = "gpusched"
NEEDS_CONFIG = "GPUSCHED_WANDB_NEEDS_CONFIG"  # set if a script that reads no config is to fail
CONFIG_WORD = "wandb-config"  # begins the lines that tell whether the config was read

_NO_READS = ("update", "setdefaults", "update_locked", "merge_locked", "__class__")
_ATOMIC_WRITE = 4000  # a pipe keeps so many bytes together, whoever else writes to it
_LONGEST_NAME = 200

_runs: list[Any] = []  # those begun in this process, until their summary has been sent
_step = 0  # of the next row
_is_row_open = False
_used_ids: set[str] = set()


def _send(kind: str, values: dict[str, float | None] | None = None, step: int = 0) -> None:
    import json

    rank = max(int(os.environ.get("LOCAL_RANK") or 0), 0)  # some launchers say -1
    line = "wandb " + json.dumps([kind, rank, step, values or {}]) + "\n"
    if values and len(values) > 1 and len(line) > _ATOMIC_WRITE:
        items = list(values.items())
        _send(kind, dict(items[::2]), step)
        _send(kind, dict(items[1::2]), step)
        return
    _write(line)


def _write(line: str) -> None:
    with open(os.open(os.environ["GPUSCHED_REPORT_PIPE"], os.O_WRONLY), "wb", 0) as pipe:
        pipe.write(line.encode())


def _flat(data: Any, prefix: str = "") -> Iterator[tuple[str, float | None]]:
    """By dotted names. None stands for what is not one number."""
    for key, value in dict(data).items():
        name = f"{prefix}{key}"
        if name.startswith("_") or len(name) > _LONGEST_NAME:
            continue
        if isinstance(value, dict) or type(value).__name__ == "SummarySubDict":
            yield from _flat(value, name + ".")
            continue
        try:
            yield name, float(value.item() if hasattr(value, "item") else value)
        except Exception:  # each library of arrays has its own
            yield name, None


def _wrap(owner: Any, name: str, before: Any = None, after: Any = None) -> None:
    """`before` and `after` get the call's arguments; `after` its result first."""
    from functools import wraps

    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _safely(before, *args, **kwargs)
        result = original(*args, **kwargs)
        _safely(after, result, *args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def _safely(action: Any, /, *args: Any, **kwargs: Any) -> None:
    """Training goes on whatever happens here, and the run is told."""
    try:
        if action:
            action(*args, **kwargs)
    except Exception as error:
        from contextlib import suppress

        with suppress(OSError, KeyError):  # the trial is over
            _send("error", {repr(error)[:_LONGEST_NAME]: None})


def _after_log(_: Any, data: Any, step: Any = None, commit: Any = None, **rest: Any) -> None:
    global _step, _is_row_open
    now = max(_step, int(step or 0))
    _is_row_open = not (commit or (step is None and commit is None))
    _step = now + (not _is_row_open)
    if data:
        _send("log", dict(_flat(data)), now)


def _after_method_log(result: Any, run: Any, *args: Any, **kwargs: Any) -> None:
    _after_log(result, *args, **kwargs)


def _after_init(run: Any, *args: Any, config: Any = None, **kwargs: Any) -> None:
    import atexit

    if any(run is known for known in _runs):
        return
    _runs.append(run)
    atexit.register(_safely, _at_exit, run, os.getpid())  # so before wandb's own, which is older
    if processes := sys.modules.get("multiprocessing.util"):  # its children skip atexit
        processes.Finalize(None, _safely, (_at_exit, run, os.getpid()), exitpriority=0)
    _send("init")
    if NEEDS_CONFIG in os.environ:
        _write(f"{CONFIG_WORD} given\n")
    if run.disabled:
        _complete_disabled(run, config)
    if "WANDB_SWEEP_PARAM_PATH" in os.environ:
        _fill_in_groups(dict(run.config))


def _fill_in_groups(config: dict[str, Any]) -> None:
    """A parameter `net.depth` also replaces the script's default in `config["net"]["depth"]`."""
    for name in [name for name in config if "." in name]:
        *path, last = name.split(".")
        group: Any = config
        for key in path:
            group = group.get(key) if isinstance(group, dict) else None
        if isinstance(group, dict) and last in group:
            group[last] = config[name]


def _complete_disabled(run: Any, defaults: Any) -> None:
    """A disabled run loses nested defaults, locks no parameter and ignores `define_metric`."""
    wandb = sys.modules["wandb"]
    if "log" in vars(run):  # older releases put a function in the method's place
        _wrap(run, "log", after=_after_log)
        vars(wandb)["log"] = run.log
    _wrap(run, "define_metric", after=_after_define)
    vars(wandb)["define_metric"] = run.define_metric
    if path := os.environ.get("WANDB_SWEEP_PARAM_PATH"):
        swept = wandb.sdk.lib.config_util.dict_from_config_file(path)
        own = wandb.helper.parse_config(defaults or {})
        run.config.update({key: own[key] for key in swept if key in own}, allow_val_change=True)
        run.config.merge_locked(swept, user="sweep", _allow_val_change=True)


def _after_define(_: Any, name: str, *args: Any, summary: Any = None, **kwargs: Any) -> None:
    if summary:
        _send("define", {name: None, **{kind.strip(): None for kind in summary.split(",")}})


def _before_finish(run: Any, *args: Any, **kwargs: Any) -> None:
    if not any(run is known for known in _runs):
        return
    _runs[:] = [known for known in _runs if known is not run]
    if _is_row_open and not run.disabled:
        run.log({}, commit=True)  # a row that was given a step is not in the summary before
    is_new = hasattr(type(run.summary), "items")  # without it, each key is a request of its own
    _send("summary", dict(_flat(run.summary.items() if is_new else run.summary)))


def _after_finish(_: Any, run: Any, *args: Any, **kwargs: Any) -> None:
    """TensorBoard's last scalars reach the summary only while the run finishes."""
    import json

    if sys.modules["wandb"].patched["tensorboard"] and not run.disabled:
        names = ((item, item.key or ".".join(item.nested_key)) for item in run._final_summary.item)
        _send("summary", dict(_flat({name: json.loads(item.value_json) for item, name in names})))


def _at_exit(run: Any, pid: int) -> None:
    if pid == os.getpid() and any(run is known for known in _runs):
        if sys.modules["wandb"].patched["tensorboard"]:
            run.finish(exit_code=int(hasattr(sys, "last_value")))
        _before_finish(run)


def _agent(sweep_id: Any, function: Any = None, *args: Any, **kwargs: Any) -> None:
    """This process is one trial, so the script's own agent runs its function once."""
    if function is None:
        raise RuntimeError("Under gpusched, name the training script itself as the program.")
    _send("agent")
    function()


def _is_in_sweep() -> bool:
    """A script may leave its sweep by removing the variable, as for a run for each fold."""
    return os.environ.get("WANDB_SWEEP_ID") == SWEEP_ID


def _act_as_in_sweep(wandb: Any) -> None:
    """Shows the script its sweep and gives its run the trial's id, as under wandb's agent.

    wandb itself does not learn of the sweep. It would send the made-up id to the server with each
    run, at once or at `wandb sync`, and it would ignore the script's project.
    """
    from functools import wraps

    settings, init = wandb.Settings, wandb.init
    read_variables = settings.update_from_env_vars

    def update_from_env_vars(self: Any, environ: Any) -> None:
        hidden = ("WANDB_SWEEP_ID", "WANDB_RUN_ID") if _is_in_sweep() else ()
        read_variables(self, {name: text for name, text in environ.items() if name not in hidden})

    @wraps(init)
    def init_with_own_id(*args: Any, **kwargs: Any) -> Any:
        if _is_in_sweep():
            kwargs["id"] = _next_run_id(resumes=bool(kwargs.get("resume")))
        return init(*args, **kwargs)

    settings.update_from_env_vars, wandb.init = update_from_env_vars, init_with_own_id
    wandb.sdk.wandb_run.Run.sweep_id = property(lambda run: os.environ.get("WANDB_SWEEP_ID"))


def _next_run_id(resumes: bool) -> str | None:
    """The trial's id is for rank 0's first run. With None, wandb makes one up."""
    run_id = os.environ.get("WANDB_RUN_ID")
    if not run_id or int(os.environ.get("LOCAL_RANK") or 0) > 0:
        return None
    is_free = resumes or run_id not in _used_ids
    _used_ids.add(run_id)
    return run_id if is_free else None


def _report_first_read(config_class: Any) -> None:
    """Tells the trial when other code than wandb's or ours first reads a run's config."""
    get_item = config_class.__getitem__

    def note_read() -> None:
        caller = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
        if caller not in ("wandb", "gpusched"):
            config_class.__getitem__ = get_item
            config_class.__getattribute__ = object.__getattribute__
            _safely(_write, f"{CONFIG_WORD} read\n")

    def watched_item(config: Any, key: str) -> Any:
        note_read()
        return get_item(config, key)

    def watched_attribute(config: Any, name: str) -> Any:
        if name not in _NO_READS:
            note_read()
        return object.__getattribute__(config, name)

    config_class.__getitem__, config_class.__getattribute__ = watched_item, watched_attribute


def connect(wandb: Any) -> None:
    run_class = wandb.sdk.wandb_run.Run
    for owner in (run_class, *run_class.__subclasses__()):
        if "log" in vars(owner):
            _wrap(owner, "log", after=_after_method_log)
        for name in {"finish", "__exit__"} & vars(owner).keys():
            _wrap(owner, name, _before_finish, _after_finish)
    _wrap(wandb, "init", after=_after_init)
    if NEEDS_CONFIG in os.environ:
        _report_first_read(wandb.Config)
    if "WANDB_SWEEP_PARAM_PATH" in os.environ:
        wandb.sweep, wandb.agent = lambda *args, **kwargs: SWEEP_ID, _agent
        _act_as_in_sweep(wandb)
