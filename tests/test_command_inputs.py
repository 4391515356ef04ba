"""Distributions, space files, job files and output, as people and programs write them."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpusched import SetupError
from gpusched._api.inputs import LARGEST_SPACE_FILE, check_runnable, read_text
from gpusched._logic.brackets import Brackets
from gpusched._logic.distributions import grid_of, parse_parameter
from gpusched._logic.jobs import parse_jobs
from gpusched._logic.scanning import LONGEST_LINE, Lines, Scanner, parse_metric, without_escapes
from gpusched._logic.space_file import parse_space_file
from gpusched._logic.template import Template, expand_fixed_macros
from gpusched._values.space import Range, Rounded, Value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x=uniform(0,1)", Range(0.0, 1.0)),
        (" x = LogUniform( 1e-5 , .1 ) ", Range(1e-5, 0.1, log=True)),
        ("x=int(1,1e3,log)", Range(1, 1000, log=True)),
        ("x=int(1, 8, log=True)", Range(1, 8, log=True)),
        ("x=int(-4,9,4)", Range(-4, 8, step=4)),
        ("x=uniform(0,0.35,step=0.1)", Range(0.0, 0.3, step=0.1)),
    ],
)
def test_ranges(text, expected):
    assert repr(parse_parameter(text).distribution) == repr(expected)


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        (
            "adam, 16, 1e-5, true, 007",
            {"adam": "adam", 16: "16", 1e-5: "1e-5", True: "true", "007": "007"},
        ),
        (
            """'a,b', "1", '', [1,2], it's""",
            {text: text for text in ["a,b", "1", "", "[1,2]", "it's"]},
        ),
        ("1, 1.0, true, 1", {"1": "1", "1.0": "1.0", "true": "true"}),
    ],
)
def test_a_choice_is_stored_by_its_type_and_passed_as_typed(choices, expected):
    options = parse_parameter(f"x=choice({choices})").distribution.options
    assert {label: value.text for label, value in options.items()} == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lr", "NAME=DISTRIBUTION"),
        ("--lr=int(1,2)", "no name"),
        ("x=normal(0,1)", "must be uniform"),
        ("x=uniform(2,1)", "above the upper end"),
        ("x=uniform(0,nan)", "not a finite number"),
        ("x=int(1)", "lower and an upper"),
        ("x=int(1,2.5)", "not a whole number"),
        ("x=int(1,9,step=0)", "step must be above 0"),
        ("x=int(1,9,step=2,log)", "no step"),
        ("x=int(1,9,fast)", "takes no 'fast'"),
        ("x=choice()", "nothing to choose"),
        ("x=choice(a,,b)", "missing"),
        ("x=choice('a,b)", "quotes"),
    ],
)
def test_bad_distributions(text, words):
    with pytest.raises(SetupError, match=words):
        parse_parameter(text)


def test_a_grid_is_refused_before_it_is_built_too_large():
    assert grid_of([parse_parameter("x=int(1,4,log)")]) == {"x": [1, 2, 3, 4]}
    with pytest.raises(SetupError, match="more than 100,000 points"):
        grid_of([parse_parameter("x=int(0,1e15)")])


