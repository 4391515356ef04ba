"""Scripts that call study.optimize themselves, under `gpusched run`."""

import sys

import pytest


def test_a_script_runs_as_main_and_goes_on_with_its_study_filled(lab, method):
    lab.write("EPOCHS = 1\nclass Config:\n    scale = 1\n", "app/cfg.py", prelude="")
    lab.write(
        "def scale():\n    import cfg\n    return cfg.Config.scale\n", "app/model.py", prelude=""
    )
    source = """
    import argparse, atexit, functools, logging, tempfile, threading
    import cfg, model

    class Objective:
        def __call__(self, trial, offset):
            assert isinstance(trial, optuna.Trial) and trial.study is study
            assert threading.current_thread() is threading.main_thread()
            assert (sys.argv, sys.path, os.getcwd()) == PLACE and Path(scratch.name).exists()
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            atexit.register(Path(f"hook-{trial.number}").touch)
            logging.info("logged")
            study.set_user_attr("seen", len(study.trials) > 0)
            return offset + cfg.EPOCHS * model.scale() + int(data.readline())

    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("--epochs", type=int)
        cfg.EPOCHS, cfg.Config.scale = parser.parse_args().epochs, 10
        logging.basicConfig(level=logging.INFO)
        PLACE = list(sys.argv), list(sys.path), os.getcwd()
        scratch, data = tempfile.TemporaryDirectory(), open("data.txt")
        atexit.register(print, "script's own hook")
        study = optuna.create_study()
        study.optimize(functools.partial(Objective(), offset=1000), n_trials=3, n_jobs=2)
        print([trial.value for trial in study.trials], study.user_attrs, sys.argv)
    """
    lab.write(source, "app/train.py")
    (lab.path / "data.txt").write_text("1\n2\n3\n")
    flags = ["--cpu-slots", 2, "--start-method", method]
    job = lab.cli("run", "app/train.py", *flags, "--", "--epochs", 5)
    assert job.out.splitlines() == [
        "[1051.0, 1052.0, 1053.0] {'seen': True} ['app/train.py', '--epochs', '5']",
        "script's own hook",
    ]
    assert "n_jobs=2 gives way to the pool" in job.err
    assert lab.log(0, "output.log") == "INFO:root:logged\n"
    assert len(list(lab.path.glob("hook-*"))) == 3


def test_buffered_files_are_written_once_and_whole(lab):
    source = """
    notes = open("notes.txt", "a")
    notes.write("before\\n")
    optuna.create_study().optimize(lambda trial: notes.write("trial\\n"), n_trials=2)
    """
    lab.run(source, "--cpu-slots", 2)
    assert (lab.path / "notes.txt").read_text() == "before\ntrial\ntrial\n"


def test_a_package_runs_as_a_module(lab, method):
    lab.write("", "pkg/__init__.py", prelude="")
    lab.write("VALUE = 3", "pkg/parts.py", prelude="")
    source = """
    def objective(trial):
        from .parts import VALUE
        return VALUE

    study = optuna.create_study()
    study.optimize(objective, 1)
    print(study.best_value, sys.argv[1:])
    """
    lab.write(source, "pkg/train.py")
    job = lab.cli("run", "-m", "pkg.train", "--cpu-slots", 1, "--start-method", method, "--", "-x")
    assert job.out == "3.0 ['-x']\n"


def test_several_studies_get_a_folder_each_and_flags_override_the_script(lab):
    source = """
    for direction in ("minimize", "maximize"):
        study = optuna.create_study(direction=direction, pruner=optuna.pruners.MedianPruner())
        study.optimize(lambda trial: trial.number, n_trials=50)
        print(study.best_value, type(study.pruner).__name__)
    """
    job = lab.run(source, "--cpu-slots", 2, "--trials", 3, "--pruner", "none", "--dir", "out")
    assert job.out == "0.0 NopPruner\n2.0 NopPruner\n"
    assert "--trials overrides the script's n_trials=50" in job.err
    assert "--pruner overrides the script's create_study" in job.err
    assert len(lab.trials("out")) == len(lab.trials("out/study-2")) == 3


def test_a_script_that_asks_and_tells_is_told_so(lab):
    source = """
    study = optuna.create_study()
    study.tell(study.ask(), 1)
    def objective(trial): ...
    """
    assert "nothing ran on the pool" in lab.run(source, "--cpu-slots", 1).err


def test_a_search_inside_a_trial_is_plain_optuna(lab):
    source = """
    def objective(trial):
        inner = optuna.create_study()
        inner.optimize(lambda _: os.getpid(), n_trials=2)
        return inner.best_value - os.getpid()

    optuna.create_study().optimize(objective, n_trials=1)
    """
    lab.run(source, "--cpu-slots", 1)
    assert [trial["values"] for trial in lab.trials()] == [[0]]


@pytest.mark.parametrize(
    "call", ["study.optimize(objective, 1)", "gpusched.optimize(study, objective, 1)"]
)
@pytest.mark.slow
def test_a_script_started_again_by_its_trial_never_searches(lab, call):
    source = f"""
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        if "LOCAL_RANK" in os.environ:
            trial.set_user_attr("rank saw", x)
            return x
        subprocess.run([sys.executable, __file__], env=os.environ | {{"LOCAL_RANK": "1"}}, check=True)
        return subprocess.run([sys.executable, __file__]).returncode

    study = optuna.create_study(storage="sqlite:///s.db", study_name="s")
    {call}
    """
    lab.run(source, "--cpu-slots", 1)
    (trial,) = lab.study(f"sqlite:///{lab.path}/s.db").trials
    assert (trial.value, trial.user_attrs) == (1, {"rank saw": trial.params["x"]})
    assert "A search was started from inside a trial" in lab.log(0, "output.log")


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_trial_used_in_a_child_process_reaches_the_study(lab, method, context):
    source = f"""
    import multiprocessing

    def child(trial):
        trial.report(trial.suggest_int("n", 7, 7), 0)
        sys.exit(trial.should_prune())

    def objective(trial):
        process = multiprocessing.get_context({context!r}).Process(target=child, args=[trial])
        process.start()
        process.join()
        return process.exitcode + trial.params["n"]

    if __name__ == "__main__":
        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1))
        study.optimize(objective, 1)
        print(study.best_value, study.best_trial.intermediate_values)
    """
    assert lab.run(source, "--cpu-slots", 1, "--start-method", method).out == "8.0 {0: 7.0}\n"


