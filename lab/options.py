"""Options as the fields of a dataclass. One declaration gives the flag, the keyword, the config key and the check."""

import difflib
import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, field, fields
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin

from data.errors import UserError
from lab.nanogpt import COUNTERPARTS

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
LARGEST = 2**63


def option(default: Any, help: str, low: float = 0, high: float = math.inf, **traits: bool) -> Any:
    """A field with its help text and, for a number, its range. The traits are:

    free    it does not define the experiment, so it may change on a resume and is not in the folder's name
    path    a leading ~ is the home folder, which a shell leaves alone in --key=~/a
    switch  its flag takes no value
    words   its items follow the flag as separate words, and may hold commas
    """
    return field(default=default, metadata={"help": help, "low": low, "high": high, **traits})


@cache
def declared(options: type) -> dict[str, Field[Any]]:
    return {item.name: item for item in fields(options) if "help" in item.metadata}


def nearest(word: str, choices: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(choices), 1)
    return f" Did you mean {matches[0]}?" if matches else ""


def checked(options: type, values: Mapping[str, object]) -> dict[str, Any]:
    """The values, as the types that `options` declares. None counts as not given."""
    refuse_unknown(values, declared(options))
    return {key: convert(options, key, value) for key, value in values.items() if value is not None}


def refuse_unknown(keys: Iterable[str], known: Collection[str]) -> None:
    """All at once, so that a config file takes one round to mend."""
    lines = []
    for key in keys:
        if key in known:
            continue
        if key in COUNTERPARTS:
            lines.append(f"{key} is nanoGPT's: {COUNTERPARTS[key]}.")
        else:
            lines.append(f"unknown setting {key}.{nearest(key, known)} See --help.")
    if lines:
        raise UserError("\n".join(lines))


def convert(options: type, key: str, value: object) -> Any:
    """A flag's text or a Python value, as the type of the option `key`."""
    item = declared(options)[key]
    if not is_list(item):
        return convert_one(item, item.type, value)

    if isinstance(value, str) and not item.metadata.get("words"):
        value = [part.strip() for part in value.split(",")]
    kind = get_args(item.type)[0]
    return tuple(dict.fromkeys(convert_one(item, kind, part) for part in as_list(value)))


def is_list(item: Field[Any]) -> bool:
    return get_origin(item.type) is tuple


def as_list(value: object) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, (str, Mapping)):
        return list(value)
    return [value]


def convert_one(item: Field[Any], kind: Any, value: object) -> Any:
    text = str(value)
    if kind is str:
        if isinstance(value, (str, Path)):
            return os.path.expanduser(text) if item.metadata.get("path") else text
        wanted = "text"
    elif kind is bool:
        if text.lower() in BOOLEANS:
            return BOOLEANS[text.lower()]
        wanted = "true or false"
    elif kind in (int, float):
        low, high = item.metadata["low"], item.metadata["high"]
        number = read_number(text)
        if low <= number <= min(high, LARGEST) and (kind is float or number == int(number)):
            return kind(number)
        wanted = "a whole number" if kind is int else "a finite number"
        wanted += f" of at least {low}" if high == math.inf else f" from {low} to {high}"
    else:  # a Literal
        choices = get_args(kind)
        if text.lower() in choices:
            return text.lower()
        wanted = "one of " + ", ".join(choices)
        if hint := nearest(text.lower(), choices):
            raise UserError(f"{item.name} takes {wanted}, not {value!r}.{hint}")
    hint = " For a list of values, use ablate.py." if "," in text else ""
    raise UserError(f"{item.name} takes {wanted}, not {value!r}.{hint}")


def read_number(text: str) -> float:
    """NaN if it is none. int comes first, since a float would round a large seed."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return math.nan
