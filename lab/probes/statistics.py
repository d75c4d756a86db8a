"""This module computes paired differences between rows, with confidence intervals over seeds and text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from lab.probes.rows import Interval, Row

ALPHA = 0.05
POWER = 0.8  # a study can show a gap if it would call it clear this often
K = TypeVar("K")


@dataclass(frozen=True)
class Difference:
    """A difference is a mean over seeds and over units of text, with the variance that each of the two adds."""

    value: float
    seeds: int
    seed_variance: float
    units: int = 1  # documents or windows; one where the rows have no totals
    text_variance: float = 0.0
    among: int = 1  # this many comparisons share the risk of a false claim

    @property
    def has_interval(self) -> bool:
        return self.seeds > 1 or self.units > 1

    @property
    def variance(self) -> float:
        return self.seed_variance + self.text_variance

    @property
    def text_share(self) -> float:
        return self.text_variance / self.variance if self.variance else 0.0

    def quantile(self, probability: float) -> float:
        """Return that quantile of the error. Each part has its own t, weighted by its variance (Cochran and Cox).

        Welch's one t is too bold with three seeds: among six equal arms, it finds a difference in up to 13% of studies.
        """
        error = math.sqrt(self.variance)
        parts = ((self.seeds, self.seed_variance), (self.units, self.text_variance))
        return sum(float(stdtrit(n - 1, probability)) * variance / error for n, variance in parts if variance)

    @property
    def margin(self) -> float:
        return self.quantile(1 - ALPHA / 2)

    @property
    def interval(self) -> Interval:
        if not self.has_interval:
            return self.value, None, None
        return self.value, self.value - self.margin, self.value + self.margin

    @property
    def threshold(self) -> float:
        return self.quantile(1 - ALPHA / self.among / 2)

    @property
    def is_clear(self) -> bool:
        """Return True if the difference passes its threshold. One seed cannot tell a difference from chance."""
        return self.seeds > 1 and abs(self.value) > self.threshold

    @property
    def smallest_gap(self) -> float:
        """Return the smallest true difference that the study would detect with 80% power."""
        return self.threshold + self.quantile(POWER)


def subtract(pairs: Sequence[tuple[Row, Row]]) -> Difference | None:
    """Return the mean of row - other, with a pair for each seed, or None unless all scored the same targets."""
    values = [row.value - other.value for row, other in pairs if row.value is not None and other.value is not None]
    targets = {row.targets for pair in pairs for row in pair}
    if len(values) < len(pairs) or len(targets) != 1:
        return None
    seeds = len(pairs)
    seed_variance = float(np.var(values, ddof=1)) / seeds if seeds > 1 else 0.0
    seeds_only = Difference(float(np.mean(values)), seeds, seed_variance)

    totals = [(row.totals, other.totals) for row, other in pairs if row.totals and other.totals]
    if len(totals) < seeds:
        return seeds_only
    counts = totals[0][0].counts
    if any(each.counts != counts for pair in totals for each in pair):  # they scored other tokens of the same windows
        return None
    sums = np.array([np.subtract(own.sums, other.sums) for own, other in totals])
    return replace(seeds_only, units=len(counts), text_variance=text_variance(sums, np.array(counts)))


def average(rows: Sequence[Row]) -> Difference | None:
    """Return the mean of the seeds' rows, as a difference from zero, or None unless all scored the same targets."""
    zeros = [replace(row, value=0, totals=row.totals and row.totals._replace(sums=[0.0])) for row in rows]
    return subtract(list(zip(rows, zeros)))


def text_variance(sums: NDArray[Any], counts: NDArray[Any]) -> float:
    """Estimate how far other text would move the mean of sums (seeds, units), by leaving out each unit in turn."""
    seeds, units = sums.shape
    if units == 1:
        return 0.0
    means = (sums.sum(1, keepdims=True) - sums) / (counts.sum() - counts)
    shifts = means - means.mean(1, keepdims=True)
    shared = np.square(shifts.mean(0))
    if seeds > 1:  # what a unit does in one seed alone is already in the variance of the seeds
        shared -= shifts.var(0, ddof=1) / seeds
    return max(0.0, (units - 1) * float(shared.mean()))


def corrected(differences: Mapping[K, Difference]) -> dict[K, Difference]:
    """Correct for the number of differences by Holm's method: each one that is clear leaves a lower bar for the rest.

    Pooling the arms' variances would have more power, but an arm that breaks is many times noisier than one that holds.
    """
    settled: dict[K, Difference] = {}
    while among := len(differences) - len(settled):
        rest = {key: replace(each, among=among) for key, each in differences.items() if key not in settled}
        clear = {key: each for key, each in rest.items() if each.is_clear}
        settled |= clear or rest  # once none passes, the rest keep this bar
    return {key: settled[key] for key in differences}
