"""These figures set arms side by side. They show the probes, the training curves, and a measure along an axis."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import starmap
from pathlib import Path

from lab import checkpoint
from lab.probes.inputs import ProbeInput
from lab.reports.answer import LOSS, VALIDATION
from lab.reports.evidence import label, scored_rows
from lab.reports.figures import FLOORS, SHOWN_VARIANT, Curve, Point, curves_figure, probe_figure, wrapped
from lab.reports.pictures import inspect
from lab.study.plan import Job
from lab.study.results import Arm, Comparison, Measure, mean, rows_of
from lab.training.folder import read_metrics

METRICS = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    "copy_gain": "Recall inside the training length",
}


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
        for arm in group:
            curves.append(Curve(label(arm, [axis]), points_of(arm, measures)))
            found = {x: Comparison(arm, first, axis).difference(measure) for x, measure in measures.items()}
            gaps.append(Curve("", [Point(x, *gap.interval) for x, gap in found.items() if gap and arm is not first]))
        for floor, name in FLOORS.items():
            if points := points_of(first, {x: Measure(probe, floor, x) for x in measures}):
                curves.append(Curve(name, points))
        unit = next(row.unit for measure in measures.values() for row in scored_rows(group, measure))
        block_size = first.block_size if len({arm.block_size for arm in group}) == 1 else None
        own_path = path.with_stem(f"{path.stem}-{place}") if place > 1 else path
        subtitle = ", ".join(filter(None, [label(first, other_axes), variant.removeprefix("plain")]))
        probe_figure(probe, curves, unit, block_size, own_path, subtitle, gaps)
        yield own_path


def axis_pictures(arms: list[Arm], measure: Measure, folder: Path) -> Iterator[Path]:
    """Draw the measure along each axis of numbers, with a line for each setting of the other axes."""
    scored = [arm for arm in arms if arm.rows(measure)]
    rows = scored_rows(arms, measure)
    if len({row.targets for row in rows}) != 1 or len({arm.task for arm in scored}) != 1:
        return
    for axis, value in arms[0].place.items():
        if type(value) in (int, float):
            lines = defaultdict(list)
            for arm in scored:
                name = label(arm, [other for other in arm.place if other != axis])
                lines[name].append(band(arm.place[axis], arm.values(measure)))
            path = folder / f"{file_stem(axis)}-{file_stem(measure.name)}.png"
            with curves_figure(path, list(starmap(Curve, lines.items())), axis) as axes:
                axes.set(title=measure.name.capitalize(), ylabel=rows[0].unit)
            yield path


def training_pictures(arms: list[Arm], folder: Path) -> Iterator[Path]:
    for place, group in enumerate(figure_groups(arms, [LOSS, VALIDATION]), 1):
        axis, *other_axes = group[0].place
        for metric, title in METRICS.items():
            curves = []
            for arm in group:
                by_update = defaultdict(list)
                for line in (line for job in arm.jobs if rows_of(job) for line in read_metrics(job.folder)):
                    if metric in line:
                        by_update[line["iter"]].append(line[metric])
                curves.append(Curve(label(arm, [axis]), [band(*each) for each in by_update.items()]))
            if any(curve.points for curve in curves):
                path = folder / (f"{metric}-{place}.png" if place > 1 else f"{metric}.png")
                is_accuracy = (metric, group[0].jobs[0].experiment.settings.data) == ("copy_gain", "recall")
                with curves_figure(path, curves, "updates", log_x=False) as axes:
                    axes.set_title(wrapped(f"{title}\n{label(group[0], other_axes)}"))
                    axes.set_ylabel("accuracy" if is_accuracy else "nats/token")
                yield path


def inspect_pictures(job: Job, folder: Path) -> list[Path]:
    model, tokenizer = checkpoint.unpack(checkpoint.load(job.folder))
    list(inspect(ProbeInput(model, tokenizer, job.experiment.corpus.val.documents(), samples=16, folder=folder)))
    return sorted(folder.glob("inspect-*.png"))


def file_stem(name: str) -> str:
    return "-".join(re.findall(r"\w+", name, re.ASCII))
