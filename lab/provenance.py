"""What made a result: the code and the versions of the libraries."""

import hashlib
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from lab.files import ROOT


def code_hash(plugins: Iterable[str] = ()) -> str:
    sha = hashlib.sha256()
    for path in (ROOT / "model.py", ROOT / "posenc.py", *map(Path, plugins)):
        sha.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return sha.hexdigest()[:16]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("nanopos", "torch", "numpy", "tiktoken", "rustbpe"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found
