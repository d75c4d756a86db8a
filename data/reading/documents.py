"""This module reads the documents of a file. Plain text has one, and JSONL or a table has one for each record."""

import csv
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import Any

from data.errors import NotText, UserError
from data.reading.text import (
    COMPRESSED,
    LONGEST_RECORD,
    MOST_EXPANSION,
    check_expansion,
    read_text,
    refuse_stub,
    split_at,
)

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".json": "json",
    ".arrow": "arrow",
}
# A turn of a chat has its text under one of these keys.
TURN_KEYS = ("content", "value", "text", "message", "utterance", "parts")
HEADER_ROWS = 20  # a table's header is among this many first lines
parse_json = json.JSONDecoder(strict=False).decode  # it allows raw tabs in strings
Document = Iterable[str]  # its text in blocks, so that a long one is never whole in memory


def format_by_name(path: Path) -> str:
    name = Path(path.stem) if path.suffix.lower() in COMPRESSED else path
    return FORMATS.get(name.suffix.lower(), "text")


def file_format(path: Path, key: str, encoding: str) -> str:
    """Go by the file's ending. With any other ending, it is JSONL if its first line is an object with that key."""
    if format_by_name(path) == "text":
        first_line = next(read_text(path, encoding), "").partition("\n")[0]
        with suppress(ValueError, RecursionError):
            if first_line.startswith("{") and key in parse_json(first_line):
                return "jsonl"
    return format_by_name(path)


def read_documents(path: Path, kind: str, key: str, encoding: str, separator: str) -> Iterator[Document]:
    """Yield the documents of a file, read in the format `kind`."""
    if kind == "text":
        blocks = read_text(path, encoding)
        yield from split_at(blocks, separator) if separator else [blocks]
        return
    for value in read_values(path, kind, key, encoding):
        text = as_text(value, f"{path}: {key!r}").replace("\ufeff", "")
        yield [text.replace("\r\n", "\n").replace("\r", "\n")]


def read_values(path: Path, kind: str, key: str, encoding: str) -> Iterator[object]:
    """Yield one field of each record."""
    readers = {"json": read_json, "jsonl": read_json_lines, "table": read_table}
    return readers.get(kind, read_column)(path, key, encoding)


def as_text(value: object, place: str) -> str:
    """Return a record's text. A list, such as the turns of a chat, gives the texts of its items, one on each line."""
    if isinstance(value, str | None):
        return value or ""
    if isinstance(value, list):
        return "\n".join(filter(None, [as_text(turn, place) for turn in value]))
    if isinstance(value, dict) and value.keys() & {*TURN_KEYS, "tool_calls"}:  # a call of a tool needs no text
        return next(filter(None, [as_text(value.get(key), place) for key in TURN_KEYS]), "")
    raise UserError(
        f"{place} is not a string, nor a list of turns with their text under one of {', '.join(TURN_KEYS)}. "
        "Choose another field with --text_key"
    )


def lacks(place: object, key: str, names: Iterable[str]) -> str:
    shown = ", ".join(repr(name[:30]) for name in islice(names, 12))
    if not shown:
        return f"{place} is empty, and has no field {key!r}. Give another file"
    return f"{place} has no field {key!r}, only {shown}. Choose one with --text_key"


def field_of(record: object, key: str, place: str) -> object:
    if not isinstance(record, dict):
        raise UserError(f'{place} is not a JSON object such as {{"{key}": "..."}}')
    if key not in record:
        raise UserError(lacks(place, key, record))
    return record[key]


def read_json_lines(path: Path, key: str, encoding: str) -> Iterator[object]:
    for number, line in enumerate(read_text(path, encoding, by_line=True), 1):
        try:
            if line.strip():
                yield field_of(parse_json(line), key, f"{path}, line {number},")
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number}, is not valid JSON ({error}). Put one object on a line") from None


def read_json(path: Path, key: str, encoding: str) -> Iterator[object]:
    """Read a JSON array, or JSONL. Data sets name their metadata .json too, so one with no first text is NotText."""
    values = read_json_lines(path, key, encoding)
    if next(read_text(path, encoding), "").lstrip().startswith("["):
        values = read_json_array(path, key, encoding)
    try:
        yield from islice(values, 1)
    except UserError as error:
        raise NotText(str(error)) from None
    yield from values


