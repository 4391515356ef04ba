"""What reaches the script from its trials, and how a run stops where that cannot be done."""

import json

import pytest
from lab import ROOT, TWO_RANKS, needs


@pytest.mark.parametrize(
    ("top", "body", "name"),
    [
        ("kept = []", "kept.append(threading.Lock())", "kept"),
        ("kept = None", "global kept; kept = open('log', 'w')", "kept"),
        ("import csv, io; kept = csv.writer(io.StringIO())", "kept.writerow([1])", "kept"),
        ("import gzip; kept = gzip.open('log.gz', 'wt')", "kept.write('a')", "kept"),
        ("kept = (n for n in range(9))", "next(kept)", "kept"),
        ("kept = open(__file__); next(kept)", "next(kept)", "kept"),
        ("import csv; kept = csv.reader(open(__file__))", "next(kept)", "kept"),
        ("kept = sqlite3.connect('db'); kept.execute('create table t (q)')", "kept.execute('insert into t values (1)')", "kept"),
    ],
)  # fmt: skip
def test_what_cannot_leave_its_process_stops_the_run(lab, top, body, name):
    source = f"""
    import sqlite3, threading
    {top}

    def objective(trial):
        {body}
        return 0

    optuna.create_study().optimize(objective, 2)
    print(kept)
    """
    run = lab.run(source, "--cpu-slots", 1, status=1)
    assert run.out == ""
    assert f"`{name}` (study.py, line 20)" in run.err and "--discard-state" in run.err


def test_what_each_trial_makes_for_itself_need_not_leave_it(lab):
    run = lab.run(
        """
        import logging, tempfile, threading
        connection = scratch = kept_trial = None
        is_set_up, results = False, []

        def objective(trial):
            global connection, scratch, is_set_up, kept_trial
            import late
            if connection is None:
                connection = threading.Lock()
            if not is_set_up:
                logging.getLogger("mine").addHandler(logging.NullHandler())
                is_set_up = True
            scratch = tempfile.TemporaryDirectory()
            late.seen.append(trial.number)
            results.append([connection.locked(), len(logging.getLogger("mine").handlers)])
            kept_trial = trial
            return trial.suggest_int("x", 7, 7)

        Path("late.py").write_text("seen = []")
        optuna.create_study().optimize(objective, 3)
        import late
        print(json.dumps([results, late.seen, kept_trial.number, kept_trial.params]))
        """,
        *("--cpu-slots", 2),
    )
    assert json.loads(run.out) == [[[False, 1]] * 3, [0, 1, 2], 2, {"x": 7}]


def test_a_failed_trial_does_not_shift_the_models_of_later_ones(lab):
    run = lab.run(
        """
        models = []

        def objective(trial):
            if trial.number == 1:
                raise MemoryError
            models.append(f"model {trial.number}")
            return abs(trial.number - 2)

        study = optuna.create_study()
        study.optimize(objective, 4)
        print(json.dumps([models[study.best_trial.number], models[-1], models[1], len(models), models]))
        """,
        *("--cpu-slots", 2),
    )
    models = ["model 0", "model 2", "model 3"]
    assert json.loads(run.out) == ["model 2", "model 3", "model 2", 3, models]


@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_a_discarded_attempt_costs_no_retry_and_leaves_nothing_in_the_study(lab, storage):
    lab.run(
        f"""
        import heapq
        top = []

        def objective(trial):
            trial.report(len(top), len(top))
            trial.set_user_attr(str(len(top)), True)
            heapq.heappush(top, trial.number)
            meet(trial, 3 if trial.number == 0 else 0)
            return len(top)

        optuna.create_study(storage={storage!r}).optimize(objective, 3)
        """,
        *("--cpu-slots", 3, "--retries", 0),
    )
    trials = lab.study(storage and f"sqlite:///{lab.path}/study.db").trials
    assert [(t.value, t.intermediate_values, t.user_attrs) for t in trials] == [
        (number + 1, {number: number}, {str(number): True}) for number in range(3)
    ]


