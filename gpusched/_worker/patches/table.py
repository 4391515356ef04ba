"""Every patch that gpusched applies to another library. `docs/trackers.md` lists them for users.

A group maps a library's module to the function that is called with it once it has been imported.
The function's own module is not loaded before then. It may be loaded in a Python that lacks
gpusched's dependencies, so it uses only the standard library, and imports at its top all that it
needs of gpusched.
"""

AT_START = ""  # in place of a module: the function is called at once, without an argument

_EXITS = "_features.commands.crashes.python_exit"
_FOLDERS = "_features.trackers.folders"
_LIGHTNING = "_features.trackers.lightning"
_METRICS = "_metrics.libraries"
_MLFLOW = "_features.trackers.mlflow_setup"

PATCHES = {
    # Every process of a trial.
    "trial": {
        AT_START: "_worker.sources:check_imports",
        "omegaconf": "_worker.sources:check_loaded_configs",
        "torch.distributed": "_worker.patches.torch_store:listen_on_loopback",
    },
    # A trial that runs beside others.
    "lookups": {AT_START: "_features.files.lookups:watch"},
    # Every Python that a trial starts.
    "child": {AT_START: "_worker.sources:check_own_command"},
    # The children of a trial whose study is made by a script, which they may run again.
    "script": {
        "optuna": "_worker.ranks.reentry:guard_search",
        "multiprocessing.spawn": "_worker.ranks.reentry:guard_worker",
    },
    # Those of them that have a LOCAL_RANK above 0.
    "rank": {AT_START: "_worker.ranks.reentry:start_rank"},
    "trackers": {
        "lightning.fabric.loggers.csv_logs": f"{_FOLDERS}:reserve_csv_versions",
        "lightning_fabric.loggers.csv_logs": f"{_FOLDERS}:reserve_csv_versions",
        "lightning.fabric.loggers.tensorboard": f"{_FOLDERS}:reserve_tensorboard_versions",
        "lightning_fabric.loggers.tensorboard": f"{_FOLDERS}:reserve_tensorboard_versions",
        "lightning.pytorch.loggers.tensorboard": f"{_FOLDERS}:reserve_tensorboard_versions",
        "pytorch_lightning.loggers.tensorboard": f"{_FOLDERS}:reserve_tensorboard_versions",
        "hydra._internal.config_loader_impl": f"{_FOLDERS}:number_output_folders",
        "lightning.fabric.utilities.rank_zero": f"{_LIGHTNING}:use_trials_rank",
        "lightning_fabric.utilities.rank_zero": f"{_LIGHTNING}:use_trials_rank",
        "lightning.fabric.plugins.environments.slurm": f"{_LIGHTNING}:ignore_job_id",
        "lightning_fabric.plugins.environments.slurm": f"{_LIGHTNING}:ignore_job_id",
        "mlflow": f"{_MLFLOW}:set_experiments_in_turn",
        "mlflow.store.tracking.file_store": f"{_MLFLOW}:open_folders_in_turn",
        "mlflow.store.tracking.sqlalchemy_store": f"{_MLFLOW}:open_databases_in_turn",
        "mlflow.store.model_registry.sqlalchemy_store": f"{_MLFLOW}:open_databases_in_turn",
        "mlflow.tracking.client": "_features.trackers.open_runs:note_runs",
    },
    # A trial with `--early-stop`, and a command whose `--metric` is a name.
    "metrics": {
        "lightning.pytorch.trainer.call": f"{_METRICS}:watch_lightning",
        "pytorch_lightning.trainer.call": f"{_METRICS}:watch_lightning",
        "keras": f"{_METRICS}:watch_keras",
        "tf_keras": f"{_METRICS}:watch_keras",
        "transformers.trainer_callback": f"{_METRICS}:watch_transformers",
        "torch.utils.tensorboard.writer": f"{_METRICS}:watch_summary_writer",
        "tensorboardX.writer": f"{_METRICS}:watch_summary_writer",
    },
    # The command of a sweep with `--early-stop`.
    "unwinding": {AT_START: "_features.early_stop.unwinding:handle_stop_signal"},
    # A trial whose script has started a wandb run.
    "shared wandb run": {"wandb": "_features.trackers.wandb_state:keep_scripts_run_open"},
    # The command of a sweep, and the jobs of a queue.
    "commands": {
        AT_START: f"{_EXITS}:watch",
        "threading": f"{_EXITS}:watch_threads",
        "multiprocessing.process": f"{_EXITS}:watch_processes",
        "accelerate.utils.launch": "_features.commands.accelerate:keep_to_trial",
    },
    # A script under `gpusched run` in a Slurm job, if trials may have several GPUs.
    "slurm": {
        "lightning.fabric.plugins.environments.slurm": "_features.slurm.allocation:hide_tasks",
        "lightning_fabric.plugins.environments.slurm": "_features.slurm.allocation:hide_tasks",
    },
    # An application that has chosen gpusched's sweeper.
    "hydra": {"hydra.core.plugins": "_features.hydra.patches:make_chosen_sweeper"},
    # The command of a sweep.
    "wandb": {"wandb": "_features.wandb.patches:connect"},
    # The command of a sweep whose trial `confirm` repeats.
    "seeds": {AT_START: "_features.confirm.seeding:seed_program"},
}
