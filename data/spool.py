"""All documents as one temporary UTF-8 file, and its split into train and val.

Sources are parsed once. After that, splitting, sampling and encoding deal only in byte ranges of this file.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from data.documents import read_documents
from data.errors import NotText, UserError, notice
from data.tokenizer import MARK, utf8

Span = tuple[int, int]

BLOCK = 1 << 20
VAL_BYTES = 4_000_000  # val aims at a tenth of the text or this, whichever is less, and may overshoot by half
SAMPLE_BYTES = 16_000_000  # the most that a BPE is trained on


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file  # each document is the byte 0xFF, then its text
        self.size = self.documents = 0
        self.starts: list[int] = []  # where the split may cut

    def add_files(self, files: list[Path], text_key: str, text_encoding: str) -> None:
        from tqdm import tqdm

        skipped: list[NotText] = []
        with tqdm(desc="reading", unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar:
            for path in files:
                before = self.size, self.documents, len(self.starts)
                try:
                    for blocks in read_documents(path, text_key, text_encoding):
                        self._add(blocks, bar.update)
                except NotText as error:
                    skipped.append(error)
                    self.size, self.documents, kept = before
                    del self.starts[kept:]
                    self.file.seek(self.size)
        if skipped and not self.documents:
            raise skipped[0]
        if skipped:
            notice(f"skipped {len(skipped):,} file(s) that are not text; the first: {skipped[0]}")
        if not self.documents:
            what = f"{files[0]} is" if len(files) == 1 else f"{files[0]} and the {len(files) - 1} after it are"
            raise UserError(f"{what} empty: found 0 tokens. Point --data at some text")

    def _add(self, blocks: Iterable[str], progress: Callable[[int], object]) -> None:
        end, blank = self.size + self.file.write(b"\xff"), True
        for block in blocks:
            blank = blank and not block.strip()
            end += (written := self.file.write(utf8(block)))
            progress(written)
        if blank:
            self.file.seek(self.size)
            return
        # Documents that are tiny next to the corpus go with their neighbours, which keeps this list short.
        if not self.starts or self.size - self.starts[-1] > self.size >> 16:
            self.starts.append(self.size)
        self.size, self.documents = end, self.documents + 1

    def _bytes(self, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, BLOCK):
            self.file.seek(at)
            yield self.file.read(min(BLOCK, end - at))

    def _text(self, start: int, end: int) -> Iterator[str]:
        return codecs.iterdecode(self._bytes(start, end), "utf-8", "surrogateescape")

    def read(self, spans: list[Span]) -> Iterator[str]:
        """Blocks of text with a MARK before each document, also before one that the split has cut off."""
        for span in spans:
            for n, text in enumerate(self._text(*span)):
                yield MARK + text if n == 0 and text[0] != MARK else text

    def sample(self, spans: list[Span]) -> Iterator[str]:
        """All of `spans`, or evenly spaced stretches of them that add up to about SAMPLE_BYTES."""
        share = SAMPLE_BYTES / max(1, sum(end - start for start, end in spans))
        seen = taken = 0
        for start, end in spans:
            for at in range(start, end, 1 << 16):
                stop = min(at + (1 << 16), end)
                if taken <= share * seen:
                    taken += stop - at
                    raw = b"".join(self._bytes(at, stop))
                    yield MARK.join(part.decode(errors="ignore") for part in raw.split(b"\xff"))
                seen += stop - at

    def split(self, held_out: bool = False) -> tuple[list[Span], list[Span]]:
        """(train, val). A document goes to val whenever val has fallen behind its share of the text so far."""
        if held_out and self.size <= 1.5 * VAL_BYTES:
            return [], [(0, self.size)]
        share = min(1 if held_out else 0.1, VAL_BYTES / self.size)
        target, held = share * self.size, 0
        train: list[Span] = []
        val: list[Span] = []
        for start, end in zip(self.starts, [*self.starts[1:], self.size]):
            # The choice ignores a document's length unless it is far too long, so val has long documents too.
            if held < share * start and held + end - start <= 1.5 * target:
                val.append((start, end))
                held += end - start
            else:
                train.append((start, end))
        if held < target / 2:  # too few documents, or too unequal: the end of the longest makes up the rest
            start, end = longest = max(train, key=lambda span: span[1] - span[0])
            cut = self._cut(start, end, 0.9 if len(self.starts) == 1 and share == 0.1 else None, target - held)
            train[train.index(longest)] = start, cut
            val = sorted([*val, (cut, end)])
        return [] if held_out else train, val

    def _cut(self, start: int, end: int, fraction: float | None, tail: float) -> int:
        """The offset after `fraction` of the characters, as nanoGPT counts, or else `tail` bytes from the end."""
        if fraction is None:
            cut = max(start + 1, end - int(tail) - 1)
            ahead = next(self._bytes(cut, end))
            return cut + len(ahead) - len(ahead.lstrip(bytes(range(0x80, 0xC0))))  # not inside a character
        cut, keep = start + 1, int(fraction * sum(map(len, self._text(start + 1, end))))
        for text in self._text(start + 1, end):
            cut += len(text[:keep].encode())
            keep = max(0, keep - len(text))
        return cut
