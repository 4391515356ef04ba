"""A run folder that several nodes share, Slurm's allocations, and submissions that need no Slurm."""

import csv
import io
import json
import os
import socket
import subprocess
import time

import msgspec
import pytest
from lab import wait_for

from gpusched._features.slurm.allocation import SlurmAllocation
from gpusched._features.slurm.client import Job
from gpusched._features.slurm.job_supervisor import deserves_requeue
from gpusched._model.devices import Gpu
from gpusched._record.folder import RunFolder
from gpusched._script.joining import Identity

STUDY = """
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        print("trial", trial.number, "of", os.environ.get("WHO"))
        meet(trial, 2)
        until("go")
        return x
"""
SHARED = ("--storage", "journal", "--study-name", "s", "--dir", "run", "--cpu-slots", 1)
JOIN = ("run", "study.py", *SHARED, "--total-trials", 4)


def status(lab):
    return json.loads(lab.cli("status", "--json", "run").out)


@pytest.mark.slow
def test_nodes_started_by_hand_share_a_folder_and_views_cover_both(lab):
    lab.write(STUDY)
    nodes = [lab.start(*JOIN, env={"WHO": who}) for who in "ab"]
    wait_for(lambda: len(list(lab.path.glob("here-*"))) == 2)
    watcher = lab.start("status", "--watch", "run")
    assert "in use" in lab.cli("run", "study.py", "--dir", "run", status=2).err
    assert "in use" in lab.cli("resume", "run", status=2).err
    assert "holds the study s" in lab.cli(*JOIN, "--study-name", "other", status=2).err
    assert "--node" in lab.cli("control", "give-back", 0, "run", status=2).err
    assert lab.cli("control", "pause", "run").out.count("Paused") == 2
    assert status(lab)["paused"]
    assert lab.cli("control", "continue", "run").out.count("continues") == 2
    (lab.path / "go").touch()
    for node in nodes:
        node.finish()
    assert "The run has finished: 4 complete." in watcher.finish().out
    assert len(list(lab.path.glob("run/nodes/*/events.jsonl"))) == 1
    assert sorted(os.listdir(lab.path / "run/trials")) == ["0", "1", "2", "3"]
    rows = list(csv.DictReader(io.StringIO(lab.cli("status", "--csv", "run").out)))
    assert len(rows) == 4 and rows[0]["node"] != rows[1]["node"]
    assert {lab.cli("logs", number, "run").out[-2] for number in (0, 1)} == {"a", "b"}
    for number in (0, 1):
        value = f"{float(rows[number]['value']):.6g}"
        assert f"Trial {number} finished: {value}" in lab.cli("replay", number, "run").err
    lab.cli("resume", "run", "--total-trials", 5)
    assert [trial["state"] for trial in status(lab)["trials"]] == ["COMPLETE"] * 5


def test_a_killed_node_is_shown_as_such_and_comes_back_to_its_place(lab):
    pytest.importorskip("plotly")
    lab.write(STUDY)
    nodes = [lab.start(*JOIN) for _ in range(2)]
    wait_for(lambda: len(list(lab.path.glob("here-*"))) == 2)
    for node in nodes:
        node.process.kill()
        node.process.wait()
    found = status(lab)
    assert {found["state"], *(node["state"] for node in found["nodes"])} == {"killed"}
    (lab.path / "go").touch()
    lab.cli(*JOIN)
    found = status(lab)
    assert found["state"] == "finished" and len(found["nodes"]) == 2
    assert [trial["cause"] for trial in found["trials"]] == ["interrupted"] * 2 + [None] * 4
    lab.cli("report", "run")
    page = (lab.path / "run/report.html").read_text()
    assert all(f"{node['name']} CPU 0" in page for node in found["nodes"])


@pytest.mark.slow
def test_rerun_failed_comes_to_each_nodes_trials_in_turn(lab):
    lab.write("def objective(trial):\n    meet(trial, 2)\n    return 1 / (trial.number > 1)")
    for node in [lab.start(*JOIN, "--total-trials", 2) for _ in range(2)]:
        node.finish(1)
    assert "Repeat the command" in lab.cli("resume", "run", "--rerun-failed").err
    assert "Repeat the command" not in lab.cli("resume", "run", "--rerun-failed").err
    assert {trial["replaces"] for trial in status(lab)["trials"][2:]} == {0, 1}


