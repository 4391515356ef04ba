"""`gpusched sweep`, through real processes."""

import itertools
import json
import shutil
import signal
import sys

import pytest
from lab import ROOT, needs, signal_all, wait_for

from gpusched._features.commands.sweep.arguments import plan_delivery
from gpusched._features.commands.sweep.request import SweepRequest
from gpusched._features.commands.sweep.space import Value

PYTHON = sys.executable
ONE = ("--trials", 1, "-p", "x=choice(1)")
SWEEP = ("sweep", "--cpu-slots", 2, "--direction", "minimize")
RECORD = """
    import json, sys
    with open("calls", "a") as file:
        file.write(json.dumps(sys.argv[1:]) + "\\n")
    print("loss=1")
"""


def shell(script):
    return "--", "sh", "-c", script, "sh", "{x}"


def calls(lab):
    return sorted(map(json.loads, (lab.path / "calls").read_text().splitlines()))


def test_a_grid_gives_each_point_once_and_a_gpu_to_each(lab, method):
    lab.machine(2)
    script = 'echo "$1 $2 $CUDA_VISIBLE_DEVICES" >> seen; echo "loss: $1"'
    lab.cli(
        "sweep", "--gpus", 2, "--start-method", method, "--direction", "max", "--sampler", "grid",
        "--metric", "loss", "-p", "x=uniform(0.1,0.3,step=0.1)", "-p", "n=int(2,5,step=2)",
        *shell(script), "{n}",
    )  # fmt: skip
    seen = [line.split() for line in (lab.path / "seen").read_text().splitlines()]
    assert sorted((x, n) for x, n, _ in seen) == [*itertools.product(["0.1", "0.2", "0.3"], "24")]
    assert len({gpu for _, _, gpu in seen}) == 2
    assert all(trial["values"] == [trial["params"]["x"]] for trial in lab.trials())


def test_values_and_foreign_braces_arrive_as_typed(lab):
    lab.write(RECORD, "train.py", prelude="")
    (lab.path / "x").touch()
    foreign = ['{"a": {"b": 1}}', "+m={a:1}", "${oc.env:HOME}", "${v}", "{}"]
    lab.cli(
        *SWEEP, "--sampler", "grid", "--metric", "loss", "-p", "v=choice(a b; rm x, {v}, 1e-5)",
        "--", PYTHON, "train.py", "{v}", "{{v}}", *foreign,
    )  # fmt: skip
    assert calls(lab) == [[value, "{v}", *foreign] for value in ("1e-5", "a b; rm x", "{v}")]
    assert (lab.path / "x").exists()


def test_parameters_are_appended_where_the_command_has_no_place_for_them(lab):
    lab.write(RECORD, "train.py", prelude="")
    lab.cli(*SWEEP, *ONE, "--metric", "loss", "--", PYTHON, "train.py", "{trial_dir}")
    assert calls(lab) == [[str(lab.folder / "trials" / "0"), "--x=1"]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-p x=int(1,2) -- true", "no default direction"),
        ("--direction min -p x=int(1,2) -- no-such-program", "Cannot run no-such-program"),
        ("--direction min -p x=int(1,2) -- env python missing.py", "Cannot run missing.py"),
        ("--direction min -p lr=int(1,2) -- echo {lrr}", "unknown placeholder {lrr}"),
        ("--direction min -p x=int(1,2) -p y=int(1,2) -- echo {x}", "has no {y}"),
        ("--direction min -p x=loguniform(0,1) -- true", "above 0"),
        ("--direction min -p x=uniform(0,1) --sampler grid -- true", "x is continuous"),
        ("--direction min -p x=int(1,2) true", "after `--`"),
        ("--direction min --space /dev/zero", "larger than the limit"),
    ],
)
def test_what_cannot_run_is_refused_before_any_trial(lab, arguments, words):
    job = lab.cli("sweep", *arguments.split(), status=2)
    assert words in job.err and "Traceback" not in job.err
    assert not list(lab.path.iterdir())


