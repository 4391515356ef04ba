"""Each library's own logging, with nothing printed, for `--early-stop` and for `--metric`."""

import sys

import pytest
from lab import needs

pytestmark = pytest.mark.frameworks

# Each trains for 3 epochs on y = x, and returns the metric's value after each.
LIGHTNING = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self, start):
        super().__init__()
        self.weight, self.losses = torch.nn.Parameter(torch.tensor(start)), []
    def training_step(self, x):
        self.log("train_loss", loss := ((self.weight * x - x) ** 2).mean())
        return loss
    def validation_step(self, x):
        self.log("val_loss", ((self.weight * x - x) ** 2).mean())
    def on_train_epoch_end(self):
        self.losses.append(self.trainer.callback_metrics["val_loss"].item())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

def train(start):
    data, model = torch.utils.data.DataLoader(torch.arange(4.0), 2), Model(start)
    lightning.Trainer(max_epochs=3, enable_progress_bar=False, enable_checkpointing=False, logger=False).fit(model, data, data)
    return model.losses
"""
KERAS = """
import os
os.environ["KERAS_BACKEND"] = "torch"
import keras, numpy

def train(start):
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(start))])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    x = numpy.arange(4.0)[:, None]
    return model.fit(x, x, epochs=3, validation_data=(x, x), verbose=0).history["val_loss"]
"""
TRANSFORMERS = """
import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

class Model(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(start))
    def forward(self, labels):
        return {"loss": ((self.weight * labels - labels) ** 2).mean()}

def train(start):
    data = [{"labels": float(x)} for x in range(4)]
    arguments = TrainingArguments("out", num_train_epochs=3, learning_rate=0.1, eval_strategy="epoch",
                                  save_strategy="no", disable_tqdm=True, report_to=[], use_cpu=True)
    trainer = Trainer(Model(start), arguments, train_dataset=data, eval_dataset=data)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
"""
TENSORBOARD = """
import sys, torch
sys.modules["tensorflow"] = None  # TensorBoard would load it, which takes long
from torch.utils.tensorboard import SummaryWriter

def train(start):
    with SummaryWriter("board") as writer:
        for step in range(3):
            writer.add_scalar("Loss/val", torch.tensor(start / 2**step), global_step=step)
    return [start / 2**step for step in range(3)]
"""
LIBRARIES = [
    pytest.param(LIGHTNING, "val_loss", id="lightning", marks=needs("lightning")),
    pytest.param(KERAS, "val_loss", id="keras", marks=needs("keras", "torch")),
    pytest.param(TRANSFORMERS, "eval_loss", id="transformers", marks=needs("transformers")),
    pytest.param(TENSORBOARD, "Loss/val", id="tensorboard", marks=needs("torch", "tensorboard")),
]


@pytest.mark.parametrize(("source", "name"), LIBRARIES)
def test_early_stopping_follows_what_a_library_logs(lab, source, name):
    objective = """
def objective(trial):
    try:
        trial.set_user_attr("curve", curve := train([3.0, 9.0][trial.number]))
    finally:
        trial.set_user_attr("cleaned up", True)
    return curve[-1]
"""
    job = lab.run(source + objective, "--cpu-slots", 1, "--trials", 2, "--early-stop", name)
    good, hopeless = lab.study().trials
    assert list(good.intermediate_values.values()) == good.user_attrs["curve"]
    assert hopeless.state.name == "PRUNED" and hopeless.user_attrs == {"cleaned up": True}
    assert list(hopeless.intermediate_values.values()) == [hopeless.value]
    assert f"follows {name} as it is logged by" in job.err


@pytest.mark.parametrize(("source", "name"), LIBRARIES)
def test_metric_reads_what_a_library_logs(lab, source, name):
    lab.write(source + "Path('curve').write_text(' '.join(map(repr, train(3.0))))", "train.py")
    options = "--cpu-slots", 1, "--trials", 1, "-p", "x=uniform(0,1)", "--direction", "min"
    lab.cli("sweep", *options, "--metric", name, "--", sys.executable, "train.py")
    (trial,), curve = lab.study().trials, (lab.path / "curve").read_text().split()
    assert list(trial.intermediate_values.values()) == list(map(float, curve))
    assert trial.value == float(curve[-1])
