"""All documents as one temporary UTF-8 file.

Sources are parsed once. After that, splitting, sampling and encoding deal only in byte ranges of this file.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from tqdm import tqdm

from data.documents import read_documents
from data.errors import NotText, UserError, notice
from data.tokenizer import MARK, MARK_BYTE, utf8

Span = tuple[int, int]  # the byte offsets (start, end)

BLOCK = 1 << 20
SAMPLE_BYTES = 16_000_000  # the most that a BPE is trained on
SAMPLE_STRETCH = 1 << 16  # the sample is made of stretches of this many bytes


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file  # each document is MARK_BYTE, then its text
        self.size = 0
        self.documents = 0
        self.starts: list[int] = []  # the starts of documents at which the split may cut

    def add_files(self, files: list[Path], text_key: str, text_encoding: str) -> None:
        skipped: list[NotText] = []
        with tqdm(desc="reading", unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar:
            for path in files:
                try:
                    self._add_file(read_documents(path, text_key, text_encoding), bar.update)
                except NotText as error:
                    skipped.append(error)
        if self.documents:
            if skipped:
                notice(f"skipped {len(skipped):,} file(s) that are not text; the first: {skipped[0]}")
            return
        if skipped:
            raise skipped[0]
        subject = f"{files[0]} is" if len(files) == 1 else f"{files[0]} and the {len(files) - 1} after it are"
        raise UserError(f"{subject} empty: found 0 tokens. Point --data at some text")

    def _add_file(self, documents: Iterable[Iterable[str]], progress: Callable[[int], object]) -> None:
        """A file may turn out to be binary halfway through. Then none of it stays."""
        size_before = self.size
        documents_before = self.documents
        starts_before = len(self.starts)
        try:
            for blocks in documents:
                self._add_document(blocks, progress)
        except NotText:
            self.size = size_before
            self.documents = documents_before
            del self.starts[starts_before:]
            self.file.seek(self.size)
            raise

    def _add_document(self, blocks: Iterable[str], progress: Callable[[int], object]) -> None:
        start = self.size
        end = start + self.file.write(MARK_BYTE)
        blank = True
        for block in blocks:
            blank = blank and not block.strip()
            written = self.file.write(utf8(block))
            progress(written)
            end += written
        if blank:
            self.file.seek(start)  # the next document overwrites it
            return
        # Documents that are tiny next to the corpus go with their neighbours, which keeps this list short.
        min_gap = start // 65_536
        if not self.starts or start - self.starts[-1] > min_gap:
            self.starts.append(start)
        self.size = end
        self.documents += 1

    def byte_blocks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, BLOCK):
            self.file.seek(offset)
            yield self.file.read(min(BLOCK, end - offset))

    def text_blocks(self, start: int, end: int) -> Iterator[str]:
        return codecs.iterdecode(self.byte_blocks(start, end), "utf-8", "surrogateescape")

    def read(self, spans: list[Span]) -> Iterator[str]:
        """Blocks of text with a MARK before each document, also before one that the split has cut off."""
        for start, end in spans:
            for index, text in enumerate(self.text_blocks(start, end)):
                if index == 0 and not text.startswith(MARK):
                    text = MARK + text
                yield text

    def sample(self, spans: list[Span]) -> Iterator[str]:
        """All of `spans`, or evenly spaced stretches of them that add up to about SAMPLE_BYTES."""
        total = sum(end - start for start, end in spans)
        share = SAMPLE_BYTES / max(1, total)
        seen = 0
        taken = 0
        for span_start, span_end in spans:
            for start in range(span_start, span_end, SAMPLE_STRETCH):
                end = min(start + SAMPLE_STRETCH, span_end)
                if taken <= share * seen:
                    taken += end - start
                    documents = b"".join(self.byte_blocks(start, end)).split(MARK_BYTE)
                    # A stretch may begin or end inside a character, which is then left out.
                    yield MARK.join(document.decode(errors="ignore") for document in documents)
                seen += end - start
