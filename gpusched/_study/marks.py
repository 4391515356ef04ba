"""The system attributes that gpusched puts on trials. They are part of the stored format."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from gpusched._logic.summary import UNFINISHED_CAUSES
from gpusched._worker.tree import start_time

OWNER = "gpusched:owner"
CAUSE = "gpusched:cause"
REPLACES = "gpusched:replaces"


def _pid_space() -> str:
    """Equal only where a pid means the same process: one boot of one machine, one container."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def owner_mark(run_id: str) -> dict[str, Any]:
    pid = os.getpid()
    return {"run": run_id, "space": _pid_space(), "pid": pid, "since": start_time(pid)}


def run_of(trial: FrozenTrial) -> str | None:
    run: str | None = trial.system_attrs.get(OWNER, {}).get("run")
    return run


def owner_is_dead(trial: FrozenTrial) -> bool:
    """True only where that is certain."""
    owner = trial.system_attrs.get(OWNER)
    if not owner or owner.get("space") != _pid_space():
        return False
    if os.path.exists(f"/proc/{owner['pid']}"):
        return bool(start_time(owner["pid"]) != owner["since"])
    try:
        os.kill(owner["pid"], 0)  # /proc may hide other users' processes; this sends nothing
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def was_cut_short(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.FAIL and trial.system_attrs.get(CAUSE) in UNFINISHED_CAUSES


def counted_trials(trials: list[FrozenTrial]) -> int:
    """How much of a whole study's budget these trials have used."""
    replaced = {trial.system_attrs.get(REPLACES) for trial in trials}
    return sum(
        trial.state != TrialState.WAITING
        and not was_cut_short(trial)
        and trial.number not in replaced
        for trial in trials
    )
