"""How an encoding looks in every figure, and how curves are drawn with their intervals, for eval.py and the reports.

Every figure is as wide as a paper's column, and is saved twice: as a PNG, and as a vector PDF. Colour never carries a
difference alone: lines differ in marker or dashes too, so they can be told apart in grey.
"""

import math
import textwrap
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import Normal
from matplotlib.ticker import MaxNLocator

import posenc
from data.files import replacing
from lab.probes.rows import Row, titles
from lab.specs import with_parts

# Okabe and Ito's colours for colour-blind readers, without their yellow, then two of Paul Tol's.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933")
DASHES = ("-", "--", ":", "-.", (0, (8, 2)))
MARKERS = "os^DvPX<>p*"  # 9, 5 and 11 share no factor, so counting through all three gives every combination
# The built-in encodings. The place of each gives its style, so a new one goes at the end.
BUILT_IN = {
    "rope": "RoPE",
    "alibi": "ALiBi",
    "t5": "T5",
    "sinusoidal": "Sinusoidal",
    "learned": "Learned",
    "xpos": "xPos",
    "none": "NoPE",
    "pope": "PoPE",
    "kerple": "KERPLE",
    "cope": "CoPE",
    "fire": "FIRE",
    "shaw": "Shaw",
    "txl": "Transformer-XL",
    "fox": "FoX",
    "ssmax": "SSMax",
    "path": "PaTH",
    "stickbreaking": "Stick-breaking",
    "shift": "Key shift",
    "canon": "Canon",
    "sink": "Sink",
    "inkling": "Inkling",
    "lerope": "LeRoPE",
    "harmonic": "Harmonic",
}
SHOWN_VARIANT = {"order": "shuffle", "pairs": "exchange", "decode": "readout"}  # beside other models; otherwise plain
FLOORS = {"chance": "chance", "bigram": "a table of bigram counts"}  # variants that no model made, and their labels

COLUMN = 3.3  # inches
STYLE: Any = {
    "text.parse_math": False,  # a user's $ is text
    # Text is drawn as outlines. Publishers refuse Type 3 fonts, and embedding TrueType doubles the time of a figure.
    "path.effects": [Normal()],
    "axes.titley": 1.0,  # or every drawing would measure the ticks again, to place the title
    "font.size": 7,
    "axes.titlesize": 8,
    "figure.titlesize": 8,
    "figure.labelsize": 7,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "legend.handlelength": 3.2,  # long enough to show the dashes
}
GUIDE: Any = {"color": "0.45", "linewidth": 0.8}


class Style(NamedTuple):
    number: int  # which chooses the colour, the marker and the dashes
    filled: bool = False  # only a built-in encoding with no options is, so nothing else can pass for one

    @property
    def in_grey(self) -> tuple[int, bool]:
        return self.number % (len(MARKERS) * len(DASHES)), self.filled

    @property
    def keywords(self) -> dict[str, Any]:
        """Return the style as arguments for matplotlib's `plot`."""
        return {
            "color": COLOURS[self.number % len(COLOURS)],
            "marker": MARKERS[self.number % len(MARKERS)],
            "linestyle": DASHES[self.number % len(DASHES)],
            "fillstyle": "full" if self.filled else "none",
        }


class Point(NamedTuple):
    x: float
    y: float
    low: float | None = None
    high: float | None = None


@dataclass
class Curve:
    label: str
    style: Style
    points: Sequence[Point]


def display_name(spec: str) -> str:
    """'rope:base=500+alibi' -> 'RoPE (base=500) + ALiBi'. A plugin keeps the name that it registered."""
    parts = []
    for part in posenc.part_specs(spec):
        name, _, options = part.partition(":")
        name = BUILT_IN.get(name, name)
        parts.append(f" {name} ({options.replace(':', ', ')}) " if options else f" {name} ")  # lines break at spaces
    return with_parts(spec, parts).strip()


def distinct_styles(specs: Iterable[str]) -> list[Style]:
    """Return a style for each encoding. It depends on the string alone, unless it would repeat one in grey."""
    styles: list[Style] = []
    for spec in specs:
        style = Style(list(BUILT_IN).index(spec), filled=True) if spec in BUILT_IN else Style(zlib.crc32(spec.encode()))
        taken = {earlier.in_grey for earlier in styles}
        choices = [style, *(Style(style.number + step) for step in range(1, len(styles) + 1))]
        styles.append(next((choice for choice in choices if choice.in_grey not in taken), style))
    return styles


