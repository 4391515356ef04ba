"""Trials that write one path, with no option given. Plain Python says what is right."""

import json
import os
import shlex
import sys
import textwrap

import pytest
from lab import PRELUDE

from gpusched._features.files.sharing.exempt import Exemptions

TWO = ("--cpu-slots", 2)
SERIAL = "one at a time"

# Each case runs in a folder of its own. `together` holds the first attempts of trials 0 to 2 until
# all have come, and `after` until another trial has been told, or waits to be accepted. Neither
# waits under plain Python.
HARNESS = """
import ctypes, multiprocessing, shutil, sqlite3, struct
optuna.logging.set_verbosity(optuna.logging.ERROR)
HOME, PLAIN = Path(__file__).parent, "plain" in sys.argv
VALUES = [5, 1, 3, 6, 2, 4]

def signs():
    return HOME / "signs" / Path.cwd().name

def is_first_attempt():
    return not PLAIN and gpusched.current().attempt == 0

def together(trial, place=""):
    if is_first_attempt() and trial.number < 3:
        (signs() / f"{place}-{trial.number}").touch()
        for number in range(3):
            until(signs() / f"{place}-{number}")

def after(number):
    while is_first_attempt() and not (signs() / f"told-{number}").exists():
        lines = next(Path().glob("gpusched-runs/*/events.jsonl")).read_text().split("\\n")[:-1]
        if any(e.get("held") and e["number"] == number for e in map(json.loads, lines)):
            return
        time.sleep(0.02)

def files():
    found = (p for p in Path().rglob("*") if p.is_file() and "gpusched-runs" not in p.parts)
    return {str(p): p.read_text(errors="replace") for p in found}

def search(objective, n_trials=6, before="", look=files, callbacks=(), **options):
    folder = HOME / ("plain" if PLAIN else "parallel") / objective.__name__
    folder.mkdir(parents=True), os.chdir(folder), signs().mkdir(parents=True, exist_ok=True)
    subprocess.run(before, shell=True, check=True)
    study = optuna.create_study()
    print("CASE", objective.__name__, file=sys.stderr)
    if PLAIN:
        study.optimize(objective, n_trials, callbacks=callbacks)
    else:
        told = lambda study, trial: (signs() / f"told-{trial.number}").touch()
        options = {"shared": HOME / "signs", "callbacks": [*callbacks, told]} | options
        gpusched.optimize(study, objective, n_trials, cpu_slots=3, **options)
    print(json.dumps([objective.__name__, [t.value for t in study.trials], look()]))

def forbid(*calls):
    "As a container's profile may: the calls fail with EPERM."
    numbers = {"ptrace": (101, 117), "seccomp": (317, 277)}
    rules = [(0x20, 0, 0, 0)]
    for call in calls:
        rules += [(0x15, 0, 1, numbers[call][os.uname().machine == "aarch64"]), (6, 0, 0, 0x50001)]
    rules.append((6, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    ctypes.CDLL(None).prctl(38, 1, 0, 0, 0)
    ctypes.CDLL(None).prctl(22, 2, (ctypes.c_ulong * 2)(len(rules), ctypes.addressof(code)))

def loaded_back(trial):
    os.mkdir(f"own-{trial.number}")
    with open("log", "a") as log:
        print("began", trial.number, file=log)
    together(trial)
    Path("model.pt").write_text(str(VALUES[trial.number]))
    together(trial, "saved")
    return int(Path("model.pt").read_text())

def sorted_log():
    return files() | {"log": sorted(Path("log").read_text().splitlines())}

def keep_best(trial):
    global best
    loss = VALUES[trial.number]
    together(trial)
    if trial.number in (0, 2) and is_first_attempt() and "seccomp" not in sys.argv:
        until(signs() / "saved")
    if loss < best:
        best = loss
        Path("best.pt").write_text(str(loss))
    Path("last.pt").write_text(str(loss))
    (signs() / "saved").touch()
    return loss

best = 99
"""


