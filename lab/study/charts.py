"""A study's figures. Lines are means over seeds, and bands run from the lowest seed to the highest."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean

from lab import figures
from lab.figures import Curve
from lab.study.results import Arm, Key

Picture = tuple[Path, str]  # with its caption
# The variant that each probe's figure shows, and how to read it.
CAPTIONS = {
    "length": ("plain", "The same targets at every length, with no extension method. Lower is better."),
    "recall": (
        "plain",
        "A span returns after this distance. Only a score above zero or chance shows that it was used.",
    ),
    "order": (
        "shuffle",
        "The far context is shuffled by word. Zero means that its order does not matter to the model.",
    ),
    "pairs": ("exchange", "How often the real sentence is the likelier one."),
    "position": ("plain", "Each point is the mean over the stretch that ends there, so each has other targets."),
    "chunked": (
        "plain",
        "The figure that papers report. Longer windows gain just by having fewer tokens with little context.",
    ),
    "decode": ("readout", "Mean error in tokens, on held-out windows. Layer 0 is the embeddings."),
}


def one_block_size(arms: list[Arm]) -> int | None:
    sizes = {arm.settings.block_size for arm in arms}
    return sizes.pop() if len(sizes) == 1 else None


def probe_pictures(arms: list[Arm], folder: Path) -> dict[str, Picture]:
    pictures = {}
    for probe, (variant, caption) in CAPTIONS.items():
        curves = [curve for arm in arms if (curve := arm.curve(probe, variant)).points]
        if curves:
            curves += [curve for arm in arms if (curve := arm.curve(probe, "chance", "chance")).points][:1]
            unit = next(row.unit for arm in arms for key in arm.keys(probe) if (row := arm.row(key)) and row.n)
            pictures[probe] = (
                figures.probe_figure(probe, curves, unit, one_block_size(arms), folder / f"{probe}.png"),
                caption,
            )
    return pictures


def training_pictures(arms: list[Arm], folder: Path) -> Iterator[Picture]:
    for metric, title in (("train_loss", "Training loss"), ("val_loss", "Validation loss")):
        curves = []
        for arm in arms:
            by_step = defaultdict(list)
            for record in (record for outcome in arm.seeds.values() for record in outcome.metrics if metric in record):
                by_step[record["iter"]].append(record[metric])
            curves.append(Curve(arm.name, arm.style, [(i, mean(v), min(v), max(v)) for i, v in by_step.items()]))
        figure, [[axes]] = figures.new_figure()
        figures.draw(axes, curves, log_x=False, markers=metric == "val_loss")
        axes.set(title=title, xlabel="updates", ylabel="nats/token")
        yield figures.save(figure, folder / f"{metric}.png"), ""


def seeds_picture(arms: list[Arm], title: str, key: Callable[[Arm], Key], path: Path) -> Picture:
    figure, [[axes]] = figures.new_figure(size=(6, 1.2 + 0.36 * len(arms)))
    for y, arm in enumerate(arms):
        if values := list(arm.points(key(arm)).values()):
            axes.plot(values, [y] * len(values), "o", color=figures.colour(arm.style), alpha=0.75)
            axes.plot(mean(values), y, "|", color="black", markersize=16)
    axes.set_yticks(range(len(arms)), [textwrap.fill(arm.name, 26) for arm in arms])
    axes.set(title=f"{title[0].upper()}{title[1:]}, by seed", ylim=(len(arms) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.25)
    return figures.save(figure, path), "A dot is a seed, and the bar is the mean."


def variant_pictures(arms: list[Arm], probe: str, folder: Path) -> Iterator[Picture]:
    """For each arm, all the variants of a probe. Colour here stands for the variant."""
    variants = list(dict.fromkeys(key[1] for arm in arms for key in arm.keys(probe)))
    for arm in arms:
        curves = [curve for i, name in enumerate(variants) if (curve := arm.curve(probe, name, name, i)).points]
        if len([curve for curve in curves if curve.label != "chance"]) > 1:
            unit = next(row.unit for key in arm.keys(probe) if (row := arm.row(key)) and row.n)
            path = folder / f"{probe}-arm{arm.style}.png"
            yield figures.probe_figure(probe, curves, unit, arm.settings.block_size, path, arm.name), ""
