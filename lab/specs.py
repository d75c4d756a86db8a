"""These helpers read and rewrite the parts of an encoding's string, such as `rope:base=500+alibi/none`."""

import math
import re
from collections.abc import Collection, Iterable

import posenc
from lab.options import read_number


def part_names(spec: str) -> list[str]:
    return [posenc.split_spec(part)[0] for part in posenc.part_specs(spec)]


def with_parts(spec: str, parts: Iterable[str]) -> str:
    """Return the string with these parts in place of its own, and with the same + and / between them."""
    separators = [] if posenc.is_one_part(spec) else re.findall(f"/|{posenc.PLUS}", spec)
    return "".join(part + separator for part, separator in zip(parts, [*separators, ""]))


def split_option(spec: str, axis: str) -> tuple[float | None, str]:
    """Split 'rope:base=500+alibi' at 'rope:base' into 500 and 'rope+alibi'. The value is None if it is not there."""
    wanted, key = axis.split(":")
    if part_names(spec).count(wanted) != 1:
        return None, spec
    parts = posenc.part_specs(spec)
    place = part_names(spec).index(wanted)
    _, options = posenc.split_spec(parts[place])
    default = getattr(posenc.ENCODINGS[wanted], key, None) or None  # a default of 0 means off, or as the model needs
    value = read_number(str(options.pop(key, default)))
    if math.isnan(value):
        return None, spec
    parts[place] = posenc.join_spec(wanted, options)
    value = int(value) if value % 1 == 0 else value  # a whole number is shown as 10000, and not as 10000.0
    return value, with_parts(spec, parts)


def option_axes(specs: Collection[str]) -> list[str]:
    """Find the options that vary among encodings: rope:base=500 beside rope:base=5000 gives `rope:base`."""
    parts = [posenc.split_spec(part) for spec in specs for part in posenc.part_specs(spec)]
    given = dict.fromkeys(f"{name}:{key}" for name, options in parts for key in options)
    return [axis for axis in given if len({split_option(spec, axis)[0] for spec in specs} - {None}) > 1]
