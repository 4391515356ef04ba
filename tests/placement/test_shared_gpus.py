"""Several trials on a GPU, other people on the server, and MIG: with real processes."""

import json
import signal

import fake_gpu
import pytest
from fake_gpu import Foreign, Gpu
from lab import wait_for

from gpusched._devices.claims import holder_of

HOLDS = """
import fake_gpu

def objective(trial):
    trial.set_user_attr("on", fake_gpu.allocate(int(os.environ.get("MIB", 10))))
    names = "TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE"
    trial.set_user_attr("growth", [os.environ.get(name) for name in names])
    meet(trial, int(os.environ.get("TOGETHER", 1)))
    until(os.environ.get("UNTIL", "."))
    return 0
"""


def attempts_of(lab, *folder):
    return [attempt for trial in lab.trials(*folder) for attempt in trial["attempts"]]


def most_at_once(attempts, gpu):
    on_it = [attempt for attempt in attempts if attempt["gpus"] == [gpu.uuid]]
    counts = (sum(b["started"] <= a["started"] < b["ended"] for b in on_it) for a in on_it)
    return max(counts, default=0)


def sampled_memory(lab, mib):
    """Whether the run has logged a look at its first GPU with so much in use."""
    logs = lab.path.glob("gpusched-runs/*/events.jsonl")
    lines = [line for log in logs for line in log.read_text().split("\n")[:-1]]
    gpus = [json.loads(line)["gpus"][0] for line in lines if '"GpusSampled"' in line]
    return any(gpu["total_memory"] - gpu["free_memory"] >= mib * 2**20 for gpu in gpus)


def test_per_gpu_spreads_first_and_keeps_frameworks_from_taking_all(lab):
    gpus = lab.machine([Gpu(), Gpu(), Gpu(compute_mode=fake_gpu.EXCLUSIVE_PROCESS)])
    env = {"TOGETHER": "5", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    job = lab.run(HOLDS, "--per-gpu", 2, "--trials", 8, env=env)
    attempts = attempts_of(lab)
    assert [most_at_once(attempts, gpu) for gpu in gpus] == [2, 2, 1]
    assert [a["gpus"] for a in attempts[:3]] == [[gpu.uuid] for gpu in gpus]
    assert "5 at once" in job.err and "exclusive-process" in job.err
    growth = [trial.user_attrs["growth"] for trial in lab.study().trials]
    assert growth[:3] == [["true", "true"], ["true", "true"], [None, "true"]]


def test_gpu_memory_fills_unequal_gpus_around_a_display_server(lab):
    sizes = [Gpu(4000), Gpu(13000), Gpu(20000)]
    gpus = lab.machine(sizes, [Foreign(2, 77, 3000, "graphics"), Foreign(1, 78, 300)])
    job = lab.run(
        HOLDS, "--gpu-memory", "6000MiB", "--trials", 8, env={"TOGETHER": "4", "MIB": "6000"}
    )
    attempts = attempts_of(lab)
    assert [attempt["cause"] for attempt in attempts] == [None] * 8
    assert [most_at_once(attempts, gpu) for gpu in gpus] == [0, 2, 2]
    assert "GPU 0 is left out" in job.err and "Waiting" not in job.err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--gpu-memory", "16GiB"], ["16384 MiB", "GPU 0: 15.7 GiB (16084 MiB)"]),
        (["--gpu-memory", "9GiB", "--gpus", 2], ["only 1 of the 2", "8000 MiB"]),
        (["--per-gpu", 2, "--cpu-slots", 2], ["--cpu-slots uses none"]),
    ],
)
def test_what_can_never_be_met_is_refused_with_the_numbers(lab, options, words):
    lab.machine([Gpu(16384, reserved_mib=300), Gpu(8000)])
    job = lab.run(HOLDS, *options, status=2)
    assert all(word in job.err for word in words) and "Traceback" not in job.err, job.err
    assert not (lab.path / "gpusched-runs").exists()


@pytest.mark.parametrize("blind", [False, True])
def test_packing_never_changes_which_trials_succeed(lab, blind):
    sizes = [Gpu(mib, process_memory_unknown=blind) for mib in (8000, 16000)]
    _, large = lab.machine(sizes, pid_offset=10**6 * blind)
    source = """
    import fake_gpu

    def objective(trial):
        fake_gpu.allocate(100)
        meet(trial, 4)
        fake_gpu.allocate([20000, 12000, 7000, 7000, 7000, 100, 100, 100][trial.number])
        return 0
    """
    lab.run(source, "--per-gpu", 2, "--trials", 8)
    trials = lab.trials()
    assert [trial["cause"] for trial in trials] == ["gpu-oom"] + [None] * 7
    for trial in trials[:2]:
        last = trial["attempts"][-1]
        assert len(trial["attempts"]) == 2
        assert last["gpus"] == [large.uuid] and not last["usage"]["shared"]


