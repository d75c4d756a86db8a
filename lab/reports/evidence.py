"""The tables and figures that set arms side by side. A table's first row is its header."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from lab.probes.rows import Row
from lab.reports.figures import FLOORS, SHOWN_VARIANT, Curve, Point, Style, display_name, distinct_styles, probe_figure
from lab.reports.tables import Table, number
from lab.study.results import Arm, Comparison, Measure, differences, mean
from lab.study.statistics import Difference


def value_name(axis: str, value: object) -> str:
    if axis in ("arm", "posenc"):
        return display_name(str(value)) if axis == "posenc" else str(value)
    return f"no {axis}" if value == "" else f"{axis}={value}"


def label(arm: Arm, axes: Iterable[str] | None = None) -> str:
    """Name an arm for a reader, as in 'RoPE, n_embd=64', by some of its axes or all."""
    return ", ".join(value_name(axis, arm.place[axis]) for axis in (arm.place if axes is None else axes))


def pair_label(pair: Comparison) -> str:
    return f"{label(pair.arm)} vs {label(pair.reference, [pair.axis])}"


def listed(names: Iterable[object], last_word: str = "and") -> str:
    *others, last = dict.fromkeys(map(str, names))
    return f"{', '.join(others)} {last_word} {last}" if others else last


def scored_rows(arms: Iterable[Arm], measure: Measure) -> list[Row]:
    return [row for arm in arms for row in arm.rows(measure).values()]


def mean_cell(arm: Arm, measure: Measure) -> str:
    """Give the mean over seeds, and say so if any seed is not in it."""
    values = arm.values(measure)
    is_partial = 0 < len(values) < len(arm.seeds)
    return number(mean(values)) + (f" ({len(values)} of {len(arm.seeds)} seeds)" if is_partial else "")


def difference_cell(difference: Difference | None, seeds: int) -> str:
    """Give the difference and its 95% interval. A star marks a clear one, which must be over all the seeds."""
    if difference is None:
        return "n/a"
    text = number(difference.value, "+") + (f" ±{number(difference.margin)}" if difference.has_interval else "")
    if difference.seeds < seeds:
        return f"{text} ({difference.seeds} of {seeds} seeds)"
    return f"{text}*" if difference.is_clear else text


def shared_seeds(pair: Comparison) -> int:
    return len(pair.arm.seeds.keys() & pair.reference.seeds.keys())


def finding(pair: Comparison, measure: Measure, difference: Difference | None) -> str:
    """Say what the comparison shows, in words that fit 'it is ... for the arm'."""
    if difference is None:
        return "not comparable" if pair.arm.rows(measure) else "not available"
    if difference.seeds < shared_seeds(pair):
        return "compared in only some seeds"
    if difference.value == difference.variance == 0:
        return "identical"
    if difference.seeds == 1:
        return "compared in one seed, which cannot show a clear difference,"
    if difference.is_clear:
        return "clearly higher" if difference.value > 0 else "clearly lower"
    return "not clearly different"


def covers(pair: Comparison, measure: Measure, difference: Difference) -> str:
    """Say what the interval is over."""
    text = f"{difference.units} {scored_rows([pair.arm], measure)[0].over}"
    if difference.seeds > 1:
        return f"{difference.seeds} seeds and {text}" if difference.units > 1 else f"{difference.seeds} seeds only"
    return f"{text} only" if difference.units > 1 else "nothing, so there is none"


def results_table(arms: Sequence[Arm], pairs: Sequence[Comparison], measures: Sequence[Measure]) -> Table:
    """Make a column for each measure. It has the arms' means, the paired differences, and the number of targets."""
    columns = [["arm", *map(label, arms), *(f"Δ {pair_label(pair)}" for pair in pairs), "targets"]]
    for measure in measures:
        rows = scored_rows(arms, measure)
        found = differences(pairs, measure)
        heading = f"{measure.name} ({listed((row.unit for row in rows), 'or')})"
        means = [mean_cell(arm, measure) for arm in arms]
        gaps = [difference_cell(found.get(pair), shared_seeds(pair)) for pair in pairs]
        counts = sorted({sum(row.totals.counts) for row in rows if row.totals})
        columns.append([heading, *means, *gaps, " or ".join(f"{count:,}" for count in counts)])
    return transposed(columns)


