"""The table of patches, and the Pythons that a trial starts."""

import importlib
import json
import os
import sys
import venv
from importlib.util import find_spec

import pytest
from lab import ROOT

from gpusched._worker.patches.table import PATCHES

MODULES = "import sys; print(*sys.modules)"
LOGGER = """
    def rank_zero_only(): ...

    class CSVLogger:
        root_dir, _version = "logs", None
        log_dir = property(lambda self: f"logs/version_{self._version}")

        def _get_next_version(self):
            return 0
"""
TWO_VERSIONS = """
    import importlib.util, json
    from lightning_fabric.loggers.csv_logs import CSVLogger

    versions = [CSVLogger()._get_next_version() for _ in range(2)]
    print(json.dumps([versions, bool(importlib.util.find_spec("gpusched"))]))
"""


def printed_by_child(lab, *command, env=None):
    source = f"""
        def objective(trial):
            subprocess.run({list(map(str, command))}, check=True)
            return 0
    """
    lab.run(source, "--trials", 1, "--cpu-slots", 1, env=env)
    return lab.log(0, "output.log")


def test_each_row_names_a_function():
    has_hydra = find_spec("omegaconf")  # "hydra" would find the tests' folder of that name
    groups = [rows for name, rows in PATCHES.items() if name != "hydra" or has_hydra]
    for row in {row for group in groups for row in group.values()}:
        module, _, function = row.partition(":")
        assert callable(getattr(importlib.import_module(f"gpusched.{module}"), function))


@pytest.mark.parametrize(("switch", "versions"), [("", [0, 1]), ("1", [0, 0])])
def test_a_python_without_gpusched_is_patched_unless_switched_off(lab, switch, versions):
    venv.create(lab.path / "bare", symlinks=True)
    lab.write(LOGGER, "lightning_fabric/loggers/csv_logs.py", prelude="")
    lab.write(TWO_VERSIONS, "child.py", prelude="")
    lab.env["PYTHONPATH"] = str(ROOT)
    without_root = 'PYTHONPATH="${PYTHONPATH%' + str(ROOT) + '}" bare/bin/python child.py'
    out = printed_by_child(lab, "sh", "-c", without_root, env={"GPUSCHED_NO_PATCHES": switch})
    assert json.loads(out) == [versions, False]


def test_a_child_loads_only_the_table_and_still_runs_its_own_sitecustomize(lab):
    lab.write("import sys; sys.modules['marker'] = sys", "own/sitecustomize.py", prelude="")
    lab.env["PYTHONPATH"] += f"{os.pathsep}{lab.path}/own"
    plain = set(lab.spawn(sys.executable, "-c", MODULES).finish().out.split())
    in_trial = set(printed_by_child(lab, sys.executable, "-c", MODULES).split())
    assert "marker" in in_trial
    ours = {"gpusched", "gpusched._worker", "gpusched._worker.patches"}
    ours |= {"gpusched._model", "gpusched._model.installed"}
    ours |= {"gpusched._worker.patches.table", "gpusched._worker.sources"}
    assert in_trial - plain - {"__future__", "_socket"} == ours


def test_nothing_stays_patched_in_a_process_that_has_called_optimize(lab):
    source = """
        import importlib.machinery
        optimize, study = gpusched.optimize, optuna.create_study()

        def state():
            owners = [os, sys, optuna, optuna.Study, importlib.machinery.SourceFileLoader]
            functions = [{k: v for k, v in vars(each).items() if callable(v)} for each in owners]
            kinds = type(os.environ), type(study._storage)
            return functions, kinds, [*sys.meta_path], dict(os.environ)

        before = state()
        optimize(study, lambda trial: 0, 1, cpu_slots=1)
        assert state() == before
    """
    lab.python(source)
