"""This module splits a text into a training set and a validation set. No seed is involved.

The files are parsed once, into one temporary UTF-8 file. Splitting, sampling and encoding deal in its byte ranges.
"""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import IO

from data.tokenizer import MARK, MARK_BYTE, utf8

Span = tuple[int, int]  # the byte offsets (start, end)

BLOCK = 1 << 20
SAMPLE_BYTES = 16_000_000  # the most that a BPE is trained on
SAMPLE_STRETCH = 1 << 16  # the sample is made of stretches of this many bytes
JOINED_BYTES = (4096, 65_536)  # the least and the most that joining aims at
JOINED_DOCUMENTS = 160  # between those, it aims at this many documents, which gives validation 16
# The validation set aims at a share of the text, by default VAL_SHARE, or at VAL_BYTES, whichever is less.
VAL_SHARE = 0.1
VAL_BYTES = 4_000_000
OVERSHOOT = 1.5  # it may be this many times its aim
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, no character starts with one of these


class Spool:
    """A spool holds documents in a temporary file. Each of them starts with MARK_BYTE."""

    def __init__(self, file: IO[bytes], joined_bytes: int = 0) -> None:
        self.file = file
        self.joined_bytes = joined_bytes  # a document shorter than this is read as one with the next
        self.size = 0
        self.documents = 0
        self.starts: list[int] = []  # the starts of documents at which the split may cut

    def add_document(self, blocks: Iterable[str]) -> None:
        """Append a document, unless it is blank."""
        length = self.file.write(MARK_BYTE)
        is_blank = True
        for block in blocks:
            is_blank = is_blank and not block.strip()
            length += self.file.write(utf8(block))
        if is_blank:
            self.file.seek(self.size)  # the next document overwrites it
        else:
            self.end_document(length)

    def end_document(self, length: int) -> None:
        start = self.size
        self.size += length
        self.documents += 1
        # Documents that are tiny next to the corpus go with their neighbours, which keeps the lists of spans short.
        min_gap = max(start // 65_536, self.joined_bytes - 1)
        if not self.starts or start - self.starts[-1] > min_gap:
            self.starts.append(start)

    def join(self) -> None:
        """Make long documents of runs of short ones. The marks stay in the file, and `Part.read` leaves them out."""
        least, most = JOINED_BYTES
        self.joined_bytes = min(max(self.size // JOINED_DOCUMENTS, least), most)
        run_starts = self.starts[:1]
        for start in self.starts:
            if start - run_starts[-1] >= self.joined_bytes:
                run_starts.append(start)
        self.starts = run_starts

    def whole(self) -> "Part":
        return Part(self, [(0, self.size)])

    def read(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        return self.file.read(end - start)

    def blocks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, BLOCK):
            yield self.read(offset, min(offset + BLOCK, end))


@dataclass(frozen=True)
class Part:
    """A part is some byte ranges of a spool, such as its training set."""

    spool: Spool
    spans: list[Span]

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)

    def read(self) -> Iterator[str]:
        """Yield blocks of text with a MARK before each document, also before one that the split has cut off."""
        for start, end in self.spans:
            blocks = _joined(self.spool.blocks(start, end), self.spool.joined_bytes)
            for index, text in enumerate(codecs.iterdecode(blocks, "utf-8", "surrogateescape")):
                if index == 0 and not text.startswith(MARK):
                    text = MARK + text
                yield text

    def short_documents(self) -> Iterator[bytes]:
        """Yield each document as it was before joining. Of one that is longer than any held-out text, yield the end."""
        for span in self.spans:
            unfinished = b""
            for block in self.spool.blocks(*span):
                *documents, unfinished = (unfinished[-2 * VAL_BYTES :] + block).split(MARK_BYTE)
                yield from documents
            yield unfinished

    def sample(self) -> Iterator[str]:
        """Yield all of the text, or evenly spaced stretches of about SAMPLE_BYTES in all, cut at the documents."""
        share = SAMPLE_BYTES / max(1, self.size)
        seen = 0
        taken = 0
        for span_start, span_end in self.spans:
            for start in range(span_start, span_end, SAMPLE_STRETCH):
                end = min(start + SAMPLE_STRETCH, span_end)
                if taken <= share * seen:
                    taken += end - start
                    for document in self.spool.read(start, end).split(MARK_BYTE):
                        yield document.decode(errors="ignore")  # a stretch may begin or end inside a character
                seen += end - start


def _joined(blocks: Iterable[bytes], joined_bytes: int) -> Iterator[bytes]:
    """Put a line end in place of each mark that would end a document before `joined_bytes`."""
    length = 0  # this counts the bytes of the current document
    for block in blocks:
        continuation, *texts = block.split(MARK_BYTE)
        parts = [continuation]
        length += len(continuation)
        for text in texts:
            if 0 < length < joined_bytes:
                parts.append(b"\n")
            else:
                parts.append(MARK_BYTE)
                length = 0
            parts.append(text)
            length += 1 + len(text)
        yield b"".join(parts)


def split_by_position(spool: Spool, val_share: float) -> tuple[Part, Part]:
    """Return the training and the validation text. With a share of 1, the latter is as much as may be scored."""
    held_out = val_share == 1
    if held_out and spool.size <= OVERSHOOT * VAL_BYTES:
        return Part(spool, []), spool.whole()
    share = min(val_share, VAL_BYTES / spool.size)
    target_bytes = share * spool.size

    # A document goes to validation whenever that has fallen behind its share of the text so far.
    # The choice ignores a document's length unless it is far too long, so validation has long documents too.
    train: list[Span] = []
    val: list[Span] = []
    val_bytes = 0
    for start, end in pairwise([*spool.starts, spool.size]):
        is_behind = val_bytes < share * start
        fits = val_bytes + end - start <= OVERSHOOT * target_bytes
        if is_behind and fits:
            val.append((start, end))
            val_bytes += end - start
        else:
            train.append((start, end))

    # With too few documents, or too unequal ones, the end of the longest makes up the rest.
    if val_bytes < target_bytes / 2:
        longest = max(train, key=lambda span: span[1] - span[0])
        start, end = longest
        if len(spool.starts) == 1 and share == VAL_SHARE:  # nanoGPT cuts a single text after 90% of its characters
            text = spool.read(start + 1, end).decode(errors="surrogateescape")
            cut = end - len(text[int(0.9 * len(text)) :].encode(errors="surrogateescape"))
        else:
            cut = max(start + 1, end - int(target_bytes - val_bytes) - 1)
            while cut < end and spool.read(cut, cut + 1) in CONTINUATION_BYTES:
                cut += 1
        train[train.index(longest)] = (start, cut)
        val.append((cut, end))
        val.sort()
    return Part(spool, [] if held_out else train), Part(spool, val)
