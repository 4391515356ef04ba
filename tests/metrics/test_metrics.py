"""`--metric`: from a command's output to a curve, a result and what the user is told."""

import tracemalloc
from types import SimpleNamespace

import optuna
import pytest
from lab import ROOT
from printed_metrics import ABSENT, EVERYTHING, REFUSED

from gpusched._metrics import progress, result
from gpusched._metrics.progress import Progress
from gpusched._metrics.reading import parse_metric
from gpusched._metrics.scanning import LONGEST_LINE
from gpusched._model.errors import SetupError
from gpusched._worker.logged import KERAS, Value


@pytest.fixture
def follow(monkeypatch):
    """Gives output to a new trial of one study, `size` bytes at a time."""
    study = optuna.create_study()

    def follow(metric, output, size=2**16, logged=()):
        trial, data = study.ask(), output.encode()
        seen = SimpleNamespace(warnings=[], notes=[], refusal=None, value=None)

        def remark(text, warning, topic):
            (seen.warnings if warning else seen.notes).append(text)

        monkeypatch.setattr(result, "remark", remark)
        seen.progress = Progress(trial, [parse_metric(metric)])
        for step, value in enumerate(logged):
            seen.progress.stream.put(Value(KERAS, "loss", step, value))
        for start in range(0, len(data), size):
            seen.progress.on_output(data[start : start + size])
        seen.while_running = dict(study.trials[-1].intermediate_values)
        try:
            (seen.value,) = seen.progress.finish()
        except progress.Unreadable as reason:
            seen.refusal = str(reason)
        seen.curve = study.trials[-1].intermediate_values
        return seen

    return follow


@pytest.mark.parametrize(("metric", "output", "expected"), EVERYTHING, ids=lambda x: repr(x)[:40])
def test_a_value_is_read_rightly_or_refused(follow, metric, output, expected):
    for size in (2**16, 7, 1):  # a read may end inside a number, an escape or a character
        seen = follow(metric, output, size)
        if expected == REFUSED:
            assert seen.refusal and "cannot be read from `" in seen.refusal, seen.value
            assert "choose the value with" in seen.refusal
            continue
        assert not seen.refusal
        if expected == ABSENT:
            assert seen.value is None
        elif isinstance(expected, list):
            assert (seen.curve, seen.value) == (dict(enumerate(expected)), expected[-1])
        else:
            assert repr(seen.value) == repr(float(expected))


def test_steps_come_from_json_or_a_group(follow):
    assert follow("loss", '{"step": 5, "loss": 0.3}').curve == {5: 0.3}
    assert follow(r"(?P<step>\d+) \| (\S+)", "7 | 0.5").curve == {7: 0.5}


@pytest.mark.parametrize("text", [r"loss=\d+", r"loss=([0-9+", " "])
def test_a_metric_that_can_find_nothing_is_refused(text):
    with pytest.raises(SetupError):
        parse_metric(text)


