"""Placement, driven by the simulator: its invariants, and what `auto` settles on."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulator import Job, Machine, Simulation, Visit

from gpusched._engine.pool_gpus import Waits
from gpusched._engine.retry import PastAttempt, next_request
from gpusched._model.devices import Usage
from gpusched._model.outcome import Outcome, failure
from gpusched._model.settings import Settings
from gpusched._placement.policy import Grant, Request

GIB = 2**30


def gib(most):
    return st.integers(1, most).map(GIB.__mul__)


any_job = st.builds(
    Job,
    steps=st.integers(1, 8),
    step_seconds=st.sampled_from([0.1, 0.6, 1.0]),
    memory=gib(3) | gib(26),
    load=st.sampled_from([0.1, 1.0]),
    start_seconds=st.sampled_from([0.05, 1.0]),
    growth=st.none() | st.tuples(st.integers(1, 6), gib(12)),
    reports=st.booleans(),
    starts=st.sampled_from([True] * 5 + [False]),
)
any_machine = st.builds(
    Machine,
    gpu_memory=st.lists(st.sampled_from([8 * GIB, 16 * GIB, 24 * GIB]), min_size=1, max_size=3),
    visits=st.lists(st.builds(Visit, st.just(0), gib(7), leaves=st.floats(1, 20)), max_size=1),
    pids_match=st.booleans(),
    tells_process_memory=st.booleans(),
)
any_settings = st.builds(
    Settings,
    per_gpu=st.sampled_from([None, 2, 5, "auto"]),
    gpu_memory=st.none() | gib(8),
    retries=st.integers(0, 1),
)


def peak_of(job):
    grows = job.growth and job.growth[0] < job.steps
    return max(job.memory, job.growth[1] if grows else 0)


def invariants(machine, options):
    def check(run):
        grants = [running.grant for together in run.running.values() for running in together]
        assert {grant.slot: grant for grant in grants} == run.allocator.held
        assert len(grants) == len(run.allocator.held) <= run.allocator.policy.slots
        idle = 0
        for index, together in enumerate(run.running.values()):
            visited = any(v.gpu == index and run.now < v.leaves + 1 for v in machine.visits)
            total = machine.gpu_memory[index]
            if len(together) > 1:
                assert sum(running.grant.memory for running in together) <= total
                assert all(len(together) <= (r.grant.most_on_gpu or 99) for r in together)
                if options.per_gpu != "auto":
                    assert len(together) <= (options.per_gpu or total // options.gpu_memory)
            idle += not together and not visited
        assert not (idle and run.unstarted), "a GPU is idle while a trial that fits it waits"

    return check


@settings(max_examples=150)
@given(any_machine, st.lists(any_job, min_size=1, max_size=20), any_settings)
def test_every_trial_ends_as_it_would_alone_and_no_place_is_overfilled_or_lost(
    machine, jobs, options
):
    run = Simulation(machine, jobs, options)
    result = run.run(invariants(machine, options), limit=5000)
    assert not run.allocator.held and not any(gpu.attempts for gpu in run.allocator.gpus.values())
    largest = max(machine.gpu_memory)
    for number, job in enumerate(jobs):
        cause = result.outcomes[number].cause
        if not job.starts:
            assert (cause, len(result.attempts[number])) == ("start-failed", options.retries + 1)
        elif peak_of(job) > largest:
            assert cause == "gpu-oom" and not result.attempts[number][-1].usage.shared
        elif peak_of(job) <= largest - sum(v.memory for v in machine.visits if v.memory <= 2 * GIB):
            assert cause is None


def test_a_trial_that_needs_the_largest_gpu_neither_starves_nor_idles_the_others():
    small = Job(10, 1.0, GIB, load=0.1)
    jobs = [small] * 6 + [Job(5, 1.0, 23 * GIB)] + [small] * 100
    ran_beside = []

    def check(run):
        if run.waiting:
            ran_beside.append(len(run.running["GPU-0"]))
        if 6 in run.result.outcomes and not check.ended:
            check.ended = run.now

    check.ended = None
    uneven = [Job(j.steps + n % 5, j.step_seconds, j.memory, j.load) for n, j in enumerate(jobs)]
    result = Simulation(Machine([8 * GIB, 24 * GIB]), uneven, Settings(per_gpu=4)).run(check)
    assert result.outcomes[6].cause is None and check.ended < 45 < result.seconds
    assert set(ran_beside) == {4}


def varied(count, **traits):
    rng = random.Random(1)
    traits = {"steps": 20, "memory": GIB, "load": 0.05} | traits
    return [Job(step_seconds=0.3 * 3 ** rng.random(), **traits) for _ in range(count)]


def auto(jobs, **machine):
    return Simulation(Machine([24 * GIB], jitter=0.05, **machine), jobs, Settings(per_gpu="auto"))


@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize(("load", "least_gain"), [(0.25, 2.5), (1.0, 0.95)])
def test_auto_packs_what_gains_and_backs_off_from_what_does_not(load, least_gain, reports):
    jobs = varied(100, load=load, friction=0.1 * load, reports=reports, start_seconds=0.2)
    alone = Simulation(Machine([24 * GIB], jitter=0.05, look_seconds=9), jobs, Settings()).run()
    assert alone.seconds / auto(jobs).run().seconds > least_gain


@pytest.mark.parametrize("steps", range(12, 40, 4))
def test_auto_gets_on_when_trials_end_in_the_middle_of_a_comparison(steps):
    rng = random.Random(steps)
    jobs = [Job(steps, 0.1 * 2 ** rng.random(), GIB, 0.25, start_seconds=0.03) for _ in range(100)]
    alone = sum(job.steps * job.step_seconds for job in jobs)
    assert alone / auto(jobs).run().seconds > 3


def test_auto_steps_down_when_the_search_drifts_to_trials_that_gain_nothing():
    run = auto(varied(20, load=0.3) + varied(200, load=1.0, friction=0.2, start_seconds=0.1))
    aims = []
    run.run(lambda run: aims.append(run.allocator.policy.aim))
    assert max(aims) >= 4 and aims[-1] == 1


@pytest.mark.parametrize(
    ("traits", "machine", "most"),
    [
        ({"memory": 7 * GIB}, {}, 3),
        ({"memory": 7 * GIB}, {"pids_match": False, "tells_process_memory": False}, 3),
        ({"memory": 7 * GIB}, {"visits": [Visit(0, 2 * GIB)], "pids_match": False}, 2),
        ({"rss": 10 * GIB}, {"host_memory": 45 * GIB}, 4),
        ({"cores": 1.0}, {"cpus": 5}, 5),
    ],
)
def test_auto_stops_at_gpu_memory_host_memory_and_cpus(traits, machine, most):
    result = auto(varied(30, **traits), **machine).run()
    assert result.most_at_once == most
    assert all(len(attempts) == 1 for attempts in result.attempts.values())


@pytest.mark.parametrize("pids_match", [True, False])
@pytest.mark.parametrize("tells", [True, False])
def test_a_job_that_arrives_gets_the_gpu_until_it_leaves(pids_match, tells):
    visit = Visit(0, 9 * GIB, arrives=20, leaves=100)
    machine = Machine([24 * GIB], visits=[visit], pids_match=pids_match, tells_process_memory=tells)
    busy_at = []
    run = Simulation(machine, varied(30, steps=10), Settings(per_gpu=2))
    run.run(lambda run: run.allocator.held and busy_at.append(run.now))
    assert (
        not [now for now in busy_at if 45 < now < 100]
        and 100 <= min(now for now in busy_at if now > 45) <= 100.5
    )


def test_running_out_in_company_costs_no_retry_and_ends_alone():
    oom, shared = failure("gpu-oom", "out"), Usage(True, 3 * GIB, neighbours=7)
    past = [PastAttempt(Grant(0), oom, shared)]
    assert next_request(5, past, Settings()) == Request(5, 6 * GIB, most_on_gpu=4)
    past.append(
        PastAttempt(Grant(0), Outcome("FAIL", cause="exception", may_lack_memory=True), shared)
    )
    assert next_request(5, past, Settings()) == Request(5, most_on_gpu=1)
    past.append(PastAttempt(Grant(0), oom, Usage()))
    assert next_request(5, past, Settings()) is None
    assert next_request(5, past, Settings(retries=1)) == Request(5, most_on_gpu=1)


def test_a_reason_stays_as_it_is_while_its_figures_change():
    waits = Waits()
    waits.refused({"GPU 0": "9 GiB"}, 0, idle=False)
    waits.granted(["GPU 1"])
    assert waits.refused({"GPU 0": "8 GiB"}, 1, idle=True) == 0
    assert waits.refused({"GPU 0": "7 GiB"}, 2, idle=True) == 1
    waits.lapse(2.5)
    assert waits.reasons == {"GPU 0": "9 GiB"}
    waits.lapse(5)
    assert waits.reasons == {}
