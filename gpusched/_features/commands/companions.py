"""Tells the monitors and servers that run beside a command's work from the work itself.

A job's shell also runs this file, without gpusched on its path. It gives it the list from
`jobs -l`, and gets the pids of the companions once they may be ended.
Commas join the pids of one pipeline.
"""

import os
import posixpath
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

# They run until they are stopped, beside the work.
_COMPANIONS = re.compile(
    r"tensorboard(\.main)?|nvidia-smi|gpustat|nvitop|dcgmi|watch|tail|sleep|top|vmstat|iostat|Xvfb"
    r"|ssh-agent|visdom|wandb-(core|xpu|symon)|(nvidia_)?gpu_stats"
)
_SSH_OPTIONS = r"(-\w*[BbcDEeFIiJLlmOoPpQRSWw] [^-]\S* |-\S+ )*"  # the letters take a value
# These do work too, as in `wandb agent` and `mlflow run`. They serve only with such arguments.
_SERVING_ARGUMENTS = {
    "mlflow": r"ui|server|models serve",
    "ollama": r"serve|start",
    "ssh": rf"{_SSH_OPTIONS}([^-]\S* {_SSH_OPTIONS})?-[A-Za-z]*N[A-Za-z]*",
    "vllm": r"serve",
    "wandb": r"service",
}
_WANDB_HELPERS = "-packages/wandb/bin/"  # their names change from one release to the next
_NAMED_LIKE_MONITOR = re.compile(r"(.*[._-])?monitor(\.py|\.sh)?")
# Such a program may be work as well, as in federated learning. It is ended only once it is idle.
_NAMED_LIKE_SERVER = re.compile(r"(.*[._-])?server?(\.py|\.sh)?")
_BEFORE_PROGRAM = re.compile(r"-|\w+=|(nohup|setsid|env|nice|stdbuf)$")
IDLE_WAIT, IDLE_CPU_TIME = 1.0, 0.02  # a process that uses less in that time is idle
_ENDLESS = re.compile(r"[({\s]*while +(true|:|sleep [\d.]+)\s*[;\n]")


def is_companion(arguments: Sequence[str]) -> bool:
    """Whether a program in the background is a monitor or a server, and not the work."""
    return is_known_companion(arguments) or _is_named_like_server(arguments)


def _is_named_like_server(arguments: Sequence[str]) -> bool:
    return bool(_NAMED_LIKE_SERVER.fullmatch(_program(arguments)))


def is_known_companion(arguments: Sequence[str]) -> bool:
    path, *given = _from_program_on(arguments)
    name = posixpath.basename(path)
    if serving := _SERVING_ARGUMENTS.get(name):
        return bool(re.match(f"({serving})( |$)", " ".join(given)))
    is_named = _COMPANIONS.fullmatch(name) or _NAMED_LIKE_MONITOR.fullmatch(name)
    return bool(is_named) or _WANDB_HELPERS in path


def _program(arguments: Sequence[str]) -> str:
    return posixpath.basename(_from_program_on(arguments)[0])


def _from_program_on(arguments: Sequence[str]) -> list[str]:
    """Without the interpreter and its options."""
    words = [word.strip("\"'") for word in arguments]
    starts = [index for index, word in enumerate(words) if not _BEFORE_PROGRAM.match(word)]
    if starts and re.fullmatch(r"python[\d.]*|(ba)?sh", posixpath.basename(words[starts[0]])):
        del starts[0]
    return words[starts[0] :] if starts else [""]


def accompanies(text: str) -> bool:
    """The same for what a shell has put in the background, as it was typed."""
    commands = [part.split() for part in re.split(r"&&|[|;(){}]", text.rstrip("& \n"))]
    programs = [words for words in commands if words and words[0] not in ("tee", "grep", "cd")]
    return bool(_ENDLESS.match(text) or (programs and all(map(is_companion, programs))))


def _companions_among(jobs: str) -> Iterator[str]:
    for job in re.split(r"^\[\d+\][+-]? +", jobs, flags=re.MULTILINE)[1:]:
        pid, _, text = job.split(None, 2)
        if accompanies(re.sub(r"\n +\d+ +\|", " |", text)):
            if any(_is_named_like_server([word]) for word in text.split() if word != "serve"):
                _wait_until_idle(pid)
            yield ",".join([pid, *re.findall(r"\n +(\d+) [^|\n]*\|", text)])


def _wait_until_idle(pid: str) -> None:
    before = -1.0
    while abs((used := cpu_time_of_tree(int(pid))) - before) > IDLE_CPU_TIME:
        before = used
        time.sleep(IDLE_WAIT)


def cpu_time_of_tree(root: int) -> float:
    """In seconds, with the descendants that have ended."""
    parents, ticks = {}, {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            parents[pid], ticks[pid] = int(fields[1]), sum(map(int, fields[11:15]))
    tree = [root]
    for member in tree:  # which grows
        tree += [pid for pid, parent in parents.items() if parent == member]
    return sum(ticks.get(pid, 0) for pid in tree) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    print(*_companions_among(sys.stdin.read()))
