"""Writing files so that nothing is lost: one writer to a folder, and a crash leaves the old file whole."""

import json
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from data.cache import writing
from data.errors import UserError

ROOT = Path(__file__).resolve().parent.parent  # of the source tree
INSTALLED = __name__.startswith("nanopos.")  # and not run from a clone


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and be its one writer. The system drops the lock when its process dies, so it is never stale."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose another out_dir.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    owner = folder / ".owner"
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
        is_unused = all(path.name == ".lock" for path in folder.iterdir())
        if is_new and is_unused:  # a refused command leaves nothing behind
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only when all is on the disk. The caller holds the folder's lock."""
    try:
        with writing(path) as file:
            yield file
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}. Any earlier version of it is whole.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")
