"""Changes the space of a sweep in its own run folder, where it goes on with all its trials."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from gpusched._features.commands.sweep.request import SweepRequest
from gpusched._features.commands.sweep.space import grid_of, parse_parameter
from gpusched._features.commands.sweep.space_file import SpaceFile, warnings_on_space
from gpusched._features.commands.sweep.widening import (
    check_fit,
    optuna_space,
    refused_changes,
    widen_mirror,
)
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import BUDGET, STUDY_OPTIONS, parse_study_flags
from gpusched._model.text import known_secrets
from gpusched._record.atomic import write_atomically
from gpusched._record.folder import RunFolder
from gpusched._script.command_session import CommandSession
from gpusched._script.moved_project import in_this_environment
from gpusched._views.console import say

SPACE_FILE = "sweep-space.json"  # in the run folder, once the space is not the first one


def current_request(root: RunFolder, first: Invocation) -> SweepRequest:
    path = root.path / SPACE_FILE
    try:
        args = _stored_args(root) if path.exists() else first.args
        return SweepRequest.from_args(tuple(map(known_secrets().restore, args)))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SetupError(f"The sweep's space cannot be read from {path}: {error!r}.") from None


def _stored_args(root: RunFolder) -> Any:
    """Reads the changed space, with its paths moved along with the project."""
    args = json.loads((root.path / SPACE_FILE).read_bytes())["args"]
    for move in root.summary().moves:
        args = move.texts(args)
    return in_this_environment(args)


def change_on_resume(
    root: RunFolder, parameters: Sequence[str], file: tuple[str, str] | None, flags: dict[str, Any]
) -> dict[str, Any]:
    """For `resume -p` and `resume --space`, whose name and text are `file`. Returns the flags."""
    if (first := root.summary().invocation) is None or first.command != "sweep":
        raise SetupError("-p and --space are for a sweep. A script has its space in its own code.")
    old = current_request(root, first)
    new = replace(old, space=file[1]) if file else old
    name = file[0] if file else str(first.script)
    before, after = old.space_file(name), new.space_file(name)
    anew = {parse_parameter(text).name for text in parameters}
    anew |= {p.name for p in after.parameters if p not in before.parameters}
    kept = [text for text in old.parameters if parse_parameter(text).name not in anew]
    warnings_on_space(parameters, after if file else SpaceFile(), resume=False)
    _change(root, first, old, replace(new, parameters=[*kept, *parameters]), name)
    if after.run_cap in (None, before.run_cap) or flags.keys() & {"n_trials", "total_trials"}:
        return flags
    return flags | {"total_trials": str(after.run_cap)}


def continue_in_folder(typed: Invocation, session: CommandSession) -> SweepRequest | None:
    """For a sweep that is typed again with its --dir and another space. None if it is not."""
    root, new = session.root, SweepRequest.from_args(typed.args)
    if root is None or not (run := root.summary()).calls:
        return None
    if (first := run.invocation) is None or first.command != "sweep":
        return None
    old = current_request(root, first)
    new = replace(new, format=old.format)
    if new == old or (new.command, new.metrics, typed.cwd) != (old.command, old.metrics, first.cwd):
        return None
    hide = known_secrets().hide_in_data
    for name in STUDY_OPTIONS.keys() - {"seed"}:
        if hide(typed.flags.get(name)) != first.flags.get(name):
            flag = STUDY_OPTIONS[name].flag
            raise SetupError(f"To continue the sweep in {root.path}, leave {flag} as it was.")
    _change(root, first, old, new, str(typed.script))
    session.resume_if_begun(root)
    session.changed_budget, call = set(BUDGET), run.calls[-1]
    for name, used in (("n_trials", call.new_trials), ("timeout", call.elapsed)):
        if (limit := getattr(session.settings, name)) is not None:  # it is that of this start
            session.flags[name] = str(used + limit)
    return new


def _change(
    root: RunFolder, first: Invocation, old: SweepRequest, new: SweepRequest, name: str
) -> None:
    """Refuses before it writes anything."""
    before, after = old.space_file(name), new.space_file(name)
    for key in ("program", "command", "sampler", "metrics", "goals"):
        if getattr(before, key) != getattr(after, key):
            raise SetupError(
                "To continue a sweep, the space file must keep its program, command, method and "
                "metric. Start a new sweep for this one."
            )
    earlier, parameters = old.searched(before), new.searched(after)
    if odd := sorted({p.name for p in earlier} ^ {p.name for p in parameters}):
        raise SetupError(
            f"A sweep goes on with the same parameters, {', '.join(p.name for p in earlier)}, "
            f"so it cannot gain or lose {odd[0]}. Start a new sweep for that."
        )
    if (parse_study_flags(first.flags).sampler or after.sampler) in ("grid", "bruteforce"):
        grid_of(parameters)
    if root.is_shared and root.is_live():
        raise root.in_use()
    with nullcontext() if root.is_shared else root.claim():
        run = root.summary()
        changes = refused_changes(optuna_space(earlier), optuna_space(parameters))
        check_fit((trial.params for trial in run.trials.values()), changes)
        if changes and run.calls and (start := run.calls[-1].started).storage:
            raise SetupError(
                f"Optuna lets a stored study move the ends of a range, but not change "
                f"{min(changes)} in this way. Type the sweep again with the new space, its "
                f"--storage, --study-name {start.study_name} and a new folder: it goes on in a "
                "copy of the study."
            )
        content = json.dumps({"args": known_secrets().hide_in_data(new.to_args())}, indent=1)
        try:
            if changes and root.journal.exists():
                widen_mirror(root.journal, changes)
            write_atomically(root.path / SPACE_FILE, content.encode())
        except OSError as error:
            raise SetupError(f"{root.path} cannot be written: {error.strerror}.") from None
    changed = ", ".join(p.name for p in parameters if p not in earlier)
    what = f"a new space for {changed}" if changed else "the same space"
    say([f"The sweep keeps its trials, and goes on with {what}."])
