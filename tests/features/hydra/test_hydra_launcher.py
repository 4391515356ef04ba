import json
import os
import signal
import sys

import pytest
import yaml
from lab import ROOT, needs

pytestmark = [pytest.mark.frameworks, needs("hydra")]
LAUNCHER = "hydra/launcher=gpusched"
TWO_SLOTS = "hydra.launcher.cpu_slots=2"
EXAMPLE = ROOT / "examples" / "hydra" / "train.py"

# Prints what the sweeper gets from the launcher.
SHOW_RETURNS = """
from hydra._internal.hydra import Hydra
multirun = Hydra.multirun
Hydra.multirun = lambda *a, **k: print([r.return_value for b in multirun(*a, **k) for r in b])
"""


def test_a_callback_sums_up_what_it_and_the_jobs_have_collected(lab, app):
    lab.machine(4)
    source = """
from hydra.experimental.callback import Callback

models = []

class Notes(Callback):
    def __init__(self):
        self.ended = []

    def on_job_end(self, config, **_):
        self.ended.append(config.hydra.job.num)

    def on_multirun_end(self, config, **_):
        Path("all-ended").write_text(f"{self.ended} {models}")

@main
def train(config):
    models.append(config.model)

train()
"""
    app.write(source, "lr: 1\nmodel: z\nhydra: {callbacks: {notes: {_target_: __main__.Notes}}}")
    app.run(LAUNCHER, "lr=0.1,0.01", "model=a,b")
    assert (lab.path / "all-ended").read_text() == "[0, 1, 2, 3] ['a', 'b', 'a', 'b']"


def test_each_job_has_a_process_a_gpu_and_hydras_folder_and_callbacks(lab, app):
    gpus = lab.machine(4)
    source = """
from hydra.experimental.callback import Callback

models, ended = [], []

class Notes(Callback):
    def on_job_end(self, config, job_return, **_):
        ended.append(config.hydra.job.num)
        Path(config.hydra.runtime.output_dir, "ended").write_text(job_return.status.name)

@main
def train(config):
    touch(f"here-{HydraConfig.get().job.num}")
    for number in range(4):
        until(f"here-{number}")
    print("training", config.model)
    models.append(config.model)
    Path("seen").write_text(json.dumps([os.getpid(), gpusched.current().gpus]))
    if config.model == "b":
        return config.lr if config.lr == 0.1 else sys.exit()
    return {"model": config.model} if config.lr == 0.1 else (n for n in "unpicklable")

train()
Path("all-ended").write_text(f"{ended} {models}")
"""
    hydra = "hydra: {job: {chdir: true}, callbacks: {notes: {_target_: __main__.Notes}}}"
    app.write(SHOW_RETURNS + source, f"lr: 1\nmodel: z\n{hydra}")
    job = app.run(LAUNCHER, "lr=0.1,0.01", "model=a,b")
    assert job.out.splitlines()[-1] == "[{'model': 'a'}, 0.1, None, None]"
    assert "return value cannot be pickled" in job.err and "best" not in job.err.lower()
    assert ": lr=0.01 model=b" in job.err
    assert "gpusched: 4 jobs, " in job.err and "minimize" not in job.err
    assert (lab.path / "all-ended").read_text() == "[0, 1, 2, 3] ['a', 'b', 'a', 'b']"
    folders = [app.sweep_dir / str(number) for number in range(4)]
    pids, held = zip(*(json.loads((f / "seen").read_text()) for f in folders), strict=True)
    assert len(set(pids)) == 4 and sorted(held) == sorted([gpu.uuid] for gpu in gpus)
    assert {(folder / "ended").read_text() for folder in folders} == {"COMPLETED"}
    overrides = yaml.safe_load((folders[1] / ".hydra" / "overrides.yaml").read_text())
    assert overrides == ["lr=0.1", "model=b"]
    second = lab.trials()[1]
    assert (second["params"], second["values"]) == ({"job": 1, "lr": 0.1, "model": "b"}, [0.1])
    assert "training b" in lab.cli("logs", 1).out
    lab.cli("report")
    assert "lr=0.01 model=b" in (lab.folder / "report.html").read_text()

    before = (folders[1] / "seen").read_text()
    assert "Trial 1 finished: 0.1" in lab.cli("replay", 1).err
    assert (folders[1] / "seen").read_text() == before


def test_failed_jobs_leave_the_others_alone_and_can_be_run_again(lab, app):
    source = """
@main
def train(config):
    touch(f"ran-{config.x}-{os.getpid()}")
    if not Path("mended").exists():
        if config.x == 0:
            raise KeyError("no such layer")
        if config.x == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
    return config.x * 10

train()
"""
    app.write(SHOW_RETURNS + source, "x: 0")
    job = app.run(LAUNCHER, TWO_SLOTS, "x=0,1,2", status=1)
    assert "Error executing job with overrides: ['x=0']" in job.err
    assert 'raise KeyError("no such layer")' in job.err.partition("Error executing job")[2]
    assert [trial["cause"] for trial in lab.trials()] == ["exception", "signal", None]
    (lab.path / "mended").touch()
    assert lab.cli("resume", "--rerun-failed").out.splitlines()[-1] == "[0, 10, 20]"
    assert len(list(lab.path.glob("ran-2-*"))) == 1


