"""`--early-stop`, through real processes."""

import signal
import sys

import pytest

# One at a time: the first trial is good, the second hopeless, and the third the best.
SEARCH = """
import logging
logging.basicConfig(level="INFO")

def values(trial):
    x = trial.suggest_float("x", 0, 9)
    return [(step, x + 1 / 2**step) for step in range(4)]

def search(objective, name, early_stop="val_loss", direction="minimize", xs=(1, 5, 0), **options):
    study = optuna.create_study(direction=direction, pruner=optuna.pruners.NopPruner())
    for x in xs:
        study.enqueue_trial({"x": x})
    def with_cleanup(trial):
        try:
            return objective(trial)
        finally:
            if sys.exc_info()[1]:
                print("val_loss=99")
            print("has cleaned up")
    gpusched.optimize(study, with_cleanup if "bare" not in name else objective, len(xs), cpu_slots=1,
                      early_stop=early_stop, run_dir=name, **options)
    assert type(study.pruner).__name__ == "NopPruner"
    return study

def outcome(study):
    return [(trial.state.name, trial.value) for trial in study.trials]

EXPECTED = [("COMPLETE", 1.125), ("PRUNED", 6.0), ("COMPLETE", 0.125)]
"""

SOURCES = """
def in_child(function):
    if (pid := os.fork()) == 0:
        function()
        os._exit(0)
    os.waitpid(pid, 0)

def in_thread(function):
    import threading
    (thread := threading.Thread(target=function)).start()
    thread.join()

def swallowing(text):
    try:
        print(text)
    except Exception:
        pass

AT_ONCE = {
    "print": lambda t, step, value: swallowing(f"epoch {step}: val_loss={value}"),
    "logging": lambda t, step, value: logging.info("val_loss: %s", value),
    "bare-form": lambda t, step, value: print("val_loss", value),
    "json": lambda t, step, value: print(json.dumps({"step": 10 * step + 7, "val_loss": value})),
    "log": lambda t, step, value: (gpusched.log(step, val_loss=value), print("val_loss=0")),
    "report": lambda t, step, value: t.report(value, step),
    "report-function": lambda t, step, value: gpusched.report(value, step),
}
LATER = {
    "thread": lambda t, step, value: in_thread(lambda: gpusched.log(step, val_loss=value)),
    "bare-native": lambda t, step, value: os.write(1, f"val_loss={value}\\n".encode()),
    "bare-system": lambda t, step, value: os.system(f"echo val_loss={value}; sleep {300 * (value > 5)}"),
    "report-child": lambda t, step, value: in_child(lambda: t.report(value, step)),
    "python": lambda t, step, value: subprocess.run(
        [sys.executable, "-c", f"import gpusched; gpusched.log({step}, val_loss={value})"]),
}
for name, emit in (AT_ONCE | LATER).items():
    def objective(trial):
        for step, value in values(trial)[:: 3 if name == "python" else 1]:
            emit(trial, step, value)
            if value > 5:
                assert name in LATER
                time.sleep(300)
        return value
    study = search(objective, name, "report" if "report" in name else "val_loss")
    assert outcome(study) == EXPECTED, (name, outcome(study))
"""


def test_each_source_stops_the_hopeless_trial_and_lets_it_clean_up(lab):
    job = lab.python(SEARCH + SOURCES)
    logs = {path.parts[-4]: path.read_text() for path in lab.path.glob("*/trials/1/output.log")}
    assert len(logs) == 12
    for name, log in logs.items():
        step = 7 if name == "json" else 0
        assert f"stopped early at step {step}: " in log, name
        assert f"is 6, against 2 of trial 0 at step {step}; it is behind 1 of 1 other" in log, name
        assert "bare" in name or "has cleaned up" in log, name
    assert "Early stopping goes by val_loss, once the trials show its direction" in job.err
    assert "is to minimize val_loss, as the trials have shown" in job.err
    assert "Warning" not in job.err


