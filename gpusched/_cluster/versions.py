"""Whether a node has the same gpusched and the same study as the submitter."""

import hashlib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gpusched._values.errors import SetupError
from gpusched._values.events import Invocation
from gpusched._values.slurm import Plan

_PACKAGE = Path(__file__).parent.parent


def _digest(*paths: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def own_version() -> str:
    """With a digest of the source, since all installs from git between releases have one number."""
    number = "unknown"
    with suppress(metadata.PackageNotFoundError):
        number = metadata.version("optuna-gpusched")
    return f"{number}+{_digest(*sorted(_PACKAGE.rglob('*.py')))}"


def study_files(typed: Invocation) -> dict[str, str]:
    """The digests of the scripts that the command names."""
    if typed.command == "sweep":
        command = typed.args[typed.args.index("--") + 1 :]
        names = [word for word in command if word.endswith((".py", ".sh"))]
    elif typed.module:
        stem = typed.module.replace(".", "/")
        names = [f"{stem}.py", f"{stem}/__main__.py"]
    else:
        names = [str(typed.script)]
    found = {}
    for name in names:
        with suppress(OSError):
            found[name] = _digest(Path(name).expanduser())
    return found


def check_versions(plan: Plan) -> None:
    if (own := own_version()).partition("+")[2] != plan.version.partition("+")[2]:
        raise SetupError(
            f"It has a different version of gpusched: {own} in {_PACKAGE}, and the study was "
            f"submitted with {plan.version}. Install the same one, then resume."
        )
    here = study_files(plan.invocation)
    for name, digest in plan.files.items():
        if name not in here:
            raise SetupError(f"The study file {name} is missing there.")
        if here[name] != digest:
            raise SetupError(
                f"It has a different version of the study file {name} than was submitted. "
                "If you have edited it since, resume takes the new one."
            )
