"""Which run a notebook's unnamed study resumes. `python -c` has no script, as a kernel has none."""

import sys

CELLS = """
import gpusched, optuna
first, second = optuna.create_study(), optuna.create_study()
def objective(trial): return 1
def search(study, n, objective=objective, **more):
    gpusched.optimize(study, objective, n, cpu_slots=1, **more)
    print([trial.value for trial in study.trials])
"""


def test_each_study_resumes_its_own_run_or_is_told_the_candidates(lab):
    def kernel(cell, status=0):
        return lab.spawn(sys.executable, "-c", CELLS + cell).finish(status)

    kernel("search(first, 1, resume=True); search(second, 1, lambda trial: 2, resume=True)")
    assert kernel("search(first, 2, resume=True)").out == "[1.0, 1.0]\n"
    refusal = kernel("search(first, 3, lambda trial: 3, resume=True)", status=1).err
    assert refusal.count("run_dir='gpusched-runs/") == 2 and "(first, objective, 2 " in refusal
