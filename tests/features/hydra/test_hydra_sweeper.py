import signal

import pytest
import yaml
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

pytest.importorskip("hydra")

from hydra.core.override_parser.overrides_parser import OverridesParser

from gpusched._features.hydra.space import overrides_in, space_of
from gpusched._model.errors import SetupError

pytestmark = pytest.mark.frameworks
SWEEPER = "hydra/sweeper=gpusched"
TWO_SLOTS = "hydra.launcher.cpu_slots=2"


def space(*overrides, older=None):
    return space_of(OverridesParser.create().parse_overrides(list(overrides)), older or {})


def results(app):
    return yaml.safe_load((app.sweep_dir / "optimization_results.yaml").read_text())


@pytest.mark.parametrize(
    "text, distribution",
    [
        ("interval(0, 1)", FloatDistribution(0, 1)),
        ("tag(log, interval(1e-5, 0.1))", FloatDistribution(1e-5, 0.1, log=True)),
        ("int(interval(1, 8))", IntDistribution(1, 8)),
        ("int(tag(log, interval(1, 32)))", IntDistribution(1, 32, log=True)),
        ("range(0, 10, 2)", IntDistribution(0, 10, step=2)),
        ("tag(log, range(1, 100))", IntDistribution(1, 100, log=True)),
        ("tag(log, range(2, 16, 2))", IntDistribution(2, 16, step=2)),
        ("range(-5.5, 5.5, 0.5)", FloatDistribution(-5.5, 5.5, step=0.5)),
        ("range(3, 0, -1)", CategoricalDistribution([3, 2, 1])),
        ("choice(-5, 0.5, adam, true)", CategoricalDistribution([-5, 0.5, "adam", True])),
        ("a,b", CategoricalDistribution(["a", "b"])),
    ],
)
def test_sweeps_become_the_optuna_sweepers_distributions(text, distribution):
    assert space(f"x={text}").parameters[0].distribution == distribution


@pytest.mark.parametrize(
    "choices", [r"'1', 'a, b', null, [1,2], {k:v}, a\,b, ${y}", "1, 1.0, true"]
)
def test_a_choice_reaches_the_job_as_it_was_typed(choices):
    parse = OverridesParser.create().parse_override
    searched = space(f"x={choices}")
    distribution = searched.parameters[0].distribution
    drawn = [
        distribution.to_external_repr(distribution.to_internal_repr(c))
        for c in distribution.choices
    ]
    given = [parse(searched.overrides({"x": value})[0]).value() for value in drawn]
    assert repr(given) == repr(parse(f"x=[{choices}]").value())


@pytest.mark.parametrize(
    "searched",
    [
        lambda: space("""x=choice("[8, 4]", "['a b', null]", "{k: [1]}")"""),
        lambda: space(
            older={"x": {"type": "categorical", "choices": [[8, 4], ["a b", None], {"k": [1]}]}}
        ),
    ],
)
def test_lists_can_be_choices(searched):
    (parameter,) = searched().parameters
    parse = OverridesParser.create().parse_override
    given = [parse(parameter.override(choice)).value() for choice in parameter.grid()]
    assert given == [[8, 4], ["a b", None], {"k": [1]}]


def test_among_equal_values_the_results_name_the_first_trial(app):
    source = """
@main
def train(config):
    touch(f"began-{HydraConfig.get().job.num}")
    if HydraConfig.get().job.num == 0:
        Path(to_absolute_path("first")).write_text(str(config.x))
        until("began-2")
    return 1

train()
"""
    app.write(source, "x: 0")
    app.run(SWEEPER, TWO_SLOTS, "hydra.sweeper.n_trials=3", "x=interval(0,1)")
    first = app.sweep_dir.parents[2] / "first"
    assert results(app)["best_params"] == {"x": float(first.read_text())}


