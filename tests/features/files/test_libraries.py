"""The real libraries' checkpoints, saved to one path by trials side by side."""

import sys
import textwrap

import pytest
from lab import PRELUDE, needs
from test_sharing import HARNESS

pytestmark = pytest.mark.frameworks

SEARCH = """
study = optuna.create_study()
study.optimize(objective, n_trials=3)
print("RESULT", [trial.value for trial in study.trials], last())
"""
COMMAND = """
from types import SimpleNamespace
print("loss:", objective(SimpleNamespace(number=int(sys.argv[1]))))
"""


@pytest.fixture(params=["script", "without ptrace", "sweep"])
def check(request, lab):
    """Each trial must return its number, as read from its checkpoint."""

    def as_script(source):
        is_forbidden = request.param == "without ptrace"
        options = "--cpu-slots", 2, "--shared", "here-0", "--shared", "here-1"  # for `meet`
        start = HARNESS + "forbid('ptrace')\n" * is_forbidden
        job = lab.run(start + textwrap.dedent(source) + SEARCH, *options)
        assert "RESULT [0.0, 1.0, 2.0] 2.0" in job.out, job.err
        assert ("its own version" in job.err) != is_forbidden
        assert job.err.count("one at a time") == is_forbidden

    def as_command(source):
        lab.write(textwrap.dedent(source) + COMMAND, "train.py", PRELUDE)
        options = "--cpu-slots", 2, "--metric", "loss", "--direction", "min", "--sampler", "grid"
        job = lab.cli(
            "sweep", "-p", "x=int(0,1)", *options, "--", sys.executable, "train.py", "{x}"
        )
        assert sorted((t["params"]["x"], t["values"]) for t in lab.trials()) == [(0, [0]), (1, [1])]
        assert "its own version" in job.err and "one at a time" not in job.err

    return as_command if request.param == "sweep" else as_script


@needs("torch", "safetensors")
def test_torch_and_safetensors(check):
    source = """
    import torch, safetensors.torch

    def last():
        assert safetensors.torch.load_file("best.safetensors")["w"] == torch.load("best.pt")["w"]
        return float(torch.load("best.pt")["w"])

    def objective(trial):
        meet(trial, 2)
        own = {"w": torch.tensor([trial.number])}
        torch.save(own, "best.pt")
        safetensors.torch.save_file(own, "best.safetensors")
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
        return last()
    """
    check(source)


@needs("lightning")
def test_lightnings_model_checkpoint(check):
    source = """
    import lightning, torch
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, number):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor(float(number)))

        def training_step(self, batch):
            return self.w * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def last():
        return float(torch.load("checkpoints/best.ckpt")["state_dict"]["w"])

    def objective(trial):
        meet(trial, 2)
        saving = ModelCheckpoint("checkpoints", "best", enable_version_counter=False)
        trainer = lightning.Trainer(max_epochs=2, callbacks=[saving], enable_progress_bar=False)
        trainer.fit(Model(trial.number), torch.utils.data.DataLoader(range(2)))
        return last()
    """
    check(source)


@needs("keras", "torch", "h5py")
def test_keras_weights(lab, check):
    lab.env["KERAS_BACKEND"] = "torch"
    source = """
    import keras

    def model(number):
        start = keras.initializers.Constant(number)
        return keras.Sequential([keras.Input([1]), keras.layers.Dense(1, bias_initializer=start)])

    def last():
        (loaded := model(-1)).load_weights("best.weights.h5")
        return float(loaded.get_weights()[1][0])

    def objective(trial):
        meet(trial, 2)
        model(trial.number).save_weights("best.weights.h5")
        return last()
    """
    check(source)


@needs("transformers", "accelerate", "safetensors")
def test_transformers_output_dir(check):
    source = """
    import safetensors.torch, torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self, number):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor([float(number)]))

        def forward(self, x):
            return {"loss": self.w.sum() * 0}

    def last():
        return float(safetensors.torch.load_file("out/checkpoint-2/model.safetensors")["w"])

    def objective(trial):
        meet(trial, 2)
        options = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = TrainingArguments("out", max_steps=3, save_steps=1, **options)
        Trainer(Model(trial.number), arguments, train_dataset=[{"x": 0}] * 8).train()
        return last()
    """
    check(source)
