"""The one module that gpusched puts on the PYTHONPATH of a trial's children. It enables patches.

Any Python must be able to read this file, so it has no annotations.
"""
# mypy: allow-untyped-defs, allow-untyped-calls

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
_package = _folder.rsplit(os.sep, 3)[0]
_hidden = {}  # type: ignore[var-annotated]  # our modules, where the program must not find them


def _is_installed():
    try:
        import gpusched
    except Exception:  # It is missing, or another release that this Python cannot run.
        return False
    return os.path.realpath(gpusched.__path__[0]) == os.path.realpath(_package)


def _take_modules():
    names = [name for name in list(sys.modules) if name.partition(".")[0] == "gpusched"]
    return {name: sys.modules.pop(name) for name in names}


def _load_hidden(name):
    """Import one of our modules, and leave no gpusched behind that would only half work."""
    theirs = _take_modules()
    sys.modules.update(_hidden)
    try:
        __import__(name)
        return sys.modules[name]
    except Exception:
        if sys.version_info >= (3, 10):  # noqa: UP036
            raise
        return None
    finally:
        _hidden.update(_take_modules())
        sys.modules.update(theirs)


def _enable_patches():
    if _is_installed():
        from gpusched._worker import patches
    else:
        _hidden["gpusched"] = type(sys)("gpusched")
        _hidden["gpusched"].__path__ = [_package]
        patches = _load_hidden("gpusched._worker.patches")
        vars(patches)["load"] = _load_hidden
    patches.enable_inherited()


sys.path[:] = [entry for entry in sys.path if entry != _folder]
if sys.version_info >= (3, 7):  # noqa: UP036
    _enable_patches()

_this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401  (the one that this file hides)
except ImportError:
    sys.modules["sitecustomize"] = _this
