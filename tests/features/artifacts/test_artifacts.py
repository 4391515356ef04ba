"""Logs and checkpoints in an artifact store, for nodes that share no file system."""

import io
import os
import shutil
import signal
import tarfile
from contextlib import closing

import optuna
import pytest
from lab import wait_for
from nodes import Nodes
from s3_server import S3, RestrictedS3

from gpusched._features.artifacts.store import CHECKPOINT, Artifacts
from gpusched._record import checkpoints

cluster = pytest.mark.cluster


@pytest.fixture
def s3(lab, monkeypatch):
    pytest.importorskip("moto.server")
    with closing(S3()) as server:
        lab.env |= server.env
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        server.connect()
        yield server


class Folder:
    def __init__(self, path):
        self.path = path

    def contents(self):
        whole = self.path.glob("[!.]*[0-9a-f]")  # an upload is hidden until it is complete
        return {path.name: path.read_bytes() for path in whole}


@pytest.fixture(params=["folder", pytest.param("s3", marks=cluster)])
def store(lab, request):
    """What --artifacts takes, and a way to look inside."""
    if request.param == "folder":
        return "store", Folder(lab.path / "store")
    server = request.getfixturevalue("s3")
    server.make_bucket()
    return f"s3://{server.bucket}/some/prefix", server


def holds(store, text):
    return any(text.encode() in content for content in store.contents().values())


GOES_ON = """
def save(text):
    with gpusched.atomic_checkpoint("deep/state") as path:
        path.write_text(text)

def objective(trial):
    trial.suggest_float("x", 0, 1)
    saved = gpusched.current().checkpoint_dir / "deep/state"
    if NODE != "a":
        return len(saved.read_text()) if saved.exists() else -1
    signal.signal(signal.SIGTERM, lambda *_: (save("saved on the way out"), os._exit(1)))
    print("a line of the log")
    save("epoch one")
    until("go")
    save("epoch number two")
    time.sleep(600)
"""


@pytest.mark.slow
def test_a_trial_finds_the_latest_checkpoint_of_a_node_that_died_with_its_disk(lab, store):
    place, inside = store
    nodes, flags = Nodes(lab, "s.journal"), ["--total-trials", 1, "--cpu-slots", 1]
    nodes.write(GOES_ON)
    doomed = nodes.start("a", *flags, "--artifacts", place)
    wait_for(lambda: holds(inside, "epoch one"))
    (lab.path / "go").touch()
    wait_for(lambda: holds(inside, "epoch number two"))
    doomed.process.kill()
    wait_for(lambda: not lab.processes())
    shutil.rmtree(nodes.folder("a"))
    nodes.start("b", *flags, "--artifacts", place).finish()
    assert [trial.value for trial in nodes.trials()] == [None, len("epoch number two")]


def leave_mid_trial_and_lose_the_folder(lab, nodes, flags):
    nodes.write(GOES_ON)
    leaver = nodes.start("a", *flags)
    lab.wait_for_file("run-a/trials/0/checkpoint/deep/state")
    leaver.process.terminate()
    leaver.finish(143)
    shutil.rmtree(nodes.folder("a"))


@cluster
@pytest.mark.parametrize("has_store", [True, False])
def test_what_a_leaving_node_saves_last_reaches_the_next_or_the_loss_is_told(lab, has_store):
    nodes, flags = Nodes(lab, "s.journal"), ["--total-trials", 1, "--cpu-slots", 1]
    flags += ["--artifacts", "store"] * has_store
    leave_mid_trial_and_lose_the_folder(lab, nodes, flags)
    err = nodes.start("b", *flags).finish().err
    assert nodes.trials()[1].value == (len("saved on the way out") if has_store else -1)
    assert ("Use a shared file system, or --artifacts" in err) != has_store


@cluster
def test_a_damaged_checkpoint_in_the_store_is_told_and_leaves_no_part_behind(lab):
    nodes = Nodes(lab, "s.journal")
    flags = ["--total-trials", 1, "--cpu-slots", 1, "--artifacts", "store"]
    leave_mid_trial_and_lose_the_folder(lab, nodes, flags)
    for path in (lab.path / "store").iterdir():
        path.write_bytes(path.read_bytes().partition(b"the way out")[0])
    assert "Trial 1 starts without it" in nodes.start("b", *flags).finish().err
    assert nodes.trials()[1].value == -1


