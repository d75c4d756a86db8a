"""All documents as one temporary UTF-8 file.

Sources are parsed once. After that, splitting, sampling and encoding deal only in byte ranges of this file.
"""

import codecs
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tqdm import tqdm

from data.documents import Reader
from data.errors import NotText, UserError
from data.tokenizer import MARK, MARK_BYTE, utf8

Span = tuple[int, int]  # the byte offsets (start, end)

BLOCK = 1 << 20
SAMPLE_BYTES = 16_000_000  # the most that a BPE is trained on
SAMPLE_STRETCH = 1 << 16  # the sample is made of stretches of this many bytes
JOINED_BYTES = (4096, 65_536)  # the least and the most that joining aims at
JOINED_DOCUMENTS = 160  # between those, it aims at this many documents, which gives validation 16


class Scratch(ExitStack):
    """Temporary files in one folder, which are removed together."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def file(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile(dir=self.folder))


class Spool:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.file = scratch.file()  # each document is MARK_BYTE, then its text
        self.size = 0
        self.documents = 0
        self.starts: list[int] = []  # the starts of documents at which the split may cut
        self.joined_bytes = 0  # a document shorter than this is read as one with the next

    def add_files(self, files: list[Path], reader: Reader) -> None:
        skipped: list[NotText] = []
        with tqdm(desc="reading", unit="B", unit_scale=True, delay=1, leave=False, disable=None) as bar:
            for path in files:
                try:
                    self.add_documents(reader.documents(path), bar.update)
                except NotText as error:
                    skipped.append(error)
                    reader.notes.add(f"skipped {error.kind}", path)
        if self.documents:
            return
        if skipped:
            raise skipped[0]
        subject = f"{files[0]} is" if len(files) == 1 else f"{files[0]} and the {len(files) - 1} after it are"
        raise UserError(f"{subject} empty: found 0 tokens. Give a file with some text")

    def add_documents(self, documents: Iterable[Iterable[str]], progress: Callable[[int], object] = int) -> None:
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
        self._end_document(end)

    def copy_document(self, source: "Spool", start: int, end: int) -> None:
        written = 0
        for block in source.byte_blocks(start, end):
            written += self.file.write(block)
        self._end_document(self.size + written)

    def _end_document(self, end: int) -> None:
        start = self.size
        # Documents that are tiny next to the corpus go with their neighbours, which keeps this list short.
        min_gap = max(start // 65_536, self.joined_bytes - 1)
        if not self.starts or start - self.starts[-1] > min_gap:
            self.starts.append(start)
        self.size = end
        self.documents += 1

    def join(self) -> bool:
        """Make long documents of runs of short ones. False if there is nothing to join.

        The marks stay in the file, so that duplicates are still found one by one. The split takes whole runs.
        """
        least, most = JOINED_BYTES
        self.joined_bytes = min(max(self.size // JOINED_DOCUMENTS, least), most)
        run_starts = self.starts[:1]
        for start in self.starts:
            if start - run_starts[-1] >= self.joined_bytes:
                run_starts.append(start)
        self.starts = run_starts
        return any(end - start < self.joined_bytes and end < self.size for start, end, _ in self.whole().documents())

    def whole(self) -> "Part":
        return Part(self, [(0, self.size)])

    def byte_blocks(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, BLOCK):
            self.file.seek(offset)
            yield self.file.read(min(BLOCK, end - offset))

    def text_blocks(self, start: int, end: int) -> Iterator[str]:
        return codecs.iterdecode(self.byte_blocks(start, end), "utf-8", "surrogateescape")


@dataclass(frozen=True)
class Part:
    """Some of a spool's text, such as one side of the split."""

    spool: Spool
    spans: list[Span]

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)

    def read(self) -> Iterator[str]:
        """Blocks of text with a MARK before each document, also before one that the split has cut off."""
        for start, end in self.spans:
            blocks = self.spool.byte_blocks(start, end)
            if self.spool.joined_bytes:
                blocks = _joined(blocks, self.spool.joined_bytes)
            for index, text in enumerate(codecs.iterdecode(blocks, "utf-8", "surrogateescape")):
                if index == 0 and not text.startswith(MARK):
                    text = MARK + text
                yield text

    def documents(self) -> Iterator[tuple[int, int, int]]:
        """The start, the end and a 64-bit hash of each document, or of the piece of it that is in this part."""
        for span_start, span_end in self.spans:
            start = end = span_start
            content = hashlib.blake2b(digest_size=8)
            for block in self.spool.byte_blocks(span_start, span_end):
                continuation, *texts = block.split(MARK_BYTE)
                content.update(continuation)
                end += len(continuation)
                for text in texts:
                    if end > start:
                        yield start, end, int.from_bytes(content.digest())
                    start = end
                    end += len(MARK_BYTE) + len(text)
                    content = hashlib.blake2b(text, digest_size=8)
            if end > start:
                yield start, end, int.from_bytes(content.digest())

    def select(self, keep: Iterable[bool]) -> "Part":
        """A copy with only some of the documents. A list of their spans could outgrow memory."""
        spool = Spool(self.spool.scratch)
        spool.joined_bytes = self.spool.joined_bytes
        for (start, end, _), is_kept in zip(self.documents(), keep):
            if is_kept:
                spool.copy_document(self.spool, start, end)
        return spool.whole()

    def sample(self) -> Iterator[str]:
        """All of the text, or evenly spaced stretches of it that add up to about SAMPLE_BYTES."""
        share = SAMPLE_BYTES / max(1, self.size)
        seen = 0
        taken = 0
        for span_start, span_end in self.spans:
            for start in range(span_start, span_end, SAMPLE_STRETCH):
                end = min(start + SAMPLE_STRETCH, span_end)
                if taken <= share * seen:
                    taken += end - start
                    documents = b"".join(self.spool.byte_blocks(start, end)).split(MARK_BYTE)
                    # A stretch may begin or end inside a character, which is then left out.
                    yield MARK.join(document.decode(errors="ignore") for document in documents)
                seen += end - start


def _joined(blocks: Iterable[bytes], joined_bytes: int) -> Iterator[bytes]:
    """A line end takes the place of each mark that would end a document before `joined_bytes`."""
    length = 0  # of the document so far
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
