"""A file's bytes, decompressed. The content shows the compression, since a name may be wrong."""

import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyzstd

from data.errors import UserError

COMPRESSED = (".gz", ".xz", ".bz2", ".zst", ".zstd")
ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or the skippable one of pzstd
ZSTD_WINDOW_LOG = 31  # large dumps are made with zstd --long=31, which the library refuses by default
MAX_EXPANSION = 200  # prose expands 3 to 5 times, and logs some 30 times
UNCHECKED_BYTES = 32_000_000  # a file may expand to this much, however small it is


def read_bytes(path: Path, block_size: int) -> Iterator[bytes]:
    with path.open("rb") as raw:
        file = _decompressed(raw)
        expanded = 0
        try:
            while block := file.read(block_size):
                expanded += len(block)
                check_expansion(path, raw.tell(), expanded)
                yield block
        except (EOFError, OSError, lzma.LZMAError, zlib.error, pyzstd.ZstdError) as error:
            raise UserError(f"{path} is damaged or cut short ({error}): get a whole copy") from None


def check_expansion(path: Path, packed: int, expanded: int) -> None:
    """Stop a small file before it fills the disk."""
    if expanded <= UNCHECKED_BYTES:
        return
    setting = os.environ.get("NANOPOS_MAX_EXPANSION") or str(MAX_EXPANSION)
    try:
        limit = float(setting)
    except ValueError:
        raise UserError(f"NANOPOS_MAX_EXPANSION={setting} is not a number: give a ratio such as 2000, or inf") from None
    if expanded > limit * packed:
        raise UserError(
            f"{path} expands to more than {limit:g} times its size, which ordinary text does not, and could fill "
            "the disk. To allow it, set NANOPOS_MAX_EXPANSION to a higher ratio, or to inf"
        )


def is_zstd(path: Path) -> bool:
    with path.open("rb") as raw:
        return bool(ZSTD_MAGIC.match(raw.read(4)))


def _decompressed(raw: io.BufferedReader) -> io.BufferedIOBase:
    # Not xopen: it trusts a file's name, which may be wrong, and takes any text that starts with "BZh" for bzip2.
    magic = raw.peek(10)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.open(raw)
    if re.match(rb"BZh\d(1AY&SY|\x17rE8P\x90)", magic):  # the header, then a first block or the end of the stream
        return bz2.open(raw)
    if ZSTD_MAGIC.match(magic):
        return pyzstd.ZstdFile(raw, level_or_option={pyzstd.DParameter.windowLogMax: ZSTD_WINDOW_LOG})
    return raw
