"""Tells installed code from the user's own. Every Python that a trial starts loads this."""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STARTS = (os.path.dirname(os.__file__) + os.sep, PACKAGE_FOLDER, "<frozen ")
_FOLDERS = ("/site-packages/", "/dist-packages/", "/lib/python3.", "/lib64/python3.")


def is_installed_file(path: str) -> bool:
    """Whether it lies where a Python, pip or gpusched keep their code, or is Cython's source."""
    in_folder = any(folder in path for folder in _FOLDERS)
    return in_folder or path.startswith(_STARTS) or path.endswith((".pyx", ".pxi", ".pxd"))
