"""Failures that a shell passes over: which of them fail a trial or a job, through real shells."""

import os
import subprocess
import sys

import pytest

from gpusched._features.commands.crashes.watch import watching
from gpusched._features.commands.queue.job_script import job_script
from gpusched._features.commands.queue.jobs import parse_jobs

PROGRAM = """\
import os, sys
way = sys.argv[1]
print("loss=0.1")
if way == "flaky" and not os.path.exists("tried"):
    open("tried", "w").close()
    raise OSError("once")
if way == "raises":
    raise ValueError("diverged")
if way == "exits":
    sys.exit(3)
if way == "dies":
    os.kill(os.getpid(), 9)
if way == "hurries":
    os._exit(0)
if way == "asks":
    os.system(f"{sys.executable} t.py raises; exit $?")
while way == "floods":
    print(way)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script, and returns its status, its output and the failures that it passed over."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (tmp_path / "t.py").write_text(PROGRAM)
    (tmp_path / "fit").write_text('#!/bin/sh\nexit "$1"\n')
    (tmp_path / "fit").chmod(0o755)

    def run(shell, script, is_ranked=True):
        (tmp_path / "run.sh").write_text(script.replace("PY ", f"{sys.executable} t.py ") + "\n")
        with watching() as watch:
            env = os.environ | watch.variables
            ran = subprocess.run([shell, "run.sh"], env=env, capture_output=True, text=True)
            failures = watch.failures(is_ranked, ran.args, ran.stderr.splitlines(), False)
        return ran.returncode, " ".join(ran.stdout.split()), failures

    return run


IN_ANY_SHELL = [
    ("PY raises 2>&1 | tee log", 1),
    ("PY exits > log; cat log", 3),
    ("PY raises | grep loss; PY works", 1),
    ("PY raises && PY works; echo done", 1),
    ("PY raises || echo failed", 1),
    ("PY raises & wait", 1),
    ("f() { PY raises | tee log; }; f; echo done", 1),
    ("for way in raises works; do PY $way; done", 1),
    ("echo 'PY raises | tee log' > inner.sh; sh inner.sh; echo done", 1),
    ("export PYTHONPATH=.; PY raises | tee log", 1),
    ("PY raises || echo failed; PY works", 1),
    ("PY works || true; PY raises | tee log", 1),
    ("w=raises; PY works --check || true; PY $w | tee log", 1),
    ("PY raises --check || true; PY works | tee log", 0),
    ("{ PY raises; PY works; } > log || true", 0),
    ("PY raises || true", 0),
    (f's=t; {sys.executable} "$s.py" raises || true; echo $s', 0),
    ("(cd . && PY raises | tee log) || :", 0),
    ("f() { PY raises; }; f || true", 0),
    ("echo 'PY raises' > inner.sh; bash inner.sh || true", 0),
    ("PY raises || PY works", 0),
    ("until PY flaky; do :; done", 0),
    ("for try in 1 2; do PY flaky && break; done", 0),
    ("PY raises; if [ $? != 0 ]; then PY works; fi", 0),
    ("PY floods 2>&1 | head -n 1", 0),
    ("PY floods & kill $!; PY hurries; echo done", 0),
    ("PY asks; echo done", 0),
    ("yes | head -n 1 | tee log; echo a | grep b | tee log; mkdir .; echo done", 0),
]
IN_BASH = [
    ("./fit 4 | tee log", 4),
    ("(echo loss=1; exit 4) | tee log", 4),
    ("mkdir .; ./fit 1; echo done", 1),
    ("f() { ./fit 4 | tee log; }; f; echo done", 4),
    ("trap 'echo bye' EXIT; ./fit 4 2>&1 | grep -v x | cat", 4),
    ("PY dies | tee log", 137),
    ("./fit 4 | tee log || echo failed", 4),
    ("./fit 4 | tee log || true; if ./fit 4; then :; fi", 0),
    ("set -eu; n=$(ls nothing | wc -l); ls nothing | ./fit 0; ./fit 0 | ./fit 0", 0),
]


@pytest.mark.parametrize(
    ("shell", "script", "status"),
    [("bash", *case) for case in IN_ANY_SHELL + IN_BASH]
    + [("sh", *case) for case in [*IN_ANY_SHELL, ("PY dies | tee log", None)]],
)
def test_a_failure_of_the_work_counts_unless_the_script_deals_with_it(run, shell, script, status):
    own_status, _, failures = run(shell, script)
    counted = [failure.status for failure in failures if failure.counts]
    assert (own_status, counted) == (0, [] if status == 0 else [status])


def test_a_watched_script_sees_what_it_would_see_otherwise(run, tmp_path):
    (tmp_path / "own.sh").write_text("OWN=mine")
    os.environ["BASH_ENV"] = "own.sh"
    script = """
        exec 2>&1
        echo a b; echo $_ $OWN
        false | true; echo $? ${PIPESTATUS[@]}
        ls /no/such 2> /dev/null; echo $?
        g() { :; }; f() { trap 'echo left' RETURN; g; echo in; }; f
        set -x; : traced
    """
    plain = "a b b mine 0 1 0 2 in left + : traced"
    assert run("bash", script)[:2] == (0, plain)


@pytest.mark.parametrize(
    ("text", "fails", "output"),
    [
        ("false | cat", True, ""),
        ("false | tee log && echo on", True, ""),
        ("./fit 3 2>&1 | head -n 9", True, ""),
        ("false | cat || echo saved", False, "saved"),
        ("PY raises > log || echo saved", False, "saved"),
        ("yes | head -n 1 && echo on", False, "y on"),
        ("while :; do echo y; done | head -n 1", False, "y"),
        ("PY floods 2>&1 | head -n 1 && echo on", False, "loss=0.1 on"),
        ('echo "$(PY floods | cat | head -n 1)"', False, "loss=0.1"),
        ("echo a | grep b | cat", False, ""),
        ("cat <<E | cat\na | b &\nE", False, "a | b &"),
        ("! false | cat; echo ${A:-a|b} |& cat", False, "a|b"),
        ("false; echo on", False, "on"),
        ("{ sleep 0.1; echo late; } &", False, "late"),
        ("false & true & disown", True, ""),
        ("false | cat &", True, ""),
        ("PY dies > log & sleep 0.3; env true", True, ""),
        ("./fit 3 & wait $!; echo on", True, "on"),
        ("for a in false true; do $a & done; wait && echo on", True, ""),
        ("sh -c 'exec sleep 99' & env true; kill $!", False, ""),
        ("tail -f /dev/null & expr 1", False, "1"),
        ("while true; do sleep 0.1; done | cat & expr 1", False, "1"),
        ("set -eu\nf() { echo $1 | cat & }\nA=(1 2)\nf ${A[1]}", False, "2"),
        ("setup() { export K=$1; }\nsetup 5\necho k$K", False, "k5"),
        ("f() { local to=/; cd $to; }\ng() { f; }\ng || exit 1\npwd", False, "/"),
        (': ${W:=9}\nprintf -v V %s 4\neval "export U=3"\necho $W $V $U', False, "9 4 3"),
        ("cd /no/such/folder\necho ran", True, ""),
        ("A=1 || exit 0\n[ -e /no/such ] && A=2\necho $A", False, "1"),
    ],
)
def test_a_jobs_result_covers_all_its_work(run, text, fails, output):
    file = parse_jobs(text, "jobs")
    status, printed, failures = run("bash", job_script(*file.jobs, file.setup_for(1)), False)
    assert (bool(status) or any(failure.counts for failure in failures), printed) == (fails, output)


def test_a_training_that_crashed_behind_tee_fails_with_its_traceback(lab):
    (lab.path / "t.py").write_text(PROGRAM)
    line = f'{sys.executable} t.py "$1" 2>&1 | tee "$1.log"'
    (lab.path / "run.sh").write_text(f"{line}\nseq 500\n")
    flags = "--cpu-slots", 2, "--sampler", "grid", "--metric", "loss", "--direction", "min"
    lab.cli("sweep", *flags, "-p", "x=choice(works,raises)", "--", "bash", "run.sh", "{x}")
    trials = {trial["params"]["x"]: trial for trial in lab.trials()}
    assert (trials["works"]["state"], trials["raises"]["state"]) == ("COMPLETE", "FAIL")
    assert "t.py raises` exited with status 1: ValueError: diverged" in trials["raises"]["message"]
    assert 'raise ValueError("diverged")' in lab.log(trials["raises"]["number"], "error.log")
    jobs = f"bash -c '{line}' bash raises\nfalse | sort\nsh -c 'kill -SEGV $$'"
    job = lab.cli("queue", "--cpu-slots", 1, "-", stdin=jobs, status=1)
    assert [trial["cause"] for trial in lab.trials()] == ["exit", "exit", "signal"]
    assert "ValueError: diverged" in job.err


WRAPPER = """
    import multiprocessing, subprocess, threading
    how, then = sys.argv[1].split("-")

    def train():
        print("loss=0.1")
        raise ValueError("diverged")

    if __name__ == "__main__":
        if how == "run":
            subprocess.run([sys.executable, "t.py", "raises"])
        elif how == "system":
            os.system(f"{sys.executable} t.py raises" + (" || true" if then == "allows" else ""))
        else:
            start = multiprocessing.get_context(how).Process if how in ("fork", "spawn") else None
            part = (start or threading.Thread)(target=train, daemon=how == "daemon")
            part.start()
            part.join()
        print("loss=0.2" if then == "recovers" else "done")
"""


@pytest.mark.slow
def test_a_value_before_a_crash_that_a_python_has_passed_over_cannot_win(lab):
    (lab.path / "t.py").write_text(PROGRAM)
    lab.write(WRAPPER, prelude="import os, sys\n")
    ways = "run", "system", "fork", "spawn", "thread"
    expected = {f"{how}-ends": None for how in ways} | {f"{how}-recovers": [0.2] for how in ways}
    expected |= {"system-allows": [0.1], "daemon-ends": [0.1]}
    flags = "--cpu-slots", 2, "--sampler", "grid", "--metric", "loss", "--direction", "min"
    space = f"x=choice({','.join(expected)})"
    lab.cli("sweep", *flags, "-p", space, "--", sys.executable, "study.py", "{x}")
    assert {trial["params"]["x"]: trial["values"] or None for trial in lab.trials()} == expected
    for trial in lab.trials():
        assert trial["values"] or "diverged" in lab.log(trial["number"], "error.log")