def test_a_busy_gpu_is_passed_over_and_taken_up_when_it_comes_free(lab):
    gpus = lab.machine(2, [Foreign(0, 4242, 9000)])
    lab.write(HOLDS)
    job = lab.start("run", "study.py", "--trials", 2, env={"TOGETHER": "2"})
    job.wait_to_say("Waiting for GPU 0: process 4242")
    lab.machine(gpus)
    assert "holds 8.8 GiB" in job.finish().err and job.err.count("Waiting") == 1
    assert [a["gpus"] for a in attempts_of(lab)] == [[gpus[1].uuid], [gpus[0].uuid]]


def test_a_count_takes_the_freest_and_then_whichever_comes_free(lab):
    jobs = [Foreign(0, 11, 9000), Foreign(1, 12, 5000), Foreign(3, 13, 12000)]
    gpus = lab.machine(4, jobs)
    lab.write(HOLDS)
    job = lab.start("run", "study.py", "--gpus", 2, "--trials", 6, env={"TOGETHER": "2"})
    job.wait_to_say("Waiting for GPU 1")
    lab.machine(gpus, jobs[:2])
    job.finish()
    assert {a["gpus"][0] for a in attempts_of(lab)} == {gpus[2].uuid, gpus[3].uuid}


def test_a_wait_is_bounded_and_busy_gpus_can_be_used_regardless(lab):
    bystander = lab.spawn("sleep", "600").process
    lab.machine(1, [Foreign(0, bystander.pid, 9000)])
    job = lab.run(HOLDS, "--trials", 1, "--wait-timeout", "0.2s", status=1)
    assert "No GPU came free in 0.2s" in job.err and f"process {bystander.pid} of " in job.err
    lab.run(HOLDS, "--trials", 1, "--use-busy-gpus")
    assert attempts_of(lab)[0]["usage"]["shared"]
    assert bystander.poll() is None


def test_a_run_waits_for_anothers_claim_which_vanishes_when_that_is_killed(lab):
    lab.machine(1)
    lab.write(HOLDS)
    first = lab.start("run", "study.py", "--trials", 1, "--dir", "a", env={"UNTIL": "never"})
    lab.wait_for_file("here-0")
    second = lab.start("run", "study.py", "--trials", 1, "--dir", "b")
    second.wait_to_say(f"another gpusched run (process {first.process.pid} of ")
    first.process.send_signal(signal.SIGKILL)
    second.finish()
    assert [trial["state"] for trial in lab.trials("b")] == ["COMPLETE"]


def test_two_runs_that_start_together_take_different_gpus(lab):
    gpus = lab.machine(2)
    lab.write(HOLDS.replace("meet(trial,", "Path(f'on-{os.getpid()}').touch(); meet(trial,"))
    options = "run", "study.py", "--gpus", 1, "--trials", 1, "--dir"
    jobs = [lab.start(*options, name, env={"UNTIL": "go"}) for name in "ab"]
    wait_for(lambda: len(list(lab.path.glob("on-*"))) == 2)
    (lab.path / "go").touch()
    for job in jobs:
        job.finish()
    assert {attempts_of(lab, name)[0]["gpus"][0] for name in "ab"} == {gpu.uuid for gpu in gpus}


@pytest.mark.parametrize("mask", [None, "uuid", "old"])
def test_each_mig_instance_is_a_slot_and_its_parent_is_not(lab, mask):
    split, whole = lab.machine([Gpu(40000, mig=(10000, 10000, 20000)), Gpu()])
    expected, env = [*split.instances, whole], {}
    if mask:
        expected = [split.instances[1]]
        old = f"MIG-{split.uuid}/2/0"
        env["CUDA_VISIBLE_DEVICES"] = old if mask == "old" else expected[0].uuid
    job = lab.run(HOLDS, "--trials", 5, env=env | {"TOGETHER": str(len(expected))})
    assert {t.user_attrs["on"] for t in lab.study().trials} == {gpu.uuid for gpu in expected}
    assert f"{len(expected)} at once" in job.err and "GPU 0 MIG 1" in job.err