def test_each_way_to_fail_is_explained(lab):
    script = """case $1 in
        silent) echo "accuracy=0.9"; echo "all done $MY_TOKEN";;
        misnamed) echo "{'epoch': 1, 'eval_loss': 0.3}";;
        scaled) echo loss=999; echo loss=1.2k;;
        exit) echo loss=1; echo broken >&2; exit 3;;
        signal) echo loss=1; kill -SEGV $$;;
        nan) echo loss=1; echo loss=nan;;
        oom) echo "torch.OutOfMemoryError: CUDA out of memory"; exit 1;;
        garbled) echo "one two" >&3;;
    esac"""
    job = lab.cli(
        *SWEEP, "--sampler", "grid", "--metric", "loss",
        "-p", "x=choice(silent,misnamed,scaled,exit,signal,nan,oom,garbled)", *shell(script),
        status=1, env={"MY_TOKEN": "hunter2hunter2"},
    )  # fmt: skip
    trials = {trial["params"]["x"]: trial for trial in lab.trials()}
    expected = {
        "silent": ("bad-value", "looked for loss=NUMBER", "accuracy=0.9 | all done [secret:"),
        "misnamed": ("bad-value", "names seen: eval_loss, epoch;", "regular expression"),
        "scaled": ("bad-value", "cannot be read from `loss=1.2k`"),
        "exit": ("exit", "status 3: broken"),
        "signal": ("signal", "SIGSEGV"),
        "nan": ("bad-value", "NaN"),
        "oom": ("gpu-oom", "CUDA out of memory"),
        "garbled": ("bad-value", "'one two' is not VALUE"),
    }
    for name, (cause, *words) in expected.items():
        assert (trials[name]["state"], trials[name]["cause"]) == ("FAIL", cause)
        assert all(text in trials[name]["message"] for text in words), trials[name]
    assert "hunter2" not in job.err + (lab.folder / "events.jsonl").read_text()


def test_report_and_the_descriptor_give_curves_and_results(lab):
    lab.write(
        """
        import sys, gpusched
        gpusched.report(0.5, 10)
        gpusched.report(0.25, 20)
        print("heavy:", sorted({"optuna", "numpy", "anyio", "msgspec"} & set(sys.modules)))
        gpusched.log(20, lr=0.1)
        """,
        "train.py",
        prelude="",
    )
    assert lab.spawn(PYTHON, "train.py").finish().err == ""
    lab.cli(*SWEEP, *ONE, "--", PYTHON, "train.py")
    (trial,) = lab.study().trials
    assert (trial.value, trial.intermediate_values) == (0.25, {10: 0.5, 20: 0.25})
    assert "heavy: []" in lab.log(0, "output.log")
    assert lab.trials()[0]["metrics"] == {"lr": 0.1}
    lab.cli(*SWEEP, *ONE, *shell('echo "3 7" >&$GPUSCHED_REPORT_FD; printf 2 >&3'))
    (trial,) = lab.study().trials
    assert (trial.value, trial.intermediate_values) == (2, {7: 3, 8: 2})


def test_several_metrics_make_several_objectives(lab):
    lab.cli(
        "sweep", *ONE, "--cpu-slots", 1, "--metric", "loss", "--metric", r"took (\d+) s",
        "--direction", "min,max", *shell("echo loss=0.5; echo it took 12 s"),
    )  # fmt: skip
    assert lab.trials()[0]["values"] == [0.5, 12]


SLOW_STARTER = (
    'echo "loss=$(({trial_number} / 5 * 8 + 1))"; [ {trial_number} != 5 ] || sleep 1; '
    "echo loss=-{trial_number}"
)


