"""Under a copy-on-write layer, a program sees what it would see without one, and changes nothing."""

import os
import shutil
import sys

# Seeded random calls on a few names. It prints each result, and the whole tree now and then.
PROGRAM = """
import errno, os, random, shutil, sys
from pathlib import Path
from gpusched._tracing import layer

os.chdir(sys.argv[1])
rng = random.Random(1)

def name():
    return "/".join(rng.choices("abc", k=rng.choice([1, 1, 2, 2, 3])))

def write(path, mode):
    with open(path, mode) as file:
        file.write(str(rng.randrange(10)))

def tree():
    return sorted((str(p), p.is_symlink(), p.is_file() and p.read_text()) for p in Path().rglob("*"))

CALLS = [
    *[lambda: os.mkdir(name()), lambda: write(name(), rng.choice(["w", "a", "x", "r+"]))] * 3,
    lambda: os.rename(name(), name()),
    lambda: os.unlink(name()),
    lambda: os.rmdir(name()),
    lambda: shutil.rmtree(name()),
    lambda: os.truncate(name(), 1),
    lambda: os.symlink(rng.choice("abc"), name()),
    lambda: sorted(os.listdir(name())),
    tree,
]

for step in range(1500):
    if sys.argv[2:] and step == 0:
        layer.enter(sys.argv[2] + "/lower")
    if sys.argv[2:] and step == 60:
        layer.enter_own(sys.argv[2] + "/upper", "/none", "/none", False)
    try:
        print(step, rng.choice(CALLS)())
    except OSError:
        print(step, "failed")
"""


def test_random_calls_act_as_on_the_real_files(lab):
    for name in ("a/a/a", "a/a/b", "a/b", "b/c/a", "c"):
        (lab.path / "real" / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.path / "real" / name).write_text(name)
    shutil.copytree(lab.path / "real", lab.path / "covered")
    (lab.path / "layers").mkdir()

    def stamps():
        return {path: os.lstat(path).st_ctime_ns for path in (lab.path / "covered").rglob("*")}

    script, before = lab.write(PROGRAM, prelude=""), stamps()
    plain = lab.spawn(sys.executable, script, "real").finish().out
    covered = lab.spawn(sys.executable, script, "covered", lab.path / "layers").finish().out
    assert covered.splitlines() == plain.splitlines()
    assert plain.count("None") > 150 and stamps() == before


def test_a_large_folder_pools_and_shared_memory_work(lab):
    (lab.path / "many").mkdir()
    source = """
    import multiprocessing, os, tempfile
    from multiprocessing import shared_memory
    from gpusched._tracing import layer

    layer.enter(os.path.abspath("layer"))
    for number in range(1500):
        open(f"many/file-with-a-long-name-{number}", "w").close()
    forks = multiprocessing.get_context("fork")
    with forks.Manager() as manager, forks.Pool(1) as pool, tempfile.TemporaryFile() as file:
        memory = shared_memory.SharedMemory(create=True, size=1)
        memory.unlink()
        print(len(pool.apply(os.listdir, ["many"])), manager.list([1])[0], file.write(b"ab"))
    """
    assert lab.spawn(sys.executable, lab.write(source, prelude="")).finish().out == "1500 1 2\n"
    assert os.listdir(lab.path / "many") == []
