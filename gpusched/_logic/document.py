"""The text of a YAML or JSON file as plain data. Faults raise ValueError."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import yaml

MOST_NODES = 100_000

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + kind for kind in ("map", "seq", "str", "int", "float", "bool", "null")}
_EXPONENT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+", re.ASCII)  # text, to YAML 1.1
_OCTAL_OR_CLOCK = re.compile(r"[+-]?0\d+|[+-]?\d[\d_]*:.*")  # numbers, to YAML 1.1


def load_document(text: str, verbatim: Collection[str] = ()) -> Any:
    """Under the top-level keys in `verbatim`, YAML's scalars stay the text that was typed."""
    try:
        with suppress(json.JSONDecodeError):  # YAML reads most JSON, but not its tabs
            return json.loads(text, object_pairs_hook=_without_repeats)
        return _load_yaml(text, verbatim)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        fault = ", ".join(filter(None, [error.context, error.problem]))
        hint = "; indent with spaces, not tabs" if "'\\t'" in fault else ""
        raise ValueError(f"it is neither YAML nor JSON ({line}{fault}){hint}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is neither YAML nor JSON ({str(error).splitlines()[0]})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key} is there twice")
        mapping[key] = value
    return mapping


def _load_yaml(text: str, verbatim: Collection[str]) -> Any:
    loader = yaml.SafeLoader(text)
    if (root := loader.get_single_node()) is None:
        return None
    waiting: list[tuple[yaml.Node, bool]] = [(root, False)]
    seen = 0
    while waiting:  # an alias counts each time that it is used, as it would in an argument
        node, as_text = waiting.pop()
        if isinstance(node, yaml.ScalarNode):
            _retag(node, as_text)
        if node.tag not in _PLAIN_TAGS:
            raise ValueError(f"line {node.start_mark.line + 1} has the unsupported tag {node.tag}")
        children = _children(node, verbatim if node is root else ())
        if (seen := seen + len(children)) > MOST_NODES:
            raise ValueError(f"it holds more than {MOST_NODES:,} values, counting its aliases")
        waiting += [(child, as_text or is_verbatim) for child, is_verbatim in children]
    try:
        return loader.construct_document(root)
    except LookupError:
        raise ValueError("a value does not fit its tag") from None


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
