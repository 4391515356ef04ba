"""What a script did or learnt about GPUs before its search does not mislead a trial."""

import json
import re

import pytest
from lab import needs

from gpusched._api.before_search import chooses_gpus_itself
from gpusched._worker.environ import stays_within

SEES = """
from fake_gpu import visible
{first}
before = visible()

def objective(trial):
    trial.set_user_attr("sees", visible())
    meet(trial, {together})
    return len(before)

study = optuna.create_study()
study.optimize(objective, {together})
used = sorted(uuid for trial in study.trials for uuid in trial.user_attrs["sees"])
print(json.dumps([before, used, visible(), os.environ.get("CUDA_VISIBLE_DEVICES")]))
"""
SETS = "os.environ['CUDA_VISIBLE_DEVICES'] = '1,3'"


@pytest.mark.parametrize(
    ("first", "options", "before", "used", "after"),
    [
        ("", ["--gpus", "2,3"], [2], [2, 3], None),
        ("", ["--gpus-per-trial", 2], [0, 1], [0, 1, 2, 3], None),
        ("", ["--cpu-slots", 2], [], [], None),
        (SETS, ["--cpu-slots", 2], [], [], "1,3"),
        (SETS, [], [1], [1, 3], "1,3"),
        ("os.environ.setdefault('CUDA_VISIBLE_DEVICES', '1,3')", [], [1], [1, 3], "1,3"),
        (f"if not os.getenv('CUDA_VISIBLE_DEVICES'): {SETS}", [], [1], [1, 3], "1,3"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'", ["--per-gpu", 2], [0], [0, 0], "0"),
        ("from unittest import mock\nwith mock.patch.dict(os.environ): pass", ["--gpus", "2,3"], [2], [2, 3], None),
    ],
)  # fmt: skip
def test_a_script_sees_one_trials_gpus_until_its_search(lab, first, options, before, used, after):
    uuids = [gpu.uuid for gpu in lab.machine(4)]
    job = lab.run(SEES.format(first=first, together=2), *options)
    afterwards = map(int, (after or "0,1,2,3").split(","))
    expected = [[uuids[n] for n in before], sorted(uuids[n] for n in used)]
    assert json.loads(job.out) == [*expected, [uuids[n] for n in afterwards], after]


def test_a_script_can_be_shown_all_gpus(lab):
    lab.machine(4)
    job = lab.run(SEES.format(first="", together=1), env={"GPUSCHED_SHOW_ALL_GPUS": "1"})
    assert [*map(len, json.loads(job.out)[:2])] == [4, 1]


def test_no_library_is_loaded_before_the_script_can_set_its_variables(lab):
    lab.machine(2)
    lab.write(
        "import sys\nassert not {'numpy', 'optuna'} & {*sys.modules}\nobjective = id", prelude=""
    )
    lab.cli("run", "study.py", "--trials", 1)


def test_a_replay_sees_as_many_gpus_as_its_trial_did(lab):
    lab.machine(4)
    lab.run(SEES.format(first=SETS, together=1))
    assert "Trial 0 finished: 1\n" in lab.cli("replay", 0).err


def test_the_script_takes_memory_on_demand_unless_the_user_says_otherwise(lab):
    lab.machine(1)
    source = """
    def growth():
        return [os.getenv("TF_FORCE_GPU_ALLOW_GROWTH"), os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE")]

    def objective(trial):
        trial.set_user_attr("growth", growth())
        return 0

    seen, study = [growth()], optuna.create_study()
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".5"
    for per_gpu in (1, 2, 1):
        seen.append(growth())
        gpusched.optimize(study, objective, 1, per_gpu=per_gpu)
    print(json.dumps([seen, [trial.user_attrs["growth"] for trial in study.trials]]))
    """
    script, trials = json.loads(lab.run(source).out)
    assert script == [["true", "false"], *[["true", None]] * 3]
    assert trials == [[None, None], ["true", None], [None, None]]
    script, trials = json.loads(lab.run(source, env={"TF_FORCE_GPU_ALLOW_GROWTH": "false"}).out)
    assert {growth[0] for growth in script + trials} == {"false"}


SEARCHES = """
sys.modules["jax"] = type(sys)("jax")  # a library that can count GPUs
for search in range(3):
    print("search", search, file=sys.stderr)
    gpusched.optimize(optuna.create_study(), lambda trial: 0, 1)
"""


def warnings_in(job):
    return [line for line in job.err.splitlines() if line.startswith("Warning")]


@pytest.mark.slow
def test_a_script_that_saw_other_gpus_than_a_trial_has_is_told_so_once(lab):
    lab.machine(4)
    fact = "The script saw 4 GPUs, and a trial has 1."
    for job, counts in (lab.run(SEARCHES), [0, 1, 0]), (lab.python(SEARCHES), [1, 0, 0]):
        assert [part.count(fact) for part in re.split(r"search \d\n", job.err)[1:]] == counts
    assert "script saw" not in lab.python(SEARCHES, env={"CUDA_VISIBLE_DEVICES": "2"}).err


@pytest.mark.parametrize(
    ("source", "flags", "chooses"),
    [
        ("gpusched.optimize(study, f, gpus=torch.cuda.device_count())", {}, True),
        ("gpusched.optimize(study, f, gpus=4)", {}, False),
        ("gpusched.start(study, f, gpus_per_trial=2)", {}, True),
        ("gpusched.start(study, f, gpus_per_trial=2)", {"gpus_per_trial": "1"}, False),
    ],
)
def test_a_script_that_chooses_gpus_itself_is_shown_all(source, flags, chooses):
    assert chooses_gpus_itself(source.encode(), flags) is chooses


@pytest.mark.parametrize(
    ("value", "stays"),
    [("3", True), ("3, 2", True), ("", True), ("-1", True), ("0", False), (None, False)],
)
def test_a_trial_may_hide_its_own_gpus(value, stays):
    assert stays_within(value, "2,3") is stays


def test_a_trial_that_sets_the_mask_stays_on_its_gpu_and_is_named(lab, method):
    gpus = lab.machine(2)
    lab.write("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'", "late.py", prelude="")
    source = """
    import ctypes, fake_gpu
    from unittest import mock

    def objective(trial):
        import late
        os.putenv("CUDA_VISIBLE_DEVICES", "0,1")
        del os.environ["CUDA_VISIBLE_DEVICES"]
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            assert not fake_gpu.visible()
        child = subprocess.getoutput("echo $CUDA_VISIBLE_DEVICES")
        trial.set_user_attr("on", [*fake_gpu.visible(), child])
        ctypes.CDLL(None).setenv(b"CUDA_VISIBLE_DEVICES", b"0", 1)
        return 0
    """
    job = lab.run(source, "--gpus", "1,", "--trials", 2, "--start-method", method)
    assert [trial.user_attrs["on"] for trial in lab.study().trials] == [[gpus[1].uuid, "1"]] * 2
    late, put, removed, native = warnings_in(job)
    assert "late.py:2" in late and "--gpus" in late and "=0,1" in put
    assert "removes" in removed and "without os.environ" in native


def test_a_trial_cannot_change_the_order_that_its_gpus_number_depends_on(lab):
    lab.machine(2)
    source = """
    def objective(trial):
        os.environ["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"
        trial.set_user_attr("order", subprocess.getoutput("echo $CUDA_DEVICE_ORDER"))
        return 0
    """
    job = lab.run(source, "--gpus", "1,", "--trials", 1, "--gpu-ids", "index")
    assert lab.study().trials[0].user_attrs["order"] == "PCI_BUS_ID"
    (warning,) = warnings_in(job)
    assert "sets CUDA_DEVICE_ORDER=FASTEST_FIRST" in warning and "ignored" in warning


# As a CUDA build of PyTorch counts them.
TRAINING_ARGUMENTS = """
import fake_gpu, torch, transformers
torch.cuda.device_count = lambda: len(fake_gpu.visible())
args = transformers.TrainingArguments("out", per_device_train_batch_size=8)

def objective(trial):
    return args.train_batch_size
"""


@pytest.mark.frameworks
@needs("transformers", "accelerate")
def test_training_arguments_give_the_batch_of_a_trials_gpus(lab, method):
    lab.machine(4)
    lab.run(TRAINING_ARGUMENTS, "--trials", 1, "--start-method", method)
    assert lab.study().best_value == 8
    calls = f"""
for options in [dict(gpus=4), dict(gpus_per_trial=2), dict(cpu_slots=1)]:
    gpusched.optimize(study := optuna.create_study(), objective, 1, start_method={method!r}, **options)
    print(study.best_value)
print(args.train_batch_size)
"""
    assert lab.python(TRAINING_ARGUMENTS + calls).out.split() == ["8.0", "16.0", "8.0", "32"]


@pytest.mark.frameworks
@needs("transformers", "accelerate")
def test_training_arguments_find_the_ranks_of_a_trial(lab):
    lab.machine(2)
    source = """
    import transformers
    args = transformers.TrainingArguments("out", use_cpu=True)

    def objective(trial):
        return args.device and args.world_size
    """
    flags = "--trials", 1, "--gpus-per-trial", 2, "--ddp"
    assert "train alone" not in lab.run(source, *flags).err
    assert lab.study().best_value == 2
    early = "import accelerate\naccelerate.Accelerator()\ndef objective(trial): return 0"
    assert "train alone" in lab.run(early, *flags).err


@pytest.mark.frameworks
@needs("lightning")
@pytest.mark.parametrize("trainer", ["new_trainer()", "made"])
def test_lightning_starts_its_own_ranks_in_a_slurm_job_of_one_task(lab, trainer):
    lab.machine(2)
    source = f"""
    import lightning, torch

    class Model(lightning.LightningModule):
        def training_step(self, batch, index):
            self.ranks = self.all_gather(torch.ones(())).numel()
            return self.weight.sum()
        def configure_optimizers(self):
            return None

    def new_trainer():
        return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)

    made = new_trainer()

    def objective(trial):
        model = Model()
        model.weight = torch.nn.Parameter(torch.ones(1))
        {trainer}.fit(model, torch.utils.data.DataLoader([1.0, 2.0]))
        return model.ranks
    """
    slurm = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")}
    lab.run(source, "--trials", 1, "--gpus-per-trial", 2, env=slurm | {"SLURM_NTASKS": "1"})
    assert lab.study().best_value == 2