def read_json_array(path: Path, key: str, encoding: str) -> Iterator[object]:
    text = ""
    for block in read_text(path, encoding):
        text += block
        if len(text) > LONGEST_RECORD:
            raise UserError(f"{path} is a JSON array of over {LONGEST_RECORD:,} characters. Save it as JSONL")
    try:
        records = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a whole JSON array ({error}): get a whole copy") from None
    for number, record in enumerate(records, 1):
        yield field_of(record, key, f"{path}, item {number},")


def read_table(path: Path, key: str, encoding: str) -> Iterator[object]:
    """Read one column of a CSV or TSV file."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    head = list(islice(read_text(path, encoding, by_line=True), HEADER_ROWS))
    skipped, delimiter, header = find_header(path, head, key)
    names = [name.strip().casefold() for name in header]
    column = header.index(key) if key in header else names.index(key.strip().casefold())
    # A header may be written as "id, text".
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])

    def rows(quoting: Any = csv.QUOTE_MINIMAL) -> Any:
        lines = islice(read_text(path, encoding, by_line=True), skipped + 1, None)
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, quoting=quoting, strict=True)

    reader = rows()
    try:
        if delimiter == "\t":  # spreadsheets quote the cells of a TSV file, but in most data sets a quote is text
            max(map(len, rows()), default=0)
    except csv.Error:
        reader = rows(csv.QUOTE_NONE)
    try:
        for row in reader:
            if "".join(row[len(header) :]).strip():
                raise csv.Error(f"it has more than the header's {len(header)} cells")
            if column < len(row) and [name.strip().casefold() for name in row] != names:  # the header may come again
                yield row[column]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {skipped + 1 + reader.line_num}, is not a whole row: {error}. "
            f"A cell that holds {delimiter!r} or a quote must be in quotes, with its own quotes doubled"
        ) from None


def find_header(path: Path, head: list[str], key: str) -> tuple[int, str, list[str]]:
    """Return the number of lines above the header, the delimiter, and the header's cells.

    The header is the first of the widest rows that name the column. Only a narrower title may stand right above it.
    """
    rows = {
        (i, mark): next(csv.reader([line], delimiter=mark), []) for (i, line), mark in product(enumerate(head), "\t;,")
    }
    widths = {place: sum(bool(cell.strip()) for cell in row) for place, row in rows.items()}
    naming = [
        place for place, row in rows.items() if key.strip().casefold() in [cell.strip().casefold() for cell in row]
    ]
    headers = [(i, mark) for i, mark in naming if widths.get((i - 1, mark), 0) < max(widths[i, mark], 2)]
    if not headers:
        widest = max(list(rows)[:9], key=widths.__getitem__, default=(0, ""))
        raise NotText(lacks(path, key, rows.get(widest, [])) + ", or add a header row if those are not names")
    place = max(headers, key=widths.__getitem__)
    return *place, rows[place]


def read_column(path: Path, key: str, encoding: str) -> Iterator[object]:
    """Read one column of a Parquet or Arrow file."""
    refuse_stub(path)
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} needs another package: pip install pyarrow") from None
    try:
        with path.open("rb") as file:
            if format_by_name(path) == "parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                names = table.schema_arrow.names
                batches = table.iter_batches(safe_batch_size(path, table.metadata), columns=[key], use_threads=False)
            elif file.peek().startswith(b"ARROW1"):
                table = pyarrow.ipc.open_file(file)
                names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
            else:  # `datasets` saves a stream
                batches = pyarrow.ipc.open_stream(file)
                names = batches.schema.names
            if key not in names:
                raise UserError(lacks(path, key, names))
            for batch in batches:
                yield from batch.column(key).to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}): get a whole copy") from None


def safe_batch_size(path: Path, metadata: Any) -> int:
    """Return how many rows of a Parquet file to read at once, given that each may repeat a whole row group's bytes."""
    packed = path.stat().st_size
    largest = max((metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)), default=0)
    check_expansion(packed, largest)
    return max(1, min(256, MOST_EXPANSION * packed // (largest + 1)))