@pytest.mark.parametrize(("sampler", "stored_by"), [("grid", None), ("tpe", None), ("tpe", 1)])
def test_a_sweep_is_not_pruned_unless_it_was_started_so(lab, sampler, stored_by):
    lab.cli(
        "sweep", "--cpu-slots", 1, "--direction", "min", "--sampler", sampler, "-p", "x=int(1,6)",
        "--trials", 5, "--metric", "loss", *shell(SLOW_STARTER),
    )  # fmt: skip
    if stored_by:
        log = lab.folder / "events.jsonl"
        log.write_text(log.read_text().replace('"format=2"', '"as=agent"'))
    lab.cli("resume", "--trials", 6)
    assert lab.study().best_value == (-4 if stored_by else -5)


def test_the_run_shows_its_first_value_once_and_fails_on_an_ambiguous_one(lab):
    script = "echo 'val loss 0.5'; echo 'train loss 0.25'"
    sweep = *SWEEP, "--trials", 3, "-p", "x=choice(1)", "--metric"
    job = lab.cli(*sweep, "loss", *shell(script), status=1)
    assert job.err.count("Warning: --metric loss cannot be read from `train loss 0.25`") == 1
    assert [trial["cause"] for trial in lab.trials()] == ["bad-value"] * 3
    job = lab.cli(*sweep, "val loss", *shell(script))
    assert job.err.count("read 0.5 from `val loss 0.5`, its first value") == 1
    assert [trial.intermediate_values for trial in lab.study().trials] == [{0: 0.5}] * 3
    assert "read 0.5 from `val loss 0.5`" in lab.cli("replay", 0).err


SLOW_TO_SAVE = """
    import signal, sys, time
    from pathlib import Path

    def save(*_):
        time.sleep(1)  # longer than what a trial leaves behind is given
        print("saved")
        sys.exit(0)

    signal.signal(signal.SIGTERM, save)
    Path("started").touch()
    print("loss=9")
    time.sleep(600)
"""


def test_a_pruned_command_is_ended_with_its_grace(lab):
    lab.write(SLOW_TO_SAVE, "slow.py", prelude="")
    script = f"if [ {{trial_number}} = 5 ]; then {PYTHON} slow.py; fi; echo loss=1; echo loss=1"
    lab.cli(
        "sweep", "--cpu-slots", 1, "--direction", "min", "--trials", 7, "-p", "x=choice(1)",
        "--metric", "loss", "--grace", 60, "--pruner", "median", *shell(script),
    )  # fmt: skip
    assert [t["state"] for t in lab.trials()] == [*["COMPLETE"] * 5, "PRUNED", "COMPLETE"]
    assert "saved" in lab.log(5, "output.log")


def test_a_pruned_command_that_ignores_term_is_killed(lab):
    script = (
        "trap '' TERM; if [ {trial_number} = 5 ]; then setsid sleep 600 & echo loss=9; wait; fi; "
        "echo loss=1; echo loss=1"
    )
    lab.cli(
        "sweep", "--cpu-slots", 1, "--direction", "min", "--trials", 6, "-p", "x=choice(1)",
        "--metric", "loss", "--grace", 0.2, "--pruner", "median", *shell(script),
    )  # fmt: skip
    assert lab.trials()[5]["state"] == "PRUNED"
    assert not lab.processes()


def test_a_timed_out_command_stays_timed_out_though_it_exits_well(lab):
    script = "trap 'echo loss=1; exit 0' TERM; sleep 600 & wait"
    lab.cli(*SWEEP, *ONE, "--metric", "loss", "--trial-timeout", 1, *shell(script), status=1)
    assert lab.trials()[0]["cause"] == "timeout"


def test_an_interrupted_command_has_its_grace_even_below_a_shell(lab):
    lab.write(SLOW_TO_SAVE, "slow.py", prelude="")
    job = lab.start(*SWEEP, *ONE, "--metric", "loss", *shell(f"{PYTHON} slow.py; echo after"))
    lab.wait_for_file("started")
    job.process.send_signal(signal.SIGINT)
    job.finish(130)
    assert lab.trials()[0]["cause"] == "interrupted"
    assert "saved" in lab.log(0, "output.log")


