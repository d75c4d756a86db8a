"""A file's bytes as clean text, in blocks: decompressed, decoded, with no BOM and with \\n line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from data.errors import NotText, UserError

BLOCK = 1 << 20
COMPRESSED = (".gz", ".xz", ".bz2")
OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {  # by how the file starts, as its name may be wrong
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"BZh\d(1AY&SY|\x17rE8P\x90)": bz2.open,
}
# UTF-32 first: its little-endian BOM starts with UTF-16's.
BOMS = {"\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")}
CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # leaves out tabs, line ends, Ctrl-Z and terminal escapes


def read_bytes(path: Path) -> Iterator[bytes]:
    with path.open("rb") as raw:
        magic = raw.peek(10)
        file = next((opener(raw) for start, opener in OPENERS.items() if re.match(start, magic)), raw)
        try:
            while block := file.read(BLOCK):
                yield block
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise UserError(f"{path} is damaged or cut short ({error}): get a whole copy") from None


def _is_utf8(path: Path) -> bool:
    """Valid UTF-8 with more than ASCII in it, which text in another encoding almost never is."""
    try:
        return sum(not text.isascii() for text in codecs.iterdecode(read_bytes(path), "utf-8")) > 0
    except UnicodeDecodeError:
        return False


def _choose_encoding(path: Path, head: bytes, fallback: str) -> str:
    for bom, name in BOMS.items():
        if head.startswith(bom):
            return name
    # Asking first lets one folder mix UTF-8 files with older ones.
    if fallback != "auto" and not _is_utf8(path):
        return fallback
    # Without a BOM, UTF-16 in the Latin alphabet shows as a zero in every other byte.
    for name, low, high in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if high.count(0) > 0.8 * len(high) and low.count(0) <= 0.01 * len(low):
            return name
    return "utf-8"


def read_text(path: Path, text_encoding: str = "auto") -> Iterator[str]:
    """Eight-bit encodings cannot be told apart with certainty, so none is guessed: `text_encoding` names it."""
    blocks = read_bytes(path)
    block = next(blocks, b"")
    encoding = _choose_encoding(path, block[:8192], text_encoding)
    head = block[:8192].decode(encoding, "replace")
    if len(CONTROL.findall(head)) > 0.02 * len(head) or head.startswith("%PDF-") or head[257:263] == "ustar\0":
        raise NotText(
            f"{path} is a binary file, not text: unpack it or save it as plain text "
            "(for UTF-16 without a BOM, pass --text_encoding=utf-16-le)"
        )

    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)  # holds back a \r until it sees what follows
    line = 1
    while True:
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            line += newlines.decode(error.object[: error.start].decode(encoding, "replace"), final=True).count("\n")
            raise UserError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not valid {encoding}. Save the file "
                "as UTF-8, or name its encoding: --text_encoding=cp1252 for Western Windows text, for example"
            ) from None
        except UnicodeError as error:
            raise UserError(f"{path} is not {encoding} ({error}): name another --text_encoding") from None
        if (nul := text.find("\0")) >= 0:
            line += text.count("\n", 0, nul)
            raise NotText(f"{path}, line {line}: a zero byte, so the file is binary or damaged. Save it as plain text")
        line += text.count("\n")
        yield text.replace("\ufeff", "")  # joined files have BOMs in the middle too
        if not block:
            return
        block = next(blocks, b"")
