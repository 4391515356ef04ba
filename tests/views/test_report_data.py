"""What the report says, read from its file without a browser."""

import json
import math
import random
import re
import time
from pathlib import Path

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lab import needs, wait_for

from gpusched._model import events as ev
from gpusched._model.outcome import Outcome, failure
from gpusched._record.error_log import site_of
from gpusched._record.folder import RunFolder
from gpusched._record.recorder import append_error
from gpusched._record.summary import widened
from gpusched._views.edges import edge_of
from gpusched._views.lines import evenly
from gpusched._views.report import importance, page
from gpusched._views.report.scales import scale_for_curves, scale_for_values

pytest.importorskip("plotly")


class Report:
    def __init__(self, path):
        page.write_report(RunFolder(Path(path)), None)
        whole = (Path(path) / "report.html").read_text()
        self.size = len(whole.encode())
        self.html, data = re.match(
            r'(?s)(.*?)<script id="data"[^>]*>(.*?)</script>', whole
        ).groups()
        self.facts = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", self.html))
        data = json.loads(data)
        self.figures = {figure["title"]: figure for figure in data["figures"]}
        self.rows = [dict(zip(data["columns"], row, strict=True)) for row in data["rows"]]
        self.trials, self.texts = data["details"]["trials"], data["details"]["texts"]

    def traces(self, title):
        return {trace["name"]: trace for trace in self.figures[title]["data"]}

    def traceback(self, number):
        return "".join(self.texts[index] for index in self.trials[str(number)]["traceback"])


def write_log(path, events, directions=("minimize",)):
    start = ev.RunStarted(0, "s", directions, None, (), 2, "fork", {}, "host", 1, time=100)
    events = [ev.Header(ev.FORMAT, "0", "s", time=100), start, *events]
    (path / "events.jsonl").write_bytes(b"".join(map(ev.encode_event, events)))
    return RunFolder(path)


def trial_events(number, outcome, params, steps=1, feasible=True):
    at = {"time": 100 + number}
    yield ev.AttemptStarted(number, 0, 0, **at)
    yield from (ev.Reported(number, 0, step, 1 / (step + 3), **at) for step in range(steps))
    at = {"time": 101 + number}
    yield ev.AttemptEnded(number, 0, outcome, True, **at)
    facts = outcome.state, outcome.values, outcome.cause, params
    yield ev.TrialFinished(number, *facts, feasible=feasible, **at)


def complete(*values):
    return Outcome("COMPLETE", values)


@pytest.mark.parametrize(
    ("value", "span", "edge"),
    [
        (0.99, ev.Range(0.0, 1.0), "upper"),
        (0.5, ev.Range(0.0, 1.0), None),
        (1e-3, ev.Range(1e-5, 1e-1, log=True), None),
        (1.1e-5, ev.Range(1e-5, 1e-1, log=True), "lower"),
        (-1.0, ev.Range(1e-5, 1e-1, log=True), "lower"),  # enqueued
        (3, ev.Range(1, 3, step=1), "upper"),
        (1, ev.Range(0, 1, step=1), None),
        (2.0, ev.Range(2.0, 2.0), None),
        (16, ev.Range(choices=(64, 16, 32)), "lower"),
        (32, ev.Range(choices=(64, 16, 32)), None),
        ("a", ev.Range(choices=("a", "b", "c")), None),
        (0.99, widened(ev.Range(0.0, 1.0), ev.Range(0.5, 2.0)), None),
    ],
)
def test_what_counts_as_the_edge_of_a_range(value, span, edge):
    assert edge_of(value, span) == edge


@given(st.integers(0, 50), st.integers(1, 9))
def test_a_sample_keeps_its_ends(size, most):
    sample = list(evenly(range(size), most))
    assert sample == sorted(set(sample)) and len(sample) == min(most, size)
    assert not size or (sample[-1] == size - 1 and (most == 1 or sample[0] == 0))


def test_the_failing_line_is_the_users_innermost_in_the_last_error_of_a_chain():
    def frame(file, line):
        return f'  File "{file}", line {line}, in f\n    code {line}\n'

    head = "Traceback (most recent call last):\n"
    first = f"{head}{frame('a.py', 1)}KeyError\n\nDuring handling, another occurred:\n\n"
    last = head + frame("a.py", 2) + frame("b.py", 3) + frame("/v/site-packages/torch/x.py", 4)
    last += frame("numpy/random/mtrand.pyx", 5)  # Cython names its files from the package on
    site = site_of(first + last + "ValueError")
    assert (site.file, site.line, site.source) == ("b.py", 3, "code 3")
    assert site_of("Command: sleep 9") is None


