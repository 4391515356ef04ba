"""The secrets that a run's commands held, kept for `resume` in a file that only its owner reads."""

import json
from contextlib import suppress
from pathlib import Path

from gpusched._model.text import known_secrets
from gpusched._record.atomic import write_atomically
from gpusched._record.folder import SECRETS, ignore_for_git

_FILE = "values.json"


def store_secrets(folder: Path) -> None:
    """Stores the typed secrets. `resume` finds the others in the environment. Raises OSError."""
    stored = _read(folder)
    if not known_secrets().typed.items() <= stored.items():
        (folder / SECRETS).mkdir(parents=True, exist_ok=True)
        ignore_for_git(folder / SECRETS)  # The run folder may have the user's own .gitignore.
        text = json.dumps(stored | known_secrets().typed, indent=1)
        write_atomically(folder / SECRETS / _FILE, text.encode(), mode=0o600)


def recall_secrets(folder: Path) -> None:
    """Loads the stored secrets. Another user cannot, and is asked for a variable instead."""
    known_secrets().add_typed(_read(folder))


def _read(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, AttributeError):
        values = json.loads((folder / SECRETS / _FILE).read_bytes())
        return {name: value for name, value in values.items() if value and isinstance(value, str)}
    return {}
