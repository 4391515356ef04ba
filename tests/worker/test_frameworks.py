"""Real frameworks, in real trials."""

import json

import pytest
from lab import ROOT, needs

pytestmark = pytest.mark.frameworks


EXAMPLES = [
    pytest.param("digits_torch", marks=needs("torch", "sklearn")),
    pytest.param("digits_keras", marks=needs("tensorflow", "sklearn")),
]


def check_digits(trials):
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    assert max(trial.value for trial in trials) > 0.85


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_digits_examples_learn_and_prune_from_the_command_line(lab, example):
    """One at a time, this seed draws three good trials and then one that hardly learns."""
    lab.machine(2)
    lab.cli("run", ROOT / "examples" / f"{example}.py", "--gpus", 1, "--trials", 4, "--seed", 557)
    check_digits(lab.study().trials)


# Two good trials, then one that cannot learn and must be pruned.
DIGITS = """
import asyncio
sys.path.insert(0, {examples!r})
from {example} import objective

def new_study():
    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(0.5, None, 2))
    study.enqueue_trial({{"width": 128, "lr": 0.02}})
    study.enqueue_trial({{"width": 16, "lr": 1e-4}})
    return study

def check(study):
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert study.best_value > 0.85
"""


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_digits_examples_run_from_the_library(lab, example):
    lab.machine(2)
    calls = """
gpusched.optimize(study := new_study(), objective, 2, gpus=2)
check(study)
asyncio.run(gpusched.optimize_async(study := new_study(), objective, 2, gpus=2))
check(study)
"""
    job = lab.python(DIGITS.format(examples=str(ROOT / "examples"), example=example) + calls)
    assert job.err.count("start method: fork)") == 2


NOTEBOOK = """
import nbclient, nbformat
cells = [nbformat.v4.new_code_cell(source) for source in json.loads(Path("cells.json").read_text())]
nbclient.execute(nbformat.v4.new_notebook(cells=cells), kernel_name="python3", timeout=200)
"""


def run_cells(lab, *cells):
    (lab.path / "cells.json").write_text(json.dumps(["import sys, optuna, gpusched", *cells]))
    lab.python(NOTEBOOK)


@needs("nbclient", "ipykernel")
@pytest.mark.parametrize("example", EXAMPLES)
def test_the_digits_examples_run_from_a_jupyter_cell(lab, example):
    lab.machine(2)
    setup = DIGITS.format(examples=str(ROOT / "examples"), example=example)
    run_cells(
        lab, setup, "gpusched.optimize(study := new_study(), objective, 2, gpus=2)", "check(study)"
    )


@needs("nbclient", "ipykernel")
def test_redefining_a_cell_changes_the_next_run(lab):
    cell = "class Model:\n    size = {}\n\ndef objective(trial):\n    return 6 / Model().size"
    run_cells(
        lab,
        "study = optuna.create_study()",
        cell.format(2),
        "gpusched.optimize(study, objective, 1, cpu_slots=1)",
        cell.format(3),
        "await gpusched.optimize_async(study, objective, 1, cpu_slots=1)",
        cell.format(0),
        "gpusched.optimize(study, objective, 1, cpu_slots=1, catch=ArithmeticError)",
        "assert [trial.value for trial in study.trials] == [3, 2, None]",
    )
    assert "return 6 / Model().size" in lab.log(2)


@needs("torch")
def test_torch_used_at_top_level_neither_hangs_nor_loses_its_settings(lab, method):
    source = """
    import torch
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.deterministic = True
    torch.set_num_threads(3)
    big = torch.ones(600, 600, requires_grad=True)
    (big @ big).sum().backward()
    rows = big.detach()[:4]

    def objective(trial):
        assert torch.ones(1).dtype == torch.float64 and torch.backends.cudnn.deterministic
        assert (torch.get_float32_matmul_precision(), torch.get_num_threads()) == ("medium", 3)
        loss = (big @ big).mean()
        loss.backward()
        loader = torch.utils.data.DataLoader(rows, num_workers=2)
        trial.set_user_attr("drawn", torch.rand(()))
        trial.report(loss, 0)
        return loss + sum(row.sum() for row in loader)
    """
    asked = "auto" if method == "fork" else method
    job = lab.run(source, "--cpu-slots", 2, "--trials", 2, "--start-method", asked)
    assert f"start method: {method})" in job.err
    trials = lab.study().trials
    assert [trial.value for trial in trials] == [3000, 3000]
    assert len({float(trial.user_attrs["drawn"]) for trial in trials}) == 2


