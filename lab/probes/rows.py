"""A probe's result: the row."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from numpy.typing import NDArray

Key = tuple[str, str, int]  # probe, variant, x


class Totals(NamedTuple):
    """For each document or window: the sum of its targets' values, and how many they are."""

    sums: NDArray[Any]
    counts: NDArray[Any]


@dataclass(frozen=True)
class Row:
    probe: str
    variant: str
    x: int
    value: float | None = None  # None where not applicable, and then `note` says why
    low: float | None = None
    high: float | None = None
    n: int = 0  # documents or windows resampled
    unit: str = "nats/token"
    note: str = ""
    targets: str = ""  # a hash: rows with the same one scored the same text

    # What the value is made of. These are neither stored nor returned.
    totals: Totals | None = field(default=None, compare=False, repr=False)  # for a paired difference
    by_token: tuple[tuple[str, float], ...] = field(default=(), compare=False, repr=False)  # a text's tokens and losses

    @property
    def key(self) -> Key:
        return self.probe, self.variant, self.x

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STORED_FIELDS}


STORED_FIELDS = [item.name for item in fields(Row) if item.compare]

# For each probe: what it measures, and what its x is.
TITLES = {
    "length": ("Loss on the same target tokens", "context length"),
    "position": ("Loss along one long window", "position"),
    "chunked": ("Loss in disjoint windows", "window in tokens"),
    "order": ("Rise in loss when the rest of the context is reordered", "nearest words left intact"),
    "pairs": ("Real sentence preferred to one with two words exchanged", "distance between the words"),
    "recall": ("Recall of a span that occurred before", "distance in tokens"),
    "hits": ("Gain over truncation on rare bigrams that occurred far back", "maximum distance in tokens"),
    "hits_near": ("Gain over truncation on rare bigrams that occurred within the training length", "context length"),
    "hits_other": ("Gain over truncation on all other tokens", "context length"),
    "verdict": ("What happens past the training length", ""),
    "decode": ("Error of a linear probe for position", "layer"),
    "text": ("Loss of your own texts (lower is likelier)", "tokens"),
    "tuning": ("Loss on the half of the held-out text that no other probe reads", "window in tokens"),
    "inspect": ("Pictures of the encoding", ""),
}
