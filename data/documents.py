"""The documents in a file: one for plain text, one a line for JSONL, one a row for Parquet."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from data.errors import NotText, UserError
from data.text import COMPRESSED, read_text

MAX_LINE = 32_000_000  # characters; a JSONL line is parsed whole, at up to 20 bytes of memory for each


def file_format(path: Path) -> str:
    suffix = Path(path.stem).suffix if path.suffix.lower() in COMPRESSED else path.suffix
    formats = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet", ".pq": "parquet"}
    return formats.get(suffix.lower(), "text")


def read_documents(path: Path, text_key: str = "text", text_encoding: str = "auto") -> Iterator[Iterable[str]]:
    """Each document comes as blocks of text, so that a long one is never whole in memory."""
    kind = file_format(path)
    if kind == "text":
        yield read_text(path, text_encoding)
        return
    for text in _parquet(path, text_key) if kind == "parquet" else _jsonl(path, text_key, text_encoding):
        if text:
            yield [text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")]


def _lines(path: Path, text_encoding: str) -> Iterator[tuple[int, str]]:
    number, rest = 0, ""
    for block in read_text(path, text_encoding):
        lines = (rest + block).split("\n")  # not splitlines: U+2028 may stand inside a JSON string
        if len(lines[0]) > MAX_LINE:
            raise UserError(
                f"{path}, line {number + 1}: longer than {MAX_LINE:,} characters, the limit for JSONL. "
                "Save this document as a plain text file, which can be of any size"
            )
        rest = lines.pop()
        yield from enumerate(lines, number + 1)
        number += len(lines)
    yield number + 1, rest


def _jsonl(path: Path, text_key: str, text_encoding: str) -> Iterator[str | None]:
    # Data sets name both their JSONL and their metadata .json: the first line tells which this is.
    problem = NotText if file_format(path) == "json" else UserError
    decode = json.JSONDecoder(strict=False).decode  # allows raw tabs in strings
    for number, line in _lines(path, text_encoding):
        if not line.strip():
            continue
        try:
            record = decode(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise problem(f"{path}, line {number}: not valid JSON ({cause}). Write one whole object a line") from None
        if not isinstance(record, dict):
            raise problem(f'{path}, line {number}: not an object. Write one a line, as in {{"{text_key}": "..."}}')
        if text_key not in record:
            keys = ", ".join(map(repr, list(record)[:12])) or "none"
            raise problem(f"{path}, line {number}: no key {text_key!r} (it has {keys}). Choose one with --text_key")
        if not isinstance(record[text_key], str | None):
            raise problem(f"{path}, line {number}: {text_key!r} is not a string. Choose another key with --text_key")
        problem = UserError
        yield record[text_key]


def _parquet(path: Path, text_key: str) -> Iterator[str | None]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs another package: pip install pyarrow") from None
    try:
        # Buffered, so that a large row group is read page by page.
        with path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            if text_key not in (names := file.schema_arrow.names):
                raise UserError(
                    f"{path}: no column {text_key!r} (it has {', '.join(names)}). Choose one with --text_key"
                )
            size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            rows = min(256, 1 + (file.metadata.num_rows << 20) // (size + 1))  # about 1 MB, for books as for tweets
            for batch in file.iter_batches(batch_size=rows, columns=[text_key], use_threads=False):
                for text in batch.column(0).to_pylist():
                    if not isinstance(text, str | None):
                        raise UserError(f"{path}: column {text_key!r} is not strings. Choose another with --text_key")
                    yield text
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}): get a whole copy") from None