def compare(lab, source, *arguments):
    """Returns what each case has said, once all have ended as under plain Python."""
    program = lab.write(source, "program.py", PRELUDE + textwrap.dedent(HARNESS))
    right = lab.spawn(sys.executable, program, "plain").finish().out.splitlines()
    job = lab.spawn(sys.executable, program, *arguments).finish()
    assert [*map(json.loads, job.out.splitlines())] == [*map(json.loads, right)], job.err
    return dict(case.split("\n", 1) for case in job.err.split("CASE ")[1:])


def test_each_trial_reads_back_its_own_file_and_the_last_ones_stays(lab, method):
    source = """
    if __name__ == "__main__":
        options = {} if PLAIN else {"start_method": sys.argv[1]}
        search(loaded_back, 4, "echo old > model.pt", sorted_log, **options)
    """
    (said,) = compare(lab, source, method).values()
    assert "both write model.pt, so each trial gets its own version" in said
    assert "Warning" not in said


@pytest.mark.slow
def test_a_trial_that_starts_from_an_earlier_ones_file_gets_it(lab):
    source = """
    def going_on(trial, start):
        together(trial)
        Path(f"model-{trial.number}").write_text(str(start + 1))
        return start + 1

    def if_it_exists(trial):
        last = Path(f"model-{trial.number - 1}")
        return going_on(trial, int(last.read_text()) if os.path.exists(last) else 0)

    def over_an_old_run(trial):
        return if_it_exists(trial)

    def without_asking(trial):
        try:
            start = trial.number and int(Path(f"model-{trial.number - 1}").read_text())
        finally:
            together(trial, "read")
        Path(f"model-{trial.number}").write_text(str(start + 1))
        return start + 1

    def only_its_own(trial):
        return going_on(trial, os.path.exists(f"model-{trial.number}") + os.path.exists("model-99"))

    search(if_it_exists), search(over_an_old_run, before="echo 9 | tee model-0 model-1 >model-2")
    search(without_asking), search(only_its_own)
    """
    said = compare(lab, source)
    assert [case for case in said if SERIAL not in said[case]] == ["only_its_own"]


@pytest.mark.slow
def test_any_way_of_writing_one_path_stays_parallel(lab):
    source = """
    def by_other_programs(trial):
        together(trial)
        script = f"echo {VALUES[trial.number]} > tmp$$ && mv tmp$$ model && cat model"
        return int(subprocess.check_output(script, shell=True))

    def through_a_temporary_name(trial):
        together(trial)
        Path("saving").write_text(str(VALUES[trial.number]))
        together(trial, "saved")
        os.replace("saving", "model")
        return int(Path("model").read_text())

    def removed_and_appended(trial):
        together(trial)
        Path("curve").unlink(missing_ok=True)
        together(trial, "removed")
        with open("curve", "a") as curve:
            curve.write("x" * VALUES[trial.number])
        return os.path.getsize("curve")

    def numbered_folders(trial):
        together(trial)
        for step in (10, 20, 30):
            os.makedirs(f"out/step-{step}", exist_ok=True)
            Path(f"out/step-{step}/model").write_text(str(VALUES[trial.number]))
        with open("out/log", "a") as log:
            print(trial.number, file=log)
        together(trial, "saved")
        return int(Path("out/step-10/model").read_text())

    def by_some_trials(trial):
        together(trial)
        if trial.number in (0, 2, 4):
            Path("even").write_text(str(trial.number))
        return VALUES[trial.number]

    def filled_on_first_use(trial):
        is_missing = not os.path.exists("data")
        together(trial)
        if is_missing:
            Path("data").write_text("7")
        together(trial, "saved")
        return int(Path("data").read_text())

    for objective in (by_other_programs, through_a_temporary_name, removed_and_appended):
        search(objective, 4)
    search(numbered_folders, 4, look=lambda: files() | {"out/log": sorted(open("out/log"))})
    search(by_some_trials)
    search(filled_on_first_use)
    """
    for case, said in compare(lab, source).items():
        assert "own version" in said and "Warning" not in said, case


