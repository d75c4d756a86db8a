"""One column of a CSV or TSV file, as spreadsheets save them."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from data.errors import UserError
from data.text import MAX_LINE, numbered_lines

DELIMITERS = ",;\t"  # the ending does not tell which: much of Europe saves .csv with semicolons
HEAD_ROWS = 50  # these decide the delimiter and the header
TITLE_ROWS = 5  # the most rows with anything in them that may stand above the header
Row = list[str]


@dataclass(frozen=True)
class Table:
    path: Path
    text_encoding: str
    delimiter: str
    quoted: bool = True
    spaced: bool = False  # typed with a space after each delimiter

    def rows(self, strict: bool) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # the default is 131,072 characters
        lines = (line + "\n" for _, line in numbered_lines(self.path, self.text_encoding))
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )

    def head(self) -> list[Row]:
        try:
            return list(islice(self.rows(strict=False), HEAD_ROWS))
        except csv.Error:  # under the wrong delimiter, a quote may never close
            return []

    def has_sound_quotes(self) -> bool:
        try:
            for _ in self.rows(strict=True):
                pass
        except csv.Error:
            return False
        return True


@dataclass(frozen=True)
class Column:
    table: Table
    header_row: int
    index: int

    def cells(self) -> Iterator[str]:
        rows = self.table.rows(strict=True)
        line = 1  # where the next row starts
        try:
            header = next(islice(rows, self.header_row, None))
            line = rows.line_num + 1
            for row in rows:
                if _width(row) > len(header):
                    raise csv.Error(f"{_width(row)} cells under a header of {len(header)}")
                if self.index < len(row) and row != header:  # joined files repeat their header
                    yield row[self.index]
                line = rows.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.table.path}, line {line}: not a whole row ({error}). "
                f"A cell that holds {self.table.delimiter!r} or a quote must be in quotes, with its own quotes doubled"
            ) from None


def find_column(path: Path, text_key: str, text_encoding: str) -> Column | None:
    """The column under `text_key`, by the delimiter that gives the widest header and the fewest cells beyond it."""
    found: list[tuple[tuple[int, int], Column]] = []
    for delimiter in DELIMITERS:
        table = Table(path, text_encoding, delimiter)
        head = table.head()
        for number in _possible_headers(head):
            header = head[number]
            index = _index_of(text_key, header)
            if index is not None:
                spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
                column = Column(replace(table, spaced=spaced), number, index)
                overfull_rows = sum(_width(row) > len(header) for row in head[number:])
                found.append(((_width(header), -overfull_rows), column))
    if not found:
        return None
    _, column = max(found, key=lambda candidate: candidate[0])
    # Spreadsheets quote the cells of a TSV file. Most data sets do not, and there a quote is text.
    if column.table.delimiter == "\t" and not column.table.has_sound_quotes():
        return replace(column, table=replace(column.table, quoted=False))
    return column


def column_names(path: Path, text_encoding: str) -> str:
    """For messages: the start of the row that looks most like a header."""
    heads = [Table(path, text_encoding, delimiter).head() for delimiter in DELIMITERS]
    first_rows = [row for head in heads for row in [row for row in head if _width(row)][:3]]
    header = max(first_rows, key=lambda row: sum(0 < len(cell) <= 30 for cell in row), default=[])
    return ", ".join(repr(cell[:30]) for cell in header[:12]) or "none"


def _possible_headers(head: list[Row]) -> Iterator[int]:
    """The rows that have only a title above them: a few rows, which are narrower or set off by an empty one."""
    filled_rows = 0
    widest_above = 0
    for number, row in enumerate(head):
        width = _width(row)
        if width == 0:
            widest_above = 0
            continue
        if filled_rows <= TITLE_ROWS and (width > widest_above or widest_above == 1):
            yield number
        filled_rows += 1
        gaps = sum(not cell.strip() for cell in row[1:width])  # a title over merged cells leaves these
        widest_above = max(widest_above, width - gaps)


def _index_of(text_key: str, header: Row) -> int | None:
    if text_key in header:
        return header.index(text_key)
    names = [cell.strip().casefold() for cell in header]
    key = text_key.strip().casefold()
    return names.index(key) if key in names else None


def _width(row: Row) -> int:
    """Without the empty cells that spreadsheets pad a row with."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width
