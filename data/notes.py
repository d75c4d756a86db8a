"""What a user must hear about a text on every run."""

import os
from collections.abc import Sequence
from pathlib import Path

NAMES_SHOWN = 5


def relative_names(files: Sequence[Path]) -> dict[Path, Path]:
    """Each file's path below the deepest folder that holds them all. The folders above say nothing about it."""
    if not files:
        return {}
    absolute = {path: Path(os.path.abspath(path)) for path in files}
    root = os.path.commonpath([path.parent for path in absolute.values()])
    return {path: absolute[path].relative_to(root) for path in files}


def listing(names: Sequence[Path]) -> str:
    shown = ", ".join(name.as_posix() for name in names[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        return f"{shown} and {len(names) - NAMES_SHOWN:,} more"
    return shown


class Notes:
    """Says each thing once, followed by the files that it is true of."""

    def __init__(self, names: dict[Path, Path]) -> None:
        self._names = names
        self._files: dict[str, list[Path]] = {}

    def add(self, message: str, *files: Path) -> None:
        self._files.setdefault(message, []).extend(files)

    def lines(self) -> list[str]:
        lines = []
        for message, files in self._files.items():
            # A lone file needs no name, and so its cached notes stay true when it is renamed.
            if files and len(self._names) > 1:
                names = [self._names[path] for path in dict.fromkeys(files)]
                lines.append(f"{message}: {listing(names)}")
            else:
                lines.append(message)
        return lines
