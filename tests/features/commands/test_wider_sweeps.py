"""A sweep goes on in a wider space, and keeps its trials."""

import itertools
import json

import optuna
import pytest
from lab import ROOT, wait_for

from gpusched._features.commands.sweep.samplers import GridSampler

SWEEP = ("sweep", "--cpu-slots", 2, "--direction", "max", "--metric", "score")
COMMAND = ("--", "sh", "-c", 'echo "$1 $2" >> ran; echo score=$1', "sh", "{n}", "{opt}")
STORAGE = "sqlite:///study.db"


def ran(lab):
    return sorted((lab.path / "ran").read_text().splitlines())


def points(numbers, names):
    return sorted(f"{n} {name}" for n, name in itertools.product(numbers, names))


@pytest.mark.slow
def test_a_grid_that_is_resumed_wider_runs_only_its_new_points(lab):
    lab.cli(*SWEEP, "--sampler", "grid", "-p", "n=choice(1,2)", "-p", "opt=choice(b,c)", *COMMAND)
    for change, words in [
        ("opt=choice(a,b)", "has tried opt=c"),
        ("m=int(1,3)", "cannot gain or lose m"),
        ("n=uniform(1,3)", "n is continuous"),
    ]:
        assert words in lab.cli("resume", "-p", change, status=2).err
    job = lab.cli("resume", "-p", "n=int(1,3)", "-p", "opt=choice(a,b,c)", "--trials", "+2")
    assert "a new space for n, opt" in job.err and len(ran(lab)) == 6
    lab.cli("resume", "--trials", "+100")
    assert ran(lab) == points([1, 2, 3], "abc")
    trials = lab.study().trials
    assert sorted("{n} {opt}".format(**trial.params) for trial in trials) == ran(lab)
    assert all(trial.value == trial.params["n"] for trial in trials)
    assert lab.cli("replay", 0).out == f"score={trials[0].params['n']}\n"


@pytest.mark.slow
def test_a_search_that_is_typed_again_with_its_folder_goes_on(lab):
    def sweep(high, names, *options, status=0):
        space = {"parameters": {"n": {"min": high - 4, "max": high}, "opt": {"values": names}}}
        options = (*SWEEP, "--dir", "run", "--seed", 0, "--space", "-", *options, *COMMAND)
        return lab.cli(*options, stdin=json.dumps(space), status=status)

    sweep(5, ["a"], "--trials", 12)
    assert "already holds a run" in sweep(5, ["a"], "--trials", 12, status=2).err
    assert "leave --sampler" in sweep(9, ["a"], "--sampler", "random", status=2).err
    assert "Warning" not in sweep(10, ["a", "b"], "--trials", 5).err
    lab.cli("resume", "run", "--trials", "+2")
    numbers = [trial["params"]["n"] for trial in lab.trials("run")]
    assert [n > 5 for n in numbers] == [False] * 12 + [True] * 7


@pytest.mark.slow
def test_a_stored_study_goes_on_in_place_or_in_a_copy(lab):
    def sweep(numbers, names):
        stored = ("--storage", STORAGE, "--study-name", "s", "--sampler", "grid")
        space = ("-p", f"n=int({numbers})", "-p", f"opt=choice({names})")
        return lab.cli(*SWEEP, *stored, *space, *COMMAND).err

    def sizes():
        studies = optuna.get_all_study_summaries(f"sqlite:///{lab.path}/study.db")
        return {study.study_name: study.n_trials for study in studies}

    sweep("1,2", "a")
    lab.cli("resume", "-p", "n=int(1,3)")
    assert "--study-name s" in lab.cli("resume", "-p", "opt=choice(a,b)", status=2).err
    assert "tried 3 points" in sweep("1,4", "a")
    assert sizes() == {"s": 4}
    assert "goes on in s-wider" in sweep("1,4", "b,a")
    sweep("1,5", "b,a")
    assert sizes() == {"s": 4, "s-wider": 10}
    assert ran(lab) == points(range(1, 6), "ab")
    unnamed = ("--storage", STORAGE, "--trials", 1, "-p", "n=choice(1)", "-p", "opt=choice(a)")
    assert "give --study-name" in lab.cli(*SWEEP, *unnamed, *COMMAND).err


@pytest.mark.slow
def test_trials_that_were_cut_short_keep_their_points_in_a_new_file(lab):
    space = """
        method: grid
        run_cap: %d
        command: [sh, -c, 'touch here$0; until [ -e go ]; do sleep 0.02; done; echo $0 >> ran', '{n}']
        parameters: {n: {values: %s}}
    """
    (lab.path / "space.yaml").write_text(space % (3, [2, 3, 4]))
    job = lab.start("sweep", "--cpu-slots", 2, "--space", "space.yaml")
    wait_for(lambda: len(list(lab.path.glob("here*"))) == 2)
    (lab.path / "space.yaml").write_text(space % (5, [1, 2, 3, 4, 5]))
    assert "still going" in lab.cli("resume", "--space", "space.yaml", status=2).err
    job.process.kill()
    wait_for(lambda: not lab.processes())
    (lab.path / "go").touch()
    lab.cli("resume", "--space", "space.yaml")
    assert ran(lab) == list("12345")


def test_a_point_is_known_even_if_its_trial_never_drew_it():
    study = optuna.create_study(sampler=GridSampler({"x": [1, 2, 3]}))
    old = study.sampler.sample_independent
    study.ask()
    span = optuna.distributions.IntDistribution(0, 4)
    point = old(study, study.trials[0], "x", span)
    study.sampler = GridSampler({"x": [0, 1, 2, 3, 4]})
    assert study.sampler.sample_independent(study, study.trials[0], "x", span) == point
    assert sorted([point, *(study.ask().suggest_int("x", 0, 4) for _ in range(4))]) == [*range(5)]


def test_only_a_sweep_has_a_space_to_change(lab):
    folder = ROOT / "tests" / "fixtures" / "format-1" / "run"
    assert "are for a sweep" in lab.cli("resume", folder, "-p", "x=int(1,2)", status=2).err