def test_a_trials_last_attempt_counts(lab):
    run = lab.run(
        """
        calls, ends = 0, []

        def objective(trial):
            global calls
            calls += 1
            ends.append([trial.number, gpusched.current().attempt])
            if trial.number == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if trial.number == 2 or ends[-1] == [0, 0]:
                raise ValueError
            return 0

        optuna.create_study().optimize(objective, 4)
        print(json.dumps([calls, ends]))
        """,
        *("--cpu-slots", 1, "--retries", 1),
    )
    assert json.loads(run.out) == [3, [[0, 1], [2, 1], [3, 0]]]


def test_the_library_in_the_background_and_with_state_discarded(lab):
    program = lab.python("""
        import asyncio
        rate, rates = 1, []

        def objective(trial):
            until("go")
            rates.append(rate)
            return 0

        Path("go").touch()
        gpusched.optimize(optuna.create_study(), objective, 1, cpu_slots=1, discard_state=True)
        asyncio.run(gpusched.optimize_async(optuna.create_study(), objective, 1, cpu_slots=1))
        Path("go").unlink()
        callbacks = [lambda study, trial: rates.append("told")]
        run = gpusched.start(optuna.create_study(), objective, 2, cpu_slots=1, callbacks=callbacks)
        rate = 2  # for the next experiment, not for the one that is running
        Path("go").touch()
        run.wait()
        print(json.dumps([rate, rates]))
    """)
    assert json.loads(program.out) == [2, [1, 1, "told", 1, "told"]]


@pytest.mark.slow
def test_every_rank_starts_from_the_current_state(lab):
    lab.machine(2)
    run = lab.run(
        """
        ranks = []

        def objective(trial):
            assert ranks == [0] * trial.number
            ranks.append(gpusched.current().rank)
            return 0

        optuna.create_study().optimize(objective, 3)
        print(ranks)
        """,
        *TWO_RANKS,
    )
    assert run.out.strip() == "[0, 0, 0]"
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 3


# A CPU build of torch cannot make a CUDA tensor, so this one only says that it is one.
GPU_TENSORS = """
class Device:
    def __init__(self, kind):
        self.type = kind

class Tensor:
    is_leaf, _version, dtype, shape = True, 0, "float32", ()

    def __init__(self, kind):
        self.device = Device(kind)

    def __setstate__(self, state):
        assert state["device"].type == "cpu", "this would start CUDA"
        vars(self).update(state)

    def is_shared(self):
        return False

    def detach(self):
        return Tensor(self.device.type)

    def cpu(self):
        return Tensor("cpu")

    def to(self, device):
        return Tensor(device.partition(":")[0])

    data = property(detach, lambda self, other: vars(self).update(vars(other)))

manual_seed = set_num_threads = get_num_threads = lambda *given: 1

class nn:
    class Parameter(Tensor):
        pass
"""


def test_gpu_tensors_return_to_the_gpu_only_after_the_trials(lab):
    lab.machine(1)
    site = lab.write(GPU_TENSORS, "site-packages/torch.py", prelude="").parent
    run = lab.run(
        f"""
        sys.path.insert(0, {str(site)!r})
        import torch
        data, leaked, devices, in_callback = None, [], [], []
        note = lambda study, trial: in_callback.append(leaked[-1].device.type)

        def objective(trial):
            global data
            import gc
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            on_gpu = sum(each.device.type == "cuda" for each in tensors)
            if data is None:
                data = torch.Tensor("cuda")
            leaked.append(torch.Tensor("cuda"))
            devices.append([data.device.type, on_gpu])
            return 0

        for trials in (2, 1):
            optuna.create_study().optimize(objective, trials, callbacks=[note])
        print(json.dumps([devices, [each.device.type for each in [data, *leaked]], in_callback]))
        """,
        *("--seed", 0),
    )
    assert json.loads(run.out) == [
        [["cuda", 0], ["cuda", 1], ["cuda", 0]],
        ["cuda"] * 4,
        ["cpu"] * 3,
    ]


