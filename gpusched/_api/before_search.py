"""What a script is shown of the GPUs before its search, so that it does not mislead a trial."""

import ast
import atexit
import dis
import itertools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from gpusched._devices.allocation import current_allocation
from gpusched._devices.discovery import discover, within_mask
from gpusched._devices.probe import Probe
from gpusched._engine.memory_growth import GROWTH_NAMES, script_growth, without_preallocation
from gpusched._model.assignment import MASK, ORDER
from gpusched._model.errors import SetupError
from gpusched._model.events import Notice
from gpusched._model.settings import Settings
from gpusched._model.units import Width, counted
from gpusched._placement.multi_gpu import families
from gpusched._placement.policy import Grant
from gpusched._views.console import say
from gpusched._worker import frameworks, patches
from gpusched._worker.environ import Interceptor, caller_of_environ
from gpusched._worker.frameworks import forget_gpu_count
from gpusched._worker.start.forking import cuda_has_started

if TYPE_CHECKING:
    from gpusched._api.search import Search
    from gpusched._api.session import Session

SHOW_ALL = "GPUSCHED_SHOW_ALL_GPUS"


class _GpuView(Interceptor):
    """One trial's GPUs, from among those that the inherited mask, or the script's own, leaves."""

    def __init__(self, settings: Settings | None, chosen_already: bool = False) -> None:
        """Without settings, the GPUs are left as they are."""
        names = (MASK, ORDER, *GROWTH_NAMES)
        super().__init__(names)
        self.count: int | None = None  # of the GPUs shown; None for all
        self.is_over = False
        self.cuda_started = False  # and so it keeps to the GPUs that were shown
        self._settings, self._pid = settings, os.getpid()
        self._own = {name: os.environ.get(name) for name in names}
        self._mask: dict[str, str] = {}
        self._hides_gpus = False
        self._show(choose_again=not chosen_already)

    def _show(self, choose_again: bool) -> None:
        self.put(self._own)
        if choose_again and self._settings and not cuda_has_started():
            self._choose(self._settings)
            forget_gpu_count()
        self._shown = without_preallocation() | self._mask
        self.put(self._shown)

    def _choose(self, settings: Settings) -> None:
        self._mask, self.count = {}, None
        with suppress(SetupError), closing(Probe()) as probe:  # the search will refuse, or wait
            devices, width = (
                discover(settings, probe, current_allocation()),
                settings.gpus_per_trial.least,
            )
            freest = sorted(devices.chosen, key=lambda gpu: -round((gpu.free_memory or 0) / 2**28))
            groups = [freest] if width == 1 else [f for f in families(freest) if len(f) >= width]
            uuids = tuple(gpu.uuid for gpu in groups[0][:width])
            self._mask, self.count = devices.variables(Grant(0, uuids)), len(uuids)
            self._hides_gpus = len(devices.machine) > len(uuids)

    def read(self, name: str, value: str | None, frame: FrameType) -> str | None:
        """Code that sets the variable unless it is set must not take our value for the user's."""
        code = caller_of_environ(frame).f_code
        while frame.f_back and frame.f_code is not code and frame.f_code.co_name != "setdefault":
            frame = frame.f_back
        decides = frame.f_code is not code or _assigns(code, name)
        return self._own[name] if decides and os.getpid() == self._pid else value

    def write(self, name: str, value: str | None, frame: FrameType) -> None:
        was_cleared = os.fsencode(name) not in os.environb and name in self._shown
        if os.getpid() != self._pid or (was_cleared and value == self._shown[name]):
            self.put({name: value})
        else:
            changed, self._own[name] = self._own[name] != value, value
            self._show(choose_again=changed and name in (MASK, ORDER))

    def end(self) -> None:
        self.put(self._own)
        self.remove()
        self.is_over, self.cuda_started = True, cuda_has_started()
        forget_gpu_count()

    def explain(self) -> None:
        """At the end of a script that may have failed for want of a GPU."""
        if self._hides_gpus and not self.is_over and cuda_has_started():
            self.say_limit()

    def say_limit(self) -> None:
        if self.count and self._hides_gpus:
            text = (
                "The script has started CUDA before its search, while it saw only a trial's "
                f"{counted(self.count, 'GPU')}, so it can use no other. {SHOW_ALL}=1 shows it all."
            )
            say([text])


