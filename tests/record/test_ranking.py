import random

import pytest

from gpusched._record.ranking import Sample, interval, judge, ranked

stats = pytest.importorskip("scipy.stats")


def sample(trial, *values, **faults):
    return Sample(trial, {seed: v for seed, v in enumerate(values) if v is not None}, **faults)


def verdict(*samples, direction="minimize"):
    return judge(ranked(samples, direction), direction)


def test_intervals_and_verdicts_agree_with_scipys_tests():
    draw, kinds = random.Random(0), set()
    for _ in range(60):
        seeds, direction = draw.randint(2, 8), draw.choice(["minimize", "maximize"])
        luck = [draw.gauss(0, 5) for _ in range(seeds)]
        sets = [[mean + x + draw.gauss(0, 1) for x in luck] for mean in (0, 2, 4)]
        assert interval(sets[0]) == pytest.approx(
            stats.ttest_1samp(sets[0], 0).confidence_interval()
        )
        best, *rivals = sorted(sets, key=sum, reverse=direction == "maximize")
        is_clear = all(stats.ttest_rel(best, rival).pvalue < 0.05 for rival in rivals)
        found = verdict(*(sample(n, *v) for n, v in enumerate(sets)), direction=direction)
        assert found.winner == (sets.index(best) if is_clear else None)
        kinds.add(found.kind)
    assert kinds == {"clear winner", "too close to call"}


@pytest.mark.parametrize("seeds", [2, 3, 30, 101, 1000])
def test_the_interval_for_any_number_of_seeds(seeds):
    values = [float(n * n) for n in range(seeds)]
    assert interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize("sets", [2, 5])
def test_equal_sets_rarely_have_a_clear_winner(sets):
    draw = random.Random(1)

    def has_winner():
        samples = [sample(n, *(draw.gauss(0, 1) for _ in range(5))) for n in range(sets)]
        return verdict(*samples).winner is not None

    assert sum(has_winner() for _ in range(600)) < 600 * 0.07


@pytest.mark.parametrize(
    ("samples", "kind", "words"),
    [
        ([sample(1, 1.0), sample(2, 9.0)], "no verdict", "one seed"),
        ([sample(1, 1.0, 2.0)], "no verdict", "only one parameter set"),
        ([sample(1, 1.0, 1.0), sample(2, 9.0, 9.0)], "fixed seed", "fixes its own seed"),
        ([sample(1, 1.0, 1.0)], "fixed seed", "fixes its own seed"),
        ([sample(1, 1.0, 2.0), sample(2, 1.0, 2.0)], "too close to call", "the same values"),
        ([sample(1, 1.0, 1.0), sample(2, 9.0, 9.1)], "clear winner", "Trial 1"),
        ([sample(1, 1, 1.1, None, failed=1), sample(2, 8, 8.1, 8)], "no verdict", "not all its"),
        ([sample(1, 1, 2, infeasible=1), sample(2, 8, 9), sample(3, 9, 10)], "clear winner", "Trial 2"),
        ([sample(1, 1, 2, infeasible=1), sample(2, 8, 9, infeasible=2)], "no verdict", "constraint"),
        ([sample(1, failed=2), sample(2, 1, 2), sample(3, 8, 9)], "clear winner", "with results"),
        ([sample(1, failed=2), sample(2, 1, 2)], "no verdict", "no other set"),
        ([sample(1, failed=2), sample(2, failed=2)], "no verdict", "no repeat gave a value"),
        # Seed 0 is lucky. Paired by position, the second set would seem to be close.
        ([sample(1, 0, 50, 70), sample(2, None, 51, 71, failed=1)], "clear winner", "is 1 on"),
    ],
)  # fmt: skip
def test_what_the_repeats_can_and_cannot_tell(samples, kind, words):
    found = verdict(*samples)
    assert found.kind == kind and words in found.text
