"""A stored sweep in the words that its user typed and its command got, for `best` and `compare`."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from gpusched._features.commands.sweep.arguments import gets_whole_groups
from gpusched._features.commands.sweep.command_line import CommandLine
from gpusched._features.commands.sweep.continuing import current_request
from gpusched._features.commands.sweep.request import SweepRequest
from gpusched._features.commands.sweep.space import UNROUNDED, Choice, Range, Value, multiple
from gpusched._features.commands.sweep.stored import text_of_scripts
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._record.folder import RunFolder

_LIST_MACRO = re.compile(r"\$\{args(?!_json)\w*\}")


def swept_parameters(
    folder: RunFolder, typed: Invocation, params: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Gives a trial's values as its command got them, as data and as arguments."""
    line = _command_line(folder, typed)
    distributions = {parameter.name: parameter.distribution for parameter in line.parameters}

    def value(name: str, stored: Any) -> Value:
        match distributions.get(name):
            case Choice(options) if not isinstance(stored, list | dict) and stored in options:
                return options[stored]
            case Range(low, _, _, step) if step and isinstance(stored, float):
                on_grid = multiple(round((stored - low) / step), step, low)
                stored = on_grid if abs(on_grid - stored) < 1e-6 * step else stored
        return Value(stored, json.dumps(stored) if isinstance(stored, list | dict) else str(stored))

    values = {name: value(name, x) for name, x in params.items() if not name.endswith(UNROUNDED)}
    return {name: each.data for name, each in values.items()}, line.fill(values, {})


def _command_line(folder: RunFolder, typed: Invocation) -> CommandLine:
    """Makes a command of nothing but the sweep's parameters, in the form that its own has them."""
    try:
        request = current_request(folder, typed)
    except SetupError:  # as for a secret in the command, which is not set here
        request = SweepRequest.from_args(typed.args)
    space = request.space_file(str(typed.script))
    macros = filter(_LIST_MACRO.fullmatch, request.command or space.command)
    parameters = request.searched(space)
    scripts = text_of_scripts(folder, request.format)
    whole_groups = gets_whole_groups(request, space, parameters, scripts)
    return CommandLine((next(macros, "${args}"),), parameters, whole_groups)


def sweep_facts(args: Sequence[str]) -> dict[str, str]:
    """Splits a sweep's recorded arguments into its command and its options."""
    request = SweepRequest.from_args(args)
    return {
        "command": shlex.join(request.command) or "-",
        "--metric": ", ".join(request.metrics) or "-",
        **{f"-p {name}": text for name, _, text in (p.partition("=") for p in request.parameters)},
    }
