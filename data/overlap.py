"""Whether documents were trained on, judged by their tokens."""

import heapq
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from data.corpus import Split, Tokens

Hashes = NDArray[np.uint64]

TILE = 32  # tokens. Documents are looked for in tiles of this size; shorter ones count only as whole documents.
EDGE = 4  # where a text is cut, this many tokens can differ from those of the uncut text
MISSING_SHARE = 0.02  # of a copy's tiles
BEYOND_BOILERPLATE = 50_000  # tokens; a long licence has 35,000 bytes
LONGEST = 64  # the split cuts only a very long document, so this many are compared with the documents' starts
BLOCK = 1 << 16
FILTER_BITS = 24
MULTIPLIERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F)


def trained_on(documents: list[Tokens], train: Split) -> list[bool]:
    """For each document, whether `train` has it: whole, inside a longer one, or as far as a split left it there."""
    texts = [_without_eot(document, train) for document in documents]
    tiles = [_tile_hashes(text) for text in texts]
    found_tiles = _find_tiles(tiles, train)
    short_texts = {text.tobytes() for text in texts if 0 < len(text) < TILE}
    found_short, longest = _scan_documents(short_texts, train)

    verdicts = []
    for text, found in zip(texts, found_tiles):
        if len(text) < TILE:
            verdicts.append(text.tobytes() in found_short)
            continue
        share = found.mean()
        is_inside = share >= 1 - MISSING_SHARE
        is_mostly_inside = TILE * _longest_run(found) >= max(len(text) / 2, BEYOND_BOILERPLATE)
        was_cut = share >= 0.2 and _starts_with(text, longest, train)
        verdicts.append(bool(is_inside or is_mostly_inside or was_cut))
    return verdicts


def _longest_run(found: NDArray[np.bool_]) -> int:
    gaps = np.flatnonzero(np.concatenate([[True], ~found, [True]]))
    return int(np.diff(gaps).max()) - 1


def _without_eot(document: Tokens, train: Split) -> Tokens:
    text = np.asarray(document, train.dtype)
    return text[1:] if len(text) and text[0] == train.eot else text


def _window_hashes(tokens: Tokens) -> Hashes:
    """The hash of the TILE tokens from each position. Each step joins two windows into one of twice the width."""
    hashes = tokens.astype(np.uint64)
    for step, multiplier in enumerate(MULTIPLIERS):
        width = 1 << step
        hashes = hashes[:-width] * np.uint64(multiplier) + hashes[width:]
    return hashes


def _tile_hashes(text: Tokens) -> Hashes:
    if len(text) < TILE:
        return np.zeros(0, np.uint64)
    if len(text) >= 4 * TILE:
        text = text[EDGE:-EDGE]
    starts = np.append(np.arange(0, len(text) - TILE, TILE), len(text) - TILE)
    tiles = np.lib.stride_tricks.sliding_window_view(text, TILE)[starts]  # (tiles, TILE)
    return _window_hashes(tiles.T)[0]


def _find_tiles(tiles: list[Hashes], train: Split) -> list[NDArray[np.bool_]]:
    wanted = np.unique(np.concatenate([np.zeros(0, np.uint64), *tiles]))
    found = np.zeros(len(wanted), bool)
    # A table of the hashes' top bits rules out most windows far faster than a search would.
    shift = np.uint64(64 - FILTER_BITS)
    may_be_wanted = np.zeros(1 << FILTER_BITS, bool)
    may_be_wanted[wanted >> shift] = True
    for _, block in _blocks(train):
        hashes = _window_hashes(block)
        candidates = np.sort(hashes[may_be_wanted[(hashes >> shift).view(np.int64)]])
        places = np.searchsorted(wanted, candidates).clip(max=len(wanted) - 1)
        found[places[wanted[places] == candidates]] = True
    return [found[np.searchsorted(wanted, hashes)] for hashes in tiles]


def _scan_documents(short_texts: set[bytes], train: Split) -> tuple[set[bytes], list[tuple[int, int]]]:
    """Those of `short_texts` that are training documents, and the (length, start) of the longest documents."""
    found: set[bytes] = set()
    longest: list[tuple[int, int]] = []
    start = 0
    for offset, block in _blocks(train):
        ends = (offset + np.flatnonzero(block == train.eot)).tolist()
        if offset + len(block) == len(train):
            ends.append(len(train))
        for end in ends:
            if end < start:  # seen in the last block, which overlaps this one
                continue
            if end - start >= TILE:
                longest.append((end - start, start))
            elif (text := block[start - offset : end - offset].tobytes()) in short_texts:
                found.add(text)
            start = end + 1
        longest = heapq.nlargest(LONGEST, longest)
    return found, longest


def _starts_with(text: Tokens, spans: list[tuple[int, int]], train: Split) -> bool:
    """Whether a quarter or more of `text` is a training document: a file's first part, whose end was held out."""
    for length, start in spans:
        if len(text) / 4 <= length <= len(text) + EDGE:
            compared = length - EDGE
            if np.array_equal(text[:compared], train.tokens[start : start + compared]):
                return True
    return False


def _blocks(train: Split) -> Iterator[tuple[int, Tokens]]:
    """Blocks that overlap by TILE tokens, with their offsets. Read, not mapped, so that memory stays flat."""
    token_bytes = np.dtype(train.dtype).itemsize
    with train.path.open("rb") as file:
        for offset in range(0, len(train), BLOCK):
            file.seek(offset * token_bytes)
            yield offset, np.frombuffer(file.read((BLOCK + TILE) * token_bytes), train.dtype)