@pytest.mark.parametrize("storage", [[], ["--storage", "sqlite:///study.db"]])
@pytest.mark.slow
def test_resume_and_replay_need_no_space_file(lab, storage):
    space = lab.path / "space.yaml"
    space.write_text("""
        method: grid
        metric: {name: loss, goal: minimize}
        command: [sh, train.sh, "${args_no_hyphens}"]
        parameters: {x: {values: [1, 2, 3, 4]}}
    """)
    (lab.path / "train.sh").write_text(
        'echo "$1" >> begun; while [ ! -e go ]; do sleep 0.02; done; echo "loss=${1#x=}"'
    )
    job = lab.start("sweep", "--cpu-slots", 2, "--space", space, *storage)
    wait_for(lambda: len(lab.wait_for_file("begun").read_text().split()) == 2)
    job.process.kill()
    wait_for(lambda: not lab.processes())
    space.unlink()
    (lab.path / "go").touch()
    lab.cli("resume")
    done = [trial for trial in lab.trials() if trial["state"] == "COMPLETE"]
    assert sorted(trial["values"][0] for trial in done) == [1, 2, 3, 4]
    replayed = lab.cli("replay", done[-1]["number"])
    assert replayed.out == f"loss={done[-1]['params']['x']}\n"
    assert len(lab.trials()) == 6


def test_a_space_files_target_macros_and_rounding(lab):
    lab.write(RECORD, "train.py", prelude="")
    size = {"distribution": "q_log_uniform_values", "min": 16, "max": 256, "q": 16}
    space = {
        "name": "birds",
        "program": "train.py",
        "command": ["${env}", "${interpreter}", "${program}", "${args_json_file}", "${args}"],
        "metric": {"name": "loss", "goal": "minimize", "target": 1},
        "parameters": {"data": {"parameters": {"size": size}}},
    }
    job = lab.cli("sweep", "--cpu-slots", 1, "--space", "-", stdin=json.dumps(space, indent="\t"))
    (trial,), ((path, flag),) = lab.trials(), calls(lab)
    size = trial["params"]["data.size"]
    assert size % 16 == 0 and flag == f"--data={{'size': {size}}}"
    assert json.loads((lab.path / path).read_text()) == {"data": {"size": size}}
    assert "name a parameter data.size instead of nesting it" in job.err
    assert "Not used from the space file: name" in job.err


def test_a_grid_without_a_metric_succeeds_by_exit_status(lab):
    space = {
        "method": "grid",
        "command": ["sh", "-c", "exit $2", "sh", "${args_no_equals}"],
        "parameters": {"status": {"values": [0, 3]}},
    }
    sweep = ("sweep", "--cpu-slots", 2, "--space", "-")
    job = lab.cli(*sweep, stdin=json.dumps(space))
    assert "trials succeed by their exit status" in job.err
    assert {t["params"]["status"]: t["state"] for t in lab.trials()} == {0: "COMPLETE", 3: "FAIL"}
    job = lab.cli(*sweep, stdin=json.dumps(space | {"method": "bayes"}), status=2)
    assert "has no metric" in job.err


@pytest.mark.parametrize(
    ("metric", "flags", "words"),
    [
        ("{name: val/ndcg}", [], "goal: maximize"),
        ("{name: loss, goal: minimize}", ["--metric", "accuracy"], "no default direction"),
    ],
)
def test_a_metric_without_a_goal_of_its_own_is_refused(lab, metric, flags, words):
    space = f"{{command: ['true'], metric: {metric}, parameters: {{x: {{value: 1}}}}}}"
    assert words in lab.cli("sweep", "--space", "-", *flags, stdin=space, status=2).err


def test_a_missing_goal_is_to_minimize_and_priors_reach_the_command(lab):
    (lab.path / "space.yaml").write_text("""
        method: random
        run_cap: 4
        metrics: [{name: loss}, {name: size, goal: maximize, impute: best}]
        command: [echo, "${args_no_hyphens}"]
        parameters:
          loss: {distribution: normal, mu: 50, sigma: 0.1}
          size: {values: [1, 2], probabilities: [0, 1]}
    """)
    job = lab.cli("sweep", "--cpu-slots", 2, "--space", "space.yaml")
    assert "loss has no goal, so it is minimized" in job.err and "sampler Random" in job.err
    assert [direction.name for direction in lab.study().directions] == ["MINIMIZE", "MAXIMIZE"]
    assert [trial.values for trial in lab.study().trials] == [[pytest.approx(50, abs=0.6), 2]] * 4


