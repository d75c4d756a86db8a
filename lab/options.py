"""Options are declared as the fields of a dataclass. One field gives the flag, the keyword and the config key."""

import copy
import difflib
import inspect
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, Field, field, fields
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from data.errors import UserError
from data.reading.download import Address

BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
# The limits of an option that declares none of its own. They lie far above real use.
LARGEST = 10**12
MOST_CHARACTERS = 10_000
MOST_ITEMS = 1000  # a list may have this many
# In these options the text None is a value. In all others it means that the option was not given.
VERBATIM = ("prompt", "text", "separator", "question", "posenc")


def option(default: Any, help: str, low: float = 0, high: float = 0, group: str = "", **traits: bool) -> Any:
    """Declare a field with its help text and its range. For a text, `high` counts characters.

    In --help, a `group` begins with this option.

    The traits are:
    free    it does not define the experiment, so it may change on a resume and is not in the folder's name
    path    a leading ~ is the home folder, which a shell leaves alone in --key=~/a
    url     it may be a URL, whose password and query are never stored or shown
    switch  the word after its flag is never its value
    words   its items follow the flag as separate words, and may hold commas
    """
    return field(default=default, metadata={"help": help, "low": low, "high": high, "group": group, **traits})


@cache
def declared(options: type) -> dict[str, Field[Any]]:
    """Return the fields that are flags. One made without `option` takes the comment beside it as its help."""
    types = get_type_hints(options)
    items = {}
    for item in map(copy.copy, fields(options)):
        item.type = types[item.name]
        if not item.metadata:
            is_simple = item.type in (bool, int, float, str) or get_origin(item.type) is Literal
            if not is_simple or item.default is MISSING or not item.init:
                raise TypeError(
                    f"{options.__name__}.{item.name} cannot be a flag. Make it a bool, an int, a float, a str or a "
                    "Literal, with a plain default. For a list, take a str such as 1+2+3, and split it yourself."
                )
            comment = re.search(rf"(?m)^    {item.name}: .*  # (.*)", inspect.getsource(options))
            item.metadata = option(item.default, comment[1] if comment else "", low=-LARGEST).metadata
        if "help" in item.metadata:
            items[item.name] = item
    return items


def nearest(word: str, choices: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(choices), 1)
    return f" Did you mean {matches[0]}?" if matches else ""


def checked(options: type, values: Mapping[str, object]) -> dict[str, Any]:
    """Convert the values to the types that `options` declares. A value of None counts as not given."""
    refuse_unknown(values, declared(options))
    items = declared(options)
    return {key: convert(options, key, value) for key, value in values.items() if is_given(items[key], value)}


def is_given(item: Field[Any], value: object) -> bool:
    """Return False for None, and for the text None, which is how a sweep's agent spells it."""
    takes_the_word = item.name in VERBATIM or "none" in get_args(item.type)
    return value is not None and (takes_the_word or str(value) != "None")


def refuse_unknown(keys: Iterable[str], known: Collection[str]) -> None:
    """Refuse all unknown keys in one message, so that the user can correct a config file in one go."""
    if lines := [f"unknown setting {key}.{nearest(key, known)} See --help." for key in keys if key not in known]:
        raise UserError("\n".join(lines))


def convert(options: type, key: str, value: object) -> Any:
    """Convert a flag's text or a Python value to the type of the option `key`."""
    item = declared(options)[key]
    if not is_list(item):
        return convert_one(item, item.type, value)

    if isinstance(value, str) and not item.metadata.get("words"):
        value = split_list(value)
    kind = get_args(item.type)[0]
    return tuple(dict.fromkeys(convert_one(item, kind, part) for part in as_list(value, key)))


def as_stored(value: object) -> object:
    """Return an option's value as a plain one, which for an Address is without its secrets."""
    return str(value) if isinstance(value, Address) else value


def split_list(text: str) -> list[str]:
    """Split a,b into its items, and also ['a', 'b'], which is how a sweep's agent spells a list."""
    if re.fullmatch(r"\[[^]]*\]|\([^)]*\)", text):
        return [part.strip(" '\"") for part in text[1:-1].split(",") if part.strip()]
    return [part.strip() for part in text.split(",")]


def is_list(item: Field[Any]) -> bool:
    return get_origin(item.type) is tuple


def as_list(value: object, name: str = "a list", most: int = MOST_ITEMS) -> list[Any]:
    if not isinstance(value, Iterable) or isinstance(value, (str, Mapping)):
        return [value]
    items = list(islice(value, most + 1))
    if len(items) > most:
        raise UserError(f"{name} has too many values: the limit is {most:,}.")
    return items


def convert_one(item: Field[Any], kind: Any, value: object) -> Any:
    """Convert one value, and refuse it if it is outside the option's range."""
    text = str(value)
    if kind in (int, float):
        return read_in_range(item.name, text, kind, item.metadata["low"], item.metadata["high"] or LARGEST)
    if kind is not str:
        choices = BOOLEANS if kind is bool else {str(choice).lower(): choice for choice in get_args(kind)}
        if text.lower() not in choices:
            raise UserError(f"{item.name} takes one of {', '.join(choices)}, not {value!r}.")
        return choices[text.lower()]

    if not isinstance(value, (str, Path)):
        raise UserError(f"{item.name} takes text, not {value!r}.")
    limit = item.metadata["high"] or MOST_CHARACTERS
    if len(text) > limit:
        raise UserError(f"{item.name} has {len(text):,} characters, and the limit is {limit:,}.")
    if item.metadata.get("url"):
        return Address(value if isinstance(value, str) else text)
    return os.path.expanduser(text) if item.metadata.get("path") else text


def read_in_range(name: str, text: str, kind: type, low: float, high: float) -> Any:
    """Read an int or a float, and refuse one outside the range."""
    number = read_number(text)
    if not low <= number <= high or (kind is int and number % 1):
        wanted = "a whole number" if kind is int else "a number"
        hint = " For a list of values, use ablate.py." if "," in text else ""
        raise UserError(f"{name} takes {wanted} from {low:,} to {high:,}, not {text!r}.{hint}")
    return kind(number)


def read_number(text: str) -> float:
    """Read a number, or return NaN. An int is tried first, since a float would round a large seed."""
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return math.nan