@cache
def _assigns(code: CodeType, name: str) -> bool:
    return name in code.co_consts and any(
        first.argval == name and second.opname == "STORE_SUBSCR"
        for first, second in itertools.pairwise(dis.get_instructions(code))
    )


def chooses_gpus_itself(source: bytes, flags: dict[str, Any]) -> bool:
    """Whether a script tells gpusched what trials get, perhaps from a count of all GPUs."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return False
    if "cpu_slots" in flags:
        return False
    keywords = {
        keyword.arg
        for call in nodes
        if isinstance(call, ast.Call)
        and re.search(r"\b(optimize|optimize_async|start)$", ast.unparse(call.func))
        for keyword in call.keywords
        if keyword.arg != "gpus" or not isinstance(keyword.value, ast.Constant)
    }
    return bool({"gpus", "gpus_per_trial", "cpu_slots"} & keywords - flags.keys())


_view: _GpuView | None = None
_said: set[str] = set()


def show_replayed_gpus(settings: Settings) -> None:
    """In a replay the script's process is the trial, and has its GPUs already."""
    count = len(os.environ.get(MASK, "").replace(",", " ").split())
    as_had = replace(settings, gpus_per_trial=Width(count, count)) if count else None
    _GpuView(as_had or Settings(cpu_slots=1), chosen_already=True).install()
    patches.enable_here("trial")


def show_one_trials_gpus(settings: Settings, session: "Session") -> None:
    global _view
    typed, source = session.invocation(), b""
    with suppress(OSError):
        source = Path(sys.argv[0]).read_bytes()
    sees_all = (
        os.environ.get(SHOW_ALL, "0") not in ("", "0")
        or (typed is not None and typed.command == "library")  # as when the run began
        or chooses_gpus_itself(source, session.flags)
    )
    view = _view = _GpuView(None if sees_all else settings)
    _view.install()
    atexit.register(_view.explain)
    if settings.gpus_per_trial.most > 1:
        current_allocation().hide_tasks_until(lambda: view.is_over)


@contextmanager
def leaving_script(search: "Search") -> Iterator[None]:
    """Around the making of a search's first process, which gets the user's own variables."""
    settings, shown = search.settings, None
    if _view and not _view.is_over:
        _view.end()
        shown = _view.count
        if _view.cuda_started:
            _view.say_limit()
    elif _view and _view.cuda_started:
        shown = _view.count
    notices = [each for each in _notices(settings, shown) if each.text not in _said]
    search.notices += notices
    _said.update(each.text for each in notices)
    # Scripts set `_n_gpu = 1` to do without DataParallel.
    may_widen = bool(_view and _view.count == 1)
    is_stale = settings.ddp or settings.cpu_slots or may_widen
    made = frameworks.training_arguments()
    frameworks.note_arguments([each for each in made if is_stale or each._n_gpu != 1])
    script_growth.withdraw()
    try:
        yield
    finally:
        if _view:
            script_growth.apply()


def _notices(settings: Settings, shown: int | None) -> Iterator[Notice]:
    """`shown` is the number of GPUs that the script has been shown, if it has not seen all."""
    accelerate = sys.modules.get("accelerate.state")
    if settings.ddp and accelerate and accelerate.AcceleratorState._shared_state:
        text = (
            "The script has made an Accelerator or a Trainer outside the trial's ranks, so each "
            "rank would train alone. Make it in the objective."
        )
        yield Notice(text, warning=True)
    if sys.modules.keys().isdisjoint(("torch", "tensorflow", "jax")):
        return
    width, seen = settings.gpus_per_trial, _visible_gpus() if shown is None else shown
    if seen and (settings.cpu_slots or {seen} != {width.least, width.most}):
        yield Notice(
            f"The script saw {counted(seen, 'GPU')}, and a trial has "
            f"{'none' if settings.cpu_slots else width}. Count GPUs, and make a Trainer or a "
            "DataParallel, inside the objective."
        )


def _visible_gpus() -> int:
    with suppress(SetupError), closing(Probe()) as probe:
        return len(within_mask(probe.inventory(), probe, current_allocation())[0])
    return 0