def test_the_first_value_and_each_refusal_quote_their_line_without_secrets(follow, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    seen = follow("loss", "hunter2hunter2, loss=2\nloss=1.2k\nloss=1.3k\nloss=1")
    assert seen.notes == ["--metric loss read 2 from `[secret:MY_TOKEN], loss=2`, its first value."]
    assert (seen.value, seen.warnings) == (1, [])
    assert "`[secret:MY_TOKEN] loss=1.2k`" in follow("loss", "hunter2hunter2 loss=1.2k").refusal


def test_two_quantities_are_told_of_at_once_and_stay_out_of_the_curve(follow):
    seen = follow("loss", "val loss: 0.9\ntrain loss: 0.01\nval loss: 0.8\n")
    assert "--metric 'val loss'" in seen.refusal and "trials fail" in seen.warnings[0]
    assert seen.curve == {0: 0.9}


@pytest.mark.parametrize(
    ("metric", "output", "value"),
    [
        ("loss", "", 0.123456),
        ("loss", "loss=0.1235", 0.123456),
        ("loss", "loss=4/4", 0.123456),
        ("loss", "loss=None", None),
        ("loss", "loss=0.25", None),
        ("logged:loss", "loss=0.25", 0.123456),
        (r"loss=(\S+)", "loss=0.25", 0.25),
    ],
)
def test_a_logged_value_counts_unless_the_output_contradicts_it(follow, metric, output, value):
    seen = follow(metric, output, logged=[0.5, 0.123456])
    assert (seen.value, bool(seen.refusal)) == (value, value is None)


def test_a_garbled_last_report_does_not_leave_an_earlier_one_as_the_result():
    followed = Progress(optuna.create_study().ask(), ())
    followed.on_report(b"oops\n0.1\n")
    assert followed.finish() == [0.1]
    followed.on_report(b"None\n")
    with pytest.raises(progress.Unreadable, match="'None' is not VALUE"):
        followed.finish()


def test_a_bare_value_reaches_the_pruner_once_a_trial_has_ended_on_one(follow):
    output = "loss 0.5\nloss 0.3\n"
    first = follow("loss", output)
    assert (first.while_running, first.curve) == ({}, {0: 0.5, 1: 0.3})
    assert follow("loss", output).while_running == first.curve


@pytest.mark.parametrize(
    ("pattern", "line", "value"),
    [
        (r"Accuracy is (\S+)", "Accuracy is 9.35e-1", 0.935),
        (r"Acc@1: .*?\( *(\S+)\)", "Acc@1: 62.500 ( 76.100)", 76.1),
        (r"Accuracy: (\d+)/", "Accuracy: 9890/10000", 9890),
        (r"valid \|.*?\| loss (\S+)", "valid | epoch 001 | loss 4.2", 4.2),
    ],
)
def test_the_manuals_patterns(follow, pattern, line, value):
    assert f"--metric '{pattern}'" in (ROOT / "docs" / "metrics.md").read_text()
    seen = follow(pattern, line)
    assert (seen.value, seen.warnings) == (value, [])


@pytest.mark.parametrize(
    ("first", "like", "unlike", "reason"),
    [
        ("x: 900ms", "x: 990ms", "x: 2s", "other trials gave it in ms"),
        ("x: 0.9", "x: inf", "x: 85%", "other trials gave it in no unit"),
        ("val x: 0.9", "Validation x: 0.8", "train x: 0.01", "after another word"),
    ],
)
def test_a_value_that_is_unlike_the_other_trials_is_refused(follow, first, like, unlike, reason):
    assert not follow("x", first).refusal
    assert reason in follow("x", unlike).refusal
    assert not follow("x", like).refusal


def test_the_names_seen_come_from_both_ends_of_the_output(follow):
    output = "{'eval_loss': 0.3}\n" + "waiting\n" * 50_000 + "val acc 0.9\nP  R\n0.1  0.2\n"
    assert follow("eval/loss", output).progress.names_seen() == ["eval_loss", "val acc", "P", "R"]


def test_an_overlong_line_keeps_its_ends_and_no_half_number(follow):
    filler = " " * LONGEST_LINE
    assert follow("loss", f"loss=1{filler * 3}\n{filler * 3}loss=2").curve == {0: 1, 1: 2}
    assert follow("loss", " " * (LONGEST_LINE // 2 - 7) + f"loss=12345{filler * 2}").value is None


def test_values_that_are_held_back_take_bounded_memory():
    progress = Progress(optuna.create_study().ask(), [parse_metric("loss")])
    line = b"loss 0.5, " + b"." * 2**16 + b"\n"
    tracemalloc.start()
    for _ in range(300):
        progress.on_output(line)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**21


@pytest.mark.parametrize(
    ("output", "is_refused"),
    [
        ('loss: 0.4\n{"target": {"loss": 0.1}}\n', True),
        ('loss: 0.4\nconfig: {"target": {"loss": 0.1}}\n', True),
        ('{"metrics": {"loss": 0.4}}\n{"metrics": {"loss": 0.1}}\n', False),
        ("Validation:\n  loss: 0.4\nTraining:\n  loss: 0.1\n", True),
        ("== Validation ==\nloss: 0.4\n== Validation ==\nloss: 0.1\n", False),
        ("loss: 0.4\nTraining finished\nloss: 0.1\n", False),
    ],
)
def test_a_value_under_another_key_or_heading_is_refused(follow, output, is_refused):
    for size in (2**16, 7):
        seen = follow("loss", output, size)
        assert (seen.value, bool(seen.refusal)) == (None if is_refused else 0.1, is_refused)
