"""What the views work out from events, on logs whose answers are known."""

import re

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpusched._model import events as ev
from gpusched._model.devices import Gpu
from gpusched._model.outcome import Outcome, failure
from gpusched._record.folder import RunFolder
from gpusched._record.summary import RunSummary
from gpusched._record.trial_summary import TrialSummary, pareto_front
from gpusched._views.feed import LiveSummary
from gpusched._views.lines import gpu_share
from gpusched._views.notebook.display import NotebookDisplay
from gpusched._views.panel import make_panel
from gpusched._views.report.devices import gantt_chart
from gpusched._views.terminal import lay_out
from gpusched._views.timeline import Timeline

DONE = Outcome("COMPLETE", (1.0,))


def started(gpus, time=100, **budget):
    own = tuple(Gpu(n, f"u{n}", total_memory=2**36, free_memory=2**35) for n in range(gpus))
    return ev.RunStarted(
        0, "s", ("minimize",), None, own, gpus, "fork", {}, "host", 1, time=time, **budget
    )


def begins(number, gpus, time, replaces=None):
    uuids = tuple(f"u{n}" for n in gpus)
    return [
        ev.TrialStarted(number, replaces, time=time),
        ev.AttemptStarted(number, 0, number, uuids, time=time),
    ]


def ends(number, time, outcome=DONE):
    return [
        ev.AttemptEnded(number, 0, outcome, True, time=time),
        ev.TrialFinished(number, outcome.state, outcome.values, outcome.cause, time=time),
    ]


def timeline_of(events, live):
    timeline = Timeline(RunSummary())
    for event in events:
        timeline.apply(event)
    timeline.catch_up(live)
    return timeline


def tracked(events):
    state = LiveSummary()
    for event in events:
        state.apply(event)
    return state


def test_a_shared_gpu_counts_once_and_one_given_back_not_at_all():
    events = [
        started(2),
        *begins(0, [0], 100),
        *begins(1, [0], 100),
        ev.GpuWithdrawn("u1", "given back", time=110),
        *ends(0, 110),
        *ends(1, 120),
        ev.RunEnded("finished", 2, time=130),
    ]
    assert gpu_share(tracked(events).run.calls) == 20 / 40


def test_time_left_follows_the_budget():
    events = [started(2, n_trials=7), *begins(0, [0], 100), *ends(0, 110)]
    events += [*begins(1, [0], 110), *begins(2, [1], 110)]
    assert tracked(events).progress(114).left == (6 + 6 + 4 * 10) / 2
    assert tracked([*events, ev.Steered(3, time=110)]).progress(114).left == 6
    assert tracked([*events, ev.Steered(7, paused=True, time=110)]).progress(114).left is None


def test_time_left_does_not_go_by_an_earlier_calls_trials():
    later = replace(started(1, time=110, n_trials=5), call=1)
    events = [started(1), *begins(0, [0], 100), *ends(0, 101), later, *begins(1, [0], 110)]
    assert tracked([*events, *ends(1, 170)]).progress(170).left == 4 * 60


def test_a_resumed_run_is_not_paused_and_its_downtime_is_not_idle_time():
    events = [
        started(1, n_trials=2),
        *begins(0, [0], 100),
        ev.Steered(2, paused=True, time=110),
        started(1, time=9000, n_trials=2, resumed=True),
        ev.TrialFinished(0, "FAIL", cause="interrupted", time=9000),
        *begins(1, [0], 9000, replaces=0),
        *ends(1, 9005),
    ]
    panel = make_panel(tracked(events), 9005)
    assert (panel.count, panel.condition, panel.failures) == ("1/2 trials", "", [])
    spans = [(s.start, s.end, s.outcome) for s in timeline_of(events, live=True).spans]
    assert spans == [(0, 10, "INTERRUPTED"), (10, 15, "COMPLETE")]


def test_each_idle_gpu_has_its_reason():
    events = [
        started(4),
        *begins(0, [0], 100),
        ev.GpuWithdrawn("u1", "it fell off the bus", time=100),
        ev.Waiting({"GPU 2": "held by pid 7"}, time=100),
        ev.Notice("Trials have 10s to end.", stopping=True, time=100),
    ]
    reasons = [row.why_idle for row in make_panel(tracked(events), 101).rows]
    assert reasons == ["", "it fell off the bus", "held by pid 7", "the run is stopping"]


