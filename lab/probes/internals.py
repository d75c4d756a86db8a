"""Numbers from inside a model, for the pictures of `inspect`. They go through the hooks, so any encoding has them."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import GPT, Block
from posenc import Chunk


def position_table(model: GPT, length: int) -> Tensor | None:
    """(length, channels): what is added to a token at each position, or else what a query of ones is turned into."""
    encoding = model.posenc
    pos = torch.arange(length)[None]
    if encoding.overrides("embed"):
        return encoding.embed(torch.zeros(1, length, model.config.n_embd), pos)[0]
    ones = torch.ones(1, model.config.n_head, length, encoding.shape.head_dim)
    q, _ = encoding.rotate(ones, ones, pos, 0)
    turned = q[0, 0]
    return None if bool((turned == turned[0]).all()) else turned


def similarity_by_offset(table: Tensor) -> Tensor:
    """The mean cosine of two rows, for each offset up to half the table."""
    rows = F.normalize(table, dim=-1)
    cosines = rows @ rows.T
    return torch.stack([cosines.diagonal(offset).mean() for offset in range(len(table) // 2)])


def score_by_distance(model: GPT, length: int) -> Tensor:
    """(H, length): the first layer's logit when every query and key is all ones, relative to that at distance 0."""
    encoding = model.posenc
    pos = torch.arange(length)[None]
    ones = torch.ones(1, model.config.n_head, length, encoding.shape.head_dim)
    q, k = encoding.rotate(ones, ones, pos, 0)
    state = encoding.state(torch.zeros(1, length, model.config.n_embd), 0)
    last_query = Chunk(q[:, :, -1:], k, pos[:, None, -1:, None], pos[:, None, None], state)
    scores = encoding.score(last_query, 0)[0, :, 0]
    return scores.flip(-1) - scores[:, -1:]


def attention_by_distance(model: GPT, inputs: Tensor) -> Tensor:
    """(layers, H, T / 2): the mean weight on the key that far back, for the queries in the windows' second halves."""
    encoding = model.posenc
    half = inputs.size(1) // 2
    total = torch.zeros(model.config.n_layer, model.config.n_head, half)

    def recording(c: Chunk, layer: int) -> Tensor:
        scores = encoding.score(c, layer)
        n = c.distance[0, 0]
        logits = scores.masked_fill(n < 0, -math.inf) if model.config.causal else scores
        weights = logits.softmax(-1).sum(0)
        counted = (n >= 0) & (n < half) & (c.q_pos[0, 0] >= inputs.size(1) - half)
        total[layer].index_add_(1, n[counted], weights[:, counted])
        return scores

    spy = copy.copy(encoding)
    spy.general = True  # the fused kernels never show their weights
    spy.score = recording  # type: ignore[method-assign]
    model.posenc = spy
    try:
        for window in inputs:
            model.hidden(window[None])
    finally:
        model.posenc = encoding
    return total / (len(inputs) * half)


def split_norm(parts: Tensor, centred: bool, eps: float) -> Tensor:
    """Normalise the sum of (2, ...) parts, and keep them apart: with the sum's scale fixed, a norm is linear."""
    parts = parts - parts.mean(-1, keepdim=True) if centred else parts
    return parts * (parts.sum(0).square().mean(-1, keepdim=True) + eps).rsqrt()


def four_terms(model: GPT, tokens: Tensor) -> Tensor:
    """(2, 2, H, T, T): the first layer's logits, split by content or position in the query and in the key.

    They add up to the real logits. Biases are the same for every token, so they count as position.
    """
    config = model.config
    block = model.blocks[0]
    assert isinstance(block, Block) and isinstance(block.attn_norm, (nn.LayerNorm, nn.RMSNorm))
    content = model.embed(tokens)
    position = model.posenc.embed(content[None], torch.arange(len(tokens))[None])[0] - content
    x = split_norm(torch.stack((content, position)), config.norm == "layernorm", config.norm_eps)
    x = x * block.attn_norm.weight
    if (shift := getattr(block.attn_norm, "bias", None)) is not None:
        x[1] += shift

    def heads(linear: nn.Linear) -> Tensor:  # (2, H, T, D)
        y = torch.stack((F.linear(x[0], linear.weight), linear(x[1]))).unflatten(-1, (-1, block.attn.head_dim))
        y = split_norm(y, True, 1e-5) if config.qk_norm else y
        return y.transpose(1, 2).repeat_interleave(config.n_head // y.size(2), 1)

    return heads(block.attn.q)[:, None] @ heads(block.attn.k)[None].mT / math.sqrt(block.attn.head_dim)
