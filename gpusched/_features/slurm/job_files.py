"""What Slurm jobs and their submitter leave in a run folder for each other."""

from contextlib import suppress
from importlib import metadata
from pathlib import Path

import msgspec

from gpusched._api.folders import whole
from gpusched._model.errors import SetupError
from gpusched._model.events import Invocation
from gpusched._record.atomic import write_atomically
from gpusched._record.folder import RunFolder
from gpusched._record.sources import digest, digests, module_files, named_in

SCRIPT, SPEC = "job.sh", "job.json"  # in the folder itself
JOB_ID, FAULT, DONE, LOG = "job", "fault", "done", "output.log"  # in each node's
FOLDER_UNSEEN = 97  # a job's exit status, which is all that it can leave without the run folder
_PACKAGE = Path(__file__).parents[2]
_DIGITS = 12


def write_whole(path: Path, text: str) -> None:
    """Writes a file so that a reader on another machine sees all of it or none."""
    write_atomically(path, text.encode(errors="surrogateescape"))


def read_note(node: RunFolder, name: str) -> str:
    with suppress(OSError):
        return (node.home / name).read_text("utf-8", "replace").strip()
    return ""


def has_logged_in_this_job(node: RunFolder) -> bool:
    """Whether the node's log is newer than the file in which its job notes each start."""
    with suppress(OSError):
        logged = max(study.events.stat().st_mtime for study in [node, *node.later_studies()])
        return logged >= (node.home / JOB_ID).stat().st_mtime
    return node.events.exists()


def node_name(index: int | str) -> str:
    return f"node-{index}"


class JobSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """It stands in the job script and in the run folder, so it holds no secret."""

    invocation: Invocation  # the joining command
    folder: str
    slurm_flags: dict[str, str | list[str]]
    version: str
    files: dict[str, str]  # the digests of the study's files
    trials_before: int = 0
    rerun_failed: bool = False
    warnings: tuple[str, ...] = ()  # the submitter's, for each node to record
    accepted: dict[str, str] = {}  # the `edited_files` at the time of the submission


def spec_text(spec: JobSpec) -> str:
    try:
        return msgspec.json.format(msgspec.json.encode(spec)).decode()
    except UnicodeEncodeError as error:
        raise SetupError(f"{error.object!r} is no UTF-8, so no job can be given it.") from None


def read_spec(folder: RunFolder) -> JobSpec | None:
    try:
        return msgspec.json.decode((folder.path / SPEC).read_bytes(), type=JobSpec)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"{folder.path / SPEC} cannot be read: {error}.") from None


def own_version() -> str:
    """Returns the version with a digest of the source, since installs from git share a number."""
    number = "unknown"
    with suppress(metadata.PackageNotFoundError):
        number = metadata.version("optuna-gpusched")
    return f"{number}+{digest(*sorted(_PACKAGE.rglob('*.py')))[:_DIGITS]}"


def study_files(typed: Invocation) -> dict[str, str]:
    """The digests of the scripts that the command names."""
    if typed.command == "sweep":
        names = list(named_in(typed.args[typed.args.index("--") + 1 :]))
    else:
        names = module_files(typed.module) if typed.module else [str(typed.script)]
    return {name: full[:_DIGITS] for name, full in digests(names).items()}


def edited_files(folder: RunFolder) -> dict[str, str]:
    """The present digests of the files that differ from those that the nodes' trials ran last."""
    if not (nodes := whole(folder)).has_log():
        return {}
    run = nodes.summary()
    now = digests(run.sources.keys() - run.inputs)
    return {path: digest for path, digest in now.items() if digest != run.digest_of(path)}


def check_versions(spec: JobSpec) -> None:
    if (own := own_version()).partition("+")[2] != spec.version.partition("+")[2]:
        raise SetupError(
            f"It has a different version of gpusched: {own} in {_PACKAGE}, and the study was "
            f"submitted with {spec.version}. Install the same one, then resume."
        )
    here = study_files(spec.invocation)
    for name, submitted in spec.files.items():
        if name not in here:
            raise SetupError(f"The study file {name} is missing there.")
        if here[name] != submitted:
            raise SetupError(
                f"It has a different version of the study file {name} than was submitted. "
                "If you have edited it since, resume takes the new one."
            )