def test_the_timeline_keeps_neighbours_apart_and_shows_a_wide_trial_on_each_gpu():
    events = [started(3), *begins(0, [0], 100), *begins(1, [0], 102), *ends(0, 104), *ends(1, 105)]
    events += [*begins(2, [0, 1], 105), *ends(2, 108, failure("exit", "status 1"))]
    timeline = gantt_chart(timeline_of(events, live=False))
    bars = {
        bar["name"]: list(zip(bar["base"], bar["x"], bar["y"], bar["width"], strict=True))
        for bar in timeline["data"]
    }
    assert bars == {
        "complete": [(0, 4, -0.2, 0.4), (2, 3, 0.2, 0.4)],
        "failed": [(5, 3, 0, 0.8), (5, 3, 1, 0.8)],
    }
    assert timeline["layout"]["yaxis"]["ticktext"] == ["GPU 0", "GPU 1", "GPU 2"]


@given(st.integers(1, 20), st.integers(0, 70), st.integers(1, 200), st.integers(1, 60), st.text())
def test_the_panel_fits_any_terminal(gpus, trials, width, height, message):
    events = [started(gpus, n_trials=99), *begins(99, [0], 100)]
    events += ends(99, 101, failure("exception", message))
    for number in range(trials):
        events += [*begins(number, [number % gpus], 101), ev.Reported(number, 0, 5, 0.5, time=101)]
    lines = lay_out(make_panel(tracked(events), 102), width, height)
    assert min(height, 3 + gpus) <= len(lines) <= height
    if width >= 20 and height >= 3 + gpus:  # two lines of progress, the GPUs, and the failure
        assert sum(line.plain.startswith("GPU ") for line in lines) == gpus
        assert lines[-1].plain.startswith("Failed #99")
    assert all(line.cell_len <= width and not {*"\n\r\t\x1b"} & {*line.plain} for line in lines)


@given(st.lists(st.tuples(*[st.sampled_from([0.0, 1.0, 2.0, float("inf")])] * 3), max_size=25))
def test_the_pareto_front_agrees_with_its_definition(points):
    trials = [TrialSummary(n, 0, state="COMPLETE", values=p) for n, p in enumerate(points)]

    def is_beaten(p):
        return any(q != p and q[0] <= p[0] and q[1] >= p[1] and q[2] <= p[2] for q in points)

    front = pareto_front(trials, ["minimize", "maximize", "minimize"])
    assert {t.number for t in front} == {n for n, p in enumerate(points) if not is_beaten(p)}


def test_the_notebook_colours_by_kind_and_shows_a_warning_once(tmp_path):
    shown, summary = [], LiveSummary()
    display = NotebookDisplay(RunFolder(tmp_path))
    events = [started(1), ev.Notice("Warnings are rare."), ev.Notice("It is hot.", warning=True)]
    for event in [*events, ev.RunEnded("finished", 0)]:
        summary.apply(event)
        display.take(event, summary)
        shown.append("".join(part["text/html"] for part in display.bundles(summary)))
    running, ended = shown[-2:]
    colours = {text: colour for colour, text in re.findall(r'"color:(#\w+)[^>]*>([^<]*)', running)}
    assert colours["Warnings are rare."] == "#888" != colours["Warning: It is hot."]
    assert ended.count("It is hot.") == ended.count("Warnings are rare.") == 1


def test_the_timeline_holds_a_gpu_from_when_it_is_added_until_it_is_withdrawn():
    events = [started(2), ev.GpuWithdrawn("u1", "given back", time=102)]
    events += [ev.GpuAdded(Gpu(1, "u1"), time=105), ev.Notice("Time passes.", time=107)]
    events += [started(1, time=900, resumed=True), ev.RunEnded("finished", 0, time=903)]
    timeline = timeline_of(events, live=False)
    assert timeline.held == {"u0": [[0, 10]], "u1": [[0, 2], [5, 7]]} and timeline.restarts == [7]