def test_the_script_keeps_its_own_reports_pruning_and_errors(lab):
    checks = """
def reports_accuracy(trial):
    for step, value in values(trial):
        trial.report(-value, step)
        print(f"val_loss={value}")
    return -value

study = search(reports_accuracy, "bare-own", "val_loss:min", "maximize", start_method="forkserver")
assert outcome(study) == [(state, -value) for state, value in EXPECTED]
assert study.trials[0].intermediate_values == {0: -2, 1: -1.5, 2: -1.25, 3: -1.125}

def asks(trial):
    for step, value in values(trial):
        trial.report(value, step)
        if trial.should_prune():
            trial.set_user_attr("own way", True)
            raise optuna.TrialPruned
    return value

study = search(asks, "asks", "report")
assert outcome(study) == EXPECTED and study.trials[1].user_attrs == {"own way": True}

def is_signalled_late(trial):
    try:
        for step, value in values(trial):
            print(f"val_loss={value}")
    except BaseException:
        pass
    if value > 5:
        signal.raise_signal(signal.SIGRTMIN + 8)  # as the thread that has seen the verdict too
    trial.set_user_attr("has saved", True)
    return value

study = search(is_signalled_late, "bare-late")
assert outcome(study) == EXPECTED and study.trials[1].user_attrs == {"has saved": True}

def catches_all(trial):
    try:
        for step, value in values(trial):
            gpusched.log(step, val_loss=value)
    except BaseException:
        return -1.0
    return value if value > 1 else 1 / 0

study = search(catches_all, "catches")
assert outcome(study) == [*EXPECTED[:2], ("FAIL", None)]
"""
    job = lab.python(SEARCH + checks)
    assert "goes by val_loss, to minimize (as given)" in job.err
    assert "opposite direction" not in job.err
    assert "stopped early at step 0" in (lab.path / "asks/trials/1/output.log").read_text()


def test_the_run_tells_of_a_missing_name_a_wrong_direction_and_what_it_could_save(lab):
    checks = """
def prints(trial, sign=1):
    for step, value in values(trial):
        print(f"train_loss={value} val acc: 0.5")
        gpusched.log(step, lr=0.1, loss=value)
    return sign * value

def reports(trial):
    for step, value in values(trial):
        trial.report(value, step)
    return value

def section(name):
    print(f"== {name}", file=sys.stderr, flush=True)

section("missing")
assert {t.state.name for t in search(prints, "bare-1").trials} == {"COMPLETE"}
section("no report")
assert {t.state.name for t in search(prints, "bare-2", "report", xs=[1]).trials} == {"COMPLETE"}
section("opposed")
search(lambda trial: prints(trial, -1), "3", "loss:max", "maximize", xs=(1, 2, 3))
section("survives")
search(reports, "5", None)
section("logged")
search(prints, "6", None)
section("nothing to save")
search(reports, "9", None, xs=(3, 2, 1))
section("lost")
def starts_slowly(trial):
    for step, value in values(trial):
        trial.report(value := -1 if (trial.number, step) == (1, 3) else value, step)
    return value
search(starts_slowly, "7", None)
section("no curves")
search(lambda trial: values(trial)[0][1], "8", "none")
for directions, refused in [(["minimize"] * 2, "loss"), (["minimize"], True)]:
    try:
        gpusched.optimize(optuna.create_study(directions=directions), prints, 1, cpu_slots=1, early_stop=refused)
    except gpusched.SetupError as error:
        print(error)
"""
    job = lab.python(SEARCH + checks)
    said = dict(part.split("\n", 1) for part in job.err.split("== ")[1:])
    assert "Trial 0 has ended with no value of val_loss" in said["missing"]
    assert "Names seen: loss, train_loss, val acc, lr." in said["missing"]
    assert "no value of trial.report" in said["no report"] and "train_loss" in said["no report"]
    assert "was to maximize loss, but the trials show the opposite" in said["opposed"]
    assert "--early-stop loss:min" in said["opposed"]
    saving = "would have saved 25% of the steps (3 of 12), and the best trial would"
    assert f"--early-stop report {saving} have survived." in said["survives"].split("Finished")[1]
    assert f"--early-stop loss {saving} have survived." in said["logged"]
    assert f"{saving} not have survived step 0." in said["lost"]
    assert "early-stop" not in said["no curves"] and "would have" not in said["nothing to save"]
    assert "one objective" in job.out and "early_stop=True is neither" in job.out


