"""Distributions and space files, as people and programs write them."""

import math
import re

import pytest

from gpusched import SetupError
from gpusched._features.commands.cli import LARGEST_SPACE_FILE, read_text
from gpusched._features.commands.sweep.command_line import (
    CommandLine,
    check_runnable,
    expand_fixed_macros,
)
from gpusched._features.commands.sweep.pruners import Brackets
from gpusched._features.commands.sweep.space import Range, Rounded, Value, grid_of, parse_parameter
from gpusched._features.commands.sweep.space_file import (
    SpaceFile,
    parse_space_file,
    warnings_on_space,
)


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
    assert (space.sampler, space.metrics, space.target) == ("tpe", ["val/loss"], 0.001)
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
        ("metric: {name: a, gaol: best}", "metric: unsupported key gaol"),
        ("metric: {goal: best}", "neither minimize nor maximize"),
        ("method: custom", "method 'custom'"),
        ("parameters: {x: {values: [1, 2], probabilities: [1]}}", "x: .* a list of 2"),
        ("parameters: {x: {values: [1, 2], probabilities: [70, 30]}}", "add up to 100, not 1"),
        ("parameters: {x: {values: [1, 2], probabilities: [2, -1]}}", "below 0"),
        ("parameters: {x: {distribution: gaussian}}", "x: unsupported distribution gaussian"),
        ("parameters: {x: {distribution: normal, sigma: 0}}", "sigma must be above 0"),
        ("parameters: {x: {distribution: normal, min: 0}}", "x: unsupported key min"),
        ("parameters: {x: {distribution: log_normal, mu: 1000}}", "natural logarithm"),
        ("parameters: {x: {distribution: normal, sigma: 1e308}}", "too wide"),
        ("{metric: {name: a}, metrics: [{name: a}, {name: b}]}", "either metric or metrics"),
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
        pytest.param(f"a: &a {'x' * 9999}\nb: [{'*a,' * 999}]", "characters, counting", id="text"),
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
    command_line = CommandLine(words, tuple(parse_parameter(f"{name}=int(0,1)") for name in values))
    as_json = '{"a": true, "b": false, "c": 1}'
    assert command_line.fill(values, {}) == ["python", "--data=/d", "--a", "--c=1", as_json]
    with pytest.raises(SetupError, match="DATA is not set"):
        expand_fixed_macros(["${envvar:DATA}"], None, "python", {})


def test_a_script_that_cannot_start_is_told_why(tmp_path):
    (script := tmp_path / "train.sh").write_bytes(b"#!/bin/sh\r\necho\r\n")
    with pytest.raises(SetupError, match="not executable"):
        check_runnable([str(script)])
    script.chmod(0o755)
    with pytest.raises(SetupError, match="Windows line ends"):
        check_runnable([str(script)])


def test_a_file_over_the_limit_is_told_the_limit(tmp_path):
    (path := tmp_path / "space").write_bytes(b"#" * (LARGEST_SPACE_FILE + 1))
    with pytest.raises(SetupError, match="limit of 256 KiB"):
        read_text(str(path), LARGEST_SPACE_FILE)


