"""Scripts that use the real wandb, with no account and no network."""

import json
import shutil
import sys

import loopback
import pytest
from lab import ROOT, needs

from gpusched._features.commands.sweep.command_line import CommandLine
from gpusched._features.commands.sweep.space_file import parse_space_file

pytestmark = [pytest.mark.frameworks, needs("wandb")]

LAST = 1  # the number of the trial that early stopping is to end


@pytest.fixture
def sweep(lab, tmp_path_factory):
    if not loopback.can_cut_network():
        pytest.skip("needs network namespaces (unshare)")
    lab.env = {name: value for name, value in lab.env.items() if not name.startswith("WANDB_")}
    lab.env["HOME"] = str(tmp_path_factory.mktemp("home"))

    def run(space, script, *options, status=0, **variables):
        if space:
            lab.write(json.dumps({"program": "train.py", **space}), "sweep.yaml", prelude="")
            lab.write(script, "train.py", prelude="")
        command = [sys.executable, "-m", "gpusched", "sweep", "--space", "sweep.yaml", *options]
        return lab.spawn(*loopback.NO_NETWORK, *command, env=variables).finish(status)

    return run


def grid(metric, **parameters):
    return {"method": "grid", "metric": {"name": metric, "goal": "minimize"}} | {
        "parameters": parameters
    }


@pytest.mark.parametrize("mode", [None, "disabled"])
def test_the_config_holds_the_trial_over_the_defaults(lab, sweep, mode):
    script = """
        import json, sys, wandb
        wandb.login()
        run = wandb.init(config={"lr": 9, "epochs": 3, "opt": {"name": "sgd", "decay": 9}})
        wandb.config.lr = 8
        wandb.config.update({"lr": 7})
        wandb.define_metric("val.loss", summary="min")
        for step, factor in zip([0, 10, 20], [3, 1, 2]):
            wandb.log({"val": {"loss": factor * wandb.config.lr}, "note": "text"}, step=step)
        print(json.dumps([dict(wandb.config), sys.argv[1:], run.settings.mode, run.project]))
    """
    nested = {"parameters": {"decay": {"value": None}, "betas": {"value": [0.9, 0.99]}}}
    space = grid("val.loss", lr={"value": 1e-8}, opt=nested)
    space |= {"command": ["${interpreter}", "${program}"], "project": "birds"}
    job = sweep(space, script, "--cpu-slots", 1, **({"WANDB_MODE": mode} if mode else {}))
    (line,) = (line for line in lab.log(0, "output.log").splitlines() if line.startswith("[{"))
    config = {"lr": 1e-8, "epochs": 3, "opt": {"name": "sgd", "decay": None, "betas": [0.9, 0.99]}}
    assert json.loads(line) == [config, [], mode or "offline", "birds"]
    (trial,) = lab.study().trials
    assert (trial.value, trial.intermediate_values) == (1e-8, {0: 3 * 1e-8, 1: 1e-8, 2: 2e-8})
    assert lab.trials()[0]["metrics"] == {"val.loss": 2e-8}
    assert ("WANDB_MODE=online" in job.err) == (mode is None)
    assert "Warning" not in job.err
    assert bool(list(lab.path.glob("wandb/offline-run-*"))) == (mode is None)


def test_each_way_to_give_the_metric(lab, sweep):
    script = """
        import multiprocessing, numpy, wandb

        def child():
            wandb.init().log({"loss": 9})
            wandb.summary["loss"] = 4

        def train():
            run = wandb.init(config={"net": {"depth": 1}})
            assert wandb.config.net == {"depth": 2}
            way = wandb.config.way
            if way == "summary":
                run.log({"loss": 9})
                run.summary["loss"] = numpy.float32(0.5)
                print("loss=7")
            elif way == "steps":
                with run:
                    for step in (1, 2):
                        run.log({"loss": 3e-9 / step} | dict.fromkeys(map(str, range(900)), 0), step=step)
            elif way == "two runs":
                wandb.log({"loss": 9})
                wandb.finish()
                wandb.init().log({"loss": numpy.array([2.0])})
            elif way == "child":
                run.finish()
                wandb.teardown()
                (process := multiprocessing.get_context("fork").Process(target=child)).start()
                process.join()
            elif way == "printed":
                print("loss=3")
            elif way == "misnamed":
                wandb.log({"val/loss": 1})
            elif way == "no number":
                wandb.log({"loss": 1})
                wandb.log({"loss": None})

        wandb.agent(wandb.sweep({"method": "random"}), function=train, count=10)
    """
    ways = ["summary", "steps", "two runs", "printed", "misnamed", "no number", "child"]
    job = sweep(
        grid("loss", way={"values": ways}, **{"net.depth": {"value": 2}}), script, "--cpu-slots", 2
    )
    trials = [next(t for t in lab.trials() if t["params"]["way"] == way) for way in ways]
    assert [trial["values"] for trial in trials] == [[0.5], [1.5e-9], [2], [3], None, None, [4]]
    assert "names given to wandb: val/loss" in trials[4]["message"]
    assert "is not one number" in trials[5]["message"]
    assert "several wandb runs" in job.err


