"""Trials on several GPUs, with real processes and torch.distributed over gloo."""

import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import fake_gpu
import pytest
from lab import TWO_RANKS, needs

from gpusched._engine import environment
from gpusched._model.errors import SetupError
from gpusched._model.settings import parse_settings


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"gpus_per_trial": "1.5"}, "use 1, 2 or the range 1-2"),
        ({"gpus_per_trial": "0.25"}, "--per-gpu 4"),
        ({"gpus_per_trial": "1/3"}, "--per-gpu 3"),
        ({"gpus_per_trial": "0"}, "--cpu-slots"),
        ({"gpus_per_trial": "4-2"}, "write 2-4"),
        ({"gpus_per_trial": "-2"}, "neither a number"),
        ({"gpus_per_trial": "2", "cpu_slots": "2"}, "uses none"),
        ({"gpus_per_trial": "1-2", "per_gpu": "auto"}, "Give --per-gpu a number"),
        ({"gpus_per_trial": "1-2", "total_steps": "-5"}, "--total-steps '-5'"),
        ({"gpus_per_trial": "2", "per_gpu": "2"}, "whole GPUs"),
    ],
)
def test_a_width_that_cannot_be_is_refused_with_advice(flags, advice):
    with pytest.raises(SetupError, match=advice):
        parse_settings({}, flags)


def test_a_master_port_is_neither_in_use_nor_another_runs_nor_one_that_linux_hands_out(monkeypatch):
    assert max(environment._PORTS) < 32768
    monkeypatch.setattr(environment, "_PORTS", range(19_000, 20_000))  # apart from other tests
    with environment._reserved_port() as reserved, environment._reserved_port() as used:
        assert reserved != used
    with socket.create_server(("127.0.0.1", used)):
        monkeypatch.setattr(environment, "_PORTS", [reserved, used])
        with environment._reserved_port() as port, socket.create_server(("127.0.0.1", port)):
            assert port == reserved
        with environment._reserved_port(), pytest.raises(SetupError, match="No port"):
            environment._reserved_port().__enter__()


@pytest.mark.slow
def test_a_trial_gets_near_gpus_of_one_model_and_too_many_are_refused(lab):
    other = fake_gpu.Gpu(name="Other GPU")
    gpus = lab.machine([other, *[fake_gpu.Gpu()] * 4, other])
    script = """
        def objective(trial):
            meet(trial, 3)
            seen = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            trial.set_user_attr("port", os.environ["MASTER_PORT"])
            return len(seen)
    """
    lab.run(script, "--gpus-per-trial", "2", "--trials", "3")
    index = {gpu.uuid: number for number, gpu in enumerate(gpus)}
    trials = lab.trials()
    groups = [[index[uuid] for uuid in trial["attempts"][0]["gpus"]] for trial in trials]
    assert groups[0] == [2, 3]  # the only pair of one model on one PCIe switch
    assert sorted(groups) == [[0, 5], [1, 4], [2, 3]]
    assert [trial["values"] for trial in trials] == [[2]] * 3
    assert len({trial.user_attrs["port"] for trial in lab.study().trials}) == 3
    lab.run(
        "objective = id", "--gpus-per-trial", "2", "--trials", "1", env={"FAKE_NVML_NVLINK": "1 3"}
    )
    assert [index[uuid] for uuid in lab.trials()[0]["attempts"][0]["gpus"]] == [1, 3]
    for width, advice in [("7", "pool's 6 GPUs"), ("5", "of one model")]:
        refusal = lab.run(script, "--gpus-per-trial", width, status=2).err
        assert advice in refusal and "--gpus-per-trial 4" in refusal


@pytest.mark.frameworks
@needs("torch")
def test_two_ranks_share_suggestions_and_pruning_and_the_first_failure_is_named(lab):
    lab.machine(4)
    script = """
        import torch, torch.distributed as dist

        class Fickle(optuna.pruners.BasePruner):
            asked = 0
            def prune(self, study, trial):
                self.asked += trial.number == 1
                return trial.number == 1 and self.asked == 3

        study = optuna.create_study(pruner=Fickle())

        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            dist.init_process_group("gloo")
            rank = dist.get_rank()
            assert gpusched.current().device == f"cuda:{rank}"
            try:
                for step in range(4):
                    if rank == 1 and step == 1 and trial.number == 2:
                        raise ValueError("bad batch")
                    if rank == 1 and step == 1 and trial.number == 3:
                        os.kill(os.getpid(), signal.SIGSEGV)
                    total = torch.tensor([x], dtype=torch.float64)
                    dist.all_reduce(total)
                    assert total.item() == dist.get_world_size() * x
                    trial.report(step + 100 * rank, step)
                    print("step", step)
                    if trial.should_prune():
                        raise optuna.TrialPruned
            finally:
                dist.destroy_process_group()
                time.sleep(0.3 * rank)  # so that rank 0's collective error is the first to arrive
            return x if rank == 0 else None
    """
    lab.run(script, *TWO_RANKS, "--trials", "4")
    whole, pruned, _, _ = lab.study().trials
    assert whole.value == whole.params["x"]
    assert whole.intermediate_values == {0: 0, 1: 1, 2: 2, 3: 3}
    assert (pruned.state.name, pruned.last_step) == ("PRUNED", 2)
    lines = [line for line in lab.log(1, "output.log").splitlines() if "step" in line]
    assert sorted(lines) == [f"[rank {rank}] step {step}" for rank in (0, 1) for step in range(3)]
    assert [trial["cause"] for trial in lab.trials()] == [None, None, "exception", "signal"]
    assert "rank 1: ValueError: bad batch" in lab.log(2) and "by peer" not in lab.log(2)
    assert "Trial 0 finished" in lab.cli("replay", 0).err  # as the only rank
    assert "rank 1: killed by SIGSEGV" in lab.log(3) and "in objective" in lab.log(3)


