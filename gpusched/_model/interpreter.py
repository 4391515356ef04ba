"""What this interpreter is, and how to run a function of gpusched's in a new copy of it."""

import subprocess
import sys


def python_command(module: str, *args: str) -> list[str]:
    """Calls module.main() with this process's flags and import path."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    path = [entry for entry in _IMPORT_PATH if isinstance(entry, str)]
    code = f"import sys; sys.path[:] = {path!a}; from {module} import main; main()"
    return [sys.executable, *flags, "-c", code, *args]


def is_interactive() -> bool:
    """Whether a person types at Python's prompt, or will once the script has ended."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    is_spyder = type(shell).__name__ == "SpyderShell"  # a kernel whose console cannot update
    return getattr(shell, "kernel", None) is not None and not is_spyder


# As it was when gpusched was imported, so a study's own `queue.py` cannot hide a library.
_IMPORT_PATH = list(sys.path)
