"""resume, replay and confirm run the script's top level again, and must destroy nothing."""

import os
import signal
import sqlite3
import sys
from contextlib import closing

import pytest
from lab import signal_all, wait_for

# Runs its arguments as a container's profile may: ptrace fails with EPERM.
WITHOUT_PTRACE = """
import ctypes, os, struct, sys
ptrace = {"x86_64": 101, "aarch64": 117}[os.uname().machine]
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, ptrace), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
libc = ctypes.CDLL(None)
libc.prctl(38, 1, 0, 0, 0)
libc.prctl(22, 2, (ctypes.c_ulong * 2)(4, ctypes.addressof(code)))
os.execv(sys.executable, [sys.executable, "-m", "gpusched", *sys.argv[1:]])
"""

DESTRUCTIVE = """
import ctypes, shutil, sqlite3
SCRIPT = os.getpid()

shutil.rmtree("out", ignore_errors=True)
os.makedirs("out/models")
os.system("rm -rf shell; mkdir shell; : > shell.log")
os.close(ctypes.CDLL(None).creat(b"native.bin", 0o644))
if os.path.exists("old.txt"):
    os.replace("old.txt", "old.bak")
table = open("results.csv", "w")
table.write("number\\n")
with sqlite3.connect("own.db") as own:
    own.executescript("DROP TABLE IF EXISTS done; CREATE TABLE done (number)")
if os.path.exists("study.db"):
    os.remove("study.db")
if os.environ.get("ON_THE_WAY") == "fail":
    raise ValueError
if os.environ.get("ON_THE_WAY") == "wait":
    Path("waiting").touch()
    time.sleep(600)

def objective(trial):
    if trial.number == 2:
        os.kill(SCRIPT, signal.SIGKILL)
        time.sleep(600)
    for name in (f"out/models/{trial.number}", f"shell/{trial.number}", "shell.log", "native.bin", "old.txt"):
        with open(name, "a") as file:
            file.write(str(trial.number))
    return trial.suggest_float("x", 0, 1)

def note(study, trial):
    print(trial.number, file=table, flush=True)
    with own:
        own.execute("INSERT INTO done VALUES (?)", [trial.number])

study = optuna.create_study(storage="sqlite:///study.db")
study.optimize(objective, 3, callbacks=[note])
"""


def content(lab, *left_out):
    """Of the user's files, with the rows of each database."""
    found = {}
    for path in filter(os.path.isfile, lab.path.rglob("*")):
        name = str(path.relative_to(lab.path))
        if path.suffix == ".db":
            with closing(sqlite3.connect(path)) as database:
                found[name] = [*database.iterdump()]
        elif not name.startswith(("gpusched-runs", *left_out)):
            found[name] = path.read_text()
    return found


def start(lab, ptrace, *words, **options):
    if ptrace:
        return lab.start(*words, **options)
    return lab.spawn(sys.executable, "-c", WITHOUT_PTRACE, *words, **options)


def kill_with_helper(lab, job):
    """The helper goes first, so that it cannot put anything back."""
    scheduler_last = sorted(lab.processes(), key=lambda each: each.pid == job.process.pid)
    signal_all(scheduler_last, signal.SIGKILL)
    job.process.wait()
    wait_for(lambda: not lab.processes())


def assert_whole(lab):
    files = content(lab)
    assert files["results.csv"] == "number\n0\n1\n3\n"
    assert files["shell.log"] == files["native.bin"] == files["old.txt"] == "013"
    for folder in ("out/models", "shell"):
        assert sorted(os.listdir(lab.path / folder)) == ["0", "1", "3"]
    assert sum("INSERT" in line for line in files["own.db"]) == 3
    states = [trial.state.name for trial in lab.study(f"sqlite:///{lab.path}/study.db").trials]
    assert states == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE"]