def importances_in(path, study, space):
    events = [ev.RangeSeen(*item) for item in space.items()]
    events += [e for t in study.trials for e in trial_events(t.number, complete(t.value), t.params)]
    figures = Report(write_log(path, events, (study.direction.name.lower(),)).path).figures
    figure = figures["Which parameters mattered"]
    names = figure["layout"]["yaxis"]["ticktext"]
    return dict(zip(names, figure["data"][0]["x"], strict=True)), figure["note"]


@needs("sklearn")
def test_a_choice_on_which_the_sampler_has_settled_is_still_what_mattered(tmp_path):
    def objective(trial):
        is_poor = trial.suggest_categorical("optimizer", ["sgd", "adam", None]) != "adam"
        if is_poor:
            trial.suggest_float("momentum", 0, 1)
        return is_poor + trial.suggest_float("dropout", 0, 1) / 10

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=60)
    shares, note = importances_in(tmp_path, study, {"dropout": ev.Range(0.0, 1.0)})
    assert list(shares) == ["optimizer", "dropout"] and shares["optimizer"] > 0.5
    assert "fANOVA" in note and "lack them: momentum" in note


@pytest.mark.parametrize("method", [pytest.param("fANOVA", marks=needs("sklearn")), "PED-ANOVA"])
def test_a_log_scale_many_choices_and_huge_ranges_are_assessed(tmp_path, monkeypatch, method):
    def objective(trial):
        trial.suggest_categorical("model", list(range(40)))
        trial.suggest_int("seed", 0, 2**62)
        is_small = trial.suggest_float("lr", 1e-9, 1, log=True) < 1e-6  # a millionth, if linear
        return 1e300 * (is_small + trial.suggest_float("x", -1, 1) / 10)

    if method == "PED-ANOVA":
        monkeypatch.setattr(importance, "find_spec", lambda name: None)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, n_trials=80)
    space = {"lr": ev.Range(1e-9, 1.0, True), "model": ev.Range(choices=tuple(range(40)))}
    shares, note = importances_in(tmp_path, study, space)
    assert "lr" in list(shares)[:2] and method in note
    assert shares["lr"] > 0.9 or "pip install scikit-learn" in note


def test_odd_parameters_and_equal_values_give_plots_and_no_made_up_importance(tmp_path):
    odd = [1, 2.5, "inf", None, [1], {"a": 1}, True, 10**30]
    events = [ev.RangeSeen("out", ev.Range(1, 5, step=2))]
    for number, value in enumerate(odd):
        params = {"odd": value, "out": number} | ({"some": number / 7} if number % 2 else {})
        events += trial_events(number, complete(math.inf if number == 0 else 1.0), params)
    report = Report(write_log(tmp_path, events).path)
    assert "cannot be told from 7" in report.figures["Which parameters mattered"]["note"]
    assert [len(report.figures[name]["data"][0]["x"]) for name in ("odd", "out", "some")] == [
        7,
        7,
        3,
    ]


def test_an_infeasible_trial_leads_nowhere(tmp_path):
    events = [ev.RangeSeen("x", ev.Range(0, 9, step=1), time=100)]
    for number, (value, feasible) in enumerate([(0, False), (5, True), (1, False), (4, True)]):
        events += trial_events(number, complete(value), {"x": value}, feasible=feasible)
    report = Report(write_log(tmp_path, events).path)
    history = report.traces("Optimisation history")
    assert history["best so far"]["y"] == [5, 4] and history["infeasible"]["customdata"] == [0, 2]
    assert [n for n in report.traces("Learning curves") if "trial" in n] == ["trial 3", "trial 1"]
    assert [row["standing"] for row in report.rows] == ["infeasible", None, "infeasible", "best"]
    assert "edge of its range" not in report.html
    assert report.facts["CPU slots in use"] == "50% of the time"


