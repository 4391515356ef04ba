"""Whatever a trial does, the others finish, its cause is named, and nothing is left behind."""

import os
import signal

import psutil
import pytest
from lab import signal_all, wait_for

FAULTS = """
import argparse, ctypes, multiprocessing, threading

def hang_in_native_code():
    threading.Thread(target=waiting_thread, daemon=True).start()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        ctypes.PyDLL(None).sleep(600)

def waiting_thread():
    time.sleep(600)

def exits_cleanly_on_term():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    time.sleep(600)

def daemon_then(action):
    subprocess.run(["setsid", "-f", "sh", "-c", "trap '' TERM; sleep 600"])
    return action()

def double(x):
    return 2 * x

def pool():
    with multiprocessing.get_context("fork").Pool(2) as workers:
        return sum(workers.map(double, [1, 2]))

def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", required=True)
    parser.parse_args()

def out_of_memory():
    raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

FAULTS = {
    "exception": lambda: {}["key"],
    "sys.exit": lambda: sys.exit(0),
    "os._exit": lambda: os._exit(0),
    "parser": parse,
    "segfault": lambda: ctypes.string_at(0),
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "own group": lambda: os.killpg(0, signal.SIGTERM),
    "own keeper": lambda: daemon_then(lambda: (os.kill(os.getppid(), 9), time.sleep(600))),
    "hang": hang_in_native_code,
    "clean exit": exits_cleanly_on_term,
    "daemon": lambda: daemon_then(lambda: 1),
    "daemon and crash": lambda: daemon_then(os.abort),
    "pool": pool,
    "nan": lambda: float("nan"),
    "none": lambda: None,
    "two": lambda: (1, 2),
    "relative": lambda: int(Path("data.txt").read_text()),
    "oom": out_of_memory,
}
study = optuna.create_study()
for name in os.environ["FAULTS"].split(","):
    study.enqueue_trial({"fault": name})

def objective(trial):
    print("before the fault")
    return FAULTS[trial.suggest_categorical("fault", list(FAULTS))]()
"""

# The cause, what the console says, and what else error.log holds.
EXPECTED = {
    "exception": ("exception", "KeyError: 'key'", '{}["key"]'),
    "sys.exit": ("exit", "sys.exit(0) at ", "lambda: sys.exit(0)"),
    "os._exit": ("exit", "exited with status 0 and no result", ""),
    "parser": ("exit", "sys.exit(2)", "An argument parser exited"),
    "segfault": ("signal", "SIGSEGV", "in objective"),
    "sigkill": ("signal", "SIGKILL", "out-of-memory"),
    "own group": ("signal", "SIGTERM", ""),
    "daemon and crash": ("signal", "SIGABRT", "in daemon_then"),
    "nan": ("bad-value", "returned NaN", ""),
    "none": ("bad-value", "returned None", ""),
    "two": ("bad-value", "2 values, but the study has 1 objective", ""),
    "oom": ("gpu-oom", "CUDA out of memory", "in out_of_memory"),
    "daemon": 1,
    "pool": 6,
    "relative": 5,
}
TIMEOUTS = {
    "hang": ("timeout", "timed out after 5s", "in waiting_thread"),
    "clean exit": ("timeout", "timed out after 5s", "in exits_cleanly_on_term"),
}


def check_faults(lab, expected, *options):
    (lab.path / "data.txt").write_text("5")
    flags = ["--cpu-slots", 2, "--trials", len(expected), "--max-failures", 0, *options]
    job = lab.run(FAULTS, *flags, env={"FAULTS": ",".join(expected)}, status=1)
    assert lab.processes() == []
    rows = zip(expected.items(), lab.trials(), lab.study().trials, strict=True)
    for number, ((fault, outcome), shown, stored) in enumerate(rows):
        if isinstance(outcome, int):
            assert (stored.state.name, stored.value) == ("COMPLETE", outcome), fault
            continue
        cause, said, logged = outcome
        assert (stored.state.name, shown["cause"]) == ("FAIL", cause), fault
        (line,) = (x for x in job.err.splitlines() if x.startswith(f"Trial {number} failed"))
        assert said in line and f"trials/{number}/error.log" in line
        for part in (said, logged, f"fault = {fault!r}", "Device: CPU", "before the fault"):
            assert part in lab.log(number), fault