def test_a_requeued_job_script_of_the_users_own_resumes(lab):
    lab.write("def objective(trial):\n    Path('here').touch()\n    until('go')\n    return 0")
    command = ["run", "study.py", "--trials", 2, "--cpu-slots", 1, "--dir", "run"]
    first = lab.start(*command, env={"SLURM_JOB_ID": "1"})
    lab.wait_for_file("here")
    first.process.terminate()
    first.finish(143)
    (lab.path / "go").touch()
    lab.cli(*command, env={"SLURM_JOB_ID": "1", "SLURM_RESTART_COUNT": "1"})
    assert [trial["replaces"] for trial in status(lab)["trials"]] == [None, 0, None]


def test_a_node_elsewhere_is_live_while_it_touches_its_lock(tmp_path):
    node = RunFolder(tmp_path)
    node.lock.write_bytes(msgspec.json.encode(Identity("journal", "s", "another machine")))
    assert node.is_live()
    os.utime(node.lock, (time.time() - 60,) * 2)
    assert not node.is_live()
    node.lock.write_bytes(msgspec.json.encode(Identity("journal", "s", socket.gethostname())))
    assert not node.is_live()  # on this machine, a free lock is proof


def test_a_printed_script_is_valid_keeps_text_as_text_and_has_no_password(lab):
    lab.write(STUDY)
    url, hostile = "postgresql://me:pw@127.0.0.1:1/db", "$(touch x)\nPLAN\n'"
    options = ["--slurm-nodes", 4, "--gpus", 8, "--storage", url, "--total-trials", 9]
    options += ["--sbatch", "-p gpu -c 32", "--slurm-print", "--dir", "a 'b"]
    job = lab.cli("run", "study.py", *options, "--", hostile, url)
    subprocess.run(["bash", "-n"], input=job.out, text=True, check=True)
    assert ":pw@" not in job.out + job.err and "GPUSCHED_STORAGE" in job.err
    directives = [line[8:] for line in job.out.splitlines() if line.startswith("#SBATCH")]
    assert {"--array=0-3", "--gres=gpu:8", "-p gpu -c 32"} <= {*directives}
    assert not any(line.startswith("--cpus") for line in directives)
    plan = json.loads(job.out.partition("<<'PLAN'\n")[2].partition("\nPLAN\n")[0])
    assert plan["invocation"]["args"][0] == hostile
    assert os.listdir(lab.path) == ["study.py"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--storage", "sqlite:///s.db"], "SQLite cannot serve several nodes"),
        (["--storage", "postgresql://me:p@ss@/db"], "me:***@/db' has an @ in its password"),
        (["--gpus", "0,1"], "Give --gpus a count"),
        (["--sbatch", "-N 4"], "cannot have -N"),
        (["--sbatch", "partition=gpu"], "is no sbatch option"),
        (["--sbatch", "-p gpu other.sh"], "neither an option nor an option's value"),
        (["--sbatch", "--comment='a\nb'"], "line break"),
        (["--slurm-setup", "export DB=postgresql://me:pw@db/x"], "holds a secret"),
        (["--slurm-print", "--", "\udcff"], "is no UTF-8"),
        (["--slurm-nodes", "0"], "--slurm-nodes '0'"),
        ([], "sbatch is not on the PATH"),
    ],
)
def test_a_submission_that_cannot_work_is_refused(lab, options, reason):
    lab.write(STUDY)
    command = ["run", "study.py", "--slurm-nodes", 2, *options]
    assert reason in lab.cli(*command, env={"PATH": ""}, status=2).err
    assert os.listdir(lab.path) == ["study.py"]


def test_a_typed_password_leaves_the_process_list(lab):
    source = """
        print(Path("/proc/self/cmdline").read_text().split("\\0")[3:-1])
        assert os.environ["GPUSCHED_STORAGE"].endswith("me:pw@/db")
        raise ValueError("mysql://you:its-own@/db")
    """
    flags = ["--storage=first", "--storage", "postgresql://me:pw@/db", "--", "--storage", "own"]
    job = lab.run(source, *flags, status=2)
    assert job.out == "['run', 'study.py', '--', '--storage', 'own']\n"
    assert "ValueError: mysql://you:***@/db" in job.err and "its-own" not in job.err