def transposed(rows: Sequence[Sequence[str]]) -> Table:
    return [list(column) for column in zip(*rows)]


def differences_table(pairs: Sequence[Comparison], measure: Measure) -> Table:
    header = ["comparison", "Δ ± 95% interval", "finding", "the interval is over", "due to the text", "could show"]
    rows = [header]
    found = differences(pairs, measure)
    for pair in pairs:
        difference = found.get(pair)
        details = ["", "", ""]
        if difference:
            details[0] = covers(pair, measure, difference)
        if difference and difference.seeds > 1 and difference.variance:
            details[1:] = (
                f"{difference.text_share:.0%}" if difference.units > 1 else "",
                number(difference.smallest_gap),
            )
        words = finding(pair, measure, difference).partition(",")[0]
        rows.append([pair_label(pair), difference_cell(difference, shared_seeds(pair)), words, *details])
    return rows


def band(x: float, values: Sequence[float]) -> Point:
    """Return the mean of the seeds' values, in a band from the lowest to the highest."""
    return Point(x, mean(values), min(values), max(values))


def points_of(arm: Arm, measures: Mapping[int, Measure]) -> list[Point]:
    """Return a point at each x where every seed that was probed has a value. One seed's band is its own interval."""
    points = []
    for x, measure in measures.items():
        rows, values = scored_rows([arm], measure), arm.values(measure)
        if values and len(values) == len(arm.all_rows(measure)):
            points.append(band(x, values) if len(arm.seeds) > 1 else Point(x, values[0], rows[0].low, rows[0].high))
    return points


def figure_groups(arms: Sequence[Arm], measures: Iterable[Measure]) -> list[list[Arm]]:
    """Group the arms that share a figure: they differ in the first axis alone, and scored the same targets."""
    groups = defaultdict(list)
    for arm in arms:
        if rows := [row for measure in measures for row in scored_rows([arm], measure)]:
            groups[tuple(arm.place.values())[1:], arm.task, rows[0].targets].append(arm)
    return list(groups.values())


def probe_pictures(arms: Sequence[Arm], probe: str, path: Path, variant: str = "") -> Iterator[Path]:
    """Draw a probe's curves, above their paired differences from the first arm."""
    variant = variant or SHOWN_VARIANT.get(probe, "plain")
    measures = {x: Measure(probe, variant, x) for arm in arms for x in arm.xs(probe, variant)}
    for place, group in enumerate(figure_groups(arms, measures.values()), 1):
        first = group[0]
        axis, *other_axes = first.place
        curves = []
        gaps = []
        for arm, style in zip(group, distinct_styles(arm.encoding for arm in group)):
            curves.append(Curve(label(arm, [axis]), style, points_of(arm, measures)))
            found = {x: Comparison(arm, first, axis).difference(measure) for x, measure in measures.items()}
            if points := [Point(x, *gap.interval) for x, gap in found.items() if gap and arm is not first]:
                gaps.append(Curve(arm.name, style, points))
        for floor, name in FLOORS.items():
            if points := points_of(first, {x: Measure(probe, floor, x) for x in measures}):
                curves.append(Curve(name, Style(0), points))
        unit = next(row.unit for measure in measures.values() for row in scored_rows(group, measure))
        block_size = first.block_size if len({arm.block_size for arm in group}) == 1 else None
        own_path = path.with_stem(f"{path.stem}-{place}") if place > 1 else path
        subtitle = ", ".join(filter(None, [label(first, other_axes), variant.removeprefix("plain")]))
        probe_figure(probe, curves, unit, block_size, own_path, subtitle, gaps)
        yield own_path
