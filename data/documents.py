"""The documents in a file: one for plain text, one a line for JSONL, one a row for Parquet."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from data.errors import NotText, UserError
from data.text import BOM, COMPRESSED, read_text

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet", ".pq": "parquet"}
MAX_LINE = 32_000_000  # characters; a JSONL line is parsed whole, at up to 20 bytes of memory for each
PARQUET_BYTES = 1 << 20  # about this much is read at a time


def file_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in COMPRESSED:
        suffix = Path(path.stem).suffix.lower()
    return FORMATS.get(suffix, "text")


def read_documents(path: Path, text_key: str = "text", text_encoding: str = "auto") -> Iterator[Iterable[str]]:
    """Each document comes as blocks of text, so that a long one is never whole in memory."""
    kind = file_format(path)
    if kind == "text":
        yield read_text(path, text_encoding)
        return
    texts = _read_parquet(path, text_key) if kind == "parquet" else _read_jsonl(path, text_key, text_encoding)
    for text in texts:
        if text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
            yield [text.replace(BOM, "")]


def _numbered_lines(path: Path, text_encoding: str) -> Iterator[tuple[int, str]]:
    number = 1
    unfinished = ""
    for block in read_text(path, text_encoding):
        lines = (unfinished + block).split("\n")  # not splitlines: U+2028 may stand inside a JSON string
        if len(lines[0]) > MAX_LINE:
            raise UserError(
                f"{path}, line {number}: longer than {MAX_LINE:,} characters, the limit for JSONL. "
                "Save this document as a plain text file, which can be of any size"
            )
        unfinished = lines.pop()
        yield from enumerate(lines, start=number)
        number += len(lines)
    yield number, unfinished


def _read_jsonl(path: Path, text_key: str, text_encoding: str) -> Iterator[str | None]:
    # Data sets name both their JSONL and their metadata .json: the first line tells which this is.
    may_be_metadata = file_format(path) == "json"
    decoder = json.JSONDecoder(strict=False)  # allows raw tabs in strings
    for number, line in _numbered_lines(path, text_encoding):
        if not line.strip():
            continue
        try:
            text = _parse_line(decoder, line, text_key)
        except UserError as error:
            error_class = NotText if may_be_metadata else UserError
            raise error_class(f"{path}, line {number}: {error}") from None
        may_be_metadata = False
        yield text


def _parse_line(decoder: json.JSONDecoder, line: str, text_key: str) -> str | None:
    try:
        record = decoder.decode(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
        raise UserError(f"not valid JSON ({cause}). Write one whole object a line") from None
    if not isinstance(record, dict):
        raise UserError(f'not an object. Write one a line, as in {{"{text_key}": "..."}}')
    if text_key not in record:
        first_keys = ", ".join(repr(key) for key in list(record)[:12])
        raise UserError(f"no key {text_key!r} (it has {first_keys or 'none'}). Choose one with --text_key")
    text = record[text_key]
    if not isinstance(text, str | None):
        raise UserError(f"{text_key!r} is not a string. Choose another key with --text_key")
    return text


def _read_parquet(path: Path, text_key: str) -> Iterator[str | None]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs another package: pip install pyarrow") from None
    try:
        # Buffered, so that a large row group is read page by page.
        with path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=PARQUET_BYTES, pre_buffer=False) as file:
            columns = file.schema_arrow.names
            if text_key not in columns:
                raise UserError(
                    f"{path}: no column {text_key!r} (it has {', '.join(columns)}). Choose one with --text_key"
                )
            batch_size = _rows_per_batch(file.metadata)
            for batch in file.iter_batches(batch_size=batch_size, columns=[text_key], use_threads=False):
                for text in batch.column(0).to_pylist():
                    if not isinstance(text, str | None):
                        raise UserError(f"{path}: column {text_key!r} is not strings. Choose another with --text_key")
                    yield text
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}): get a whole copy") from None


def _rows_per_batch(metadata: Any) -> int:
    """As many as fill about PARQUET_BYTES, for books as for tweets."""
    total_bytes = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    rows = 1 + PARQUET_BYTES * metadata.num_rows // (total_bytes + 1)
    return min(256, rows)
