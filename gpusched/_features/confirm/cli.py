"""The command lines of `gpusched confirm` and `gpusched retrain`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpusched._cli.help import GroupedHelp
from gpusched._cli.options import PROJECT, FolderArgument, JsonOption, with_options
from gpusched._features.confirm.flags import SEARCH_ONLY
from gpusched._model.errors import SetupError
from gpusched._model.settings import RUN_OPTIONS

if TYPE_CHECKING:
    from gpusched._record.folder import RunFolder

_MOST_SETS, _MOST_SEEDS = 100, 1000
_OBJECTIVE_HELP = "Which of several objectives to rank by, counted from 0."
_WORDS_HELP = "A run folder, by default the latest; then arguments that follow the program's own."
_TRIAL_HELP = "By default the one that confirm ranked first, or else the best."
_LEFT_OUT = {*SEARCH_ONLY, "run_dir", "discard_state", "accept_changes"}


def register(app: typer.Typer) -> None:
    for command in (confirm, retrain):
        app.command(cls=GroupedHelp)(with_options(command, RUN_OPTIONS | PROJECT, _LEFT_OUT))


def confirm(
    folder: FolderArgument = None,
    top: Annotated[
        int, typer.Option(min=1, max=_MOST_SETS, metavar="N", help="Parameter sets to repeat.")
    ] = 3,
    seeds: Annotated[
        int, typer.Option(min=1, max=_MOST_SEEDS, metavar="N", help="Repeats of each set.")
    ] = 5,
    objective: Annotated[int | None, typer.Option(metavar="N", help=_OBJECTIVE_HELP)] = None,
    rerun_failed: Annotated[
        bool, typer.Option("--rerun-failed", help="Also run the failed repeats again.")
    ] = False,
    as_json: JsonOption = False,
    *,
    flags: dict[str, Any],
) -> None:
    """Run the best parameter sets again on fresh seeds, and say whether one really wins."""
    from gpusched._features.confirm.confirming import Confirm
    from gpusched._record.repeat_plan import Request

    request, flags = Request(top, seeds, objective), flags | {"rerun_failed": rerun_failed}
    search = _find_search(folder, flags.pop("project", None))
    Confirm(search, request, flags, as_json).run()


def retrain(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[DIR] [-- ARGS...]", help=_WORDS_HELP)
    ] = None,
    trial: Annotated[int | None, typer.Option(min=0, metavar="N", help=_TRIAL_HELP)] = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=_MOST_SEEDS, metavar="N", help="How many times to train.")
    ] = 1,
    *,
    flags: dict[str, Any],
) -> None:
    """Train the winner again, and keep the files that it writes."""
    from gpusched._features.confirm.retraining import Retrain

    arguments = tuple(sys.argv[sys.argv.index("--") + 1 :]) if "--" in sys.argv else ()
    own = (words or [])[: len(words or ()) - len(arguments)]
    if own[1:]:
        raise SetupError(f"Unexpected argument {own[1]!r}. The program's own go after `--`.")
    folder = _find_search(own[0] if own else None, flags.pop("project", None))
    Retrain(folder, trial, seeds, arguments, flags).run()


def _find_search(typed: str | None, project: str | None) -> "RunFolder":
    """Finds the run that was named, or its search if it is a folder of repeats."""
    from gpusched._api.folders import find_folder
    from gpusched._record.repeat_plan import read_plan
    from gpusched._script.resume import find_run

    folder = find_folder(typed)
    return find_run(folder.path.parent if read_plan(folder) else folder.path, project)


def before_resume(folder: "RunFolder", flags: dict[str, Any], rerun_failed: bool) -> None:
    """Resumes the folder of a confirmation or a retraining, and exits."""
    if not ((first := folder.summary().invocation) and first.command in ("confirm", "retrain")):
        return
    from gpusched._features.confirm.confirming import Confirm
    from gpusched._features.confirm.retraining import Retrain
    from gpusched._record.repeat_plan import read_plan
    from gpusched._script.resume import with_restored_secrets

    flags = flags | {"rerun_failed": rerun_failed}
    if (plan := read_plan(folder)) is None:
        raise SetupError(f"{folder.path} has lost its plan. Run gpusched {first.command} anew.")
    if "detach" in flags:
        raise SetupError(f"{first.command} runs in the foreground, so leave --detach out.")
    if given := [RUN_OPTIONS[name].flag for name in SEARCH_ONLY if name in flags]:
        raise SetupError(f"{given[0]} is for a search, and {folder.path} holds repeats.")
    search, typed = _find_search(str(folder.path), None), with_restored_secrets(first, flags)
    if first.command == "confirm":
        Confirm(search, plan.request, typed.flags).run()
    trial, seeds = plan.candidates[0].trial, plan.request.seeds
    Retrain(search, trial, seeds, typed.args, typed.flags).run()
