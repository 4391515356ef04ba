"""The real libraries' checkpoints, saved to one path by trials side by side."""

import pytest
from lab import needs

pytestmark = pytest.mark.frameworks


def run_three_trials(lab, source):
    """Each trial must return its number, as read from its checkpoint. So must `last()`, for 2."""
    source += """
    study = optuna.create_study()
    study.optimize(objective, n_trials=3)
    print("RESULT", [trial.value for trial in study.trials], last())
    """
    job = lab.run(source, "--cpu-slots", 2)
    assert "RESULT [0.0, 1.0, 2.0] 2.0" in job.out, job.err
    assert "its own version" in job.err and "one at a time" not in job.err


@needs("torch", "safetensors")
def test_torch_and_safetensors(lab):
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
    run_three_trials(lab, source)


@needs("lightning")
def test_lightnings_model_checkpoint(lab):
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
    run_three_trials(lab, source)


@needs("keras", "torch", "h5py")
def test_keras_weights(lab):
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
    run_three_trials(lab, source)


@needs("transformers", "accelerate", "safetensors")
def test_transformers_output_dir(lab):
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
    run_three_trials(lab, source)