def test_a_script_sees_its_sweep_and_must_read_its_config(lab, sweep):
    script = """
        import os, sys, wandb
        run = wandb.init(id="x", project="birds", config={"lr": 9})
        wandb.config.update({"epochs": 3})
        assert run.id == os.environ["WANDB_RUN_ID"] and os.environ["WANDB_SWEEP_ID"]
        assert run.project == "birds" and run.settings.sweep_id is None  # what the server gets
        is_forgetful = sys.argv[1] == "2"
        wandb.log({"loss": wandb.config["lr"] if run.sweep_id and not is_forgetful else 9})
    """
    space = grid("loss", lr={"values": [1, 2, 3]})
    space["command"] = ["${interpreter}", "${program}", "{trial_number}"]
    sweep(space, script, "--cpu-slots", 2)
    *good, forgetful = lab.trials()
    assert [trial["values"] for trial in good] == [[trial["params"]["lr"]] for trial in good]
    assert forgetful["state"] == "FAIL" and "never read wandb.config" in forgetful["message"]
    assert len({path.name.rpartition("-")[2] for path in lab.path.glob("wandb/offline-*")}) == 3


WAITS_IF_POOR = """
    import os, time, wandb
    is_poor = len(os.listdir("trials")) > 1
    wandb.init()
    for step in range(2):
        wandb.log({"loss": 1 + is_poor})
    time.sleep(600 * is_poor)
"""


def test_early_terminate_sees_values_as_they_are_logged(lab, sweep):
    space = grid("loss", x={"values": [1, 2]})
    space["early_terminate"] = {"type": "hyperband", "min_iter": 2}
    script = WAITS_IF_POOR.replace('"trials"', '"run/trials"')
    sweep(space, script, "--cpu-slots", 1, "--dir", "run")
    assert [(t["state"], t["step"]) for t in lab.trials("run")] == [("COMPLETE", 1), ("PRUNED", 1)]


def test_early_stop_sees_a_logged_metric_that_is_not_the_result(lab, sweep):
    script = """
        import sys, time, wandb
        is_poor = int(sys.argv[1]) == LAST
        wandb.init()
        for epoch in range(20):
            wandb.log({"batch": epoch})
            wandb.log({"val/loss": 100 * is_poor + 1 / (epoch + 1)})
        time.sleep(600 * is_poor)
        wandb.summary["test"] = 1
    """
    space = grid("test", x={"min": 0, "max": LAST, "distribution": "int_uniform"})
    space["command"] = ["${interpreter}", "${program}", "{trial_number}", "${args}"]
    options = "--cpu-slots", 1, "--early-stop", "val/loss:min", "--trial-timeout", 60
    sweep(space, script.replace("LAST", str(LAST)), *options, WANDB_MODE="disabled")
    assert [t["state"] for t in lab.trials()] == ["COMPLETE"] * LAST + ["PRUNED"]


def test_a_command_that_cannot_be_followed_is_named(lab, sweep):
    script = """
        import wandb
        with wandb.init() as run:
            run.log({"loss": run.config.x})
    """
    command = ["env", "PYTHONPATH=src", "${interpreter}", "${program}"]
    job = sweep(grid("loss", x={"value": 0.25}) | {"command": command}, script, "--cpu-slots", 1)
    assert lab.trials()[0]["values"] == [0.25]
    assert "wandb.log could not be followed" in job.err


@needs("tensorboard")
def test_scalars_that_wandb_takes_from_tensorboard_give_the_result(lab, sweep):
    script = """
        import sys, time
        sys.modules["tensorflow"] = sys.modules["torch"] = None  # they take seconds to load
        import wandb
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer import event_file_writer

        wandb.init(sync_tensorboard=True)
        writer = event_file_writer.EventFileWriter("runs")
        for step in (1, 2):
            value = {"tag": "charts/loss", "simple_value": 2**-20 / step}
            writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": [value]}))
        writer.close()
    """
    job = sweep(grid("charts/loss", x={"value": 1}), script, "--cpu-slots", 1)
    assert lab.trials()[0]["values"] == [pytest.approx(2**-21)] and "Warning" not in job.err


def test_the_example(lab, sweep):
    shutil.copytree(ROOT / "examples" / "wandb", lab.path, dirs_exist_ok=True)
    sweep(None, None, "--cpu-slots", 2, "--seed", 0)
    trials = lab.study().trials
    assert [len(trial.intermediate_values) for trial in trials] == [10] * 6
    assert len({trial.value for trial in trials}) == 6 and lab.study().best_value < 0.02


def test_each_macro_gives_what_wandbs_agent_gives(lab, sweep):
    text = """parameters:
        lr: {value: 1e-5}
        on: {value: true}
        off: {value: false}
        sizes: {value: [1, two, null]}
        a.b: {value: some text}
        opt: {parameters: {name: {value: adam}, more: {parameters: {amsgrad: {value: true}}}}}
    """
    parameters = tuple(parse_space_file(text, "").parameters)
    values = {p.name: next(iter(p.distribution.options.values())) for p in parameters}
    config = {"lr": 1e-5, "on": True, "off": False, "sizes": [1, "two", None], "a.b": "some text"}
    config["opt"] = {"name": "adam", "more": {"amsgrad": True}}
    code = (
        "import json; from wandb.sdk.launch.sweeps.utils import create_sweep_command_args as of\n"
        f"print(json.dumps(of({{'args': { ({k: {'value': v} for k, v in config.items()})!r} }})))"
    )
    macros = json.loads(lab.spawn(*loopback.NO_NETWORK, sys.executable, "-c", code).finish().out)
    del macros["args_dict"]  # it is not a list of arguments
    assert len(macros) >= 7
    for name, arguments in macros.items():
        line = CommandLine((f"${{{name}}}",), parameters, whole_groups=True)
        assert line.fill(values, {}) == arguments
