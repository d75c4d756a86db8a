"""Whether a model breaks past its training length, ignores far context or uses it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lab.probes.recall import ENOUGH
from lab.probes.rows import Row

BROKEN = 0.1  # nats above the loss at the training length
RULE = (
    f"A model breaks at the first context length where its loss is over {BROKEN} nats above that at the training "
    f"length. Before that, it uses far context up to x tokens while it gains {ENOUGH} nats or more both on rare "
    "bigrams that last occurred x / 2 to x tokens back (hits) and in recall at x / 2. "
    "One that does neither ignores far context."
)
Values = Mapping[int, float]  # by x, and NaN where not applicable


class Verdict(NamedTuple):
    words: str  # to follow a name; none if nothing was measured past the training length
    uses_to: int = 0


def judge(block_size: int, losses: Values, hits: Values, recall: Values) -> Verdict:
    longer = sorted(x for x in losses if x > block_size)
    if not longer or math.isnan(losses.get(block_size, math.nan)):
        return Verdict("")
    breaks_at = next((x for x in longer if not losses[x] <= losses[block_size] + BROKEN), None)

    hits = {x: gain for x, gain in hits.items() if not math.isnan(gain)}  # a text may have none at some distance
    recall = {x: gain for x, gain in recall.items() if not math.isnan(gain)}
    uses_to = 0
    x = 2 * block_size
    measured_far = x in hits or x // 2 in recall
    while x < (breaks_at or longer[-1] + 1):
        gains = [values[at] for values, at in ((hits, x), (recall, x // 2)) if at in values]
        if not gains or not all(gain >= ENOUGH for gain in gains):
            break
        uses_to = x
        x *= 2

    def tokens(count: int) -> str:
        return f"{count:,} tokens ({count / block_size:.3g}x)"

    if uses_to:
        words = f"uses far context up to {tokens(uses_to)}"
        if not (hits and recall):
            words += f", by {'hits' if hits else 'recall'} alone"
        if breaks_at:
            words += f", and breaks at {tokens(breaks_at)}"
    elif breaks_at:
        words = f"breaks at {tokens(breaks_at)}"
    elif measured_far:
        words = f"ignores far context, and does not break up to {tokens(longer[-1])}"
    else:
        words = f"does not break up to {tokens(longer[-1])}; whether it uses far context was not measured"
    return Verdict(words, uses_to)


def verdict_rows(rows: Sequence[Row], block_size: int) -> Iterator[Row]:
    """For each extension method that has run on `length`, and on `hits` or `recall`. Its value is the distance used."""

    def values(probe: str, variant: str) -> Values:
        own = [row for row in rows if (row.probe, row.variant) == (probe, variant) and row.x]
        return {row.x: math.nan if row.value is None else row.value for row in own}

    for variant in dict.fromkeys(row.variant for row in rows if row.probe in ("hits", "recall") and row.x):
        verdict = judge(block_size, values("length", variant), values("hits", variant), values("recall", variant))
        if verdict.words and not variant.startswith("crop"):
            yield Row("verdict", variant, 0, verdict.uses_to, unit="tokens", note=verdict.words)
