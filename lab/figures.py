"""Drawing curves with their intervals, in one style for eval.py and the reports."""

import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from lab.files import replacing
from lab.probes.rows import TITLES, Row

# Okabe and Ito's colours for colour-blind readers, without their yellow, then two of Paul Tol's.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933"]
MARKERS = "osD^vPX"
Point = tuple[float, float, float | None, float | None]  # x, y, and y's bounds


@dataclass
class Curve:
    label: str
    style: int  # an index: the same one always gives the same colour, marker and dashes
    points: Sequence[Point]


def colour(style: int) -> str:
    return COLOURS[style % len(COLOURS)]


def new_figure(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (6.0, 4.2), **shared: Any
) -> tuple[Figure, Any]:
    matplotlib.rcParams.update({"text.parse_math": False, "font.size": 11, "axes.titlesize": 11})  # users' $ is text
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def draw(
    axes: Axes, curves: Sequence[Curve], log_x: bool = True, mark: int | None = None, markers: bool = True
) -> None:
    """`mark` is the training length."""
    shade = min(0.15, 0.6 / max(len(curves), 1))
    for curve in curves:
        points = sorted(curve.points, key=lambda point: point[0])
        xs, ys = [p[0] for p in points], [p[1] for p in points]
        if curve.label == "chance":
            axes.plot(xs, ys, color="0.45", linestyle="--", linewidth=1, label="chance")
            continue
        dashes = ("-", "--", ":")[curve.style // len(COLOURS) % 3]
        marker = MARKERS[curve.style % len(MARKERS)] if markers else None
        label = " " * curve.label.startswith("_") + textwrap.fill(curve.label, 32)  # a leading _ would hide it
        axes.plot(xs, ys, color=colour(curve.style), linestyle=dashes, marker=marker, markersize=4, label=label)
        low, high = ([p[1] if p[side] is None else p[side] for p in points] for side in (2, 3))
        axes.fill_between(xs, low, high, color=colour(curve.style), alpha=shade, linewidth=0)  # type: ignore[arg-type]
    ticks = sorted({int(point[0]) for curve in curves for point in curve.points})
    if log_x and ticks:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_locator(NullLocator())
    if markers and ticks:
        powers = [tick for tick in ticks if tick.bit_count() == 1]
        ticks = powers if log_x and len(ticks) > 10 and len(powers) > 3 else ticks
        ticks = ticks[:: -(-len(ticks) // 10)]
        axes.set_xticks(ticks, [str(tick) for tick in ticks])
    if mark and ticks and ticks[0] <= mark <= ticks[-1]:
        axes.axvline(mark, color="0.45", linestyle=":", linewidth=1.2, label="training length")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def save(figure: Figure, path: Path, legend: bool = True) -> Path:
    entries = {label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels())}
    if legend and entries:
        columns = max(1, min(len(entries), int(figure.get_figwidth() * 10 // (min(32, max(map(len, entries))) + 5))))
        figure.set_figheight(figure.get_figheight() + 0.22 * (len(entries) // columns))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=10)
    with replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format="png", metadata={"Software": None})
    return path


def probe_figure(
    probe: str, curves: Sequence[Curve], unit: str, block_size: int | None, path: Path, arm: str = ""
) -> Path:
    figure, [[axes]] = new_figure()
    draw(axes, curves, probe != "decode", block_size if probe in ("length", "position", "chunked", "recall") else None)
    unit = "nats/token gained" if probe == "recall" and unit != "accuracy" else unit
    axes.set(title=textwrap.fill(f"{arm}: " * bool(arm) + TITLES[probe][0], 60), xlabel=TITLES[probe][1], ylabel=unit)
    if unit in ("share", "accuracy"):
        axes.set_ylim(-0.02, 1.02)
    if probe == "decode":
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    if probe == "pairs":
        axes.axhline(0.5, color="0.45", linestyle="--", linewidth=1, label="chance")
    if unit == "nats/token gained":  # or else noise around zero would fill the figure
        axes.set_ylim(min(axes.get_ylim()[0], -0.1), max(axes.get_ylim()[1], 0.5))
    return save(figure, path)


def draw_rows(probe: str, rows: Sequence[Row], block_size: int, folder: Path) -> list[Path]:
    """One probe of one model, with a curve for each variant."""
    variants = dict.fromkeys(row.variant for row in rows)
    curves = [
        Curve(
            variant,
            style,
            [(r.x, r.value, r.low, r.high) for r in rows if r.variant == variant and r.value is not None],
        )
        for style, variant in enumerate(variants)
    ]
    units = [row.unit for row in rows if row.value is not None]
    drawn = [curve for curve in curves if curve.points]
    return [probe_figure(probe, drawn, units[0], block_size, folder / f"{probe}.png")] if drawn else []
