"""MLflow, Weights & Biases, Lightning's loggers and Hydra, offline, against plain Python."""

import json
import sys

import pytest
from lab import TWO_RANKS, needs

pytestmark = pytest.mark.frameworks

TWO = ("--cpu-slots", 2)
OFFLINE = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
}
MLFLOW = """
import mlflow
mlflow.set_tracking_uri(Path("store").absolute().as_uri())
mlflow.set_experiment("search")

def show_runs():
    runs = mlflow.search_runs(output_format="list")
    names = {run.info.run_id: run.info.run_name for run in runs}
    print(json.dumps({
        run.info.run_name: [
            run.info.status,
            names.get(run.data.tags.get("mlflow.parentRunId")),
            sorted(run.data.metrics.keys() & {"bare-0", "bare-1"}),
            run.data.params.get("alpha"),
        ]
        for run in runs
    }))
"""


@pytest.fixture(autouse=True)
def offline(lab):
    lab.env |= OFFLINE | {"HOME": str(lab.path / ".home")}


@needs("mlflow", "sklearn", "pandas")
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_mlflow_logs_as_under_plain_python(lab, method):
    source = """
from sklearn.linear_model import Ridge
mlflow.autolog(disable=True)  # the flavor's own call wins
mlflow.sklearn.autolog(log_models=False, log_datasets=False)

def objective(trial):
    mlflow.log_metric(f"bare-{trial.number}", 1)
    with mlflow.start_run(run_name=f"child-{trial.number}", nested=True):
        Ridge(alpha=trial.number + 1).fit([[0], [1]], [0, 1])
    return 0

with mlflow.start_run(run_name="parent"):
    optuna.create_study().optimize(objective, n_trials=2)
    show_runs()
"""
    job = lab.run(MLFLOW + source, *TWO, "--start-method", method)
    assert json.loads(job.out) == {
        "parent": ["RUNNING", None, ["bare-0", "bare-1"], None],
        "child-0": ["FINISHED", "parent", [], "1"],
        "child-1": ["FINISHED", "parent", [], "2"],
    }


@needs("mlflow")
def test_no_mlflow_run_is_left_running(lab):
    source = """
def objective(trial):
    mlflow.set_tag("mlflow.runName", str(trial.number))
    if trial.number:
        os.kill(os.getpid(), signal.SIGALRM)
    return 0

optuna.create_study().optimize(objective, n_trials=2)
show_runs()
"""
    job = lab.run(MLFLOW + source, *TWO)
    states = {name: facts[0] for name, facts in json.loads(job.out).items()}
    assert states == {"0": "FINISHED", "1": "KILLED"}
    assert "put `with mlflow.start_run():` around optimize" in job.err
    assert not list(lab.folder.glob("trials/*/mlflow-open"))


@needs("mlflow")
def test_resume_ends_the_mlflow_run_of_a_killed_command(lab):
    source = """
if Path("started").exists():
    sys.exit()
with mlflow.start_run(run_name="job"):
    Path("started").touch()
    time.sleep(600)
"""
    lab.write(MLFLOW + source, "job.py")
    job = lab.start("queue", "--cpu-slots", 1, lab.write(f"{sys.executable} job.py", "jobs", ""))
    lab.wait_for_file("started")
    job.process.kill()
    job.process.wait()
    lab.cli("resume")
    assert json.loads(lab.python(MLFLOW + "show_runs()").out)["job"][0] == "KILLED"


@needs("wandb")
def test_trials_log_to_the_scripts_wandb_run(lab):
    source = """
    import wandb
    run = wandb.init(config={"epochs": 7})

    def objective(trial):
        wandb.log({f"by-module-{trial.number}": wandb.config.epochs})
        run.log({f"by-global-{trial.number}": run.config["epochs"]})
        if trial.number == 0:
            wandb.finish()
        return 0

    optuna.create_study().optimize(objective, n_trials=3)
    wandb.log({"after": 7})
    print(json.dumps({k: v for k, v in dict(run.summary).items() if k[0] != "_"}))
    wandb.finish()
    """
    job = lab.run(source, *TWO)
    names = [f"by-{way}-{number}" for way in ("module", "global") for number in range(3)]
    assert json.loads(job.out) == dict.fromkeys([*names, "after"], 7), job.err
    assert len(list(lab.path.glob("wandb/offline-run-*"))) == 1
    assert "finish() leaves the script's wandb run open" in job.err


