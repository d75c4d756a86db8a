"""This build hook installs the tree as one package, `nanopos`, so that `model` and `data` stay free for the user."""

import runpy
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TREE = Path(__file__).resolve().parent.parent
SHIPPED = [
    *("model.py", "posenc.py", "tasks.py", "probes.py", "settings.py", "optim.py", "train.py", "sample.py"),
    *("eval.py", "ablate.py", "bench.py", "export.py"),
    *("config/**/*.py", "data/**/*.py", "lab/**/*.py"),
    *("tests/conftest.py", "tests/models.py", "tests/core/test_contract.py"),  # `nanopos contract` runs these
    "tests/lab/speed/test_gpu.py",  # `nanopos bench --check` runs this
]


def wheel_files() -> Iterator[tuple[str, str]]:
    add_prefix = runpy.run_path(str(TREE / "install/editable.py"))["add_prefix"]
    yield "nanopos/__init__.py", '"""A minimal transformer trainer for ablating positional encodings."""\n'
    yield "nanopos/py.typed", ""
    for pattern in SHIPPED:
        for path in TREE.glob(pattern):
            yield f"nanopos/{path.relative_to(TREE).as_posix()}", add_prefix(path.read_text("utf-8"))


def editable_files() -> Iterator[tuple[str, str]]:
    loader = (TREE / "install/editable.py").read_text("utf-8")
    yield "nanopos.py", f"{loader}    __path__ = [{str(TREE)!r}]\n"


class Build(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = tempfile.TemporaryDirectory()
        for name, text in editable_files() if version == "editable" else wheel_files():
            path = Path(self.staging.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
            build_data["force_include"][str(path)] = name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
