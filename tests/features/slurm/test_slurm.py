"""Studies on a real Slurm cluster of two nodes."""

import json
import shutil
import signal
import sys
from contextlib import closing, suppress

import fake_gpu
import psutil
import pytest
from lab import ROOT, wait_for
from slurm_cluster import NODES, Slurm, why_unavailable

pytestmark = pytest.mark.cluster

TWO = ("--slurm-nodes", 2, "--cpu-slots", 1, "--sbatch", "--cpus-per-task=2", "--dir", "run")

# Each of the first two trials leaves a checkpoint and hangs. All that follow end at once.
HANGING = """
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        saved = gpusched.current().checkpoint_dir / "x"
        if saved.exists():
            assert saved.read_text() == str(x)
            print("from the checkpoint")
        elif trial.number < 2:
            saved.write_text(str(x))
            meet(trial, 2)
            Path(f"hangs-{os.environ['SLURM_ARRAY_TASK_ID']}").write_text(str(trial.number))
            until("go")
        return x
"""


@pytest.fixture(scope="session")
def slurm():
    if reason := why_unavailable():
        pytest.skip(reason)
    with closing(Slurm()) as cluster:
        cluster.start()
        yield cluster


class Head:
    """The lab, as seen from the cluster's login node."""

    def __init__(self, lab, slurm):
        self.lab, self.slurm = lab, slurm
        lab.env |= slurm.env

    def start(self, *args, **kwargs):
        inside = self.slurm.inside(self.lab.path)
        return self.lab.spawn(*inside, sys.executable, "-m", "gpusched", *args, **kwargs)

    def cli(self, *args, status=0, **kwargs):
        return self.start(*args, **kwargs).finish(status)

    def status(self):
        return json.loads(self.cli("status", "--json", "run").out)

    def job(self, node):
        return (self.lab.path / f"run/nodes/node-{node}/job").read_text().strip()

    def hang(self, *options):
        self.lab.write(HANGING)
        submitter = self.start("run", "study.py", *TWO, "--trials", 4, *options)
        for node in range(2):
            self.lab.wait_for_file(f"hangs-{node}")
        return submitter

    def assert_whole(self, from_checkpoints):
        trials = self.status()["trials"]
        assert sum(trial["state"] == "COMPLETE" for trial in trials) == 4
        assert {trial["cause"] for trial in trials} <= {None, "interrupted"}
        again = [trial for trial in trials if trial["replaces"] is not None]
        assert len(again) == from_checkpoints == len(trials) - 4
        for trial in again:
            assert "from the checkpoint" in self.cli("logs", trial["number"], "run").out


@pytest.fixture
def head(slurm, lab):
    wait_for(slurm.is_idle)
    yield Head(lab, slurm)
    slurm.cancel_all()


def by_socket(postgres, folder):
    """The cluster has a network of its own, but shares the file system."""
    return f"postgresql://me:{postgres.password}@/postgres?host={folder}&port={postgres._port}"


def own_gpus(lab, beta_error=0):
    """The option that gives each node its own two stand-in GPUs."""
    lab.machine(2)
    for node in NODES:
        gpus = [fake_gpu.Gpu(uuid=f"GPU-{node}-{number}") for number in range(2)]
        error = beta_error if node == "beta" else 0
        fake_gpu.write_state(f"{lab.env['FAKE_NVML_STATE']}-{node}", gpus, init_error=error)
    return "--slurm-setup", "FAKE_NVML_STATE+=-$SLURMD_NODENAME"