@pytest.mark.slow
def test_a_file_that_goes_with_a_record_is_the_record_holders(lab):
    source = """
    def by_the_studys_best(trial):
        loss, done = VALUES[trial.number], [t.value for t in trial.study.trials if t.value]
        together(trial)
        if loss < min(done, default=99):
            Path("best.pt").write_text(str(loss))
        together(trial, "saved")
        return loss

    def the_first_without_asking(trial):
        loss = [1, 2, 3][trial.number]
        saves = not trial.number or loss < min(t.value or 99 for t in trial.study.trials)
        together(trial)
        if saves:
            Path("best.pt").write_text(str(loss))
        if trial.number == 0 and not PLAIN:
            time.sleep(0.5)  # so that the others are likely to ask before it has a result
        return loss

    def with_a_callback(trial):
        together(trial)
        Path("last.pt").write_text(str(VALUES[trial.number]))
        if trial.number == 1:
            after(2)
        return VALUES[trial.number]

    def copy_if_best(study, trial):
        assert Path("last.pt").read_text() == str(VALUES[trial.number])
        if study.best_trial.number == trial.number:
            shutil.copy("last.pt", "best.pt")

    search(keep_best)
    search(by_the_studys_best, 3)
    search(the_first_without_asking, 3)
    search(with_a_callback, 3, callbacks=[copy_if_best])
    """
    for case, said in compare(lab, source).items():
        assert "Warning" not in said, case


def test_a_discarded_attempt_leaves_no_lines_and_no_temporary_file(lab):
    source = """
    import tempfile

    def logged_by_the_script(trial):
        print("began", trial.number, file=table)
        together(trial)
        if trial.number in (0, 2):
            after(1)
        Path("model.pt").write_text(str(trial.number))
        print("ended", trial.number, file=table)
        return 0

    def held_open(trial):
        with open("log", "a", buffering=1) as log:
            print("began", trial.number, file=log)
            together(trial)
            if trial.number < 2:
                Path("model.pt").write_text(str(trial.number))
            together(trial, "saved")
        return 0

    def renamed_into_place(trial):
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write(str(trial.number))
        together(trial)
        os.replace(file.name, "model.pt")
        return 0

    table = open(HOME / "table", "w", buffering=1)
    print("header", file=table)
    search(logged_by_the_script, 4, look=lambda: sorted(open(table.name)))
    search(held_open, 3, look=sorted_log)
    search(renamed_into_place, 2, before=f"touch {HOME}/signs/renamed_into_place/-2")
    """
    for case, said in compare(lab, source).items():
        assert "own version" in said and "Warning" not in said, case


def test_a_trial_that_meets_a_file_in_the_making_runs_again(lab):
    source = """
    def header_if_missing(trial):
        is_new = not os.path.exists("log")
        together(trial)
        with open("log", "a") as log:
            log.write("trial,top1\\n" * is_new + f"{trial.number},0.5\\n")
        return 0

    def downloaded(trial):
        if trial.number == 0:
            with open("data", "w", buffering=1) as file:
                print(1, file=file)
                time.sleep(0.1)
                together(trial), together(trial, "read")
                print(2, file=file)
            return 3
        together(trial)
        total = sum(map(int, open("data")))
        together(trial, "read")
        return total

    def unpacked(trial):
        if trial.number == 0:
            os.mkdir("data")
            together(trial), together(trial, "read")
            return Path("data/rows").write_text("1")
        together(trial)
        try:
            return int(Path("data/rows").read_text())
        finally:
            together(trial, "read")

    search(header_if_missing, 4, look=lambda: [open("log").readline(), sorted_log()])
    search(downloaded, 3)
    search(unpacked, 3)
    """
    for case, said in compare(lab, source).items():
        assert "Warning" not in said, case


