"""Running the probes on one model: the lengths and methods that each one gets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from data.corpus import Tokens
from lab.cli import UserError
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
    documents: Sequence[Tokens], usual: Sequence[int], asked: Sequence[int] | None = None, reach: int | None = None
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