@pytest.mark.parametrize(
    ("script", "command", "mark", "arguments"),
    [
        ("import wandb", ["${args}"], "format=2", ["--a={'b': 1}"]),
        ("add_argument('--a.b')", ["${args}"], "format=2", ["--a={'b': 1}"]),
        ("import hydra", ["${args_override_hydra}"], "format=2", ["++a.b=1"]),
        ("import wandb", ["${args}"], "as=agent", ["--a={'b': 1}"]),
        ("add_argument('--a.b')", ["${args}"], "as=agent", ["--a.b=1"]),
        ("import hydra", ["${args_no_hyphens}"], "as=agent", ["a.b=1"]),
        ("import wandb", ["${args}"], "", ["--a.b=1"]),
        ("lr = wandb.config.lr", [], "as=agent", []),
        ("import trainer", [], "", ["--a.b=1"]),
        ("wandb.config.update(args)", [], "as=agent", ["--a.b=1"]),
        ("wandb.config.update(args)", [], "format=2", []),
    ],
)
def test_arguments_are_wandbs_or_as_a_stored_sweep_had_them(
    tmp_path, script, command, mark, arguments
):
    (tmp_path / "train.py").write_text(script)
    space = {
        "command": [PYTHON, str(tmp_path / "train.py"), *command],
        "parameters": {"a": {"parameters": {"b": {"value": 1}}}},
    }
    args = SweepRequest((), (), json.dumps(space), ()).to_args()
    request = SweepRequest.from_args([*args[:-2], *mark.split(), "--"])
    file = request.space_file("space")
    line = plan_delivery(request, file, request.searched(file), script).command_line
    assert line.fill({"a.b": Value(1, "1")}, {})[2:] == arguments


@pytest.mark.parametrize(
    ("mark", "given", "strict"),
    [([], "", False), ([], "strict: true", True), (["as=agent"], "", True)],
)
def test_early_terminate_stays_as_strict_as_it_was_started(mark, given, strict):
    text = f"early_terminate: {{type: hyperband, min_iter: 2, {given}}}"
    request = SweepRequest.from_args([f"space={text}", *mark, "--"])
    assert SweepRequest.from_args(request.to_args()).space_file("s").brackets.strict == strict


def test_a_stored_sweep_that_had_dotted_names_keeps_them(lab):
    lab.write("import sys, options\nprint('loss=1', sys.argv[1:])", "train.py", prelude="")
    lab.write("NAMES = ['--a.b']", "options.py", prelude="")
    nested = {"a": {"parameters": {"b": {"value": 1}}}}
    space = {"command": [PYTHON, "train.py", "${args}"], "parameters": nested}
    lab.cli(*SWEEP, "--metric", "loss", "--trials", 1, "--space", "-", stdin=json.dumps(space))
    log = lab.folder / "events.jsonl"
    log.write_text(log.read_text().replace('"format=2"', '"as=agent"'))
    lab.cli("resume", "--trials", 2)
    assert "--a={" in lab.log(0, "output.log") and "--a.b=1" in lab.log(1, "output.log")


def test_a_trial_that_never_got_its_parameters_fails(lab):
    lab.write("print('loss=1')", "train.py", prelude="")
    space = {"command": [PYTHON, "train.py"], "parameters": {"x": {"value": 1}}, "run_cap": 1}
    job = lab.cli(*SWEEP, "--metric", "loss", "--space", "-", stdin=json.dumps(space), status=1)
    assert "never called wandb.init" in job.err


