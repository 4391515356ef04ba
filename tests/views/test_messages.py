"""What a run prints, and what it no longer repeats."""

import io
import random

import optuna
import pytest

from gpusched._model import events as ev
from gpusched._model.outcome import Outcome, Site, failure
from gpusched._record.folder import RunFolder
from gpusched._record.summary import summarize
from gpusched._views.edges import edge_notes
from gpusched._views.feed import LiveSummary
from gpusched._views.nodes import exit_status
from gpusched._views.panel import make_panel
from gpusched._views.plain_lines import OwnLines
from gpusched._views.wording import with_cell_names, with_keywords

END = ev.RunEnded("finished", 0)


def start(call=0, n_trials=None):
    return ev.RunStarted(call, "s", ("minimize",), None, (), 2, "fork", {}, "host", 1, n_trials)


def trial(number, outcome, params=None):
    return [
        ev.AttemptStarted(number, 0, 0),
        ev.AttemptEnded(number, 0, outcome, True),
        ev.TrialFinished(number, outcome.state, outcome.values, outcome.cause, params or {}),
    ]


def complete(value=1.0):
    return Outcome("COMPLETE", (value,))


def raised(message, line):
    return Outcome("FAIL", cause="exception", message=message, site=Site("a.py", line, "f", ""))


def printed(path, events, quiet=False):
    summary, stream = LiveSummary(), io.StringIO()
    view = OwnLines(RunFolder(path), quiet, stream)
    for event in events:
        summary.apply(event)
        view.take(event, summary)
    return stream.getvalue()


def test_a_loop_of_calls_prints_a_line_a_trial_and_one_piece_of_advice(lab):
    source = """
        study = optuna.create_study()
        for _ in range(5):
            study.optimize(lambda trial: -trial.number, n_trials=1, n_jobs=2)
    """
    lab.machine(2)
    said = lab.run(source).err
    assert said.count("gpusched: ") == said.count("callbacks=") == said.count("n_jobs") == 1
    assert "--trials" not in said and "no-name" not in said
    *_, last_trial, tally, best = said.splitlines()
    assert last_trial.startswith("Trial 4 ") and ": 5 complete." in tally
    assert best == "Best: trial 4, -4" and len(said.splitlines()) == 15


def test_quiet_prints_the_result_and_no_hint(tmp_path):
    events = [start(), ev.Notice("A hint.", printed=True, closing=True), *trial(0, complete()), END]
    assert (
        printed(tmp_path, events, quiet=True)
        == "Finished after 0s: 1 complete.\nBest: trial 0, 1\n"
    )


@pytest.mark.parametrize(("trials", "times"), [(3, 1), (30, 2)])
def test_the_summary_repeats_only_a_warning_that_has_left_the_screen(tmp_path, trials, times):
    events = [event for number in range(trials) for event in trial(number, complete())]
    said = printed(tmp_path, [start(), ev.Notice("It is hot.", warning=True), *events, END])
    assert said.count("It is hot.") == times


def test_many_errors_from_one_line_hide_no_other_bug_and_stay_with_their_call(tmp_path):
    outcomes = [raised(f"KeyError: '{name}'", 5) for name in "abcdefghijkl"]
    outcomes += [raised("ValueError: bad shape", 9), raised("ValueError: \x1b[1mno data\x1b[0m", 9)]
    first = [event for pair in enumerate(outcomes) for event in trial(*pair)]
    said = printed(tmp_path, [start(), *first, END, start(1, 1), *trial(14, complete()), END])
    _, summary, later = said.split("Finished after")
    assert "\n12 trials [exception]: KeyError: 'a' (at a.py:5)" in summary
    assert "\n2 trials [exception]: ValueError: bad shape" in summary
    assert "\n  Trial 13: ValueError: no data\n" in summary and "x1b" not in said
    assert ": 1 complete, after 14 trials of earlier calls." in later and "Error" not in later


