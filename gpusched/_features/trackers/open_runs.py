"""The MLflow runs that a trial has open, noted in its folder, for the case that it is killed."""

import json
import os
import sys
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from gpusched._model.assignment import assignment

NOTES = "mlflow-open"  # a folder with a file for each run

# For the Python that started the runs: a command's may be the only one that has MLflow.
END_RUNS = """
import sys, mlflow
status, uri, *ids = sys.argv[1:]
client = mlflow.MlflowClient(uri or None)
for id in ids:
    if client.get_run(id).info.status == "RUNNING":
        client.set_terminated(id, status)
"""


def note_runs(module: Any) -> None:
    client = module.MlflowClient
    create, terminate = client.create_run, client.set_terminated
    if (given := assignment()) is None:
        return
    notes = Path(given.dir, NOTES)

    @wraps(create)
    def create_run(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = create(self, *args, **kwargs)
        uri = str(self.tracking_uri)
        with suppress(OSError):
            notes.mkdir(exist_ok=True)
            has_password = "@" in uri or "password" in uri.lower()  # then the environment's counts
            facts = [sys.executable, os.getcwd(), "" if has_password else uri]
            (notes / run.info.run_id).write_text(json.dumps(facts))
        return run

    @wraps(terminate)
    def set_terminated(self: Any, run_id: str, *args: Any, **kwargs: Any) -> Any:
        result = terminate(self, run_id, *args, **kwargs)
        with suppress(OSError):
            (notes / run_id).unlink()
            notes.rmdir()
        return result

    client.create_run, client.set_terminated = create_run, set_terminated


def left_open(trial_folder: Path) -> dict[tuple[str, str, str], list[Path]]:
    """The notes, by the Python, the working folder and the tracking URI of their runs."""
    found: dict[tuple[str, str, str], list[Path]] = {}
    for note in (trial_folder / NOTES).glob("*"):
        with suppress(OSError, ValueError):
            python, cwd, uri = json.loads(note.read_bytes())
            found.setdefault((python, cwd, uri), []).append(note)
    return found
