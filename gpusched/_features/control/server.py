"""Takes the owner's orders to a live run, over a Unix socket."""

import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
import msgspec
from msgspec.structs import replace

from gpusched._devices.selection import find_gpus
from gpusched._engine.protocols import Hook
from gpusched._model import orders
from gpusched._model.devices import Gpu
from gpusched._model.errors import GpuschedError, SetupError, one_line
from gpusched._model.events import Notice
from gpusched._model.messages import peer_user
from gpusched._model.units import counted
from gpusched._record.folder import CONTROL_FILE
from gpusched._record.trial_summary import TrialSummary
from gpusched._study.parts import Parts

_SECONDS_TO_SPEAK = 5.0


class Control(Hook):
    def __init__(self, parts: Parts) -> None:
        self._recorder, self._handler = parts.recorder, _OrderHandler(parts)

    async def during_run(self) -> None:
        with ExitStack() as cleanup:
            try:
                listener = _listen(self._recorder.folder.home / CONTROL_FILE, cleanup)
            except OSError as error:
                self._recorder.warn(f"This run cannot be steered: {one_line(error)}")
            else:
                await _accept(listener, self._handler)


async def _accept(listener: socket.socket, handler: "_OrderHandler") -> None:
    async with anyio.create_task_group() as tasks:
        while True:
            await anyio.wait_readable(listener)
            try:
                connection, _ = listener.accept()
            except OSError:  # out of descriptors, most likely
                await anyio.sleep(0.1)
                continue
            if peer_user(connection) == os.geteuid():  # anyone can find the socket's name
                tasks.start_soon(_serve, connection, handler)
            else:
                connection.close()