def test_a_whole_study_keeps_to_each_jobs_gpu_and_cpu(lab, head):
    lab.write("""
        def objective(trial):
            meet(trial, 3)
            print(os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"], "threads")
            return trial.suggest_float("x", 0, 1)

        optuna.create_study().optimize(objective, n_trials=9)
    """)
    comment = 'a "b" #$c'
    options = [
        "--slurm-nodes",
        3,
        "--gpus",
        1,
        "--dir",
        "run",
        "--sbatch",
        f"--comment '{comment}'",
    ]
    said = head.cli("run", "study.py", *options, *own_gpus(lab)).err
    assert "The run has finished: 9 complete." in said
    assert head.slurm.run("squeue", "-h", "-tall", "-j", head.job(0), "-o%k") == comment
    status = head.status()
    assert [node["state"] for node in status["nodes"]] == ["finished"] * 3
    assert {node["host"] for node in status["nodes"]} == set(NODES)
    held = {(trial["node"], *trial["attempts"][0]["gpus"]) for trial in status["trials"]}
    assert len(held) == len({gpu for _, gpu in held}) == 3
    for trial in status["trials"]:
        output = lab.path / f"run/trials/{trial['number']}/output.log"
        assert output.read_text() == f"{trial['attempts'][0]['gpus'][0][-1]} 1 threads\n"
    assert "beta GPU 0" in head.cli("status", "--csv", "run").out


def test_the_password_is_in_no_file_and_no_command_line(lab, head, postgres):
    url = by_socket(postgres, postgres._folder)
    lab.write("""
        print(sys.argv, dict(os.environ))

        def objective(trial):
            print(sys.argv, dict(os.environ))
            meet(trial, 2)
            until("go")
            if trial.number == 2:
                raise ValueError(os.environ["GPUSCHED_STORAGE"])
            return trial.suggest_float("x", 0, 1)
    """)
    submitter = head.start("run", "study.py", *TWO, "--storage", url, "--trials", 4)
    lab.wait_for_file("here-1")
    seen = [head.slurm.run("scontrol", "show", "job")]
    seen.append(head.slurm.run("scontrol", "write", "batch_script", head.job(0), "-"))
    seen += map(" ".join, lab.command_lines())
    assert "me:***@" in seen[1] and any("--slurm-nodes" in text for text in seen[2:])
    (lab.path / "go").touch()
    assert "3 complete, 1 failed" in submitter.finish().err
    head.cli("report", "run")
    files = [path for path in (lab.path / "run").rglob("*") if path.is_file()]
    seen += [submitter.err, *(path.read_text(errors="replace") for path in files)]
    assert not [text[:200] for text in seen if postgres.password in text]
    assert "me:***@" in (lab.path / "run/nodes/node-0/output.log").read_text()
    assert "GPUSCHED_STORAGE" in head.cli("resume", "run", status=2).err


def test_a_printed_sweep_can_be_submitted_by_hand(lab, head):
    lab.write("print('loss:', sys.argv[1])", "train.py", prelude="import sys\n")
    search = ["-p", "n=int(1,4)", "--metric", "loss", "--direction", "min", "--sampler", "grid"]
    command = ["--", sys.executable, "train.py", "{n}"]
    (lab.path / "job.sh").write_text(
        head.cli("sweep", *TWO, "--slurm-print", *search, *command).out
    )
    assert not (lab.path / "run").exists() and not head.slurm.jobs()
    head.slurm.run("sbatch", lab.path / "job.sh")
    lab.wait_for_file("run/nodes/*/job")
    assert "The run has finished" in head.cli("status", "--watch", "run").out
    assert sorted(trial["values"] for trial in head.status()["trials"]) == [[1], [2], [3], [4]]


def test_a_killed_nodes_trial_runs_on_the_other(lab, head):
    submitter = head.hang("--lease", 5)
    for process in lab.processes():
        with suppress(psutil.Error):
            if process.environ().get("SLURM_ARRAY_TASK_ID") == "1":
                process.kill()
    (lab.path / "go").touch()
    assert "Node node-1 was killed" in submitter.finish().err
    head.assert_whole(from_checkpoints=1)
    assert head.status()["trials"][-1]["node"] == "node-0"


@pytest.mark.parametrize("partition", ["main", "cancelling"])
def test_pre_empted_nodes_are_requeued_and_resume(head, partition):
    submitter = head.hang("--sbatch", f"--partition {partition}")
    urgent = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
    rival = head.slurm.run("sbatch", "--parsable", *urgent, "--wrap=sleep 600")
    wait_for(lambda: [node["state"] for node in head.status()["nodes"]] == ["queued"] * 2)
    assert head.status()["state"] == "queued"
    head.slurm.run("scancel", rival)
    assert "resumes on" in submitter.finish().err
    head.assert_whole(from_checkpoints=2)