@needs("torch")
def test_a_framework_that_only_trials_import_stays_out_of_the_scheduler(lab):
    lab.machine(2)
    source = """
    def objective(trial):
        import torch
        trial.set_user_attr("facts", {"cuda": torch.tensor(torch.version.cuda is not None)})
        return torch.rand(())

    study = optuna.create_study()
    study.optimize(objective, 4)
    assert "torch" not in sys.modules and len({trial.value for trial in study.trials}) == 4
    print(study.trials[0].user_attrs["facts"]["cuda"])
    """
    job = lab.run(source)
    assert ("is a CPU-only build" in job.err) == (job.out == "False\n")


@needs("torch")
def test_compiled_functions_and_a_started_loader_reach_a_new_interpreter(lab):
    source = """
    import torch
    loader = torch.utils.data.DataLoader(torch.ones(4), num_workers=1, persistent_workers=True)
    next(iter(loader))
    model = torch.compile(torch.nn.Identity(), backend="eager")

    @torch.compile(backend="eager")
    def double(row):
        return 2 * row if torch.compiler.is_compiling() else row

    @torch.compiler.disable
    def total(rows):
        return sum(rows)

    def objective(trial):
        return total([double(model(row)) for row in loader])
    """
    assert "start method: forkserver" in lab.run(source, "--cpu-slots", 2, "--trials", 2).err
    assert [trial.value for trial in lab.study().trials] == [8, 8]


@needs("torch")
def test_overlapping_trials_each_open_a_process_group(lab):
    source = """
    import torch.distributed as dist

    def objective(trial):
        dist.init_process_group("gloo", rank=0, world_size=1)
        import psutil
        hosts = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        assert hosts == {"127.0.0.1"}, hosts  # loopback.c would give ::ffff:127.0.0.1
        meet(trial, 2)
        return int(os.environ["MASTER_PORT"])
    """
    lab.run(source, "--cpu-slots", 2, "--trials", 2)
    assert len({trial.value for trial in lab.study().trials}) == 2


@needs("tensorflow", "optuna_integration")
def test_tensorflow_used_at_top_level_moves_trials_to_a_forkserver_with_its_settings(lab):
    source = """
    import keras, tensorflow as tf
    from optuna_integration import KerasPruningCallback
    keras.mixed_precision.set_global_policy("float64")
    data = tf.ones((64, 64)) @ tf.ones((64, 64))

    def objective(trial):
        model = keras.Sequential([keras.layers.Dense(1)])
        assert model.layers[0].compute_dtype == "float64"
        model.compile("sgd", "mse")
        model.fit(data, data[:, 0], callbacks=[KerasPruningCallback(trial, "loss")], verbose=0)

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=-1))
    """
    assert "forkserver, not fork" in lab.run(source, "--cpu-slots", 1, "--trials", 1).err
    assert lab.trials()[0]["state"] == "PRUNED"


BOOSTING = """
import numpy, optuna_integration as hooks
x, y = numpy.arange(200.0).reshape(100, 2), numpy.arange(100.0)
"""
PRUNING_CALLBACKS = {
    "xgboost": """
import xgboost
data = xgboost.DMatrix(x, y)
def objective(trial):
    callback = hooks.XGBoostPruningCallback(trial, "valid-rmse")
    xgboost.train({}, data, evals=[(data, "valid")], callbacks=[callback])
""",
    "lightgbm": """
import lightgbm
def objective(trial):
    data, callback = lightgbm.Dataset(x, y), hooks.LightGBMPruningCallback(trial, "l2")
    lightgbm.train({"metric": "l2"}, data, valid_sets=[lightgbm.Dataset(x, y)], callbacks=[callback])
""",
    "lightning": """
import lightning, torch
class Model(lightning.LightningModule):
    def training_step(self, batch, index):
        return None
    def validation_step(self, batch, index):
        self.log("loss", 1.0, batch_size=1)
    def configure_optimizers(self):
        return None
def objective(trial):
    callback = hooks.PyTorchLightningPruningCallback(trial, "loss")
    trainer = lightning.Trainer(max_epochs=2, callbacks=[callback], logger=False)
    trainer.fit(Model(), *[torch.utils.data.DataLoader(x[:2])] * 2)
""",
}


