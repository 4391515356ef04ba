"""The package's shape, where import-linter cannot state it."""

import graphlib
import json
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial

import grimp
from lab import ROOT

from gpusched._model.features import FEATURES


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("gpusched", cache_dir=None)  # with the imports for type checkers
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises on a circle
    assert order.index("gpusched._engine.attempt") < order.index("gpusched._engine.scheduler")


def test_no_folder_has_more_than_twenty_modules():
    sizes = Counter(path.parent for path in (ROOT / "gpusched").rglob("[!_]*.py"))
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def run_without(features, folder, *commands):
    """Deletes each feature's folder and line in a copy of the package, and runs the commands."""
    package = folder / "gpusched"
    shutil.copytree(ROOT / "gpusched", package)
    lines = (table := package / "_model/features.py").read_text().splitlines(keepends=True)
    for name in sorted(features, reverse=True):
        shutil.rmtree(package.joinpath("_features", *name.split(".")))
        (line,) = (line for line in lines if line.startswith(f'    "{name}":'))
        lines.remove(line)
    table.write_text("".join(lines))
    run = partial(subprocess.run, cwd=folder, capture_output=True, text=True)
    return [run([sys.executable, "-m", "gpusched", *shlex.split(words)]) for words in commands]


def test_a_study_runs_with_every_feature_deleted(tmp_path):
    (tmp_path / "study.py").write_text("def objective(trial): return trial.number")
    commands = "run study.py --cpu-slots 2 --trials 3", "status --json", "doctor"
    run, status, doctor = run_without(FEATURES, tmp_path, *commands)
    assert run.returncode == 0, run.stderr
    assert [trial["values"] for trial in json.loads(status.stdout)["trials"]] == [[0], [1], [2]]
    assert "No such command 'doctor'" in doctor.stderr


def test_features_run_without_those_that_add_to_them(tmp_path):
    sweep = (
        "sweep -p x=choice(7) --metric loss --direction minimize --cpu-slots 1 --total-trials 1 "
        "--keep-checkpoints 1 -- echo loss={x}"
    )
    run, best = run_without(["wandb", "slurm", "artifacts", "detach"], tmp_path, sweep, "best")
    assert run.returncode == 0, run.stderr
    assert json.loads(best.stdout) == {"x": 7}