def test_each_fault_is_contained_and_named(lab, method):
    check_faults(lab, EXPECTED, "--start-method", method)


def test_the_timeout_is_hard(lab, method):
    options = ["--start-method", method, "--trial-timeout", 5, "--grace", 0.2]
    check_faults(lab, TIMEOUTS, *options)


def test_a_trial_that_kills_its_keeper_leaves_nothing(lab):
    flags = ["--cpu-slots", 1, "--trials", 2]
    lab.run(FAULTS, *flags, env={"FAULTS": "own keeper,daemon"})
    assert [trial["cause"] for trial in lab.trials()] == ["signal", None]
    assert lab.processes() == []


def test_no_descendant_survives_into_the_next_trial(lab):
    source = """
    import psutil

    def objective(trial):
        if trial.number == 0:
            subprocess.run(["setsid", "-f", "sh", "-c", "trap '' TERM; echo $$ >p; mv p pid; sleep 600"])
            until("pid")
            raise optuna.TrialPruned
        return float(psutil.pid_exists(int(Path("pid").read_text())))
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 2)
    assert lab.trials()[1]["values"] == [0]


def test_the_timeout_fires_while_the_sampler_is_busy(lab):
    source = """
    import psutil

    class Stuck(optuna.samplers.RandomSampler):
        def sample_independent(self, *args):
            while not (pid := Path("here-0").read_text()) or psutil.pid_exists(int(pid)):
                time.sleep(0.01)
            return 0.5

    study = optuna.create_study(sampler=Stuck())

    def objective(trial):
        meet(trial, 2)
        return trial.suggest_float("x", 0, 1) if trial.number else time.sleep(600)
    """
    lab.run(source, "--cpu-slots", 2, "--trials", 2, "--trial-timeout", 3)
    assert [trial["cause"] for trial in lab.trials()] == ["timeout", None]


def test_only_reports_and_output_are_signs_of_life(lab):
    source = """
    def objective(trial):
        step = 0
        while trial.number == 0 or not Path(gpusched.current().dir, "../0/error.log").exists():
            step += 1
            if trial.number:
                time.sleep(0.05)
                print(".", end="") if trial.number == 1 else trial.report(0, step)
        return 0
    """
    lab.run(source, "--cpu-slots", 3, "--trials", 3, "--stall-timeout", 2)
    assert [trial["cause"] for trial in lab.trials()] == ["stalled", None, None]
    assert "in objective" in lab.log(0)


def test_an_unbroken_run_of_failures_stops_the_study_with_one_entry(lab):
    source = """
    def objective(trial):
        raise ValueError(f"bad shape {trial.number}")
    """
    job = lab.run(source, "--cpu-slots", 1, status=1)
    assert len(lab.trials()) == 10
    assert "10 trials [exception]: ValueError: bad shape 0" in job.err
    assert "Stopped after 10 failures in a row" in job.err and "Traceback" not in job.err


def test_failures_in_a_row_are_counted_across_optimize_calls(lab):
    source = """
    study = optuna.create_study()
    for _ in range(9):
        study.optimize(lambda trial: 1 / 0, n_trials=1)
    """
    lab.run(source, "--cpu-slots", 1, "--max-failures", 3, status=1)
    assert len(lab.trials()) == 3


def test_a_suspended_scheduler_does_not_blame_its_trials_for_the_silence(lab):
    lab.write("""
    def objective(trial):
        Path("began").touch()
        for step in range(30):
            trial.report(0, step)
            time.sleep(0.1)
        Path("worked").touch()
        return 0
    """)
    job = lab.start("run", "study.py", "--cpu-slots", 1, "--trials", 1, "--stall-timeout", 2)
    lab.wait_for_file("began")
    job.process.send_signal(signal.SIGSTOP)
    lab.wait_for_file("worked")
    job.process.send_signal(signal.SIGCONT)
    job.finish()
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"]


def test_out_of_memory_can_be_recorded_as_pruned(lab):
    flags = ["--cpu-slots", 1, "--trials", 2, "--prune-on", "oom,timeout"]
    lab.run(FAULTS, *flags, env={"FAULTS": "oom,exception"})
    assert [(t["state"], t["cause"]) for t in lab.trials()] == [
        ("PRUNED", "gpu-oom"),
        ("FAIL", "exception"),
    ]
    assert lab.study().trials[0].system_attrs["gpusched:cause"] == "gpu-oom"


def test_attempts_share_parameters_and_checkpoints(lab):
    source = """
    def objective(trial):
        here = gpusched.current()
        print(trial.suggest_float("x", 0, 1), sorted(os.listdir(here.checkpoint_dir)))
        trial.report(here.attempt, 0)
        with gpusched.atomic_checkpoint(f"saved-{here.attempt}") as path:
            path.write_text("whole")
            if here.attempt == 1:
                os.abort()
        return here.attempt or None
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 1, "--retries", 2)
    (trial,) = lab.study().trials
    assert (trial.value, trial.intermediate_values) == (2, {0: 2})
    x = trial.params["x"]
    assert lab.log(0, "output.log") == f"{x} []\n{x} ['saved-0']\n{x} ['saved-0']\n"
    assert [a["cause"] for a in lab.trials()[0]["attempts"]] == ["bad-value", "signal", None]


