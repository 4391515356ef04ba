"""What a trial inherits from `multiprocessing`, what it leaves running, and lazy annotations."""

import sys

import pytest

ONE_TRIAL = ("--trials", 1, "--cpu-slots", 1)


def test_a_child_that_outlives_the_objective_has_the_grace_to_finish(lab):
    source = """
        def objective(trial):
            waits = f"while kill -0 {os.getpid()}; do sleep 0.02; done; sleep 1; touch saved"
            subprocess.Popen(["sh", "-c", waits])
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            return 0
    """
    said = lab.run(source, *ONE_TRIAL, "--grace", "10m").err
    assert (lab.path / "saved").exists() and "Warning" not in said


def test_a_trials_pool_has_its_own_server_and_the_trials_gpu(lab):
    source = """
        import multiprocessing
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"

        def workers_mask():
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                return pool.apply(os.getenv, ["CUDA_VISIBLE_DEVICES"])

        def objective(trial):
            meet(trial, 2)
            return float(workers_mask() == os.environ["CUDA_VISIBLE_DEVICES"])

        if __name__ == "__main__":
            workers_mask()
            optuna.create_study().optimize(objective, n_trials=2)
    """
    lab.machine(2)
    lab.run(source, "--start-method", "fork")
    assert [trial["values"] for trial in lab.trials()] == [[1], [1]]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14's lazy annotations")
def test_an_annotation_may_name_what_only_a_type_checker_imports(lab):
    source = """
        import dataclasses, typing
        if typing.TYPE_CHECKING:
            from optuna import Trial

        @dataclasses.dataclass
        class Step:
            trial: Trial

            def number(self, other: Trial | None = None) -> int:
                return self.trial.number

        def objective(trial: Trial) -> float:
            return Step(trial).number() + 7
    """
    lab.run(source, *ONE_TRIAL, "--start-method", "forkserver")
    assert lab.trials()[0]["values"] == [7]


@pytest.mark.slow
def test_a_thread_that_is_still_saving_is_waited_for_beyond_the_grace(lab):
    source = """
        import threading

        def save():
            with open("model", "wb", buffering=0) as file:
                while not Path("go").exists():
                    file.write(b".")
                    time.sleep(0.05)
                file.write(b"whole")

        def objective(trial):
            threading.Thread(target=save).start()
            return 0
    """
    lab.write(source)
    job = lab.start("run", "study.py", *ONE_TRIAL, "--grace", 0)
    job.wait_to_say("is still at work")  # It says so once the grace has passed.
    (lab.path / "go").touch()
    assert "Warning" not in job.finish().err
    assert (lab.path / "model").read_bytes().endswith(b"whole")
