"""95% intervals: over documents or windows within one run, and over seeds between runs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

Interval = tuple[float, float | None, float | None]  # the estimate, then its bounds; one unit gives no bounds


def around(estimate: float, error: float, n: int) -> Interval:
    half = float(stdtrit(n - 1, 0.975)) * error
    return estimate, estimate - half, estimate + half


def mean_interval(values: Sequence[float]) -> Interval:
    """The t interval of a mean. Give it differences, seed by seed, for a paired comparison."""
    n = len(values)
    mean = float(np.mean(values))
    if n == 1:
        return mean, None, None
    return around(mean, float(np.std(values, ddof=1) / n**0.5), n)


def bootstrap(sums: ArrayLike, counts: ArrayLike) -> Interval:
    """The mean over all targets, with whole units resampled, since the tokens of one are not independent.

    Percentiles are too narrow with a few dozen units, so this is a t interval on the bootstrap's standard error.
    """
    sums, counts = np.asarray(sums), np.asarray(counts)
    n = len(sums)
    mean = float(sums.sum() / counts.sum())
    if n == 1:
        return mean, None, None
    picks = np.random.default_rng(0).integers(n, size=(2000, n))
    resampled_means = sums[picks].sum(1) / counts[picks].sum(1)
    return around(mean, float(resampled_means.std() * (n / (n - 1)) ** 0.5), n)