@pytest.mark.slow
def test_a_trial_that_builds_on_a_file_runs_after_the_others(lab):
    source = """
    def rewritten(trial):
        rows = json.loads(Path("rows").read_text()) if os.path.exists("rows") else []
        together(trial)
        Path("rows").write_text(json.dumps([*rows, trial.number]))
        together(trial, "saved")
        return len(rows)

    def warm_started(trial):
        steps = int(Path("model").read_text()) if os.path.exists("model") else 0
        together(trial)
        if trial.number in (0, 2):
            after(1)
        Path("model").write_text(str(steps + 1))
        return steps

    def updated_in_place(trial):
        with open("count", "r+") as file:
            count = int(file.read()) + 1
            together(trial)
            file.seek(0), file.write(str(count))
        together(trial, "saved")
        return count

    search(rewritten)
    search(warm_started, 4)
    search(updated_in_place, before="echo 0 > count")
    """
    said = compare(lab, source)
    assert "reads count, which other trials write" in said["updated_in_place"]
    assert said["rewritten"].count(SERIAL) == 1


def test_a_trial_that_ends_before_an_earlier_one_writes_still_comes_after_it(lab):
    source = """
    def folder_made_anew(trial):
        if trial.number == 0:
            after(1)
        shutil.rmtree("out", ignore_errors=True)
        os.mkdir("out"), Path(f"out/{trial.number}").touch()
        return len(os.listdir("out"))

    def header_by_the_first(trial):
        if trial.number == 0:
            after(1)
        with open("log", "a" if trial.number else "w") as log:
            print(trial.number, file=log)
        return 0

    search(folder_made_anew, 2, "mkdir out; echo old > out/old")
    search(header_by_the_first, 2, "echo old > log")
    """
    compare(lab, source)


@pytest.mark.slow
def test_the_order_in_which_trials_come_to_a_path_does_not_matter(lab):
    source = """
    def all_at_once(trial):
        together(trial)
        shutil.rmtree("out")
        os.mkdir("out"), Path(f"out/{trial.number}").touch()
        return len(os.listdir("out"))

    def in_reverse(trial):
        if trial.number < 2:
            after(trial.number + 1)
        if os.path.exists("out"):
            shutil.rmtree("out")
        os.mkdir("out"), Path(f"out/{trial.number}").write_text("x")
        return len(os.listdir("out"))

    def rewritten_by_some(trial):
        Path(f"own-{'abcd'[trial.number]}").write_text("x")
        if trial.number == 1:
            after(3)
        if trial.number % 2:
            Path("rows").write_text(files().get("rows", "") + str(trial.number))
        return 0

    def named_by_its_trial(trial):
        global best
        if trial.number == 0:
            after(1)
        if [1, 2, 0][trial.number] < best:
            best = [1, 2, 0][trial.number]
            Path(f"best-{trial.number}").write_text("x")
        return 0

    def made_and_renamed(trial):
        if trial.number == 0 and is_first_attempt():
            until("out")
        os.mkdir("out")
        if trial.number == 1:
            after(0)
        Path("out/model").write_text(str(trial.number))
        os.rename("out", f"trial-{trial.number}")
        return 0

    search(made_and_renamed, 2)
    search(all_at_once, 3, "mkdir out; echo old > out/old")
    search(in_reverse, 3)
    search(rewritten_by_some, 4)
    search(named_by_its_trial, 3)
    """
    compare(lab, source)


@pytest.mark.parametrize("forbidden", ["", "'ptrace'"])
def test_a_file_that_cannot_be_put_in_order_stops_the_run(lab, forbidden):
    source = f"""
def objective(trial):
    if trial.number == 0:
        until("told")
    path = Path("rows-1")
    path.write_text((path.read_text() if path.exists() else "") + str(trial.number))
    return 0

forbid({forbidden})
optuna.create_study().optimize(objective, 2, callbacks=[lambda *_: Path("told").touch()])
print("went on")
"""
    job = lab.run(HARNESS + source, *TWO, status=1)
    assert "Trials 0 and 1 both change rows-1" in job.err and not job.out
    assert (lab.path / "rows-1").read_text() == "1"


