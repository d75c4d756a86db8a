"""The probe `inspect`: pictures of the encoding itself."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from torch import Tensor

from lab.probes import internals, plots
from lab.probes.inputs import ProbeInput, longest
from lab.probes.rows import Row
from lab.probes.styles import numbered_style

ATTENTION_HOOKS = ("mix_keys", "rotate", "scale_queries", "distance_bias", "log_decay")


@torch.no_grad()
def inspect(probe: ProbeInput, folder: Path) -> Iterator[Row]:
    """Draws what applies, and gives a row for what does not."""
    device = probe.model.device
    probe.model.cpu()
    try:
        yield from draw_all(probe, folder)
    finally:
        probe.model.to(device)


def draw_all(probe: ProbeInput, folder: Path) -> Iterator[Row]:
    model = probe.model
    encoding = model.posenc
    L = probe.window
    is_added = encoding.uses("embed")

    table = internals.position_table(model, L)
    if table is None:
        yield Row("inspect", "table", 0, note=f"{encoding.in_layer(0).name} has no vector for a position")
    else:
        table_picture(table, is_added, folder)
        similarity_picture(table, folder)

    scores = internals.score_by_distance(model, int(min(4 * L, encoding.max_length)))
    if scores.any():
        score_picture(scores, probe.block_size, folder)
    else:
        yield Row("inspect", "score", 0, note="the first layer's score does not depend on distance")

    size = min(L, longest(probe.documents), 512)
    inputs, _ = probe.spans(probe.samples, size, apart=size).examples(model)
    attention_picture(internals.attention_by_distance(model, torch.from_numpy(inputs)), folder)
    first = encoding.in_layer(0)
    if is_added and (first.general or any(map(first.uses, ATTENTION_HOOKS))):
        yield Row("inspect", "terms", 0, note=f"{first.name} also acts inside attention, so the score has more terms")
    elif is_added:
        terms = internals.four_terms(model, torch.from_numpy(inputs[0, :64]))
        terms_picture(terms, model.config.causal, folder)
    else:
        yield Row("inspect", "terms", 0, note=f"{encoding.name} adds nothing to the tokens")


def head_curves(axes: Axes, values: Tensor, training_length: int | None = None) -> None:
    """A curve for each row of (H, distances), or one where all heads agree."""
    all_agree = bool((values == values[0]).all())
    curves = []
    for head, row in enumerate(values[:1] if all_agree else values):
        points = [plots.Point(distance, value) for distance, value in enumerate(row.tolist())]
        label = "every head" if all_agree else f"head {head}"
        curves.append(plots.Curve(label, numbered_style(head), points))
    plots.draw(axes, curves, log_x=False, training_length=training_length, dense=True)


def heat_map(axes: Axes, values: Tensor, limit: float, **options: Any) -> AxesImage:
    return axes.imshow(values.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest", **options)


def table_picture(table: Tensor, is_added: bool, folder: Path) -> None:
    with plots.figure(folder / "inspect-table.png") as (figure, [[axes]]):
        limit = float(table.abs().quantile(0.995))
        figure.colorbar(heat_map(axes, table.T, limit, aspect="auto"))
        title = "Position embeddings" if is_added else "An all-ones query after rotation"
        axes.set(title=title, xlabel="position", ylabel="channel")


def similarity_picture(table: Tensor, folder: Path) -> None:
    with plots.figure(folder / "inspect-similarity.png") as (_, [[axes]]):
        head_curves(axes, internals.similarity_by_offset(table)[None])
        axes.lines[0].set_label("")  # a table has no heads
        axes.set(title="Similarity of two positions", xlabel="offset", ylabel="mean cosine similarity")


def score_picture(scores: Tensor, training_length: int, folder: Path) -> None:
    with plots.figure(folder / "inspect-score.png") as (_, [[axes]]):
        head_curves(axes, scores, training_length)
        axes.set_title("Layer 1 logit for equal queries and keys")
        axes.set(xlabel="distance", ylabel="logit, relative to distance 0")


def attention_picture(weights: Tensor, folder: Path) -> None:
    layers = internals.shown_layers(len(weights))
    shape = (2, 2) if len(layers) == 4 else (len(layers), 1)
    with plots.figure(folder / "inspect-attention.png", shape, height=2.9) as (figure, grid):
        for axes, layer in zip(grid.flat, layers):
            head_curves(axes, weights[layer].clamp(min=1e-5))
            axes.set(title=f"layer {layer + 1}", yscale="log", xscale="symlog", xlim=(0, None))
            axes.update_datalim([(0, 0.1), (0, 1)])  # so that two ticks have labels
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
        for axes in grid[-1]:
            axes.set_xlabel("distance")
        figure.supylabel("mean attention weight")
        figure.suptitle("Attention by distance")


def terms_picture(terms: Tensor, causal: bool, folder: Path) -> None:
    titles = [f"{query}\nto {key}" for query in ("content", "position") for key in ("content", "position")]
    terms = terms.flatten(0, 1)[:, :4]  # (terms, the first four heads, T, T)
    heads = terms.size(1)
    seen = torch.ones_like(terms[0, 0], dtype=torch.bool)
    if causal:
        seen = seen.tril()
    terms = terms.masked_fill(~seen, torch.nan)
    terms = terms - terms.nanmean(-1, keepdim=True)  # the softmax ignores a constant in each row
    limit = float(terms[..., seen].abs().quantile(0.99))
    with plots.figure(folder / "inspect-terms.png", (heads, 4), height=1.3 + 0.62 * heads) as (figure, grid):
        for (head, term), axes in np.ndenumerate(grid):
            image = heat_map(axes, terms[term, head], limit)
        for axes, title in zip(grid[0], titles):
            axes.set_title(title, fontsize=7)
        for head, axes in enumerate(grid[:, 0]):
            axes.set_ylabel(f"head {head}")
        figure.colorbar(image, ax=grid, label="logit minus its row's mean", location="bottom", shrink=0.6)
        figure.suptitle("Layer 1 logits in four terms (row: query, column: key)")
