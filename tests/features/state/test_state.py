"""What comes home from trials, what does not, and that the run says which."""

import json
import signal
from unittest.mock import ANY

import pytest
from lab import ROOT, TWO_RANKS, needs


def named_in_warnings(job):
    lines = [line for line in job.err.splitlines() if "Warning" in line and "`" in line]
    return sorted(line.split("`")[1] for line in lines)


def test_what_cannot_come_home_is_named_once_and_fails_no_trial(lab):
    lab.write("seen = []", "late.py", prelude="")
    run = lab.run(
        """
        import itertools, logging, queue, tempfile, threading
        import numpy as np
        from gpusched._features.state import transfer

        transfer.MOST_BYTES = 10**6
        lock = huge = fragile = connection = trial_kept = scratch = None
        is_connected = is_set_up = False
        mixed, results, inbox, ids = {}, [], queue.Queue(), itertools.count()
        data, only_read, log = np.zeros(10**6), np.ones(10**6), logging.getLogger("mine")

        masked, boxes = np.ma.array([1, 2], mask=[0, 1]), np.array([{}, []], dtype=object)

        class Fragile(Exception):
            def __init__(self, a, b):
                super().__init__(a)

        def objective(trial):
            global lock, huge, fragile, connection, is_connected, is_set_up, trial_kept, scratch
            import late
            if not is_connected:
                connection, is_connected = threading.Lock(), True
            if not is_set_up:
                os.putenv("A", "1")
                is_set_up = True
            scratch = scratch or tempfile.TemporaryDirectory()
            Path(scratch.name, 'file').touch()
            late.seen.append(1)
            lock, huge, fragile = threading.Lock(), bytes(2 * 10**6), Fragile(1, 2)
            mixed["lock"], mixed[trial.number] = threading.Lock(), 1
            inbox.put(next(ids))
            np.add(data, only_read, out=data)
            log.info("nothing")
            masked[1] = 5
            boxes[1].append(0)
            results.append(connection.locked())
            trial_kept = trial
            return trial.suggest_int("x", 7, 7)

        optuna.create_study().optimize(objective, 3)
        assert boxes[1] == [0] * 3
        print(json.dumps([results, mixed, huge, trial_kept.number, trial_kept.params]))
        """,
        *("--cpu-slots", 1),
    )
    assert json.loads(run.out) == [[False] * 3, {"0": 1, "1": 1, "2": 1}, None, 2, {"x": 7}]
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 3
    assert named_in_warnings(run) == [
        *("connection", "data", "fragile", "huge", "ids", "inbox", "is_connected", "is_set_up"),
        *("late.seen", "lock", "masked", "mixed", "scratch"),
    ]
    assert "over the limit of" in run.err and "gpusched.current().dir" in run.err


def test_a_trials_last_attempt_counts_and_lost_ones_are_named(lab):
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
    assert "killed or started again (trials 0, 1, 2)" in run.err


def test_resume_names_what_it_cannot_bring_back(lab):
    lab.write("""
        first, second = [], []

        def objective(trial):
            (first if trial.number < 2 else second).append(trial.number)
            if trial.number == 3:
                Path("waiting").touch()
                until("go")
            return 0

        study = optuna.create_study()
        study.optimize(objective, 2)
        study.optimize(objective, 2)
    """)
    run = lab.start("run", "study.py", "--cpu-slots", 1)
    lab.wait_for_file("waiting")
    run.process.kill()
    run.finish(-signal.SIGKILL)
    (lab.path / "go").touch()
    resumed = lab.cli("resume")
    assert named_in_warnings(resumed) == ["first", "second"]
    assert "Resume cannot bring back" in resumed.err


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
def test_every_rank_starts_from_the_current_state_and_rank_0_speaks(lab):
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


