"""Runs that work on one study at the same time compare their code."""

import sys

import pytest

TRAIN = """
def objective(trial=None):
    Path("../ready").touch()
    until(GATE)
    return 1

if len(sys.argv) > 1:
    print("loss:", objective())
"""
STUDY = "--storage", "../study.journal", "--study-name", "s", "--cpu-slots", 1, "--trials", 1
SWEEP = "sweep", *STUDY, "-p", "x=uniform(0,1)", "--metric", "loss", "--direction", "minimize"
PROGRAMS = {
    "script": (["run", "train.py", *STUDY], []),
    "command": (SWEEP, ["--", sys.executable, "train.py", "{x}"]),
}


@pytest.mark.parametrize("kind", ["script", pytest.param("command", marks=pytest.mark.slow)])
def test_a_node_with_another_version_is_refused(lab, kind):
    def start(project, gate, *flags):
        lab.write(TRAIN.replace("GATE", repr(gate)), f"{project}/train.py")
        options, command = PROGRAMS[kind]
        words = sys.executable, "-m", "gpusched", *options, *flags, *command
        return lab.spawn("env", "-C", project, *words)

    first = start("a", "../go")
    lab.wait_for_file("ready")
    assert "with another version of train.py" in start("b", ".").finish(2).err
    start("b", ".", "--accept-changes").finish()
    (lab.path / "go").touch()
    first.finish()
