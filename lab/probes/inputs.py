"""What every probe gets: its options, the model and held-out text. And what all do: choose spans, score, summarise."""

import hashlib
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from data.corpus import Split, Tokens
from data.errors import UserError
from data.examples import Examples
from data.loader import IGNORE, Ids, examples
from data.tokenizer import Tokenizer
from lab.adapter import OPEN_END, Adapter
from lab.checkpoint import Stale, stale_option
from lab.cli import Parser, listing
from lab.inference.extend import METHODS, Extension
from lab.inference.scoring import BATCH_TOKENS, Floats, Window, has_shortcuts, mask_id, score
from lab.options import nearest, option, read_config
from lab.plugins import plugin_option
from lab.probes.rows import Row, Totals, bootstrap
from model import GPT
from probes import PROBES

SAMPLES = 24
PRETRAINED_SAMPLES = 4
FEW_DOCUMENTS = 8  # with fewer, windows are resampled instead
LONG_WINDOW = 8192
COUNTED = 20_000_000  # bigrams are counted in at most this many tokens
T = TypeVar("T")


@dataclass(frozen=True)
class ProbeOptions:
    probes: tuple[str, ...] = option((), "some of those listed below", group="the probes")
    lengths: tuple[int, ...] = option((), "context lengths, or a task's sizes (default: up to 16x, or 4x)", 1, 2**24)
    extend: tuple[str, ...] = option((), f"some of {', '.join(METHODS)}, as in yarn:factor=4 or rerope+logn")
    samples: int = option(0, f"long windows to score; short ones are a multiple (default: {SAMPLES})", 1, 10**6)


@dataclass(frozen=True)
class EvalOptions(ProbeOptions):
    reach: int = option(0, "the context that each target has, which decides the targets (default: the longest)", low=1)
    text: tuple[str, ...] = option(
        (), "show these texts' losses and attention; alone, it runs no probe", high=100_000, words=True
    )
    data: str = option("", "probe other text, less what the model was trained on", url=True)
    text_key: str = option("", "as in train.py")
    answer_key: str = option("", "as in train.py")
    text_encoding: str = option("", "as in train.py")
    separator: str = option("", "as in train.py")
    join: bool = option(False, "as in train.py")
    half: bool = option(False, "probe half of the text, and give the loss on the other half as `tuning`", switch=True)
    batch_size: int = option(0, "windows of the training length in one pass (default: 4,096 tokens)", low=1)
    device: str = option("auto", "cpu, cuda or mps")
    out_dir: str = option("", "the folder for the results (default: eval/ in the run folder)", path=True)
    json: bool = option(False, "print this call's rows as JSON instead of tables", switch=True)
    no_figures: bool = option(False, "draw no figures but those of inspect", switch=True)
    plugin: tuple[str, ...] = plugin_option()
    stale: Stale = stale_option()

    def __post_init__(self) -> None:
        if not all(text.strip() for text in self.text):
            raise UserError("--text needs some words.")

    @property
    def runs_probes(self) -> bool:
        return bool(self.probes or not self.text)


def list_probes() -> str:
    return listing("probes", {name: probe.title for name, probe in PROBES.items()})


def check_probes(names: Sequence[str]) -> None:
    """Refuse a probe that is not registered. Any plugins must be plugged in."""
    for name in names:
        if name not in PROBES:
            raise UserError(f"there is no probe {name!r}.{nearest(name, PROBES)} There are: {', '.join(PROBES)}")


def read_calls(config: str) -> list[dict[str, Any]]:
    """The arguments of each call of eval.py that a config file lists."""
    calls = read_config(config).get("calls")
    if not isinstance(calls, list):
        raise UserError(f"{config} has no list `calls` of eval.py's arguments. Give a run folder.")
    parser = Parser("eval", None, EvalOptions)
    parser.add_run(several=True)
    return [parser.read(shlex.split(call)) for call in calls]


