"""A file's bytes as clean text, in blocks: decompressed, decoded, with no BOM and with \\n line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from data.compression import read_bytes
from data.errors import NotText, UserError

BLOCK = 1 << 20
HEAD = 8192  # this many bytes decide the encoding, and whether a file is binary
MAX_LINE = 32_000_000  # characters; a line of JSONL or CSV is parsed whole, at up to 20 bytes of memory for each
ARCHIVES = {
    "zip": re.compile(rb"PK(\x03\x04|\x05\x06)"),
    "tar": re.compile(rb"(?s).{257}ustar(\0|  \0)"),
    "7z": re.compile(rb"7z\xbc\xaf\x27\x1c"),
    "rar": re.compile(rb"Rar!\x1a\x07"),
}
# UTF-32 comes first, because its little-endian BOM starts with UTF-16's.
UNICODE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
BOM = "\ufeff"
CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # leaves out tabs, line ends, Ctrl-Z and terminal escapes


def read_text(path: Path, text_encoding: str = "auto") -> Iterator[str]:
    """Eight-bit encodings cannot be told apart with certainty, so none is guessed: `text_encoding` names it."""
    blocks = read_bytes(path, BLOCK)
    block = next(blocks, b"")
    head = block[:HEAD]
    _refuse_archive(path, head)
    encoding = _choose_encoding(path, head, text_encoding)
    if _looks_binary(head.decode(encoding, "replace")):
        raise NotText(
            f"{path} is a binary file, not text: unpack it or save it as plain text "
            "(for UTF-16 without a BOM, pass --text_encoding=utf-16-le)"
        )

    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)  # holds back a \r until it sees what follows
    line = 1
    while True:
        at_end = not block
        try:
            text = decoder.decode(block, final=at_end)
        except UnicodeDecodeError as error:
            valid_text = error.object[: error.start].decode(encoding, "replace")
            line += newlines.decode(valid_text, final=True).count("\n")
            raise UserError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02X} is not valid {encoding}. Save the file "
                "as UTF-8, or name its encoding: --text_encoding=cp1252 for Western Windows text, for example"
            ) from None
        except UnicodeError as error:
            raise UserError(f"{path} is not {encoding} ({error}): name another --text_encoding") from None
        text = newlines.decode(text, final=at_end)
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise NotText(f"{path}, line {line}: a zero byte, so the file is binary or damaged. Save it as plain text")
        line += text.count("\n")
        yield text.replace(BOM, "")  # joined files have BOMs in the middle too
        if at_end:
            return
        block = next(blocks, b"")


def numbered_lines(path: Path, text_encoding: str) -> Iterator[tuple[int, str]]:
    number = 1
    unfinished = ""
    for block in read_text(path, text_encoding):
        lines = (unfinished + block).split("\n")  # not splitlines: U+2028 may stand inside a JSON string
        if len(lines[0]) > MAX_LINE:
            raise UserError(
                f"{path}, line {number}: longer than {MAX_LINE:,} characters, the limit for JSONL and CSV. "
                "Save this document as a plain text file, which can be of any size"
            )
        unfinished = lines.pop()
        yield from enumerate(lines, start=number)
        number += len(lines)
    yield number, unfinished


def _refuse_archive(path: Path, head: bytes) -> None:
    for name, magic in ARCHIVES.items():
        if magic.match(head):
            advice = "unpack it, and give the folder"
            if path.suffix.lower() in (".xlsx", ".ods", ".docx", ".odt", ".epub"):
                advice = f"save this {path.suffix} file as CSV or plain text"
            raise NotText(f"{path} is a {name} archive: {advice}", f"{name} archives (unpack them to use them)")


def _choose_encoding(path: Path, head: bytes, text_encoding: str) -> str:
    # Not charset_normalizer: even when held to the UTF encodings, it garbles short files with no warning.
    # It reads Windows-1252 "Café" and some valid UTF-8 as UTF-16, and can take the wrong byte order.
    for encoding in UNICODE_ENCODINGS:
        if head.startswith(BOM.encode(encoding)):
            return encoding
    # Checking for UTF-8 first lets one folder mix UTF-8 files with older ones.
    if text_encoding != "auto" and not _is_utf8(path):
        return text_encoding
    even_bytes = head[0::2]
    odd_bytes = head[1::2]
    if _is_latin_utf16(low_bytes=even_bytes, high_bytes=odd_bytes):
        return "utf-16-le"
    if _is_latin_utf16(low_bytes=odd_bytes, high_bytes=even_bytes):
        return "utf-16-be"
    return "utf-8"


def _is_utf8(path: Path) -> bool:
    """Valid UTF-8 with more than ASCII in it, which text in another encoding almost never is."""
    only_ascii = True
    try:
        for text in codecs.iterdecode(read_bytes(path, BLOCK), "utf-8"):
            only_ascii = only_ascii and text.isascii()
    except UnicodeDecodeError:
        return False
    return not only_ascii


def _is_latin_utf16(low_bytes: bytes, high_bytes: bytes) -> bool:
    """In UTF-16, a letter of the Latin alphabet has a zero as its high byte."""
    return high_bytes.count(0) > 0.8 * len(high_bytes) and low_bytes.count(0) <= 0.01 * len(low_bytes)


def _looks_binary(head: str) -> bool:
    is_pdf = head.startswith("%PDF-")
    control_characters = len(CONTROL.findall(head))
    return is_pdf or control_characters > 0.02 * len(head)
