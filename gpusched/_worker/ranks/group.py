"""With --ddp a trial's process forks one rank for each GPU, and only watches over them."""

import faulthandler
import math
import os
import pickle
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import psutil
from msgspec.structs import replace

from gpusched._model.assignment import FOLLOWER, RANK_SET_UP, Assignment
from gpusched._model.messages import Ended, Result, without_result
from gpusched._model.outcome import STOP_SIGNALS
from gpusched._worker import process_tree
from gpusched._worker.client import Client, Wire
from gpusched._worker.objective import Objective, Work, call_objective, result_of
from gpusched._worker.patches.torch_store import ON_LOOPBACK
from gpusched._worker.process_tree import DUMP_SIGNAL
from gpusched._worker.procfs import oom_killed_since, oom_kills
from gpusched._worker.remote import Trial, join, take_identity
from gpusched._worker.start import forking
from gpusched._worker.start.forking import InheritedState
from gpusched._worker.tracebacks import users_stacks

_YES, _NO, _OVER = b"y", b"n", b"."
_LOOK_EVERY = 0.002
# What torch.distributed raises in the ranks that are left when another has gone.
_PEER_LOST = re.compile(
    r"Connection (closed|reset) by (remote )?peer|gloo/transport|Broken pipe|NCCL (error|comm)"
    r"|ncclRemoteError|Dist(Backend|Network|Store)Error|[Ff]ailed to recv|Socket Timeout"
)
_WAIT_FOR_CAUSE = 3.0  # the rank that failed may still be unwinding when the others notice
_WAIT_FOR_OTHERS = 3.0
_WAIT_FOR_LEADER = 30.0
_HOLD_SECONDS = 0.3  # print() writes a line in pieces
_MOST_HELD = 2**16
_LINE_START = re.compile(rb"(?<=[\r\n])(?=[^\r\n])")
_TERM_TO_KILL = 1.0
_TICK = 0.1
_STACKS_LIMIT = 16_000


def torchrun_variables(rank: int, size: int, run_id: str) -> dict[str, str]:
    """Returns the variables that torchrun sets, but for MASTER_PORT, which every attempt has."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": run_id,  # by which Lightning knows not to start ranks of its own
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        **ON_LOOPBACK,
        FOLLOWER: "1" if rank else "",
    }


class Answers:
    """The pruner's answers to rank 0, a byte each, in a file that all ranks have open.

    Not a pipe, which would fill up where only rank 0 asks.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._read, self._last = descriptor, 0, False

    def add(self, answer: bool) -> bool:
        os.write(self._descriptor, _YES if answer else _NO)
        return answer

    def end(self) -> None:
        os.write(self._descriptor, _OVER)

    def next(self) -> bool:
        """Waits until rank 0 has asked as often. Once it has ended, its last answer stands."""
        while not (answer := os.pread(self._descriptor, 1, self._read)):
            time.sleep(_LOOK_EVERY)
        if answer != _OVER:
            self._read, self._last = self._read + 1, answer == _YES
        return self._last


@dataclass(frozen=True)
class Rank:
    index: int
    results: Wire
    answers: Answers
    stacks: int  # the descriptor for its threads' stacks

    def share_pruning(self, trial: Trial) -> None:
        """Gives all ranks the pruner's answer to rank 0, since it could change between asks."""
        ask, answers = trial.ask_pruner, self.answers
        trial.ask_pruner = answers.next if self.index else lambda: answers.add(ask())


def run_started_rank(study: object, objective: Objective, address: str) -> int:
    """Runs the objective in a rank that has run the script again. Returns the exit status.

    It tells of its own failure or pruning, of which rank 0 would see only a broken connection.
    """
    client = Client(address)
    trial = join(take_identity(study, client.call("study_facts")), address)
    if set_up := os.environ.get(RANK_SET_UP):
        pickle.loads(Path(set_up).read_bytes())(objective, trial.study)
    outcome, errors = call_objective(Work(trial.study, objective), trial)
    if outcome.state == "COMPLETE" or outcome.cause == "bad-value":  # rank 0's value counts
        return 0
    result = result_of(outcome, errors)
    print(outcome.details, file=sys.stderr)
    if not lost_a_peer(result):
        client.post(of_rank(int(os.environ["LOCAL_RANK"]), result))
    return int(outcome.state == "FAIL")


