"""A new release of Optuna can break one module on each side of a trial's pipe, and no other."""

import ast
import gc
import re
from pathlib import Path

import optuna
from lab import ROOT


def private_names_in(source, optunas):
    """Imports of Optuna's private modules, and its private names on objects other than self."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names) | ast.ImportFrom(_, names):
                paths = (f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in names)
                yield from (
                    path for path in paths if re.match(r"optuna(\.\w+)*\._[a-z]", path, re.I)
                )
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "setattr" | "hasattr"), [owner, ast.Constant(name), *_]
            ):
                if name in optunas and ast.unparse(owner) not in ("self", "cls", "super()"):
                    yield name


def test_only_two_modules_touch_optunas_private_names():
    theirs = "".join(path.read_text() for path in Path(optuna.__file__).parent.rglob("*.py"))
    optunas = set(re.findall(r"(?:self\.|def |class )(_[a-zA-Z]\w*)", theirs))
    package = ROOT / "gpusched"
    gc.collect()  # On Python 3.11, a finalizer that runs inside ast.parse can make it fail.
    found = {
        str(path.relative_to(package)): names
        for path in package.rglob("*.py")
        if (names := set(private_names_in(path.read_text(), optunas)))
    }
    assert "_storage" in found.pop("_study/compat.py") & found.pop("_worker/remote.py")
    assert found == {}
