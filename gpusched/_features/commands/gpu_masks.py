"""Finds the words with which a command sets CUDA_VISIBLE_DEVICES or the order of GPUs."""

import re
from collections.abc import Iterator

from gpusched._model.assignment import MASK, ORDER

OWN_CHOICE_REMEDY = (
    "Remove it: gpusched sets the variable for each trial, and --gpus chooses the GPUs."
)
_HARMLESS_VALUES = {MASK: ("", "-1"), ORDER: ("PCI_BUS_ID",)}
_SETS = re.compile(rf"(?<![\w.-])({MASK}|{ORDER})=([^\s;&|]*)")
_REMOVES = re.compile(rf"(?<![\w-])(unset|-u) +({MASK}|{ORDER})\b")
_READS = re.compile(rf"\$\{{?{MASK}\b")
_COMMENT = re.compile(r"""(^|\s)#[^\n'"]*$""", re.MULTILINE)


def masks_in(command: str) -> Iterator[str]:
    """The words that set the mask to GPUs of their own choice, remove it, or renumber the GPUs."""
    if MASK not in command and ORDER not in command:
        return
    text = _COMMENT.sub("", command)
    for name, typed in _SETS.findall(text):
        value = re.sub(r"""["'\\]""", "", typed)
        is_derived = re.search("[$`]", value) and _READS.search(text)
        if value not in _HARMLESS_VALUES[name] and not is_derived:
            yield f"{name}={value}"
    yield from map(" ".join, _REMOVES.findall(text))