@pytest.mark.slow
def test_no_trial_starts_while_waiting_versions_would_fill_the_disk(lab):
    source = """
    from types import SimpleNamespace
    shutil.disk_usage = lambda path: SimpleNamespace(total=100, used=85, free=15)

    def objective(trial):
        if trial.number < 2 and is_first_attempt():
            Path("model").write_text("0"), time.sleep(600)
        if trial.number == 0 and not PLAIN:
            until(signs() / "began-2"), time.sleep(1)
            assert not (signs() / "began-9").exists()
        PLAIN or (signs() / f"began-{trial.number}").touch()
        return Path("model").write_text(str(trial.number) * 10)

    search(objective, 10)
    """
    compare(lab, source)


def test_a_failure_is_final_unless_another_trial_was_changing_a_shared_path(lab):
    source = """
    def replaced_meanwhile(trial):
        if trial.number == 1:
            os.remove("data")
            together(trial), together(trial, "read")
            return Path("data").write_text("1")
        together(trial)
        is_there = os.path.exists("data")
        together(trial, "read")
        assert is_there, "a message that names no file"
        return 1

    def beside_own_files(trial):
        os.makedirs(f"run-{trial.number}"), Path(f"run-{trial.number}/model").write_text("x")
        together(trial)
        return float("nan") if trial.number == 1 and (PLAIN or is_first_attempt()) else 0

    search(replaced_meanwhile, 3, "printf 1 > data")
    search(beside_own_files, 3)
    """
    compare(lab, source)


@pytest.mark.parametrize(
    ("calls", "reason"),
    [("ptrace", "ptrace is not allowed"), ("ptrace seccomp", "cannot be observed")],
)
def test_trials_take_turns_where_they_cannot_have_versions(lab, calls, reason):
    source = """
    forbid(*sys.argv[1:]) if not PLAIN else None
    if "seccomp" in sys.argv:
        together = lambda *_: None
    search(loaded_back, 4, "echo old > model.pt", sorted_log)
    search(keep_best, 4)
    """
    for said in compare(lab, source, *calls.split()).values():
        assert reason in said and said.count(SERIAL) == 1


@pytest.mark.slow
def test_a_tracer_observes_writes_where_no_listener_can(lab):
    source = """
    from gpusched._features.files import extension

    def refuse(logs):
        raise OSError("as under gVisor")

    extension.install_listener = refuse
    search(loaded_back, 4, look=sorted_log)
    """
    (said,) = compare(lab, source).values()
    assert "own version" in said and "Warning" not in said


def test_logs_databases_locks_and_own_files_are_no_clash(lab):
    source = """
    import fcntl, logging, sqlite3, tempfile
    os.symlink("/dev/stderr", "link")
    Path("data").write_text("read through r+")

    def objective(trial):
        me = str(trial.number)
        meet(trial, 2)
        import helper
        logging.basicConfig(filename="train.log")
        os.makedirs("out", exist_ok=True)
        for epoch in range(3):
            logging.warning(me)
            Path(f"out/model-{me}").write_text(str(epoch))
            with sqlite3.connect("results.db", timeout=60) as database:
                database.execute("create table if not exists t (x)")
                database.execute("insert into t values (?)", [me])
            database.close()
            with open("x.lock", "w") as lock, open("data", "r+") as data:
                fcntl.flock(lock, fcntl.LOCK_EX), data.read()
                for stale in Path().glob("user-*"):
                    stale.unlink()
                Path(f"user-{me}").write_text(me)
        os.makedirs("models/hub", exist_ok=True)
        own = f"/proc/self/fd/{os.memfd_create('x')}"
        for name in ("models/hub/x", os.devnull, "/dev/stdout", "link", own, "on-purpose"):
            Path(name).write_text(me)
        Path("started").touch()
        with tempfile.NamedTemporaryFile(dir=".") as file:
            file.write(b"x")
        subprocess.run(f"echo {me} >> shell.log; echo {me} > own-{me}.txt 2>&1", shell=True)
        return 0

    def save(study, trial):
        Path("trials.csv").write_text(str(trial.number))

    optuna.create_study().optimize(objective, n_trials=5, callbacks=[save])
    """
    lab.write("", "helper.py")
    job = lab.run(source, *TWO, "--shared", "on-purpose", env={"HF_HOME": str(lab.path / "models")})
    assert [len(trial["attempts"]) for trial in lab.trials()] == [1] * 5, job.err
    assert "5 complete" in job.err and "arning" not in job.err