@pytest.mark.frameworks
@needs("tensorflow", "keras")
def test_a_keras_model_is_loaded_only_when_the_trials_have_ended(lab):
    lab.machine(1)
    run = lab.run(
        """
        model = best_model = None
        was_loaded = []

        def objective(trial):
            global model
            import keras
            model = keras.Sequential([keras.Input([1]), keras.layers.Dense(3)])
            return 0

        def keep(study, trial):
            global best_model
            best_model = model
            was_loaded.append("tensorflow" in sys.modules)

        optuna.create_study().optimize(objective, 1, callbacks=[keep])
        print(was_loaded, type(best_model).__name__, best_model.count_params(), model is best_model)
        """
    )
    assert run.out.strip() == "[False] Sequential 6 True"


@pytest.mark.slow
def test_a_rank_that_runs_the_script_again_starts_from_the_current_state(lab):
    lab.machine(2)
    run = lab.run(
        """
        calls = []

        def objective(trial):
            assert calls == [*range(trial.number)]
            if "LOCAL_RANK" not in os.environ and trial.number:
                rank = os.environ | {"LOCAL_RANK": "1"}
                subprocess.run([sys.executable, __file__], env=rank, check=True)
            calls.append(trial.number)
            return 0

        optuna.create_study().optimize(objective, 2)
        print(calls)
        """,
        *("--gpus-per-trial", 2),
    )
    assert run.out.strip() == "[0, 1]"


def test_a_large_value_reaches_later_trials_only_if_they_read_it(lab):
    run = lab.run(
        """
        class Large:
            def __init__(self, name):
                self.name, self.data = name, bytes(2**21)

            def __setstate__(self, state):
                self.__dict__.update(state)
                with open("loaded", "a") as file:
                    print(self.name, file=file)

        cache, kept, model = {}, [], None

        def objective(trial):
            global model
            model = Large("a model")
            if "data" not in cache:
                cache["data"] = Large("data")
            kept.append(Large("one to keep"))
            return len(cache["data"].data + model.data)

        optuna.create_study().optimize(objective, 5)
        print(len(kept), model.name)
        """,
        *("--cpu-slots", 1),
    )
    assert run.out.strip() == "5 a model"
    loaded = (lab.path / "loaded").read_text().splitlines()
    assert (loaded.count("a model"), loaded.count("one to keep")) == (1, 5)  # by the script
    stored = [path for path in lab.folder.glob("variables/*/*") if path.stat().st_size > 2**20]
    assert len(stored) == 1 + 1 + 5


def test_only_stored_values_with_a_secret_are_kept_from_other_users(lab):
    source = """
    token = loss = None

    def objective(trial):
        global token, loss
        token, loss = {"header": f"Bearer {os.environ['HF_TOKEN']}"}, 0.5
        return loss

    optuna.create_study().optimize(objective, 1)
    """
    lab.run(source, "--cpu-slots", 1, env={"HF_TOKEN": "a7Kq93xPz01LmN"})
    stored = [*lab.folder.glob("variables/*/*")]
    kinds = {(b"a7Kq93" in path.read_bytes(), bool(path.stat().st_mode & 0o44)) for path in stored}
    assert kinds == {(True, False), (False, True)}


@pytest.mark.frameworks
@needs("torch", "sklearn")
def test_the_example_ends_with_its_best_model(lab):
    options = "--cpu-slots", 3, "--trials", 6
    run = lab.cli("run", ROOT / "examples/keep_best.py", *options)
    best = f"{lab.study().best_value:.4f}"
    assert run.out.splitlines() == [
        f"The best of 6 trials: {best}",
        f"best_model: {best}",
        f"best.pt: {best}",
    ]
    assert "Warning" not in run.err


@pytest.mark.frameworks
@needs("IPython")
def test_a_notebooks_cells_count_and_keep_their_best(lab):
    cells = [
        "import optuna, gpusched\ncalls, best = 0, None",
        "class Model:\n    def __init__(self, number):\n        self.number = number",
        "def objective(trial):\n    global calls, best\n    calls += 1\n"
        "    best = Model(trial.number)\n    meet(trial, 2)\n    return trial.number",
        "options = dict(cpu_slots=2, start_method='forkserver')",
        "gpusched.start(optuna.create_study(), objective, 2, **options).wait()",
        "print('got', calls, best.number, type(best) is Model)",
    ]
    program = lab.python(f"""
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance(user_ns={{"meet": meet}})
        for cell in {cells!r}:
            shell.run_cell(cell, store_history=False).raise_error()
    """)
    assert "got 2 1 True" in program.out