DRAWS = """
import random, numpy
if len(sys.argv) > 1:
    random.seed(0), numpy.random.seed(0)
own = numpy.random.default_rng(0)

def objective(trial):
    trial.set_user_attr("draws", [random.random(), numpy.random.rand(), own.random()])
    random.seed(1)
    return random.random()

study = optuna.create_study()
study.optimize(objective, 3)
assert len({trial.value for trial in study.trials}) == 1
print(*(draw for trial in study.trials for draw in trial.user_attrs["draws"]))
"""


def test_trials_draw_different_numbers_and_a_seeded_script_repeats(lab, method):
    def draws(*args):
        return lab.run(DRAWS, "--cpu-slots", 3, "--start-method", method, "--", *args).out.split()

    seeded = draws("seed")
    assert len(set(seeded)) == 9 and draws("seed") == seeded
    if method == "fork":
        assert draws()[:2] != draws()[:2]


def test_the_seed_flag_equals_a_seeded_sampler(lab):
    source = """
    sampler = optuna.samplers.TPESampler(seed=int(sys.argv[1]) if sys.argv[1:] else None)
    study = optuna.create_study(sampler=sampler)
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 12)
    print([trial.value for trial in study.trials])
    """
    assert lab.run(source, "--cpu-slots", 1, "--seed", 3).out == lab.python(source, 3).out


def test_the_run_leaves_the_scripts_own_variables_in_charge_of_numpy(lab):
    source = """
    import os
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import numpy, optuna, threadpoolctl
    print({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
    optuna.create_study().optimize(lambda trial: 0, 1)
    """
    lab.write(source, prelude="")
    assert lab.cli("run", "study.py", "--cpu-slots", 1).out == "{1}\n"
    assert lab.spawn(sys.executable, "study.py").finish().out == "{1}\n"


def test_generators_within_the_objectives_reach_differ_between_trials(lab, method):
    lab.write("import random\nown = random.Random(0)", "noise.py", prelude="")
    source = """
    import numpy, noise

    class Data:
        def __init__(self):
            self.parts = {"rng": numpy.random.RandomState(0)}

    def main():
        local, data, study = numpy.random.default_rng(0), Data(), optuna.create_study(directions=["minimize"] * 3)
        study.optimize(lambda _: (local.random(), data.parts["rng"].rand(), noise.own.random()), 2)
        print(len({value for trial in study.trials for value in trial.values}))

    main()
    """
    assert lab.run(source, "--cpu-slots", 2, "--start-method", method).out == "6\n"


def test_a_script_that_chooses_not_to_search_gets_no_trials(lab):
    source = """
    def objective(trial): ...
    study = optuna.create_study()
    if len(sys.argv) > 1:
        study.optimize(objective, -1)
    """
    assert "did not come to its optimize call" in lab.run(source, "--cpu-slots", 1).err
    lab.run(source, "--cpu-slots", 1, "--", "search")
    assert lab.trials() == []


def test_the_scripts_own_workers_and_threads_are_left_working(lab):
    source = """
    import multiprocessing
    from concurrent.futures import ThreadPoolExecutor

    def own_search(_):
        optuna.create_study().optimize(lambda trial: 0, 1)

    forks = multiprocessing.get_context("fork")
    manager, helper = forks.Manager(), forks.Process(target=until, args=["never"], daemon=True)
    helper.start()
    table = manager.dict({number: number for number in range(4)})
    assert table[1] == 1
    study = optuna.create_study()
    study.optimize(lambda trial: sum(table[trial.number] != trial.number for _ in range(300)), 4)
    with forks.Pool(1) as workers:
        workers.map(own_search, [0])
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: study.optimize(lambda trial: 0, 1), range(2)))
    print(helper.is_alive(), [trial.value for trial in study.trials])
    """
    job = lab.run(source, "--cpu-slots", 4)
    assert job.out == f"True {[0.0] * 6}\n"
    assert "called in a worker process of the script's own" in job.err


def test_a_handler_that_stops_the_study_lets_the_script_go_on(lab):
    source = """
    study, script = optuna.create_study(), os.getpid()
    signal.signal(signal.SIGINT, lambda *_: study.stop())
    study.optimize(lambda trial: (os.kill(script, signal.SIGINT), time.sleep(600)), 5)
    print("saved", len(study.trials))
    """
    assert lab.run(source, "--cpu-slots", 1, status=130).out == "saved 1\n"


@pytest.mark.slow
def test_a_search_handed_to_other_interpreters_is_not_run_a_second_time(lab):
    pytest.importorskip("joblib")
    source = """
    from joblib import Parallel, delayed

    def objective(trial):
        return 0

    study = optuna.create_study(storage="sqlite:///study.db")
    Parallel(2)(delayed(study.optimize)(objective, 1) for _ in range(2))
    """
    assert "in its main process" in lab.run(source, "--cpu-slots", 1).err
    assert len(lab.study(f"sqlite:///{lab.path}/study.db").trials) == 2