def test_only_the_best_checkpoints_are_kept(lab):
    source = """
    def objective(trial):
        (gpusched.current().checkpoint_dir / "model").touch()
        return [3, 1, 4, None, 2][trial.number]
    """
    lab.run(source, "--cpu-slots", 2, "--trials", 5, "--keep-checkpoints", 2)
    kept = {path.parts[-3] for path in lab.folder.glob("trials/*/checkpoint/model")}
    assert kept == {"1", "4", "3"}  # a failed trial may be run again


def test_a_thread_that_outlives_the_objective_costs_no_result(lab):
    source = """
    import threading

    def objective(trial):
        threading.Thread(target=time.sleep, args=[600]).start()
        return 4
    """
    job = lab.run(source, "--cpu-slots", 1, "--trials", 1, "--grace", 0)
    assert "after its objective returned" in job.err and lab.study().best_value == 4


@pytest.mark.parametrize("victims", ["template", "everything"])
def test_a_dead_template_is_replaced(lab, victims):
    source = """
    def objective(trial):
        meet(trial, 1)
        until("go")
        return 0
    """
    lab.write(source)
    job = lab.start("run", "study.py", "--cpu-slots", 1, "--trials", 4, "--retries", 1)
    lab.wait_for_file("here-0")
    scheduler = psutil.Process(job.process.pid)
    signal_all(scheduler.children(recursive=victims == "everything"), signal.SIGKILL)
    (lab.path / "go").touch()
    assert "template process died" in job.finish().err
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 4


def test_a_flood_is_bounded_and_harms_no_other_trial(lab):
    source = """
    def objective(trial):
        if trial.number == 0:
            print("the start")
            for _ in range(500):
                print("x" * 100_000)
            print("the end")
        elif trial.number == 1:
            step = 0
            while step < 1100 or not Path("here-9").exists():
                gpusched.log(step := step + 1, **{f"name-{step}": 0.0})
                trial.report(0, step)
        elif trial.number == 2:
            trial.set_user_attr("model", bytes(257 * 2**20))
        meet(trial, 1)
        return 0
    """
    lab.run(source, "--cpu-slots", 3, "--trials", 10, "--log-limit", "1MiB")
    output = lab.log(0, "output.log")
    assert output.startswith("the start") and output.endswith("the end\n")
    assert len(output) < 2**20 + 100
    trials = lab.trials()
    assert "over the limit of 256 MiB" in trials[2]["message"]
    assert [trial["state"] for trial in trials].count("COMPLETE") == 9
    assert len(trials[1]["metrics"]) == 1000


