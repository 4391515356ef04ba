"""What was asked of a sweep, as it is typed and as its run folder keeps it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gpusched._features.commands.sweep import stored
from gpusched._features.commands.sweep.space import Parameter, parse_parameter
from gpusched._features.commands.sweep.space_file import SpaceFile, parse_space_file
from gpusched._model.errors import SetupError


@dataclass(frozen=True)
class SweepRequest:
    """Recorded as an invocation's arguments, with the space file's text in place of its name."""

    parameters: Sequence[str]
    metrics: Sequence[str]
    space: str | None
    command: Sequence[str]
    format: int = stored.FORMAT

    def to_args(self) -> tuple[str, ...]:
        return (
            *(f"param={text}" for text in self.parameters),
            *(f"metric={text}" for text in self.metrics),
            *([] if self.space is None else [f"space={self.space}"]),
            *stored.MARKS[self.format],
            "--",
            *self.command,
        )

    @classmethod
    def from_args(cls, args: Sequence[str]) -> "SweepRequest":
        end = args.index("--")
        pairs = [arg.split("=", 1) for arg in args[:end]]
        parameters, metrics, spaces = (
            [text for key, text in pairs if key == kind] for kind in ("param", "metric", "space")
        )
        space = spaces[0] if spaces else None
        return cls(parameters, metrics, space, args[end + 1 :], stored.format_of(args[:end]))

    def space_file(self, name: str) -> SpaceFile:
        """An empty one if none was given."""
        if self.space is None:
            return SpaceFile()
        return stored.space_as_started(parse_space_file(self.space, name), self.space, self.format)

    def searched(self, space: SpaceFile) -> tuple[Parameter, ...]:
        """The file's parameters, with those of `-p` laid over them."""
        own = list(map(parse_parameter, self.parameters))
        for group in (own, space.parameters):
            for name, count in Counter(parameter.name for parameter in group).items():
                if count > 1:
                    raise SetupError(f"The parameter {name} is given twice.")
        merged = {parameter.name: parameter for parameter in space.parameters}
        groups = {
            ".".join(p.path[:end]): p.path[:end]
            for p in space.parameters
            for end in range(1, len(p.path))
        }
        for parameter in own:
            group_name, _, last = parameter.name.rpartition(".")
            place = (*groups[group_name], last) if group_name in groups else parameter.path
            place = merged[parameter.name].path if parameter.name in merged else place
            merged[parameter.name] = Parameter(place, parameter.distribution)
        if not merged:
            raise SetupError(
                "There is no parameter to search. Give -p 'lr=loguniform(1e-5,1e-1)' or --space "
                "FILE. For commands without parameters there is `gpusched queue`."
            )
        if clash := sorted(groups.keys() & merged.keys()):
            raise SetupError(f"{clash[0]} is both a parameter and a group of parameters.")
        return tuple(merged.values())