SAVES = """
def objective(trial):
    (gpusched.current().checkpoint_dir / "model").write_text(f"model of {trial.number}")
    print("log of", trial.number)
    if trial.number == 2:
        until("go")
    return trial.number
"""


def test_optuna_lists_the_files_of_a_store_object_and_losers_are_thinned_out(lab):
    (lab.path / "store").mkdir()
    source = """
study = optuna.create_study(storage="sqlite:///s.db")
store = optuna.artifacts.FileSystemArtifactStore("store")
gpusched.optimize(study, objective, 2, cpu_slots=1, artifacts=store, keep_checkpoints=1)
"""
    lab.python(SAVES + source)
    study, store = lab.study(f"sqlite:///{lab.path}/s.db"), Folder(lab.path / "store")
    listed = optuna.artifacts.get_all_artifact_meta(study.trials[0], storage=study._storage)
    files = {meta.filename: store.contents()[meta.artifact_id] for meta in listed}
    assert files["output.log"].endswith(b"log of 0\n")
    with tarfile.open(fileobj=io.BytesIO(files["checkpoint.tar"])) as archive:
        assert archive.extractfile("model").read() == b"model of 0"
    assert holds(store, "log of 1") and not holds(store, "model of 1")


@cluster
@pytest.mark.parametrize("mended", ["during the run", "before the resume"])
def test_a_failed_upload_is_told_and_tried_again_and_fails_no_trial(lab, s3, mended):
    lab.write(SAVES)
    job = lab.start(
        "run", "study.py", "--trials", 3, "--cpu-slots", 1, "--artifacts", "s3://trials"
    )
    job.wait_to_say("NoSuchBucket")
    if mended == "during the run":
        s3.make_bucket()
        job.wait_to_say("Uploads work again")
    (lab.path / "go").touch()
    job.finish()
    if mended == "before the resume":
        assert "The files of 3 trials are not in the artifact store" in job.err
        s3.make_bucket()
        lab.cli("resume")
    assert [trial["state"] for trial in lab.trials()] == ["COMPLETE"] * 3
    for number in range(3):
        assert lab.log(number, "checkpoint/model") == f"model of {number}"
        assert holds(s3, f"model of {number}") and holds(s3, f"log of {number}")
    assert not list(lab.folder.glob("trials/*/.not-uploaded"))
    study, store = lab.study(), optuna.artifacts.Boto3ArtifactStore(s3.bucket)
    for meta in optuna.artifacts.get_all_artifact_meta(study.best_trial, storage=study._storage):
        optuna.artifacts.download_artifact(
            artifact_store=store, artifact_id=meta.artifact_id, file_path=lab.path / meta.filename
        )
    assert (lab.path / "output.log").read_text() == lab.log(0, "output.log")


@pytest.fixture
def restricted_s3(lab, monkeypatch):
    pytest.importorskip("boto3")
    with closing(RestrictedS3()) as server:
        lab.env |= server.env
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@cluster
@pytest.mark.parametrize("trials", [1, 3], ids=["after the last trial", "during a trial"])
def test_a_second_signal_does_not_wait_for_a_stalled_upload(lab, restricted_s3, trials):
    restricted_s3.answers.clear()
    lab.write(SAVES)
    options = ["--trials", trials, "--cpu-slots", 1, "--artifacts", "s3://trials"]
    job = lab.start("run", "study.py", *options)
    wait_for(lambda: restricted_s3.requests)
    job.wait_to_say(f"Trial {trials // 2} finished")
    job.process.terminate()
    job.wait_to_say("Waiting for uploads")
    job.process.send_signal(signal.SIGINT)
    job.process.wait(45)  # boto3 gives up on a request after 60 seconds
    assert "are not in the artifact store" in job.err
    assert restricted_s3.requests == 1


