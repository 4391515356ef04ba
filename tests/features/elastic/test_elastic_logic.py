"""Elastic width without processes: the shares, the estimates, and the policy in the simulator."""

import random
import runpy
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lab import ROOT
from simulator import Job, Machine, Simulation, Visit

from gpusched._features.elastic.estimates import Lengths, TrialTimings
from gpusched._features.elastic.saves import SavePoints
from gpusched._features.elastic.shares import (
    Part,
    Resizable,
    Scaling,
    Whole,
    Work,
    capacity,
    replan,
    water_fill,
)
from gpusched._model.settings import parse_settings
from gpusched._model.units import Width
from gpusched._record.saved_files import Stamp

GIB = 2**30
PAPER = [Work(4), Work(4), Work(12), Work(30)]


def makespan(works, shares):
    return max(work.time_on(share) for work, share in zip(works, shares, strict=True))


def test_the_papers_example():
    shares = water_fill(PAPER, 5, 2, Width(1, 5))
    assert shares == [Part(2), Part(2), Whole(1), Whole(3)]
    assert (makespan(PAPER, shares), makespan(PAPER, [Whole(1)] * 4)) == (12, 30)
    assert water_fill(PAPER, 5, 1, Width(1, 5)) == [Whole(1), Whole(1), Whole(1), Whole(2)]


def test_what_flooring_leaves_over_is_handed_out_while_it_helps():
    assert water_fill([Work(1)] * 3, 8, 1, Width(1, 4)) == [Whole(3), Whole(3), Whole(2)]
    assert water_fill([Work(1, Scaling(beta=1.4))], 8, 1, Width(1, 8)) == [Whole(3)]


widths = st.tuples(st.integers(1, 2), st.integers(1, 4)).map(lambda w: Width(w[0], w[0] + w[1]))
scalings = st.builds(Scaling, st.floats(1, 3), st.floats(1, 3))


