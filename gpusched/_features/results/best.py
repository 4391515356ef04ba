"""`gpusched best`: the parameters on standard output, and whose they are on standard error."""

import json
import re
import shlex
import sys
from typing import Any

import yaml

from gpusched._api.folders import winners
from gpusched._features.commands.sweep.command_line import CommandLine
from gpusched._features.commands.sweep.space import (
    UNROUNDED,
    Choice,
    Parameter,
    Range,
    Value,
    multiple,
)
from gpusched._model.errors import SetupError
from gpusched._model.events import Suggested, json_safe
from gpusched._model.settings import one_of
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary
from gpusched._views import lines
from gpusched._views.confirmation import Confirmation, confirmation_of
from gpusched._views.console import say

_MOST_NAMED = 20
_LIST_MACRO = re.compile(r"\$\{args(?!_json)\w*\}")


def print_best(folder: RunFolder, form: str, only_confirmed: bool) -> None:
    try:
        form = one_of("json", "yaml", "args")(form)
    except ValueError as reason:
        raise SetupError(f"--format {form!r} {reason}.") from None
    live, run = folder.is_live(), folder.summary()
    trials, line = winners(run, folder), _command_line(run, folder)
    confirmed = confirmation_of(folder)
    if only_confirmed:
        trials, notes = [_confirmed_winner(confirmed, folder)], []
    else:
        notes = _whose(run, folder, trials, live)
    if confirmed:
        notes.append(confirmed.headline)
        if confirmed.first and [confirmed.first.trial] != [trial.number for trial in trials]:
            notes.append("`gpusched best --confirmed` prints that trial's parameters.")
    found = [_values(trial, line.parameters) for trial in trials]
    data = [{name: value.data for name, value in values.items()} for values in found]
    whole = data if len(run.directions) > 1 and not only_confirmed else data[0]
    if form == "args":
        text = "".join(shlex.join(_arguments(values, line, run)) + "\n" for values in found)
    elif form == "yaml":
        text = yaml.dump(whole, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    else:
        text = json.dumps(json_safe(whole), indent=2) + "\n"
    say([*notes, *_objects_note(folder, trials), *lines.further_studies(folder)])
    if sys.stdout.isatty():
        say(text.splitlines(), sys.stdout)
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))


def _confirmed_winner(confirmed: Confirmation | None, folder: RunFolder) -> TrialSummary:
    path = shlex.quote(lines.show_path(folder.path))
    if confirmed is None:
        raise SetupError(f"{path} has no confirmed winner. Run gpusched confirm {path}")
    if confirmed.first is None:
        raise SetupError(f"{path} has no confirmed winner. {confirmed.verdict.text}")
    return TrialSummary(confirmed.first.trial, call=-1, params=confirmed.first.params)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as 1e-3, which is a number to YAML 1.2 and to Hydra, but not to PyYAML."""

    def represent_text(self, text: str) -> yaml.Node:
        style = "'" if text[:1] in tuple("+-.0123456789") else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _command_line(run: RunSummary, folder: RunFolder) -> CommandLine:
    """Of a sweep: its parameters, and the macro that makes arguments of them."""
    if not run.invocation or run.invocation.command != "sweep":
        return CommandLine(("${args}",), ())
    from gpusched._features.commands.sweep.arguments import gets_whole_groups
    from gpusched._features.commands.sweep.continuing import current_request
    from gpusched._features.commands.sweep.request import SweepRequest

    try:
        request = current_request(folder, run.invocation)
    except SetupError:  # as for a secret in the command, which is not set here
        request = SweepRequest.from_args(run.invocation.args)
    space = request.space_file(str(run.invocation.script))
    macros = filter(_LIST_MACRO.fullmatch, request.command or space.command)
    parameters = request.searched(space)
    whole_groups = gets_whole_groups(request, space, parameters, run.invocation.cwd)
    return CommandLine((next(macros, "${args}"),), parameters, whole_groups)


def _arguments(values: dict[str, Value], line: CommandLine, run: RunSummary) -> list[str]:
    if "hydra" in run.calls[0].started.program_state:
        return [f"{name}={_for_hydra(value)}" for name, value in values.items()]
    return line.fill(values, {})


def _for_hydra(value: Value) -> str:
    """Its study holds a list or a mapping as the text that Hydra reads."""
    if isinstance(value.data, str) and not re.fullmatch(r"[\[{].*|[\w./+-]+", value.text):
        from hydra.core.override_parser.types import Quote, QuotedString

        return QuotedString(value.text, Quote.double).with_quotes()
    return "null" if value.data is None else value.text


def _values(trial: TrialSummary, swept: tuple[Parameter, ...]) -> dict[str, Value]:
    """Of a sweep, as its command got them, which is not always as the study holds them."""
    distributions = {parameter.name: parameter.distribution for parameter in swept}

    def value(name: str, stored: Any) -> Value:
        match distributions.get(name):
            case Choice(options) if not isinstance(stored, list | dict) and stored in options:
                return options[stored]
            case Range(low, _, _, step) if step and isinstance(stored, float):
                on_grid = multiple(round((stored - low) / step), step, low)
                stored = on_grid if abs(on_grid - stored) < 1e-6 * step else stored
        return Value(stored, json.dumps(stored) if isinstance(stored, list | dict) else str(stored))

    return {
        name: value(name, stored)
        for name, stored in trial.params.items()
        if not (swept and name.endswith(UNROUNDED))
    }


def _whose(run: RunSummary, folder: RunFolder, trials: list[TrialSummary], live: bool) -> list[str]:
    def named(trial: TrialSummary) -> str:
        whose = "" if run.has_run(trial) else ", from outside this run"
        return f"trial {trial.number}, {lines.show_values(trial.values)}{whose}"

    where = f"in {lines.show_path(folder.path)}{' so far' * live}"
    if len(run.directions) == 1:
        notes = [f"Best {where}: {named(trials[0])}"]
    else:
        notes = [f"Pareto front {where}, in the order printed:"]
        notes += [f"  {named(trial)}" for trial in trials[:_MOST_NAMED]]
        if (rest := len(trials) - _MOST_NAMED) > 0:
            notes.append(f"  and {rest} more, which `gpusched status --json` has")
    return notes


def _objects_note(folder: RunFolder, trials: list[TrialSummary]) -> list[str]:
    numbers = {trial.number for trial in trials}
    described = {
        event.name
        for event in folder.read_events()
        if type(event) is Suggested and event.number in numbers and event.choice is not None
        if isinstance(event.value, str)
    }
    if not described:
        return []
    names = ", ".join(sorted(described))
    return [f"Warning: the value of {names} is a Python object, and is only described."]
