"""The intervals and verdicts of a study, against scipy and on simulated studies whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from lab.probes.rows import Row, Totals
from lab.probes.statistics import Difference, corrected, subtract

EVEN = np.full(24, 64)
UNEVEN = 64 * np.array([1] * 8 + [2] * 6 + [3] * 4 + [5, 6, 8, 12, 15, 20])  # as long files get more windows
# The spread of an arm's loss between seeds, between documents, and within one seed on one document.
NOISES = {
    "seeds": (0.01, 0.0, 0.003),
    "text": (0.002, 0.06, 0.03),
    "both": (0.01, 0.03, 0.02),
    "mostly seeds": (0.01, 0.005, 0.01),  # where Welch's t fails
    "neither alone": (0.0, 0.0, 0.02),
}


def row(losses, counts):
    totals = Totals((losses * counts).tolist(), counts.tolist())
    return Row("length", "plain", 1, float(np.average(losses, weights=counts)), totals=totals)


def study(rng, noise, counts, gaps=(0,) * 6, seeds=3, spreads=1):
    """Each other arm's difference from the first. All arms share how hard a document is, and how lucky a seed."""
    arms, units = len(gaps), len(counts)
    losses = 3 + rng.normal(0, 0.5, units) + rng.normal(0, 0.05, (seeds, 1)) + np.reshape(gaps, (arms, 1, 1))
    for spread, shape in zip(noise, [(arms, seeds, 1), (arms, 1, units), (arms, seeds, units)]):
        losses = losses + rng.normal(0, spread, shape) * np.reshape(spreads, (-1, 1, 1))
    baseline, *others = [[row(seed, counts) for seed in arm] for arm in losses]
    return list(corrected({i: subtract(list(zip(arm, baseline))) for i, arm in enumerate(others)}).values())


@pytest.mark.slow
@pytest.mark.parametrize("spreads", [1, (1, 0.3, 0.3, 1, 3, 10)], ids=["like arms", "unlike arms"])
@pytest.mark.parametrize("counts", [EVEN, UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize("noise", NOISES)
def test_six_equal_arms_seldom_differ_clearly_and_intervals_cover_the_truth(noise, counts, spreads):
    rng = np.random.default_rng(0)
    studies = [study(rng, NOISES[noise], counts, spreads=spreads) for _ in range(3000)]
    false_claims = np.mean([any(each.is_clear for each in differences) for differences in studies])
    coverage = np.mean([abs(each.value) < each.margin for differences in studies for each in differences])
    print(f"false claims {false_claims:.1%}, coverage {coverage:.1%}")
    assert false_claims < 0.065 and 0.935 < coverage < 0.98


def test_an_interval_over_seeds_alone_would_miss_the_text():
    rng = np.random.default_rng(0)
    differences = [each for _ in range(100) for each in study(rng, NOISES["text"], EVEN)]
    assert np.mean([abs(each.value) < each.margin for each in differences]) > 0.93
    assert np.mean([abs(each.value) < replace(each, text_variance=0).margin for each in differences]) < 0.75


def test_the_variance_is_split_between_seeds_and_text_as_it_was_made():
    rng = np.random.default_rng(0)
    seed, text, own = NOISES["both"]
    differences = [each for _ in range(400) for each in study(rng, NOISES["both"], EVEN)]
    assert np.mean([each.text_variance for each in differences]) == pytest.approx(2 * text**2 / 24, rel=0.07)
    of_seeds = 2 * (seed**2 + own**2 / 24) / 3
    assert np.mean([each.seed_variance for each in differences]) == pytest.approx(of_seeds, rel=0.1)


@pytest.mark.parametrize(("seeds", "noise"), [(3, "seeds"), (8, "seeds"), (5, "both")])
def test_the_smallest_gap_is_found_about_four_times_in_five(seeds, noise):
    seed, text, own = NOISES[noise]
    expected = Difference(0, seeds, 2 * (seed**2 + own**2 / 24) / seeds, 24, 2 * text**2 / 24)
    gap, rng = expected.smallest_gap, np.random.default_rng(0)
    found = [study(rng, NOISES[noise], EVEN, (0, gap), seeds)[0].is_clear for _ in range(600)]
    assert 0.72 < np.mean(found) < 0.88


def test_rows_without_totals_get_the_paired_t_interval():
    first, second = [3.1, 2.9, 3.4], [3.0, 2.7, 3.35]
    pairs = [(row(np.full(24, a), EVEN), Row("length", "plain", 1, b)) for a, b in zip(first, second)]
    difference = subtract(pairs)
    assert difference.interval[1:] == pytest.approx(tuple(stats.ttest_rel(first, second).confidence_interval()))
    assert difference.units == 1 and subtract(pairs[:1]).interval == (pytest.approx(0.1), None, None)


def test_other_targets_are_not_subtracted():
    usual = row(np.ones(24), EVEN)
    for other in (replace(usual, targets="other"), replace(usual, value=None), row(np.ones(24), UNEVEN)):
        assert subtract([(usual, usual), (usual, other)]) is None
    assert subtract([]) is None


@pytest.mark.parametrize(
    ("p_values", "clear"),
    [
        ([0.04], [True]),
        ([0.04, 0.03], [False, False]),  # though both intervals exclude zero
        ([0.04, 0.02], [True, True]),  # where Bonferroni's method would pass one
        ([0.03, 0.009, 0.5, 0.012, 0.02], [False, True, False, True, False]),
    ],
)
def test_the_correction_is_holms(p_values, clear):
    differences = {p: Difference(stats.t.isf(p / 2, 2), 3, 1.0) for p in p_values}
    assert [each.is_clear for each in corrected(differences).values()] == clear
