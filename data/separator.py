"""Cutting a stream of text into documents, none of which is ever whole in memory."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter


def split_at(blocks: Iterable[str], separator: str, with_line_ends: bool) -> Iterator[Iterable[str]]:
    """With `with_line_ends`, a separator that has a line to itself takes the line ends on both sides with it."""
    pattern = re.escape(separator)
    if with_line_ends:
        pattern = rf"\n?{pattern}\n?"
    numbered = _numbered_parts(blocks, re.compile(pattern), longest_match=len(separator) + 2)
    for _, parts in groupby(numbered, key=itemgetter(0)):
        yield (text for _, text in parts)


def _numbered_parts(blocks: Iterable[str], pattern: re.Pattern[str], longest_match: int) -> Iterator[tuple[int, str]]:
    """Each part of the text, with the number of its document."""
    number = 0
    text = ""
    for block in blocks:
        text += block
        undecided = len(text) - longest_match  # a match that starts later could go on in the next block
        start = 0
        for match in pattern.finditer(text):
            if match.start() >= undecided:
                break
            yield number, text[start : match.start()]
            number += 1
            start = match.end()
        end = max(start, undecided)
        yield number, text[start:end]
        text = text[end:]
    parts = pattern.split(text)
    if number or len(parts) > 1:
        parts[-1] = parts[-1].removesuffix("\n")  # as a separator would have, so that a last copy is still exact
    yield from enumerate(parts, start=number)