def test_commands_of_a_sweep_and_jobs_of_a_queue(lab):
    wait = "[ -e signs/seen ] || { touch signs/$1; until [ -e signs/1 -a -e signs/2 ]; do sleep 0.01; done; }"
    save = f"{shlex.quote(sys.executable)} -S -c \"open('model', 'w').write('$1')\""
    steps = [wait, "touch signs/seen", "echo $1 >> all.log", save, "echo loss=$(cat model)"]
    (lab.path / "train.sh").write_text("\n".join(steps))
    (lab.path / "signs").mkdir()
    goal = "--metric", "loss", "--direction", "min", "--sampler", "grid"
    job = lab.cli("sweep", "-p", "x=int(1,2)", *TWO, *goal, "--", "sh", "train.sh", "{x}")
    trials = lab.trials()
    assert all(trial["values"] == [trial["params"]["x"]] for trial in trials)
    assert "own version" in job.err
    assert (lab.path / "model").read_text() == str(trials[-1]["params"]["x"])
    for sign in (lab.path / "signs").iterdir():
        sign.unlink()
    (lab.path / "jobs.txt").write_text("sh train.sh 2\nsh train.sh 1\n")
    assert "own version" in lab.cli("queue", *TWO, "jobs.txt").err
    assert (lab.path / "model").read_text() == "1"
    assert sorted((lab.path / "all.log").read_text().split()) == ["1", "1", "2", "2"]


@pytest.mark.slow
def test_a_resumed_trial_goes_on_with_its_own_version(lab):
    lab.write("""
    def objective(trial):
        checkpoint = gpusched.current().checkpoint_dir / "number"
        if not checkpoint.exists():
            meet(trial, 2)
            Path("model").write_text(str(trial.number))
            if trial.number == 1 and gpusched.current().attempt:
                checkpoint.write_text("1")
                Path("waiting").touch()
            until("waiting")
            if trial.number == 1:
                time.sleep(600)
        return int(Path("model").read_text())
    """)
    job = lab.start("run", "study.py", *TWO, "--trials", 2)
    lab.wait_for_event("TrialFinished") if lab.wait_for_file("waiting") else None
    job.process.kill()
    job.process.wait()
    assert (lab.path / "model").read_text() == "0"
    lab.cli("resume")
    assert [trial["values"] for trial in lab.trials()] == [[0], None, [1]]
    assert (lab.path / "model").read_text() == "1"


def test_only_a_librarys_own_place_is_exempt():
    cover = Exemptions(
        [], "/project", {"XDG_CACHE_HOME": "/c", "TRITON_CACHE_DIR": "/project"}
    ).cover
    assert cover("/c/huggingface/hub/x") and cover("/project/__pycache__/a.cpython-311.pyc.1234")
    assert cover(os.path.expanduser("~/.triton/cache/x")) and cover("/project/wandb/latest-run")
    assert cover("/dev/char/195:255")
    for path in (
        "/dev/shm/best.pt",
        "/c/mine/best.pt",
        "/project/cache/best.pt",
        "/project/.hidden/x",
        "/project/wandb/best.pt",
    ):
        assert not cover(path), path
