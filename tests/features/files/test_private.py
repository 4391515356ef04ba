"""--private: each trial's own version of a path, and the best trial's at the end."""

import os
import shlex
import sys
import tempfile

import pytest
from lab import TWO_RANKS

from gpusched._features.files import trees

TWO = ("--cpu-slots", 2)


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def version(lab, number, name):
    return lab.folder / "trials" / str(number) / "private" / name


def test_every_spelling_and_writer_reaches_the_trials_own_version(lab, method):
    (lab.path / "best.pt").write_text("old")
    (lab.path / "out/sub").mkdir(parents=True)
    (lab.path / "out/sub/stale").write_text("stale")
    (lab.path / "alias").symlink_to("best.pt")
    (lab.path / "via").symlink_to(lab.path)
    source = """
    import ctypes, glob, shutil, threading
    HOME = os.getcwd()

    def objective(trial):
        me = str(trial.number)
        assert open("best.pt").read() == "old" and os.listdir("out/sub") == ["stale"]
        assert not os.path.exists("new.bin") and "new.bin" not in os.listdir()
        libc = ctypes.CDLL(None)
        os.close(libc.creat(b"./new.bin", 0o644))
        Path("new.bin").write_text(me)
        Path("best.pt.tmp").write_text(me)
        meet(trial, 2)
        os.replace("best.pt.tmp", f"{HOME}/best.pt")
        shutil.rmtree("out")
        assert "out" not in os.listdir()
        thread = threading.Thread(target=os.makedirs, args=["out/deep"])
        thread.start(), thread.join()
        script = f"cd out/deep && printf {me} > a && cp ../../best.pt b && cp /bin/true t && ./t && rm t"
        subprocess.run(script, shell=True, check=True)
        for name in ("alias", "via/best.pt", "out/deep/../../best.pt", "out/deep/a", "out/deep/b"):
            assert open(name).read() == me, name
        assert sorted(glob.glob("*.pt") + glob.glob("*.bin")) == ["best.pt", "new.bin"]
        os.chdir("out/deep")
        assert os.getcwd() == f"{HOME}/out/deep" and os.path.exists("../../study.py")
        return [5, 1, 3][trial.number]

    optuna.create_study().optimize(objective, n_trials=3)
    print(open("best.pt").read())
    """
    private = ["--private", "via/best.pt", "--private", "out/", "--private", lab.path / "new.bin"]
    job = lab.run(source, *TWO, *private, "--start-method", method)
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 3, job.err
    assert job.out == "1\n" and "Warning" not in job.err
    assert "best.pt holds the version of trial 1, the best" in job.err
    assert content(lab.path / "out") == {"deep/a": "1", "deep/b": "1"}
    assert os.listdir(lab.path / "out") == ["deep"] and (lab.path / "new.bin").read_text() == "1"
    assert [version(lab, n, "best.pt").read_text() for n in range(3)] == ["0", "1", "2"]
    assert content(lab.folder / "private/before-0") == {"best.pt": "old", "out/sub/stale": "stale"}


@pytest.mark.slow
def test_a_killed_run_loses_nothing_and_resumes_from_the_original(lab):
    (lab.path / "out").mkdir()
    (lab.path / "out/model").write_text("old")
    lab.write("""
    def objective(trial):
        assert os.listdir("out") == ["model"] and open("out/model").read() == "old"
        for name in ("model", f"only-{trial.number}"):
            Path("out", name).write_text(str(trial.number))
        if trial.number == 1:
            Path("waiting").touch()
            time.sleep(600)
        return -trial.number
    """)
    job = lab.start("run", "study.py", "--cpu-slots", 1, "--trials", 2, "--private", "out")
    lab.wait_for_file("waiting")
    job.process.kill()
    job.process.wait()
    assert content(lab.path / "out") == {"model": "old"}
    lab.cli("resume")
    assert content(lab.path / "out") == {"model": "2", "only-2": "2"}
    (lab.path / "out/notes").write_text("mine")
    (lab.path / "out/model").write_text("edited")
    said = lab.cli("resume", "--trials", "+1").err
    assert content(lab.path / "out") == {"model": "3", "only-3": "3", "notes": "mine"}
    (spare,) = lab.folder.glob("private/replaced-*/out")
    assert content(spare) == {"model": "edited"} and "changed outside the trials" in said
    assert content(lab.folder / "private/before-0/out") == {"model": "old"}
    lab.cli("replay", 0)
    assert content(lab.path / "out") == {"model": "3", "only-3": "3", "notes": "mine"}