@pytest.mark.slow
def test_ranks_end_with_a_failure_a_timeout_an_interrupt_or_their_gpu(lab):
    gpus = lab.machine(3)
    lab.write("""
        def leave(*_):
            time.sleep(1.5)
            Path("saved").touch()
            sys.exit()

        def objective(trial):
            rank, case = gpusched.current().rank, os.environ["CASE"]
            if case == "fail" and trial.number == 0 and rank == 1:
                sys.exit(3)
            if case == "interrupt" and rank == 0:
                signal.signal(signal.SIGTERM, leave)
                Path("ready").touch()
            Path(f"{case}-{rank}").touch()
            until("never")
    """)
    run = ("run", "study.py", *TWO_RANKS, "--start-method")
    lab.cli(*run, "fork", "--trials", "2", "--trial-timeout", "3", env={"CASE": "fail"}, status=1)
    assert [trial["cause"] for trial in lab.trials()] == ["exit", "timeout"]
    assert "rank 1: sys.exit(3)" in lab.log(0)
    assert "Rank 1:" in lab.log(1) and lab.log(1).count("in until") == 2

    job = lab.start(*run, "spawn", env={"CASE": "interrupt"})
    lab.wait_for_file("ready")
    job.process.send_signal(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert (lab.path / "saved").exists()  # rank 0 had its grace, though rank 1 was gone

    job = lab.start(*run, "forkserver", env={"CASE": "lost"})
    lab.wait_for_file("lost-1")
    lab.machine([gpus[0], *(replace(gpu, error=fake_gpu.GPU_IS_LOST) for gpu in gpus[1:])])
    assert "Too few GPUs are left" in job.finish(1).err


def test_a_rank_that_ignores_term_is_killed_once_another_has_failed(lab):
    lab.machine(2)
    source = """
    def objective(trial):
        if gpusched.current().rank == 1:
            until("ready")
            raise ValueError
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"got TERM\\n"))
        Path("ready").touch()
        until("never")
    """
    lab.run(source, *TWO_RANKS, "--trials", 1, status=1)
    assert lab.log(0, "output.log").count("got TERM") == 1  # the scheduler's would be a second


@pytest.mark.slow
def test_a_rank_that_runs_the_file_again_joins_the_trial_and_names_its_failure(lab):
    """Started as Lightning starts them, on a file that makes no `optimize` call."""
    lab.machine(2)
    script = """
        study = optuna.create_study(storage="sqlite:///study.db")

        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            if "LOCAL_RANK" in os.environ:
                assert trial.number == 0, "bad batch"
                trial.set_user_attr("seen", [x, study.study_name, type(study._storage).__name__])
                return None
            rank = [sys.executable, os.path.abspath(sys.argv[0]), *sys.argv[1:]]
            subprocess.run(rank, env=os.environ | {"LOCAL_RANK": "1"}, check=True)
            return x
    """
    lab.run(script, "--gpus-per-trial", "2", "--trials", "2", "--", "--lr", "3")
    study = lab.study(f"sqlite:///{lab.path}/study.db")
    assert study.trials[0].user_attrs["seen"] == [
        study.best_value,
        study.study_name,
        "_CachedStorage",
    ]
    assert lab.trials()[1]["message"] == "rank 1: AssertionError: bad batch"


@pytest.mark.frameworks
@needs("torch")
def test_a_swept_command_gets_its_ranks_from_torchrun(lab):
    """Two at once, which torchrun's default port would not allow."""
    lab.machine(4)
    lab.write("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        gpusched.report(total.item() + 100 * dist.get_rank(), 0)
        dist.destroy_process_group()
    """)
    torchrun = Path(sys.executable).with_name("torchrun")
    command = "--direction", "minimize", "-p", "x=uniform(0,1)", "--", torchrun, "study.py", "{x}"
    lab.cli("sweep", "--gpus-per-trial", "2", "--trials", "2", *command)
    assert [trial["values"] for trial in lab.trials()] == [[2], [2]]
    assert "torchrun" in lab.cli("sweep", *TWO_RANKS, "--trials", "1", *command, status=2).err


@pytest.mark.frameworks
@needs("torch")
def test_ranks_listen_on_loopback_only(lab, method):
    """In a network of its own, where a mistake exposes nothing, and so without loopback.c."""
    apart = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if subprocess.run(["env", *apart, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs a network namespace")
    lab.machine(2)
    lab.write("""
        import psutil, torch.distributed as dist

        def objective(trial):
            dist.init_process_group("gloo")
            own = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
            assert {address.ip for address in own} == {"127.0.0.1"}, own
            dist.barrier()
            return int(os.environ["MASTER_PORT"]) in [address.port for address in own]
    """)
    run = "-m", "gpusched", "run", "study.py", "--trials", 1, "--start-method", method
    env = {"LD_PRELOAD": "", "GLOO_SOCKET_IFNAME": "ib0"}
    lab.spawn(*apart, sys.executable, *run, *TWO_RANKS, env=env).finish()
    assert lab.study().best_value == 1
