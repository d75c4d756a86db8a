"""How an encoding looks and what it is called, the same in every figure and table.

Colour never carries a difference alone: lines differ in marker or dashes too, so they can be told apart in grey.
"""

import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import posenc

# Okabe and Ito's colours for colour-blind readers, without their yellow, then two of Paul Tol's.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933")
BLUE, RED, GREEN, PINK, ORANGE, SKY, BLACK, WINE, OLIVE = COLOURS
DASHES = ((), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2))  # lengths of line and gap, in turn
SOLID, DASHED, DOTTED, DASH_DOT, LONG = DASHES
MARKERS = "os^DvPX<>p*"  # 9, 5 and 11 share no factor, so counting through all three gives every combination


class Style(NamedTuple):
    colour: str
    marker: str
    dashes: tuple[float, ...]
    filled: bool = True  # only a built-in encoding with no options is, so nothing else can pass for one

    @property
    def in_grey(self) -> tuple[object, ...]:
        return self.marker, self.dashes, self.filled

    @property
    def keywords(self) -> dict[str, Any]:
        """For matplotlib's `plot`."""
        return {
            "color": self.colour,
            "marker": self.marker,
            "linestyle": (0, self.dashes) if self.dashes else "-",
            "markerfacecolor": self.colour if self.filled else "white",
        }


BUILT_IN = {
    "rope": ("RoPE", Style(BLUE, "o", SOLID)),
    "alibi": ("ALiBi", Style(RED, "s", DASHED)),
    "t5": ("T5", Style(GREEN, "D", DASH_DOT)),
    "sinusoidal": ("Sinusoidal", Style(PINK, "^", LONG)),
    "learned": ("Learned", Style(ORANGE, "v", SOLID)),
    "none": ("NoPE", Style(BLACK, "X", DOTTED)),
    "xpos": ("xPos", Style(SKY, "P", DASHED)),
    "pope": ("PoPE", Style(WINE, "<", DASH_DOT)),
    "kerple": ("KERPLE", Style(OLIVE, ">", LONG)),
    "fire": ("FIRE", Style(RED, "*", SOLID)),
    "shaw": ("Shaw", Style(GREEN, "p", DOTTED)),
    "cope": ("CoPE", Style(BLUE, "^", DOTTED)),
    "fox": ("FoX", Style(ORANGE, "D", DASHED)),
    "txl": ("Transformer-XL", Style(PINK, "s", DOTTED)),
    "shift": ("Key shift", Style(OLIVE, "o", DASH_DOT)),
    "ssmax": ("SSMax", Style(SKY, "v", LONG)),
    "stickbreaking": ("Stick-breaking", Style(WINE, "P", SOLID)),
    "path": ("PaTH", Style(BLACK, "*", LONG)),
}


def display_name(spec: str) -> str:
    """'rope:base=500+alibi' -> 'RoPE (base=500)+ALiBi'. A plugin keeps the name that it registered."""
    parts = []
    for part in posenc.part_specs(spec):
        name, _, options = part.partition(":")
        if name in BUILT_IN:
            name, _ = BUILT_IN[name]
        parts.append(f"{name} ({options.replace(':', ', ')})" if options else name)
    return posenc.with_parts(spec, parts)


def numbered_style(number: int) -> Style:
    """For what is no encoding: a head, or a variant of a probe."""
    colour = COLOURS[number % len(COLOURS)]
    marker = MARKERS[number % len(MARKERS)]
    dashes = DASHES[number % len(DASHES)]
    return Style(colour, marker, dashes, filled=False)


def encoding_style(spec: str) -> Style:
    """It depends on the string alone, and not on what else a study holds."""
    if spec in BUILT_IN:
        _, style = BUILT_IN[spec]
        return style
    return numbered_style(zlib.crc32(spec.encode()))


def distinct_styles(specs: Iterable[str]) -> list[Style]:
    """For lines that share a figure. One that would look like an earlier one in grey gets a spare style."""
    styles: list[Style] = []
    for spec in specs:
        style = encoding_style(spec)
        taken = {earlier.in_grey for earlier in styles}
        if style.in_grey in taken:
            spares = [numbered_style(number) for number in range(len(MARKERS) * len(DASHES))]
            spares = [spare for spare in spares if spare.in_grey not in taken]
            colours = [earlier.colour for earlier in styles]
            style = min(spares, key=lambda spare: colours.count(spare.colour), default=style)
        styles.append(style)
    return styles