@dataclass
class Spans:
    """Fixed stretches of text, each inside one document."""

    tokens: list[Tokens] = field(default_factory=list)
    documents: list[int] = field(default_factory=list)  # the number of each one's document

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Tokens, document: int) -> None:
        self.tokens.append(tokens)
        self.documents.append(document)

    @property
    def hash(self) -> str:
        return hashlib.sha256(np.concatenate(self.tokens).astype("<u4").tobytes()).hexdigest()[:12]

    def windows(self, model: GPT) -> list[Window]:
        """Each span's inputs and targets, for the model's objective."""
        return list(zip(*examples(np.stack(self.tokens), mask_id(model))))

    def inputs(self, model: GPT) -> torch.Tensor:
        """(spans, length), on the model's device."""
        inputs, _ = examples(np.stack(self.tokens), mask_id(model))
        return torch.from_numpy(inputs).to(model.device)

    def row(self, probe: str, variant: object, x: int, values: Sequence[Floats], unit: str = "nats/token") -> Row:
        """The mean of `values`, which hold the targets of each span, with its interval."""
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
    samples: int = SAMPLES  # long windows; probes on short ones take a fixed multiple
    batch_tokens: int = BATCH_TOKENS
    synthetic: bool = False  # the recall task
    training: Split | None = None  # the rest of the same text, if the model was trained on that
    trained: Sequence[Split] = ()  # all that the model is known to have been trained on
    examples: Examples | None = None  # those of a task. `lengths` then holds their sizes.
    folder: Path = Path()  # for pictures
    progress: Callable[[int], object] | None = None
    for_verdict: bool = False
    dry_run: bool = False  # every loss is 0, and only `progress` learns of the work

    @property
    def block_size(self) -> int:
        return self.model.config.block_size

    @property
    def window(self) -> int:
        """For probes inside the training length: that length, unless it is huge or the text cannot supply it."""
        if self.block_size <= min(self.reach, LONG_WINDOW) or not self.lengths:
            return min(self.block_size, LONG_WINDOW)
        return min(self.block_size, max(self.lengths))

    def spans(self, count: int, length: int, apart: int) -> Spans:
        """Up to `count` spans of `length` + 1 tokens, spread evenly over the text and ending `apart` tokens apart."""
        ends = {}  # by document
        for document, tokens in enumerate(self.documents):
            room = len(tokens) - length
            if room > 0:
                # Shifted in each document, or else the content of a window would give its position away.
                shift = document * 7919 % min(apart, room)
                ends[document] = range(len(tokens) - shift, length, -apart)
        if not ends:
            raise too_long(length, self.documents)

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
        """For a probe of far context. For a verdict, it is the very model that `length` scores at `judged_at`."""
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
        if self.dry_run and self.progress:
            self.progress(sum(len(inputs) for inputs, *_ in windows))
            return [np.zeros((targets != IGNORE).sum()) for _, targets, *_ in windows]
        return score(model or self.model, windows, self.batch_tokens, accuracy, self.progress, self.shortcuts)


def bigram_ids(tokens: Tokens) -> Ids:
    """Return one number for each token together with the one before it."""
    return tokens[..., :-1].astype(np.int64) << 32 | tokens[..., 1:].astype(np.int64)


def spread(items: Sequence[T], count: int) -> list[T]:
    """The middle one of each of `count` equal shares."""
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def longest(documents: Sequence[Tokens]) -> int:
    """The longest context that they can supply."""
    return max(map(len, documents), default=1) - 1


def typical_length(documents: Sequence[Tokens]) -> int:
    """Return the context that the documents which hold half of the text can supply."""
    lengths = np.sort([len(tokens) for tokens in documents])
    return int(lengths[np.searchsorted(lengths.cumsum(), lengths.sum() / 2)]) - 1


def too_long(length: int, documents: Sequence[Tokens]) -> UserError:
    return UserError(
        f"a context of {length:,} tokens is too long for this text: the longest that one held-out document can supply "
        f"is {longest(documents):,}. Give longer text with --data, or join short documents with --join=true."
    )


def usual_lengths(block_size: int, times: int = 16) -> list[int]:
    """Powers of two times the training length, from a sixteenth of it."""
    return sorted({max(2, block_size * 2**k // 16) for k in range(4 + times.bit_length())})


def supported(documents: Sequence[Tokens], lengths: Sequence[int], block_size: int) -> list[int]:
    """The lengths that the text can supply: from FEW_DOCUMENTS documents, if that many hold the training length."""
    supplies = sorted((len(tokens) - 1 for tokens in documents), reverse=True)
    limit = longest(documents)
    if len(supplies) >= FEW_DOCUMENTS and supplies[FEW_DOCUMENTS - 1] >= block_size:
        limit = supplies[FEW_DOCUMENTS - 1]
    return [x for x in lengths if x <= limit]


def choose_lengths(
    documents: Sequence[Tokens], usual: Sequence[int], asked: Sequence[int] = (), reach: int = 0
) -> tuple[list[int], int]:
    """The lengths to try and the reach. Asking for fewer lengths keeps the usual reach, and so the same targets."""
    fitting = [x for x in usual if x <= (reach or longest(documents))]
    lengths = sorted(asked or fitting) or [reach or usual[0]]
    if reach and lengths[-1] > reach:
        raise UserError(f"--reach must be at least the longest of --lengths, {lengths[-1]}.")
    reach = reach or max(lengths + fitting)
    if reach > longest(documents):
        raise too_long(reach, documents)
    return lengths, reach


def halves(documents: list[Tokens]) -> tuple[list[Tokens], list[Tokens]]:
    """Two parts with no text in common: alternate documents, or the halves of each where they are few."""
    if len(documents) >= 2 * FEW_DOCUMENTS:
        return documents[::2], documents[1::2]
    first = [tokens[: len(tokens) // 2] for tokens in documents]
    second = [tokens[len(tokens) // 2 :] for tokens in documents]
    return first, second