@pytest.mark.parametrize("ptrace", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_what_the_top_level_destroys_is_whole_when_the_search_goes_on(lab, ptrace):
    lab.run(DESTRUCTIVE, "--cpu-slots", 1, status=-9)
    assert "Put back what the script" in start(lab, ptrace, "resume").finish().err
    assert_whole(lab)


@pytest.mark.slow
@pytest.mark.parametrize("ptrace", [True, False])
def test_a_resume_that_fails_or_is_killed_on_its_way_destroys_nothing(lab, ptrace):
    lab.run(DESTRUCTIVE, "--cpu-slots", 1, status=-9)
    before = content(lab)
    start(lab, ptrace, "resume", env={"ON_THE_WAY": "fail"}).finish(2)
    assert content(lab, "old.bak") == before
    for with_its_helper in (False, True):
        wait_for(lambda: not lab.processes())
        job = start(lab, ptrace, "resume", env={"ON_THE_WAY": "wait"})
        lab.wait_for_file("waiting").unlink()
        kill_with_helper(lab, job) if with_its_helper else job.process.kill()
        job.process.wait()
        wait_for(lambda: not lab.processes())
        assert (content(lab, "old.bak") == before) != with_its_helper
    start(lab, ptrace, "resume").finish()
    assert_whole(lab)


KILLED = """
SCRIPT = os.getpid()

def objective(trial):
    if trial.number == 1:
        os.kill(SCRIPT, signal.SIGKILL)
        time.sleep(600)
    return 7

study = optuna.create_study(storage=storage, study_name="s")
study.optimize(objective, 2, callbacks=[note])
print([trial.value for trial in study.trials])
"""
BY_THE_STORAGE = """
storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("s.log"))
for old in storage.get_all_studies():
    storage.delete_study(old._study_id)
"""
BY_ANOTHER_PROGRAM = """
storage = "sqlite:///s.db"
code = "import sqlite3; sqlite3.connect('s.db').executescript('DELETE FROM trials')"
if os.path.exists("s.db"):
    subprocess.run([sys.executable, "-c", code], check=True)
"""
BY_OPTUNA = """
storage = "sqlite:///s.db"
for name in optuna.get_all_study_names(storage):
    optuna.delete_study(study_name=name, storage=storage)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "deletion", [BY_THE_STORAGE, BY_ANOTHER_PROGRAM, BY_OPTUNA], ids=["storage", "child", "optuna"]
)
def test_a_study_that_the_script_deletes_goes_on(lab, deletion):
    lab.run(deletion + "note = lambda *_: None" + KILLED, "--cpu-slots", 1, status=-9)
    assert lab.cli("resume").out == "[7.0, None, 7.0]\n"


@pytest.mark.slow
@pytest.mark.parametrize("opening", ["gzip.open('kept', 'wt')", "zipfile.ZipFile('kept', 'w')"])
def test_an_archive_that_is_open_again_stops_the_resume_and_stays_whole(lab, opening):
    source = f"""
import gzip, zipfile
storage, archive = None, {opening}
note = lambda *_: archive.close()
"""
    lab.run(source + KILLED, "--cpu-slots", 1, status=-9)
    before = (lab.path / "kept").read_bytes()
    assert "The script has changed kept" in lab.cli("resume", status=2).err
    assert (lab.path / "kept").read_bytes() == before != b""


@pytest.mark.slow
def test_a_finished_runs_files_come_back_after_a_resume_was_killed_with_its_helper(lab):
    source = """
    Path("result").unlink(missing_ok=True)
    if os.environ.get("WAIT"):
        Path("waiting").touch()
        time.sleep(600)
    optuna.create_study().optimize(lambda trial: Path("result").write_text("kept"), 1)
    """
    lab.run(source, "--cpu-slots", 1)
    job = lab.start("resume", "--trials", "+1", env={"WAIT": "1"})
    lab.wait_for_file("waiting")
    kill_with_helper(lab, job)
    assert not (lab.path / "result").exists()
    lab.cli("resume")
    assert (lab.path / "result").read_text() == "kept"


@pytest.mark.slow
def test_trials_read_what_the_script_has_written_anew_unless_trials_wrote_there(lab):
    source = """
    for name in ("setting", "table"):
        Path(name).write_text(os.environ["SETTING"])

    def objective(trial):
        with open("table", "a") as table:
            table.write(Path("setting").read_text())
        return 0

    optuna.create_study().optimize(objective, 1)
    """
    lab.run(source, "--cpu-slots", 1, env={"SETTING": "a"})
    for setting in "abc":
        lab.cli("resume", "--trials", "+1", env={"SETTING": setting})
    assert (lab.path / "table").read_text() == "aaabc"
    earlier = (lab.folder / "displaced-files").rglob("setting")
    assert sorted(path.read_text() for path in earlier) == ["a", "b"]


TWO_STAGES = """
SCRIPT = os.getpid()

def objective(trial):
    if trial.number == 2:
        os.kill(SCRIPT, signal.SIGKILL)
        time.sleep(600)
    Path(f"out/{trial.number}").touch()
    with open("stage.log", "a") as log:
        log.write(str(trial.number))
    return 0

study = optuna.create_study()
SEARCH(1)
assert "0" in os.listdir("out")
open("stage.log", "w").close()
SEARCH(2)
print(open("stage.log").read())
"""


@pytest.mark.slow
def test_two_searches_with_their_run_folder_in_a_folder_that_the_script_removes(lab):
    source = "import shutil\nshutil.rmtree('out', ignore_errors=True)\nos.mkdir('out')"
    source += TWO_STAGES.replace("SEARCH(", "study.optimize(objective, ")
    lab.run(source, "--cpu-slots", 1, "--dir", "out/run", status=-9)
    assert lab.cli("resume", "out/run").out == "13\n"
    assert lab.cli("replay", 1, "out/run").out == ""
    assert sorted(os.listdir(lab.path / "out")) == ["0", "1", "3", "run"]
    assert [trial["state"][0] for trial in lab.trials("out/run")] == [*"CCFC"]


@pytest.mark.slow
def test_a_script_that_resumes_by_the_keyword_keeps_its_files_too(lab):
    call = "(lambda n: gpusched.optimize(study, objective, n, cpu_slots=1, resume=True))("
    source = TWO_STAGES.replace("SEARCH(", call)
    (lab.path / "out").mkdir()
    lab.python(source, status=-9)
    assert lab.python(source).out == "13\n"
    assert sorted(os.listdir(lab.path / "out")) == ["0", "1", "3"]
    assert "Nothing is left to run" in lab.cli("resume").err


@pytest.mark.slow
def test_only_a_script_that_has_not_reached_its_end_runs_again(lab):
    source = """
    print("top", flush=True)
    optuna.create_study().optimize(lambda trial: 0, 1)
    if os.environ.get("KILL"):
        os.kill(os.getpid(), signal.SIGKILL)
    print("end")
    """
    lab.run(source, "--cpu-slots", 1, env={"KILL": "1"}, status=-9)
    assert lab.cli("resume").out == "top\nend\n"
    idle = lab.cli("resume", "--rerun-failed", "--trials", 1)
    assert idle.out == "" and "Nothing is left to run" in idle.err
    assert lab.cli("resume", "--trials", "+1").out == "top\nend\n"
    assert len(lab.trials()) == 2


@pytest.mark.slow
def test_replay_confirm_and_retrain_change_no_file_and_repeats_read_their_own(
    lab, tmp_path_factory
):
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "model"
    source = (
        DESTRUCTIVE.partition("def objective")[0]
        + f"""
def objective(trial):
    me, here = str(trial.number), gpusched.current()
    os.system(f"echo {{me}} > {elsewhere}; echo {{me}} > out/models/last")
    if trial.number > 100:  # two repeats are side by side
        (here.dir / "wrote").touch()
        while len([*here.dir.parent.glob("*/wrote")]) < 2:
            time.sleep(0.01)
    assert open({str(elsewhere)!r}).read() == open("out/models/last").read() == me + "\\n"
    return trial.suggest_float("x", 0, 1)

optuna.create_study(storage="sqlite:///study.db").optimize(objective, 2)
"""
    )
    lab.run(source, "--cpu-slots", 1)
    before = content(lab), elsewhere.read_text()
    assert "Trial 0 finished" in lab.cli("replay", 0).err
    lab.cli("confirm", "--top", 2, "--seeds", 1, "--cpu-slots", 2)
    assert [trial["state"] for trial in lab.trials(lab.folder / "confirm")] == ["COMPLETE"] * 2
    lab.cli("retrain", "--seeds", 2, "--cpu-slots", 2)
    for words in (["replay", 0], ["confirm"], ["retrain"]):
        assert "ptrace is not allowed" in start(lab, False, *words).finish(2).err
    assert (content(lab), elsewhere.read_text()) == before
    assert lab.temporary_files() == []
