"""After `gpusched.optimize`, the caller's process is as it was before."""

import json

import pytest

SOURCE = """
import builtins, gc, importlib.machinery, io, logging, resource, threading, warnings
import psutil

hooks, add_hook = [], sys.addaudithook
sys.addaudithook = lambda hook: (hooks.append(hook), add_hook(hook))
study = optuna.create_study(storage=os.environ.get("STORAGE"))
owners = [builtins, os, os.path, io, sys, signal, subprocess, threading, time, logging, warnings]
owners += [importlib.machinery.SourceFileLoader, subprocess.Popen, type(os.environ), optuna]
owners += [optuna.Study, optuna.Trial, optuna.storages.RDBStorage, optuna.storages.InMemoryStorage]
owners += [study, study.sampler, study.pruner]

def facts():
    status = Path("/proc/self/status").read_text().splitlines()
    wakeup = signal.set_wakeup_fd(-1)
    return {
        "objects": {
            f"{getattr(owner, '__name__', type(owner).__name__)}.{name}": id(value)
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

before = facts()
options = json.loads(sys.argv[1]) | {"callbacks": [lambda *_: Path("model").exists()]}
gpusched.optimize(study, objective, 3, cpu_slots=2, **options)
print(json.dumps([before, facts()]))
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
