"""Pictures of the encoding itself: the probe `inspect`."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from data.loader import examples
from lab import figures
from lab.probes import internals
from lab.probes.rows import Row
from lab.probes.subject import Subject, longest
from lab.scoring import mask_id


def head_curves(axes: Axes, values: Tensor, mark: int | None = None) -> None:
    """(H, distances), or one curve where all heads agree."""
    same = bool((values == values[0]).all())
    curves = [
        figures.Curve(
            "every head" if same else f"head {h}", h, [(n, y, None, None) for n, y in enumerate(row.tolist())]
        )
        for h, row in enumerate(values[:1] if same else values)
    ]
    figures.draw(axes, curves, log_x=False, mark=mark, markers=False)


def table_pictures(table: Tensor, added: bool, folder: Path) -> None:
    figure, [[axes]] = figures.new_figure()
    limit = float(table.abs().quantile(0.995))
    figure.colorbar(
        axes.imshow(table.T.numpy(), aspect="auto", cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
    )
    axes.set(
        title="What is added to a token" if added else "A query of ones, turned", xlabel="position", ylabel="channel"
    )
    figures.save(figure, folder / "inspect-table.png")
    figure, [[axes]] = figures.new_figure()
    head_curves(axes, internals.similarity_by_offset(table)[None])
    axes.set(title="Similarity of two positions", xlabel="offset", ylabel="mean cosine of the table's rows")
    figures.save(figure, folder / "inspect-similarity.png", legend=False)


def attention_picture(weights: Tensor, folder: Path) -> None:
    layers = np.unique(np.linspace(0, len(weights) - 1, 4).round().astype(int))
    columns = 2 if len(layers) == 4 else 1
    figure, grid = figures.new_figure(len(layers) // columns, columns, (6, 4.8), sharex=True, sharey=True)
    for axes, layer in zip(grid.flat, layers):
        head_curves(axes, weights[layer].clamp(min=1e-5))
        axes.set(title=f"layer {layer + 1}", yscale="log", xscale="symlog", xlim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    for axes in grid[-1]:
        axes.set_xlabel("distance")
    figure.supylabel("mean weight", fontsize=11)
    figure.suptitle("Attention by distance")
    figures.save(figure, folder / "inspect-attention.png")


def terms_picture(terms: Tensor, causal: bool, folder: Path) -> None:
    terms = terms.flatten(0, 1)[:, :4]  # the first four heads
    seen = torch.ones_like(terms[0, 0]).tril().bool() if causal else torch.ones_like(terms[0, 0]).bool()
    terms = terms.masked_fill(~seen, torch.nan)
    terms = terms - terms.nanmean(-1, keepdim=True)  # the softmax ignores a constant in each row
    limit = float(terms[..., seen].abs().quantile(0.99))
    figure, grid = figures.new_figure(terms.size(1), 4, (9, 1 + 1.9 * terms.size(1)), sharex=True, sharey=True)
    for (head, term), axes in np.ndenumerate(grid):
        image = axes.imshow(terms[term, head].numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
        query, key = (("content", "position")[side] for side in divmod(term, 2))
        axes.set(title=f"{query} to {key}" * (head == 0), ylabel=f"head {head}: query" * (term == 0))
    figure.colorbar(image, ax=grid, label="logit, less its row's mean", shrink=0.6)
    figure.suptitle("The first layer's score in four terms (query to key)")
    figure.supxlabel("key", fontsize=11)
    figures.save(figure, folder / "inspect-terms.png")


@torch.no_grad()
def inspect(s: Subject, folder: Path) -> Iterator[Row]:
    """Draws what applies, and gives a row for what does not. The model must be on the CPU."""
    model, encoding, L = s.model, s.model.posenc, s.block_size
    added, size = encoding.overrides("embed"), min(L, longest(s.documents), 512)
    if (table := internals.position_table(model, L)) is not None:
        table_pictures(table, added, folder)
    else:
        yield Row("inspect", "table", 0, note=f"{encoding.name} has no vector for a position")

    if (scores := internals.score_by_distance(model, int(min(4 * L, encoding.max_length)))).any():
        figure, [[axes]] = figures.new_figure()
        head_curves(axes, scores, mark=L)
        axes.set(
            title="First layer's score for equal queries and keys", xlabel="distance", ylabel="logit, from distance 0"
        )
        figures.save(figure, folder / "inspect-score.png")
    else:
        yield Row("inspect", "score", 0, note=f"{encoding.name} adds nothing inside attention")

    inputs = torch.from_numpy(examples(np.stack(s.draw(s.samples, size, size).spans), mask_id(model))[0])
    attention_picture(internals.attention_by_distance(model, inputs), folder)
    if added:
        terms_picture(internals.four_terms(model, inputs[0, :64]), model.config.causal, folder)
    else:
        yield Row("inspect", "terms", 0, note=f"{encoding.name} adds nothing to the tokens")