@settings(max_examples=200)
@given(
    st.lists(st.builds(Work, st.floats(0, 1e6), scalings), max_size=12),
    st.integers(2, 16),
    st.integers(1, 4),
    widths,
)
def test_shares_are_whole_or_packed_and_never_exceed_the_pool(works, gpus, per_gpu, width):
    works = works[: capacity(gpus, per_gpu, width)]
    shares = water_fill(works, gpus, per_gpu, width)
    whole = [share.gpus for share in shares if isinstance(share, Whole)]
    parts = Counter(share.trials for share in shares if isinstance(share, Part))
    assert len(shares) == len(works)
    assert all(type(count) is int and width.least <= count <= width.most for count in whole)
    assert all(width.least == 1 and 1 < trials <= per_gpu for trials in parts)
    assert sum(whole) + sum(-(-count // trials) for trials, count in parts.items()) <= gpus


def test_a_resize_must_pay_for_its_restart():
    def plan(*trials):
        standings = {
            n: Resizable(tuple(gpus), Whole(len(gpus)), Work(seconds, Scaling(beta=1.1)), restart)
            for n, (gpus, seconds, restart) in enumerate(trials)
        }
        return replan(standings, set("abcd"), 1, Width(1, 3))

    assert plan(("a", 100, 50)) == {0: Whole(3)}
    assert plan(("a", 100, 60)) == {}
    assert plan(("ab", 100, 5), ("cd", 1000, 5)) == {0: Whole(1), 1: Whole(3)}
    assert plan(("ab", 100, 20), ("cd", 1000, 5)) == {}  # narrowing would save no GPU time
    assert plan(("ab", 100, 5), ("cd", 1000, 500)) == {}  # nobody could use it
    assert plan(("a", 50, 5), ("b", 100, 500)) == {0: Whole(3)}  # the next in line gets them


def test_a_trials_length_is_stated_or_shown_by_finished_ones():
    assert Lengths(None).last_step(3, {}) is None
    assert Lengths("epochs").last_step(3, {"epochs": 50}) == 49
    assert Lengths(10).last_step(30, {}) is None
    lengths = Lengths(None)
    lengths.learn(999, True, {"lr": 0.1, "epochs": 10})
    assert [lengths.last_step(step, {"epochs": 40}) for step in (5, 1200)] == [999, None]
    lengths.learn(1999, True, {"lr": 0.3, "epochs": 20})
    assert lengths.last_step(1200, {"epochs": 40}) == 3999
    for _ in range(5):
        lengths.learn(99, False, {"epochs": 40})
    assert [lengths.last_step(step, {"epochs": 40}) for step in (50, 100)] == [99, 3999]
    assert [lengths.latest_step(facts) for facts in ({"epochs": 40}, {})] == [3999, float("inf")]


@pytest.mark.parametrize("order", ["SR", "SSRP", "SRPL", "RS", "RSSP", "RPS", "RPSS", "RSPS"])
@pytest.mark.parametrize("every", [1, 3])
def test_a_trial_is_stopped_only_when_its_step_is_saved_and_reported(order, every):
    """S saves a file, R reports, P and L are further calls. Training takes 10 s, each of them 1."""
    files, now, stops = {}, 0.0, []
    points = SavePoints({})
    for step in range(1, 13):
        now += 10
        for place, action in enumerate(order):
            now += 1
            if action == "R":
                stop = points.at_report(dict(files), now)
            elif action != "S":
                stop = points.at_further_call(dict(files))
            elif stop := step % every == 0:
                files[place] = Stamp(now, 1, 1)
                stop = points.between_calls(files)
            stops += [(step, place)] * (stop and step > every)
    if every > 1 and order[0] == "R":  # validation might follow such a save, so the report decides
        last_call = max(place for place, action in enumerate(order) if action != "S")
        assert stops == [(step + 1, last_call) for step in range(every, 12, every)]
    else:
        assert stops == [(step, len(order) - 1) for step in range(2 * every, 13, every)]


@pytest.mark.parametrize("training", [1, 3])
def test_a_save_before_a_long_validation_is_not_taken_for_the_end_of_its_step(training):
    points, files = SavePoints({}), {}
    for step in range(8):
        if saves := step % 3 == 2:
            files = {"state": Stamp(10 * step + training, 1, 1)}
            assert not points.between_calls(files)
        assert points.at_report(files, 10 * step + 10) == saves


def simulation(gpus, jobs, width, **flags):
    options = parse_settings({}, {"gpus_per_trial": width, "total_steps": "steps", **flags})
    machine = gpus if isinstance(gpus, Machine) else Machine([24 * GIB] * gpus, look_seconds=60)
    return Simulation(machine, jobs, options)


any_job = st.builds(
    Job,
    steps=st.integers(1, 25),
    step_seconds=st.sampled_from([0.2, 1.0, 5.0]),
    memory=st.sampled_from([GIB, GIB, 14 * GIB]),
    load=st.sampled_from([0.1, 1.0]),
    start_seconds=st.sampled_from([0.05, 2.0]),
    starts=st.sampled_from([True] * 5 + [False]),
    beta=st.sampled_from([1.0, 1.2, 2.5]),
    saves_every=st.sampled_from([0, 1, 1, 3]),
    pruned_after=st.none() | st.integers(1, 9),
)
any_machine = st.builds(
    Machine,
    st.lists(st.sampled_from([24 * GIB] * 3 + [16 * GIB]), min_size=3, max_size=8),
    visits=st.lists(
        st.builds(Visit, st.just(0), st.just(7 * GIB), leaves=st.floats(1, 30)), max_size=1
    ),
    look_seconds=st.just(5.0),
)


@settings(max_examples=80)
@given(any_machine, st.lists(any_job, min_size=1, max_size=10), widths, st.sampled_from([1, 1, 3]))
def test_the_pool_is_never_exceeded_no_lease_is_lost_and_each_step_is_reported_once(
    machine, jobs, width, per_gpu
):
    per_gpu = per_gpu if width.least == 1 else 1

    def check(run):
        assert {r.grant for rs in run.running.values() for r in rs} == set(
            run.allocator.held.values()
        )
        for together in run.running.values():
            assert len(together) <= (1 if any(len(r.grant.gpus) > 1 for r in together) else per_gpu)
        for grant in run.allocator.held.values():
            assert width.least <= len(set(grant.gpus)) == len(grant.gpus) <= width.most
            assert len({run.allocator.gpus[uuid].gpu.total_memory for uuid in grant.gpus}) == 1

    run = simulation(machine, jobs, width, per_gpu=per_gpu)
    result = run.run(check, limit=5000)
    assert not run.allocator.held and not any(gpu.attempts for gpu in run.allocator.gpus.values())
    for number, job in enumerate(jobs):
        causes = [attempt.outcome.cause for attempt in result.attempts[number]]
        assert job.saves_every or "resized" not in causes
        if not job.starts:
            assert causes == ["start-failed"]
        elif "gpu-oom" not in causes:
            assert result.reports[number] == list(range(min(job.steps, job.pruned_after or 99)))


def widths_of(result):
    return [[len(attempt.grant.gpus) for attempt in past] for past in result.attempts.values()]


def test_the_papers_example_is_reached_from_measurements_alone():
    jobs = [Job(h * 10, 0.1, GIB, 0.1, start_seconds=0.01, saves_every=1) for h in (4, 4, 12, 30)]
    assert simulation(5, jobs, "1").run().seconds == pytest.approx(30, abs=0.1)
    assert simulation(5, jobs, "1-5", per_gpu=2).run().seconds < 12


def test_alpha_beta_and_the_restart_are_measured():
    job = Job(60, 1.0, GIB, load=0.65, start_seconds=3, beta=1.25, saves_every=1)
    run = simulation(2, [job, replace(job, steps=10), replace(job, steps=5)], "1-2", per_gpu=2)
    assert widths_of(run.run()) == [[1, 2], [1], [1]]
    run_timings = run.elastic.timings
    assert (run_timings.usual.alpha, run_timings.usual.beta) == pytest.approx((1.3, 1.25))
    assert [timings.restart for timings in run_timings._trials.values()] == pytest.approx([3])


def test_one_slow_step_does_not_pass_for_bad_scaling():
    timings, now = TrialTimings(), 0.0
    for width, steps in [(3, [0.4] * 5), (4, [2.0, 0.3, 0.3])]:
        timings.begin(now, resized=width == 4)
        timings.put_on(Whole(width))
        for seconds in [1.0, *steps]:
            assert width == 3 or not (timings.under_way or timings.beta)
            timings.advance((timings.step or 0) + 1, now := now + seconds)
    assert timings.under_way and timings.beta == pytest.approx(1.0)


def test_no_gpu_is_kept_for_a_trial_that_has_stopped_saving():
    once = Job(50, 20.0, GIB, saves_every=1)
    run = simulation(3, [once, Job(300, 1.0, GIB, saves_every=1), Job(200, 1.0, GIB)], "1-2")

    def stop_saving(run):
        for running in run.running["GPU-0"]:
            if running.number == 0 and run.now > 50:
                running.job = replace(once, saves_every=0)

    assert widths_of(run.run(stop_saving)) == [[1], [1, 2], [1]]


def test_few_trials_start_wide_and_one_that_wider_slows_goes_back():
    job = Job(100, 1.0, GIB, beta=3.0)
    assert widths_of(simulation(8, [job] * 3, "1-4").run()) == [[3], [3], [2]]
    jobs = [replace(job, saves_every=1), replace(job, steps=3)]
    assert widths_of(simulation(2, jobs, "1-2").run()) == [[1, 2, 1], [1]]


BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "elastic_simulated.py"))


@pytest.mark.parametrize(
    ("workload", "least"),
    [
        ("grid of model sizes, 12 trials", 1.5),
        ("grid of epochs, 12 trials", 1.5),
        ("successive halving, 27 trials", 1.5),
        ("16 like trials", 1.0),
    ],
)
def test_elastic_beats_width_1_in_simulated_time(workload, least):
    for seed in range(3):
        jobs = BENCHMARK["WORKLOADS"][workload](random.Random(seed))
        assert BENCHMARK["gain"](jobs, total_steps="steps") >= least
