"""What only real hardware can show. These skip elsewhere; `nox -s gpu` runs them."""

import os

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]

TORCH = """
import torch

def objective(trial):
    here = gpusched.current()
    ones = torch.ones(64, 64, device=here.device)
    assert torch.cuda.device_count() == len(here.gpus) == 1
    assert here.gpus[0].endswith(str(torch.cuda.get_device_properties(0).uuid))
    return (ones @ ones).mean()
"""


@pytest.fixture
def lab(lab):
    lab.env |= {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    return lab


@pytest.mark.parametrize(
    ("top_level", "method"),
    [
        ("", "fork"),
        ("import torch; torch.cuda.is_available()", "fork"),
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "forkserver"),
        (
            "import torch; torch.ones(2, device='cuda', requires_grad=True).sum().backward()",
            "forkserver",
        ),
    ],
)
def test_a_torch_trial_computes_on_the_gpu_it_was_given(lab, top_level, method):
    pytest.importorskip("torch")
    job = lab.run(top_level + TORCH, "--trials", 4)
    assert f"start method: {method})" in job.err
    assert [trial["values"] for trial in lab.trials()] == [[64]] * 4


def test_a_tensorflow_trial_computes_on_the_gpu_it_was_given(lab):
    if not pytest.importorskip("tensorflow").test.is_built_with_cuda():
        pytest.skip("needs a CUDA build of TensorFlow")
    source = """
    import pynvml, tensorflow as tf

    def objective(trial):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpusched.current().gpus[0])
        free = pynvml.nvmlDeviceGetMemoryInfo(handle).free
        product = tf.ones((8192, 8192)) @ tf.ones((8192, 8192))
        assert product.device.endswith("GPU:0") and len(tf.config.list_physical_devices("GPU")) == 1
        assert pynvml.nvmlDeviceGetMemoryInfo(handle).free < free - 2**28
        return product[0, 0]
    """
    lab.run(source, "--trials", 2)
    assert [trial["values"] for trial in lab.trials()] == [[8192]] * 2


def test_memory_returns_after_completion_timeout_and_crash(lab):
    pytest.importorskip("torch")
    source = """
    import pynvml, torch
    leaked = []

    def objective(trial):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpusched.current().gpus[0])
        trial.set_user_attr("free", pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        leaked.append(torch.ones(2**30, dtype=torch.uint8, device="cuda"))
        if trial.number == 1:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        if trial.number == 2:
            os.abort()
        return 0
    """
    lab.run(source, "--gpus", 1, "--trials", 4, "--trial-timeout", 30, "--grace", 1)
    assert [trial["cause"] for trial in lab.trials()] == [None, "timeout", "signal", None]
    free = [trial.user_attrs["free"] for trial in lab.study().trials]
    assert max(free) - min(free) < 2**28
