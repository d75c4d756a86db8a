"""A run folder: its lock, config.json and metrics.jsonl."""

import hashlib
import json
import math
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lab.cli import ROOT, UserError
from lab.files import write_text
from lab.settings import EXPERIMENT, PASSES


def code_hash() -> str:
    source = b"".join((ROOT / name).read_bytes().replace(b"\r\n", b"\n") for name in ("model.py", "posenc.py"))
    return hashlib.sha256(source).hexdigest()[:16]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("nanopos", "torch", "numpy", "tiktoken", "rustbpe"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer to a folder. The system drops the lock when its process dies, so it is never stale."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose another out_dir.")
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock, owner = FileLock(folder / ".lock"), folder / ".owner"
    try:
        lock.acquire(timeout=1)
    except Timeout:
        who = owner.read_text() if owner.exists() else "another process"
        raise UserError(f"{folder} is in use by {who}. Wait for it, or choose another out_dir.") from None
    try:
        owner.write_text(f"process {os.getpid()} on {platform.node()}")
        yield
    finally:
        owner.unlink(missing_ok=True)
        unused = all(path.name == ".lock" for path in folder.iterdir())
        if unused and made:  # a refused command leaves nothing behind
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def is_locked(folder: Path) -> bool:
    try:
        with FileLock(folder / ".lock", timeout=0) if folder.exists() else nullcontext():
            return False
    except Timeout:
        return True


def read_config(folder: Path) -> dict[str, Any] | None:
    path = folder / "config.json"
    if not path.exists():
        return None
    try:
        config = json.loads(path.read_bytes())
    except ValueError:
        config = None
    if not isinstance(config, dict) or "code_hash" not in config:
        raise UserError(f"{path} is not the config of a nanopos run. Move it, or choose another out_dir.")
    return config


def differences(old: dict[str, Any], new: dict[str, Any], ignored: tuple[str, ...] = ()) -> str:
    """Where two sets of settings define different experiments, in words; empty if nowhere."""
    if math.prod(old.get(key, 0) for key in PASSES) == math.prod(new[key] for key in PASSES):
        ignored += PASSES
    keys = [key for key in EXPERIMENT if key in old and key not in ignored]
    return "; ".join(f"{key} was {old[key]}, now {new[key]}" for key in keys if old[key] != new[key])


def clear(folder: Path) -> None:
    """Remove a run's own files, and nothing else that the user keeps there."""
    shutil.rmtree(folder / "eval", ignore_errors=True)
    for name in ("ckpt.pt", "metrics.jsonl", "failure.txt", "config.json"):
        (folder / name).unlink(missing_ok=True)


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl. A crash can tear the last one."""
    path, records = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


def rewind_metrics(folder: Path, step: int) -> None:
    """Drop what was logged after the checkpoint at `step`, since those updates are about to run again."""
    kept = [record for record in read_metrics(folder) if record["iter"] <= step]
    write_text(folder / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in kept))


def append_metrics(folder: Path, record: dict[str, Any]) -> None:
    with open(folder / "metrics.jsonl", "a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