SPACE = """\
# café
program: train.py
method: bayes
metric: {name: val/loss, goal: minimize, target: 1e-3}
command: ["${program}", 0.10, no, "${args}"]
parameters:
  lr:
    values: [1e-5, "1e-5x", 007, 2024-01-02, 1:30, [1, 2], false, null]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_space_file_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "space").write_bytes(SPACE.replace("\n", line_end).encode(encoding))
    space = parse_space_file(read_text(str(path), LARGEST_SPACE_FILE), "space")
    assert (space.sampler, space.metric, space.target) == ("tpe", "val/loss", 0.001)
    assert space.command == ("${program}", "0.10", "no", "${args}")
    labels = [1e-5, "1e-5x", "007", "2024-01-02", "1:30", "[1, 2]", False, None]
    assert list(space.parameters[0].distribution.options) == labels


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("min: 1, max: 5", Range(1, 5)),
        ("min: 0, max: 1e0", Range(0.0, 1.0)),
        ("distribution: uniform, min: 0, max: 1", Range(0.0, 1.0)),
        ("distribution: log_uniform, min: -2, max: 0", Range(math.exp(-2), 1.0, log=True)),
        ("distribution: inv_log_uniform, min: 0, max: 2", Range(math.exp(-2), 1.0, log=True)),
        ("distribution: log_uniform_values, min: 1e-5, max: 1", Range(1e-5, 1.0, log=True)),
        ("distribution: q_uniform, min: 7, max: 33, q: 8", Range(8, 32, step=8)),
        ("distribution: q_uniform, min: 0, max: 0.3, q: 0.1", Range(0.0, 0.3, step=0.1)),
        ("distribution: q_log_uniform_values, min: 1, max: 9", Range(1, 9, log=True)),
        (
            "distribution: q_log_uniform_values, min: 8, max: 64, q: 8",
            Rounded(Range(8.0, 64.0, log=True), 8),
        ),
    ],
)
def test_the_distributions_of_a_space_file(entry, expected):
    (parameter,) = parse_space_file(f"parameters: {{x: {{{entry}}}}}", "space").parameters
    assert repr(parameter.distribution) == repr(expected)


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must hold keys"),
        ("paramters: {}", "unsupported key paramters .did you mean parameters"),
        ("metric: {name: a, impute: best}", "metric: unsupported key impute"),
        ("metric: {goal: best}", "neither minimize nor maximize"),
        ("method: custom", "method 'custom'"),
        ("parameters: {x: {values: [1], probabilities: [1]}}", "x: unsupported key probabilities"),
        ("parameters: {x: {distribution: normal}}", "x: unsupported distribution normal"),
        ("parameters: {x: {min: 1}}", "x: it needs max"),
        ("parameters: {x: {min: true, max: 2}}", "not a finite number"),
        ("parameters: {x: [1, 2]}", "x: it needs value"),
        ("parameters: {x: {value: 1}, x: {value: 2}}", "x is there twice"),
        ('{"run_cap": 1, "run_cap": 2}', "run_cap is there twice"),
        ("parameters:\n\tx: 1", "line 2.*not tabs"),
        ("program: caf\ufffd.py", "not UTF-8"),
        ("run_cap: !!python/name:print ''", "unsupported tag"),
        ("early_terminate: {type: hyperband, max_iter: 9}", "needs min_iter, or max_iter and s"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(ALIASES, "more than 100,000 values", id="aliases"),
    ],
)
def test_bad_space_files(text, words):
    with pytest.raises(SetupError, match=words):
        parse_space_file(text, "space")


def test_brackets_follow_the_documented_examples():
    def counts(keys):
        return parse_space_file(f"early_terminate: {{type: hyperband, {keys}}}", "").brackets.counts

    assert counts("min_iter: 3")[:4] == (3, 9, 27, 81)
    assert counts("max_iter: 27, s: 2") == (3, 9)
    curves = [[9, 1], [9, 2], [0, 3]]
    assert [Brackets((2,), 3, True).stops(c, curves) for c in curves] == [False, False, True]
    assert not Brackets((2,), 3, False).stops([0, 3], curves)
    assert not Brackets((3,), 3, True).stops([0, 3], curves)


def test_macros():
    words = ["${interpreter}", "--data=${envvar:DATA}", "${args_no_boolean_flags}", "${args_json}"]
    words = expand_fixed_macros(words, None, "python", {"DATA": "/d"})
    values = {"a": Value(True, "True"), "b": Value(False, "False"), "c": Value(1, "1")}
    template = Template(words, tuple(parse_parameter(f"{name}=int(0,1)") for name in values))
    as_json = '{"a": true, "b": false, "c": 1}'
    assert template.fill(values, {}) == ["python", "--data=/d", "--a", "--c=1", as_json]
    with pytest.raises(SetupError, match="DATA is not set"):
        expand_fixed_macros(["${envvar:DATA}"], None, "python", {})


def test_a_script_that_cannot_start_is_told_why(tmp_path):
    (script := tmp_path / "train.sh").write_bytes(b"#!/bin/sh\r\necho\r\n")
    with pytest.raises(SetupError, match="not executable"):
        check_runnable([str(script)])
    script.chmod(0o755)
    with pytest.raises(SetupError, match="Windows line ends"):
        check_runnable([str(script)])


def test_job_files():
    text = "# one\n\n  a '#' b  \n\ufeffc \\\n  d\n  # caf\ufffd \\\ne \\\\\n"
    assert parse_jobs(text, "jobs") == ("a '#' b", "c \\\n  d", "e \\\\")
    for bad, words in [("# a\n", "no job"), ("a\ncaf\ufffd", "Line 2"), ("a" * 200_000, "longer")]:
        with pytest.raises(SetupError, match=words):
            parse_jobs(bad, "jobs")


def scanned(output, metric="val_loss", size=2**16):
    lines, scanner, data = Lines(), Scanner(parse_metric(metric)), output.encode() + b"\n"
    chunks = (data[start : start + size] for start in range(0, len(data), size))
    return [r.value for chunk in chunks for r in scanner.scan(without_escapes(lines.feed(chunk)))]


OUTPUTS = [
    ("val_loss=0.3", [0.3]),
    ("epoch 1 - loss: 9 - val_loss: 3e-1 - lr: 1", [0.3]),
    ("val_loss = -.5, next; val_loss=+2.", [2]),
    ('{"step": 1, "val_loss": 0.3}', [0.3]),
    ('{"val_loss": 1, "best": {"val_loss": 2}}', [1]),
    ("INFO {'val_loss': np.float64(0.3)}", [0.3]),
    ("val_loss: tensor(0.3, device='cuda:0')", [0.3]),
    ("val_loss: 1,234.5", [1234.5]),
    ("\x1b[1;32mval_loss\x1b[0m=\x1b[36m0.3\x1b[0m", [0.3]),
    ("\r10%|█ [val_loss=2]\r20%|██ [val_loss=2]\r30% [val_loss=1]\r40% [val_loss=1]", [2, 1]),
    ("val_loss=1\nval_loss=1\nval_loss=inf", [1, 1, math.inf]),
    ("best_val_loss=1 val_loss_ema=2 test/val_loss=3 --val_loss=4 epoch=1-val_loss=5.ckpt", []),
    ("val_loss: info\nval_loss: 0,35\nval_loss: 1.2.3\nval_loss:\n4", []),
]


@pytest.mark.parametrize(("output", "values"), OUTPUTS)
def test_the_metric_is_found_by_its_name(output, values):
    assert scanned(output) == values


@given(st.sampled_from(OUTPUTS), st.integers(1, 30))
def test_it_does_not_matter_where_a_read_ends(case, size):
    assert scanned(case[0], size=size) == case[1]


def test_other_ways_to_name_a_metric():
    assert scanned('{"train": {"loss": 1}, "val": {"loss": 2}}', "val.loss") == [2]
    assert scanned("metrics/mAP50(B): 0.5", "metrics/mAP50(B)") == [0.5]
    assert scanned("Accuracy is 93.5.", r"is ([\d.]+)") == [93.5]
    assert parse_metric(r"(?P<step>\d+) \| (\S+)").read("7 | 0.5") == (0.5, 7)
    for bad in (r"loss=\d+", r"loss=([0-9+"):
        with pytest.raises(SetupError):
            parse_metric(bad)


def test_an_overlong_line_keeps_its_ends_and_no_half_number():
    filler = " " * LONGEST_LINE
    assert scanned(f"val_loss=1{filler * 3}\n{filler * 3}val_loss=2") == [1, 2]
    assert scanned(" " * (LONGEST_LINE // 2 - 11) + f"val_loss=12345{filler * 2}") == []
