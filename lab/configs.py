"""This module reads the config files, presets and encodings among a command's arguments, and names its folder."""

import hashlib
import re
import runpy
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import posenc
from data.errors import UserError, notice
from data.files import ROOT
from lab.options import checked, nearest
from lab.plugins import PluginOptions, plugged_in


def read_configs(names: Sequence[str | Path], plugin_flag: object = None) -> dict[str, Any]:
    """Return the assignments of all the configs, where later ones win. An encoding's string sets `posenc`."""
    values: dict[str, Any] = {}
    for name in names:
        own = read_config(name) if find_config(name) else {"posenc": str(name)}
        if "posenc" in own and values.get("posenc", own["posenc"]) != own["posenc"]:
            notice(
                f"{name} replaces the encoding {values['posenc']} by {own['posenc']}. "
                f"To compare encodings, use ablate.py with a list, as in --posenc=rope,alibi."
            )
        values |= own
    plugins = checked(PluginOptions, {"plugin": plugin_flag or values.get("plugin")})
    refuse_unknown_encodings([str(name) for name in names if not find_config(name)], plugins.get("plugin", ()))
    return values


def refuse_unknown_encodings(specs: Sequence[str], plugins: Iterable[str]) -> None:
    with plugged_in(plugins if specs else ()):
        for spec in specs:
            if not all(part.partition(":")[0] in posenc.ENCODINGS for part in posenc.part_specs(spec)):
                raise no_such_config(spec, posenc.ENCODINGS)


def config_names(names: Iterable[str | Path]) -> list[str]:
    """Return the word by which a folder's name calls each config."""
    return [Path(name).stem if find_config(name) else str(name) for name in names]


def folder_name(*words: str, **settings: object) -> str:
    """Return a name such as `rope-seed=2`. If it has to be shortened or made safe, a hash keeps it distinct."""
    name = "-".join([*words, *(f"{key}={settings[key]}" for key in sorted(settings))])
    readable = name.replace(":", "+")
    safe = re.sub(r"[^A-Za-z0-9_.=+-]", "_", readable)[:100]
    if safe == readable:
        return safe
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    return f"{safe}-{digest[:6]}"


def presets() -> dict[str, Path]:
    return {preset.stem: preset for preset in sorted((ROOT / "config").rglob("*.py"))}


def find_config(name: str | Path) -> Path | None:
    """Return the user's file of that name, or else the preset: `rope` and `config/rope.py` work from any folder."""
    path = Path(name)
    if path.suffix == ".py" and path.is_file():
        return path
    preset = presets().get(path.stem)
    if preset and path in (Path(preset.stem), Path(preset.name), preset.relative_to(ROOT)):
        return preset
    return None


def no_such_config(name: str | Path, encodings: Iterable[str] = ()) -> UserError:
    names = dict.fromkeys([*presets(), *encodings])
    hint = " Flags start with --." if re.match(r"\w+=", str(name)) else nearest(Path(name).stem, names)
    return UserError(f"there is no config file, preset or encoding {name}.{hint} There are: {', '.join(names)}")


def read_config(name: str | Path) -> dict[str, Any]:
    """Return a config file's assignments. Its imports, functions and names that start with _ are left out."""
    path = find_config(name)
    if path is None:
        raise no_such_config(name)
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise UserError(f"cannot read {name}: {type(error).__name__}: {error}") from None
    return {
        key: value
        for key, value in names.items()
        if not (key.startswith("_") or isinstance(value, ModuleType) or callable(value))
    }
