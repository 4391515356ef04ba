"""After `gpusched.optimize`, the caller's process is as it was before."""

import json

import pytest
from kernel import Kernel
from lab import PRELUDE, needs

FACTS = """
import builtins, gc, importlib.machinery, io, logging, resource, threading, types, warnings
import psutil

hooks, add_hook = [], sys.addaudithook
sys.addaudithook = lambda hook: (hooks.append(hook), add_hook(hook))
study = optuna.create_study(storage=os.environ.get("STORAGE"))
owners = [builtins, os, os.path, io, sys, signal, subprocess, threading, time, logging, warnings]
owners += [importlib.machinery.SourceFileLoader, subprocess.Popen, type(os.environ), optuna]
owners += [optuna.Study, optuna.Trial, optuna.storages.RDBStorage, optuna.storages.InMemoryStorage]
owners += [study, study.sampler, study.pruner]

def identity(value):  # IPython binds its `input` and `sys.excepthook` anew all the time.
    return id(value.__func__ if type(value) is types.MethodType else value)

def facts():
    status = Path("/proc/self/status").read_text().splitlines()
    wakeup = signal.set_wakeup_fd(-1)
    return {
        "objects": {
            f"{getattr(owner, '__name__', type(owner).__name__)}.{name}": identity(value)
            for owner in owners
            for name, value in vars(owner).items()
            if callable(value)
        },
        "classes": [id(type(each)) for each in (os.environ, study, study._storage, sys.stdout)],
        "storage": id(study._storage),
        "streams": [id(sys.stdout), id(sys.stderr), sorted(vars(sys.stdout))],
        "imports": [sys.path[:], [*map(id, sys.meta_path)], [*map(id, sys.path_hooks)]],
        "environment": dict(os.environ),
        "signals": [repr(signal.getsignal(number)) for number in signal.valid_signals()] + [wakeup],
        "tracing": [len(hooks), repr(sys.gettrace()), repr(sys.getprofile()), gc.isenabled()],
        "kernel": [line for line in status if line.startswith(("Seccomp", "NoNew", "Tracer", "Umask"))],
        "limit": resource.getrlimit(resource.RLIMIT_NOFILE),
        "threads": [thread.name for thread in threading.enumerate()],
        "children": [child.cmdline() for child in psutil.Process().children()],
        "log level": optuna.logging.get_verbosity(),
    }

losses = []

def objective(trial):
    losses.append(trial.number)
    Path("model").write_text(str(trial.number))  # a clash, which has the files redirected
    os.system("echo done > own-$$")
    print("loss:", trial.number)
    return trial.suggest_float("x", 0, 1)
"""
SEARCH = """
before = facts()
options = json.loads(sys.argv[1]) | {"callbacks": [lambda *_: Path("model").exists()]}
gpusched.optimize(study, objective, 3, cpu_slots=2, **options)
print(json.dumps([before, facts()]))
"""
SOURCE = FACTS + SEARCH
WITH_TORCH = """
import torch, torch.distributed
from torch.serialization import _open_zipfile_writer_file

owners += [torch, torch.cuda, torch.serialization, torch.distributed, torch.distributed.TCPStore]
owners += [torch.Tensor, torch.nn.Module, _open_zipfile_writer_file]
models, plain_objective = [], objective

def objective(trial):
    models.append(torch.nn.Linear(2, 1))
    torch.save(models[-1].state_dict(), "model.pt")
    return plain_objective(trial)
"""


def test_by_default(lab):
    before, after = json.loads(lab.python(SOURCE, "{}").out)
    assert after == before


@pytest.mark.slow
def test_with_the_options_that_patch_most_and_a_notebooks_start_method(lab):
    options = {"private": ["model"], "early_stop": "loss:min", "start_method": "forkserver"}
    job = lab.python(SOURCE, json.dumps(options), env={"STORAGE": "sqlite:///study.db"})
    before, after = json.loads(job.out)
    assert after == before


@pytest.mark.frameworks
@needs("torch")
def test_with_torch(lab):
    job = lab.python(FACTS + WITH_TORCH + SEARCH, json.dumps({"early_stop": "loss:min"}))
    before, after = json.loads(job.out)
    assert after == before


@pytest.mark.frameworks
@needs("torch", "ipykernel")
def test_with_torch_in_a_kernel(lab):
    kernel = Kernel(lab)
    try:
        kernel.run(PRELUDE + FACTS + WITH_TORCH)
        kernel.run(
            "before = facts()\n"
            "gpusched.optimize(study, objective, 3, cpu_slots=2, early_stop='loss:min')\n"
            "Path('facts').write_text(json.dumps([before, facts()]))"
        )
    finally:
        kernel.close()
    before, after = json.loads((lab.path / "facts").read_text())
    assert after == before