def test_no_secret_reaches_the_run_folder(lab):
    source = """
    def objective(trial):
        print(os.environ, sys.argv)
        trial.set_user_attr("key", sys.argv[1])
        if not Path("mended").exists():
            raise PermissionError(f"refused {sys.argv[1]}")
        return float(sys.argv[1] == os.environ["WANDB_API_KEY"])
    """
    env = {"WANDB_API_KEY": "s3cr3t-s3cr3t"}
    job = lab.run(source, "--cpu-slots", 1, "--trials", 1, "--", "s3cr3t-s3cr3t", env=env, status=1)
    files = [path for path in lab.folder.rglob("*") if path.is_file()]
    assert "s3cr3t" not in job.err + "".join(path.read_text() for path in files)
    assert "refused [secret:WANDB_API_KEY]" in lab.log(0)
    (lab.path / "mended").touch()
    assert "held the secret WANDB_API_KEY" in lab.cli("resume", status=2).err
    lab.cli("resume", "--rerun-failed", env=env)
    assert lab.study().best_value == 1


STUBBORN = """
def objective(trial):
    trial.suggest_float("x", 0, 1)
    if trial.number in (1, 2):
        subprocess.run(["setsid", "-f", "sleep", "600"])
        signal.signal(signal.SIGTERM, lambda *_: Path(f"term-{trial.number}").touch())
        meet(trial, 2)
        Path("ready").touch()
        time.sleep(600)
    return 0
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_run_in_order(lab, method, number):
    lab.write(STUBBORN)
    flags = ["--cpu-slots", 2, "--trials", 5, "--grace", 0.3, "--start-method", method]
    job = lab.start("run", "study.py", *flags)
    lab.wait_for_file("ready")
    os.killpg(job.process.pid, number)
    last_line = job.finish(128 + number).err.splitlines()[-1]
    assert last_line == f"To resume: gpusched resume gpusched-runs/{lab.folder.name}"
    assert [trial.state.name for trial in lab.study().trials] == ["COMPLETE", "FAIL", "FAIL"]
    assert [trial["cause"] for trial in lab.trials()] == [None, "interrupted", "interrupted"]
    assert lab.processes() == []


def test_a_ctrl_c_leaves_a_trial_its_grace(lab):
    source = """
    def objective(trial):
        signal.signal(signal.SIGTERM, lambda *_: Path("term").touch())
        meet(trial, 1)
        until("term")
        time.sleep(0.5)
        Path("saved").touch()
    """
    lab.write(source)
    job = lab.start("run", "study.py", "--cpu-slots", 1, "--grace", "1h")
    lab.wait_for_file("here-0")
    job.process.send_signal(signal.SIGINT)
    job.finish(130)
    assert (lab.path / "saved").exists()


def test_a_second_ctrl_c_kills_at_once(lab):
    lab.write(STUBBORN)
    job = lab.start("run", "study.py", "--cpu-slots", 2, "--grace", "1h")
    lab.wait_for_file("ready")
    job.process.send_signal(signal.SIGINT)
    lab.wait_for_file("term-1")
    job.process.send_signal(signal.SIGINT)
    job.finish(130)


def test_a_signal_to_every_process_is_an_interruption_not_a_failure(lab):
    lab.write("def objective(trial):\n    meet(trial, 1)\n    time.sleep(600)")
    job = lab.start("run", "study.py", "--cpu-slots", 1)
    lab.wait_for_file("here-0")
    signal_all(reversed(lab.processes()), signal.SIGTERM)
    job.finish(143)
    assert lab.trials()[0]["cause"] == "interrupted"


def test_killing_the_scheduler_ends_every_process(lab, method):
    lab.write(STUBBORN)
    job = lab.start("run", "study.py", "--cpu-slots", 2, "--grace", "1h", "--start-method", method)
    lab.wait_for_file("ready")
    job.process.kill()
    wait_for(lambda: not lab.processes())
    assert "The run was killed" in lab.cli("status").out
    assert lab.temporary_files() == []


def test_a_full_disk_stops_the_run_clearly_and_it_resumes(lab):
    source = """
    import resource
    if not Path("freed").exists():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    def objective(trial):
        return trial.suggest_float("x", 0, 1)
    """
    job = lab.run(source, "--cpu-slots", 2, "--trials", 40, status=1)
    assert "The run folder cannot be written: File too large" in job.err
    assert "Traceback" not in job.err
    (lab.path / "freed").touch()
    lab.cli("resume")
    assert [trial.state.name for trial in lab.study().trials].count("COMPLETE") == 40