@cluster
def test_a_missing_checkpoint_is_told_from_one_that_may_not_be_read(restricted_s3):
    store = Artifacts("s3://trials/prefix")
    store.write("run", 0, CHECKPOINT, io.BytesIO(b"saved"))
    assert store.open_checkpoint("run", 0).read() == b"saved"
    assert store.open_checkpoint("run", 1) is None
    restricted_s3.may_read = False
    with pytest.raises(Exception, match="AccessDenied"):
        store.open_checkpoint("run", 0)
    assert len(restricted_s3.objects) == 1


@pytest.mark.parametrize(
    ("place", "reason"), [("gs://bucket", "neither a folder nor s3"), ("study.py", "File exists")]
)
def test_a_store_that_cannot_be_one_is_refused(lab, place, reason):
    job = lab.run(SAVES, "--cpu-slots", 1, "--artifacts", place, status=2)
    assert reason in job.err and "Traceback" not in job.err


@cluster
@pytest.mark.parametrize("given_by", ["flag", "variable", "script"])
def test_the_password_is_nowhere(lab, postgres, store, given_by):
    pytest.importorskip("plotly")
    place, inside = store
    source = f"""
    URL = {postgres.url!r}
    study = optuna.create_study(storage=URL if {given_by == "script"} else None)

    def objective(trial):
        print("connecting to", URL, "with", {postgres.password!r})
        trial.set_user_attr("database", URL)
        if trial.number == 0:
            raise ValueError(f"cannot reach {{URL}} with {postgres.password}")
        Path("ready").touch()
        until("go")
        return trial.suggest_float("x", 0, 1)
    """
    lab.write(source)
    flags = ["--storage", postgres.url] if given_by == "flag" else []
    env = {"GPUSCHED_STORAGE": postgres.url} if given_by == "variable" else {}
    flags += ["--total-trials", 2, "--cpu-slots", 1, "--artifacts", place, "--show-output"]
    job = lab.start("run", "study.py", *flags, env=env)
    lab.wait_for_file("ready")
    with postgres.stopped():
        (lab.path / "go").touch()
        job.wait_to_say("Waiting for storage")
    jobs = [job.finish(), lab.cli("report"), lab.cli("status", "--json"), lab.cli("logs", 0)]
    written = [path for path in lab.path.rglob("*") if path.is_file() and path.name != "study.py"]
    assert holds(inside, "connecting to") and any(path.suffix == ".html" for path in written)
    assert not holds(inside, postgres.password)
    assert [path for path in written if postgres.password.encode() in path.read_bytes()] == []
    assert not any(postgres.password in job.out + job.err for job in jobs)


def test_a_checkpoint_comes_back_as_it_was_but_for_what_was_half_written(tmp_path):
    source, target, file = tmp_path / "source", tmp_path / "target", io.BytesIO()
    for name in ("a/b/weights", ".partial-x/weights"):
        (source / name).parent.mkdir(parents=True)
        (source / name).write_text(name)
    (source / "last").symlink_to(source / "a/b/weights")
    os.link(source / "a/b/weights", source / "best")
    os.mkfifo(source / "pipe")
    checkpoints.pack(source, file)
    shutil.rmtree(source)
    file.seek(0)
    assert checkpoints.unpack(file, target) == []
    assert sorted(os.listdir(target)) == ["a", "best", "last"]
    assert (target / "last").read_text() == (target / "best").read_text() == "a/b/weights"


def test_nothing_is_unpacked_outside_the_folder(tmp_path):
    target, file = tmp_path / "deep" / "target", io.BytesIO()
    members = [
        ("../escaped", tarfile.REGTYPE, ""),
        (f"{tmp_path}/absolute", tarfile.REGTYPE, ""),
        ("out", tarfile.SYMTYPE, ".."),
        ("out/through", tarfile.REGTYPE, ""),
        ("hard", tarfile.LNKTYPE, "../../outside"),
        ("pipe", tarfile.FIFOTYPE, ""),
    ]
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, link
            archive.addfile(member)
    file.seek(0)
    assert checkpoints.unpack(file, target) == ["../escaped", "out", "hard", "pipe"]
    assert os.listdir(tmp_path) == ["deep"] and os.listdir(target.parent) == ["target"]