def test_a_trial_saves_within_a_pre_emptions_grace_time(lab, head):
    lab.write("""
        def save(*_):
            job = os.environ["SLURM_JOB_ID"]
            state = subprocess.check_output(["squeue", "-h", "-j", job, "-o%T"], text=True)
            (gpusched.current().checkpoint_dir / "state").write_text(state.strip())
            sys.exit(1)

        def objective(trial):
            if (saved := gpusched.current().checkpoint_dir / "state").exists():
                return float(saved.read_text() == "RUNNING")
            signal.signal(signal.SIGTERM, save)
            Path("here").touch()
            until("never")
    """)
    options = ["--slurm-nodes", 1, "--cpu-slots", 1, "--trials", 1, "--dir", "run"]
    submitter = head.start("run", "study.py", *options, "--sbatch", "-p graceful")
    lab.wait_for_file("here")
    wait_for(lambda: "gpusched-signals" in head.slurm.run("squeue", "--steps", "-o%j"))
    urgent = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
    head.slurm.run("sbatch", *urgent, "--wrap=true")
    submitter.finish()
    assert [trial["values"] for trial in head.status()["trials"]] == [None, [1]]
    assert "pre-empted, and is requeued" in (lab.path / "run/nodes/node-0/output.log").read_text()


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        (["--gpus", 1, "--sbatch", "-p main -t 10"], "main 10:00 gres:gpu:1 N/A"),
        (["--cpu-slots", 1], "cancelling 20:00 N/A N/A"),
        ([], "cancelling 20:00 gres:gpu:2 gres:gpu:2"),
    ],
)
def test_options_beat_sbatchs_variables_which_fill_in_the_rest(lab, head, options, asked):
    lab.write("def objective(trial): return 0")
    variables = {"PARTITION": "cancelling", "TIMELIMIT": "20", "GRES": "gpu:2", "GPUS": "2"}
    variables |= {"ARRAY_INX": "5-6", "WAIT": "1"}
    head.cli(
        *("run", "study.py", "--slurm-nodes", 1, "--dir", "run", "--slurm-detach", *options),
        "--sbatch=--hold",
        env={f"SBATCH_{name}": value for name, value in variables.items()},
    )
    fields = "--Format=Partition,TimeLimit,tres-per-node,tres-per-job"
    assert head.slurm.jobs() == [head.job(0)]
    assert head.slurm.run("squeue", "-h", fields).replace("/gpu", ":gpu").split() == asked.split()


def test_nodes_are_requeued_at_the_time_limit(lab, head):
    submitter = head.hang("--sbatch", "--time=10")
    # Slurm warns the one in time. The other's limit is over before any warning.
    for node, seconds in enumerate((50, 1)):
        head.slurm.run("scontrol", "update", f"JobId={head.job(node)}", f"EndTime=now+{seconds}")
    for job in map(head.job, range(2)):
        wait_for(lambda job=job: "Restarts=1" in head.slurm.run("scontrol", "show", "job", job))
        head.slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")
    submitter.finish()
    head.assert_whole(from_checkpoints=2)
    for node in range(2):
        log = lab.path / f"run/nodes/node-{node}/output.log"
        assert "time limit, and is requeued" in log.read_text()


def test_scancel_stops_cleanly_and_resume_submits_again(lab, head):
    submitter = head.hang()
    assert "running or queued" in head.cli("resume", "run", status=2).err
    head.slurm.run("scancel", head.job(0).partition("_")[0])
    assert "To resume: gpusched resume run" in submitter.finish(128 + signal.SIGTERM).err
    assert not head.slurm.jobs()
    assert [trial["cause"] for trial in head.status()["trials"]] == ["interrupted"] * 2
    assert "submitted Slurm job" in head.cli("resume", "run").err
    head.assert_whole(from_checkpoints=2)