def test_later_overrides_win_and_other_forms_of_the_space_are_read():
    params = {"a": 1, "+b": "choice(1,2)", "net": {"c": "interval(0,1)"}, "d": "null"}
    searched = space(*overrides_in(params), "a=4,5", "b=3", "~e")
    assert [parameter.name for parameter in searched.parameters] == ["net.c", "a"]
    overrides = searched.overrides({"a": 5, "net.c": 0.5, "+extra": None})
    assert overrides == ["+b=1", "net.c=0.5", "d=null", "a=5", "b=3", "~e", "+extra=null"]
    older = {"x": {"type": "int", "low": 1, "high": 9, "step": 2}}
    assert space(older=older).parameters[0].distribution == IntDistribution(1, 9, step=2)
    assert space("x=range(0,6,2)").parameters[0].grid() == [0, 2, 4]


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: space("x=tag(log,interval(0,1))"), "x=tag.* cannot be searched"),
        (lambda: space("x=interval(2,1)"), "cannot be searched"),
        (lambda: space("x=interval(0,1)").parameters[0].grid(), "Give a choice or a range"),
        (lambda: space("x=range(1000000000)").parameters[0].grid(), "between 1 and 100,000"),
        (lambda: [*overrides_in({"x": [1, 2]})], r"write choice\(1, 2\)"),
        (lambda: [*overrides_in({"x": None})], "has nothing for x"),
        (lambda: space(older={"x": {"type": "int"}}), "search_space.x needs"),
    ],
)
def test_a_space_that_cannot_be_searched_is_refused(make, message):
    with pytest.raises(SetupError, match=message):
        make()


def test_the_optuna_sweepers_configuration_runs_without_waiting_for_a_batch(lab, app):
    lab.machine(2)
    source = """
@main
def train(config):
    number = HydraConfig.get().job.num
    touch(f"began-{number}")
    if number == 0:
        until("began-5")
    print("training", number)
    return config.x + config.net.depth + config.bias

train()
"""
    config = """
    defaults:
      - _self_
      - override hydra/sweeper: gpusched
      - override hydra/sweeper/sampler: tpe
    hydra:
      sweeper:
        _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
        sampler: {seed: 1, n_startup_trials: 3}
        direction: maximize
        study_name: sums
        storage: sqlite:///study.db
        n_trials: 6
        n_jobs: 1
        params:
          x: interval(0, 1)
          net.depth: choice(1, 2)
    x: 0
    bias: 0
    net: {depth: 0}
    """
    app.write(source, config)
    app.run("x=tag(log,interval(10,20))", "bias=100")
    study = lab.study(f"sqlite:///{lab.path}/study.db")
    assert study.study_name == "sums" and len(study.trials) == 6
    for trial in study.trials:
        assert trial.params["x"] >= 10 and trial.value == pytest.approx(
            sum(trial.params.values()) + 100
        )
        assert trial.user_attrs["hydra_output_dir"] == str(app.sweep_dir / str(trial.number))
    best = max(study.trials, key=lambda trial: trial.value)
    assert results(app) == {"name": "optuna", "best_params": best.params, "best_value": best.value}
    assert len({trial["attempts"][0]["gpus"][0] for trial in lab.trials()}) == 2
    assert "training 3" in lab.cli("logs", 3).out
    lab.cli("report")
    assert "net.depth" in (lab.folder / "report.html").read_text()
    refused = app.run("hydra.sweeper.direction=minimize", status=2)
    assert "differs from the stored study, which is to maximize" in refused.err


def test_a_search_is_steered_and_resumed_in_the_same_folders(lab, app):
    source = """
@main
def train(config):
    if HydraConfig.get().job.num == 1 and not Path("checkpoint").exists():
        Path("checkpoint").touch()
        time.sleep(1000)
    return config.x, -config.x

train()
"""
    app.write(source, "x: 0\nhydra: {job: {chdir: true}}")
    job = app.start(
        *(SWEEPER, "hydra/sweeper/sampler=grid", "x=range(4)", "hydra.sweeper.cpu_slots=1"),
        "hydra.sweeper.direction=[minimize,minimize]",
    )
    lab.wait_for_file("multirun/*/*/1/checkpoint")
    lab.cli("control", "pause")
    job.process.send_signal(signal.SIGINT)
    assert "Traceback" not in job.finish(130).err
    lab.cli("resume")
    solutions = sorted(results(app)["solutions"], key=lambda each: each["values"])
    assert solutions == [{"params": {"x": x}, "values": [x, -x]} for x in range(4)]
    assert sorted(path.name for path in app.sweep_dir.glob("?")) == ["0", "1", "3", "4"]


