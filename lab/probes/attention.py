"""With `--text`: where each head attends in each text, side by side."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.axes import Axes
from torch import Tensor

from data.errors import notice
from lab.probes import internals, plots
from lab.probes.inputs import ProbeInput
from lab.probes.text import as_documents, token_names

MOST_TOKENS = 256  # the weights of all layers and heads are held at once
MOST_TEXTS = 4
MOST_LABELS = 20  # a longer text gets positions for its ticks, since its tokens would be too small to read


@torch.no_grad()
def draw_attention(probe: ProbeInput, texts: Sequence[str], folder: Path) -> None:
    """A figure for each of some layers, with a row for each head and a column for each text."""
    model = probe.model
    limit = min(MOST_TOKENS, model.posenc.max_length)
    fitting = [(text, tokens) for text, tokens in zip(texts, as_documents(probe, texts)) if len(tokens) <= limit]
    drawn = dict(fitting[:MOST_TEXTS])
    if len(drawn) < len(texts):
        notice(f"attention is drawn only for the first {MOST_TEXTS} texts of under {limit} tokens")
    if not drawn:
        return
    weights = {}  # (layers, H, T, T) by text
    for text, tokens in drawn.items():
        weights[text] = internals.attention_weights(model, torch.from_numpy(tokens).to(model.device)).cpu()

    n_head = model.config.n_head
    width = plots.COLUMN * max(1, len(drawn) / 2)
    height = 1.3 + (2.4 if len(drawn) == 1 else 1.45) * n_head
    for layer in internals.shown_layers(model.config.n_layer):
        path = folder / f"text-attention-layer{layer + 1}.png"
        with plots.figure(path, (n_head, len(drawn)), height, width, sharex=False, sharey=False) as (figure, grid):
            for column, (text, tokens) in zip(grid.T, drawn.items()):
                names = ["<start>", *token_names(probe, tokens[1:])]
                draw_heads(column, weights[text][layer], names)
                column[0].set_title(textwrap.fill(text, 20, max_lines=2, placeholder="…"), fontsize=7)
            for head, axes in enumerate(grid[:, 0]):
                axes.set_ylabel(f"head {head}")
            figure.suptitle(f"Attention in layer {layer + 1} (row: query, column: key)")
            figure.colorbar(grid[0, 0].images[0], ax=grid, label="attention weight", location="bottom", pad=0.01)


def draw_heads(column: Sequence[Axes], weights: Tensor, names: list[str]) -> None:
    """One text's (H, T, T)."""
    labels = [repr(name)[1:-1].replace(" ", "·")[:10] for name in names]
    for axes, head_weights in zip(column, weights):
        axes.imshow(head_weights.numpy(), cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        if len(labels) <= MOST_LABELS:
            axes.set_yticks(range(len(labels)), labels)
            axes.set_xticks([])
            axes.tick_params(length=0, pad=1.5, labelsize=6 if len(labels) <= 14 else 5)
    if len(labels) <= MOST_LABELS:
        column[-1].set_xticks(range(len(labels)), labels, rotation=90)
