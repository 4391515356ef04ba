"""Finds out from a run folder how its program was started, to start it again."""

import os
from typing import Any

from msgspec.structs import replace

from gpusched._api.folders import find_folder, whole
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._model.settings import RIVALS, STORAGE_VARIABLE
from gpusched._model.text import known_secrets, lacks_password
from gpusched._record.folder import RunFolder
from gpusched._script.moved_project import check_project, in_this_environment, point_at


def find_run(path: str | os.PathLike[str] | None, project: str | None) -> RunFolder:
    """Finds a run whose program is to be started again. `project` is the value of `--project`."""
    folder = find_folder(path)
    if project is not None and (run := (root := root_of(folder)).summary()).invocation:
        point_at(root, run, project)
    return folder


def root_of(folder: RunFolder) -> RunFolder:
    """Finds the folder of the program's first study."""
    header = folder.summary().header
    if header is None or header.study_index == 0:
        return folder
    if (parent := RunFolder(folder.path.parent)).study(header.study_index).path == folder.path:
        return whole(parent)
    raise SetupError(
        f"{folder.path} holds one of several studies of a program that calls gpusched itself. "
        "Run that program again with resume=True."
    )


def recorded_invocation(
    root: RunFolder, new_flags: dict[str, Any], writes_files: bool = False
) -> Invocation:
    """Reads the invocation, lays new flags over its own, and changes to its working folder.

    `writes_files` says that the program will write the user's real files, as in a resume.
    """
    header = (run := root.summary()).header
    if header is None:
        raise SetupError(f"{root.path} holds no run: it was stopped before it began.")
    if (typed := header.invocation) is None:
        raise SetupError(
            f"{root.path} was started from a notebook or a prompt, so there is no script to run. "
            f"There, call gpusched.optimize(..., resume=True, run_dir={str(root.path)!r})."
        )
    check_project(root, run, writes_files)
    return with_secrets(typed, new_flags)


def with_secrets(typed: Invocation, new_flags: dict[str, Any]) -> Invocation:
    """Does what `recorded_invocation` does, for an invocation that has been read already."""
    typed = replace(typed, args=in_this_environment(typed.args))
    typed = with_restored_secrets(typed, new_flags)
    try:
        os.chdir(typed.cwd)
    except OSError as error:
        raise SetupError(f"The run's working folder {typed.cwd}: {error.strerror}.") from None
    os.environ["PWD"] = typed.cwd  # programs that read it would go back to where the user stands
    return typed


def with_restored_secrets(typed: Invocation, new_flags: dict[str, Any]) -> Invocation:
    """Puts the secrets back that the record hides, and lays new flags over the recorded ones."""
    displaced = {*new_flags, *map(RIVALS.get, new_flags)}
    kept = {name: value for name, value in typed.flags.items() if name not in displaced}
    # The variable may have been exported since, for other studies.
    if lacks_password(kept.get("storage", "")) and os.environ.get(STORAGE_VARIABLE):
        kept["storage"] = os.environ[STORAGE_VARIABLE]
    restore = known_secrets().restore
    try:
        args = tuple(map(restore, typed.args))
        flags = {k: restore(v) if isinstance(v, str) else v for k, v in kept.items()}
    except KeyError as missing:
        raise SetupError(
            f"The run's command held the secret {missing.args[0]}, which you cannot read from its "
            "folder. Set that variable."
        ) from None
    if typed.command != "queue" and (url := next(filter(lacks_password, args), None)):
        raise SetupError(  # a queue's other jobs can run without it
            f"The argument {url} lacks its password, which is never stored. Put the whole URL "
            "in an environment variable of any name, and try again."
        )
    return replace(typed, args=args, flags=flags | new_flags)