@pytest.mark.parametrize(
    "storage", [(), pytest.param(("--storage", "sqlite:///s.db"), marks=pytest.mark.slow)]
)
def test_a_resumed_run_judges_by_the_earlier_curves(lab, storage):
    """The replacement goes on from a checkpoint, so its first value must not set the standard."""
    lab.write("""
        def objective(trial):
            x, saved = [1, 0.5, 5, 0.25][trial.suggest_int("n", 0, 3)], gpusched.current().checkpoint_dir / "2"
            for step in range(2 * saved.exists(), 4):
                print(f"val_loss={x + 1 / 2**step}")
                if (x, step) == (0.5, 1):
                    saved.touch(); Path("halfway").touch(); time.sleep(300)
            return x
        study = optuna.create_study(study_name="s", load_if_exists=True)
        for n in range(4):
            study.enqueue_trial({"n": n}, skip_if_exists=True)
        study.optimize(objective, n_trials=4)
    """)
    job = lab.start("run", "study.py", "--cpu-slots", 1, "--early-stop", "val_loss", *storage)
    lab.wait_for_file("halfway")
    job.process.send_signal(signal.SIGKILL)
    job.process.wait()
    lab.cli("resume")
    states = [(trial["params"]["n"], trial["state"]) for trial in lab.trials()]
    assert sorted(states) == [
        *[(0, "COMPLETE"), (1, "COMPLETE"), (1, "FAIL"), (2, "PRUNED"), (3, "COMPLETE")]
    ]


COMMAND = """
import sys, time, gpusched
x = float(sys.argv[1])
try:
    for step in range(3):
        print(f"acc={-x}")
        gpusched.log(step, val_loss=x + 1 / 2**step)
        time.sleep(300 * (x > 4))
finally:
    time.sleep(0.05)
    print("has cleaned up")
"""


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ("--metric acc --direction max --early-stop val_loss:min", [-1, -5]),
        ("--metric val_loss --direction min --early-stop report", [1.25, 6]),
    ],
)
def test_a_swept_command_is_stopped_and_runs_its_finally_blocks(lab, options, values):
    lab.write(COMMAND, "train.py", prelude="")
    script = f"{sys.executable} train.py $((1 + 4 * {{trial_number}})); touch after-{{trial_number}} # {{x}}"
    sweep = "sweep", "--cpu-slots", 1, "--trials", 2, "-p", "x=uniform(0,1)", *options.split()
    lab.cli(*sweep, "--", "sh", "-c", script)
    assert [(t["state"], *t["values"]) for t in lab.trials()] == [
        *zip(["COMPLETE", "PRUNED"], values, strict=True)
    ]
    log = lab.log(1, "output.log")
    assert log.index("has cleaned up") < log.index("stopped early at step 0")
    assert [path.name for path in lab.path.glob("after-*")] == ["after-0"]


def test_a_logged_metric_that_the_output_contradicts_fails_until_it_is_chosen(lab):
    source = """
        import gpusched
        gpusched.log(0, rounded=0.123456, other=0.5)
        print("rounded=0.1235 other=0.25")
    """
    lab.write(source, "train.py", prelude="")
    sweep = "sweep", "--cpu-slots", 1, "--trials", 1, "-p", "x=uniform(0,1)", "--metric", "rounded"
    rest = "--direction", "min,min", "--", sys.executable, "train.py"
    job = lab.cli(*sweep, "--metric", "other", "--dir", "a", *rest, status=1)
    assert lab.trials("a")[0]["cause"] == "bad-value" and "--metric 'logged:other'" in job.err
    lab.cli(*sweep, "--metric", "logged:other", "--dir", "b", *rest)
    assert lab.trials("b")[0]["values"] == [0.123456, 0.5]


def test_a_queue_refuses_it(lab):
    job = lab.cli("queue", "--cpu-slots", 1, "--early-stop", "loss", "-", stdin="true", status=2)
    assert "it has no --early-stop" in job.err


@pytest.mark.slow
def test_all_ranks_end_when_rank_0_is_stopped(lab):
    lab.machine(2)
    source = """
        def objective(trial):
            for step in range(3):
                print(json.dumps({"val_loss": trial.number + 1 / 2**step}))
                time.sleep(300 * trial.number)
            return 0
    """
    lab.run(source, "--trials", 2, "--gpus-per-trial", 2, "--ddp", "--early-stop", "val_loss")
    assert [(t["state"], *t["values"]) for t in lab.trials()] == [("COMPLETE", 0), ("PRUNED", 2)]