def test_status_and_the_report_present_the_winner_that_confirm_ranked_first(lab):
    source = """
    import random

    def objective(trial):
        x = trial.suggest_categorical("x", ["<i>lucky", "sound"])
        if trial.number < 2 and "confirm" not in str(gpusched.current().dir.parents[1].name):
            return trial.number
        return (x != "sound") * 10 + random.random()

    study = optuna.create_study()
    study.enqueue_trial({"x": "<i>lucky"})
    study.enqueue_trial({"x": "sound"})
    study.optimize(objective, n_trials=2)
    """
    lab.run(source, "--cpu-slots", 1, "--dir", "run")
    said = lab.cli("confirm", "run", "--top", 2, "--seeds", 2).err
    assert "Finished after" not in said and "Next:" not in said
    (headline,) = re.findall("On fresh seeds.*trial 1 first.*", lab.cli("best", "run").err)
    story = f"Confirmed best: trial 1 (x=sound)\n  {headline}\nBest in the search: trial 0, 0 "
    assert story in lab.cli("status", "run").out and story in lab.cli("status", "--all", "run").out
    report = Report(lab.path / "run")
    assert report.facts["Confirmed best"].startswith("trial 1") and "Best" not in report.facts
    assert "Confirmed best parameters: <code>x=sound<" in report.html and headline in report.html
    assert [row["standing"] for row in report.rows] == ["best in the search", "confirmed best"]
    assert '<a href="#trial-0">0</a></td>' in report.html and "<i>" not in report.html


def write_stopped_search(path, reports_a_loss):
    """57 of 60 trials are pruned, at steps that are chance. Only lr matters; trial 7 diverges."""
    draw, events = random.Random(0), []
    for n in range(60):
        params = {"lr": draw.random(), "useless": draw.random()}
        steps = 10 if n % 20 == 0 else draw.randint(1, 3)
        curve = [2e6 if n == 7 else 0.1 + 1 / (1 + (s + 1) * params["lr"]) for s in range(steps)]
        value = 100 - curve[-1] if reports_a_loss else curve[-1]
        outcome = complete(value) if steps == 10 else Outcome("PRUNED")
        first, *last = trial_events(n, outcome, params, steps=0)
        events += [first, *(ev.Reported(n, 0, s, y) for s, y in enumerate(curve)), *last]
    return write_log(path, events, ("maximize" if reports_a_loss else "minimize",))


@needs("sklearn")
@pytest.mark.parametrize("reports_a_loss", [False, True])
def test_pruned_trials_are_plotted_and_assessed(tmp_path, reports_a_loss):
    report = Report(write_stopped_search(tmp_path, reports_a_loss).path)
    mark = "pruned, without a value" if reports_a_loss else "pruned, at its last value"
    for title in ("Optimisation history", "lr"):
        assert len(report.traces(title)[mark]["x"]) == 57
        low, high = report.figures[title]["layout"]["yaxis"].get("range", (99, 100))
        assert high - low < 2
    bars = report.figures["Which parameters mattered"]
    assert bars["layout"]["yaxis"]["ticktext"][0] == "lr" and bars["data"][0]["x"][0] > 0.85
    assert "3 complete trials and 57 pruned" in bars["note"]
    curves = report.figures["Learning curves"]
    low, high = curves["layout"]["yaxis"]["range"]
    assert 0 < low < 0.25 and 1 < high < 1.3 and "outside the plot" in curves["note"]


@pytest.mark.parametrize(
    ("others", "shown"),
    [
        ([[2.0, 0.4]], None),
        ([[2.0, 0.4], [2.0, 2e6]], (0.1, 2.0)),
        ([[2.0, 0.4], [0.0, -2e6], [math.nan, math.inf]], (0.1, 2.0)),
        ([[2.0, 0.4], [3.0, 40.0, 0.5]], (0.1, 2.0)),
        ([[2.0, 2e6]] * 5, "log"),
    ],
)
def test_curves_that_diverge_leave_the_good_ones_readable(others, shown):
    scale = scale_for_curves([[1.5, 0.1]], others)
    assert (scale["type"] == "log") == (shown == "log")
    if isinstance(shown, tuple):
        assert scale["range"] == pytest.approx(shown, abs=0.15)
    else:
        assert "range" not in scale


def test_only_a_value_beyond_a_gap_is_left_off_its_axis():
    spread = [-(1.5**n) for n in range(30)]
    assert "range" not in scale_for_values(spread, [-1])
    assert scale_for_values([-1, -2, -3, -2e6], [-1])["range"] == pytest.approx([-3, -1], abs=0.2)
    assert "range" not in scale_for_values([1, 2, 3, 2e6], [2e6])  # the best stays in sight


