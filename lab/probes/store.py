"""Rows on the disk: eval.json and results.csv."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data.cache import digest
from data.errors import UserError, notice
from lab.checkpoint import is_pretrained
from lab.files import write_json, write_text
from lab.probes.rows import STORED_FIELDS, Row
from lab.provenance import changes
from lab.settings import folder_name

FORMAT_VERSION = 1


def results_folder(run: str) -> Path:
    if is_pretrained(run):
        model = run.removeprefix("hf:").replace("/", "--")
        return Path("out", folder_name(["hf", model], {}), "eval")
    path = Path(run)
    if path.is_dir():
        return path / "eval"
    return path.with_name("eval" if path.name == "ckpt.pt" else f"{path.stem}-eval")


def to_json(rows: Sequence[Row], **identity: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **identity, "rows": [row.record() for row in rows]}


def read_results(path: Path) -> tuple[list[Row], dict[str, Any]]:
    """The rows of an eval.json, and the whole of it."""
    if not path.exists():
        return [], {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format {stored['format_version']}. Upgrade nanopos.")
        rows = [Row(**{name: row[name] for name in STORED_FIELDS if name in row}) for row in stored["rows"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or not written by nanopos. Move it away.") from None
    return rows, stored


def add_results(folder: Path, rows: Sequence[Row], identity: dict[str, Any]) -> list[Row]:
    """Add rows to those that the folder has of the same weights and code. Returns them all."""
    path = folder / "eval.json"
    earlier, stored = read_results(path)
    if earlier and stored.get("weights") != identity["weights"]:
        earlier = set_aside(path, stored.get("weights"), "are of other weights")
    elif earlier and (changed := changes(stored.get("origin", {}), identity["origin"])):
        earlier = set_aside(path, digest(stored)[:12], f"were made before {changed} changed")
    elif earlier and "origin" not in stored:
        notice(f"{path} has rows of an earlier version of nanopos. They stay until their probe is run again.")
    merged = merge(earlier, rows)
    write_json(path, to_json(merged, **identity))
    write_text(folder / "results.csv", to_csv([row.record() for row in merged]))
    return merged


def set_aside(path: Path, tag: object, reason: str) -> list[Row]:
    kept_as = path.replace(path.with_name(f"eval-{tag}.json"))
    notice(f"the earlier results {reason}, and are kept as {kept_as}")
    return []


def merge(earlier: Sequence[Row], new: Sequence[Row]) -> list[Row]:
    """A `position` curve is replaced whole: its method was fitted to the window, so two would not join."""
    redone = {row.variant for row in new if row.probe == "position"}
    kept = [row for row in earlier if not (row.probe == "position" and row.variant in redone)]
    by_key = {row.key: row for row in (*kept, *new)}
    return list(by_key.values())


def write_token_losses(folder: Path, rows: Sequence[Row]) -> None:
    records = [
        {"text": row.variant, "position": position, "token": token, "loss": loss}
        for row in rows
        for position, (token, loss) in enumerate(row.by_token, 1)
    ]
    write_text(folder / "text-tokens.csv", to_csv(records))


def to_csv(records: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    columns = list(dict.fromkeys(key for record in records for key in record))
    if columns:
        writer.writerow(columns)
    for record in records:
        writer.writerow(csv_cell(record.get(column)) for column in columns)
    return text.getvalue()


def csv_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    if isinstance(value, float):
        return round(value, 6) + 0  # adding 0 turns -0.0 into 0.0
    return value