@pytest.mark.parametrize(("failures", "status"), [(1, 0), (2, 1)])
def test_who_follows_a_clusters_run_exits_with_1_if_most_trials_failed(failures, status):
    outcomes = [raised("KeyError", 1)] * failures + [complete()]
    events = [event for pair in enumerate(outcomes) for event in trial(*pair)]
    assert exit_status(summarize([start(), *events, END]), "finished", {"finished"}) == status


def test_a_pruned_trial_has_its_last_value(tmp_path):
    events = [start(), ev.Reported(0, 0, 3, 0.25), *trial(0, Outcome("PRUNED"), {"x": 1})]
    assert "Trial 0 pruned at step 3: 0.25 (x=1)\n" in printed(tmp_path, events)


def test_trials_that_take_turns_get_one_notice_and_no_advice_to_run_more(tmp_path):
    conflict = failure("conflict", "it shared `best`")
    events = [start(0, 1), ev.AttemptStarted(0, 0, 0), ev.AttemptEnded(0, 0, conflict, False)]
    events += [ev.Notice("Trials run one at a time.", warning=True, serial=True)]
    events += [ev.AttemptStarted(0, 1, 0), ev.AttemptEnded(0, 1, complete(), False, held=True)]
    events += [ev.AttemptDiscarded(0, 1, conflict), *trial(0, complete()), END, start(1, 1)]
    said = printed(tmp_path, events)
    assert said.count("Trial 0") == said.count("one at a time") == 1
    assert not any(word in said for word in ("again", "failed", "conflict", "callbacks"))

    summary = LiveSummary()
    for event in [start(), *events[1:5]]:
        summary.apply(event)
    assert "one at a time" in make_panel(summary, 0).rows[1].why_idle


@pytest.mark.parametrize("sampler", [optuna.samplers.TPESampler, optuna.samplers.RandomSampler])
def test_only_a_parameter_that_matters_is_worth_widening(tmp_path, sampler):
    noise = random.Random(0)

    def objective(trial):
        trial.suggest_int("useless", 1, 3)
        width, lr = trial.suggest_int("width", 1, 4), trial.suggest_float("lr", 0, 1)
        return (lr - 0.5) ** 2 - width / 4 + noise.gauss(0, 0.01)

    study = optuna.create_study(sampler=sampler(seed=0))
    study.enqueue_trial({"useless": 3, "width": 4, "lr": 0.5})
    study.optimize(objective, n_trials=40)
    events = [start(), ev.RangeSeen("useless", ev.Range(1, 3, step=1))]
    events.append(ev.RangeSeen("width", ev.Range(1, 4, step=1)))
    for t in study.trials:  # the first is the best by luck, with both parameters at an edge
        events += trial(t.number, complete(t.value - (t.number == 0)), t.params)
    ((name, note),) = edge_notes(summarize(events), 0).items()
    assert name == "width" and "upper edge" in note
    assert note in printed(tmp_path, [*events, END])


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Raise --trial-timeout; --prune-on oom steers.", 'Raise trial_timeout=; prune_on="oom" steers.'),
        ("Add --ddp (ddp=True).", "Add ddp=True."),
        ("Give --gpus (gpus=) or --cpu-slots N (cpu_slots=N).", "Give gpus= or cpu_slots=N."),
        ("--per-gpu auto would, as --retries 2 does", 'per_gpu="auto" would, as retries=2 does'),
        ("Use --private out/best.pt. --early-stop follows", 'Use private="out/best.pt". early_stop= follows'),
        ("In Docker, raise --shm-size.", None),
        ("`gpusched run --gpus 2`, or gpusched resume x --trials +5", None),
    ],
)  # fmt: skip
def test_flags_become_keywords(message, reworded):
    assert with_keywords(message) == (reworded or message)


def test_a_kernels_file_is_not_named_after_the_kernel_has_gone():
    assert with_cell_names("at /tmp/ipykernel_7/123.py:4") == "at a notebook's cell, line 4"
    assert with_cell_names("at runs/123.py:4") == "at runs/123.py:4"