def run_as_job(lab, script, index):
    """A printed job script, as Slurm would start it."""
    env = {"SLURM_ARRAY_JOB_ID": "1", "SLURM_ARRAY_TASK_ID": str(index), "node": "mine"}
    env["GPUSCHED_STORAGE"] = "another-study.journal"
    return lab.spawn("bash", "-c", script, "job.sh", lab.path, env=env)


@pytest.mark.slow
def test_jobs_run_a_script_as_one_machine_would(lab):
    lab.write("""
        assert os.environ["node"] == "mine"
        place = {"storage": "sqlite:///own.db", "study_name": "own"}
        try:
            study = optuna.load_study(**place)
        except KeyError:
            study = optuna.create_study(**place)
        study.enqueue_trial({"x": 2})
        study.optimize(lambda trial: trial.suggest_int("x", 0, 1), n_trials=2)
        sys.exit(f"No room for {len(optuna.load_study(**place).trials)} models")
    """)
    (lab.path / "run").mkdir()
    (lab.path / "run/study.journal").touch()
    options = ["--slurm-nodes", 2, "--cpu-slots", 1, "--dir", "run", "--slurm-print"]
    script = lab.cli("run", "study.py", *options, "--slurm-setup", "[ $# = 0 ]").out
    for index in range(2):
        run_as_job(lab, script, index).finish(1)
    nodes = json.loads(lab.cli("status", "--json", "run").out)["nodes"]
    assert [node["state"] for node in nodes] == ["failed"] * 2
    assert all("The script exited: No room for 2 models" in node["message"] for node in nodes)
    assert not (lab.path / "another-study.journal").exists()


@pytest.mark.slow
def test_a_job_that_starts_late_does_not_run_an_edited_module(lab):
    lab.write("SCORE = 1", "model.py", prelude="")
    lab.write("import model\n\ndef objective(trial):\n    return model.SCORE")
    (lab.path / "run").mkdir()
    (lab.path / "run/study.journal").touch()
    options = ["--slurm-nodes", 2, "--cpu-slots", 1, "--trials", 1, "--dir", "run"]
    script = lab.cli("run", "study.py", *options, "--slurm-print").out
    run_as_job(lab, script, 0).finish()
    lab.write("SCORE = 22", "model.py", prelude="")
    run_as_job(lab, script, 1).process.wait()
    assert "model.py was edited" in status(lab)["nodes"][1]["message"]


def test_a_job_without_cgroups_keeps_to_what_it_was_given(lab):
    gpus = lab.machine(4)
    source = "def objective(trial):\n    meet(trial, 2)\n    return 0"
    job = {"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "1"}
    lab.run(source, "--trials", 4, env=job | {"SLURM_JOB_GPUS": "1,3"})
    assert {t["attempts"][0]["gpus"][0] for t in lab.trials()} == {gpus[1].uuid, gpus[3].uuid}
    said = lab.run(source, "--trials", 1, env=job).err
    assert "given no GPU, so trials run on 1 CPU slot." in said
    assert "not given to this Slurm job" in lab.run(source, "--gpus", 1, env=job, status=2).err


@pytest.mark.parametrize(
    ("present", "variables", "given"),
    [
        (4, {"SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        (4, {"SLURM_JOB_GPUS": "2,3", "SLURM_STEP_GPUS": "3"}, [3]),
        (2, {"SLURM_JOB_GPUS": "1,3", "CUDA_VISIBLE_DEVICES": "0,1"}, None),  # cgroups
        (4, {"CUDA_VISIBLE_DEVICES": "1"}, None),
        (4, {"SLURM_CPUS_ON_NODE": "2"}, []),
        (4, {}, None),  # after ssh to the job's node
    ],
)
def test_the_gpus_of_an_allocation(present, variables, given):
    allocation = SlurmAllocation({"SLURM_JOB_ID": "1"} | variables)
    found = allocation.gpus_among([Gpu(index) for index in range(present)])
    assert (found and [gpu.index for gpu in found]) == given


def test_a_step_has_its_tasks_cpus_and_a_batch_script_the_nodes():
    job = {"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "2"}
    assert (SlurmAllocation(job).cpus, SlurmAllocation(job | {"SLURM_STEP_ID": "0"}).cpus) == (8, 2)


def test_a_job_that_is_cancelled_after_its_warning_is_not_requeued():
    assert deserves_requeue(Job("1_0", "RUNNING"), 0, time_is_up=True)
    assert not deserves_requeue(Job("1_0", "COMPLETING"), 0, time_is_up=True)
