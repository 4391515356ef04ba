"""Compares a run's code with that of the other live runs on its study."""

import os
from collections.abc import Mapping

from gpusched._model.errors import SetupError
from gpusched._record.recorder import Recorder
from gpusched._record.relocation import script_of
from gpusched._record.summary import RunSummary
from gpusched._study.nodes.coordination import is_alive
from gpusched._study.nodes.lease import Lease

_DIGITS = 12


def versions_by_name(files: Mapping[str, str], run: RunSummary) -> dict[str, str]:
    """Names the files from the script's folder, since each node may have its project elsewhere."""
    script = script_of(run.invocation) if run.invocation else None
    cwd = run.invocation.cwd if run.invocation else None
    home = os.path.dirname(script) if script else cwd
    versions = {path: digest for path, digest in files.items() if path not in run.inputs}
    if script and run.launches and (digest := run.launches[-1].script_digest):
        versions[script] = digest  # It leaves out keywords such as `gpus`.
    return {os.path.relpath(path, home): digest[:_DIGITS] for path, digest in versions.items()}


def publish_and_compare(
    lease: Lease, versions: dict[str, str], new: set[str], recorder: Recorder
) -> None:
    """Raises SetupError if a live run has another version of one of the `new` files.

    It writes before it reads, so of two runs that start together at least one sees the other.
    """
    lease.renew(code=versions)
    for node, beat in lease.beats().items() if new else ():
        theirs = beat.get("code", {}) if beat else {}
        differing = [name for name in new if theirs.get(name, versions[name]) != versions[name]]
        if beat and differing and is_alive(lease, node, beat, recorder):
            raise SetupError(
                f"The run on {beat['host']} (process {beat['pid']}) works on this study with "
                f"another version of {min(differing)}. Give both the same code. To rank trials of "
                "both versions together, add --accept-changes, or accept_changes=True."
            )