def test_a_sweep_in_batches_is_stopped_killed_and_resumed_in_its_own_folder(lab, app):
    source = """
@main
def train(config):
    touch(f"ran-{config.x}-{os.getpid()}")
    if config.x >= 2:
        until(f"go-{config.x}")
    Path(HydraConfig.get().runtime.output_dir, "done").touch()
    return config.x * 10

train()
"""
    config = "x: 0\nhydra: {sweeper: {max_batch_size: 2, params: {x: '0,1,2,3,4'}}}"
    app.write(SHOW_RETURNS + source, config)
    job = app.start(LAUNCHER, "hydra.launcher.cpu_slots=1")
    lab.wait_for_file("ran-2-*")
    lab.cli("control", "finish")
    (lab.path / "go-2").touch()
    assert "1 job did not finish" in job.finish().err

    job = lab.start("resume")
    lab.wait_for_file("ran-3-*")
    os.kill(job.process.pid, signal.SIGKILL)
    job.finish(-signal.SIGKILL)

    lab.write(config.replace("0,1,2", "0,7,2"), "config.yaml", prelude="")
    assert "job 1 was `x=1`, and is now `x=7`" in lab.cli("resume", status=2).err
    lab.write(config, "config.yaml", prelude="")
    for name in ("go-3", "go-4"):
        (lab.path / name).touch()
    assert lab.cli("resume").out.splitlines()[-1] == "[0, 10, 20, 30, 40]"
    assert [len(list(lab.path.glob(f"ran-{x}-*"))) for x in range(5)] == [1, 1, 1, 2, 1]
    assert sorted(path.parent.name for path in app.sweep_dir.glob("*/done")) == list("01234")


def test_a_new_interpreter_gets_stored_configs_and_resolvers(lab, app):
    source = """
from dataclasses import dataclass
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

@dataclass
class Wide:
    width: int = "${twice:${x}}"

ConfigStore.instance().store(group="model", name="wide", node=Wide)
OmegaConf.register_new_resolver("twice", lambda x: 2 * x)

@main
def train(config):
    return OmegaConf.to_object(config.model)

train()
"""
    app.write(SHOW_RETURNS + source, "x: 0")
    job = app.run(
        LAUNCHER, TWO_SLOTS, "hydra.launcher.start_method=forkserver", "+model=wide", "x=1,2"
    )
    assert job.out.splitlines()[-1] == "[Wide(width=2), Wide(width=4)]"
    assert "Warning" not in job.err


def test_an_installed_application_can_be_resumed(lab, app):
    app.write("@main\ndef train(config):\n    assert Path('mended').exists()\ntrain()", "x: 0")
    (lab.path / "train.py").rename(lab.path / "train")  # as pip names a console script
    lab.spawn(sys.executable, "train", "-m", LAUNCHER, TWO_SLOTS).finish(1)
    (lab.path / "mended").touch()
    lab.cli("resume", "--rerun-failed")
    assert [trial["state"] for trial in lab.trials()] == ["FAIL", "COMPLETE"]


def test_a_rank_that_runs_the_script_again_runs_its_own_job(lab, app):
    source = """
import subprocess

@main
def train(config):
    rank = os.environ.get("LOCAL_RANK", "0")
    Path(HydraConfig.get().runtime.output_dir, f"rank-{rank}-x-{config.x}").touch()
    if rank == "0":  # as Lightning starts the others
        subprocess.run([sys.executable, *sys.argv], env=os.environ | {"LOCAL_RANK": "1"}, check=True)

train()
"""
    app.write(source, "x: 0")
    app.run(LAUNCHER, TWO_SLOTS, "x=5,6")
    names = sorted(str(path.relative_to(app.sweep_dir)) for path in app.sweep_dir.glob("*/rank-*"))
    assert names == ["0/rank-0-x-5", "0/rank-1-x-5", "1/rank-0-x-6", "1/rank-1-x-6"]


def test_nothing_of_gpusched_is_loaded_unless_it_is_selected(lab, app):
    source = "import hydra, sys\nhydra.main(version_base=None)(lambda _: print(*sys.modules))()"
    lab.write(source, "train.py", prelude="")
    loaded = app.run("+x=1,2").out.split()
    assert "hydra_plugins.gpusched_plugin" in loaded
    assert not {"gpusched", "optuna"} & set(loaded)


def test_the_example_runs(lab, app):
    lab.spawn(sys.executable, EXAMPLE, "-m", LAUNCHER, TWO_SLOTS, "lr=0.1,0.01").finish()
    assert [trial["values"][0] for trial in lab.trials()] == pytest.approx([0.15684, 2.45839], 1e-4)
    early = "hydra.launcher.early_stop=loss"
    refused = lab.spawn(sys.executable, EXAMPLE, "-m", LAUNCHER, early).finish(2)
    assert "use hydra/sweeper=gpusched" in refused.err
