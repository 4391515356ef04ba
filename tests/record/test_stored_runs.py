"""Run folders that earlier versions made keep opening and resuming.

Those in fixtures/format-1-stopped were made by commit 9d7af21, and those in format-1-dad78ff by
that commit. Each had one slot, and was stopped during trial 2. Only the host's name and the paths
were replaced, by old-host, @HERE@ and @PYTHON@.
"""

import os
import shutil
import sys

import pytest
from lab import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = pytest.mark.parametrize("release", ["format-1-stopped", "format-1-dad78ff"])


def unpack(lab, name):
    shutil.copytree(FIXTURES / name, lab.path, dirs_exist_ok=True)
    for path in lab.path.rglob("*"):
        if path.is_file():
            text = path.read_text().replace("@HERE@", str(lab.path))
            path.write_text(text.replace("@PYTHON@", sys.executable))
            os.utime(path, (1e9, 1e9))  # a node that has only just written counts as alive


def outcomes(lab):
    return [(t["state"], t["cause"], t["values"], t["replaces"]) for t in lab.trials("run")]


def complete(value, replaces=None):
    return "COMPLETE", None, [value], replaces


INTERRUPTED = ("FAIL", "interrupted", None, None)


def done(lab):
    return (lab.path / "done").read_text().split()


@pytest.fixture
def stand_in_slurm(lab, tmp_path_factory):
    """Commands that accept job 8 and run nothing. A test runs the job's script itself."""
    folder = tmp_path_factory.mktemp("slurm")
    silent = dict.fromkeys(["squeue", "scancel", "scontrol", "srun"], "")
    for name, body in (silent | {"sbatch": "echo 8"}).items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    lab.env["PATH"] = f"{folder}{os.pathsep}{lab.env['PATH']}"


@pytest.mark.usefixtures("stand_in_slurm")
@pytest.mark.parametrize(
    ("name", "state", "shown", "printed"),
    [
        ("stopped/script", "was killed", "x=1, rounding=round", "training with 0"),
        ("stopped/sweep", "was interrupted", "x=4", "training with 3"),
        ("stopped/queue", "was killed", "exited with status 1", "training with a"),
        ("stopped/slurm", "was interrupted", "x=0.932834", "training with 0.93283"),
        ("dad78ff/sweep", "was interrupted", "x=4", "training with 3"),
    ],
)
def test_status_logs_and_report_open_it(lab, name, state, shown, printed):
    unpack(lab, f"format-1-{name}")
    status = lab.cli("status", "--all", "run").out
    assert f"The run {state}" in lab.cli("status", "run").out and shown in status
    assert printed in lab.cli("logs", 0, "run").out
    pytest.importorskip("plotly")
    lab.cli("report", "run")
    in_table = {"stopped/script": '1,"round"'}.get(
        name, shown
    )  # only the best's parameters are spelt out
    assert in_table in (lab.path / "run" / "report.html").read_text()


@RELEASES
def test_a_scripts_run_resumes_with_the_objects_that_its_mirror_holds(lab, release):
    unpack(lab, f"{release}/script")
    assert lab.cli("resume", "run").out.splitlines() == [
        "{'weights': (1, 2)}",
        "0.25 abs (Score(x=0), Fraction(0, 1), SetupError('as a value'))",
        "1.0 round (Score(x=1), Fraction(1, 7), SetupError('as a value'))",
        "3.0 round (Score(x=3), Fraction(3, 7), SetupError('as a value'))",
        "200.0 abs (Score(x=2), Fraction(2, 7), SetupError('as a value'))",  # from its checkpoint
    ]
    assert outcomes(lab) == [
        complete(0.25),
        complete(1),
        INTERRUPTED,
        complete(3),
        complete(200, 2),
    ]


def test_resume_stops_before_a_script_saves_variables_that_were_not_stored(lab):
    unpack(lab, "format-1-dad78ff/variables")
    refused = lab.cli("resume", "run", status=2)
    assert "`best`, `best_model`" in refused.err and not (lab.path / "best.txt").exists()
    lab.cli("resume", "run", "--discard-state")
    assert [trial["state"] for trial in lab.trials("run")].count("COMPLETE") == 4


@RELEASES
def test_a_sweep_resumes_and_covers_its_grid_once(lab, release):
    unpack(lab, f"{release}/sweep")
    lab.cli("resume", "run")
    assert sorted(done(lab)) == ["1", "2", "3", "4"]
    trials = lab.trials("run")
    results = [(t["params"]["x"], *t["values"]) for t in trials if t["values"]]
    assert sorted(results) == [(1, 1), (2, 4), (3, 9), (4, 16)]
    assert (trials[3]["replaces"], trials[3]["params"]) == (2, trials[2]["params"])


@RELEASES
def test_a_queue_resumes_with_the_jobs_that_are_left(lab, release):
    unpack(lab, f"{release}/queue")
    lab.cli("resume", "run", status=1)  # b has failed
    last = "training" if release == "format-1-dad78ff" else "d"  # a setup line exports that word
    assert sorted(done(lab)) == ["a", "c", last]
    lab.cli("resume", "run", "--rerun-failed")
    assert done(lab)[3:] == ["b"]


def run_job(lab, status=0):
    script = lab.path / "run" / "job.sh"
    variables = {"SLURM_JOB_ID": "8", "SLURM_ARRAY_JOB_ID": "8", "SLURM_ARRAY_TASK_ID": "0"}
    lab.spawn("bash", script, script, env=variables).finish(status)


def check_the_job_finishes_the_study(lab):
    before = lab.trials("run")
    run_job(lab)
    trials = lab.trials("run")
    assert trials[:3] == before
    again, new = before[2]["params"]["x"], trials[4]["params"]["x"]
    assert outcomes(lab)[2:] == [INTERRUPTED, complete(-again, 2), complete(new)]


@pytest.mark.usefixtures("stand_in_slurm")
def test_a_stored_job_script_names_the_version_as_its_fault_and_resume_writes_a_new_one(lab):
    unpack(lab, "format-1-stopped/slurm")
    run_job(lab, status=2)
    assert "cannot load this version of gpusched" in lab.cli("status", "run").out
    lab.cli("resume", "run", "--slurm-detach")
    check_the_job_finishes_the_study(lab)


def test_a_folder_of_format_1_opens_and_resumes(lab):
    """It holds a complete, a failed and a pruned trial, and one whose scheduler was killed."""
    unpack(lab, "format-1")
    trials = lab.trials("run")
    assert [(t["state"], t["cause"], t["values"]) for t in trials] == [
        ("COMPLETE", None, [0.0]),
        ("FAIL", "exception", None),
        ("PRUNED", None, [4.0]),
        ("RUNNING", None, None),
    ]
    assert "ValueError: one is unlucky" in lab.cli("logs", 1, "run").out
    lab.cli("resume", "run")
    resumed = lab.trials("run")
    assert resumed[:3] == trials[:3]
    assert [(t["params"], t["values"]) for t in resumed[4:]] == [({"x": 3, "shape": [8, 8]}, [9.0])]


def test_a_newer_format_is_refused(lab):
    unpack(lab, "format-1")
    log = lab.path / "run" / "events.jsonl"
    log.write_text(log.read_text().replace('"format":1', '"format":2', 1))
    for command in ("status", "resume"):
        assert "written by a newer gpusched (format 2" in lab.cli(command, "run", status=2).err
