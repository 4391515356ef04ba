"""Where a job ends, and what applies to it."""

import pytest

from gpusched import SetupError
from gpusched._features.commands.gpu_masks import masks_in
from gpusched._features.commands.queue import jobs as job_files
from gpusched._features.commands.queue.jobs import JobFile, parse_jobs


def parsed(text):
    return parse_jobs(text, "jobs")


WHOLE = [
    'python t.py --name "run #1" \\\n  --c 3',
    "for s in 1 2; do\n  python t.py $s # it's\n\ndone",
    "python - <<'END'\n# no comment\nexit(0) | x &\nEND",
    "cat <<-A <<B | sort\n\ta\n\tA\nb\nB",
    "python -c '\nprint(1)\n'",
    'x=$(\n  ls\n); python t.py "$x"',
    "a &&\n  # why\n  b |\n  c",
    "if a; then\n  b\nelse\n  c\nfi",
    "case $A in\n  a|b) c ;;\n  (*) d\nesac",
    "{\n  a &\n  b &\n  wait\n  echo $?\n}",
    "a # not continued \\",
    "e \\\\",
    "cd a && python t.py; cd ..",
    "conda activate e; python t.py; conda deactivate",
    "A=1; echo $A >> done",
    "python t.py || exit 1",
    "exit 3",
    'eval "export A=1; python t.py"',
    "(cd a; export B=1)",
    "A=1 python t.py ${1:-9}",
    'python t.py --n "$(awk \'{print $1}\' f)" "\\$1"',
    "conda env create -f e.yml",
    "awk '{print $1}' f; python t.py '“a”'",
]


def test_a_job_is_one_complete_command():
    assert parsed("# caf\ufffd \\\n\n\ufeff" + "\n".join(WHOLE)) == JobFile(tuple(WHOLE))


def test_nothing_runs_while_the_file_is_read(tmp_path):
    made = tmp_path / "made"
    parsed(f"a $(touch {made}) `touch {made}` > {made}\ncat <<E\n$(touch {made})\nE\n")
    assert not made.exists()


def test_bash_is_asked_once_for_lines_that_are_alike(monkeypatch):
    asked, ask = [], job_files._lines_of_first_command
    monkeypatch.setattr(job_files, "_lines_of_first_command", lambda t: asked.append(t) or ask(t))
    text = "".join(f"a --n {n}\nb 'run {n}' \\\n | tee {n}.log\n" for n in range(500))
    file = parsed(text)
    assert (len(file.jobs), len(asked)) == (1000, 1)


@pytest.mark.parametrize(
    "line",
    [
        "export SEED=7",
        "A=1 B=2",
        "A=(\n  1 # it's\n  2\n)",
        "cd runs || { echo no; exit 1; }",
        "mkdir -p out && cd out",
        "source $(conda info --base)/etc/profile.d/conda.sh",
        'eval "$(conda shell.bash hook)"',
        "module load cuda",
        "set -euo pipefail",
        'run() {\n  python t.py "$1" $RANDOM\n}',
        "[ -f .env ] && . .env",
        "if [ ! -d data ]; then\n  exit 1\nfi",
        "((i++))",
        ": ${W:=9}",
        "printf -v V %s 4",
        'eval "export U=3"',
        "cd runs && echo moved",
        "cd runs || (echo no; exit 1)",
        'die() { echo "$1"; exit 1; }; cd runs || die no',
        "function f { cd sub; echo moved; }; f",
        "case $HOST in\n  a|b) D=/a ;;\n  *) D=/b ;;\nesac",
        '[[ -n $A && -d $A ]] || export A="$(cd ..; pwd)/a; b"',
    ],
)
def test_a_line_that_sets_up_the_shell_applies_to_the_jobs_below(line):
    file = parsed(f"a\n{line}\nb\n")
    assert (file.jobs, file.setup_for(1), file.setup_for(2)) == (("a", "b"), [], [line])
    assert JobFile.from_args(file.to_args()) == file


@pytest.mark.parametrize(
    "body", ["export K=$1; a", "cd $1; a; cd ..", "source t.sh $1", "x=$1; echo $x > $x", "a; r=$?"]
)
def test_each_call_of_a_function_that_works_is_a_job(body):
    assert parsed(f"f() {{ {body}; }}\nf 1\nf 2").jobs == ("f 1", "f 2")