@pytest.mark.parametrize(
    "library", [pytest.param(n, marks=needs(n, "optuna_integration")) for n in PRUNING_CALLBACKS]
)
def test_the_integrations_pruning_callbacks_prune(lab, library):
    study = "study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=-1))"
    lab.run(BOOSTING + PRUNING_CALLBACKS[library] + study, "--cpu-slots", 1, "--trials", 1)
    assert [(trial["state"], trial["step"]) for trial in lab.trials()] == [("PRUNED", 0)]


@needs("lightgbm", "optuna_integration")
def test_lightgbms_tuner_keeps_its_best_booster(lab):
    source = """
import lightgbm, optuna_integration.lightgbm as tuning
data = lightgbm.Dataset(x, y)
settings = {"metric": "l2", "verbosity": -1, "num_threads": 1}
print(tuning.train(settings, data, num_boost_round=1, valid_sets=[data]).num_trees())
"""
    job = lab.run(BOOSTING + source, "--cpu-slots", 1)
    assert job.out.endswith("1\n") and "not on the pool" in job.err


def check_parallel(lab):
    """Trials that `meet` can only end by overlapping, so it remains to show that none ran twice."""
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 2
    assert (lab.folder / "events.jsonl").read_text().count('"type":"AttemptStarted"') == 2


@needs("sklearn", "optuna_integration")
def test_optuna_search_cv_stays_parallel(lab):
    source = """
    from types import SimpleNamespace
    from optuna_integration import OptunaSearchCV
    from sklearn.datasets import load_iris
    from sklearn.svm import SVC

    def score(model, x, y):
        meet(SimpleNamespace(number=os.getpid()), 2)
        return model.score(x, y)

    space = {"C": optuna.distributions.FloatDistribution(0.1, 10)}
    search = OptunaSearchCV(SVC(), space, n_trials=2, cv=2, scoring=score)
    print(search.fit(*load_iris(return_X_y=True)).best_estimator_.C)
    """
    job = lab.run(source, "--cpu-slots", 2)
    check_parallel(lab)
    assert float(job.out) == lab.study().best_params["C"]


@needs("transformers", "accelerate")
def test_transformers_hyperparameter_search_stays_parallel(lab):
    source = """
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    def space(trial):
        meet(trial, 2)
        return {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)}

    data = [{"x": [1.0], "labels": [2.0]}] * 8
    arguments = TrainingArguments("out", max_steps=2, save_steps=1, use_cpu=True, report_to=[])
    trainer = Trainer(
        model_init=lambda: Model(1, 1), args=arguments, train_dataset=data, eval_dataset=data
    )
    print(trainer.hyperparameter_search(space, n_trials=2, backend="optuna").run_id)
    """
    job = lab.run(source, "--cpu-slots", 2)
    check_parallel(lab)
    assert job.out.splitlines()[-1] == str(lab.study().best_trial.number)
    assert len(list(lab.path.glob("out/run-*/checkpoint-2"))) == 2


@needs("absl")
def test_absl_flags_reach_trials_and_its_exit_is_explained(lab, method):
    source = """
    from absl import app, flags
    SIZE = flags.DEFINE_integer("size", 1, "")

    def objective(trial):
        if trial.number:
            app.run(lambda _: None)
        return SIZE.value + flags.FLAGS.size

    app.run(lambda _: optuna.create_study().optimize(objective, 2))
    """
    job = lab.run(source, "--cpu-slots", 1, "--start-method", method, "--", "--size=4")
    assert lab.study().best_value == 8
    assert "[exit]: sys.exit(" in job.err and "study.py:" in job.err and "absl/app.py" in job.err


@needs("hydra")
def test_a_hydra_script_runs(lab, method):
    lab.write("size: 1\nfolder: ${hydra:job.name}\n", "config.yaml", prelude="")
    source = """
    import hydra

    @hydra.main(config_path=".", config_name="config", version_base=None)
    def main(config):
        optuna.create_study().optimize(lambda trial: config.size + len(config.folder), 1)

    main()
    """
    lab.run(source, "--cpu-slots", 1, "--start-method", method, "--", "size=4")
    assert lab.study().best_value == 4 + len("study")


@needs("torch")
@pytest.mark.parametrize(("first", "loaded"), [("pass", True), ("os.environ['A'] = '1'", False)])
def test_what_an_optimizer_imports_is_loaded_before_the_first_trial(lab, first, loaded):
    """Unless the objective may set a variable that those modules read."""
    source = f"""
    import torch

    def objective(trial):
        {first}
        was_loaded = "torch._dynamo" in sys.modules
        torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
        return was_loaded
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 1)
    assert lab.study().best_value == loaded
