"""`--metric`: from a command's output to a curve, a result and what the user is told."""

import tracemalloc
from types import SimpleNamespace

import optuna
import pytest
from lab import ROOT
from printed_metrics import ABSENT, EVERYTHING, REFUSED, Warned

from gpusched._metrics import printed_metric, progress
from gpusched._metrics.progress import Progress
from gpusched._metrics.reading import parse_metric
from gpusched._metrics.scanning import LONGEST_LINE
from gpusched._model.errors import SetupError


@pytest.fixture
def follow(monkeypatch):
    """Gives output to a new trial of one study, `size` bytes at a time."""
    study = optuna.create_study()

    def follow(metric, output, size=2**16):
        trial, data = study.ask(), output.encode()
        seen = SimpleNamespace(warnings=[], notes=[], refusal=None, value=None)

        def remark(text, warning, topic):
            (seen.warnings if warning else seen.notes).append(text)

        monkeypatch.setattr(printed_metric, "remark", remark)
        seen.progress = Progress(trial, [parse_metric(metric)])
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
def test_a_value_is_read_rightly_or_the_user_is_told(follow, metric, output, expected):
    for size in (2**16, 7, 1):  # a read may end inside a number, an escape or a character
        seen = follow(metric, output, size)
        if expected == REFUSED:
            assert seen.refusal and "cannot be read from `" in seen.refusal, seen.value
            continue
        assert not seen.refusal
        assert bool(seen.warnings) == isinstance(expected, Warned), seen.warnings
        if expected == ABSENT:
            assert seen.value is None
        elif isinstance(expected, list):
            assert (seen.curve, seen.value) == (dict(enumerate(expected)), expected[-1])
        else:
            value = expected.value if isinstance(expected, Warned) else expected
            assert repr(seen.value) == repr(float(value))


def test_steps_come_from_json_or_a_group(follow):
    assert follow("loss", '{"step": 5, "loss": 0.3}').curve == {5: 0.3}
    assert follow(r"(?P<step>\d+) \| (\S+)", "7 | 0.5").curve == {7: 0.5}


@pytest.mark.parametrize("text", [r"loss=\d+", r"loss=([0-9+", " "])
def test_a_metric_that_can_find_nothing_is_refused(text):
    with pytest.raises(SetupError):
        parse_metric(text)


def test_the_first_value_and_each_doubt_quote_their_line_without_secrets(follow, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    seen = follow("loss", "hunter2hunter2, loss=2\nloss=1.2k\nloss=1.3k\nloss=1")
    assert seen.notes == ["--metric loss read 2 from `[secret:MY_TOKEN], loss=2`, its first value."]
    (warning,) = seen.warnings
    assert "`loss=1.2k`" in warning and seen.value == 1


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


def test_units_that_differ_between_trials_are_a_warning(follow):
    assert not follow("time", "time: 950ms").warnings + follow("time", "time: 990ms").warnings
    (warning,) = follow("time", "time: 1.2s").warnings
    assert "other trials gave it in ms" in warning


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
    ("output", "warns"),
    [
        ('loss: 0.4\n{"target": {"loss": 0.1}}\n', True),
        ('loss: 0.4\nconfig: {"target": {"loss": 0.1}}\n', True),
        ('{"metrics": {"loss": 0.4}}\n{"metrics": {"loss": 0.1}}\n', False),
        ("Validation:\n  loss: 0.4\nTraining:\n  loss: 0.1\n", True),
        ("== Validation ==\nloss: 0.4\n== Validation ==\nloss: 0.1\n", False),
        ("loss: 0.4\nTraining finished\nloss: 0.1\n", False),
    ],
)
def test_a_value_under_another_key_or_heading_is_doubted(follow, output, warns):
    for size in (2**16, 7):
        seen = follow("loss", output, size)
        assert (seen.value, bool(seen.warnings)) == (0.1, warns)
