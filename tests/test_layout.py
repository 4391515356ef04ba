"""The package's shape, where import-linter cannot state it."""

import graphlib
from collections import Counter

import grimp
from lab import ROOT


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("gpusched", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises on a circle
    assert order.index("gpusched._engine.attempt") < order.index("gpusched._engine.scheduler")


def test_no_folder_has_more_than_twenty_modules():
    sizes = Counter(path.parent for path in (ROOT / "gpusched").rglob("*.py"))
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}
