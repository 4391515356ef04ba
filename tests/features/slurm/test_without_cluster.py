"""What can be shown of the Slurm feature without a cluster."""

import shutil
import sys

from lab import ROOT

LOADED = """
    def objective(trial):
        return 0

    optuna.create_study().optimize(objective, n_trials=1)
    print(*sorted(name for name in sys.modules if "._features.slurm." in name))
"""


def test_a_run_outside_a_job_loads_only_the_entry_modules(lab):
    loaded = lab.run(LOADED, "--cpu-slots", 1).out.split()
    assert sorted(name.rpartition(".")[2] for name in loaded) == ["cli", "flags", "plugin"]


def test_the_version_that_nodes_compare_changes_with_the_core(lab):
    shutil.copytree(ROOT / "gpusched", lab.path / "gpusched")
    code = "from gpusched._features.slurm.job_files import own_version; print(own_version())"
    before = lab.spawn(sys.executable, "-c", code).finish(0).out
    with (lab.path / "gpusched/_engine/scheduler.py").open("a") as source:
        source.write("# edited\n")
    assert lab.spawn(sys.executable, "-c", code).finish(0).out != before
