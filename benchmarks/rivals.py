"""Runs one workload the way another tool would: rivals.py TOOL WORKLOAD TRIALS SLOTS."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import optuna


def new_study():
    return optuna.create_study(sampler=optuna.samplers.RandomSampler())


def threads(objective, trials, slots):
    new_study().optimize(objective, n_trials=trials, n_jobs=slots)


def fork_loop(objective, trials, slots):
    """A fork for each trial, with no pipe, log or clean-up. Its results are lost."""
    if "torch" in sys.modules:
        importlib.import_module("torch._dynamo")  # what an optimizer imports on first use
    study = new_study()
    for number in range(trials):
        if number >= slots:
            os.wait()
        if os.fork() == 0:
            study.sampler.reseed_rng()
            objective(study.ask())
            os._exit(0)
    for _ in range(min(slots, trials)):
        os.wait()


def preloaded_loop(objective, trials, slots):
    """The same, but what a first draw imports is imported once, and not in every trial."""
    new_study().ask().suggest_float("x", 0, 1)
    fork_loop(objective, trials, slots)


def distributed(objective, trials, slots):
    import optuna_distributed

    study = optuna_distributed.from_study(new_study())  # no client: local processes
    study.optimize(objective, n_trials=trials, n_jobs=slots)


def ray_tune(objective, trials, slots, reuse_actors):
    # By default Ray asks cloud metadata addresses where it runs, and routes to a public DNS server.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        os.environ.update(
            HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        )
        import ray
        from ray import tune
        from ray.tune.search.optuna import OptunaSearch

        class Reporting(optuna.trial.FixedTrial):
            def report(self, value, step):
                tune.report({"loss": value})

        def trainable(config):
            tune.report({"loss": objective(Reporting(config))})

        probe = optuna.create_study().ask()
        objective(probe)
        ray.init(num_cpus=slots, include_dashboard=False, _node_ip_address="127.0.0.1")
        config = tune.TuneConfig(
            search_alg=OptunaSearch(
                probe.distributions, metric="loss", mode="min", sampler=new_study().sampler
            ),
            num_samples=trials,
            max_concurrent_trials=slots,
            reuse_actors=reuse_actors,
        )
        results = tune.Tuner(
            trainable, tune_config=config, run_config=tune.RunConfig(storage_path=home, verbose=0)
        ).fit()
        ray.shutdown()
        assert not results.errors


TOOLS = {
    "threads": threads,
    "fork-loop": fork_loop,
    "preloaded-loop": preloaded_loop,
    "optuna-distributed": distributed,
    "ray-reuse": lambda *args: ray_tune(*args, reuse_actors=True),
    "ray-default": lambda *args: ray_tune(*args, reuse_actors=False),
}

if __name__ == "__main__":
    tool, workload, trials, slots = sys.argv[1:]
    TOOLS[tool](importlib.import_module(workload).objective, int(trials), int(slots))