@contextmanager
def figure(
    path: Path, shape: tuple[int, int] = (1, 1), height: float = 2.4, width: float = COLUMN
) -> Iterator[tuple[Figure, Any]]:
    """Yield a figure and its (rows, columns) grid of axes. At the end it is saved, with a PDF beside it."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        canvas = Figure(figsize=(width, height), dpi=200, layout="constrained")
        yield canvas, canvas.subplots(*shape, squeeze=False, sharex="col")
        add_legend(canvas)
        with replacing(path) as file:
            canvas.savefig(file, format="png", metadata={"Software": None})
        canvas.set_layout_engine(None)  # or the PDF would compute the layout again
        with replacing(path.with_suffix(".pdf")) as file:
            canvas.savefig(file, format="pdf", metadata={"CreationDate": None})


def add_legend(canvas: Figure) -> None:
    """Put the legend of the first axes below all of them."""
    lines, labels = canvas.axes[0].get_legend_handles_labels()
    if labels:
        columns = max(1, 62 // (max(map(len, labels)) + 10))  # 62 letters fit across, and a line's sample takes 10
        canvas.set_figheight(canvas.get_figheight() + 0.15 * len(labels) / columns)
        canvas.legend(lines, map(wrapped, labels), loc="outside lower center", ncols=columns, frameon=False)


def wrapped(title: str, width: int = 46) -> str:
    return "\n".join(textwrap.fill(line, width, break_long_words=False) for line in title.splitlines())


def draw(axes: Axes, curves: Sequence[Curve], log_x: bool = True, training_length: int | None = None) -> None:
    for curve in curves:
        draw_curve(axes, curve, shade=min(0.15, 0.6 / len(curves)))
    xs = sorted({point.x for curve in curves for point in curve.points})
    if log_x and xs:
        ticks = xs[:: -math.ceil(len(xs) / 7)]  # from the end, which is always among them
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:.10g}" for tick in ticks])
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if training_length and xs and xs[0] <= training_length <= xs[-1]:
        axes.axvline(training_length, linestyle=":", label="training length", **GUIDE)
    axes.grid(alpha=0.25)


def draw_curve(axes: Axes, curve: Curve, shade: float) -> None:
    xs, ys, lows, highs = np.array(sorted(curve.points), float).reshape(-1, 4).T  # a missing bound becomes NaN
    if curve.label in FLOORS.values():
        axes.plot(xs, ys, label=curve.label, linestyle="--" if curve.label == "chance" else "-", **GUIDE)
        return
    label = f" {curve.label}"  # without the space, matplotlib would hide one that starts with _
    [line] = axes.plot(xs, ys, label=label, markevery=max(1, len(xs) // 8), **curve.style.keywords)
    axes.fill_between(xs, lows, highs, color=line.get_color(), alpha=shade, linewidth=0)


@contextmanager
def curves_figure(
    path: Path,
    curves: Sequence[Curve],
    x_name: str,
    differences: Sequence[Curve] = (),
    baseline: str = "",
    **drawing: Any,
) -> Iterator[Axes]:
    """Yield the axes that hold the curves. Any `differences` from the baseline go in a second panel, below them."""
    n_panels = 2 if differences else 1
    with figure(path, (n_panels, 1), height=1.2 + 1.2 * n_panels) as (_, grid):
        top, bottom = grid[0, 0], grid[-1, 0]
        if differences:
            draw(bottom, differences, **drawing)
            bottom.axhline(0, **GUIDE)
            bottom.set_ylabel(wrapped(f"Δ vs {baseline}", 24))
        draw(top, curves, **drawing)
        bottom.set_xlabel(x_name)
        yield top


def probe_figure(
    probe: str,
    curves: Sequence[Curve],
    unit: str,
    block_size: int | None,
    path: Path,
    subtitle: str = "",
    differences: Sequence[Curve] = (),
) -> None:
    """Draw a probe's curves, and any `differences` from the first of them."""
    title, x_name = titles(probe)
    counts_tokens = probe in ("length", "position", "chunked", "recall", "passkey")
    drawing = {
        "log_x": all(point.x > 0 for curve in curves for point in curve.points),
        "training_length": block_size if counts_tokens else None,
    }
    with curves_figure(path, curves, x_name, differences, curves[0].label, **drawing) as axes:
        axes.set(title=wrapped(f"{title}\n{subtitle}"), ylabel=unit)
        if probe.startswith(("recall", "hits", "decode")):  # or else noise would fill the figure
            axes.update_datalim([(1, 0), (1, 0.5)], updatex=False)
            axes.autoscale_view()
        if probe in ("exact", "passkey"):
            axes.set_ylim(-0.04, 1.04)
        if probe == "pairs":
            axes.axhline(0.5, label="chance", linestyle="--", **GUIDE)


def as_points(rows: Iterable[Row], probe: str, variant: str) -> list[Point]:
    chosen = [row for row in rows if (row.probe, row.variant) == (probe, variant)]
    return [Point(row.x, row.value, row.low, row.high) for row in chosen if row.value is not None]


def drawable(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """Group the rows that have a value and lie on a curve by their probe."""
    by_probe = defaultdict(list)
    for row in rows:
        if row.value is not None and row.probe not in ("text", "tuning", "verdict"):
            by_probe[row.probe].append(row)
    return by_probe


def draw_probes(new: Sequence[Row], stored: Sequence[Row], block_size: int, folder: Path) -> None:
    """Draw each probe of one model, with a curve for each variant, from all rows on the new rows' targets."""
    shown = {(row.probe, row.targets) for row in new}
    for probe, rows in drawable(row for row in stored if (row.probe, row.targets) in shown).items():
        variants = dict.fromkeys(row.variant for row in rows)
        curves = [
            Curve(FLOORS.get(name, name), Style(number), as_points(rows, probe, name))
            for number, name in enumerate(variants)
        ]
        probe_figure(probe, curves, rows[0].unit, block_size, folder / f"{probe}.png")
