"""`gpusched control`: the orders that a live run takes."""

import sys
from typing import Annotated, NamedTuple

import typer

from gpusched._model import features, orders
from gpusched._model.errors import SetupError

Folder = Annotated[
    str | None,
    typer.Argument(metavar="[DIR]", help="A run folder; by default the one live run."),
]
Node = Annotated[
    str | None, typer.Option("--node", metavar="NAME", help="One of several nodes; by default all.")
]
TrialArgument = Annotated[str, typer.Argument(metavar="TRIAL", help="The trial's number.")]
GpuArgument = Annotated[
    str, typer.Argument(metavar="GPU", help="Its number in nvidia-smi, or its UUID.")
]

control = typer.Typer(help="Steer a live run.", no_args_is_help=True, rich_markup_mode=None)


class Request(NamedTuple):
    """What each command returns, for `_deliver`."""

    folder: str | None
    node: str | None
    words: list[str]  # the order as it is typed, to give it again on another machine
    order: orders.Order


def register(app: typer.Typer) -> None:
    app.add_typer(control, name="control", result_callback=_deliver)


def _deliver(request: Request) -> None:
    from gpusched._features.control.client import give_order, live_folder
    from gpusched._features.control.nodes import give_to_nodes
    from gpusched._views.console import say

    folder = live_folder(request.folder)
    if folder.is_shared:
        answers, obeyed = give_to_nodes(folder, request.order, request.words, request.node)
        say(answers, sys.stdout if obeyed else sys.stderr)
        raise typer.Exit(0 if obeyed else 2)
    if request.node is not None:
        raise SetupError("This run has one node, so leave --node out.")
    say([give_order(folder, request.order)], sys.stdout)


@control.command("give-back")
def give_back(
    gpu: GpuArgument,
    folder: Folder = None,
    node: Node = None,
    now: Annotated[
        bool, typer.Option("--now", help="End its trials, and run them again elsewhere.")
    ] = False,
) -> Request:
    """Give a GPU back once its trials have ended."""
    order = orders.GiveBack(orders.named_gpu(gpu), now)
    return Request(folder, node, ["give-back", gpu, *["--now"] * now], order)


@control.command("add-gpu")
def add_gpu(gpu: GpuArgument, folder: Folder = None, node: Node = None) -> Request:
    """Use a further GPU."""
    return Request(folder, node, ["add-gpu", gpu], orders.AddGpu(orders.named_gpu(gpu)))


@control.command()
def trials(
    budget: Annotated[str, typer.Argument(metavar="N", help="The new budget, or +N for N more.")],
    folder: Folder = None,
    node: Node = None,
) -> Request:
    """Change the run's budget of trials."""
    return Request(folder, node, ["trials", budget], orders.budget_order(budget))


@control.command()
def kill(trial: TrialArgument, folder: Folder = None, node: Node = None) -> Request:
    """End one trial for good."""
    if trial.strip().lower() == "best":
        raise SetupError("The best trial has ended already. Name a running one by its number.")
    order = orders.Kill(orders.whole_number(trial, "The trial number"))
    return Request(folder, node, ["kill", trial], order)


@control.command()
def add(
    command: Annotated[
        str, typer.Argument(metavar="'COMMAND'", help="A shell command, in quotes.")
    ],
    folder: Folder = None,
) -> Request:
    """Put a further job at the end of a live queue."""
    job = features.call_first("cli", "single_job", command) or command
    return Request(folder, None, ["add", command], orders.AddJob(job))


def _add_plain_order(word: str, order: orders.Order, help: str) -> None:
    @control.command(word, help=help)
    def command(folder: Folder = None, node: Node = None) -> Request:
        return Request(folder, node, [word], order)


_add_plain_order("pause", orders.Pause(), "Start no new trial; those that are running go on.")
_add_plain_order("continue", orders.Continue(), "Start trials again, after pause or finish.")
_add_plain_order("finish", orders.Finish(), "Let the running trials end, then stop.")
_add_plain_order("stop", orders.Stop(), "End the running trials and stop, as Ctrl-C does.")
