"""A study's figures. Lines are means over seeds, and bands run from the lowest seed to the highest."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import mean

from lab.probes import plots
from lab.probes.styles import distinct_styles, numbered_style
from lab.study.document import Picture
from lab.study.results import Arm, Measure, band, baseline_of, by_targets, seed_differences
from lab.study.sweeps import Sweep
from lab.study.tables import capitalized

METRICS = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    "copy_gain": "Recall at a quarter of the training length",
}
CAPTIONS = {
    "length": "The same targets at every length, with no extension method. Lower is better.",
    "recall": "A span is repeated after this distance. Only a score above zero or chance shows that it was copied.",
    "hits": "Real text, with nothing planted. Above zero, the model gains from what lies that far back.",
    "hits_near": "Repeats that a truncated context holds too. Below zero, the long context does harm.",
    "hits_other": "Tokens that repeat nothing rare. Below zero, the long context does harm.",
    "order": "All but the nearest words are shuffled. Zero means that their order does not matter to the model.",
    "pairs": "How often the real sentence is the likelier one.",
    "position": "Each point is the mean over the stretch that ends there, so each has other targets.",
    "chunked": "The figure that papers report. Longer windows gain just by having fewer tokens with little context.",
    "decode": "Mean error in tokens, on held-out windows. Layer 0 is the embeddings.",
}


def unit_of(arm: Arm, probe: str) -> str:
    return arm.select(probe).dropna(subset="value")["unit"].iloc[0]


def numbered(folder: Path, name: str, group: int) -> Path:
    return folder / (f"{name}-{group + 1}.png" if group else f"{name}.png")


def probe_pictures(arms: list[Arm], probe: str, folder: Path) -> Iterator[Picture]:
    """One for each group of arms in one level that scored the same targets."""
    variant = plots.SHOWN_VARIANT.get(probe, "plain")
    drawn = [arm for arm in arms if arm.curve(probe, variant).points]
    for i, group in enumerate(by_targets(drawn, probe)):
        curves = [arm.curve(probe, variant) for arm in group]
        chance = group[0].curve(probe, "chance")
        if chance.points:
            curves.append(replace(chance, label="chance"))
        block_sizes = {arm.settings.block_size for arm in group}
        shared_block_size = block_sizes.pop() if len(block_sizes) == 1 else None
        path = numbered(folder, probe, i)
        plots.probe_figure(probe, curves, unit_of(group[0], probe), shared_block_size, path, group[0].level)
        yield Picture(path, CAPTIONS[probe])


def training_pictures(arms: list[Arm], folder: Path) -> Iterator[Picture]:
    for metric, title in METRICS.items():
        logged = [arm for arm in arms if metric in arm.metrics]
        for i, group in enumerate(by_targets(logged, "length")):
            curves = [plots.Curve(arm.short_label, arm.style, band(arm.metrics, "iter", metric)) for arm in group]
            path = numbered(folder, metric, i)
            is_dense = max(len(curve.points) for curve in curves) > 12
            with plots.curves_figure(path, curves, "updates", log_x=False, dense=is_dense) as axes:
                axes.set(title=plots.wrapped(f"{title}\n{group[0].level}"), ylabel="nats/token")
            yield Picture(path)


def seeds_picture(arms: list[Arm], title: str, key: Measure, path: Path) -> Picture:
    with plots.figure(path, height=0.6 + 0.24 * len(arms)) as (figure, [[axes]]):
        for y, arm in enumerate(arms):
            values = arm.by_seed(key(arm))
            axes.plot(values, [y] * len(values), **arm.style.keywords | {"linestyle": "none"})
            axes.plot(values.mean(), y, "|", color="black", markersize=10)
        axes.set_yticks(range(len(arms)), [textwrap.fill(arm.label, 24) for arm in arms])
        axes.set_ylim(len(arms) - 0.5, -0.5)
        figure.suptitle(f"{capitalized(title)}, by seed")
        axes.grid(axis="x", alpha=0.25)
    return Picture(path, "A marker is a seed, and the bar is the mean.")


def sweep_pictures(sweep: Sweep, arms: list[Arm], title: str, key: Measure, path: Path) -> Iterator[Picture]:
    """The axis as x, and a line for each encoding. None is drawn if the axis changes what is scored."""
    scored = [arm for arm in sweep.arms if len(arm.by_seed(key(arm)))]
    targets = {(arm.task, target) for arm in scored for target in arm.select(*key(arm))["targets"]}
    if not sweep.is_numeric or len(targets) != 1:
        return

    def from_baseline(arm: Arm) -> list[float]:
        other = baseline_of(arm, arms)
        return seed_differences(arm, key(arm), other, key(other))

    curves = sweep_curves(sweep, lambda arm: arm.by_seed(key(arm)).tolist())
    # An axis such as max_iters moves all the lines by far more than lies between them.
    differences = sweep_curves(sweep, from_baseline) if len(curves) > 1 else []
    baseline = baseline_of(scored[0], arms).short_label
    unit = scored[0].select(*key(scored[0]))["unit"].iloc[0]
    with plots.curves_figure(path, curves, sweep.axis, differences, baseline, log_x=sweep.values[0] > 0) as axes:
        axes.set(title=plots.wrapped(f"{capitalized(title)}\n{sweep.fixed}"), ylabel=unit)
    yield Picture(path)


def sweep_curves(sweep: Sweep, by_seed: Callable[[Arm], list[float]]) -> list[plots.Curve]:
    curves = []
    for line, style in zip(sweep.lines, distinct_styles(line.encoding for line in sweep.lines)):
        seeds = {x: by_seed(arm) for x, arm in line.arms.items()}
        points = [plots.Point(x, mean(values), min(values), max(values)) for x, values in seeds.items() if values]
        if points:
            curves.append(plots.Curve(line.label, style, points))
    return curves


def variant_pictures(arms: list[Arm], probe: str, folder: Path) -> Iterator[Picture]:
    """For each arm, all the variants of a probe. Colour here stands for the variant."""
    variants = list(dict.fromkeys(variant for arm in arms for variant in arm.select(probe)["variant"]))
    for arm in arms:
        curves = [
            replace(arm.curve(probe, variant), label=variant, style=numbered_style(number))
            for number, variant in enumerate(variants)
        ]
        curves = [curve for curve in curves if curve.points]
        if sum(curve.label != "chance" for curve in curves) > 1:
            path = folder / f"{probe}-arm{arm.number}.png"
            plots.probe_figure(probe, curves, unit_of(arm, probe), arm.settings.block_size, path, arm.label)
            yield Picture(path)
