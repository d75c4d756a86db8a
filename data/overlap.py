"""This module prevents leaks: text that a model was trained on is cut from whatever is about to be scored.

That is every passage of PASSAGE tokens or more, and every whole document, that the training tokens hold.
Passages are compared by their 64-bit hashes, in one pass over the training tokens whose result is cached.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from data.corpus import HeldOut, Split, Tokens
from data.files import cache_dir, digest, replacing, waiting_for

Mask = NDArray[np.bool_]
Hashes = NDArray[np.uint64]

PASSAGE = 256
PHRASE = 32  # a shorter document inside a longer one is found by its phrases of this many tokens
EDGE = 2  # at each end of a document, this many tokens can differ from those that it has inside a longer text
SCRAP = 16  # where a cut leaves fewer tokens than this in a row, they are cut too
BLOCK = 1 << 16  # the training tokens are read this many at a time
BASE = 0x9E3779B97F4A7C15  # this is the base of the polynomial hash


def without_training_text(text: HeldOut, trained: Iterable[Split]) -> HeldOut:
    """Cut what any of the training texts holds. What remains of a document on each side of a cut is a document."""
    is_cut = shared_tokens(text.tokens, trained)
    if not is_cut.any():
        return text
    kept = [np.empty(0, text.tokens.dtype)]
    for start, stop in np.flatnonzero(np.diff(is_cut, prepend=True, append=True)).reshape(-1, 2):
        pieces = HeldOut(text.tokens[start:stop], text.eot).documents()
        ends_at_a_cut = stop < len(text) and text.eot not in text.tokens[stop - 1 : stop + 1]
        if ends_at_a_cut and len(pieces[-1]) < SCRAP:
            pieces.pop()
        if pieces and pieces[0][0] != text.eot:  # it begins at a cut
            rest = pieces.pop(0)
            if len(rest) >= SCRAP:
                kept.append(np.insert(rest, 0, text.eot))
        kept += pieces
    tokens = np.concatenate(kept)
    kept_share = (1 - text.cut_share) * len(tokens) / len(text)
    return HeldOut(tokens, text.eot, 1 - kept_share)


def trained_on(documents: list[Tokens], train: Split) -> list[bool]:
    """Tell for each document whether the training tokens hold it, which means nine tenths of it or more."""
    texts = [[train.eot, *document[document != train.eot]] for document in map(np.asarray, documents)]
    is_shared = shared_tokens(np.array([token for text in texts for token in text], train.dtype), [train])
    ends = np.cumsum([len(text) for text in texts], dtype=int)
    return [bool(part.mean() >= 0.9) for part in np.split(is_shared, ends)[:-1]]


def shared_tokens(tokens: Tokens, trained: Iterable[Split]) -> Mask:
    """Mark the tokens that lie in a passage or a document of any of the training texts."""
    is_shared = np.zeros(len(tokens), bool)
    content = hashlib.sha256(tokens.astype("<u4").tobytes()).hexdigest()
    for train in trained:
        memo = cache_dir() / "overlap" / digest([str(train.path), content])  # that path is named after its content
        if not memo.exists():
            found = find_shared(tokens, train)
            is_shared |= found
            with suppress(OSError), waiting_for(memo.parent), replacing(memo) as file:  # the cache may be read-only
                file.write(np.packbits(found).tobytes())
        else:
            is_shared |= np.unpackbits(np.fromfile(memo, np.uint8), count=len(tokens)).astype(bool)
    return is_shared


def find_shared(tokens: Tokens, train: Split) -> Mask:
    starts, stops = document_bounds(tokens, train.eot)
    is_long = stops - starts >= PASSAGE
    fits_its_document = covered(len(tokens), starts[is_long], stops[is_long] - PASSAGE + 1)
    passage_starts = np.flatnonzero(windows_in(train, tokens, PASSAGE))
    passage_starts = passage_starts[fits_its_document[passage_starts]]
    is_shared = covered(len(tokens), passage_starts, passage_starts + PASSAGE)

    is_whole = documents_in(train, tokens) & (stops > starts)
    is_short = (stops - starts >= PHRASE + 2 * EDGE) & (stops - starts < PASSAGE + 2 * EDGE)
    if is_short.any():
        has_phrase = windows_in(train, tokens, PHRASE)
        for i in np.flatnonzero(is_short):
            is_whole[i] |= has_phrase[starts[i] + EDGE : stops[i] - EDGE - PHRASE + 1].all()
    return is_shared | covered(len(tokens), np.maximum(starts[is_whole] - 1, 0), stops[is_whole])


def covered(length: int, starts: NDArray[np.intp], stops: NDArray[np.intp]) -> Mask:
    """Mark the places that lie between any start and its stop."""
    opened = np.bincount(starts, minlength=length + 1) - np.bincount(stops, minlength=length + 1)
    return opened.cumsum()[:-1] > 0


def windows_in(train: Split, tokens: Tokens, width: int) -> Mask:
    """Tell for each place in the tokens whether the `width` tokens from there on occur in the training text."""
    hasher = Hasher(max(len(tokens), BLOCK + 2 * PASSAGE))
    return are_among(hasher.windows(tokens, width), (hasher.windows(block, width) for block in blocks(train)))


def documents_in(train: Split, tokens: Tokens) -> Mask:
    """Tell for each document of the tokens whether it is a training document of under PASSAGE tokens."""
    hasher = Hasher(max(len(tokens), BLOCK + 2 * PASSAGE))

    def whole_documents(block: Tokens) -> Hashes:
        starts, stops = document_bounds(block, train.eot)
        return hasher.spans(block, starts[1:-1], stops[1:-1])  # the block's edges cut the outer two

    return are_among(hasher.spans(tokens, *document_bounds(tokens, train.eot)), map(whole_documents, blocks(train)))


def document_bounds(tokens: Tokens, eot: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return where the stretches between the eots start and stop."""
    marks = np.flatnonzero(tokens == eot)
    return np.append(0, marks + 1), np.append(marks, len(tokens))


