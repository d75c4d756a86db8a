"""These helpers hash files, lock folders, and write files so that a crash never leaves half of one."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
from filelock import FileLock, Timeout

from data.errors import notice

ROOT = Path(__file__).resolve().parent.parent  # this is the top folder of the source
INSTALLED = __name__.startswith("nanopos.")  # it is False where the scripts run from a clone


def cache_dir() -> Path:
    folder = os.environ.get("NANOPOS_CACHE") or platformdirs.user_cache_dir("nanopos")
    return Path(folder).expanduser().absolute()


def digest(value: object) -> str:
    """Return a short hash of anything that JSON can hold."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(files: list[Path]) -> str:
    """Return a hash of the files' bytes. It is cached until their sizes or timestamps change."""
    stats = {str(path.absolute()): path.stat() for path in files}
    stamps = [(name, stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
    memo = cache_dir() / "hashes" / digest(stamps)
    if memo.exists():
        return memo.read_text()
    # Timestamps are coarse: a file written just now could change again and keep them.
    settled = all(time.time() - max(stat.st_mtime, stat.st_ctime) > 2 for stat in stats.values())
    result = digest([file_digest(path) for path in files])
    if settled:
        with suppress(OSError), waiting_for(memo.parent), replacing(memo) as file:  # a read-only cache still serves
            file.write(result.encode())
    return result


@contextmanager
def waiting_for(folder: Path) -> Iterator[None]:
    """Lock a folder, and wait if another process has locked it. The system frees the lock of a killed process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        notice(f"waiting for another process that is writing to {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once it is written. Its name is fixed, so hold the folder's lock."""
    draft = path.with_name(path.name + ".tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}. Any earlier version of it is whole.") from None
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")