def test_the_run_says_when_the_path_is_not_the_best_trials(lab):
    (lab.path / "best.pt").write_text("old")
    job = lab.python("""
    def objective(trial):
        if trial.number != 2:
            Path("best.pt").write_text(str(trial.number))
        if trial.number == 4:
            raise ValueError
        return [1, 2, 0, 3, -1][trial.number]

    def search(study, objective, count, **more):
        gpusched.optimize(study, objective, count, cpu_slots=1, private="best.pt", **more)
        print(open("best.pt").read())

    study = optuna.create_study()
    search(study, objective, 1)
    search(study, objective, 1)
    search(study, objective, 3, callbacks=[lambda *_: open("best.pt").read()])
    search(optuna.create_study(directions=["minimize"] * 2), lambda t: (objective(t), -t.number), 2)
    """)
    assert job.out.split() == ["0"] * 4
    assert "The best trial, 2, wrote no best.pt" in job.err
    assert "2 trials are best by several objectives" in job.err


def test_callbacks_see_their_trials_version(lab):
    (lab.path / "last.pt").write_text("old")
    source = """
    import shutil

    def objective(trial):
        meet(trial, 2)
        assert open("last.pt").read() == "old" and not os.path.exists("out/model")
        os.makedirs("out", exist_ok=True)
        for name in ("last.pt", "new.pt", "out/model"):
            Path(name).write_text(str(trial.number))
        return [5, 1, 3, 4][trial.number]

    def keep(study, trial):
        me = str(trial.number)
        if trial.number == 3:
            assert subprocess.check_output(["cat", "last.pt", "new.pt"], text=True) == me * 2
        assert os.path.exists("new.pt") and open("last.pt").read() == me
        if study.best_trial.number == trial.number:
            shutil.copy2("last.pt", "best.pt")
            os.replace("out/model", "out/best")
        else:
            os.remove("out/model")

    optuna.create_study().optimize(objective, n_trials=4, callbacks=[keep])
    """
    job = lab.run(source, *TWO, "--private", "last.pt", "--private", "new.pt", "--private", "out")
    assert "4 complete" in job.err and "Warning" not in job.err, job.err
    assert {(lab.path / name).read_text() for name in ("best.pt", "last.pt", "new.pt")} == {"1"}
    assert content(lab.path / "out") == {"model": "1", "best": "1"}
    assert content(lab.folder / "private/before-0") == {"last.pt": "old"}


def test_a_swept_command_with_its_run_folder_on_another_file_system(lab):
    script = "printf {x} > tmp$$ && python -c \"import os; os.replace('tmp$$', 'model')\"; echo loss=$(cat model)"
    script = script.replace("python", shlex.quote(sys.executable))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        options = "--private", "model", "--dir", f"{other}/run", "--sampler", "grid"
        goal = "--metric", "loss", "--direction", "max"
        lab.cli("sweep", "-p", "x=int(1,3)", *TWO, *options, *goal, "--", "sh", "-c", script)
        assert all(t["values"] == [t["params"]["x"]] for t in lab.trials(f"{other}/run"))
    assert (lab.path / "model").read_text() == "3"


