"""This module draws a model's encoding, and where each head attends in a text."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

import probes
from data.errors import notice
from data.tokenizer import Tokenizer
from lab.adapter import require_our_model
from lab.probes.inputs import ProbeInput, longest
from lab.probes.inspect import (
    attention_by_distance,
    attention_weights,
    position_table,
    score_by_distance,
    shown_layers,
)
from lab.probes.rows import Row
from lab.probes.text import as_documents, token_names
from lab.reports.figures import COLUMN, Curve, Point, draw, figure
from model import GPT
from posenc import EncodingError

MOST_TOKENS = 256  # a text that is drawn may be this long, since all its attention weights are held at once
MOST_TEXTS = 4
MOST_LABELS = 20  # the tokens of a longer text would be too small to read


@probes.register("inspect", title="Pictures of the encoding and of attention")
@torch.no_grad()
def inspect(probe: ProbeInput) -> Iterator[Row]:
    """Draw the pictures that apply to the model, and yield a row with the reason for each that does not."""
    model, folder = probe.model, probe.folder
    require_our_model(model, "inspect")
    L = probe.window

    table = position_table(model, L)
    if table is None:
        yield Row("inspect", "table", 0, note=f"{model.posenc.in_layer(0).name} has no vector for a position")
    else:
        with figure(folder / "inspect-table.png") as (canvas, [[axes]]):
            limit = table.abs().quantile(0.99).item()  # a few extreme values do not set the scale
            canvas.colorbar(
                axes.imshow(table.T.numpy(), "RdBu_r", aspect="auto", interpolation="nearest", vmin=-limit, vmax=limit)
            )
            title = "Position embeddings" if model.posenc.uses("embed") else "An all-ones query after rotation"
            axes.set(title=title, xlabel="position", ylabel="channel")

    scores = score_by_distance(model, int(min(4 * L, model.posenc.max_length)))
    if scores.any():
        with figure(folder / "inspect-score.png") as (_, [[axes]]):
            draw(axes, head_curves(scores), log_x=False, training_length=probe.block_size)
            axes.set(
                title="Layer 1 logit for equal queries and keys",
                xlabel="distance from the last token",
                ylabel="relative logit",
            )
    else:
        yield Row("inspect", "score", 0, note="the first layer's score does not depend on distance")

    size = min(L, longest(probe.documents), 512)
    inputs = probe.spans(probe.samples, size, apart=size).inputs(model)
    try:
        attention_picture(attention_by_distance(model, inputs), folder)
    except EncodingError as error:
        yield Row("inspect", "attention", 0, note=str(error))


def head_curves(values: Tensor) -> list[Curve]:
    """Return a curve for each head of (H, distances), or a single one if all heads agree."""
    points = [[Point(*point) for point in enumerate(row)] for row in values.tolist()]
    if (values == values[0]).all():
        return [Curve("every head", points[0])]
    return [Curve(f"head {head}", own) for head, own in enumerate(points)]


def attention_picture(weights: Tensor, folder: Path) -> None:
    layers = shown_layers(len(weights))
    with figure(folder / "inspect-attention.png", (len(layers), 1), height=1 + len(layers)) as (canvas, grid):
        for axes, layer in zip(grid.flat, layers):
            draw(axes, head_curves(weights[layer]), log_x=False)
            axes.set(ylabel=f"layer {layer + 1}", yscale="log", ylim=(1e-4, 1), xscale="symlog", xlim=(0, None))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
        axes.set_xlabel("distance")
        canvas.suptitle("Mean attention weight by distance")


def head_maps(path: Path, title: str, columns: dict[str, Tensor], tokens: dict[str, list[str]]) -> None:
    """Draw a row for each head, and a column for each text's weights (H, T, T). Any `tokens` label its axes."""
    width = COLUMN * max(1, len(columns) / 2)
    n_head = max(map(len, columns.values()))
    height = 1.3 + 0.8 * n_head * width / len(columns)
    letters = int(15 * width / len(columns))  # this many fit across a column
    with figure(path, (n_head, len(columns)), height, width) as (canvas, grid):
        for column, (name, maps) in zip(grid.T, columns.items()):
            column[0].set_title(textwrap.fill(name, letters, max_lines=3, placeholder="…"), fontsize=7)
            labels = tokens.get(name, [])
            for axes, values in zip(column, maps):
                image = axes.imshow(values.numpy(), "Blues", aspect="auto", interpolation="none", vmin=0, vmax=1)
                axes.set_xticks(range(len(labels)), labels, fontsize=6, rotation=90)
                axes.set_yticks(range(len(labels)), labels, fontsize=6)
        for head, axes in enumerate(grid[:, 0]):
            axes.set_ylabel(f"head {head}")
        for axes in grid[-1]:
            axes.set_xlabel("key")
        canvas.suptitle(title)
        canvas.supylabel("query")
        canvas.colorbar(image, ax=grid, location="bottom", pad=0.01)


@torch.no_grad()
def draw_attention(model: GPT, tokenizer: Tokenizer, texts: Sequence[str], folder: Path) -> None:
    """Draw where each head attends in each text, with a figure for each of some layers."""
    limit = min(MOST_TOKENS, model.posenc.max_length)
    fitting = [(text, tokens) for text, tokens in zip(texts, as_documents(tokenizer, texts)) if len(tokens) <= limit]
    drawn = dict(fitting[:MOST_TEXTS])
    if len(drawn) < len(texts):
        notice(f"attention is drawn only for the first {MOST_TEXTS} texts of under {limit} tokens")
    weights = {}  # (layers, H, T, T) by text
    labels = {}
    for text, tokens in drawn.items():
        try:
            require_our_model(model, "such a picture")
            weights[text] = attention_weights(model, torch.from_numpy(tokens).to(model.device))
        except EncodingError as error:
            notice(f"attention is not drawn: {error}")
            return
        if len(tokens) <= MOST_LABELS:
            labels[text] = [repr(name[:10]) for name in token_names(tokenizer, tokens)]
    for layer in shown_layers(len(model.blocks)) if drawn else []:
        path = folder / f"text-attention-layer{layer + 1}.png"
        columns = {text: layers[layer] for text, layers in weights.items()}
        head_maps(path, f"Attention weights in layer {layer + 1}", columns, labels)