@pytest.mark.parametrize("was_held", [False, True])
def test_a_discarded_attempt_leaves_no_curve_and_is_no_retry(tmp_path, was_held):
    events = [ev.AttemptStarted(0, 0, 0), ev.Reported(0, 0, 5, 9.0), ev.Logged(0, 0, 5, {"m": 9})]
    conflict = failure("conflict", "it shared `best`")
    events.append(
        ev.AttemptEnded(0, 0, complete(9) if was_held else conflict, False, held=was_held)
    )
    events += [ev.AttemptDiscarded(0, 0, conflict)] * was_held
    report = Report(write_log(tmp_path, [*events, *trial_events(0, complete(1.0), {})]).path)
    assert report.trials["0"]["curves"] == [["", [0], [0.333333]]]
    assert report.rows[0]["attempts"] == 1 and "metrics_m" not in report.rows[0]
    assert list(report.traces("Timeline")) == ["complete", "discarded and run again"]
    assert report.facts["Trials"] == "1 complete" and "traceback" not in report.trials["0"]


def test_a_report_that_is_too_large_is_cut_fairly_and_says_so(tmp_path, monkeypatch):
    events, count = [], 300
    for n in range(count):
        outcome = failure("exception", f"Error: {n}") if n % 2 else complete(float(n))
        events += trial_events(n, outcome, {"x": n / 7, "text": f"{n}" + "<" * 200}, steps=60)
    folder = write_log(tmp_path, events)
    run = folder.summary()
    for n, trial in run.trials.items():
        folder.trial(n).mkdir(parents=True)
        folder.output(n).write_text("short" if n == 100 else "<é\x01" * 3000 + f"end of {n}")
        if trial.cause:
            frames = '  File "a.py", line 1, in f\n    g()\n' * 100
            outcome = failure("exception", "", f"{frames}Error: {n}")
            append_error(folder.error(n), run, trial, outcome, "")
    most = len(page._plotly_script().encode()) + 900_000
    monkeypatch.setattr(page, "_MOST_BYTES", most)
    report = Report(tmp_path)
    assert most - 400_000 < report.size < most + 2000
    assert re.search(
        r"Left out.*texts are cut.*the last [\d,]+ characters of its output", report.html
    )
    for n in set(range(count)) - {100}:
        trial = report.trials[str(n)]
        assert trial["output"].endswith(f"end of {n}") and trial["outputIsCut"]
        assert trial["curves"][0][1][-1] == 59
        assert n % 2 == 0 or report.traceback(n).endswith(f"Error: {n}")
    assert report.trials["100"]["output"] == "short"
    assert len(report.trials["0"]["output"]) > 4000 > len(report.trials["298"]["output"])


def test_a_live_run_has_its_time_and_state_and_a_killed_one_nothing_running(lab):
    lab.write("def objective(trial):\n    meet(trial, 2)\n    until('never')")
    job = lab.start("run", "study.py", "--cpu-slots", 2, "--dir", "run")
    wait_for(lambda: len(list(lab.path.glob("here-*"))) == 2)
    lab.cli("control", "pause", "run")
    later = time.time() + 76
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        live = Report(lab.path / "run")
    assert (live.facts["State"], live.facts["Trials"]) == ("paused", "2 running")
    assert live.facts["Running time"].startswith("1m")
    assert min(live.traces("Timeline")["running"]["x"]) > 76
    job.process.kill()
    wait_for(lambda: not RunFolder(lab.path / "run").is_live())
    killed = Report(lab.path / "run")
    assert (killed.facts["State"], killed.facts["Trials"]) == ("killed", "2 interrupted")
    assert {row["cause"] for row in killed.rows} == {"interrupted"}


def test_a_timeout_shows_only_the_users_frames_and_the_space_is_recorded(lab):
    source = """
    def train():
        time.sleep(600)

    def objective(trial):
        trial.suggest_float("lr", 1e-3, 1, log=True)
        trial.suggest_categorical("kind", [int, "b"])
        train()

    optuna.create_study().optimize(objective, n_trials=1)
    """
    lab.run(source, "--cpu-slots", 1, "--trial-timeout", 3, status=1)
    assert re.findall(r" in (\S+)$", Report(lab.folder).traceback(0), re.M) == [
        "train",
        "objective",
    ]
    assert RunFolder(lab.folder).summary().space == {
        "lr": ev.Range(1e-3, 1.0, log=True),
        "kind": ev.Range(choices=("int", "b")),
    }