def test_data_that_is_only_read_is_neither_copied_nor_compared():
    import tracemalloc

    import numpy
    from gpusched._features.state.reach import Reach

    from gpusched._features.state.changes import changes_in

    array, items = numpy.ones(10**7), [[i] for i in range(10**5)]
    table = dict.fromkeys(range(10**5))

    def scaled(values):
        values = values.copy()
        values[0] /= 2
        return values

    def objective(trial):
        batch, fold = items[:10], array[trial.indices]
        batch[0] = fold[0] = scaled(items)[0] + scaled(array)[0]
        return len(table) + len(batch)

    tracemalloc.start()
    reach = Reach(objective)
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    assert not any(changes_in(node, node.look(), reach.usage) for node in reach.nodes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - before < 50_000
    assert not any(n.is_exact for n in reach.nodes if id(n.owner) in map(id, (array, items, table)))
    assert {id(array), id(items), id(table)} <= reach.objects.keys() and len(reach.objects) < 30


# A CPU build of torch cannot make a CUDA tensor, so this one only says that it is one.
GPU_TENSORS = """
class Device:
    def __init__(self, kind):
        self.type = kind

class Tensor:
    is_leaf, _version = True, 0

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


def test_gpu_tensors_arrive_on_the_cpu_and_return_only_if_trials_use_them(lab):
    lab.machine(1)
    site = lab.write(GPU_TENSORS, "site-packages/torch.py", prelude="").parent
    run = lab.run(
        f"""
        sys.path.insert(0, {str(site)!r})
        import torch
        data, leaked, devices = None, [], []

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
            optuna.create_study().optimize(objective, trials)
        print(json.dumps([devices, [each.device.type for each in [data, *leaked]]]))
        """,
        *("--seed", 0),
    )
    assert json.loads(run.out) == [[["cuda", 0], ["cuda", 1], ["cuda", ANY]], ["cpu"] * 4]


@pytest.mark.frameworks
@needs("torch")
def test_the_best_torch_model_comes_home(lab):
    run = lab.run(
        """
        import copy, torch

        class Net(torch.nn.Linear):
            pass

        best, best_model, best_weights, losses = 9, None, None, []
        frozen, trained = Net(1, 1), Net(1, 1)

        def objective(trial):
            global best, best_model, best_weights
            model, loss = Net(1, 1), [3, 1, 2][trial.number]
            torch.nn.init.constant_(model.bias, loss)
            torch.nn.init.constant_(trained.bias, loss)
            losses.append(frozen.eval()(torch.ones(1)))
            if loss < best:
                best, best_model, best_weights = loss, model, copy.deepcopy(model.state_dict())
            return loss

        optuna.create_study().optimize(objective, 3)
        print(type(best_model) is Net, best_model.bias.item(), best_weights["bias"].item(), len(losses))
        """,
        *("--cpu-slots", 2),
    )
    assert run.out.split() == ["True", "1.0", "1.0", "3"]
    assert named_in_warnings(run) == ["trained"]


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


def test_a_large_value_is_pickled_once_for_later_trials_and_only_if_they_read_it(lab):
    run = lab.run(
        """
        class Large:
            def __init__(self, name):
                self.name, self.data = name, bytes(2**21)

            def __getstate__(self):
                print("pickled", self.name)  # a trial's own output goes to its log
                return self.__dict__

            def __setstate__(self, state):
                self.__dict__.update(state)
                if "GPUSCHED_TRIAL" in os.environ:
                    print("loaded", self.name)

        cache, kept, model = {}, [], None

        def objective(trial):
            global model
            model = Large("a model")
            if "data" not in cache:
                cache["data"] = Large("data")
            kept.append(Large("one to keep"))
            return len(cache["data"].data + model.data)

        optuna.create_study().optimize(objective, 3)
        print(len(kept), model.name)
        """,
        *("--cpu-slots", 1),
    )
    assert sorted(run.out.splitlines()) == [
        "3 a model",
        *("pickled a model", "pickled data", "pickled one to keep"),
    ]
    assert [lab.log(number, "output.log").count("loaded") for number in range(3)] == [0, 1, 1]


@pytest.mark.frameworks
@needs("torch", "sklearn")
def test_the_example_ends_with_its_best_model(lab):
    options = "--cpu-slots", 3, "--trials", 6, "--private", "best.pt"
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
    assert "got 2 0 True" in program.out
