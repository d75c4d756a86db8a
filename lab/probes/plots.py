"""Drawing curves with their intervals, in one style for eval.py and the reports."""

import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from lab.files import replacing
from lab.probes.rows import TITLES, Row

# Okabe and Ito's colours for colour-blind readers, without their yellow, then two of Paul Tol's.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933"]
MARKERS = "osD^vPX"
DASHES = ("-", "--", ":")
STYLE: Any = {"text.parse_math": False, "font.size": 11, "axes.titlesize": 11}  # a user's $ is text
CHANCE: Any = {"color": "0.45", "linestyle": "--", "linewidth": 1, "label": "chance"}


class Point(NamedTuple):
    x: float
    y: float
    low: float | None = None
    high: float | None = None


@dataclass
class Curve:
    label: str
    style: int  # an index: the same one always gives the same colour, marker and dashes
    points: Sequence[Point]


def colour(style: int) -> str:
    return COLOURS[style % len(COLOURS)]


@contextmanager
def figure(
    path: Path, shape: tuple[int, int] = (1, 1), size: tuple[float, float] = (6.0, 4.2), legend: bool = True
) -> Iterator[tuple[Figure, Any]]:
    """A figure and its (rows, columns) grid of axes to draw on. It is saved at the end."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        canvas = Figure(figsize=size, dpi=130, layout="constrained")
        yield canvas, canvas.subplots(*shape, squeeze=False, sharex=True, sharey=True)
        if legend:
            add_legend(canvas)
        with replacing(path) as file:
            canvas.savefig(file, format="png", metadata={"Software": None})


def add_legend(canvas: Figure) -> None:
    """One for all the axes, below them."""
    entries = {label: line for axes in canvas.axes for line, label in zip(*axes.get_legend_handles_labels())}
    if not entries:
        return
    characters_across = canvas.get_figwidth() * 10
    widest = min(32, max(map(len, entries))) + 5
    columns = max(1, min(len(entries), int(characters_across // widest)))
    canvas.set_figheight(canvas.get_figheight() + 0.22 * (len(entries) // columns))
    canvas.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=10)


def draw(
    axes: Axes, curves: Sequence[Curve], log_x: bool = True, training_length: int | None = None, markers: bool = True
) -> None:
    for curve in curves:
        draw_curve(axes, curve, markers, shade=min(0.15, 0.6 / len(curves)))
    xs = sorted({int(point.x) for curve in curves for point in curve.points})
    if log_x and xs:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_locator(NullLocator())
    if markers and xs:
        ticks = choose_ticks(xs, log_x)
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
    if training_length and xs and xs[0] <= training_length <= xs[-1]:
        axes.axvline(training_length, color="0.45", linestyle=":", linewidth=1.2, label="training length")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def draw_curve(axes: Axes, curve: Curve, markers: bool, shade: float) -> None:
    points = sorted(curve.points, key=lambda point: point.x)
    xs = [point.x for point in points]
    ys = [point.y for point in points]
    if curve.label == "chance":
        axes.plot(xs, ys, **CHANCE)
        return
    label = textwrap.fill(curve.label, 32)
    if label.startswith("_"):  # matplotlib would hide it
        label = " " + label
    dashes = DASHES[curve.style // len(COLOURS) % len(DASHES)]
    marker = MARKERS[curve.style % len(MARKERS)] if markers else None
    axes.plot(xs, ys, color=colour(curve.style), linestyle=dashes, marker=marker, markersize=4, label=label)
    lows = [point.y if point.low is None else point.low for point in points]
    highs = [point.y if point.high is None else point.high for point in points]
    axes.fill_between(xs, lows, highs, color=colour(curve.style), alpha=shade, linewidth=0)


def choose_ticks(xs: list[int], log_x: bool) -> list[int]:
    """At most ten of them."""
    powers_of_two = [x for x in xs if x.bit_count() == 1]
    if log_x and len(xs) > 10 and len(powers_of_two) > 3:
        xs = powers_of_two
    return xs[:: math.ceil(len(xs) / 10)]


def probe_figure(
    probe: str, curves: Sequence[Curve], unit: str, block_size: int | None, path: Path, arm: str = ""
) -> None:
    title, x_name = TITLES[probe]
    if arm:
        title = f"{arm}: {title}"
    if probe.startswith(("recall", "hits")) and unit != "accuracy":
        unit = "nats/token gained"
    counts_tokens = probe in ("length", "position", "chunked", "recall")
    with figure(path) as (_, [[axes]]):
        draw(axes, curves, log_x=probe != "decode", training_length=block_size if counts_tokens else None)
        axes.set(title=textwrap.fill(title, 60), xlabel=x_name, ylabel=unit)
        bottom, top = axes.get_ylim()
        if unit in ("share", "accuracy"):
            axes.set_ylim(-0.02, 1.02)
        if unit == "nats/token gained":  # or else noise around zero would fill the figure
            axes.set_ylim(min(bottom, -0.1), max(top, 0.5))
        if probe == "decode":
            axes.set_ylim(0, top * 1.05)
        if probe == "pairs":
            axes.axhline(0.5, **CHANCE)


def draw_probes(
    probes: Sequence[str], new: Sequence[Row], stored: Sequence[Row], block_size: int, folder: Path
) -> None:
    """A figure for each probe of one model, with a curve for each variant, from all rows on the new rows' targets."""
    for probe in dict.fromkeys(row.probe for row in new if row.probe.partition("_")[0] in probes):
        targets = {row.targets for row in new if row.probe == probe}
        rows = [row for row in stored if row.probe == probe and row.targets in targets]
        curves = []
        for style, variant in enumerate(dict.fromkeys(row.variant for row in rows)):
            own = [row for row in rows if row.variant == variant]
            points = [Point(row.x, row.value, row.low, row.high) for row in own if row.value is not None]
            if points:
                curves.append(Curve(variant, style, points))
        if curves:
            unit = next(row.unit for row in rows if row.value is not None)
            probe_figure(probe, curves, unit, block_size, folder / f"{probe}.png")
