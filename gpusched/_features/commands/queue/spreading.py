"""Refuses a job that starts several runs side by side, since they would all share its one GPU."""

import re
from collections import Counter
from collections.abc import Sequence

from gpusched._features.commands.gpu_choice import devices_for
from gpusched._features.commands.queue.job_script import is_work
from gpusched._features.commands.queue.jobs import JobFile
from gpusched._features.commands.shell import LOOPS, Command, commands_run_by, in_background
from gpusched._model.errors import SetupError
from gpusched._model.text import known_secrets, shorten
from gpusched._script.command_session import CommandSession

_MAY_FAN_OUT = re.compile(r"(?<![&<>|])&(?![&>])|\b(xargs|parallel)\b")
_SEVERAL_AT_ONCE = re.compile(r"parallel |xargs (.* )?(-P|--max-procs)(?![ =]?1\b)")


def check_spread(file: JobFile, session: CommandSession) -> None:
    """Copies that are written out may be meant to share a GPU, if there is a job for each GPU."""
    functions = [text for _, text in file.setup if _MAY_FAN_OUT.search(text)]
    texts = {job: "\n".join([*functions, job]) for job in file.jobs}
    run = {job: commands_run_by(text) for job, text in texts.items() if _MAY_FAN_OUT.search(text)}
    loops = [job for job, commands in run.items() if _starts_work_in_a_loop(commands)]
    copies = [job for job, commands in run.items() if _starts_copies(commands)]
    if not (loops or copies):
        return
    places = len(devices_for(session).chosen) // session.settings.gpus_per_trial.least
    if places > 1 and (found := loops or (copies if len(file.jobs) < places else [])):
        raise SetupError(
            f"`{shorten(known_secrets().hide(found[0]), 120)}` is one job, so all that it starts "
            "side by side would run on one GPU. To spread it over the GPUs, give each command a "
            "line of its own, or have the loop print them:\n"
            '  for n in 0 1 2; do echo "python train.py --seed $n"; done | gpusched queue -\n'
            "To have several jobs share each GPU, add --per-gpu N."
        )


def _starts_work_in_a_loop(commands: Sequence[Command]) -> bool:
    """An `&` after the whole loop starts only one thing."""
    in_loops = [command for command in commands if LOOPS.intersection(command.within)]
    return bool(_work_in_background(in_loops))


def _starts_copies(commands: Sequence[Command]) -> bool:
    programs = Counter(map(_program, _work_in_background(commands)))
    lines = (" ".join(command.arguments) for command in commands)
    return max(programs.values(), default=0) > 1 or any(map(_SEVERAL_AT_ONCE.match, lines))


def _work_in_background(commands: Sequence[Command]) -> list[Command]:
    return [c for c in in_background(commands) if is_work(c) and c.name not in ("tee", "cd")]


def _program(command: Command) -> tuple[str, ...]:
    return command.arguments[: 2 if command.name.startswith("python") else 1]
