"""The verdict says whether a model breaks past its training length, ignores far context, or uses it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lab.probes.recall import ENOUGH
from lab.probes.rows import Interval, Key, Row
from lab.probes.statistics import average, subtract

BROKEN = 0.1  # a model is broken where its loss is this many nats above that at the training length
RULE = (
    f"A model breaks at the first context length where its loss is not finite, cannot be computed, or is over {BROKEN} "
    f"nats above that at the training length. Before that, it uses far context up to x tokens while it scores {ENOUGH} "
    "or more both on rare bigrams that last occurred x / 2 to x tokens back (hits) and in the recall of a span that "
    "was planted x / 2 back. The scores are gains in loss, but recall on the synthetic task is an accuracy. "
    "A model that does neither ignores far context."
)
NO_VALUE: Interval = (math.nan, None, None)
ByX = Mapping[int, Interval]


class Verdict(NamedTuple):
    words: str  # they follow a model's name, and are empty if nothing was measured past the training length
    uses_to: int = 0
    breaks_at: int = 0


def judge(block_size: int, rises: ByX, hits: ByX, recall: ByX) -> Verdict:
    """Apply RULE. `rises` holds the rise in loss at each context past the training length, or else NO_VALUE."""
    if not rises:
        return Verdict("")
    close_calls = []

    def tokens(count: int) -> str:
        return f"{count:,} tokens ({count / block_size:.3g}x)"

    def estimate(what: str, x: int, interval: Interval, threshold: float) -> float:
        value, low, high = interval
        if low is not None and high is not None and low < threshold < high:
            close_calls.append(f"{what} at {x:,} tokens")
        return value

    breaks_at = next((x for x in sorted(rises) if not estimate("the rise in loss", x, rises[x], BROKEN) <= BROKEN), 0)
    uses_to = 0
    x = 2 * block_size
    measured_far = x in hits or x // 2 in recall
    while x < (breaks_at or max(rises) + 1):
        probes = (("hits", hits, x), ("recall", recall, x // 2))
        gains = [estimate(name, at, values[at], ENOUGH) for name, values, at in probes if at in values]
        if not gains or min(gains) < ENOUGH:
            break
        uses_to = x
        x *= 2

    if uses_to:
        words = f"uses far context up to {tokens(uses_to)}"
        if not (hits and recall):
            words += f", by {'hits' if hits else 'recall'} alone"
        if breaks_at:
            words += f", and breaks at {tokens(breaks_at)}"
    elif breaks_at:
        words = f"breaks at {tokens(breaks_at)}"
    elif measured_far:
        words = f"ignores far context, and does not break up to {tokens(max(rises))}"
    else:
        words = f"does not break up to {tokens(max(rises))}; whether it uses far context was not measured"
    if close_calls:
        words += f"; this is uncertain, since the interval spans the threshold for {' and '.join(close_calls)}"
    return Verdict(words, uses_to, breaks_at)


def verdict_of(seeds: Iterable[Mapping[Key, Row]], block_size: int, variant: str = "plain") -> Verdict:
    """Judge the mean of the seeds' rows. It breaks where a seed that has a loss at the training length has none."""
    near = "length", variant, block_size
    scored = [rows for rows in seeds if near in rows and rows[near].value is not None]
    found: dict[str, dict[int, Interval]] = defaultdict(dict)
    for key in {key for rows in scored for key in rows if key[1] == variant}:
        probe, _, x = key
        own = [rows.get(key, Row(*key)) for rows in scored]
        if probe == "length" and x > block_size:
            rise = subtract(list(zip(own, (rows[near] for rows in scored))))
            found[probe][x] = rise.interval if rise else NO_VALUE
        elif probe in ("hits", "recall") and (gain := average(own)):
            found[probe][x] = gain.interval
    return judge(block_size, found["length"], found["hits"], found["recall"])


def verdict_rows(rows: Sequence[Row], block_size: int) -> Iterator[Row]:
    """Yield a row for each method that has run on `length`, and on `hits` or `recall`. Its value is `uses_to`."""
    for variant in dict.fromkeys(row.variant for row in rows if row.probe in ("hits", "recall") and row.x):
        verdict = verdict_of([{row.key: row for row in rows}], block_size, variant)
        if verdict.words and not variant.startswith("crop"):
            yield Row("verdict", variant, 0, verdict.uses_to, unit="tokens", note=verdict.words)
