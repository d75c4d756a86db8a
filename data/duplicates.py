"""Exact copies among documents, found by their hashes."""

from collections.abc import Iterator
from itertools import islice
from typing import IO

import numpy as np
from numpy.typing import NDArray

from data.spool import Part

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]  # one value a document
HASH_BYTES = 8
AT_ONCE = 1 << 20  # about this many hashes are in memory at a time


def find_copies(part: Part) -> Mask:
    """Which documents repeat an earlier one."""
    with part.spool.scratch.file() as file:
        for hashes in _hash_batches(part):
            file.write(hashes.tobytes())
        is_copy = np.ones(file.tell() // HASH_BYTES, bool)
        # Equal hashes have equal remainders, so each remainder can be sorted by itself.
        rounds = 1 + len(is_copy) // AT_ONCE
        for remainder in range(rounds):
            is_copy[_first_occurrences(file, rounds, remainder)] = False
    return is_copy


def find_shared(part: Part, other: Part) -> Mask:
    """Which documents of `part` are also in `other`."""
    known = np.concatenate([np.unique(hashes) for hashes in _hash_batches(other)])
    known.sort()
    masks = [np.zeros(0, bool)]
    for hashes in _hash_batches(part):
        nearest = known.take(np.searchsorted(known, hashes), mode="clip")
        masks.append(nearest == hashes)
    return np.concatenate(masks)


def _hash_batches(part: Part) -> Iterator[Hashes]:
    hashes = (content_hash for _, _, content_hash in part.documents())
    while len(batch := np.fromiter(islice(hashes, AT_ONCE), np.uint64)):
        yield batch


def _first_occurrences(file: IO[bytes], rounds: int, remainder: int) -> NDArray[np.intp]:
    """The number of the first document with each hash that leaves this remainder."""
    values = []
    numbers = []
    offset = 0
    file.seek(0)
    while raw := file.read(HASH_BYTES * AT_ONCE):
        hashes = np.frombuffer(raw, np.uint64)
        chosen = np.flatnonzero(hashes % rounds == remainder)
        distinct, first = np.unique(hashes[chosen], return_index=True)  # one document may have millions of copies
        values.append(distinct)
        numbers.append(offset + chosen[first])
        offset += len(hashes)
    _, first = np.unique(np.concatenate(values), return_index=True)
    return np.concatenate(numbers)[first]