@pytest.mark.slow
def test_the_environment_keeps_what_is_the_scripts_and_stores_it_privately(lab):
    source = "import os\nos.environ['NAMED'] = os.environ['LIBRARYS_OWN'] = 'on'"
    site = lab.write(source, "site-packages/library.py", prelude="").parent
    run = lab.run(
        f"""
        sys.path.insert(0, {str(site)!r})

        def objective(trial):
            import library
            os.environ["PASSWORD"] = f"hunter{{trial.number}}"
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["MASTER_PORT"] = "-1"
            return 0

        before = dict(os.environ)
        optuna.create_study().optimize(objective, 3)
        print(sorted(os.environ.items() - before.items()), "NAMED" in before)
        """,
        *("--cpu-slots", 2),
    )
    assert run.out.strip() == "[('NAMED', 'on'), ('PASSWORD', 'hunter2')] False"
    stored = [path for path in lab.folder.glob("variables/*/*") if b"hunter" in path.read_bytes()]
    assert stored and not any(path.stat().st_mode & 0o44 for path in stored)


@pytest.mark.slow
@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_trials_that_read_and_set_the_studys_attributes_take_turns(lab, storage):
    run = lab.run(
        f"""
        def objective(trial):
            kept = trial.study.user_attrs.get("kept", [])
            meet(trial, 3 if trial.number == 0 else 0)
            trial.study.set_user_attr("kept", [*kept, trial.number])
            trial.study.set_user_attr(f"after {{len(kept)}}", trial.number)
            return len(trial.study.user_attrs["kept"])

        study = optuna.create_study(storage={storage!r})
        study.optimize(objective, 3)
        print(json.dumps([study.user_attrs, [trial.value for trial in study.trials]]))
        """,
        *("--cpu-slots", 3),
    )
    attrs = {"kept": [0, 1, 2], "after 0": 0, "after 1": 1, "after 2": 2}
    assert json.loads(run.out) == [attrs, [1, 2, 3]]
    assert run.err.count("one at a time") == 1


@pytest.mark.slow
def test_a_change_that_a_recorded_trial_has_missed_stops_the_run_until_it_is_resumed(lab):
    source = """
    import heapq
    top = []

    def objective(trial):
        if trial.number == 0:
            until("told")
        if trial.number != 1:
            heapq.heappush(top, 7)
        return len(top)

    study = optuna.create_study()
    study.optimize(objective, 2, callbacks=[lambda study, trial: Path("told").touch()])
    print(top, [trial.value for trial in study.trials])
    """
    run = lab.run(source, "--cpu-slots", 2, status=1)
    assert run.out == "" and "`top` (study.py, line 23), but trial 1" in run.err
    assert lab.cli("resume").out.strip() == "[7] [None, 0.0, 1.0]"


@pytest.mark.slow
def test_a_cached_function_that_changes_a_variable_stops_the_run(lab):
    source = """
    import functools
    loads = []

    @functools.cache
    def load():
        loads.append(1)

    optuna.create_study().optimize(lambda trial: load() or 0, 2)
    print(loads)
    """
    run = lab.run(source, "--cpu-slots", 1, status=1)
    assert run.out == "" and "`loads` (study.py, line 21)" in run.err and "`load`" in run.err


@pytest.mark.slow
def test_a_module_that_only_trials_import_reads_what_earlier_trials_assigned(lab):
    lab.write("momentum = 0.0", "config.py", prelude="")
    lab.write("import config\ndef run():\n    return config.momentum", "train.py", prelude="")
    source = """
    import config

    def objective(trial):
        if trial.number == 1:
            config.momentum = 0.9
        import train
        return train.run()

    study = optuna.create_study()
    study.optimize(objective, 3)
    print([trial.value for trial in study.trials])
    """
    assert lab.run(source, "--cpu-slots", 3).out.strip() == "[0.0, 0.9, 0.9]"