def space_with(entry):
    return parse_space_file(f"method: GRID\nparameters:\n  x: {{{entry}}}\n", "space")


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("values: [“adam”, “sgd”]", "line 3: the curly quotes of “adam”"),
        ("value: \u2018a\u2019", "curly quotes"),
        ("values: [\u22121, 1]", "dash in place of a minus"),
        ("values: [a\u200b, b]", "U.200B"),
        ("values: [3.1, 3.10]", "3.1 and 3.10 both mean 3.1"),
        ("values: [no, off]", "no and off both mean False"),
        ("values: [16, 0x10]", "both mean 16"),
        ("values: [no, fp16]", "no means False"),
        ("values: [2024_01]", "means 202401"),
        ("value: ", "value is missing"),
        ("distribution: log_uniform, min: 1e-5, max: 0.05", "write log_uniform_values"),
        ("distribution: q_log_uniform, min: 16, max: 256", "write q_log_uniform_values"),
        ("distribution: inv_log_uniform, min: 0.01, max: 10", "natural logarithms"),
        ("distribution: q_uniform, min: 0.1, max: 0.4", "every value is 0"),
        ("distribution: q_normal, mu: 0.1, sigma: 0.01", "every value is 0"),
    ],
)
def test_what_cannot_be_meant_is_refused_but_a_stored_run_resumes(entry, words):
    with pytest.raises(SetupError, match=words):
        warnings_on_space([], space_with(entry), resume=False)
    assert re.search(words, warnings_on_space([], space_with(entry), resume=True)[0])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("values: [1, 2, 1]", "1 is listed twice"),
        ("values: [0.1 0.01]", "is one value"),
        ("values: [0,1; 0,01]", "1; 0 is one value"),
        ("min: 0, max: 1", "whole numbers only"),
        ("distribution: log_normal, mu: 0.001", "write mu: -6.908"),
        ("distribution: log_uniform, min: 1, max: 5", "from 2.71828 to 148.413"),
        ("distribution: q_log_uniform_values, min: 0.01, max: 9", "below 0.5 become 0"),
    ],
)
def test_what_may_not_be_meant_gets_a_warning(entry, words):
    (warning,) = warnings_on_space([], space_with(entry), resume=False)
    assert words in warning


@pytest.mark.parametrize(
    ("entry", "texts"),
    [
        ("values: [3.9, 3.10, 1e-5]", ["3.9", "3.10", "1e-05"]),
        ("values: ['3.1', '3.10', '“a”', it\u2019s]", ["3.1", "3.10", "“a”", "it\u2019s"]),
        ("values: [yes, no]", ["True", "False"]),
        ("values:\xa0[a,\xa0'b\xa0c', 1_000]", ["a", "b\xa0c", "1000"]),
    ],
)
def test_values_that_are_plain_reach_the_command(entry, texts):
    space = space_with(entry)
    assert [value.text for value in space.parameters[0].distribution.options.values()] == texts
    assert warnings_on_space([], space, resume=False) == []


def test_json_and_the_command_line_get_the_same_problems():
    space = parse_space_file('{"parameters":\n\t{"x": {"values": [3.1, 3.10]}}}', "space")
    assert space.problems.errors[0].startswith("line 2: 3.1 and 3.10")
    for text, words in [("x=choice(“a”,b)", "curly"), ("x=uniform(0,0.5,1)", "every value is 0")]:
        with pytest.raises(SetupError, match=words):
            warnings_on_space([text], SpaceFile(), resume=False)
    typed = ["a=choice([1,2])", "b=choice('“a”',3.1,3.10)", "c=INT_UNIFORM(2,2)"]
    (warning,) = warnings_on_space(typed, SpaceFile(), resume=False)
    assert "[1,2] is one value" in warning


def test_a_distributions_name_may_be_in_capitals():
    (parameter,) = space_with("distribution: INT_UNIFORM, min: 1, max: 3").parameters
    assert parameter.distribution == Range(1, 3)


@pytest.mark.parametrize(
    "word", ["${interpereter}", "${Program}", "${arg}", "${ args }", "$args", "${env_var:A}"]
)
def test_a_misspelt_macro_is_refused(word):
    with pytest.raises(SetupError, match="Did you mean"):
        expand_fixed_macros(["${env}", word], "t.py", "python", {})


def test_macros_for_arguments_stand_alone():
    parameters = (parse_parameter("a=int(0,1)"),)
    words = ("${args_no_equals}", "${args_append_hydra}", "${args_override_hydra}", "${lr}")
    command_line = CommandLine(expand_fixed_macros(words, None, "python", {}), parameters)
    assert command_line.fill({"a": Value(1, "1")}, {}) == ["--a", "1", "+a=1", "++a=1", "${lr}"]
    with pytest.raises(SetupError, match="by itself"):
        CommandLine(("sh", "-c", "python t.py ${args}"), parameters).check()
    with pytest.raises(SetupError, match="names no variable"):
        check_runnable(["/usr/bin/env", "${python}", "t.py"])
