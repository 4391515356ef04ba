"""The package's shape, where import-linter cannot state it."""

import ast
import graphlib
import shutil
import subprocess
import sys
from collections import Counter

import grimp
from lab import ROOT


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("gpusched", cache_dir=None)  # with the imports for type checkers
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises on a circle
    assert order.index("gpusched._engine.attempt") < order.index("gpusched._engine.scheduler")


def test_no_folder_has_more_than_twenty_modules():
    sizes = Counter(path.parent for path in (ROOT / "gpusched").rglob("*.py"))
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def without_features(source):
    """Deletes the lines that import a feature, and those that use what they import."""
    tree = ast.parse("from __future__ import annotations\n" + source)
    imports = [n for n in ast.walk(tree) if "._features" in (getattr(n, "module", "") or "")]
    names = {alias.name for node in imports for alias in node.names}

    class Deleter(ast.NodeTransformer):
        def visit(self, node):
            if not isinstance(node, ast.stmt) or isinstance(node, ast.FunctionDef | ast.ClassDef):
                return self.generic_visit(node)
            parts = [*ast.walk(getattr(node, "test", node))]
            if node in imports or names & {getattr(part, "id", None) for part in parts}:
                return ast.parse("yield from ()" if "yield" in ast.unparse(node) else "pass").body
            return self.generic_visit(node)

    return ast.unparse(Deleter().visit(tree))


def test_a_study_runs_with_every_feature_and_its_lines_deleted(tmp_path):
    package = tmp_path / "gpusched"
    shutil.copytree(ROOT / "gpusched", package, ignore=shutil.ignore_patterns("_features"))
    for wiring in (package / "_api/features.py", package / "_api/handle.py"):
        wiring.write_text(without_features(wiring.read_text()))
    script = """
import gpusched, optuna
study = optuna.create_study()
gpusched.optimize(study, lambda trial: trial.number, 3, cpu_slots=2)
print(gpusched.__file__, [trial.value for trial in study.trials])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == f"{package}/__init__.py [0.0, 1.0, 2.0]\n", done.stderr
