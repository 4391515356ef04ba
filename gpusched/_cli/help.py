"""--help in groups, with an example and the everyday options first; and --version."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

Rows = Mapping[str, tuple[str, str]]  # a line of the help, by the flag or command that it is for

# An option or a command that is in no group is shown under a last heading.
_OPTIONS = {
    "Everyday options": "-p --metric --space --top --trial --seeds --objective --trials --timeout "
    "--gpus --cpu-slots --per-gpu --trial-timeout --rerun-failed --pdb --detach --dir "
    "--project --json",
    "The study": "--direction --sampler --pruner --early-stop --seed --storage --study-name "
    "--total-trials",
    "GPUs": "--gpu-memory --gpus-per-trial --ddp --total-steps --gpu-ids --use-busy-gpus "
    "--wait-timeout",
    "Failures": "--retries --max-failures --stall-timeout --grace --prune-on",
    "Files and output": "--private --shared --discard-state --keep-checkpoints --artifacts --quiet "
    "--show-output --log-limit --tensorboard",
    "Slurm and several machines": "--slurm-nodes --sbatch --slurm-setup --slurm-python "
    "--slurm-print --slurm-detach --lease",
}
_COMMANDS = {
    "Start": "run sweep queue resume",
    "Watch and steer": "list status logs control",
    "Use the results": "best report compare confirm retrain replay clean",
    "Check the machine": "doctor",
}
_EXAMPLES = {
    "gpusched": [
        "gpusched run study.py --gpus 4 --trials 100",
        "gpusched status",
        "gpusched best",
    ],
    "run": ["gpusched run study.py --gpus 4 --trials 100 -- --data /my/data"],
    "sweep": [
        "gpusched sweep -p 'lr=loguniform(1e-5,1e-1)' --metric val_loss \\",
        "    --direction minimize --trials 50 -- python train.py --lr {lr}",
    ],
    "queue": ["gpusched queue jobs.txt --gpus 0,1 --detach"],
    "confirm": ["gpusched confirm --top 3 --seeds 5"],
    "retrain": ["gpusched retrain -- --epochs 30"],
    "resume": ["gpusched resume --trials +50"],
    "replay": ["gpusched replay best", "gpusched replay 17 --pdb"],
}


def _write_example(formatter: Any, name: str | None) -> None:
    if example := _EXAMPLES.get(name or ""):
        with formatter.section("Example"):
            formatter.write("".join(f"  {line}\n" for line in example))


def _write_groups(formatter: Any, rows: Rows, groups: Mapping[str, str], last: str) -> None:
    left = dict(rows)
    for heading, names in [*groups.items(), (last, " ".join(rows))]:
        if group := [left.pop(name) for name in names.split() if name in left]:
            with formatter.section(heading):
                formatter.write_dl(group)


def _rows(command: Any, ctx: Any, kind: str) -> Rows:
    parameters = [p for p in command.get_params(ctx) if p.param_type_name == kind]
    return {p.opts[0]: row for p in parameters if (row := p.get_help_record(ctx))}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_example(formatter, self.name)
        _write_groups(formatter, _rows(self, ctx, "argument"), {}, "Arguments")
        _write_groups(formatter, _rows(self, ctx, "option"), _OPTIONS, "Other options")


class GroupedCommands(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        shown = {name: command for name, command in self.commands.items() if not command.hidden}
        rows = {name: (name.ljust(8), each.get_short_help_str(200)) for name, each in shown.items()}
        _write_example(formatter, "gpusched")
        _write_groups(formatter, rows, _COMMANDS, "Other commands")
        _write_groups(formatter, _rows(self, ctx, "option"), {}, "Options")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        try:
            print(f"gpusched {metadata.version('optuna-gpusched')}")
        except metadata.PackageNotFoundError:
            print("gpusched, run from a folder without being installed")
        raise typer.Exit


def common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass
