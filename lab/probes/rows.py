"""A probe's result: the row."""

from dataclasses import dataclass

Key = tuple[str, str, int]  # probe, variant, x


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

    @property
    def key(self) -> Key:
        return self.probe, self.variant, self.x


# For each probe: what it measures, and what its x is.
TITLES = {
    "length": ("Loss on the same targets", "context length"),
    "position": ("Loss along one long window", "position"),
    "chunked": ("Loss in disjoint windows", "window in tokens"),
    "order": ("Rise in loss when the rest of the context is reordered", "nearest words left intact"),
    "pairs": ("Real sentence preferred to one with two words exchanged", "distance between the words"),
    "recall": ("Recall of a span that occurred before", "distance in tokens"),
    "hits": ("Gain over crop on rare pairs of tokens that occurred far back", "distance up to"),
    "hits_near": ("Gain over crop on such pairs within the training length", "context length"),
    "hits_other": ("Gain over crop on all other tokens", "context length"),
    "verdict": ("What happens past the training length", ""),
    "decode": ("Error of a linear read-out of position", "layer"),
    "text": ("Loss of your own texts (lower is likelier)", "tokens"),
    "tuning": ("Loss on the half of the held-out text that no other probe reads", "window in tokens"),
    "inspect": ("Pictures of the encoding", ""),
}