def test_under_the_users_mps_daemon_an_exclusive_gpu_is_shared_and_named_by_uuid(lab):
    (gpu,) = lab.machine([Gpu(compute_mode=fake_gpu.EXCLUSIVE_PROCESS)], [Foreign(0, 9, 30)])
    lab.write("", "mps/control", prelude="")
    source = """
    def objective(trial):
        meet(trial, 2)
        assert os.environ["CUDA_VISIBLE_DEVICES"].startswith("GPU-")
        return 0
    """
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(lab.path / "mps")}
    lab.run(source, "--per-gpu", 2, "--trials", 2, env=env)
    assert most_at_once(attempts_of(lab), gpu) == 2


@pytest.mark.parametrize("blind", [False, True])
def test_what_a_trial_used_is_recorded(lab, blind):
    gpu = Gpu(reserved_mib=200, process_memory_unknown=blind)
    lab.machine([gpu], [Foreign(0, 5, 400, "graphics")], pid_offset=10**6 * blind)
    lab.write(HOLDS)
    job = lab.start("run", "study.py", "--trials", 1, env={"MIB": "3000", "UNTIL": "go"})
    wait_for(lambda: sampled_memory(lab, 3000))
    (lab.path / "go").touch()
    assert "--per-gpu auto" not in job.finish().err
    (attempt,) = attempts_of(lab)
    usage = attempt["usage"]
    assert usage["peak_gpu_memory"] == 3000 * 2**20 and not usage["shared"]
    assert 0 < usage["utilization"] <= 90 and usage["peak_rss"] > 10 * 2**20
    watts = usage["energy_joules"] / (attempt["ended"] - attempt["started"])
    assert watts == pytest.approx(100, rel=0.3)  # what the stand-in draws


def test_a_run_that_left_its_gpu_idle_suggests_packing(lab):
    lab.machine(1)
    source = """
    def objective(trial):
        log = Path(gpusched.current().dir).parents[1] / "events.jsonl"
        while log.read_text().count('"GpusSampled"') < 2:
            time.sleep(0.05)
        return 0
    """
    job = lab.run(source, "--trials", 2)
    assert job.err.count("--per-gpu auto") == 1 and "0% busy" in job.err


def test_auto_adds_neighbours_while_they_fit_although_nvml_names_no_process(lab):
    (gpu,) = lab.machine([Gpu(process_memory_unknown=True)], pid_offset=10**6)
    source = """
    import itertools, fake_gpu

    def objective(trial):
        fake_gpu.allocate(5000)
        Path(f"here-{trial.number}").touch()
        for step in itertools.count():
            time.sleep(0.05)
            trial.report(0, step)
            if Path("here-1").exists() and (trial.number > 1 or step > 70):
                return 0
    """
    lab.run(source, "--per-gpu", "auto", "--trials", 4)
    attempts = attempts_of(lab)
    assert [attempt["cause"] for attempt in attempts] == [None] * 4
    assert most_at_once(attempts, gpu) == 2  # three would leave no margin
    assert attempts[1]["usage"]["energy_joules"] is None


def test_a_job_that_arrives_in_mid_run_is_left_its_gpu(lab):
    gpus = lab.machine(2, pid_offset=10**6)
    source = """
    import fake_gpu

    def objective(trial):
        fake_gpu.allocate(100)
        meet(trial, 2)
        until("go" if trial.number == 0 else "end")
        return 0
    """
    lab.write(source)
    job = lab.start("run", "study.py", "--trials", 4)
    lab.wait_for_file("here-1")
    lab.machine(gpus, [Foreign(0, 4242, 9000)], pid_offset=10**6)
    wait_for(lambda: sampled_memory(lab, 9000))
    (lab.path / "go").touch()
    job.wait_to_say("Waiting for GPU 0: process 4242")
    (lab.path / "end").touch()
    job.finish()
    assert attempts_of(lab)[-1]["gpus"] == [gpus[1].uuid]


def test_a_gpu_that_is_given_back_is_free_for_another_run_and_can_return(lab):
    (gpu,) = lab.machine(1)
    lab.write(HOLDS)
    job = lab.start("run", "study.py", "--trials", 2, env={"UNTIL": "go"})
    lab.wait_for_file("here-0")
    lab.cli("control", "give-back", 0)
    assert holder_of(gpu.uuid)
    (lab.path / "go").touch()
    job.wait_to_say("Waiting for GPU 0: given back")
    wait_for(lambda: holder_of(gpu.uuid) is None)
    lab.cli("control", "add-gpu", 0)
    job.finish()
