"""This module draws curves with their intervals, for eval.py and for a study's report.

Every figure is as wide as a paper's column, and is saved twice: as a PNG, and as a vector PDF. Colour never carries a
difference alone: lines differ in marker or dashes too, so they can be told apart in grey.
"""

import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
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
NAMES = {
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
SHOWN_VARIANT = {"order": "shuffle", "pairs": "exchange", "decode": "readout"}  # a report draws these in place of plain
FLOORS = {"chance": "chance", "bigram": "a table of bigram counts"}  # variants that no model made, and their labels

COLUMN = 3.3  # a paper's column is this many inches wide
STYLE: Any = {
    "text.parse_math": False,  # a user's $ is text
    # Text is drawn as outlines. Publishers refuse Type 3 fonts, and embedding TrueType doubles the time of a figure.
    "path.effects": [Normal()],
    "axes.titley": 1.0,  # a fixed place for the title saves measuring the ticks at every drawing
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


class Point(NamedTuple):
    x: float
    y: float | None
    low: float | None = None
    high: float | None = None


class Curve(NamedTuple):
    label: str
    points: Sequence[Point]


def display_name(spec: str) -> str:
    """Name an encoding for a reader: 'rope:base=500+alibi' becomes 'RoPE (base=500) + ALiBi'."""
    parts = []
    for part in posenc.part_specs(spec):
        name, _, options = part.partition(":")
        name = NAMES.get(name, name)
        parts.append(f" {name} ({options.replace(':', ', ')}) " if options else f" {name} ")  # lines break at spaces
    return with_parts(spec, parts).strip()


@contextmanager
def figure(
    path: Path, shape: tuple[int, int] = (1, 1), height: float = 2.4, width: float = COLUMN
) -> Iterator[tuple[Figure, Any]]:
    """Yield a figure and its (rows, columns) grid of axes. At the end it is saved, with a PDF beside it."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name may be in a script that the font lacks
        canvas = Figure(figsize=(width, height), dpi=200, layout="constrained")
        yield canvas, canvas.subplots(*shape, squeeze=False, sharex="col")
        add_legend(canvas)
        with replacing(path) as file:
            canvas.savefig(file, format="png", metadata={"Software": None})
        canvas.set_layout_engine(None)  # the PDF then reuses the layout of the PNG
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
    """Draw each curve in its band. A curve's place in the list chooses its colour, its marker and its dashes."""
    for (label, points), colour, marker, dashes in zip(curves, cycle(COLOURS), cycle(MARKERS), cycle(DASHES)):
        xs, ys, lows, highs = np.array(sorted(points), float).reshape(-1, 4).T  # a missing bound becomes NaN
        if label in FLOORS.values():
            axes.plot(xs, ys, label=label, linestyle="--" if label == "chance" else "-", **GUIDE)
            continue
        # Without the leading space, matplotlib would hide a label that starts with an underscore.
        axes.plot(xs, ys, label=f" {label}", color=colour, marker=marker, linestyle=dashes, markevery=len(xs) // 8 or 1)
        axes.fill_between(xs, lows, highs, color=colour, alpha=min(0.15, 0.6 / len(curves)), linewidth=0)

    places = sorted({point.x for curve in curves for point in curve.points})
    if log_x and places and places[0] > 0:
        ticks = places[:: -math.ceil(len(places) / 7)]  # counted from the last, so that it is among them
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:.10g}" for tick in ticks])
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if training_length and places and places[0] <= training_length <= places[-1]:
        axes.axvline(training_length, linestyle=":", label="training length", **GUIDE)
    axes.grid(alpha=0.25)


@contextmanager
def curves_figure(
    path: Path, curves: Sequence[Curve], x_name: str, differences: Sequence[Curve] = (), **drawing: Any
) -> Iterator[Axes]:
    """Yield the axes that hold the curves. Any `differences` of each from the first go in a second panel."""
    n_panels = 1 + any(curve.points for curve in differences)
    with figure(path, (n_panels, 1), height=1.2 + 1.2 * n_panels) as (_, grid):
        top, bottom = grid[0, 0], grid[-1, 0]
        if n_panels == 2:
            draw(bottom, differences, **drawing)
            bottom.axhline(0, **GUIDE)
            bottom.set_ylabel(wrapped(f"Δ vs {curves[0].label}", 24))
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
    with curves_figure(
        path, curves, x_name, differences, training_length=block_size if counts_tokens else None
    ) as axes:
        axes.set(title=wrapped(f"{title}\n{subtitle}"), ylabel=unit)
        # A minimum range on the y axis keeps noise from filling the figure.
        if probe.startswith(("recall", "hits", "decode")):
            axes.update_datalim([(1, 0), (1, 0.5)], updatex=False)
            axes.autoscale_view()
        if probe in ("exact", "passkey"):
            axes.set_ylim(-0.04, 1.04)
        if probe == "pairs":
            axes.axhline(0.5, label="chance", linestyle="--", **GUIDE)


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
        points = defaultdict(list)
        for row in rows:
            points[row.variant].append(Point(row.x, row.value, row.low, row.high))
        curves = [Curve(FLOORS.get(variant, variant), own) for variant, own in points.items()]
        probe_figure(probe, curves, rows[0].unit, block_size, folder / f"{probe}.png")
