"""The challenge's default comparison can tell encodings apart. This resamples its baseline's real seeds."""

from dataclasses import replace
from functools import cache
from itertools import combinations, permutations

import numpy as np
from scripts import ROOT
from test_results import L, by_document

from lab.probes.rows import Totals
from lab.probes.statistics import subtract

SCORES = [("length", L), ("length", 16 * L), ("hits", 4 * L)]


def shifted(row, gap):
    sums = np.add(row.totals.sums, gap * np.array(row.totals.counts)).tolist()
    return replace(row, value=row.value + gap, totals=Totals(sums, row.totals.counts))


@cache
def share_called_clear(score, gap):
    """Try every way to give three seeds to one arm, and three others to a second arm that is higher by the gap."""
    rows = by_document("steadiness", "rope+canon", *score)
    higher = [shifted(row, gap) for row in rows]
    seeds = range(len(rows))
    assert len(seeds) >= 8
    return np.mean(
        [
            subtract([(higher[i], rows[j]) for i, j in zip(own, others)]).is_clear
            for own in combinations(seeds, 3)
            for others in permutations(set(seeds) - set(own), 3)
        ]
    )


def test_equal_arms_are_seldom_called_different():
    assert all(share_called_clear(score, 0) <= 0.07 for score in SCORES)


def test_three_seeds_show_a_small_gap_at_the_training_length():
    assert share_called_clear(SCORES[0], 0.05) >= 0.8


def test_the_manual_gives_these_shares():
    page = (ROOT / "docs/challenge.md").read_text("utf-8")
    for gap in (0, 0.05, 0.1):
        shares = " | ".join(f"{share_called_clear(score, gap):.0%}" for score in SCORES)
        assert f"| {gap} | {shares} |" in page
