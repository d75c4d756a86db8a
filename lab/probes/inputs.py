"""Every built-in probe gets a ProbeInput, which holds a model and held-out text, and chooses spans to score."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from data.corpus import Split, Tokens
from data.errors import UserError
from data.examples import IGNORE, Examples, Window
from data.loader import Ids, examples
from data.tokenizer import Tokenizer
from lab.adapter import OPEN_END, Adapter
from lab.inference.extend import Extension
from lab.inference.scoring import BATCH_TOKENS, Floats, has_shortcuts, mask_id, score
from lab.probes.rows import Row, Totals, bootstrap
from model import GPT

SAMPLES = 24
FEW_DOCUMENTS = 8  # with fewer than this, an interval is over windows and not over documents
LONG_WINDOW = 8192
COUNTED = 20_000_000  # bigrams are counted in at most this many tokens
T = TypeVar("T")


@dataclass
class Spans:
    """Spans are fixed stretches of text, each inside one document."""

    tokens: list[Tokens] = field(default_factory=list)
    documents: list[int] = field(default_factory=list)  # this holds the index of each span's document

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Tokens, document: int) -> None:
        self.tokens.append(tokens)
        self.documents.append(document)

    @property
    def hash(self) -> str:
        return hashlib.sha256(np.concatenate(self.tokens).astype("<u4").tobytes()).hexdigest()[:12]

    def windows(self, model: GPT) -> list[Window]:
        """Return each span's inputs and targets, for the model's objective."""
        return list(zip(*examples(np.stack(self.tokens), mask_id(model))))

    def inputs(self, model: GPT) -> torch.Tensor:
        """Return the inputs (spans, length), on the model's device."""
        inputs, _ = examples(np.stack(self.tokens), mask_id(model))
        return torch.from_numpy(inputs).to(model.device)

    def row(self, probe: str, variant: object, x: int, values: Sequence[Floats], unit: str = "nats/token") -> Row:
        """Return a row with the mean of `values` and its interval. `values` has an array for each span."""
        by_document = len(set(self.documents)) >= FEW_DOCUMENTS
        units = np.array(self.documents if by_document else range(len(self)))
        sums = np.bincount(units, [span_values.sum() for span_values in values])
        counts = np.bincount(units, [len(span_values) for span_values in values])
        if not counts.any():
            return Row(probe, str(variant), x, note="no targets")
        if not np.isfinite(sums).all():
            return Row(probe, str(variant), x, note="the result is not finite")

        used = counts > 0
        totals = Totals(sums[used].tolist(), counts[used].astype(int).tolist())
        value, low, high = bootstrap(sums[used], counts[used])
        over = "documents" if by_document else "windows"
        note = ""
        if low is None or high is None:
            note = "the text holds one window, which gives no interval"
        elif unit in ("share", "accuracy"):
            # At 0% or 100% every resampling is the same, so the bound is Clopper and Pearson's.
            unseen = 1 - 0.025 ** (1 / len(totals.sums))
            low = 1 - unseen if value == 1 else max(low, 0.0)
            high = unseen if value == 0 else min(high, 1.0)
        return Row(probe, str(variant), x, value, low, high, int(used.sum()), unit, note, self.hash, over, totals)