def blocks(train: Split) -> Iterator[Tokens]:
    """Yield overlapping blocks of the training tokens, with an eot before the first token and after the last."""
    for start in range(0, len(train), BLOCK):
        block = np.array(train.tokens[start : start + BLOCK + PASSAGE + 1])
        if start + len(block) == len(train):
            block = np.insert(block, len(block), train.eot)
        yield np.insert(block, 0, train.eot) if start == 0 else block


def are_among(wanted: Hashes, seen: Iterable[Hashes]) -> Mask:
    """Tell for each wanted hash whether it is among those seen. A table of their top 24 bits rules most out."""
    distinct, places = np.unique(wanted, return_inverse=True)
    is_found = np.zeros(len(distinct), bool)
    may_be_wanted = np.zeros(1 << 24, bool)
    may_be_wanted[distinct >> 40] = True
    for hashes in seen:
        candidates = np.sort(hashes[may_be_wanted[(hashes >> 40).view(np.int64)]])
        nearest = distinct.searchsorted(candidates) % max(len(distinct), 1)
        is_found[nearest[distinct[nearest] == candidates]] = True
    return is_found[places]


class Hasher:
    """This computes polynomial hashes modulo 2^64. The hash of any stretch is a difference of two running sums."""

    def __init__(self, longest: int) -> None:
        self.powers = np.full(longest + 1, BASE, np.uint64).cumprod()
        self.inverses = np.full(longest + 1, pow(BASE, -1, 2**64), np.uint64).cumprod() * np.uint64(BASE**2 % 2**64)

    def sums(self, tokens: Tokens) -> Hashes:
        return np.insert(((tokens.astype(np.uint64) + 1) * self.powers[: len(tokens)]).cumsum(), 0, 0)

    def spans(self, tokens: Tokens, starts: NDArray[np.intp], stops: NDArray[np.intp]) -> Hashes:
        sums = self.sums(tokens)
        return (sums[stops] - sums[starts]) * self.inverses[starts]

    def windows(self, tokens: Tokens, width: int) -> Hashes:
        sums = self.sums(tokens)
        return (sums[width:] - sums[:-width]) * self.inverses[: len(sums[width:])]
