"""Paths as a traced process sees them."""

import errno
import os
import sys
from pathlib import Path

import pytest

from gpusched._features.files.redirection import PathMap
from gpusched._tracing.views import resolve


def run(lab, source):
    return lab.spawn(sys.executable, lab.write(source, prelude="import os, sys\n")).finish()


def test_links_and_dots_are_resolved_as_the_process_sees_them(tmp_path):
    start = str(tmp_path.resolve())
    home, own = f"{start}/out", f"{start}/own"
    Path(own).mkdir()
    Path(own, "up").symlink_to("../data")
    Path(own, "loop").symlink_to("loop")

    def found(start, text, follows=True):
        return resolve(PathMap({home: own}), os.getpid(), start, text, follows)

    assert found(start, "out/up") == found(own, "../data") == (f"{start}/data", True)
    assert found(start, "out/up", follows=False) == (f"{home}/up", True)
    assert found(own, ".") == (home, True)
    for name in ("output", "out.txt", "other/out"):
        assert found(start, name) == (f"{start}/{name}", False)
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        found(start, "out/loop")


def test_proc_links_openat2_and_sockets_reach_the_private_version(lab):
    own = lab.path / ("long" * 30) / "out"
    own.mkdir(parents=True)
    (lab.path / "out").mkdir()
    source = f"""
    import ctypes, errno, socket, struct
    from gpusched._features.files.redirection import PathMap, attaching
    attaching.redirect(PathMap({{os.path.abspath("out"): {str(own)!r}}}))

    here, libc = os.open(".", os.O_RDONLY), ctypes.CDLL(None, use_errno=True)
    for path in ("/proc/self/cwd/out/a", f"/dev/fd/{{here}}/out/b", "/proc/self/root" + os.getcwd() + "/out/c"):
        open(path, "w").close()

    def open_beneath(path):
        how = struct.pack("QQQ", os.O_WRONLY | os.O_CREAT, 0o644, 8)
        return libc.syscall(437, here, path, how, ctypes.c_long(len(how)))

    assert open_beneath(b"out/d") > 0
    assert open_beneath(b"out/../../escaped") < 0 and ctypes.get_errno() == errno.EXDEV
    os.mkdir("out/sub")
    server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    server.bind("out/sub/socket"), server.listen(), client.connect("out/sub/socket")
    assert server.getsockname() == "out/sub/socket"
    os.system("echo said > /dev/stdout")
    """
    assert run(lab, source).out == "said\n"
    assert sorted(os.listdir(own)) == ["a", "b", "c", "d", "sub"]
    assert (own / "sub/socket").is_socket() and not os.listdir(lab.path / "out")


def test_a_listener_hears_of_changes_and_not_of_reading(lab):
    source = """
    import socket
    from gpusched._tracing.notifications import answer_next
    from gpusched._tracing.seccomp import install_listener
    ours, theirs = socket.socketpair()
    if not os.fork():
        socket.send_fds(theirs, [b"!"], [install_listener()])
        os.system("echo > a; cat a; echo >> a; mkdir b; mv a b/c; rm b/c")
        os.mkdir("end")
        os._exit(0)
    (listener,), heard = socket.recv_fds(ours, 1, 1)[1], []
    while "MAKE_FOLDER end" not in heard:
        answer_next(listener, lambda uses: heard.extend(f"{u.effect.name} {os.path.relpath(u.path)}" for u in uses))
    os.wait()
    print(*heard, sep=",")
    """
    heard = "OVERWRITE a,APPEND a,MAKE_FOLDER b,MOVE_FROM a,MOVE_TO b/c,REMOVE b/c,MAKE_FOLDER end"
    assert run(lab, source).out.strip() == heard