@dataclass
class ProbeInput:
    model: GPT
    tokenizer: Tokenizer
    documents: list[Tokens] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # the context lengths to try
    reach: int = 0  # every target of the length probes has this much context; it decides which targets they are
    extensions: list[Extension] = field(default_factory=lambda: [Extension()])
    samples: int = SAMPLES  # the number of long windows; a probe on short windows takes a fixed multiple
    batch_tokens: int = BATCH_TOKENS
    synthetic: bool = False  # True if the text is the synthetic recall task
    training: Split | None = None  # this is the training set, if the documents are its validation set
    trained: Sequence[Split] = ()  # the model is known to have been trained on these texts
    examples: Examples | None = None  # with a task's examples, `lengths` holds their sizes
    folder: Path = Path()  # pictures are saved here
    progress: Callable[[int], object] | None = None
    for_verdict: bool = False  # `far_model` explains this

    @property
    def block_size(self) -> int:
        return self.model.config.block_size

    @property
    def window(self) -> int:
        """Return the length for probes within the training length: that itself, unless it is too long to score."""
        if self.block_size <= min(self.reach, LONG_WINDOW) or not self.lengths:
            return min(self.block_size, LONG_WINDOW)
        return min(self.block_size, max(self.lengths))

    def spans(self, count: int, length: int, apart: int) -> Spans:
        """Choose up to `count` spans of `length` + 1 tokens, spread evenly, whose ends are `apart` or more apart."""
        refuse_short_text(self.documents, length)
        ends = {}  # the places where a span may end, in each document
        for document, tokens in enumerate(self.documents):
            room = len(tokens) - length
            if room > 0:
                # Each document has its own shift, or else the content of a window would give its position away.
                shift = document * 7919 % min(apart, room)
                ends[document] = range(len(tokens) - shift, length, -apart)

        picked = spread([(document, end) for document in ends for end in ends[document]], count)
        is_lopsided = len({document for document, _ in picked}) < min(FEW_DOCUMENTS, len(ends), count)
        if is_lopsided:  # a few long documents hold most of the text, so give all an equal share
            share = math.ceil(count / len(ends))
            picked = spread([(document, end) for document in ends for end in spread(ends[document], share)], count)
        spans = Spans()
        for document, end in picked:
            spans.add(self.documents[document][end - length - 1 : end], document)
        return spans

    def far_model(self, extension: Extension, context: int, judged_at: int) -> GPT:
        """Return the model under the extension method, for `recall` and `hits`.

        These two probes usually take a larger factor than `length` does. A verdict must be about one model, so for that
        they take the model that `length` scores at a context of `judged_at`.
        """
        if self.for_verdict:
            return extension.apply(self.model, max(context, judged_at))
        return extension.with_room(context, self.block_size).apply(self.model, context)

    @cached_property
    def bigrams(self) -> Ids:
        """Return the sorted bigrams of the training text, or of the probed text if the model was trained on another."""
        return np.sort(bigram_ids(self.training.tokens[:COUNTED] if self.training else np.concatenate(self.documents)))

    def count(self, bigrams: Ids) -> Ids:
        return self.bigrams.searchsorted(bigrams, "right") - self.bigrams.searchsorted(bigrams, "left")

    @cached_property
    def shortcuts(self) -> bool:
        return has_shortcuts(self.model)

    def score(
        self, windows: Sequence[Window], model: GPT | None = None, accuracy: bool = False, whole: bool = False
    ) -> list[Floats]:
        """Return the losses of each window's targets. Unless they are `whole`, windows are cut from running text."""
        if isinstance(self.model, Adapter) and (mask := mask_id(self.model)) and not whole:
            windows = [
                (np.append(ids, [mask] * OPEN_END), np.append(targets, [IGNORE] * OPEN_END)) for ids, targets in windows
            ]
        return score(model or self.model, windows, self.batch_tokens, accuracy, self.progress, self.shortcuts)


def bigram_ids(tokens: Tokens) -> Ids:
    """Return one number for each token together with the one before it."""
    return tokens[..., :-1].astype(np.int64) << 32 | tokens[..., 1:].astype(np.int64)


def spread(items: Sequence[T], count: int) -> list[T]:
    """Divide the items into `count` equal shares, and return the middle item of each."""
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def longest(documents: Sequence[Tokens]) -> int:
    """Return the longest context that any of the documents can supply."""
    return max(map(len, documents), default=1) - 1


def typical_length(documents: Sequence[Tokens]) -> int:
    """Return the context that the documents which hold half of the text can supply."""
    lengths = np.sort([len(tokens) for tokens in documents])
    return int(lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)]) - 1


def refuse_short_text(documents: Sequence[Tokens], length: int) -> None:
    if length > longest(documents):
        raise UserError(
            f"a context of {length:,} tokens is too long for this text, whose longest held-out document can supply "
            f"{longest(documents):,}. Give longer text with --data, or join short documents with --join=true."
        )


def usual_lengths(block_sizes: Iterable[int], times: int = 16) -> list[int]:
    """Return the doublings of each training length, from a sixteenth of it up to `times` as long."""
    return sorted({max(2, size * 2**k // 16) for size in block_sizes for k in range(4 + times.bit_length())})


def longest_supported(documents: Sequence[Tokens], block_size: int) -> int:
    """Return the context that FEW_DOCUMENTS can supply. If so many do not hold the training length, one will do."""
    supplies = sorted((len(tokens) - 1 for tokens in documents), reverse=True)
    if len(supplies) >= FEW_DOCUMENTS and supplies[FEW_DOCUMENTS - 1] >= block_size:
        return supplies[FEW_DOCUMENTS - 1]
    return longest(documents)


def choose_lengths(
    texts: Sequence[Sequence[Tokens]],
    block_sizes: Collection[int],
    asked: Iterable[int] = (),
    reach: int = 0,
    times: int = 16,
) -> tuple[list[int], int]:
    """Return the context lengths and the reach, with which models of all these training lengths share their targets.

    Each of the `texts` is a list of documents. Asking for fewer lengths keeps the usual reach, and so the targets.
    """
    usual = usual_lengths(block_sizes, times)
    limit = reach or min(longest_supported(documents, max(block_sizes)) for documents in texts)
    fitting = [x for x in usual if x <= limit]
    lengths = sorted(asked or fitting) or [reach or usual[0]]
    if reach and lengths[-1] > reach:
        raise UserError(f"--reach must be at least the longest of --lengths, {lengths[-1]}.")
    reach = reach or max(lengths + fitting)
    for documents in texts:
        refuse_short_text(documents, reach)
    return lengths, reach


def halves(documents: list[Tokens]) -> tuple[list[Tokens], list[Tokens]]:
    """Split the text in two. The parts have alternate documents, or half of each where there are few."""
    if len(documents) >= 2 * FEW_DOCUMENTS:
        return documents[::2], documents[1::2]
    first = [tokens[: len(tokens) // 2] for tokens in documents]
    second = [tokens[len(tokens) // 2 :] for tokens in documents]
    return first, second
