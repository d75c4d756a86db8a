"""Writing files so that a crash leaves the old one whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from data.cache import writing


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
