"""Makes sure that a recorded program runs in its own project, wherever that is now."""

import itertools
import os
import re
import shlex
import sys
from contextlib import closing, suppress
from functools import reduce
from pathlib import Path
from typing import Any

from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation, Located
from gpusched._model.text import with_texts
from gpusched._record.folder import RunFolder
from gpusched._record.recorder import Recorder
from gpusched._record.relocation import Move, Project, path_pattern, script_of
from gpusched._record.repeat_plan import plans_in
from gpusched._record.summary import RunSummary
from gpusched._views.console import say

_SETTINGS = ".yaml", ".yml", ".toml", ".ini", ".cfg", ".env"
_SHELL_SYNTAX = re.compile(r"""[\s'"`\\$&;|<>()*?\[\]{}]""")
_PROGRAM_IN_BIN = re.compile(r"(?<![\w.~/-])/[\w.~+@/-]*/bin/([\w.-]+)(?![\w./-])")


def point_at(root: RunFolder, run: RunSummary, place: str) -> None:
    """Records, for `--project`, which folder takes the place of the run's working folder."""
    assert run.invocation
    move = Move(run.invocation.cwd, os.path.realpath(os.path.expanduser(place)))
    script = script_of(move.invocation(run.invocation))
    if not os.path.isdir(move.new):
        raise SetupError(f"--project {place} is no folder.")
    if script and not os.path.isfile(script):
        raise SetupError(f"--project {place} does not hold the run's script: there is no {script}.")
    studies = [root, *root.later_studies()]
    repeats = [folder for study in studies for folder, _ in plans_in(study)]
    logs = [node for folder in studies + repeats for node in folder.nodes().values()]
    if any(log.is_live() for log in logs):
        raise root.in_use()
    try:
        for log in filter(RunFolder.has_log, logs):
            with closing(Recorder(log, summary := log.summary())) as recorder:
                recorder.write_location()
                if typed := summary.invocation:
                    recorder.write(Located(log.location, typed.cwd, move.new, asked=True))
    except OSError as error:
        raise SetupError(f"{root.path} cannot be written: {error.strerror}.") from None


def check_project(root: RunFolder, run: RunSummary, writes_there: bool) -> None:
    """Refuses to run a program that is missing, or that may be another project's."""
    folder, project = Path(root.location), run.project(Path(root.location))
    assert run.invocation and project
    if (found := run.unrecorded_location) and found.old and found.new:
        say([f"The project has moved from {found.old} to {found.new}."])
        if writes_there:
            _check_own_paths(run, found.old, found.new)
    for move in run.moves[-1:] if run.invocation.command in ("sweep", "queue") else ():
        _check_shell_lines(run, move)
    script = script_of(run.invocation)
    needed = [path for path in (script, run.invocation.cwd) if path]
    if missing := [path for path in needed if not os.path.exists(path)]:
        raise _not_found(project, folder, missing[0])
    is_settled = (found and found.old) or (not found and run.location and run.location.asked)
    if not is_settled and not _is_its_project(project, folder):
        raise _not_found(project, folder, None)


def as_submitted_here(root: RunFolder, typed: Invocation, submitted_in: str) -> Invocation:
    """Moves a cluster job's invocation along with the project. Its nodes may never have run."""
    if (run := root.summary()).invocation:
        check_project(root, run, writes_there=True)
        return reduce(lambda moved, move: move.invocation(moved), run.moves, typed)
    folder, files = Path(root.location), [Path(path) for path in [script_of(typed)] if path]
    project = Project(Path(typed.cwd), files, Path(submitted_in))
    if move := project.find_move(folder):
        return move.invocation(typed)
    if not _is_its_project(project, folder):
        raise SetupError(f"The run was submitted in {typed.cwd} and never began. Submit it anew.")
    return typed


def _is_its_project(project: Project, folder: Path) -> bool:
    """Whether the recorded project is the one that the user means, where no move was found."""
    here, is_inside = Path.cwd(), folder.resolve().is_relative_to(project.cwd)
    if project.folder and project.folder.resolve() == folder.resolve():
        if is_inside or here.is_relative_to(project.cwd):
            return True
        own = (f.relative_to(project.cwd) for f in project.files if f.is_relative_to(project.cwd))
        return not any((here / file).is_file() for file in own)  # else the user is in a copy
    if any(project.keeps_layout(move, folder) for move in project.moves_to_try(folder)):
        return False  # it is a copy of the project that lacks the program
    return is_inside or here.is_relative_to(project.cwd)


def _not_found(project: Project, folder: Path, missing: str | None) -> SetupError:
    """`missing` is the recorded script or working folder, if that is gone."""
    sought = str(project.files[0] if project.files else project.cwd)
    tried = dict.fromkeys(move.path(sought) for move in project.moves_to_try(folder))
    places = [*filter(None, [missing]), *(p for p in tried if not os.path.exists(p))][:3]
    looked = f"Looked for {', '.join(dict.fromkeys(places))}. " * bool(places)
    if missing:
        return SetupError(
            f"The program of the run in {folder} cannot be found. {looked}Give --project DIR with "
            f"the folder that now takes the place of {project.cwd}."
        )
    return SetupError(
        f"The run in {folder} was started in {project.cwd}, which may be another project. "
        f"{looked}Give --project DIR with the folder to run in, or --project "
        f"{shlex.quote(str(project.cwd))} to run and write there."
    )


def _check_own_paths(run: RunSummary, old: str, new: str) -> None:
    """Refuses a copy whose code or settings spell out the original's path: it could write there."""
    code = run.sources.keys() - run.inputs
    # Programs open these on their own. Deeper folders are left out, since they hold outputs.
    folders = {Path(new), *(Path(p).parent for p in code if Path(p).is_relative_to(new))}
    near = (path for f in folders for path in itertools.chain(f.glob("*"), f.glob("conf*/**/*")))
    settings = {str(path) for path in near if path.name.endswith(_SETTINGS)}
    for path in sorted(code | settings) if os.path.exists(old) else ():
        with suppress(OSError):
            text = path_pattern(new).sub("", Path(path).read_text(errors="replace"))
            if path_pattern(old).search(text):
                raise SetupError(
                    f"{run.name_of(path)} names the original project, {old}, so this copy could "
                    "write there. Make that path relative. If the program only reads there, give "
                    f"--project {shlex.quote(run.invocation.cwd if run.invocation else new)}."
                )


def _check_shell_lines(run: RunSummary, move: Move) -> None:
    """Refuses a path that a shell would split: `rm -r /a copy/out` removes the original, /a."""
    if not _SHELL_SYNTAX.search(move.new) or _SHELL_SYNTAX.search(move.old):  # it is quoted then
        return
    for text in [*(run.invocation.args if run.invocation else ()), *run.added_jobs.values()]:
        if move.new in text and (run.is_queue or " " in text.replace(move.new, "")):
            raise SetupError(
                f"A recorded command names {move.old}, and a shell would misread {move.new} in "
                "its place. Move the project to a path without spaces, quotes or brackets."
            )


def in_this_environment(args: Any) -> Any:
    """Replaces the programs of a virtual environment that is gone with this environment's."""

    def here(match: re.Match[str]) -> str:
        name = match[1]
        own = sys.executable if re.fullmatch(r"python[\d.]*", name) else None
        own = own or os.path.join(os.path.dirname(sys.executable), name)
        return own if os.access(own, os.X_OK) and not os.access(match[0], os.X_OK) else match[0]

    return with_texts(args, lambda text: _PROGRAM_IN_BIN.sub(here, text))
