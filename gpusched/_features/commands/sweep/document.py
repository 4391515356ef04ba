"""The text of a YAML or JSON file as plain data. Faults raise ValueError."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import yaml

from gpusched._features.commands.sweep.space import Problems, typography_in, warnings_on_list

_MOST_NODES = 100_000
_MOST_CHARACTERS = 4_000_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + kind for kind in ("map", "seq", "str", "int", "float", "bool", "null")}
_EXPONENT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+", re.ASCII)  # text, to YAML 1.1
_OCTAL_OR_CLOCK = re.compile(r"[+-]?0\d+|[+-]?\d[\d_]*:.*")  # numbers, to YAML 1.1
_ODD_SPACE = re.compile("[\xa0\u2000-\u200a\u202f\u3000]")
_VERSION = re.compile(r"[1-9]\d*\.[1-9]\d*0")


class Version(float):
    """A number such as 3.10, whose last zero may matter to the command."""

    typed: str

    def __str__(self) -> str:
        return self.typed


def _float(typed: str) -> float:
    if not _VERSION.fullmatch(typed):
        return float(typed)
    version = Version(typed)
    version.typed = typed
    return version


class _Loader(yaml.SafeLoader):
    def real(self, node: Any) -> float:
        is_version = _VERSION.fullmatch(node.value)
        return _float(node.value) if is_version else self.construct_yaml_float(node)


_Loader.add_constructor(_TAG + "float", _Loader.real)


def load_document(text: str, problems: Problems, verbatim: Collection[str] = ()) -> Any:
    """Under the top-level keys in `verbatim`, YAML's scalars stay the text that was typed."""
    try:
        text = _with_plain_spaces(text)
        try:
            document = json.loads(text, object_pairs_hook=_without_repeats, parse_float=_float)
        except json.JSONDecodeError:
            return _load_yaml(text, problems, verbatim)
        with suppress(yaml.YAMLError):  # for the problems: YAML reads most JSON, but not its tabs
            _load_yaml(text.replace("\t", " "), problems, verbatim)
        return document
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        fault = ", ".join(filter(None, [error.context, error.problem]))
        hint = "; indent with spaces, not tabs" if "'\\t'" in fault else ""
        if curly := re.search(r"^[^#\n]*[“”„\u2018\u2019]", text, re.MULTILINE):
            hint += f"; line {text.count(chr(10), 0, curly.end()) + 1} has curly quotes"
        raise ValueError(f"it is neither YAML nor JSON ({line}{fault}){hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is neither YAML nor JSON ({str(error).splitlines()[0]})") from None


def _with_plain_spaces(text: str) -> str:
    """Web pages and word processors put no-break spaces. Only in quotes can one be meant."""
    if not _ODD_SPACE.search(text):
        return text
    plain = list(_ODD_SPACE.sub(" ", text))
    with suppress(yaml.YAMLError):
        for token in yaml.scan("".join(plain).replace("\t", " ")):
            if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
                quoted = slice(token.start_mark.index, token.end_mark.index)
                plain[quoted] = text[quoted]
    return "".join(plain)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key} is there twice")
        mapping[key] = value
    return mapping


def _load_yaml(text: str, problems: Problems, verbatim: Collection[str]) -> Any:
    loader = _Loader(text)
    if (root := loader.get_single_node()) is None:
        return None
    waiting: list[tuple[yaml.Node, bool]] = [(root, False)]
    seen = characters = 0
    mappings: dict[yaml.MappingNode, None] = {}
    while waiting:  # an alias counts each time that it is used, as it would in an argument
        node, as_text = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            _retag(node, as_text)
            characters += len(node.value)
        elif isinstance(node, yaml.MappingNode):
            mappings[node] = None
            characters += sum(len(key.value) for key, _ in node.value)
        if characters > _MOST_CHARACTERS:
            raise ValueError(f"it holds over {_MOST_CHARACTERS:,} characters, counting its aliases")
        if node.tag not in _PLAIN_TAGS:
            raise ValueError(f"line {node.start_mark.line + 1} has the unsupported tag {node.tag}")
        children = _children(node, verbatim if node is root else ())
        if (seen := seen + len(children)) > _MOST_NODES:
            raise ValueError(f"it holds more than {_MOST_NODES:,} values, counting its aliases")
        waiting += [(child, as_text or is_verbatim) for child, is_verbatim in children]
    try:
        pairs = [pair for mapping in mappings for pair in mapping.value]
        for key, value in sorted(pairs, key=lambda pair: pair[0].start_mark.index):
            _note_problems(loader, key, value, problems)
        return loader.construct_document(root)
    except LookupError:
        raise ValueError("a value does not fit its tag") from None


def _note_problems(loader: _Loader, key: yaml.Node, value: yaml.Node, problems: Problems) -> None:
    if key.value in ("name", "description", "project", "entity") and not key.start_mark.column:
        return
    items = value.value if isinstance(value, yaml.SequenceNode) else [value]
    scalars = [item for item in items if isinstance(item, yaml.ScalarNode)]
    for node in (key, *scalars):
        if isinstance(node, yaml.ScalarNode) and not node.style:
            words = re.split(r"[ =]", node.value) if key.value == "command" else [node.value]
            faults = [fault for word in words for fault in typography_in(word)]
            problems.add(Problems(faults), f"line {node.start_mark.line + 1}")
    if key.value in ("value", "values"):
        typed = [f'"{node.value}"' if node.style else node.value for node in scalars]
        found = Problems(_misread(typed, [loader.construct_object(node) for node in scalars]))
        if key.value == "values" and len(scalars) == len(items):
            found.warnings = warnings_on_list(typed)
        problems.add(found, f"line {key.start_mark.line + 1}")


def _misread(typed: list[str], values: list[Any]) -> list[str]:
    faults, spellings = [], dict[tuple[type, Any], str]()
    has_text = any(isinstance(value, str) for value in values)
    for text, value in zip(typed, values, strict=True):
        plain = float(value) if isinstance(value, float) else value
        first = spellings.setdefault((type(plain), plain), text)
        if first != text and not isinstance(value, str):
            faults.append(f"{first} and {text} both mean {plain}; put them in quotes, or drop one")
        elif isinstance(value, bool) and has_text and text.lower() not in ("true", "false"):
            faults.append(f"{text} means {value} in YAML; write '{text}' or {str(value).lower()}")
        elif not text:
            faults.append("a value is missing; write null or '' if that is meant")
        elif isinstance(value, int) and "_" in text and text != f"{value:_}":
            faults.append(f"{text} means {value} in YAML; write '{text}' or {value}")
    return faults


def _children(node: yaml.Node, verbatim: Collection[str]) -> list[tuple[yaml.Node, bool]]:
    if isinstance(node, yaml.SequenceNode):
        return [(item, False) for item in node.value]
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    for key, _ in pairs:
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"line {key.start_mark.line + 1} has a key that is not text")
        if key.tag != _TAG + "merge":
            key.tag = _TAG + "str"  # a parameter may be called `on`
    _without_repeats([(key.value, None) for key, _ in pairs if key.value != "<<"])
    return [(value, key.value in verbatim) for key, value in pairs]


def _retag(node: yaml.ScalarNode, as_text: bool) -> None:
    is_date = node.tag in (_TAG + "timestamp", _TAG + "value")
    if (as_text and node.value) or is_date or _OCTAL_OR_CLOCK.fullmatch(node.value):
        node.tag = _TAG + "str"
    elif not node.style and _EXPONENT.fullmatch(node.value):
        node.tag = _TAG + "float"
