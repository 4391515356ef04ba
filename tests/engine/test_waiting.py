"""What a slow or suspended scheduler, or one slow trial, may not cost the others."""

import asyncio
import signal
import sys
import threading

import optuna
import psutil
from lab import wait_for

import gpusched


def test_time_spent_waiting_for_a_callback_is_not_the_trials(lab):
    source = """
    def objective(trial):
        meet(trial, 3)
        if trial.number == 2:
            Path("hung").write_text(str(os.getpid()))
            time.sleep(600)
        if trial.number == 1:
            until("in-callback")
        return trial.suggest_float("x", 0, 1)

    def outlast_the_limit(study, trial):
        Path("in-callback").touch()
        while Path(f"/proc/{Path('here-2').read_text()}").exists():
            time.sleep(0.05)
        time.sleep(0.5)

    optuna.create_study().optimize(objective, 3, callbacks=[outlast_the_limit])
    """
    lab.run(source, "--cpu-slots", 3, "--trial-timeout", 4)
    assert [trial["cause"] for trial in lab.trials()] == [None, None, "timeout"]


def test_time_spent_waiting_for_a_suspended_scheduler_is_not_the_trials(lab):
    source = """
    def objective(trial):
        meet(trial, 3)
        until("suspended")
        if trial.number == 2:
            time.sleep(600)
        for step in range(2000 * trial.number):  # more than its pipe holds
            trial.report(0, step)
        return trial.suggest_float("x", 0, 1)
    """
    lab.write(source)
    job = lab.start("run", "study.py", "--cpu-slots", 3, "--trials", 3, "--trial-timeout", 5)
    pids = [int(wait_for(lab.wait_for_file(f"here-{n}").read_text)) for n in range(3)]
    job.process.send_signal(signal.SIGSTOP)
    (lab.path / "suspended").touch()
    wait_for(lambda: not psutil.pid_exists(pids[2]))
    job.process.send_signal(signal.SIGCONT)
    job.finish()
    assert [trial["cause"] for trial in lab.trials()] == [None, None, "timeout"]


def test_a_loop_of_calls_still_times_out(lab):
    source = """
    def objective(trial):
        for step in range(10**9):
            trial.report(0, step) if trial.number else trial.params
    """
    lab.run(source, "--cpu-slots", 2, "--trials", 2, "--trial-timeout", 1, status=1)
    assert [trial["cause"] for trial in lab.trials()] == ["timeout"] * 2


def test_one_trials_slow_import_holds_up_no_other(lab):
    library = """
    import os, time
    while "GPUSCHED_TRIAL" not in os.environ:  # in the template, it never ends
        open("preloading", "w").close()
        time.sleep(0.01)
    """
    lab.write(library, "site-packages/slow.py", prelude="")
    source = """
    sys.path.append(os.path.abspath("site-packages"))

    def objective(trial):
        if trial.number == 1:
            import slow
        if trial.number > 1:
            until("preloading")
        return 0
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 4)
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 4


async def test_the_callers_loop_runs_while_the_objective_is_pickled(tmp_path):
    loop, answered = asyncio.get_running_loop(), []

    class Slow:
        def __reduce__(self):
            heard = threading.Event()
            loop.call_soon_threadsafe(heard.set)
            answered.append(heard.wait(10))
            return int, (7,)

    study, value = optuna.create_study(), Slow()
    options = {"cpu_slots": 1, "run_dir": tmp_path, "start_method": "forkserver"}
    await gpusched.optimize_async(study, lambda _: value, 1, **options)
    assert answered == [True] and study.best_value == 7


def test_a_low_limit_on_open_files_is_raised_or_refused_by_name(lab):
    lab.write("def objective(trial):\n    meet(trial, 24)\n    return 0")
    run = f"{sys.executable} -m gpusched run study.py --cpu-slots 24 --trials 24"
    refused = lab.spawn("bash", "-c", f"ulimit -n 60; {run}").finish(2)
    assert "the limit is 60. Raise it (ulimit -n)" in refused.err
    lab.spawn("bash", "-c", f"ulimit -Sn 60; {run}").finish()
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 24


def test_a_value_returned_in_answer_to_a_signal_to_the_whole_job_does_not_count(lab):
    source = """
    scheduler = os.getpid()

    def objective(trial):
        asked = []
        signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
        signal.raise_signal(signal.SIGTERM)  # Slurm reaches the trial first
        import atexit
        atexit.register(os.kill, scheduler, signal.SIGTERM)
        return len(asked)
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 1, status=143)
    assert [(t["state"], t["cause"]) for t in lab.trials()] == [("FAIL", "interrupted")]


def test_a_value_returned_in_answer_to_a_signal_that_asyncio_took_does_not_count(lab):
    source = """
    import asyncio, atexit
    scheduler = os.getpid()

    async def train():
        asked = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asked.set)
        signal.raise_signal(signal.SIGTERM)
        await asked.wait()

    def objective(trial):
        asyncio.run(train())
        atexit.register(os.kill, scheduler, signal.SIGTERM)
        return 0
    """
    lab.run(source, "--cpu-slots", 1, "--trials", 1, status=143)
    assert [(t["state"], t["cause"]) for t in lab.trials()] == [("FAIL", "interrupted")]
