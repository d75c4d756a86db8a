"""Running the probes on one model: the lengths and methods that each one gets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from data.corpus import Tokens
from lab.probes.decode import decode
from lab.probes.length import chunked, length, position
from lab.probes.order import order, pairs
from lab.probes.recall import recall
from lab.probes.rows import Row
from lab.probes.subject import Subject, longest, too_long

MEASURES = {
    "length": length,
    "position": position,
    "chunked": chunked,
    "order": order,
    "pairs": pairs,
    "recall": recall,
    "decode": decode,
}


def choose_lengths(
    documents: Sequence[Tokens], usual: Sequence[int], asked: Sequence[int] | None = None
) -> tuple[list[int], int]:
    """The lengths to try and the reach. Asking for fewer lengths keeps the usual reach, and so the same targets."""
    fitting = [x for x in usual if x <= longest(documents)]
    lengths = sorted(asked or fitting)
    if not lengths or lengths[-1] > longest(documents):
        raise too_long(lengths[-1] if lengths else usual[0], documents)
    return lengths, max(lengths + fitting)


def usual_lengths(block_size: int, times: int = 16) -> list[int]:
    """Powers of two times the training length, from a sixteenth of it."""
    return sorted({max(2, block_size * 2**k // 16) for k in range(4 + times.bit_length())})


def run_probe(name: str, s: Subject, folder: Path) -> Iterator[Row]:
    if name == "inspect":
        from lab.probes.pictures import inspect

        device = s.model.embed.weight.device
        yield from inspect(replace(s, model=s.model.cpu()), folder)
        s.model.to(device)
    else:
        yield from MEASURES[name](s)
