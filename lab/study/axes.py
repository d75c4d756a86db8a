"""The axes that hide in a list of encodings: rope:base=500 beside rope:base=5000 makes `rope:base` one."""

import math
from collections.abc import Collection

import posenc
from lab.options import read_number


def split_option(spec: str, axis: str) -> tuple[float | None, str]:
    """('rope:base=500+alibi', 'rope:base') -> (500, 'rope+alibi'). The value is None unless one part has a number."""
    wanted, key = axis.split(":")
    if posenc.part_names(spec).count(wanted) != 1:
        return None, spec
    parts = posenc.part_specs(spec)
    place = posenc.part_names(spec).index(wanted)
    _, options = posenc.split_spec(parts[place])
    default = getattr(posenc.ENCODINGS[wanted], key, None) or None  # a default of 0 means off, or as the model needs
    value = read_number(str(options.pop(key, default)))
    if math.isnan(value):
        return None, spec
    parts[place] = posenc.join_spec(wanted, options)
    value = int(value) if value % 1 == 0 else value  # 10000, not 10000.0
    return value, posenc.with_parts(spec, parts)


def option_axes(specs: Collection[str]) -> list[str]:
    """The numeric options that take several values."""
    parts = [posenc.split_spec(part) for spec in specs for part in posenc.part_specs(spec)]
    given = dict.fromkeys(f"{name}:{key}" for name, options in parts for key in options)
    return [axis for axis in given if len({split_option(spec, axis)[0] for spec in specs} - {None}) > 1]