def test_jobs_that_prepare_files_for_others():
    file = parsed("mkdir -p out\na > out/log\ncat > c.yaml <<E\nb: 1\nE\na c.yaml")
    assert file.jobs[0] == "mkdir -p out" and file.setup_for(2) == ["mkdir -p out || true"]
    assert file.waits == (2, 3)
    assert parsed("cp a b && c\nd\nrm e\nrm f").waits == (2, 3)
    assert parsed("rm e\nrm f").waits == ()


def test_a_wait_parts_the_jobs():
    file = parsed("a &\nb &\nwait\nA=1\nc\nwait; d\nwait || exit 1\n{ e & wait; }\nwait")
    assert (file.jobs, file.waits) == (("a &", "b &", "c", "wait; d", "{ e & wait; }"), (2, 3, 4))
    assert JobFile.from_args(file.to_args()) == file


def test_the_ends_of_a_script():
    assert parsed("a &\nb &\nwait\nconda deactivate\n") == JobFile(("a &", "b &"))
    assert parsed("source a.sh\nsource b.sh") == JobFile(("source a.sh", "source b.sh"))
    assert parsed("#!/bin/bash -e\na").stops_at_failure()
    assert not parsed("#!/usr/bin/env bash\nset -u -o pipefail\nset -e; a").stops_at_failure()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# a\n", "no job"),
        ("a\ncaf\ufffd", "Line 2.*UTF-8"),
        pytest.param("a" * 200_000, "longer", id="long"),
        ("a\nb 'c\nd\n", "Line 2.*matching"),
        ("a\nb &&\n", "Line 2.*end of file"),
        ("a\nb \\\n", "Line 2.*backslash"),
        ("a\ncat <<E\nb\n", "Line 2.*here-document"),
        ("a\ndone\n", "Line 2.*done"),
        ("a \\ \n --b", "Line 2.*option"),
        ("a --name “b c”", "Line 1.*U.201C"),
        ("\x1b[32m# a", "U.001B"),
        ("a\xa0b", "U.00A0"),
        ("#!/usr/bin/env python3\nprint(1)", "Line 1.*python3"),
        ("a\nexit 0\nb", "Line 2.*exit"),
        ("[ -e done ] && exit\nb", "Line 1.*exit"),
        ("a\nif [ $? != 0 ]; then b; fi", r"Line 2.*\$\?"),
        ("a\nstatus=$?", r"Line 2.*\$\?"),
        ("a &\nkill $!", r"Line 2.*\$!"),
        ('cd "$(dirname "$0")"\na', r"Line 1.*\$0"),
        ('a "$@"', r"Line 1.*\$@"),
        ("OUT=$(date +%s)\na $OUT", "Line 1.*date"),
        ("SEED=$RANDOM\na", "Line 1.*RANDOM"),
        ("A=1; a $A\nb $A", r"Line 2.*\$A is set inside the job on line 1"),
        ("a && cd out\nb", "Line 1.*cd out"),
        ("f() { make; export K=5; }\nf\na $K", "Line 2.*`export K=5` ends a job"),
        ("f() { export OUT=`date`; }\nf\na", "Line 2.*date"),
        ("for s in 1 2; do a; done\ncat <<E\n$s\nE", r"Line 2.*\$s is set"),
        ("trap 'rm x' EXIT\na", "Line 1.*trap"),
        ("exec > log\na", "Line 1.*exec"),
        ("tmux new -d 'a'", "Line 1.*tmux"),
    ],
)
def test_what_would_not_do_what_it_says_is_refused_by_line(text, words):
    with pytest.raises(SetupError, match=words):
        parsed(text)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("@=0 python t.py", ["@=0"]),
        ("cd a; export A=1 '@=0,1'; b", ["@=0,1"]),
        ('nohup env -i @="$g" b &', ["@=$g"]),
        ("bash -c '@=1 b'", ["@=1"]),
        ("unset @; env -u @ b", ["unset @", "-u @"]),
        ("@= a; @='' b; @=-1 c", []),
        ("@=${@%%,*} a; g=$@; @=$g b", []),
        ("a --@=0 # @=1", []),
    ],
)
def test_a_command_that_chooses_its_own_gpus_is_seen(text, found):
    text = text.replace("@", "CUDA_VISIBLE_DEVICES")
    assert [mask.replace("CUDA_VISIBLE_DEVICES", "@") for mask in masks_in(text)] == found
