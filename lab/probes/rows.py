"""A probe's results: the row, and the rows as tables, eval.json and CSV."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from lab.cli import UserError, table

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Row:
    probe: str
    variant: str
    x: int
    value: float | None = None  # None where not applicable, and then `note` says why
    low: float | None = None
    high: float | None = None
    n: int = 0  # documents or windows resampled
    unit: str = "nats/token"
    note: str = ""
    targets: str = ""  # a hash: rows with the same one scored the same text

    @property
    def key(self) -> tuple[str, str, int]:
        return self.probe, self.variant, self.x


# For each probe: what it measures, and what its x is.
TITLES = {
    "length": ("Loss on the same targets", "context in tokens"),
    "position": ("Loss along one long window", "position"),
    "chunked": ("Loss in disjoint windows", "window in tokens"),
    "order": ("Rise in loss when the rest of the context is reordered", "nearest words left intact"),
    "pairs": ("Real sentence preferred to one with two words exchanged", "distance between the words"),
    "recall": ("Recall of a span that occurred before", "distance in tokens"),
    "decode": ("Error of a linear read-out of position", "layer"),
    "text": ("Loss of your own texts (lower is likelier)", "tokens"),
    "tuning": ("Loss on the half of the held-out text that no other probe reads", "window in tokens"),
    "inspect": ("Pictures of the encoding", ""),
}


def to_json(rows: Sequence[Row], **extra: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **extra, "rows": [asdict(row) for row in rows]}


def to_csv(records: Sequence[dict[str, Any]]) -> str:
    def safe(value: object) -> object:  # a spreadsheet would run text that starts like a formula
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            return f"'{value}"
        return round(value, 6) + 0 if isinstance(value, float) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([*records[:1], *(map(safe, r.values()) for r in records)])
    return text.getvalue()


def read_results(path: Path) -> tuple[list[Row], dict[str, Any]]:
    """The rows of an eval.json, and the whole of it."""
    if not path.exists():
        return [], {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format {stored['format_version']}. Upgrade nanopos.")
        return [Row(**{f.name: row[f.name] for f in fields(Row) if f.name in row}) for row in stored["rows"]], stored
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or not written by nanopos. Move it away.") from None


def merge(earlier: Sequence[Row], new: Sequence[Row]) -> list[Row]:
    """A `position` curve is replaced whole: its method was fitted to the window, so two would not join."""
    redone = {row.key[:2] for row in new if row.probe == "position"}
    return list({row.key: row for row in (*(row for row in earlier if row.key[:2] not in redone), *new)}.values())


def cell(row: Row | None) -> str:
    if row is None or row.value is None:
        return "n/a" if row else ""
    spread = "" if row.low is None or row.high is None else f" ±{max(row.high - row.value, row.value - row.low):.3f}"
    return f"{round(row.value, 3) + 0:.3f}{spread}"


def tables(rows: Sequence[Row]) -> str:
    """A block for each probe, with x down and at most five variants across, then its notes."""
    blocks = []
    for probe in dict.fromkeys(row.probe for row in rows):
        mine = [row for row in rows if row.probe == probe]
        scored = [row for row in mine if row.value is not None]
        title, x_name = TITLES[probe]
        lines = [f"{probe}: {title}" + (f" [{scored[0].unit}]" if scored else "")]
        variants, found = list(dict.fromkeys(row.variant for row in scored)), {(r.variant, r.x): r for r in mine}
        if probe == "text":
            lines.append(table([[repr(row.variant), f"{row.x} tokens", cell(row)] for row in scored]))
        for shown in (variants[a : a + 5] for a in range(0, len(variants), 5) if probe != "text"):
            body = [[str(x), *(cell(found.get((v, x))) for v in shown)] for x in sorted({row.x for row in mine})]
            lines.append(table([[x_name, *shown], *body], left=0))
        for note in dict.fromkeys(row.note for row in mine if row.note):
            names = ", ".join(dict.fromkeys(row.variant for row in mine if row.note == note))
            missing = all(row.value is None for row in mine if row.note == note)
            lines.append(f"  {'n/a' if missing else 'note'} ({names}): {note}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)
