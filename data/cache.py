"""The cache folder: where it is, how its entries are named, and how they are written whole."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from data.errors import notice


def cache_dir() -> Path:
    folder = os.environ.get("NANOPOS_CACHE") or platformdirs.user_cache_dir("nanopos")
    return Path(folder).expanduser().absolute()


def digest(value: object) -> str:
    """A short hash of anything that JSON can hold."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_digest(files: list[Path]) -> str:
    """A hash of the files' bytes, remembered for as long as the file system says that nothing has touched them."""
    stats = [path.stat() for path in files]
    stamps = [
        (str(path.absolute()), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in zip(files, stats)
    ]
    memo = cache_dir() / "hashes" / digest(stamps)
    if memo.exists():
        return memo.read_text()
    # Timestamps are coarse: a file written just now could change again and keep them.
    settled = all(time.time() - max(stat.st_mtime, stat.st_ctime) > 2 for stat in stats)
    result = digest([file_digest(path) for path in files])
    if settled:
        with suppress(OSError), locked(memo.parent), writing(memo) as file:  # a read-only cache still serves
            file.write(result.encode())
    return result


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One process at a time writes to `folder`. The system frees the lock of a process that is killed."""
    from filelock import FileLock, Timeout

    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        notice("waiting for another process that is preparing the same data")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """`path` appears whole or not at all. Use under `locked`: the draft's name is fixed, so kills leave no pile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with writing(path) as file:
        file.write(json.dumps(value).encode())
