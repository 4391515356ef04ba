"""What /proc and the cgroup files say about processes, and about the limits set on them."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_CGROUPS = Path("/sys/fs/cgroup")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_OOM_KILLS = re.compile(rb"^oom_kill (\d+)$", re.MULTILINE)
# Each pair has the names of cgroups v2, then those of v1.
_QUOTA_FILES = [["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]]
_OOM_FILES = ["memory.events", "memory.oom_control"]
_MEMORY_FILES = [
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
]


class Stat(NamedTuple):
    parent: int
    ticks: int  # of CPU time, with that of the children it has waited for
    rss: int


def read_stat(pid: int) -> Stat | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b") ")[2].split()
        ticks, rss = sum(map(int, fields[11:15])), int(fields[21]) * _PAGE
    except (OSError, IndexError):
        return None
    return Stat(int(fields[1]), ticks, rss)


def _cgroups(controller: str, *, ancestors: bool = True) -> Iterator[Path]:
    """The folders of this process's cgroups in which the controller may have files."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                for group in (own, *own.parents) if ancestors else (own,):
                    yield _CGROUPS / controllers / group


def cpu_quotas() -> Iterator[int]:
    for folder in {_CGROUPS, _CGROUPS / "cpu", *_cgroups("cpu")}:
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    yield math.ceil(int(quota) / int(period))


@cache
def _memory_limits() -> list[tuple[Path, Path]]:
    pairs = ((f / limit, f / usage) for f in _cgroups("memory") for limit, usage in _MEMORY_FILES)
    return [(limit, usage) for limit, usage in pairs if limit.exists()]


def room_under_memory_limits() -> Iterator[int]:
    """Yields the memory left under each cgroup's limit, as Slurm and containers set them."""
    for limit, usage in _memory_limits():
        with suppress(OSError, ValueError):
            room = int(limit.read_text()) - int(usage.read_text())
            stat = limit.with_name("memory.stat").read_text()
            cached = re.findall(r"(?m)^(?:total_)?inactive_file (\d+)", stat)
            yield room + max(map(int, cached), default=0)


def _oom_kills_in(path: Path) -> int | None:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        if match := _OOM_KILLS.search(file.readall()):
            return int(match[1])
    return None


@cache
def _oom_counter() -> Path | None:
    """Our cgroup's counter, which other users' jobs do not move; or else the machine's."""
    own = [folder / name for folder in _cgroups("memory", ancestors=False) for name in _OOM_FILES]
    return next((p for p in (*own, Path("/proc/vmstat")) if _oom_kills_in(p) is not None), None)


def oom_kills() -> int | None:
    """The kernel's count of the processes that it has killed for memory."""
    counter = _oom_counter()
    return _oom_kills_in(counter) if counter else None


def oom_killed_since(kills: int | None) -> bool | None:
    """None if the kernel's count cannot be read."""
    return None if kills is None else oom_kills() != kills


def raise_oom_score(pid: int) -> None:
    """Has the kernel kill this process before the scheduler when memory runs out."""
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "r+b", buffering=0) as score:
        if int(score.read()) < 500:
            score.write(b"500")
