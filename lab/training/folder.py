"""The files of a run folder: config.json, metrics.jsonl, and the names of the snapshots."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from data.errors import UserError
from lab import checkpoint
from lab.files import write_text


def read_record(folder: Path) -> dict[str, Any] | None:
    """config.json: the run's settings, and what made it."""
    path = folder / "config.json"
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        record = None
    if not isinstance(record, dict) or "code_hash" not in record:
        raise UserError(f"{path} is not the config of a nanopos run. Move it, or choose another out_dir.")
    return record


def stored_record(folder: Path) -> dict[str, Any] | None:
    """config.json, or else the same facts from the checkpoint."""
    with suppress(UserError):
        if record := read_record(folder):
            return record
    with suppress(UserError):
        saved = checkpoint.load(folder / "ckpt.pt")
        return saved | saved["settings"]
    return None


def snapshots(folder: Path) -> list[Path]:
    return [path for path in folder.glob("ckpt-*.pt") if re.fullmatch(r"ckpt-\d+", path.stem)]


def clear(folder: Path) -> None:
    """Remove a run's own files, and nothing else that the user keeps there."""
    shutil.rmtree(folder / "eval", ignore_errors=True)
    for path in snapshots(folder):
        path.unlink()
    for name in ("ckpt.pt", "metrics.jsonl", "summary.jsonl", "failure.txt", "config.json"):
        (folder / name).unlink(missing_ok=True)


def read_metrics(folder: Path, name: str = "metrics.jsonl") -> list[dict[str, Any]]:
    """The whole lines. A crash can tear the last one."""
    path = folder / name
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and "iter" in record:
                records.append(record)
    return records


def rewind_metrics(folder: Path, step: int) -> None:
    """Drop what was logged after the checkpoint at `step`, since those updates are about to run again."""
    kept = [record for record in read_metrics(folder) if record["iter"] <= step]
    write_text(folder / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in kept))


def append_metrics(folder: Path, record: dict[str, Any]) -> None:
    with open(folder / "metrics.jsonl", "a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
