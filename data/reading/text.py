"""This module reads a file as text: it decompresses and decodes it, drops any BOM, and makes its line ends LF."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO

from xopen import xopen

from data.errors import NotText, UserError

BLOCK = 1 << 20
LONGEST_RECORD = 32_000_000  # characters in a line of JSONL or CSV, or in a JSON array, which are parsed whole
MOST_EXPANSION = 200  # prose expands 3 to 5 times, and logs some 30 times
UNCHECKED_BYTES = 32_000_000  # the input may expand to this much, however small it is
COMPRESSED = (".gz", ".xz", ".bz2", ".zst", ".zstd")
CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # text has few of these; tabs and line ends are not among them
LFS_STUB = re.compile(rb"version https://\S+/spec/v1\s+(oid |ext-)")


def refuse_stub(path: Path) -> None:
    """Refuse the few lines of text that a clone without Git LFS has in place of a large file."""
    if path.is_file() and path.stat().st_size < 1024 and LFS_STUB.match(path.read_bytes()):
        raise UserError(f"{path} is a Git LFS stub, not the file itself: run `git lfs pull` in its repository")


def check_expansion(packed: int, expanded: int) -> None:
    """Stop a small input before it fills the disk or the memory."""
    limit = os.environ.get("NANOPOS_MAX_EXPANSION") or str(MOST_EXPANSION)
    if expanded > UNCHECKED_BYTES and not (
        re.fullmatch(r"\d+(\.\d+)?(e\d+)?|inf", limit) and expanded <= float(limit) * packed
    ):
        raise UserError(
            f"the files expand to more than {limit} times their size, which ordinary text does not, and could fill "
            "the disk. To allow it, set NANOPOS_MAX_EXPANSION to a higher number, or to inf"
        )


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open the file decompressed. xopen gets no name, and so goes by the content, since downloads are misnamed."""
    with open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb") as raw:
        try:
            yield xopen(raw, "rb", threads=0, format="zst" if path.suffix == ".zst" else None)
        except (UserError, UnicodeError):
            raise
        except Exception as error:  # each decompressor has errors of its own
            raise UserError(f"{path} is damaged or cut short ({error}): get a whole copy") from None


def is_utf8(path: Path) -> bool:
    """Return True for valid UTF-8 with more than ASCII in it, which text in another encoding almost never is."""
    decode = codecs.getincrementaldecoder("utf-8")().decode
    try:
        with open_bytes(path) as file:
            return not all([decode(block).isascii() for block in iter(lambda: file.read(BLOCK), b"")])  # noqa: C419
    except UnicodeError:
        return False


def read_text(path: Path, text_encoding: str = "auto", by_line: bool = False) -> Iterator[str]:
    """Yield the text in blocks, or in lines. `text_encoding` applies to a file that is not Unicode."""
    refuse_stub(path)
    with open_bytes(path) as file:
        head = file.read(8192)
    encoding: str = json.detect_encoding(head)  # it knows the BOMs of UTF-8, UTF-16 and UTF-32
    if encoding == "utf-8" and text_encoding != "auto" and not is_utf8(path):
        encoding = text_encoding
    start = head.decode(encoding, "replace")
    if "\0" in start or len(CONTROL.findall(start)) > 0.02 * len(start) or start.startswith("%PDF-"):
        raise NotText(
            f"{path} is a binary file, not text. Unpack an archive, and save a document as plain text, JSONL or CSV. "
            "UTF-16 without a BOM needs --text_encoding=utf-16-le"
        )

    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding)
        try:
            while part := text.readline(LONGEST_RECORD) if by_line else text.read(BLOCK):
                if "\0" in part:
                    raise UserError(f"{path} holds a zero byte, so it is binary or damaged. Remove it from the text")
                if len(part) == LONGEST_RECORD:
                    raise UserError(
                        f"{path} has a line of {LONGEST_RECORD:,} characters or more. Save it as plain text"
                    )
                yield part.replace("\ufeff", "")  # files that were joined have BOMs in the middle too
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {encoding}, or is cut short inside a character ({error}). Save it as UTF-8, or name "
                "its encoding: Western Windows text needs --text_encoding=cp1252, for example"
            ) from None


def split_at(blocks: Iterable[str], separator: str, line_end: str = r"\n?") -> Iterator[Iterable[str]]:
    """Yield the documents between separators, each in blocks.

    A separator that has a line to itself takes the line ends on both sides with it, unless `line_end` is empty.
    """
    pattern = re.compile(line_end + re.escape(separator) + line_end)
    numbered = _numbered_parts(blocks, pattern, longest_match=len(separator) + 2)
    for _, parts in groupby(numbered, key=itemgetter(0)):
        yield (text for _, text in parts)


def _numbered_parts(blocks: Iterable[str], pattern: re.Pattern[str], longest_match: int) -> Iterator[tuple[int, str]]:
    """Yield each part of the text, with the number of its document."""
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
        # A separator would have taken this line end too, so a last document that is a copy stays exact.
        parts[-1] = parts[-1].removesuffix("\n")
    yield from enumerate(parts, start=number)