def test_signals_retries_and_ranks(lab):
    lab.machine(2)
    source = """
    def objective(trial):
        here = gpusched.current()
        if here.rank == 0:
            if trial.number == 0 and here.attempt == 0:
                (here.checkpoint_dir / "state").touch()
                def save(*_):
                    Path("model").write_text("saved on TERM")
                    os._exit(1)
                signal.signal(signal.SIGTERM, save)
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(600)
            child = subprocess.Popen(["sleep", "600"])
            child.send_signal(signal.SIGSTOP)
            assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
            child.kill()
            assert child.wait() == -9
            Path("saved").touch()
        until("saved")
        assert open("model").read() == "saved on TERM"
        return 0
    """
    lab.run(source, *TWO_RANKS, "--trials", 1, "--retries", 1, "--private", "model")
    assert (lab.path / "model").read_text() == "saved on TERM"


def test_what_cannot_be_private_is_refused(lab):
    job = lab.python("""
    import ctypes, struct

    def refusal(path):
        try:
            gpusched.optimize(optuna.create_study(), lambda t: 0, 1, cpu_slots=1, private=[path])
        except gpusched.SetupError as error:
            print(error)

    Path("huge").touch()
    os.truncate("huge", 2**36)
    for path in (".", "/dev/null", "*.pt", "huge", ""):
        refusal(path)
    # As a container's profile may: ptrace fails with EPERM.
    ptrace = {"x86_64": 101, "aarch64": 117}[os.uname().machine]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, ptrace), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc = ctypes.CDLL(None)
    libc.prctl(38, 1, 0, 0, 0)
    libc.prctl(22, 2, (ctypes.c_ulong * 2)(4, ctypes.addressof(code)))
    refusal("best.pt")
    """)
    reasons = "holds the run folder", "neither a file", "pattern", "holds over", "not a path"
    for reason, line in zip([*reasons, "ptrace is not allowed"], job.out.splitlines(), strict=True):
        assert reason in line
    assert not (lab.path / "gpusched-runs").exists()


@pytest.mark.slow
def test_a_storage_stays_shared_modes_are_kept_and_a_failed_placement_fails_the_run(lab):
    job = lab.python("""
    import errno, shutil
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    def objective(trial):
        assert os.stat("out").st_mode & 0o777 == 0o700
        assert len(optuna.load_study(study_name="s", storage=storage()).trials) > trial.number
        os.makedirs("out/made", mode=0o750), Path("out/made/model").write_text(str(trial.number))
        return trial.number

    for storage in (lambda: "sqlite:///out/s.db", lambda: JournalStorage(JournalFileBackend("out/s"))):
        shutil.rmtree("out", ignore_errors=True), os.mkdir("out", 0o700)
        study = optuna.create_study(study_name="s", storage=storage())
        gpusched.optimize(study, objective, 2, cpu_slots=2, private="out")
        values = [trial.value for trial in optuna.load_study(study_name="s", storage=storage()).trials]
        print(values, open("out/made/model").read(), oct(os.stat("out/made").st_mode & 0o777))

    def full(source, target, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copy2 = full
    try:
        gpusched.optimize(optuna.create_study(), lambda t: Path("new").write_text("x"), 1, cpu_slots=1, private="new")
    except gpusched.RunFailed as error:
        print(error)
    """)
    *searches, failure = job.out.splitlines()
    assert searches == ["[0.0, 1.0] 0 0o750"] * 2
    assert "cannot be put in place" in failure and "No space left" in failure
    assert not [*lab.path.glob("gpusched-runs/*/**/private/**/out/s*")]


def test_what_a_trial_left_alone_is_not_put_back(tmp_path):
    path, own, start = (tmp_path / name for name in ("path", "own", "start"))
    path.mkdir()
    (path / "passing").touch()
    trees.copy(path, start), trees.copy(path, own)
    (path / "passing").unlink(), (own / "model").touch()
    trees.put_in_place(path, own, start, [], tmp_path / "spare")
    assert os.listdir(path) == ["model"]


def test_a_file_and_a_folder_may_take_each_others_place(tmp_path):
    path, own, start = (tmp_path / name for name in ("path", "own", "start"))
    for name in ("path/a/inner", "path/b", "own/a", "own/b/inner"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    trees.copy(path, start)
    trees.put_in_place(path, own, start, [], tmp_path / "spare")
    assert content(path) == content(own) and not (tmp_path / "spare").exists()
