"""What a script and its caller learn of failed trials."""

import pytest

import gpusched
from gpusched._worker import exceptions


@pytest.mark.parametrize(("catch", "status"), [("()", 1), ("KeyError", 0)])
def test_a_run_in_which_most_trials_failed_exits_with_1(lab, catch, status):
    source = f"""
    study = optuna.create_study()
    study.optimize(lambda trial: {{1: 0.5}}[trial.number], 3, catch={catch})
    print(study.best_value)
    """
    job = lab.run(source, "--cpu-slots", 1, status=status)
    assert job.out == "0.5\n" and ("gpusched: 2 of 3 trials failed." in job.err) == bool(status)


def test_with_max_failures_1_the_script_catches_its_own_exception(lab, method):
    source = """
    class Diverged(Exception):
        def __init__(self, step):
            super().__init__(f"at step {step}")
            self.step = step

    def objective(trial):
        raise Diverged(7)

    try:
        optuna.create_study().optimize(objective, 3)
    except Diverged as error:
        print(type(error) is Diverged, error, error.step)
    """
    job = lab.run(source, "--cpu-slots", 1, "--max-failures", 1, "--start-method", method, status=1)
    assert job.out == "True at step 7 7\n"
    assert '"exception":' not in (lab.folder / "events.jsonl").read_text()


@pytest.mark.parametrize(
    "error",
    [
        KeyError("lr"),
        RuntimeError("CUDA error"),
        FileNotFoundError(2, "No such file", "data.npy"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        ValueError(lambda: "cannot be pickled"),
    ],
)
def test_for_the_library_the_exception_is_a_run_failed_too(error):
    made = exceptions.unpack(exceptions.pack(error), gpusched.RunFailed)
    assert isinstance(made, type(error)) and isinstance(made, gpusched.RunFailed)
    assert str(made) == str(error)
