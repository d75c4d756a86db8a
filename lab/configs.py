"""Config files and presets: plain Python assignments."""

import runpy
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from data.errors import UserError, notice
from lab import nanogpt
from lab.files import ROOT
from lab.options import nearest

PRESET_FOLDERS = (Path(), Path("config"), Path("config/studies"))  # as a user may name them, from any folder


def find_config(name: str | Path) -> Path:
    """A file of the user's, or else a preset: `rope`, `config/rope.py`, `study_core` or `config/study_core.py`."""
    path = Path(name)
    if path.suffix == ".py" and path.is_file():
        return path
    presets = {preset.stem: preset for preset in sorted((ROOT / "config").rglob("*.py"))}
    if path.stem in presets and path.parent in PRESET_FOLDERS and path.suffix in ("", ".py"):
        return presets[path.stem]
    if path.stem in nanogpt.PRESETS:
        raise UserError(f"{name} is nanoGPT's. Its counterpart here is: {nanogpt.PRESETS[path.stem]}")
    hint = " Flags start with --." if "=" in str(name) else nearest(path.stem, presets)
    raise UserError(f"there is no config file or preset {name}.{hint} Presets: {', '.join(presets)}")


def read_configs(names: Iterable[str | Path]) -> dict[str, Any]:
    """Later files win."""
    values: dict[str, Any] = {}
    for name in names:
        own = read_config(name)
        if "posenc" in own and values.get("posenc", own["posenc"]) != own["posenc"]:
            notice(
                f"{name} replaces the encoding {values['posenc']} by {own['posenc']}. "
                f"To compare encodings, use ablate.py with a list, as in --posenc=rope,alibi."
            )
        values |= own
    return values


def read_config(name: str | Path) -> dict[str, Any]:
    """Its assignments. Imports, functions and names that start with _ are the file's own."""
    path = find_config(name)
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise UserError(f"cannot read {name}: {type(error).__name__}: {error}") from None
    return {
        key: value
        for key, value in names.items()
        if not (key.startswith("_") or isinstance(value, ModuleType) or callable(value))
    }
