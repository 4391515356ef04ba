"""What the owner can ask of a live run. One order and one answer, each a line of JSON."""

from contextlib import suppress

from msgspec import Struct

from gpusched._model.errors import SetupError
from gpusched._model.units import parse_count, parse_gpus

LONGEST_LINE = 2**20  # a job of 100,000 bytes fits, however it is escaped
_LARGEST_NUMBER = 10**12


class Address(Struct, frozen=True):
    host: str
    name: str  # of an abstract Unix socket: a path in the run folder could be too long for one


class _Order(Struct, frozen=True, tag=True):
    pass


class GiveBack(_Order, frozen=True):
    gpu: int | str
    now: bool = False


class AddGpu(_Order, frozen=True):
    gpu: int | str


class SetTrials(_Order, frozen=True):
    count: int
    more: bool = False  # add to the budget


class Kill(_Order, frozen=True):
    number: int


class AddJob(_Order, frozen=True):
    command: str


class Pause(_Order, frozen=True):
    pass


class Continue(_Order, frozen=True):
    pass


class Finish(_Order, frozen=True):
    pass


class Stop(_Order, frozen=True):
    pass


Order = GiveBack | AddGpu | SetTrials | Kill | AddJob | Pause | Continue | Finish | Stop


class Answer(Struct, frozen=True):
    done: bool
    text: str


def named_gpu(value: object) -> int | str:
    """Reads one GPU's name. A bare number is its number in nvidia-smi, never a count."""
    with suppress(ValueError):
        gpus = parse_gpus(str(value).strip().rstrip(",").split(","))
        if isinstance(gpus, tuple) and len(gpus) == 1:
            return gpus[0]
    raise SetupError(f"{value!r} is not one GPU: give its number in nvidia-smi, or its UUID.")


def whole_number(value: object, what: str) -> int:
    try:
        return parse_count(value, least=0, most=_LARGEST_NUMBER)
    except ValueError as reason:
        raise SetupError(f"{what} {value!r} {reason}.") from None


def budget_order(value: object) -> SetTrials:
    return SetTrials(whole_number(value, "The budget"), str(value).strip().startswith("+"))
