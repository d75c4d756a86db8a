"""The model and the held-out text under test, and what all probes do with them: draw targets, score, summarise."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from data.corpus import Tokens
from data.tokenizer import Tokenizer
from lab.cli import UserError
from lab.extend import Extension
from lab.probes.options import SAMPLES
from lab.probes.rows import Row
from lab.scoring import BATCH_TOKENS, Floats, Window, score
from lab.stats import bootstrap
from model import GPT

FEW_DOCUMENTS = 8  # with fewer, windows are resampled instead


@dataclass
class Draw:
    """Fixed spans of text, each inside one document."""

    spans: list[Tokens]
    documents: list[int]

    def row(self, probe: str, variant: object, x: int, values: Sequence[Floats], unit: str = "nats/token") -> Row:
        """The mean of `values`, which hold the targets of each span, with its interval."""
        by_document = len(set(self.documents)) >= FEW_DOCUMENTS
        units = np.array(self.documents if by_document else range(len(self.spans)))
        sums, counts = np.bincount(units, [v.sum() for v in values]), np.bincount(units, [len(v) for v in values])
        if not counts.any() or not np.isfinite(sums).all():
            return Row(probe, str(variant), x, note="the result is not finite" if counts.any() else "no targets")
        value, low, high = bootstrap(sums[counts > 0], counts[counts > 0])
        if unit in ("share", "accuracy") and low is not None and high is not None:
            low, high = max(low, 0.0), min(high, 1.0)
        row = Row(probe, str(variant), x, value, low, high, int((counts > 0).sum()), unit, targets=self.hash)
        return row if low is not None else replace(row, note="the text holds one window, which gives no interval")

    @property
    def hash(self) -> str:
        return hashlib.sha256(np.concatenate(self.spans).astype("<u4").tobytes()).hexdigest()[:12]


@dataclass
class Subject:
    model: GPT
    tokenizer: Tokenizer
    documents: list[Tokens]
    lengths: list[int]  # the contexts to try
    reach: int  # every target of the length probes has this much context; it decides which targets they are
    extensions: list[Extension] = field(default_factory=lambda: [Extension()])
    samples: int = SAMPLES  # long windows; probes on short ones take a fixed multiple
    batch_tokens: int = BATCH_TOKENS
    synthetic: bool = False  # the recall task
    progress: Callable[[int], object] | None = None

    @property
    def block_size(self) -> int:
        return self.model.config.block_size

    def draw(self, count: int, length: int, apart: int) -> Draw:
        """Up to `count` spans of `length` + 1 tokens, spread evenly over the text and ending `apart` tokens apart."""
        ends = [  # shifted in each document, or else the content of a window would give its position away
            (i, end)
            for i, text in enumerate(self.documents)
            if len(text) > length
            for end in range(len(text) - i * 7919 % min(apart, len(text) - length), length, -apart)
        ]
        if not ends:
            raise too_long(length, self.documents)
        count = min(count, len(ends))
        picked = [ends[(2 * k + 1) * len(ends) // (2 * count)] for k in range(count)]
        return Draw([self.documents[i][end - length - 1 : end] for i, end in picked], [i for i, _ in picked])

    def score(self, windows: Sequence[Window], model: GPT | None = None, hits: bool = False) -> list[Floats]:
        return score(model or self.model, windows, self.batch_tokens, hits, self.progress)

    def score_extended(self, windows: Sequence[Window], extension: Extension, hits: bool = False) -> list[Floats]:
        """For windows of one length whose targets are at their end. Raises EncodingError where not applicable."""
        model, keep = extension.apply(self.model, len(windows[0][0])), self.block_size
        return self.score(
            [(x[-keep:], y[-keep:]) for x, y in windows] if extension.name == "crop" else windows, model, hits
        )


def longest(documents: Sequence[Tokens]) -> int:
    return max(map(len, documents), default=1) - 1


def too_long(length: int, documents: Sequence[Tokens]) -> UserError:
    supply = f"the longest that one held-out document can supply is {longest(documents):,}"
    return UserError(
        f"a context of {length:,} tokens is too long for this text: {supply}. Give longer text with --data."
    )


def halves(documents: list[Tokens]) -> tuple[list[Tokens], list[Tokens]]:
    """Two parts with no text in common: alternate documents, or the halves of each where they are few."""
    if len(documents) >= 2 * FEW_DOCUMENTS:
        return documents[::2], documents[1::2]
    return [d[: len(d) // 2] for d in documents], [d[len(d) // 2 :] for d in documents]