def lost_a_peer(result: Result) -> bool:
    return result.outcome.state == "FAIL" and bool(_PEER_LOST.search(result.outcome.message))


def decision_time(results: Mapping[int, Result]) -> float:
    """When the ranks that are left are ended."""
    if any(result.outcome.cause == "resized" for result in results.values()):
        return math.inf  # they may be saving: the scheduler ends them once the checkpoint is whole
    return min(result.at + _time_left_to_others(rank, result) for rank, result in results.items())


def _time_left_to_others(rank: int, result: Result) -> float:
    """For how long the other ranks may go on, now that this one has ended."""
    if result.outcome.state == "FAIL":
        return _WAIT_FOR_CAUSE if lost_a_peer(result) else 0.0
    if result.outcome.state == "PRUNED":
        return _WAIT_FOR_LEADER if rank else _WAIT_FOR_OTHERS
    return math.inf


def decisive(results: Mapping[int, Result]) -> Result:
    """The first failure of a rank's own; else rank 0's result; else whatever came first."""

    def precedence(rank: int) -> tuple[int, float]:
        result = results[rank]
        if result.outcome.state == "FAIL":
            return 3 if lost_a_peer(result) else 0, result.at
        if rank == 0:
            return 1, result.at
        return 2 if result.outcome.state == "PRUNED" else 4, result.at

    rank = min(results, key=precedence)
    return of_rank(rank, results[rank])


def of_rank(rank: int, result: Result) -> Result:
    if result.outcome.state != "FAIL":
        return result
    message = f"rank {rank}: {result.outcome.message}"
    return replace(result, outcome=replace(result.outcome, message=message))


