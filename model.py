"""The whole transformer. Order reaches it only through the causal mask and the hooks of `posenc.Encoding`.

Shapes: B batch, H heads, T new tokens (the queries), S all tokens (the keys), C model width, D head size, V vocabulary.
A slot is a token's place in the sequence. Masks follow slots; encodings follow position ids, which may be anything.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import posenc
from posenc import Shape

CHUNK = 512  # queries at a time under a bias or a window, which keeps memory linear in length


@dataclass
class GPTConfig:
    vocab_size: int = 1024
    block_size: int = 128  # the training length; not a limit
    n_layer: int = 4
    n_head: int = 4
    n_embd: int = 128
    posenc: str = "rope"
    causal: bool = True
    dropout: float = 0.0
    bias: bool = False  # in linear layers and LayerNorms
    n_kv_head: int = 0  # fewer than n_head is grouped-query attention; 0 means n_head
    mlp: str = "relu2"  # or gelu, swiglu
    mlp_width: int = 0  # 0 means 4 * n_embd
    norm: str = "layernorm"  # or rmsnorm
    norm_eps: float = 1e-5
    qk_norm: bool = True
    tie_embeddings: bool = False
    random_positions: int = 0  # it trains on sorted random ids below this, and lab.scoring gives it such ids too
    window: int = 0  # each layer attends to this many latest keys; 0 means all
    logn: bool = False  # past the training length, sharpen attention by ln(position + 1) / ln(block_size)

    def __post_init__(self) -> None:
        self.n_kv_head = self.n_kv_head or self.n_head
        self.mlp_width = self.mlp_width or 4 * self.n_embd
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}")
        if self.n_head % self.n_kv_head:
            raise ValueError(f"n_head={self.n_head} must be a multiple of n_kv_head={self.n_kv_head}")
        if self.mlp not in ("relu2", "gelu", "swiglu") or self.norm not in ("layernorm", "rmsnorm"):
            raise ValueError(f"mlp is relu2, gelu or swiglu, and norm layernorm or rmsnorm: {self.mlp}, {self.norm}")

    @property
    def shape(self) -> Shape:
        return Shape(self.n_layer, self.n_head, self.n_embd, self.block_size, self.causal)


@dataclass
class Cache:
    """What earlier tokens left behind. The model updates it in place."""

    length: int = 0  # tokens seen
    pos: Tensor | None = None  # (B or 1, S), of the tokens kept: under a window, only the latest
    consecutive: bool = True
    layers: dict[int, list[Tensor]] = field(default_factory=dict)  # keys, values and any state, each (B, H, S, *)

    def extend(self, layer: int, new: list[Tensor], kept: int) -> list[Tensor]:
        if layer in self.layers:
            past = (x if x.size(2) == kept else x[:, :, x.size(2) - kept :] for x in self.layers[layer])
            new = [torch.cat(pair, 2) for pair in zip(past, new)]
        self.layers[layer] = new
        return new


@dataclass
class Context:
    """What every layer of one forward pass shares."""

    config: GPTConfig
    encoding: posenc.Encoding
    pos: Tensor  # (B or 1, S)
    new_pos: Tensor  # its last T, those of the queries
    consecutive: bool  # whether position ids rise by one from slot to slot
    cache: Cache | None
    flex: bool

    def visible(self, n: Tensor) -> Tensor:
        """Whether a query sees the key that lies n slots before it."""
        seen = n >= 0 if self.config.causal else torch.ones_like(n, dtype=torch.bool)
        return seen & (n.abs() < self.config.window) if self.config.window else seen

    def chunks(self, T: int, size: int) -> Iterator[tuple[int, int, int, int]]:
        """The queries in slots a..b see the keys in lo..hi. Last first, so that later chunks reuse its memory."""
        S = self.pos.size(1)
        window = self.config.window or S
        for a in reversed(range(S - T, S, size)):
            b = min(a + size, S)
            yield a, b, max(0, a - window + 1), b if self.config.causal else min(S, b + window - 1)


def attend(q: Tensor, k: Tensor, v: Tensor, state: Tensor | None, ctx: Context, layer: int, dropout: float) -> Tensor:
    """softmax(q.k / sqrt(D) + bias) v, by the fastest path that is right. The queries are the last T of S slots."""
    T, S, causal, biased = q.size(2), k.size(2), ctx.config.causal, ctx.encoding.overrides("distance_bias")
    if ctx.encoding.general or (biased and not ctx.consecutive):
        return attend_generally(q, k, v, state, ctx, layer, dropout)
    fused: dict[str, Any] = {"scale": ctx.encoding.shape.head_dim**-0.5, "enable_gqa": q.size(1) != k.size(1)}

    # is_causal aligns its mask top-left, so it is right only when there is no past.
    if not biased and (ctx.config.window or S) >= S and (T in (1, S) or not causal):
        is_causal = causal if T > 1 else False  # a plain bool, even where the compiler has T as a symbol
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=is_causal, **fused)

    # Bias and mask depend on distance alone, so one row holds them all: entry r + j is for key j and the r-th query
    # from the end.
    n = torch.arange(S - 1, -T, -1, device=q.device)
    bias = ctx.encoding.distance_bias(n, layer)
    row = torch.where(ctx.visible(n), 0.0 if bias is None else bias, -math.inf).expand(q.size(1), -1).contiguous()
    if ctx.flex and not dropout:
        blocks = create_block_mask(lambda b, h, i, j: ctx.visible(S - T + i - j), None, None, T, S, q.device)
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + row[h, T - 1 - i + j], blocks, **fused)
    row, parts = row.type_as(q), []
    long = T >= 16 * CHUNK and not ctx.config.window  # then larger chunks let the kernel use its largest tiles
    for a, b, lo, hi in ctx.chunks(T, 2 * CHUNK if long else CHUNK):
        qc, kc, vc = q[:, :, a - S + T : b - S + T], k[:, :, lo:hi], v[:, :, lo:hi]
        mask = row[None, :, S - b + lo : S - a + hi - 1].unfold(-1, hi - lo, 1)  # a view, with the queries reversed
        if q.is_cpu and T > CHUNK:  # the CPU kernel reads the view in place, so reverse the queries, not the mask
            parts.append(F.scaled_dot_product_attention(qc.flip(2), kc, vc, mask, dropout, **fused).flip(2))
        else:
            parts.append(F.scaled_dot_product_attention(qc, kc, vc, mask.flip(2).contiguous(), dropout, **fused))
    return torch.cat(parts[::-1], 2) if len(parts) > 1 else parts[0]


def attend_generally(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor | None, ctx: Context, layer: int, dropout: float
) -> Tensor:
    """The encoding gives the scores themselves, in float32, for a few queries at a time."""
    T, S, groups, parts = q.size(2), k.size(2), q.size(1) // k.size(1), []
    if groups > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    for a, b, lo, hi in ctx.chunks(T, min(CHUNK, max(16, 2**21 // S))):
        qc, kc = q[:, :, a - S + T : b - S + T].float(), k[:, :, lo:hi].float()
        q_pos, k_pos = ctx.pos[:, None, a:b, None], ctx.pos[:, None, None, lo:hi]
        chunk = posenc.Chunk(qc, kc, q_pos, k_pos, None if state is None else state[:, :, lo:hi])
        n = torch.arange(a, b, device=q.device)[:, None] - torch.arange(lo, hi, device=q.device)
        with torch.autocast(q.device.type, enabled=False):
            weights = ctx.encoding.score(chunk, layer).masked_fill(~ctx.visible(n), -math.inf).softmax(-1)
        parts.append(F.dropout(weights, dropout).type_as(v) @ v[:, :, lo:hi])
    return torch.cat(parts[::-1], 2)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim = layer, config.n_embd // config.n_head
        self.q = nn.Linear(config.n_embd, config.n_embd, config.bias)
        self.k = nn.Linear(config.n_embd, config.n_kv_head * self.head_dim, config.bias)
        self.v = nn.Linear(config.n_embd, config.n_kv_head * self.head_dim, config.bias)
        self.out = nn.Linear(config.n_embd, config.n_embd, config.bias)

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        B, T, C = x.shape
        D, config, pos = self.head_dim, ctx.config, ctx.new_pos
        q, k, v = self.q(x).view(B, T, -1, D), self.k(x).view(B, T, -1, D), self.v(x).view(B, T, -1, D)
        if config.qk_norm:  # bounds the logits, which allows high learning rates
            q, k = torch.layer_norm(q, (D,)).type_as(v), torch.layer_norm(k, (D,)).type_as(v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, H, T, D)
        q, k = ctx.encoding.rotate(q, k, pos, self.layer)
        if config.logn:
            q = (q * ((pos + 1).log() / math.log(config.block_size)).clamp(min=1)[:, None, :, None]).type_as(v)
        if k.size(-1) > D:  # the encoding widened q and k, and the fused kernels want v as wide
            v = F.pad(v, (0, k.size(-1) - D))
        state = ctx.encoding.state(x, self.layer)
        if ctx.cache is not None:
            k, v, *rest = ctx.cache.extend(self.layer, [k, v] if state is None else [k, v, state], ctx.pos.size(1) - T)
            state = rest[0] if rest else None
        y = attend(q, k, v, state, ctx, self.layer, config.dropout if self.training else 0.0)
        return self.out((y[..., :D] if y.size(-1) > D else y).transpose(1, 2).reshape(B, T, C))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.kind = config.mlp
        self.gate = nn.Linear(config.n_embd, config.mlp_width, config.bias) if config.mlp == "swiglu" else None
        self.up = nn.Linear(config.n_embd, config.mlp_width, config.bias)
        self.out = nn.Linear(config.mlp_width, config.n_embd, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        h = self.up(x)
        if self.gate is not None:
            return self.out(F.silu(self.gate(x)) * h)
        if self.kind == "gelu":  # spelt out as in GPT-2, whose logits move by 3e-3 with the fused kernel's rounding
            return self.out(0.5 * h * (1 + (math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)).tanh()))
        return self.out(F.relu(h).square())


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return nn.RMSNorm(config.n_embd, config.norm_eps)
    return nn.LayerNorm(config.n_embd, config.norm_eps, bias=config.bias)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attn_norm, self.attn = make_norm(config), Attention(config, layer)
        self.mlp_norm, self.mlp = make_norm(config), MLP(config)
        self.dropout = config.dropout

    def drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x  # even an idle call slows sampling

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x), ctx))
        return x + self.drop(self.mlp(self.mlp_norm(x)))


class SkipInit(torch.overrides.TorchFunctionMode):
    """Even on the meta device, random initialisation costs a second: it imports the compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", "") == "torch.nn.init" else func(*args, **kwargs or {})


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(config.vocab_size, config.n_embd)  # unit variance, the scale of a sinusoid
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.norm = make_norm(config)
        self.head = None if config.tie_embeddings else nn.Linear(config.n_embd, config.vocab_size, bias=False)
        for name, parameter in self.named_parameters():
            if name.endswith((".out.weight", ".bias")):  # every block starts as the identity
                nn.init.zeros_(parameter)
            elif name.startswith("blocks.") and parameter.ndim == 2:
                # QK-norm cancels the scale of q and k, so starting them small only lets them learn sooner.
                small = name.endswith((".q.weight", ".k.weight"))
                nn.init.normal_(parameter, std=(0.2 if small else 1.0) * config.n_embd**-0.5)
        # Made last, so that one seed gives every encoding the same shared weights.
        self.posenc = posenc.build(config.posenc, config.shape)
        # Choices of kernel, which change no result and so stay out of the config.
        self.flex = False  # flex_attention for distance biases and windows
        self.pad_vocab_to = 1  # tensor cores want a multiple of 64

    @classmethod
    def from_weights(cls, config: GPTConfig, weights: dict[str, Tensor]) -> "GPT":
        """A model that uses these very tensors, with no time or memory spent on random ones."""
        with torch.device("meta"), SkipInit():
            model = cls(replace(config, posenc="none"))
        with torch.random.fork_rng(devices=[]):  # an encoding's constants are not among the weights, so it is real
            model.config, model.posenc = config, posenc.build(config.posenc, config.shape)
        model.load_state_dict(weights, assign=True)
        return model

    def new_cache(self) -> Cache:
        if not self.config.causal:
            raise ValueError("a cache needs causal=True: without the mask, new tokens change the earlier ones")
        return Cache()

    def context(self, idx: Tensor, pos: Tensor | None, cache: Cache | None) -> Context:
        """Check the new tokens' positions, or choose them, and join them to those in the cache."""
        T, past = idx.size(1), cache or Cache()
        consecutive = past.consecutive and pos is None  # looking at given ids would stall a GPU
        if pos is None:
            pos = torch.arange(T, device=idx.device)[None]
            pos = pos if past.pos is None else pos + past.pos[:, -1:] + 1
        elif pos.shape not in ((T,), (1, T), idx.shape):
            raise ValueError(f"pos must be (T,) or (B, T) for tokens {tuple(idx.shape)}, not {tuple(pos.shape)}")
        pos = new_pos = pos.reshape(-1, T)
        if self.posenc.max_length < math.inf and (consecutive or not torch.compiler.is_compiling()):
            first, last = (0, past.length + T - 1) if consecutive else pos.aminmax()
            if first < 0 or last >= self.posenc.max_length:
                raise posenc.EncodingError(f"{self.posenc.name} has only {self.posenc.max_length} positions")
        if past.pos is not None:
            kept = past.pos[:, -self.config.window :]
            kept = kept[:, 1:] if kept.size(1) == self.config.window else kept  # a new token is in its own window
            rows = max(len(kept), len(pos))
            pos = torch.cat((kept.expand(rows, -1), pos.expand(rows, -1)), 1)
        if cache is not None:
            cache.length, cache.pos, cache.consecutive = cache.length + T, pos, consecutive
        return Context(self.config, self.posenc, pos, new_pos, consecutive, cache, self.flex)

    def hidden(self, idx: Tensor, pos: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Token ids (B, T) -> the last block's output (B, T, C). `pos` by default goes on from the cache."""
        ctx = self.context(idx, pos, cache)
        x = self.drop(self.posenc.embed(self.embed(idx), ctx.new_pos))
        for block in self.blocks:
            x = block(x, ctx)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """(..., C) -> (..., V). Apart from `hidden`, so that callers can pay for only the logits that they need."""
        weight, V = (self.head or self.embed).weight, self.config.vocab_size
        if V % self.pad_vocab_to:  # the padding never leaves this function
            return F.linear(self.norm(x), F.pad(weight, (0, 0, 0, -V % self.pad_vocab_to)))[..., :V]
        return F.linear(self.norm(x), weight)

    def forward(self, idx: Tensor, pos: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Token ids (B, T) and position ids (T,) or (B, T) -> logits (B, T, V)."""
        return self.logits(self.hidden(idx, pos, cache))

    def flops_per_token(self) -> int:
        """Forward and backward, counted as in the PaLM paper and nanoGPT: 6 a matrix weight, plus attention."""
        c = self.config
        weights = sum(p.numel() for p in self.blocks.parameters() if p.ndim == 2) + c.vocab_size * c.n_embd
        return 6 * weights + 12 * c.n_layer * c.n_embd * c.block_size