def test_a_custom_space_and_the_allowed_rate_of_failures(lab, app):
    extend = "def extend(config, trial):\n    trial.suggest_int('+y', *[trial.params['x'] + config.gap] * 2)"
    lab.write(extend, "spaces.py", prelude="")
    source = """
@main
def train(config):
    assert HydraConfig.get().job.num != 1
    return config.y - config.x

train()
"""
    app.write(source, "x: 0\ngap: 7")
    job = app.run(
        *(SWEEPER, TWO_SLOTS, "x=range(9)", "hydra.sweeper.custom_search_space=spaces.extend"),
        *("hydra.sweeper.n_trials=4", "hydra.sweeper.max_failure_rate=0.2"),
        "hydra.launcher.max_failures=0",
        status=1,
    )
    assert "1 of 4 trials failed, which is more than max_failure_rate=0.2" in job.err
    assert results(app)["best_value"] == 7


@pytest.mark.parametrize(
    "overrides, status, message",
    [
        (["y=interval(0,1)"], 2, "Could not override 'y'"),
        (["x=1,2", "hydra.launcher.trial_timeout=soon"], 2, "hydra.launcher.trial_timeout='soon'"),
        (["x=1,2", "hydra.sweeper.n_trials=2"], 1, "is a `return` missing?"),
    ],
)
def test_a_search_without_a_result_says_why(lab, app, overrides, status, message):
    app.write("main(lambda config: None)()", "x: 0")
    job = app.run(SWEEPER, TWO_SLOTS, *overrides, status=status)
    assert message in job.err and "Traceback" not in job.err
    assert not list(lab.path.rglob("optimization_results.yaml"))


def test_every_sampler_of_the_optuna_sweeper_can_be_made():
    from gpusched._features.hydra.config import default_config
    from gpusched._features.hydra.sweeper import make_sampler

    classes = {"tpe": "TPE", "motpe": "TPE", "random": "Random", "grid": "Grid"}
    for name, prefix in (classes | {"cmaes": "CmaEs", "nsgaii": "NSGAII", "qmc": "QMC"}).items():
        node = default_config("hydra/sweeper/sampler", name)
        node.seed = 1
        assert type(make_sampler(node, space("x=1,2"))).__name__ == f"{prefix}Sampler"
    node.no_such_argument = 1
    with pytest.raises(SetupError, match="no_such_argument"):
        make_sampler(node, space())


@pytest.mark.parametrize("metric", ["val_loss", "report"])
def test_hopeless_trials_are_stopped_early_and_their_callbacks_hear_of_it(lab, app, metric):
    source = """
import logging
from hydra.experimental.callback import Callback

class Notes(Callback):
    def on_job_end(self, config, job_return, **_):
        Path(config.hydra.runtime.output_dir, job_return.status.name).touch()

@main
def train(config):
    level = HydraConfig.get().job.num + 1  # each trial is worse than the one before
    for epoch in range(20):
        loss = level + 1 / (epoch + 1)
        if HydraConfig.get().sweeper.early_stop == "report":
            gpusched.report(loss, epoch)
        else:
            logging.getLogger("train").info("epoch=%d val_loss=%f", epoch, loss)
    return loss

train()
"""
    app.write(source, "x: 0\nhydra: {callbacks: {notes: {_target_: __main__.Notes}}}")
    app.run(
        *(SWEEPER, "x=interval(0,1)", "hydra.sweeper.cpu_slots=1", "hydra.sweeper.n_trials=8"),
        f"hydra.sweeper.early_stop={metric}",
    )
    trials = lab.trials()
    assert (trials[0]["state"], trials[-1]["state"]) == ("COMPLETE", "PRUNED")
    assert (app.sweep_dir / "0" / "COMPLETED").exists() and (
        app.sweep_dir / "7" / "FAILED"
    ).exists()
    assert "epoch=19" not in lab.log(7, "output.log")
    assert results(app)["best_value"] == 1.05


def test_retrain_adds_overrides_that_win_and_keeps_the_jobs_folder(lab, app):
    source = """
        @main
        def train(config):
            Path(HydraConfig.get().runtime.output_dir, "model").write_text(f"{config.x} {config.epochs}")
            return config.x
        train()
        """
    app.write(source, "x: 0\nepochs: 1")
    app.run(SWEEPER, TWO_SLOTS, "hydra.sweeper.n_trials=1", "x=choice(7)", "epochs=3")
    assert "epocs" in lab.cli("retrain", "--", "epocs=30", status=2).err
    lab.cli("retrain", "--", "epochs=30")
    assert [path.read_text() for path in lab.folder.glob("retrain/**/model")] == ["7 30"]
    assert [path.read_text() for path in app.sweep_dir.glob("*/model")] == ["7 3"]