def test_early_terminate_ends_a_poor_command_at_its_bracket(lab):
    (lab.path / "space.yaml").write_text("""
        metric: {name: score, goal: maximize}
        parameters: {x: {value: 1}}
        run_cap: 2
        early_terminate: {type: hyperband, min_iter: 2}
    """)
    script = (
        "for i in 1 2; do echo score=-{trial_number}; done; [ {trial_number} = 0 ] || sleep 600"
    )
    lab.cli("sweep", "--cpu-slots", 1, "--space", "space.yaml", *shell(script))
    assert [(t["state"], t["step"]) for t in lab.trials()] == [("COMPLETE", 1), ("PRUNED", 1)]


@pytest.mark.slow
def test_a_flood_of_values_ends_with_the_last(lab):
    lab.cli(*SWEEP, *ONE, "--metric", "loss", *shell("seq -f loss=%.0f 200000"))
    assert lab.trials()[0]["values"] == [200_000]
    assert (lab.folder / "events.jsonl").read_text().count('"Reported"') < 12_000


@pytest.mark.frameworks
@needs("torch")
def test_two_torchrun_trials_run_side_by_side_and_rank_0_reports(lab):
    lab.write(
        """
        import os, sys, time, torch, torch.distributed as dist, gpusched
        from pathlib import Path
        dist.init_process_group("gloo")
        Path(f"port-{os.environ['MASTER_PORT']}").touch()
        while len(list(Path().glob("port-*"))) < 2:
            time.sleep(0.02)
        total = torch.tensor(float(sys.argv[1]))
        dist.all_reduce(total)
        gpusched.report(total + 100 * dist.get_rank(), 0)
        dist.destroy_process_group()
        """,
        "train.py",
        prelude="",
    )
    lab.cli(
        *SWEEP, "--sampler", "grid", "-p", "x=choice(1,2)", "--",
        PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", 2, "train.py", "{x}",
    )  # fmt: skip
    results = {t.params["x"]: (t.value, t.intermediate_values) for t in lab.study().trials}
    assert results == {1: (2, {0: 2}), 2: (4, {0: 4})}


@pytest.mark.frameworks
@needs("accelerate")
def test_accelerate_launch_keeps_the_trials_port_and_gpus(lab):
    lab.machine(2)
    (lab.path / "config.yaml").write_text(
        "{distributed_type: MULTI_GPU, num_processes: 2, gpu_ids: '6,7', main_process_port: 29511}"
    )
    note = 'echo "$1 $MASTER_PORT $CUDA_VISIBLE_DEVICES" >> seen'
    (lab.path / "note.sh").write_text(note)
    launch = f"{PYTHON} -m accelerate.commands.launch --config_file config.yaml --no_python"
    job = f"sh note.sh N; {launch} sh note.sh N\n"
    lab.cli("queue", "--gpus", 2, "-", stdin=job.replace("N", "a") + job.replace("N", "b"))
    seen = (lab.path / "seen").read_text().splitlines()
    assert len(seen) == 6 and len(set(seen)) == 2


@pytest.mark.slow
def test_the_examples(lab):
    shutil.copytree(ROOT / "examples" / "sweep", lab.path, dirs_exist_ok=True)
    lab.cli("sweep", "--cpu-slots", 2, "--space", "sweep.yaml", "--seed", 0)
    assert len(lab.study().trials) == 20 and lab.study().best_value < 0.02
    lab.cli(*SWEEP, "--sampler", "grid", "-p", "level=int(1,9)", "--", "./compress.sh", "{level}")
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 9


def test_a_signal_to_every_process_interrupts_the_trial_and_gives_no_result(lab):
    script = "trap 'exit 0' TERM; echo loss=1; touch started; sleep 600 & wait"
    job = lab.start(*SWEEP, *ONE, "--metric", "loss", *shell(script))
    lab.wait_for_file("started")
    signal_all(lab.processes(), signal.SIGTERM)  # as Slurm and systemd do
    job.finish(143)
    assert lab.trials()[0]["cause"] == "interrupted"
