"""Decides how a sweep's parameters reach its command: as arguments, by `wandb.config`, or both."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpusched._features.commands.sweep import stored
from gpusched._features.commands.sweep.command_line import (
    CommandLine,
    check_runnable,
    expand_fixed_macros,
    interpreter,
)
from gpusched._features.commands.sweep.request import SweepRequest
from gpusched._features.commands.sweep.space import Choice, Parameter
from gpusched._features.commands.sweep.space_file import SpaceFile
from gpusched._model.errors import SetupError


@dataclass
class Delivery:
    command_line: CommandLine
    gives_config: bool  # the parameters are in `wandb.config`
    needs_config: bool = False  # and the command has no other way to get them
    defaults: dict[str, str] = field(default_factory=dict)  # for variables that are not set
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def plan_delivery(
    request: SweepRequest, space: SpaceFile, parameters: tuple[Parameter, ...], scripts: str
) -> Delivery:
    """Plans the command and its configuration. `scripts` is from `stored.text_of_scripts`."""
    words = request.command or expand_fixed_macros(
        space.command, space.program, interpreter(), os.environ
    )
    if not words:
        raise SetupError("There is no command. Give it after `--`, or as the space file's program.")
    line = CommandLine(tuple(words), parameters)
    line.check()
    check_runnable(words)
    unused, has_file = line.unused(), request.space is not None
    names_none = len(unused) == len(parameters)
    # Beside `--head-lr {lr}`, the script's own config.lr would be another quantity.
    plan = Delivery(line, stored.had_config(request.format) and (has_file or names_none))
    if plan.gives_config and has_file:
        plan.defaults = {"WANDB_MODE": "offline", **space.variables}
    is_appended = stored.appended_parameters("\n".join([*words, scripts]), request.format)
    if names_none and (request.command or is_appended):
        plan.command_line = replace(line, words=(*words, "${args}"))
    elif names_none:
        plan.needs_config = True
        plan.notes.append("The command has no ${args}, so only wandb.config has the parameters.")
    elif unused:
        _plan_unnamed(plan, [p for p in parameters if p.name in unused], request.format)
    elif gets_whole_groups(request, space, parameters, scripts):
        plan.command_line = replace(line, whole_groups=True)
        first = next(parameter for parameter in parameters if len(parameter.path) > 1)
        plan.notes.append(
            f"As under W&B, the group {first.path[0]} is one argument, a Python dictionary. For an "
            f"argument of its own, name a parameter {first.name} instead of nesting it."
        )
    return plan


def gets_whole_groups(
    request: SweepRequest, space: SpaceFile, parameters: tuple[Parameter, ...], scripts: str
) -> bool:
    """Whether nested parameters make one argument, as under W&B. Hydra cannot read that."""
    nested = [parameter.name for parameter in parameters if len(parameter.path) > 1]
    if request.command or not (nested and stored.had_config(request.format)):
        return False
    is_for_hydra = any(word.endswith("_hydra}") for word in space.command)
    is_dotted = is_for_hydra or stored.had_dotted_names(scripts, nested, request.format)
    return CommandLine(space.command, parameters).lists_parameters() and not is_dotted


def _plan_unnamed(plan: Delivery, unnamed: Sequence[Parameter], stored_format: int) -> None:
    """For a command that names some of the parameters. The others must not be searched in vain."""
    names = ", ".join(f"{{{parameter.name}}}" for parameter in unnamed)
    is_searched = any(not _is_constant(parameter) for parameter in unnamed)
    is_checked = is_searched and stored_format == stored.FORMAT
    if plan.gives_config:
        plan.needs_config = is_checked
        plan.notes.append(f"The command has no {names}, and so only wandb.config has it.")
    elif is_checked:
        raise SetupError(
            f"The command has no {names}, and so will not get it. Name it there, or leave out "
            "its -p. If the command names no parameter at all, each is appended as --NAME=VALUE."
        )
    else:
        plan.warnings.append(f"The command has no {names}, and so will not get it.")


def _is_constant(parameter: Parameter) -> bool:
    return isinstance(parameter.distribution, Choice) and len(parameter.distribution.options) == 1
