"""This module computes the numbers that `inspect` draws. It calls the hooks, so it works for every encoding."""

from contextlib import ExitStack

import torch
from torch import Tensor

from lab.inference.scoring import position_ids
from model import GPT, Attention
from posenc import Chunk, require


def made_up(model: GPT, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return tokens of all zeros (1, T, C), queries of all ones (1, H, T, D), and their positions (1, T)."""
    zeros = model.embed.weight.new_zeros(1, length, model.config.n_embd)
    ones = zeros.new_ones(1, model.config.n_head, length, model.posenc.shape.head_dim)
    return zeros, ones, torch.arange(length, device=model.device)[None]


def position_table(model: GPT, length: int) -> Tensor | None:
    """Return what is added to a token at each position (length, channels), or else a rotated query of all ones."""
    encoding = model.posenc.in_layer(0)
    zeros, ones, pos = made_up(model, length)
    if encoding.uses("embed"):
        return encoding.embed(zeros, pos)[0].float().cpu()
    q, _ = encoding.rotate(ones, ones, pos, 0)
    turned = q[0, 0].float().cpu()
    return None if bool((turned == turned[0]).all()) else turned


def score_by_distance(model: GPT, length: int) -> Tensor:
    """Return the first layer's logits (H, distances) for queries and keys of all ones, less that at distance 0."""
    encoding = model.posenc.in_layer(0)
    zeros, ones, pos = made_up(model, min(length, encoding.attention_window or length))
    q, k = encoding.rotate(ones, ones, pos, 0)
    q = encoding.scale_queries(q, pos[0] + 1, 0)
    state = encoding.state(zeros, 0)
    visible = torch.ones_like(pos, dtype=torch.bool)
    last_query = Chunk(q[:, :, -1:].float(), k.float(), pos[:, None, -1:, None], pos[:, None, None], state, visible)
    scores = encoding.score(last_query, 0)[0, :, 0].cpu()
    return scores.flip(-1) - scores[:, -1:]


def attention_weights(model: GPT, tokens: Tensor) -> Tensor:
    """Return the attention weights (layers, H, T, T) of a window (T,), by attending to an identity matrix."""
    weights = []
    pos = position_ids(model, len(tokens))

    def record(attention: Attention, arguments: tuple[Tensor, ...]) -> None:
        x = arguments[0]
        q, k, _ = attention.heads(x)
        identity = torch.eye(len(tokens)).to(k).expand(1, k.size(1), -1, -1)
        weights.append(model.posenc.attend(q, k, identity, pos, attention.layer, x)[0])

    with ExitStack() as hooks:
        for module in model.modules():
            if getattr(module.forward, "__func__", None) is Attention.forward:  # `record` imitates that method alone
                hooks.enter_context(module.register_forward_pre_hook(record))
        model.hidden(tokens[None], pos)
    require(len(weights) == len(model.blocks) and not model.config.window, "an edit hides how this model attends")
    return torch.stack(weights).float().cpu()


def shown_layers(n_layer: int) -> list[int]:
    """Choose at most four layers, spread evenly over the depth."""
    return torch.linspace(0, n_layer - 1, 4).round().long().unique().tolist()


def attention_by_distance(model: GPT, inputs: Tensor) -> Tensor:
    """Return the mean weight (layers, H, T / 2) at each distance, for the queries in the windows' second halves."""
    T = inputs.size(1)
    queries = torch.arange(T - T // 2, T)[:, None]
    keys = queries - torch.arange(T // 2)  # (queries, distances)
    by_window = [attention_weights(model, window)[:, :, queries, keys].mean(2) for window in inputs]
    return torch.stack(by_window).mean(0)