class RankOutput:
    """Merges the output of the ranks, and says on each line whose it is."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._held: dict[int, tuple[bytes, float]] = {}  # unfinished lines, and since when
        self._open_line: int | None = None  # whose unfinished line was written last
        self._after_return = False

    def add(self, rank: int, data: bytes, now: float) -> None:
        held, since = self._held.pop(rank, (b"", now))
        lines, newline, rest = (held + data).rpartition(b"\n")
        self._write(rank, lines + newline)
        if len(rest) > _MOST_HELD:
            self._write(rank, rest)
        elif rest:
            self._held[rank] = rest, now if newline else since

    def flush(self, now: float) -> None:
        """Write the unfinished lines that have waited long enough, such as progress bars."""
        for rank, (held, since) in list(self._held.items()):
            if now - since >= _HOLD_SECONDS:
                del self._held[rank]
                self._write(rank, held)

    def _write(self, rank: int, data: bytes) -> None:
        if not data:
            return
        prefix = b"[rank %d] " % rank
        if self._open_line == rank:
            start = prefix if self._after_return and data[0] not in b"\r\n" else b""
        else:
            start = prefix if self._open_line is None else b"\n" + prefix
        self._file.write(start + _LINE_START.sub(prefix, data))
        self._file.flush()
        self._open_line = None if data.endswith(b"\n") else rank
        self._after_return = data.endswith(b"\r")


@dataclass
class _Child:
    rank: int
    pid: int
    output: int
    stacks: int
    results: Wire


class RankGroup:
    def __init__(self, given: Assignment, stacks: int) -> None:
        self._given, self._stacks = given, stacks
        self._answers = Answers(process_tree.anonymous_file())
        self._ranks: list[_Child] = []
        self._alive: dict[int, _Child] = {}  # by pid
        self._listening: dict[int, _Child] = {}  # by descriptor
        self._results: dict[int, Result] = {}
        self._decide_at = math.inf
        self._stopped_by: int | None = None
        self._kills_before = oom_kills()

    def fork(self) -> Rank | None:
        """Returns in every rank, and in this process with None."""
        inherited, size = InheritedState(), len(self._given.gpus) or 1
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for rank in range(size):
            (output, written), stacks = os.pipe(), process_tree.anonymous_file()
            ours, theirs = socket.socketpair()
            if (pid := forking.fork()) == 0:
                process_tree.die_with_parent()
                os.dup2(written, 1)
                os.dup2(written, 2)
                os.close(written)
                inherited.enter_trial()
                os.environ.update(torchrun_variables(rank, size, self._given.address))
                return Rank(rank, Wire(theirs), self._answers, stacks)
            theirs.close()  # `written` stays open, so that the pipe is never at its end
            child = self._alive[pid] = _Child(rank, pid, output, stacks, Wire(ours))
            self._listening[ours.fileno()] = child
            self._ranks.append(child)
        return None

    def watch(self, deliver: Callable[[Result], None]) -> None:
        self._children = process_tree.Children()
        for number in STOP_SIGNALS:  # the ranks get them too, and need this process for their grace
            signal.signal(number, self._note_stop)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        faulthandler.unregister(DUMP_SIGNAL)
        signal.signal(DUMP_SIGNAL, self._dump_stacks)
        with open(1, "wb", closefd=False) as log:
            self._output = RankOutput(log)
            for child in self._ranks:
                self._children.readers[child.output] = partial(self._on_output, child.rank)
            self._serve_while(self._is_undecided)
            if self._stopped_by is None:
                deliver(decisive(self._results))
                self._end_the_rest()
            self._serve_while(lambda: bool(self._alive))
            self._output.flush(math.inf)
        if self._stopped_by is not None:
            process_tree.die_of(self._stopped_by)

    def _note_stop(self, number: int, _: object) -> None:
        self._stopped_by = number

    def _dump_stacks(self, *_: object) -> None:
        self._signal_ranks(DUMP_SIGNAL)
        time.sleep(0.05)
        dumps = (f"Rank {child.rank}:\n{_stacks_of(child)}\n" for child in self._alive.values())
        os.write(self._stacks, "".join(dumps).encode())

    def _signal_ranks(self, number: int, spare: bool = False) -> None:
        """`spare` leaves those that have a result to run their exit hooks."""
        for child in self._alive.values():
            if not (spare and child.rank in self._results):
                with suppress(ProcessLookupError):
                    os.kill(child.pid, number)

    def _is_undecided(self) -> bool:
        return len(self._results) < len(self._ranks) and time.monotonic() < self._decide_at

    def _end_the_rest(self) -> None:
        failed = decisive(self._results).outcome.state == "FAIL"
        if failed or len(self._results) < len(self._ranks):
            self._signal_ranks(signal.SIGTERM, spare=True)
            self._children.kill_after(_TERM_TO_KILL, psutil.Process().children)

    def _on_output(self, rank: int, data: bytes) -> None:
        self._output.add(rank, data, time.monotonic())

    def _serve_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self._children.serve(_TICK, self._listening)
            self._read_results()
            for pid, status in self._children.take_exit_codes().items():
                if child := self._alive.pop(pid, None):
                    self._take(child, self._death_of(child, status))
            self._output.flush(time.monotonic())

    def _read_results(self) -> None:
        for descriptor, child in list(self._listening.items()):
            child.results.socket.setblocking(False)
            try:
                self._take(child, child.results.receive())
            except BlockingIOError:
                continue
            except ConnectionError:
                pass
            del self._listening[descriptor]

    def _take(self, child: _Child, result: object) -> None:
        assert isinstance(result, Result)
        if child.rank not in self._results:
            self._results[child.rank] = result
            self._decide_at = decision_time(self._results)
            if child.rank == 0:
                self._answers.end()

    def _death_of(self, child: _Child, status: int) -> Result:
        oom_killed = oom_killed_since(self._kills_before)
        outcome = without_result(Ended(status, stacks=_stacks_of(child), oom_killed=oom_killed))
        return Result(outcome, time.monotonic())


def _stacks_of(child: _Child) -> str:
    return users_stacks(os.pread(child.stacks, _STACKS_LIMIT, 0).decode(errors="replace"))