def _listen(path: Path, cleanup: ExitStack) -> socket.socket:
    address = orders.Address(socket.gethostname(), f"gpusched-control-{secrets.token_hex(12)}")
    listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    listener.setblocking(False)
    listener.bind("\0" + address.name)
    listener.listen()
    _remove(path)  # a killed run may have left one
    cleanup.callback(_remove, path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(msgspec.json.encode(address))
    return listener


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


async def _serve(connection: socket.socket, handler: "_OrderHandler") -> None:
    with connection:
        connection.setblocking(False)
        try:
            order = msgspec.json.decode(await _read_line(connection), type=orders.Order)
            answer = orders.Answer(True, await handler.obey(order))
        except GpuschedError as error:
            answer = orders.Answer(False, str(error))
        except Exception as error:  # no order, however wrong, may end the run
            answer = orders.Answer(False, f"The run could not follow the order: {one_line(error)}")
        with suppress(OSError):
            connection.send(msgspec.json.encode(answer) + b"\n", socket.MSG_NOSIGNAL)


async def _read_line(connection: socket.socket) -> bytes:
    line = b""
    with anyio.fail_after(_SECONDS_TO_SPEAK):
        while not line.endswith(b"\n") and len(line) < orders.LONGEST_LINE:
            await anyio.wait_readable(connection)
            if not (data := connection.recv(orders.LONGEST_LINE)):
                break
            line += data
    return line


class _OrderHandler:
    """Carries out each order, and says what came of it."""

    def __init__(self, parts: Parts) -> None:
        self._scheduler, self._recorder, self._pool = parts.scheduler, parts.recorder, parts.pool
        self._add_job, self._adding = parts.add_job, anyio.Lock()
        self._run = parts.recorder.summary
        self._moved: list[TrialSummary] = []

    async def obey(self, order: orders.Order) -> str:
        """Raises GpuschedError, having changed nothing, if the order cannot be followed."""
        ending = self._scheduler.ending
        if (ending.error or ending.interrupted) and not isinstance(
            order, orders.Stop | orders.Kill
        ):
            raise GpuschedError("The run is stopping already.")
        match order:
            case orders.GiveBack(gpu, now):
                return self._give_back(gpu, now)
            case orders.AddGpu(gpu):
                return await self._add(gpu)
            case orders.SetTrials(count, more):
                return self._set_trials(count, more)
            case orders.Kill(number):
                return self._kill(number)
            case orders.AddJob(command):
                if self._add_job is None:
                    raise GpuschedError(
                        "Only a run of `gpusched queue` takes jobs. For more trials in a search: "
                        "gpusched control trials +N"
                    )
                async with self._adding:
                    return await self._add_job(self._scheduler, command)
            case orders.Pause():
                self._steer(paused=True)
                return f"Paused: no new trial starts. Still running: {self._running()}."
            case orders.Continue():
                self._steer(paused=False, draining=False)
                return "The run continues."
            case orders.Finish() if not self._are_stranded():
                self._steer(draining=True)
                return (
                    f"The run stops once its trials have ended. Still running: {self._running()}."
                )
        self._scheduler.interrupt()
        return "The run is stopping, and ends its trials. It can be resumed."

    def _steer(self, **changes: object) -> None:
        self._scheduler.steer(replace(self._scheduler.course, time=0.0, **changes))

    def _running(self) -> str:
        return _named(list(self._run.active.values()))

    def _are_stranded(self) -> bool:
        """Whether trials wait for a GPU that only the owner can give them."""
        return not self._run.pool and any(not trial.finished for trial in self._moved)

    def _set_trials(self, count: int, more: bool) -> str:
        budget, started = self._scheduler.course.n_trials, self._run.calls[-1].new_trials
        if more and budget is None:
            raise GpuschedError("This run has no --trials budget to add to. Give a plain number.")
        count += (budget or 0) if more else 0
        self._steer(n_trials=count)
        text = f"The run's budget is now {counted(count, 'trial')}; {started} started so far."
        if budget is None and self._run.calls[-1].started.total_trials is not None:
            text += " It takes the place of --total-trials."
        if self._scheduler.course.draining:
            text += " The run is finishing; tell it to continue if more should start."
        return text

    def _kill(self, number: int) -> str:
        if not self._scheduler.kill_trial(number):
            raise GpuschedError(f"Trial {number} is not running. Running now: {self._running()}.")
        return f"Trial {number} is being killed, and will not run again."

    def _own_gpus(self) -> list[Gpu]:
        run = self._run
        if not run.calls[-1].started.gpus:
            raise GpuschedError("This run uses CPU slots, not GPUs.")
        return [gpu for uuid, gpu in run.gpus.items() if uuid in run.pool or uuid in run.withdrawn]

    def _find(self, entry: int | str) -> list[Gpu]:
        """Finds the GPU of the run that has this name, or all its MIG instances."""
        gpus = self._own_gpus()
        try:
            return find_gpus(entry, gpus)
        except SetupError:
            return []

    def _give_back(self, entry: int | str, now: bool) -> str:
        run = self._run
        if not (gpus := self._find(entry)):
            own = run.where(gpu.uuid for gpu in self._own_gpus())
            raise GpuschedError(f"{entry} names no single GPU of this run, which has {own}.")
        uuids = [gpu.uuid for gpu in gpus]
        trials = [trial for uuid in uuids for trial in run.trials_on(uuid)]
        label, is_last = run.where(uuids), run.pool <= set(uuids)
        if now and trials and is_last and self._scheduler.course.draining:
            raise GpuschedError(
                f"The run is finishing, and has no other GPU for {_named(trials)}. Stop it instead."
            )
        if not trials and run.pool.isdisjoint(uuids):
            return f"{label} is not in use: {run.withdrawn[uuids[0]]}."
        for gpu in gpus:
            if gpu.uuid in run.pool:
                self._pool.gpus.retire(gpu.uuid)
            if now:
                self._scheduler.move_trials_off(gpu.uuid, f"moved: {gpu.label} was given back")
        self._moved += trials if now else []
        if not trials:
            text = f"{label} is given back."
        elif now:
            text = f"{label} is being cleared; {_named(trials)} will run again elsewhere."
        else:
            text = f"{label} is free after the end of {_named(trials)}."
        if is_last:
            idle = "The run has no GPU left for new trials, and waits until one is added."
            self._recorder.write(Notice(idle, warning=True))
            text += f" {idle}"
        return text

    async def _add(self, entry: int | str) -> str:
        known = [gpu.uuid for gpu in self._find(entry)]
        if known and self._run.pool.issuperset(known):
            return f"{self._run.where(known)} is in the run already."
        return f"{(await self._pool.add(entry)).label} is added."


def _named(trials: Sequence[TrialSummary]) -> str:
    numbers = ", ".join(str(number) for number in sorted(trial.number for trial in trials))
    return f"trial{'s' * (len(trials) > 1)} {numbers}" if trials else "no trial"