def test_scancel_interrupts_trials_however_they_answer_it(lab, head):
    lab.write("""
        def leave(*_):
            if ANSWER == "slowly":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(2)
                Path(f"saved-{os.getpid()}").touch()
            if ANSWER == "raise":
                raise RuntimeError("pre-empted")
            sys.exit(0)

        def objective(trial):
            global ANSWER
            ANSWER = ["slowly", "exit", "raise", "die"][trial.number % 4]
            if ANSWER != "die":
                signal.signal(signal.SIGTERM, leave)
            meet(trial, 8)
            until("never")
    """)
    options = ["--slurm-nodes", 2, "--gpus", 2, "--per-gpu", 2, "--sbatch", "-c 2", "--dir", "run"]
    submitter = head.start("run", "study.py", *options, "--discard-state", *own_gpus(lab))
    wait_for(lambda: len(list(lab.path.glob("here-*"))) == 8)
    head.slurm.run("scancel", head.job(0).partition("_")[0])
    assert "Warning" not in submitter.finish(128 + signal.SIGTERM).err
    assert [trial["cause"] for trial in head.status()["trials"]] == ["interrupted"] * 8
    assert len(list(lab.path.glob("saved-*"))) == 2


def test_the_submitter_can_leave_and_orders_reach_every_node(lab, head):
    submitter = head.hang("--slurm-nodes", 3)
    submitter.process.send_signal(signal.SIGINT)
    assert "The jobs go on" in submitter.finish(130).err
    waiting = [node["name"] for node in head.status()["nodes"] if node["state"] == "queued"]
    assert head.cli("control", "pause", "run").out.count("Paused") == 2
    refusal = head.cli("control", "add-gpu", 0, "run", "--node", "node-1", status=2).err
    assert refusal == "node-1: This run uses CPU slots, not GPUs.\n"
    number = (lab.path / "hangs-1").read_text()
    assert "node-1: Trial" in head.cli("control", "kill", number, "run").out
    assert f"{waiting[0]}: Its job was still queued" in head.cli("control", "stop", "run").out
    wait_for(lambda: not head.slurm.jobs())
    assert {trial["cause"] for trial in head.status()["trials"]} == {"killed", "interrupted"}


def test_stop_reaches_a_further_study_and_a_node_that_is_still_loading(lab, head):
    lab.write("""
        if os.environ["SLURM_ARRAY_TASK_ID"] == "1":
            Path("loading").touch()
            until("never")
        optuna.create_study().optimize(lambda trial: 0, n_trials=1)
        optuna.create_study().optimize(lambda trial: meet(trial, 2), n_trials=1)
    """)
    head.cli("run", "study.py", *TWO, "--slurm-detach")
    lab.wait_for_file("loading")
    lab.wait_for_file("here-0")
    assert "node-1: Its job was still starting" in head.cli("control", "stop", "run").out
    wait_for(lambda: not head.slurm.jobs())
    assert [trial["cause"] for trial in lab.trials("run/study-2")] == ["interrupted"]


def test_a_node_whose_nvml_fails_says_so_and_the_other_goes_on(lab, head):
    lab.write("def objective(trial):\n    until('go')\n    return 0")
    options = ["--slurm-nodes", 2, "--gpus", 2, "--trials", 2, "--dir", "run"]
    submitter = head.start("run", "study.py", *options, *own_gpus(lab, beta_error=18))
    submitter.wait_to_say("cannot work: Could not look at the GPUs: NVML failed")
    (lab.path / "go").touch()
    assert "The run has finished: 2 complete." in submitter.finish().err
    unable = [node for node in head.status()["nodes"] if node["state"] == "unable"]
    assert [node["host"] for node in unable] == ["beta"] and "Reboot" in unable[0]["message"]


