"""`gpusched queue`, through real processes."""

import shutil
import signal
import sys

import pytest
from fake_gpu import Gpu
from lab import ROOT, wait_for

HOLD = "touch held; while [ ! -e go ]; do sleep 0.02; done"


def done(lab):
    return (lab.path / "done").read_text().split()


def test_jobs_take_the_gpu_that_comes_free(lab):
    lab.machine(2)
    note = "echo $CUDA_VISIBLE_DEVICES >> done"
    jobs = [f"{HOLD}; {note}", note, note, f"{note}; touch go"]
    (lab.path / "jobs.txt").write_bytes("\r\n".join(["# é", "", *jobs]).encode("utf-8-sig"))
    lab.cli("queue", "--gpus", 2, "jobs.txt")
    *short, long = done(lab)
    assert len(short) == 3 and len(set(short)) == 1 and long not in short


def test_failures_stop_nothing_but_set_the_exit_status(lab):
    jobs = "test -e mended\n" * 12 + "echo once >> done\n"
    job = lab.cli("queue", "--cpu-slots", 1, "-", stdin=jobs, status=1)
    assert "`test -e mended` exited with status 1" in job.err
    assert [trial["state"] for trial in lab.trials()] == ["FAIL"] * 12 + ["COMPLETE"]
    lab.cli("resume", status=1)
    (lab.path / "mended").touch()
    lab.cli("resume", "--rerun-failed")
    assert done(lab) == ["once"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_resume_runs_what_is_left_of_standard_input(lab, stop):
    jobs = f"echo a | tee -a done\n{HOLD}; echo b >> done\necho c >> done\necho c >> done\n"
    job = lab.start("queue", "--cpu-slots", 1, "-", stdin=jobs)
    lab.wait_for_file("held")
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE", "RUNNING", *["WAITING"] * 2]
    job.process.send_signal(stop)
    wait_for(lambda: not lab.processes())
    (lab.path / "go").touch()
    lab.cli("resume")
    assert done(lab) == list("abcc")
    assert "a" in lab.cli("replay", 0).out.splitlines()
    assert done(lab) == list("abcc")  # a replay leaves the user's files as they are


def test_secrets_in_jobs_are_not_stored_and_never_replaced_by_a_stand_in(lab):
    env = {"MY_TOKEN": "hunter2hunter2"}
    jobs = (
        "test -e mended && echo hunter2hunter2 >> done\n"
        "test -e mended && echo db://me:swordfish@host >> done\n"
    )
    lab.cli("queue", "--cpu-slots", 1, "-", stdin=jobs, env=env, status=1)
    (lab.path / "mended").touch()
    job = lab.cli("resume", "--rerun-failed", env=env, status=1)
    assert done(lab) == ["hunter2hunter2"] and "lacks its password" in job.err
    stored = b"".join(path.read_bytes() for path in lab.folder.rglob("*") if path.is_file())
    assert b"hunter2" not in stored and b"swordfish" not in stored


def test_a_job_has_a_plain_shells_signals_and_no_input(lab):
    lab.cli("queue", "--cpu-slots", 1, "-", stdin="yes | head -n 1; cat\n")
    assert lab.log(0, "output.log") == "y\n"


def test_the_example(lab):
    shutil.copytree(ROOT / "examples", lab.path / "examples")
    lab.path /= "examples/queue"
    lab.cli("queue", "--cpu-slots", 2, "jobs.txt")
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 4


def test_a_list_longer_than_what_is_enqueued_at_once_runs_each_job_once(lab):
    lab.write(
        """
        from gpusched._study import job_list
        from gpusched._cli.main import main
        job_list._MOST_WAITING = 3
        main()
        """,
        "short_queue.py",
    )
    jobs = [f"{HOLD if number == 5 else ':'}; echo {number} >> done" for number in range(12)]
    program = sys.executable, "short_queue.py"
    job = lab.spawn(*program, "queue", "--cpu-slots", 1, "-", stdin="\n".join(jobs))
    lab.wait_for_file("held")
    job.process.kill()
    wait_for(lambda: not lab.processes())
    (lab.path / "go").touch()
    lab.spawn(*program, "resume").finish()
    assert done(lab) == list(map(str, range(12)))


def test_a_pasted_script_does_what_its_author_meant(lab):
    (lab.path / "launch.sh").write_text("{ sleep 0.7; echo $1 >> done; exit $2; } &\n")
    jobs = f"""#!/bin/bash
        export SEED=7
        nohup sh -c 'sleep 0.7; echo $SEED >> done; echo seed $SEED >&3' 3>&1 > log 2>&1 &
        setsid -f sh -c 'sleep 0.7; echo b >> done' > log 2>&1
        sh launch.sh c 0
        {sys.executable} -c 'while True: print(1)' | head -n 1
        SEED=8
        sh launch.sh $SEED 3
        test -e mended | tee log
        test -e mended &
        wait
    """
    lab.cli("queue", "--cpu-slots", 4, "-", stdin=jobs, status=1)
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 4 + ["FAIL"] * 3
    assert sorted(done(lab)) == list("78bc")
    assert "seed 7" in lab.cli("replay", 0).out


def test_the_jobs_below_a_wait_start_after_those_above_also_on_resume(lab):
    table = 'for n in 1 2; do echo "$(cat $n)" >> done; done'
    jobs = f"echo a > 1 &\n{{ {HOLD}; sleep 0.5; echo b > 2; }} &\nwait\n{table}\n"
    job = lab.start("queue", "--cpu-slots", 3, "-", stdin=jobs)
    lab.wait_for_file("held")
    wait_for(lambda: [t["state"] for t in lab.trials()] == ["COMPLETE", "RUNNING", "WAITING"])
    job.process.kill()
    wait_for(lambda: not lab.processes())
    (lab.path / "go").touch()
    lab.cli("resume")
    assert done(lab) == ["a", "b"]


@pytest.mark.slow
def test_a_job_that_would_crowd_one_of_several_gpus_is_refused(lab):
    lab.machine(2)
    loop = "for n in 0 1; do touch $n & done; wait"
    for jobs in (
        f"{loop}\ntrue\ntrue",
        "f() { touch $1 & }\nfor n in 0 1; do f $n; done",
        "f() { touch $1; }\nfor n in 0 1; do (f $n; echo done) > log & done",
        "touch 0 & touch 1 & wait",
    ):
        assert "line of its own" in lab.cli("queue", "-", stdin=jobs, status=2).err
    assert not (lab.path / "0").exists()
    lab.cli("queue", "--gpus", "0,", "-", stdin=loop)
    lab.cli("queue", "-", stdin="touch 0 & touch 1 & wait\n" * 2)


def test_set_e_stops_the_queue_at_a_failure(lab):
    jobs = "set -e\necho a >> done\nfalse\necho b >> done\n"
    lab.cli("queue", "--cpu-slots", 1, "-", stdin=jobs, status=1)
    assert done(lab) == ["a"]


def test_a_job_may_not_choose_its_own_gpu(lab):
    lab.machine(2)
    jobs = "touch ran\nCUDA_VISIBLE_DEVICES=0 true\n"
    job = lab.cli("queue", "--gpus", 2, "-", stdin=jobs, status=2)
    assert "Remove it" in job.err and not (lab.path / "ran").exists()
    lab.cli("queue", "--gpus", "0,", "-", stdin=jobs)


def test_a_job_may_renumber_only_gpus_that_are_alike(lab):
    job = "CUDA_DEVICE_ORDER=FASTEST_FIRST true\n"
    lab.machine(2)
    lab.cli("queue", "--gpus", "0,", "-", stdin=job)
    lab.machine([Gpu(), Gpu(name="Faster", speed=9)])
    assert "Remove it" in lab.cli("queue", "--gpus", "0,", "-", stdin=job, status=2).err


def test_a_sweep_waits_for_the_training_that_its_command_put_in_the_background(lab):
    script = "{ echo loss=9; sleep 0.8; echo loss=1; exit $1; } & sleep 600 &"
    flags = "--cpu-slots", 2, "--sampler", "grid", "--metric", "loss", "--direction", "minimize"
    lab.cli("sweep", *flags, "-p", "x=choice(0,3)", "--", "sh", "-c", script, "sh", "{x}")
    ends = {trial["params"]["x"]: (trial["state"], trial["values"]) for trial in lab.trials()}
    assert ends[0] == ("COMPLETE", [1]) and ends[3][0] == "FAIL"


def program(lab, path, body):
    lab.write(f"{body}\n", path, prelude="#!/bin/sh\n").chmod(0o755)


def test_a_tool_that_can_serve_is_waited_for_when_it_works(lab):
    works = ["wandb agent a", "mlflow run .", "vllm bench serve", "ollama pull a", "ssh -t a b -N"]
    serves = ["mlflow ui", "mlflow models serve", "vllm serve a", "ssh -L 1:a:2 -fN a"]
    for name in ("wandb", "mlflow", "vllm", "ollama", "ssh"):
        program(lab, f"works/{name}", "sleep 1.5; echo $0 >> done")
        program(lab, f"serves/{name}", "sleep 600")
    program(lab, "launch", '"$@" > /dev/null 2>&1 &')
    commands = [f"works/{text}" for text in works] + [f"serves/{text}" for text in serves]
    jobs = "".join(f"{text} & expr 1\n./launch {text}\n" for text in commands)
    lab.cli("queue", "--cpu-slots", 6, "-", stdin=jobs)
    assert sorted(done(lab)) == sorted(2 * [f"works/{text.split()[0]}" for text in works])


@pytest.mark.parametrize(
    ("path", "is_named"), [("site-packages/wandb/bin/any-name", False), ("wandb/bin/train", True)]
)
def test_a_process_left_running_is_named_unless_it_is_a_helper_of_wandb(lab, path, is_named):
    (file := lab.path / path).parent.mkdir(parents=True)
    file.symlink_to(shutil.which("sleep"))
    start = f"import subprocess; subprocess.Popen(['{path}', '600'])"
    job = lab.cli("queue", "--cpu-slots", 1, "-", stdin=f'{sys.executable} -c "{start}"')
    assert (f"left `{path} 600` running" in job.err) == is_named


def test_a_process_left_running_is_waited_for_while_it_computes(lab):
    work = "import time\nwhile time.process_time() < 1.2: pass\nopen('done', 'w').write('late')"
    start = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {work!r}])"
    lab.write(start, "start.py", prelude="")
    lab.cli("queue", "--cpu-slots", 1, "-", stdin=f"{sys.executable} start.py")
    assert done(lab) == ["late"]


@pytest.mark.slow
def test_a_program_named_like_a_server_is_ended_only_once_it_is_idle(lab):
    work = (
        "while time.process_time() < 1.2: pass\nprint(1, file=open('done', 'a'))\ntime.sleep(600)"
    )
    lab.write(work, "server.py", prelude="import time\n")
    line = f"{sys.executable} server.py & expr 1"
    lab.cli("queue", "--cpu-slots", 2, "-", stdin=f"{line}\nsh -c '{line}'")
    assert done(lab) == ["1", "1"]


def test_a_server_that_is_slow_to_start_is_not_taken_for_its_launcher(lab):
    program(lab, "tensorboard", "sleep 600")
    spin = "i=0; while [ $i -lt 8000 ]; do i=$((i + 1)); done"
    program(lab, "launch", f'({spin}; exec nohup "$@") > /dev/null 2>&1 &')
    flags = "--cpu-slots", 1, "--trial-timeout", "20s"
    job = lab.cli("queue", *flags, "-", stdin="./launch ./tensorboard")
    assert "waits for" not in job.err
