"""A project that is moved or copied with its runs works there, and leaves the original alone."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from gpusched._model.events import Invocation
from gpusched._record.relocation import Project, earlier_folder, script_of

SCRIPT = """
    import random
    here = Path(__file__).parent
    def objective(trial):
        return trial.suggest_float("x", 0, 1) + random.random()
    study = optuna.create_study()
    study.optimize(objective, 1)
    for path in (here / "beside.txt", Path("result.txt"), Path(sys.argv[1])):
        path.write_text(str(len(study.trials)))
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start_in(lab, name, *args):
    lab.path = lab.path.parent / name
    return lab.cli(*args)


@pytest.fixture
def original(lab):
    lab.path /= "original"
    lab.write(SCRIPT)
    lab.cli("run", lab.path / "study.py", "--cpu-slots", 1, "--", lab.path / "named.txt")
    return lab.path


def test_a_copy_and_a_copy_of_that_resume_on_their_own(lab, original):
    source = original
    for count, name in enumerate(["copy", "copy of the copy"], 2):
        before = contents(source)
        shutil.copytree(source, original.parent / name)
        assert "Warning" not in start_in(lab, name, "resume", "--trials", "+1").err
        assert {path.read_text() for path in lab.path.glob("*.txt")} == {str(count)}
        assert contents(source) == before
        source = lab.path


@pytest.mark.slow
def test_replay_confirm_and_retrain_run_the_script_of_the_moved_project(lab, original):
    lab.path = original.rename(original.parent / "moved")
    for command in (["replay", 0], ["confirm", "--seeds", 1], ["retrain"]):
        assert "has changed" not in lab.cli(*command).err
    assert not original.exists()


@pytest.mark.slow
def test_a_run_without_its_script_is_refused_until_it_is_pointed_at_one(lab, original):
    before = contents(original)
    lab.path = Path(shutil.copytree(original, original.parent / "copy"))
    (lab.path / "study.py").unlink()
    said = lab.cli("resume", "--trials", "+1", status=2).err
    assert str(lab.path / "study.py") in said and "--project" in said
    other = Path(shutil.copytree(original, original.parent / "other"))
    lab.cli("resume", "--trials", "+1", "--project", other)
    lab.cli("resume", "--trials", "+1")
    assert (other / "named.txt").read_text() == "3" and contents(original) == before


@pytest.mark.slow
@pytest.mark.parametrize("is_in_script", [True, False], ids=["script", "configuration"])
def test_a_file_that_spells_out_the_originals_path_stops_a_resume(lab, is_in_script):
    lab.path /= "original"
    output = str(lab.path / "a.txt")
    if not is_in_script:
        lab.write(output, "conf/paths/output.yaml", prelude="")
    named = repr(output) if is_in_script else "Path('conf/paths/output.yaml').read_text()"
    lab.run(SCRIPT.replace("sys.argv[1]", named), "--cpu-slots", 1)
    lab.path = Path(shutil.copytree(lab.path, lab.path.parent / "copy"))
    assert "names the original project" in lab.cli("resume", "--trials", "+1", status=2).err


@pytest.mark.slow
def test_a_sweep_goes_on_in_another_environment_with_its_own_storage(lab):
    lab.path /= "original"
    lab.write("import sys; print('loss:', sys.argv[1])", "train.py", prelude="")
    (python := lab.path.parent / "old-venv/bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    storage = "--storage", f"sqlite:///{lab.path}/s.db"
    options = "-p", "x=uniform(0,1)", "--metric", "loss", "--direction", "min", "--cpu-slots", 1
    lab.cli("sweep", *options, *storage, "--trials", 1, "--", python, lab.path / "train.py", "{x}")
    python.unlink()
    before, original = contents(lab.path), lab.path
    shutil.copytree(original, original.parent / "copy")
    start_in(lab, "copy", "resume", "--trials", "+1")
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 2
    assert contents(original) == before and "x" in json.loads(lab.cli("best").out)


@pytest.mark.slow
def test_a_job_never_gets_a_path_that_its_shell_would_split(lab):
    lab.path /= "original"
    lab.write(f"rm -r {lab.path}/out", "jobs.txt", prelude="")
    lab.cli("queue", "jobs.txt", "--cpu-slots", 1, status=1)
    original, lab.path = lab.path, Path(shutil.copytree(lab.path, f"{lab.path} copy"))
    assert "a shell would misread" in lab.cli("resume", "--rerun-failed", status=2).err
    lab.path = lab.path.rename(original.with_name("copy"))
    (lab.path / "out").mkdir()
    lab.cli("resume", "--rerun-failed")
    assert (original / "jobs.txt").exists() and not (lab.path / "out").exists()


@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "an earlier release"])
@pytest.mark.parametrize(
    ("cwd", "script", "folder", "now", "expected"),
    [
        ("a", "t.py", "a/gpusched-runs/r", "b/gpusched-runs/r", ("b", "b/t.py")),
        ("a", "t.py", "a/gpusched-runs/r", "a/old/gpusched-runs/r", ("a/old", "a/old/t.py")),
        ("a", "t.py", "a/runs/r", "b/kept/2026/r", ("b", "b/t.py")),
        ("a/exp", "../t.py", "a/exp/runs/r", "b/exp/runs/r", ("b/exp", "b/t.py")),
        (".", "a/t.py", "a/runs/r", "b/runs/r", (".", "b/t.py")),
        ("a", "t.py", "a/runs/r", "a/runs/renamed", None),
        ("a", "t.py", "a/runs/r", "archive/runs/r", None),
    ],
)
def test_where_a_project_is_found(tmp_path, is_recorded, cwd, script, folder, now, expected):
    for project in ("a", "b", "a/old"):
        (tmp_path / project / "exp").mkdir(parents=True)
        (tmp_path / project / "t.py").touch()
    typed = Invocation("run", str(tmp_path / cwd), script)
    then, now = tmp_path / folder, tmp_path / now
    if not is_recorded:
        then = earlier_folder(typed, () if "gpusched-runs" in folder else (f"--dir={then}",), now)
    move = Project(Path(typed.cwd), [Path(script_of(typed))], then).find_move(now)
    moved = move and move.invocation(typed)
    assert (moved and (moved.cwd, script_of(moved))) == (
        expected and tuple(str(tmp_path / path) for path in expected)
    )
