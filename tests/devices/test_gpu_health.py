"""A GPU is taken away only on evidence against it, and comes back unless its fault is fatal."""

import random
import subprocess
from collections import Counter
from dataclasses import replace

import fake_gpu
import pytest
from lab import wait_for

from gpusched._devices.faulty_gpus import FaultEvidence
from gpusched._engine.outages import Outages, after_look
from gpusched._model.devices import Gpu

CRASHES = """
import fake_gpu

study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))

def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    faulty = fake_gpu.visible()[0] in os.environ.get("FAULTY", "").split(",")
    if x < float(os.environ.get("BAD", 0)) or (faulty and not Path("mended").exists()):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if "HOLD" in os.environ:
        until("go")
    time.sleep(0.05)
    return x
"""


def events(lab, kind):
    return (lab.folder / "events.jsonl").read_text().count(f'"type":"{kind}"')


@pytest.mark.parametrize(
    ("count", "bad", "options"),
    [(4, 0.35, []), (2, 0.8, ["--per-gpu", 2, "--retries", 1])],
)
@pytest.mark.slow
def test_parameters_that_crash_cost_no_gpu(lab, count, bad, options):
    gpus = lab.machine(count)
    options = "--trials", 60, "--max-failures", 0, *options
    lab.run(CRASHES, *options, env={"BAD": str(bad)}, status=int(bad > 0.5))  # if most fail
    trials = lab.trials()
    assert events(lab, "GpuWithdrawn") == 0
    assert {a["gpus"][0] for t in trials[-25:] for a in t["attempts"]} == {g.uuid for g in gpus}
    for trial in trials:
        assert trial["cause"] == ("exception" if trial["params"]["x"] < bad else None)
        assert len(trial["attempts"]) <= 2


def test_a_faulty_gpu_costs_two_trials_and_is_tried_again(lab):
    _, bad = lab.machine(2)
    lab.write(CRASHES)
    job = lab.start("run", "study.py", env={"FAULTY": bad.uuid, "HOLD": "1"})
    job.wait_to_say("Waiting for GPU 1")
    wait_for(lambda: events(lab, "AttemptEnded") == 5)
    (lab.path / "go").touch()
    job.wait_to_say("GPU 1 is withdrawn")
    wait_for(lambda: events(lab, "GpuWithdrawn") == 2)
    (lab.path / "mended").touch()
    wait_for(lambda: any(t["attempts"][-1]["gpus"] == [bad.uuid] for t in complete(lab)))
    lab.cli("control", "finish")
    assert "then succeeded elsewhere (RuntimeError: CUDA error" in job.finish().err
    assert Counter(trial["state"] for trial in lab.trials())["FAIL"] == 2


def complete(lab):
    return [trial for trial in lab.trials() if trial["state"] == "COMPLETE"]


def search(gpus, trials, fails):
    """Trials take the GPUs in turn. Returns the GPUs that were set aside, and the trials lost."""
    health, away, blamed, lost = FaultEvidence(), set(), set(), 0
    for number in range(trials):
        away.difference_update(health.readmit(0))
        serving = [gpu for gpu in gpus if gpu not in away]
        gpu = serving[number % len(serving)]
        while fails(number, gpu):
            if not health.failed(number, [gpu], "CUDA error"):
                lost += 1
                break
            gpu = health.gpus_to_retry_on(number, serving, 1)[0]
        else:
            away.update(health.succeeded(number, [gpu], 0))
            blamed |= away
    return blamed, lost


@pytest.mark.parametrize("gpus", ["ab", "abcd"])
def test_sound_gpus_are_never_blamed(gpus):
    for seed in range(20):
        rng = random.Random(seed)
        draws = [rng.random() for _ in range(300)]
        for fails in [
            lambda n, gpu, draws=draws: draws[n] < 0.35,
            lambda n, gpu, draws=draws: draws[n] < (0.98 if n > 100 else 0.02),  # a sampler dwells
            lambda n, gpu, rng=rng: rng.random() < 0.35,  # a race in a kernel
        ]:
            assert search(gpus, 300, fails)[0] == set()


def test_faulty_gpus_do_not_vouch_for_each_other():
    assert search("abcd", 300, lambda n, gpu: gpu in "ab")[0] == {"a", "b"}
    # Their failures must not pass for the usual rate, which would put off the verdict.
    assert search("abcd", 40, lambda n, gpu: gpu in "abc")[0] == {"a", "b", "c"}
    assert search("abcd", 300, lambda n, gpu: gpu == "a") == ({"a"}, 2)
    blamed, lost = search("abcd", 300, lambda n, gpu: gpu == "a" or n % 3 == 0)
    assert blamed == {"a"} and lost <= 100 + 5


def test_few_trials_run_twice_where_all_parameters_fail():
    attempts = []
    search("abcd", 300, lambda n, gpu: not attempts.append(n))
    assert len(attempts) < 300 * 1.2


WAITS = """
import fake_gpu

def objective(trial):
    Path(f"here-{trial.number}").touch()
    until(f"go-{trial.number}")
    fake_gpu.allocate(1)
    return 0
"""


def test_a_passing_nvml_error_costs_neither_the_gpu_nor_a_trial(lab):
    (gpu,) = lab.machine(1)
    lab.write(WAITS)
    job = lab.start("run", "study.py", "--trials", 1)
    lab.wait_for_file("here-0")
    lab.machine([replace(gpu, error=fake_gpu.UNKNOWN)])
    (lab.path / "go-0").touch()
    job.wait_to_say("Waiting for GPU 0: NVML cannot reach it")
    lab.machine([gpu])
    job.finish()
    assert [attempt["cause"] for attempt in lab.trials()[0]["attempts"]] == ["gpu-lost", None]


def test_the_last_gpus_fatal_xid_is_the_runs_error(lab):
    gpus = lab.machine(1)
    lab.write(WAITS)
    job = lab.start("run", "study.py", "--trials", 1)
    lab.wait_for_file("here-0")
    lab.machine(gpus, xids=[(0, 48)])
    said = "No GPU is left. GPU 0: NVML reported the hardware error Xid 48"
    assert f"[gpu-lost]: {said}" in job.finish(1).err


def test_only_a_fatal_outage_outlasts_its_error():
    passing = after_look(None, "Unknown Error", False, 0, patience=20)
    lasting = after_look(passing, "Unknown Error", False, 20, patience=20)
    fatal = after_look(None, "lost", True, 0, patience=20)
    assert [outage.withdraws for outage in (passing, lasting, fatal)] == [False, True, True]
    assert [after_look(o, None, False, 30, 20) for o in (passing, lasting, fatal)] == [
        None,
        None,
        fatal,
    ]


def test_a_gpu_is_back_once_its_killed_process_is_gone():
    outages = Outages(20, lambda *change: None)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        outages.outlived(7, ["a"], [process.pid])
        outages.see("a", Gpu(0, "a"))
        outage = outages.of("a")
    assert f"process {process.pid} of trial 7" in outage.reason and not outage.withdraws
    outages.see("a", Gpu(0, "a"))
    assert outages.of("a") is None