def test_nodes_that_cannot_work_each_say_why(lab, head):
    other = shutil.copytree(ROOT / "gpusched", lab.path / "other" / "gpusched")
    with (other / "__init__.py").open("a") as file:
        file.write("# changed\n")
    lab.write("raise ModuleNotFoundError('No module named msgspec')", "lacking/msgspec.py", "")
    faults = {
        "PATH=/usr/bin:/bin": "The interpreter my-python is missing there",
        "PYTHONPATH=lacking:$PYTHONPATH": "cannot load this version of gpusched there: Module",
        "PYTHONPATH=other": "It has a different version of gpusched",
        "false": "The setup command failed there",
        ":": "The script failed: ModuleNotFoundError: No module named 'helper'",
    }
    lab.write("import optuna; optuna.create_study(); import helper", prelude="")
    launcher = lab.write(f'#!/bin/sh\nexec {sys.executable} "$@"', "bin/my-python", prelude="")
    launcher.chmod(0o755)
    cases = "".join(f"{index}) {command};; " for index, command in enumerate(faults))
    said = head.cli(
        *("run", "study.py", "--slurm-nodes", len(faults), "--cpu-slots", 1, "--dir", "run"),
        *("--slurm-python", "my-python", "--slurm-setup", f"PATH={launcher.parent}:$PATH"),
        *("--slurm-setup", f"case $SLURM_ARRAY_TASK_ID in {cases}esac"),
        status=2,
    ).err
    for index, fault in enumerate(faults.values()):
        lines = [line for line in said.splitlines() if line.startswith(f"Node node-{index} on ")]
        assert "cannot work" in lines[-1] and fault in lines[-1], said
    assert head.status()["state"] == "failed"


def test_a_study_file_that_changed_in_the_queue_is_refused_until_resumed(lab, head):
    lab.write("def objective(trial): return 1")
    options = ["--slurm-nodes", 1, "--cpu-slots", 1, "--trials", 1, "--dir", "run"]
    head.cli("run", "study.py", *options, "--slurm-detach", "--sbatch", "--begin=now+1hour")
    assert "is queued" in head.cli("status", "run").out
    lab.write("def objective(trial): return 2")
    head.slurm.run("scontrol", "update", f"JobId={head.job(0)}", "StartTime=now")
    assert (
        "different version of the study file study.py" in head.cli("status", "--watch", "run").out
    )
    assert "Best: trial 0, 2\n" in head.cli("resume", "run", "--sbatch", "--begin=now").err


def test_nodes_that_cannot_see_the_folder_or_the_journal_say_so(lab, head):
    lab.write("def objective(trial): return 0")
    start, unshared = ("run", "study.py", "--slurm-nodes", 1, "--cpu-slots", 1), head.slurm.unshared
    folder = head.start(*start, "--dir", unshared / "run")
    journal = head.start(*start, "--storage", unshared / "journal")
    assert "cannot work: It cannot see or write the run folder" in folder.finish(2).err
    assert "cannot work: It cannot see the journal" in journal.finish(2).err


def test_a_node_that_cannot_reach_the_database_says_so(lab, head, postgres):
    lab.write("def objective(trial): return 0")
    (link := head.slurm.unshared / "postgres").symlink_to(postgres._folder)
    said = head.cli("run", "study.py", *TWO, "--storage", by_socket(postgres, link), status=2).err
    assert "cannot work: The storage postgresql://me:***@" in said and "cannot be opened" in said


def test_a_database_that_only_the_nodes_reach_is_warned_of(lab, head, postgres):
    lab.write("def objective(trial): return 0")
    link = lab.path / "postgres"
    options = ["--storage", by_socket(postgres, link), "--study-name", "nodes-only"]
    options += ["--slurm-setup", f"ln -s {postgres._folder} {link}", "--total-trials", 1]
    said = head.cli("run", "study.py", *TWO, "--slurm-nodes", 1, *options).err
    assert "Warning: the nodes may fail" in said
    (warning,) = head.status()["warnings"]
    assert "the nodes may fail" in warning and postgres.password not in warning


def test_what_slurm_refuses_leaves_nothing_behind(lab, head):
    lab.write("def objective(trial): return 0")
    said = head.cli("run", "study.py", "--slurm-nodes", 2, "--gpus", 8, status=2).err
    assert "Slurm did not take the jobs" in said and "--gres=gpu:8" in said
    assert not (lab.path / "gpusched-runs").exists()
    short = ["--sbatch", "--time=2 --hold", "--grace", "2m"]
    said = head.cli("run", "study.py", *TWO, *short, status=2).err
    assert "140 seconds before its time limit, which is only 120" in said
    assert not head.slurm.jobs()
