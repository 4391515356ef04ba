"""`gpusched best`: the parameters on standard output, and whose they are on standard error."""

import json
import re
import shlex
import sys
from collections.abc import Mapping
from typing import Any

import yaml

from gpusched._api.folders import winners
from gpusched._model import features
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


def print_best(folder: RunFolder, form: str, only_confirmed: bool) -> None:
    try:
        form = one_of("json", "yaml", "args")(form)
    except ValueError as reason:
        raise SetupError(f"--format {form!r} {reason}.") from None
    live, run = folder.is_live(), folder.summary()
    trials = winners(run, folder)
    confirmed = confirmation_of(folder)
    if only_confirmed:
        trials, notes = [_confirmed_winner(confirmed, folder)], []
    else:
        notes = _whose(run, folder, trials, live)
    if confirmed:
        notes.append(confirmed.headline)
        if confirmed.first and [confirmed.first.trial] != [trial.number for trial in trials]:
            notes.append("`gpusched best --confirmed` prints that trial's parameters.")
    found = [_as_given(trial.params, run, folder) for trial in trials]
    data = [values for values, _ in found]
    whole = data if len(run.directions) > 1 and not only_confirmed else data[0]
    if form == "args":
        text = "".join(shlex.join(arguments) + "\n" for _, arguments in found)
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


def _as_given(
    params: dict[str, Any], run: RunSummary, folder: RunFolder
) -> tuple[dict[str, Any], list[str]]:
    """Returns the parameters as the program got them: as data, and as arguments."""
    typed = run.invocation
    swept = features.call_first("cli", "swept_parameters", folder, typed, params) if typed else None
    return swept or (params, _arguments(params, run))


def _arguments(params: Mapping[str, Any], run: RunSummary) -> list[str]:
    if "hydra" in run.calls[0].started.program_state:
        return [f"{name}={_for_hydra(value)}" for name, value in params.items()]
    return [f"--{name}={_as_text(value)}" for name, value in params.items()]


def _as_text(value: object) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)


def _for_hydra(value: object) -> str:
    """Writes an override's value. The study holds a list or a mapping as Hydra's own text."""
    if isinstance(value, str) and not re.fullmatch(r"[\[{].*|[\w./+-]+", value):
        from hydra.core.override_parser.types import Quote, QuotedString

        return QuotedString(value, Quote.double).with_quotes()
    return "null" if value is None else _as_text(value)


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