@needs("lightning")
def test_each_trial_has_a_lightning_version(lab):
    source = """
    import lightning
    from lightning.pytorch.loggers import CSVLogger

    def objective(trial):
        loggers = lightning.Trainer(accelerator="cpu").logger, CSVLogger("csv")
        versions = [logger.version for logger in loggers]
        meet(trial, 2)  # before either has written
        loggers[1].log_metrics({"trial": trial.number})
        loggers[1].save()
        trial.set_user_attr("versions", versions)
        return 0
    """
    lab.run(source, *TWO, "--trials", 4)
    versions = zip(*(trial.user_attrs["versions"] for trial in lab.study().trials), strict=True)
    assert [sorted(each) for each in versions] == [[0, 1, 2, 3]] * 2
    assert len(list(lab.path.glob("csv/lightning_logs/version_*/metrics.csv"))) == 4


@needs("hydra")
def test_each_trial_of_a_hydra_app_has_a_folder(lab):
    source = """
    import hydra
    from pathlib import Path

    @hydra.main(version_base="1.3")
    def main(config):
        Path("model").write_text(str(config.x))
        print("loss", config.x)

    main()
    """
    lab.write(source, "app.py", prelude="")
    goal = "--metric", "loss", "--direction", "min", "--sampler", "grid"
    sweep = "sweep", "-p", "x=int(1,3)", *TWO, *goal, "--", sys.executable, "app.py", "+x={x}"
    by_year = "+root=years/${now:%Y}", "hydra.run.dir=${root}"
    for more, pattern in [((), "outputs/*/*-trial?/model"), (by_year, "years/*-trial?/model")]:
        job = lab.cli(*sweep, "hydra.job.chdir=true", *more)
        assert sorted(path.read_text() for path in lab.path.glob(pattern)) == ["1", "2", "3"]
        assert "arning" not in job.err


@needs("mlflow", "sqlalchemy", "alembic")
def test_trials_make_an_mlflow_database_in_turn(lab):
    source = """
    import mlflow
    mlflow.set_tracking_uri("sqlite:///new.db")

    def objective(trial):
        meet(trial, 3)
        mlflow.set_experiment("search")
        with mlflow.start_run():
            return 0
    """
    lab.run(source, "--cpu-slots", 3, "--trials", 3)
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 3


@needs("wandb", "optuna_integration")
def test_optunas_wandb_callback_completes_each_trials_own_run(lab):
    source = """
    import wandb
    from optuna_integration.wandb import WeightsAndBiasesCallback

    callback = WeightsAndBiasesCallback(as_multirun=True)

    @callback.track_in_wandb()
    def objective(trial):
        wandb.log({"in_objective": 1})
        return trial.suggest_float("parameter", 0, 1)

    optuna.create_study().optimize(objective, n_trials=2, callbacks=[callback])
    """
    lab.run(source, *TWO, "--start-method", "forkserver")
    runs = [path.read_bytes() for path in lab.path.glob("wandb/offline-run-*/*.wandb")]
    assert [b"in_objective" in run and b"parameter" in run for run in runs] == [True, True]


def test_optunas_wandb_callback_gets_its_steps_in_order(lab):
    source = """
    class WeightsAndBiasesCallback:
        def __call__(self, study, trial):
            print(trial.number)

    def objective(trial):
        if trial.number == 0:
            until("told")
        return 0

    callbacks = [WeightsAndBiasesCallback(), lambda study, trial: Path("told").touch()]
    optuna.create_study().optimize(objective, n_trials=3, callbacks=callbacks)
    """
    assert lab.run(source, *TWO).out.split() == ["0", "1", "2"]


@needs("lightning")
def test_lightning_has_the_trials_rank_and_version_in_sruns_second_task(lab):
    source = """
    import lightning
    from lightning.fabric.plugins.environments import SLURMEnvironment
    from lightning.pytorch.utilities import rank_zero_only

    def objective(trial):
        Path(f"rank-{rank_zero_only.rank}-version-{SLURMEnvironment.job_id()}").touch()
        return 0
    """
    lab.machine(2)
    task = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "1"}
    for ranks, options in [(1, ()), (2, TWO_RANKS)]:
        lab.run(source, "--trials", 1, *options, env=task)
        made = sorted(path.name for path in lab.path.glob("rank-*"))
        assert made == [f"rank-{rank}-version-None" for rank in range(ranks)]
