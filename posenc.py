"""These are all the positional encodings. This file needs only torch, so it can be copied into any project.

An encoding is a subclass of `Encoding` that overrides some of its hooks. One string names it, with its options, as in
`build("rope:base=500000:layout=half", shape)`. Encodings combine: `rope+alibi` is both in every layer, and
`rope:window=32/none` has one entry for each layer. The hooks come first, then the encodings, and then the parser.

Shapes: B batch, H heads, T queries, S keys, C model width, D head size.
Formulas: query at i, key at j, distance n = i - j, training length L, frequencies w_m = base^(-2m/D).
"""

import difflib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_type_hints

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Layout = Literal["interleaved", "half"]
Scaling = Literal["none", "linear", "ntk", "yarn", "llama3"]
Sublayer = Literal["attention", "mlp"]


@dataclass(frozen=True)
class Shape:
    """A shape holds the sizes of the model that an encoding is built for."""

    n_layer: int
    n_head: int
    n_embd: int
    block_size: int
    causal: bool = True

    @property
    def head_dim(self) -> int:
        return self.n_embd // self.n_head


@dataclass
class Chunk:
    """A chunk is some queries, and the keys that they may see. Under a causal mask they are the last T of the keys."""

    q: Tensor  # (B, H, T, D)
    k: Tensor  # (B, H, S, D)
    q_pos: Tensor  # (B or 1, 1, T, 1)
    k_pos: Tensor  # (B or 1, 1, 1, S)
    state: Tensor | None  # (B, H, S, any), from the `state` hook
    visible: Tensor  # (T, S), which keys each query sees

    @property
    def distance(self) -> Tensor:
        return self.q_pos - self.k_pos

    def dot(self, q: Tensor, k: Tensor) -> Tensor:
        return (q * q.size(-1) ** -0.5) @ k.mT


class Encoding(nn.Module):
    """Add no encoding, so that only the causal mask gives order.

    Under that mask, two or more layers still infer order (Haviv et al. 2022); one does not.
    Subclasses declare options as annotated class attributes, make their parameters in `setup`, and override hooks.
    Hooks are pure, and `pos` is (B or 1, T).
    """

    name = "none"
    relative = False  # True where only differences of positions matter
    causal_only = False
    reads_positions = True  # False where position ids play no part
    lr_scale = 1.0  # the learning rate of its parameters, as a multiple of the token embeddings'
    max_length = math.inf  # positions from here on are undefined
    slow_to_compile = False  # True where a loop over the text is unrolled; compile=auto then leaves it eager
    lookback = 0  # `mix_input` and `mix_keys` need this many earlier tokens, and the cache keeps them
    attention_window = 0  # the option `window`, which any encoding takes: a query sees this many latest keys

    def __init__(self, shape: Shape, **options: Any) -> None:
        super().__init__()
        require(shape.causal or not self.causal_only, f"{self.name} exists only in causal form")
        self.shape = shape
        for key, text in options.items():
            attribute = key if key in option_types(type(self)) else "attention_window"
            setattr(self, attribute, read_option(self, key, text))
        if not self.uses("embed", "rotate", "distance_bias", "bias", "score"):  # no other hook gets position ids
            self.reads_positions = False
        self.setup()
        if hasattr(self, "layout"):  # this key in the state dict keeps weights from loading under the other layout
            self.register_buffer(f"layout_{self.layout}", torch.ones((), dtype=torch.uint8))

    def setup(self) -> None:
        """Check the options, resolve those that depend on `self.shape`, and make the parameters."""

    def embed(self, x: Tensor, pos: Tensor) -> Tensor:
        """Change the token embeddings (B, T, C), which start with unit variance, once before the first layer."""
        return x

    def mix_input(self, x: Tensor, layer: int, sublayer: Sublayer) -> Tensor:
        """Change the normed input (B, T, C) of attention or the MLP. Up to `lookback` earlier tokens lead it."""
        return x

    def mix_keys(self, k: Tensor, layer: int) -> Tensor:
        """Change the new tokens' keys (B, H, T, D) before `rotate`. Up to `lookback` earlier keys lead them."""
        return k

    def rotate(self, q: Tensor, k: Tensor, pos: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Change the new tokens' queries and keys (B, H, T, D), before the cache stores the keys."""
        return q, k

    def scale_queries(self, q: Tensor, n_keys: Tensor, layer: int) -> Tensor:
        """Change the queries (B, H, T, D) after `rotate`, given the number of keys that each one sees (T,)."""
        return q

    def distance_bias(self, n: Tensor, layer: int) -> Tensor | None:
        """Return an (H, N) bias for the integer distances n (N,), which may be negative. It is the fastest bias."""
        return None

    def state(self, x: Tensor, layer: int) -> Tensor | None:
        """Compute each token's state (B, H, T, any) from the layer's input (B, T, C), for the next three hooks."""
        return None

    def log_decay(self, state: Tensor, layer: int) -> Tensor | None:
        """Return each token's log decay (B, H, S). The bias is then its sum over t = j+1..i."""
        return None

    def bias(self, c: Chunk, layer: int) -> Tensor | None:
        """Return any bias that broadcasts to (B, H, T, S). By default it is that of `distance_bias` and `log_decay`."""
        terms: list[Tensor | None] = []
        by_distance = self.distance_bias(c.distance.flatten(), layer)
        if by_distance is not None:
            terms.append(by_distance.unflatten(1, c.distance[:, 0].shape).transpose(0, 1))  # from (H, B * T * S)
        decay = None if c.state is None else self.log_decay(c.state, layer)
        if decay is not None:
            after = decay.flip(-1).cumsum(-1).flip(-1) - decay  # summed from the end, so that near keys stay precise
            terms.append(after[:, :, None, :] - after[:, :, -c.q.size(2) :, None])
        return total(terms)

    def score(self, c: Chunk, layer: int) -> Tensor:
        """Return the logits (B, H, T, S) before the mask. Override this to read or replace q.k itself."""
        logits = (c.q * self.shape.head_dim**-0.5) @ c.k.mT
        bias = self.bias(c, layer)
        return logits if bias is None else logits + bias

    def attention_weights(self, scores: Tensor, layer: int) -> Tensor:
        """Return the weights (B, H, T, S) of the values. A hidden key has the score -inf, and must get 0."""
        return scores.softmax(-1)

    # The methods below are not hooks.

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, pos: Tensor | None = None, layer: int = 0, x: Tensor | None = None
    ) -> Tensor:
        """Attend through the hooks, in a model other than ours. `attend_through_hooks` explains the arguments."""
        return attend_through_hooks(self.in_layer(layer), q, k, v, pos, layer, x)

    def in_layer(self, layer: int) -> "Encoding":
        """Return the encoding that acts in that layer. Only `ByLayer` has more than one."""
        return self

    def uses(self, *hooks: str) -> bool:
        """Return True if this encoding overrides any of these hooks."""
        return any(getattr(type(self), hook) is not getattr(Encoding, hook) for hook in hooks)

    @property
    def simple_parts(self) -> list["Encoding"]:
        """List the simple encodings that this one is made of, in the order of its string."""
        return [self]

    @property
    def options(self) -> dict[str, Any]:
        options = {key: getattr(self, key) for key in option_types(type(self))}
        if self.attention_window:
            options["window"] = self.attention_window
        return options

    @property
    def spec(self) -> str:
        """Return the string that builds this encoding again, with every option resolved."""
        return join_spec(self.name, self.options)


ENCODINGS: dict[str, type[Encoding]] = {"none": Encoding}
E = TypeVar("E", bound=Encoding)


def register(name: str) -> Callable[[type[E]], type[E]]:
    def add(cls: type[E]) -> type[E]:
        cls.name = name
        ENCODINGS[name] = cls
        return cls

    return add


# ------------------------------------------------------------------------------------------------------ distance biases


@register("alibi")
class Alibi(Encoding):
    """Subtract a penalty that grows linearly with distance.

    Subtract slope_h * |n|, with a fixed slope per head (Press et al. 2022).
    """

    relative = True

    def setup(self) -> None:
        self.slopes = Constant(alibi_slopes(self.shape.n_head))

    def distance_bias(self, n: Tensor, layer: int) -> Tensor:
        return self.slopes()[:, None] * -n.abs()


def alibi_slopes(n_head: int) -> Tensor:
    """Return a geometric series for the largest power of two of heads, and then slopes that fall between those."""
    p = 2 ** int(math.log2(n_head))
    exponents = [8 * h / p for h in range(1, p + 1)]
    exponents += [4 * (2 * k - 1) / p for k in range(1, n_head - p + 1)]
    return torch.tensor([2.0**-e for e in exponents])


@register("t5")
class T5(Encoding):
    """Add a trained bias for each bucket of distances.

    Add a scalar per head and bucket of n, shared by all layers (Raffel et al. 2020).
    T5 has 32 buckets up to distance 128. A short L would never train the last ones, so by default both shrink to fit.
    """

    relative = True
    n_buckets: int = 0
    max_distance: int = 0

    def setup(self) -> None:
        self.n_buckets = self.n_buckets or min(32, max(4, self.shape.block_size // 8 * 4))
        self.max_distance = self.max_distance or max(min(128, self.shape.block_size), self.n_buckets // 2 + 1)
        require(4 <= self.n_buckets < 2 * self.max_distance, "t5 needs 4 <= n_buckets < 2 * max_distance")
        self.table = nn.Parameter(torch.zeros(self.n_buckets, self.shape.n_head))

    def distance_bias(self, n: Tensor, layer: int) -> Tensor:
        bucket = t5_bucket(n, self.n_buckets, self.max_distance, self.shape.causal)
        return F.embedding(bucket, self.table).T


def t5_bucket(distance: Tensor, n_buckets: int = 32, max_distance: int = 128, causal: bool = True) -> Tensor:
    """Return the bucket of each distance. Half of the buckets are exact, and half logarithmic up to max_distance."""
    n_buckets = n_buckets if causal else n_buckets // 2  # without a mask, later keys get the upper half
    n = distance.clamp(min=0) if causal else distance.abs()
    exact = n_buckets // 2
    share = (n.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact)
    logarithmic = exact + (share * (n_buckets - exact)).long()
    bucket = torch.where(n < exact, n, logarithmic).clamp(max=n_buckets - 1)
    return bucket if causal else bucket + n_buckets * (distance < 0)


@register("kerple")
class Kerple(Encoding):
    """Subtract a trained penalty that grows as the logarithm of distance.

    Subtract r1 ln(1 + r2 |n|), per layer and head (Chi et al. 2022).
    r1 and r2 are stored as logarithms, where the paper clamps them, and start at 2 and at ALiBi's slopes.
    """

    relative = True
    lr_scale = 0.3

    def setup(self) -> None:
        self.log_r1 = nn.Parameter(torch.full((self.shape.n_layer, self.shape.n_head), math.log(2)))
        self.log_r2 = nn.Parameter(alibi_slopes(self.shape.n_head).log().repeat(self.shape.n_layer, 1))

    def distance_bias(self, n: Tensor, layer: int) -> Tensor:
        r1 = self.log_r1[layer, :, None].float().exp()
        r2 = self.log_r2[layer, :, None].float().exp()
        return -r1 * (r2 * n.abs()).log1p()


@register("harmonic")
class Harmonic(Encoding):
    """Subtract a fixed penalty that gives each doubling of distance the same weight.

    Subtract ln(1 + |n| / scale), so that a far key's weight falls as 1 / n. That is KERPLE with r1 = 1, untrained.
    """

    relative = True
    scale: float = 0  # the distance at which a key's weight is halved; 0 means L / 2

    def setup(self) -> None:
        self.scale = self.scale or self.shape.block_size / 2

    def distance_bias(self, n: Tensor, layer: int) -> Tensor:
        return -(n.abs() / self.scale).log1p().expand(self.shape.n_head, -1)


# ------------------------------------------------------------------------------------------------------ added to tokens


class Scalable(Encoding):
    """A scalable encoding can be stretched over `factor` times its training length."""

    scaling: Scaling = "none"
    factor: float = 1.0

    def check_scaling(self, *allowed: str) -> None:
        require(self.scaling in ("none", *allowed), f"{self.scaling} scaling does not apply to {self.name}")
        require(self.factor > 0, "factor must be above 0")
        require(self.scaling != "none" or self.factor == 1, f"factor needs a scaling, as in {self.name}:scaling=linear")


@register("sinusoidal")
class Sinusoidal(Scalable):
    """Add fixed waves to each token.

    Add sin(p w_m) and cos(p w_m), over the model's width (Vaswani et al. 2017).
    """

    base: float = 10000.0
    layout: Layout = "interleaved"

    def setup(self) -> None:
        self.check_scaling("linear")
        require(self.shape.n_embd % 2 == 0, f"sinusoidal needs an even n_embd, not {self.shape.n_embd}")
        self.w = Constant(rope_frequencies(self.shape.n_embd, self.base, self.scaling, self.factor)[0])

    def embed(self, x: Tensor, pos: Tensor) -> Tensor:
        angles = pos[..., None] * self.w()
        return x + join_pairs(angles.sin(), angles.cos(), self.layout).type_as(x)


def sinusoidal(n: int, d: int, base: float = 10000.0, layout: str = "interleaved") -> Tensor:
    """Return the (n, d) table of sin(p w_m) and cos(p w_m)."""
    angles = torch.arange(n)[:, None] * rope_frequencies(d, base)[0]
    return join_pairs(angles.sin(), angles.cos(), layout)


@register("learned")
class Learned(Scalable):
    """Add a trained vector for each position to its token.

    It is undefined past its table (Gehring et al. 2017; GPT-2).
    Linear scaling reads position / factor between two rows, and the last row for what lies beyond it.
    """

    size: int = 0  # rows; never fewer than block_size needs

    def setup(self) -> None:
        self.check_scaling("linear")
        self.size = max(self.size, math.ceil(self.shape.block_size / max(self.factor, 1)))
        self.max_length = round(min(self.size * self.factor, 2**63))
        self.table = nn.Parameter(torch.randn(self.size, self.shape.n_embd))

    def embed(self, x: Tensor, pos: Tensor) -> Tensor:
        if self.factor == 1:
            return x + F.embedding(pos, self.table)
        at = (pos.float() / self.factor).clamp(max=self.size - 1)
        below = F.embedding(at.long(), self.table)
        above = F.embedding(at.ceil().long(), self.table)
        return x + torch.lerp(below, above, at.frac()[..., None].type_as(below))


# ------------------------------------------------------------------------------------------------------------ rotations


SCALING_OPTIONS = ("yarn_fast", "yarn_slow", "yarn_truncate", "yarn_gain", "llama3_fast", "llama3_slow")


@register("rope")
class Rope(Scalable):
    """Rotate queries and keys by their position.

    Turn pair m of q and of k by position * w_m, so that q.k depends on n alone (Su et al. 2021).
    Pairs are adjacent channels (interleaved, as in GPT-J) or D/2 apart (half, as in Llama).
    """

    relative = True
    base: float = 10000.0
    layout: Layout = "interleaved"
    partial: float = 1.0  # turn this share of the channels, with frequencies spread over those alone (GPT-NeoX)
    p: float = 1.0  # p-RoPE: keep this share of the frequencies, the fastest, and zero the rest (Barbero et al. 2024)
    skip_every: int = 0  # every n-th layer gets no encoding (Yang et al. 2025)
    rerope: int = 0  # ReRoPE: distances above this count as this (Su 2023)
    selfextend: int = 0  # Self-Extend: from this distance on, positions count in groups (Jin et al. 2024)
    group: int = 1  # each of Self-Extend's groups has this many positions
    train_length: int = 0  # yarn and llama3 take this as the training length; it is block_size by default
    yarn_fast: float = 32.0  # this and the next are the ends of YaRN's ramp, in turns within train_length
    yarn_slow: float = 1.0
    yarn_truncate: bool = True  # the ramp starts and ends on whole pairs
    yarn_gain: float = 0.0  # YaRN multiplies q and k by this, which is 0.1 ln(factor) + 1 by default
    llama3_fast: float = 4.0
    llama3_slow: float = 1.0

    @property
    def options(self) -> dict[str, Any]:
        """Leave out the options of YaRN and Llama 3 where they have their defaults."""
        options = super().options.items()
        return {key: value for key, value in options if key not in SCALING_OPTIONS or value != getattr(Rope, key)}

    def setup(self) -> None:
        self.check_scaling("linear", "ntk", "yarn", "llama3")
        require(0 < self.partial <= 1 and 0 < self.p <= 1, "rope's partial and p are above 0 and at most 1")
        self.width = int(self.shape.head_dim * self.partial)
        require(self.width % 2 == 0, f"rope's share of the head size n_embd / n_head must be even, not {self.width}")
        self.train_length = self.train_length or self.shape.block_size
        tuned = {key: value for key, value in self.options.items() if key in SCALING_OPTIONS}
        for key in tuned:
            require(key.startswith(self.scaling), f"rope:{key} does nothing with scaling={self.scaling}")
        w, self.gain = rope_frequencies(self.width, self.base, self.scaling, self.factor, self.train_length, **tuned)
        kept = int(self.p * self.width // 2)
        require(kept > 0, f"rope:p={self.p} keeps none of the {len(w)} frequencies")
        require(self.skip_every <= self.shape.n_layer, "rope:skip_every is above n_layer, so it would skip no layer")
        w[kept:] = 0
        self.w = Constant(w)
        require(not (self.rerope and self.selfextend), "rope takes rerope or selfextend, not both")
        require(
            self.group == 1 or (self.selfextend > 0 and self.group > 0), "rope:group is 1 or more, under selfextend"
        )
        require(self.shape.causal or not self.selfextend, "selfextend exists only in causal form")
        self.relative = self.relative and self.group == 1
        self.causal_only = self.causal_only or self.selfextend > 0

    def uses(self, *hooks: str) -> bool:
        """Leave out `score` where it only calls the default, so that attention stays in the fused kernel."""
        has_own_score = self.turns_late or type(self).score is not Rope.score
        return super().uses(*[hook for hook in hooks if hook != "score" or has_own_score])

    @property
    def turns_late(self) -> bool:
        """Return True if q and k are turned in `score`, because far pairs need other angles than near ones."""
        return self.rerope > 0 or self.selfextend > 0

    def skips(self, layer: int) -> bool:
        return self.skip_every > 0 and (layer + 1) % self.skip_every == 0

    def turn(self, x: Tensor, pos: Tensor) -> Tensor:
        whole = self.width == x.size(-1)
        turned = apply_rope(x if whole else x[..., : self.width], pos * self.w(), self.layout)
        if self.gain != 1:
            turned = turned * self.gain
        return turned if whole else torch.cat((turned, x[..., self.width :]), -1)

    def rotate(self, q: Tensor, k: Tensor, pos: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if self.turns_late or self.skips(layer):
            return q, k
        pos = pos[:, None, :, None]
        return self.turn(q, pos), self.turn(k, pos)

    def score(self, c: Chunk, layer: int) -> Tensor:
        if not self.turns_late or self.skips(layer):
            return super().score(c, layer)
        logits = c.dot(self.turn(c.q, c.q_pos), self.turn(c.k, c.k_pos.mT))
        if self.selfextend:
            W, G = self.selfextend, self.group
            grouped = c.dot(self.turn(c.q, c.q_pos // G + W - W // G), self.turn(c.k, c.k_pos.mT // G))
            return torch.where(c.distance >= W, grouped, logits)
        k_at_zero = self.turn(c.k, torch.zeros_like(c.k_pos.mT))
        directions = (1,) if self.shape.causal else (1, -1)
        for sign in directions:
            q_at_limit = self.turn(c.q, torch.full_like(c.q_pos, sign * self.rerope))
            logits = torch.where(sign * c.distance > self.rerope, c.dot(q_at_limit, k_at_zero), logits)
        return logits


def apply_rope(x: Tensor, angles: Tensor, layout: str = "interleaved") -> Tensor:
    """Turn each pair of channels of x (..., T, D) by its angle (T, D/2)."""
    cos, sin = angles.cos(), angles.sin()
    if layout == "interleaved" and x.dtype != torch.float64 and x.is_cpu and not torch.compiler.is_compiling():
        # As complex numbers this is one pass over x instead of seven. The compiler fuses the real form by itself.
        real = x.float()
        offsets = (*real.stride()[:-1], real.storage_offset())
        if real.stride(-1) != 1 or any(offset % 2 for offset in offsets):  # a complex view needs aligned pairs
            real = real.clone(memory_format=torch.contiguous_format)
        pairs = torch.view_as_complex(real.view(*x.shape[:-1], x.size(-1) // 2, 2))
        return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2).type_as(x)
    a, b = x.chunk(2, -1) if layout == "half" else x.unflatten(-1, (-1, 2)).unbind(-1)
    return join_pairs(a * cos - b * sin, a * sin + b * cos, layout).type_as(x)


def join_pairs(a: Tensor, b: Tensor, layout: str) -> Tensor:
    """Join two (..., D/2) halves into (..., D): interleaved as a0 b0 a1 b1 ..., or else as a0 a1 ... b0 b1 ...."""
    require(layout in ("interleaved", "half"), f"layout is interleaved or half, not {layout!r}")
    return torch.cat((a, b), -1) if layout == "half" else torch.stack((a, b), -1).flatten(-2)


def rope_frequencies(
    head_dim: int,
    base: float = 10000.0,
    scaling: str | None = None,
    factor: float = 1.0,
    train_length: int | None = None,
    yarn_fast: float = 32,
    yarn_slow: float = 1,
    yarn_truncate: bool = True,
    yarn_gain: float = 0,
    llama3_fast: float = 4,
    llama3_slow: float = 1,
) -> tuple[Tensor, float]:
    """Return the (D/2,) frequencies for `factor` times the training length, and the gain on each of q and k.

    linear (Chen et al. 2023) slows every pair. ntk raises the base, which leaves the fastest pair alone.
    yarn (Peng et al. 2023) and llama3 (Dubey et al. 2024) slow only the pairs that turned few times in training:
    their ramp runs from `fast` turns (left alone) to `slow` turns (slowed in full).
    """
    d = head_dim
    require(d > 0 and d % 2 == 0, f"channels come in pairs, so their number must be even and above 0, not {d}")
    require(base > 1 and factor > 0, "base must be above 1, and factor above 0")
    require(yarn_fast >= yarn_slow > 0 and llama3_fast >= llama3_slow, "a ramp runs from more turns to fewer, above 0")
    pair = torch.arange(d // 2, dtype=torch.float64)
    w = base ** (-2 * pair / d)
    gain = 1.0
    if scaling == "linear":
        w = w / factor
    elif scaling == "ntk":
        w = w * factor ** (-2 * pair / max(d - 2, 1))  # the same as base * factor^(d / (d - 2))
    elif scaling == "yarn" and train_length:

        def pair_that_turns(times: float) -> float:
            return d * math.log(train_length / (2 * math.pi * times)) / (2 * math.log(base))

        first = max(pair_that_turns(yarn_fast), 0)
        last = min(pair_that_turns(yarn_slow), d - 1)
        if yarn_truncate:
            first, last = math.floor(first), math.ceil(last)
        ramp = (pair - first) / max(last - first, 1e-3)
        w = torch.lerp(w, w / factor, ramp.clamp(0, 1))
        gain = yarn_gain or 0.1 * math.log(max(factor, 1)) + 1
    elif scaling == "llama3" and train_length:
        turns = train_length * w / (2 * math.pi)
        ramp = (turns - llama3_slow) / (llama3_fast - llama3_slow)
        w = torch.lerp(w / factor, w, ramp.clamp(0, 1))
    else:
        require(scaling in (None, "none"), f"scaling is linear, ntk, or with a train_length yarn or llama3: {scaling}")
    return w.float(), gain


@register("lerope")
class LearnedRope(Rope):
    """Rotate as RoPE does, with trained frequencies.

    Pair m turns by position * w_m exp(a_m), with a trained from 0 and shared by all layers, as in Mistral Large 4.
    Only linear scaling applies: the others treat each pair by its untrained frequency.
    """

    lr_scale = 0.05  # a small change of a fast pair is a large angle at distance L

    def setup(self) -> None:
        self.check_scaling("linear")
        super().setup()
        self.a = nn.Parameter(torch.zeros(self.width // 2))

    def turn(self, x: Tensor, pos: Tensor) -> Tensor:
        return super().turn(x, pos * self.a.float().exp())


@register("xpos")
class XPos(Encoding):
    """Rotate as RoPE does, and let the score decay with distance.

    Pair m decays as z_m^(n / scale), with z_m = (2m/D + 0.4) / 1.4 (Sun et al. 2022).
    The decay is split over q and k around the middle of each chunk, not position 0, where it would overflow.
    It still does if one chunk's position ids span over about 140 * scale, which consecutive ones never do.
    """

    relative = True
    causal_only = True
    base: float = 10000.0
    scale: float = 512.0

    def setup(self) -> None:
        d = self.shape.head_dim
        require(d % 2 == 0, f"xpos turns pairs, so the head size n_embd / n_head must be even, not {d}")
        require(self.scale >= 8, "xpos:scale must be at least 8, or the decay overflows within one chunk")
        self.w = Constant(rope_frequencies(d, self.base)[0])
        z = (torch.arange(0, d, 2) / d + 0.4) / 1.4
        self.rate = Constant(z.log().repeat_interleave(2) / self.scale)

    def rotate(self, q: Tensor, k: Tensor, pos: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        angles = pos[:, None, :, None] * self.w()
        return apply_rope(q, angles), apply_rope(k, angles)

    def score(self, c: Chunk, layer: int) -> Tensor:
        middle = (c.q_pos[:, :, :1] + c.q_pos[:, :, -1:]) // 2
        q_decay = ((c.q_pos - middle) * self.rate()).exp()
        k_decay = ((middle - c.k_pos.mT) * self.rate()).exp()
        return c.dot(c.q * q_decay, c.k * k_decay)


@register("pope")
class Pope(Encoding):
    """Content sets the magnitudes, and position alone the phases.

    From Gopalakrishnan et al. 2025:
    q.k = sum over channels c of softplus(q_c) softplus(k_c) cos(-n base^(-c/D) + delta_c), with delta trained.
    The paper clamps delta to [-2 pi, 0]. Here it is free: that spans the same angles, and cannot stick at a bound.
    """

    relative = True
    lr_scale = 0.3
    base: float = 10000.0

    def setup(self) -> None:
        self.w = Constant(rope_frequencies(2 * self.shape.head_dim, self.base)[0])
        self.delta = nn.Parameter(torch.zeros(self.shape.n_layer, self.shape.n_head, 1, self.shape.head_dim))

    def rotate(self, q: Tensor, k: Tensor, pos: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        def polar(x: Tensor, angles: Tensor) -> Tensor:  # (..., D) -> (..., 2D)
            size = F.softplus(x)
            return torch.cat((size * angles.cos(), size * angles.sin()), -1).type_as(x)

        angles = pos[:, None, :, None] * self.w()
        return polar(q, angles - self.delta[layer]), polar(k, angles)


@register("txl")
class TransformerXL(Encoding):
    """Let each query read a sinusoid of the distance, as in Transformer-XL.

    ((q_i + u) . k_j + (q_i + v) . W r_n) / sqrt(D), with r_n the sinusoid of n, per layer (Dai et al. 2019).
    r_n is the sinusoid of j, turned by i. So the second term is a dot product too, in `width` more channels of q and k,
    and needs no gathering by distance. There is no segment memory.
    """

    relative = True
    lr_scale = 0.1  # W sums over the sinusoid's channels
    base: float = 10000.0
    width: int = 0  # of the sinusoid; by default the paper's n_embd, or 128 where that is less

    def setup(self) -> None:
        self.width = self.width or min(self.shape.n_embd, 128)
        self.w = Constant(rope_frequencies(self.width, self.base)[0])
        heads = (self.shape.n_layer, self.shape.n_head)
        self.u = nn.Parameter(torch.zeros(*heads, 1, self.shape.head_dim))
        self.v = nn.Parameter(torch.zeros(*heads, 1, self.shape.head_dim))
        self.projection = nn.Parameter(torch.randn(*heads, self.shape.head_dim, self.width) * self.width**-0.5)

    def rotate(self, q: Tensor, k: Tensor, pos: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        angles = pos[:, None, :, None] * self.w()
        sin, cos = angles.sin(), angles.cos()
        # The weights of sin(n w) and cos(n w), which the formulas for a difference of angles split over i and j.
        a, b = ((q + self.v[layer]) @ self.projection[layer]).chunk(2, -1)
        q_position = torch.cat((a * sin + b * cos, b * sin - a * cos), -1)
        k_position = torch.cat((cos, sin), -1).expand(*k.shape[:3], -1)
        return torch.cat((q + self.u[layer], q_position), -1).type_as(q), torch.cat((k, k_position), -1).type_as(k)


# ---------------------------------------------------------------------------------------------------- mixing neighbours


@register("canon")
class Canon(Encoding):
    """Apply a short convolution to the input of each sublayer.

    h_t + the sum of w_n * h_(t-n) for n below `size`, channel by channel, on the normed input of attention and of the
    MLP: the layers A and C of Allen-Zhu 2025. Position ids play no part.
    """

    causal_only = True
    lr_scale = 0.2
    size: int = 4  # tokens, with the token itself

    def setup(self) -> None:
        require(self.size > 1, "canon:size must be at least 2")
        self.lookback = self.size - 1
        uniform = torch.rand(self.shape.n_layer, 2, self.size, self.shape.n_embd) * 2 - 1
        self.w = nn.Parameter(uniform * self.size**-0.5)

    def mix_input(self, x: Tensor, layer: int, sublayer: Sublayer) -> Tensor:
        w = self.w[layer, int(sublayer == "mlp")].unbind()
        mixed = x * (1 + w[0])
        for n in range(1, min(self.size, x.size(1))):  # on a CPU this beats conv1d, and a compiler fuses it
            mixed = mixed.addcmul(F.pad(x, (0, 0, n, -n)), w[n])
        return mixed


@register("shift")
class Shift(Encoding):
    """Blend each key with the one before it.

    Smeared keys: k_j becomes a k_j + (1 - a) k_(j-1), with a trained per layer and head (Olsson et al. 2022).
    One head can then look for what followed a token, which otherwise takes two layers. Position ids play no part.
    The first key stays as it is, and the heads start with a from 0.1 to 0.9.
    """

    causal_only = True
    reads_positions = False
    lookback = 1
    lr_scale = 0.3

    def setup(self) -> None:
        self.a_logit = nn.Parameter(torch.linspace(0.1, 0.9, self.shape.n_head).logit().repeat(self.shape.n_layer, 1))

    def mix_keys(self, k: Tensor, layer: int) -> Tensor:
        group = self.shape.n_head // k.size(1)  # query heads that share their keys share the first one's a
        a = self.a_logit[layer, ::group, None, None].sigmoid()
        previous = torch.cat((k[:, :, :1], k[:, :, :-1]), 2)
        return (previous + a * (k - previous)).type_as(k)


# ---------------------------------------------------------------------------------------------------------- the softmax


@register("ssmax")
class ScalableSoftmax(Encoding):
    """Sharpen attention as the context grows.

    Multiply q_i by s ln(the number of keys that it sees), with s trained per layer and head (Nakanishi 2025).
    So attention does not spread thin as the context grows. It tells no position from another, and ids play no part.
    s is stored as a logarithm, and starts where the gain at the training length is `gain`.
    """

    reads_positions = False
    lr_scale = 0.1
    gain: float = 1.5

    def setup(self) -> None:
        require(self.gain > 0, "ssmax:gain must be above 0")
        s = self.gain / math.log(max(self.shape.block_size, 2))
        self.log_s = nn.Parameter(torch.full((self.shape.n_layer, self.shape.n_head), math.log(s)))

    def scale_queries(self, q: Tensor, n_keys: Tensor, layer: int) -> Tensor:
        gain = self.log_s[layer, :, None].float().exp() * n_keys.log()  # (H, T)
        return (q * gain[..., None]).type_as(q)


@register("sink")
class Sink(Encoding):
    """Let a head attend to nothing.

    One trained logit per layer and head joins the softmax and takes weight, but has no value, as in gpt-oss.
    It tells no position from another, and ids play no part.
    """

    lr_scale = 0.3

    def setup(self) -> None:
        self.logit = nn.Parameter(torch.zeros(self.shape.n_layer, self.shape.n_head))

    def attention_weights(self, scores: Tensor, layer: int) -> Tensor:
        sink = self.logit[layer, :, None, None].expand(*scores.shape[:3], 1)
        return torch.cat((scores, sink), -1).softmax(-1)[..., :-1]


# ------------------------------------------------------------------------------------------------------- general biases


@register("shaw")
class Shaw(Encoding):
    """Each query reads a trained vector for the distance.

    Add q_i . a[clip(j - i, -K, K)] / sqrt(D), with a table per layer (Shaw et al. 2018).
    This is the paper's key term, without its value term.
    """

    relative = True
    clip: int = 0  # K; by default the paper's 16, or less where L would not train it

    def setup(self) -> None:
        self.clip = self.clip or min(16, self.shape.block_size - 1)
        self.ahead = 0 if self.shape.causal else self.clip
        self.table = nn.Parameter(torch.zeros(self.shape.n_layer, self.clip + 1 + self.ahead, self.shape.head_dim))

    def bias(self, c: Chunk, layer: int) -> Tensor:
        row = (-c.distance).clamp(-self.clip, self.ahead) + self.clip
        by_row = c.dot(c.q, self.table[layer].float())  # (B, H, T, rows)
        return by_row.gather(-1, row.expand(*c.q.shape[:3], -1))


@register("inkling")
class Inkling(Encoding):
    """Each token mixes trained profiles of distance.

    Add (W x_i) . P[:, n] for n below `extent`, and 0 beyond, with W per layer and head and P per layer, as in Inkling.
    """

    relative = True
    causal_only = True
    lr_scale = 0.1  # W sums over the model's width
    rank: int = 16  # each layer learns this many profiles over distance
    # A profile covers this many distances: by default the window, or else L / 2 and at most 1024, so that training also
    # sees distances beyond it.
    extent: int = 0

    def setup(self) -> None:
        require(self.rank > 0, "inkling:rank must be at least 1")
        layers, width = self.shape.n_layer, self.shape.n_embd
        self.extent = self.extent or min(1024, self.attention_window or math.ceil(self.shape.block_size / 2))
        self.w = nn.Parameter(torch.randn(layers, self.shape.n_head * self.rank, width) * width**-0.5)
        self.profiles = nn.Parameter(torch.zeros(layers, self.rank, self.extent))

    def state(self, x: Tensor, layer: int) -> Tensor:
        return F.linear(x, self.w[layer]).float().unflatten(-1, (-1, self.rank)).transpose(1, 2)  # (B, H, T, rank)

    def bias(self, c: Chunk, layer: int) -> Tensor:
        assert c.state is not None
        # The added column of zeros serves all distances beyond the extent.
        by_distance = c.state[:, :, -c.q.size(2) :] @ F.pad(self.profiles[layer].float(), (0, 1))
        return by_distance.gather(-1, c.distance.clamp(0, self.extent).expand(*c.q.shape[:3], -1))


@register("fire")
class Fire(Encoding):
    """Add a bias that a small MLP computes from the distance.

    Add MLP(ln(1 + c |n|) / ln(1 + c max(i, threshold))), all trained per layer (Li et al. 2024).
    Under a causal mask, dividing by the query's position keeps the MLP's input in [0, 1] at any length. The paper
    starts the threshold at 512 for an L of 2048, so here it starts at L / 4. The MLP has one hidden layer.
    """

    lr_scale = 0.3
    width: int = 32

    def setup(self) -> None:
        require(self.width > 0, "fire:width must be at least 1")
        layers = self.shape.n_layer
        self.log_c = nn.Parameter(torch.full((layers,), math.log(0.1)))
        self.log_threshold = nn.Parameter(torch.full((layers,), math.log(self.shape.block_size / 4)))
        self.w_in = nn.Parameter(torch.rand(layers, self.width) * 2 - 1)
        self.b_in = nn.Parameter(torch.rand(layers, self.width) * 2 - 1)
        self.w_out = nn.Parameter(torch.randn(layers, self.width, self.shape.n_head) * 0.1)

    def bias(self, c: Chunk, layer: int) -> Tensor:
        rate = self.log_c[layer].float().exp()
        threshold = self.log_threshold[layer].float().exp()
        x = (rate * c.distance.abs()).log1p() / (rate * c.q_pos.float().maximum(threshold)).log1p()
        hidden = torch.addcmul(self.b_in[layer], x[:, 0, :, :, None], self.w_in[layer]).relu_()  # (B, T, S, width)
        return (hidden @ self.w_out[layer].type_as(hidden)).permute(0, 3, 1, 2)


@register("cope")
class Cope(Encoding):
    """Count only the tokens that the query cares about.

    Position ids play no part (Golovneva et al. 2024).
    p_ij = sum of sigmoid(logit_it) for t = j..i, capped; add q_i . e[p_ij], interpolated between two rows of e.
    """

    causal_only = True
    reads_positions = False
    lr_scale = 0.2  # the term is not divided by sqrt(D)
    size: int = 0  # rows of e; by default the paper's 64, or L / 2 where that is less

    def setup(self) -> None:
        self.size = self.size or max(2, min(64, self.shape.block_size // 2))
        self.table = nn.Parameter(torch.zeros(self.shape.n_layer, self.size, self.shape.head_dim))

    def score(self, c: Chunk, layer: int) -> Tensor:
        logits = c.dot(c.q, c.k)
        gates = logits.sigmoid().tril(c.k.size(2) - c.q.size(2))
        p = gates.flip(-1).cumsum(-1).flip(-1).clamp(max=self.size - 1)
        by_row = c.q @ self.table[layer].float().T  # (B, H, T, size)
        row = p.detach().nan_to_num().long()  # a diverged run must end in a NaN loss, not an index error
        below = by_row.gather(-1, row)
        above = by_row.gather(-1, (row + 1).clamp(max=self.size - 1))
        return logits + torch.lerp(below, above, p - row)


@register("fox")
class Fox(Encoding):
    """Let a forget gate on the content decide how fast attention decays.

    With f_t = sigmoid(w . x_t + c) per head, add the sum of ln f_t for t = j+1..i (Lin et al. 2025).
    Position ids play no part. A constant gate is ALiBi, and that is how the gates start here.
    """

    causal_only = True
    reads_positions = False
    lr_scale = 0.05  # w sums over the model's width

    def setup(self) -> None:
        self.w = nn.Parameter(torch.zeros(self.shape.n_layer, self.shape.n_head, self.shape.n_embd))
        as_alibi = -alibi_slopes(self.shape.n_head).expm1().log()  # ln sigmoid of this is minus the slope
        self.c = nn.Parameter(as_alibi.repeat(self.shape.n_layer, 1))

    def state(self, x: Tensor, layer: int) -> Tensor:
        gate_logits = F.linear(x, self.w[layer]).float() + self.c[layer]  # (B, T, H)
        return F.logsigmoid(gate_logits).mT[..., None]

    def log_decay(self, state: Tensor, layer: int) -> Tensor:
        return state[..., 0]


@register("stickbreaking")
class StickBreaking(Encoding):
    """Nearer keys take their share of attention first.

    From the nearest key back, each takes the share sigmoid(z_ij) of the weight that is left (Tan et al. 2024).
    The rest goes to the token itself. The weights add up to 1, so their logarithms pass the softmax unchanged.
    z is `gain` q.k / sqrt(D): QK-norm bounds q.k, and without a gain every key would take something.
    """

    causal_only = True
    reads_positions = False
    gain: float = 2.0

    def setup(self) -> None:
        require(self.gain > 0, "stickbreaking:gain must be above 0")

    def score(self, c: Chunk, layer: int) -> Tensor:
        T, S = c.q.size(2), c.k.size(2)
        # The distances count tokens, whatever their position ids.
        n = torch.arange(S - T, S, device=c.q.device)[:, None] - torch.arange(S, device=c.q.device)
        takes = (n > 0) & c.visible
        z = (c.q * (self.gain * self.shape.head_dim**-0.5)) @ c.k.mT
        log_passed = F.logsigmoid(-z) * takes  # ln of the share that each key leaves
        # This is the ln of the share that is left after a key and all nearer ones.
        log_left = log_passed.flip(-1).cumsum(-1).flip(-1)
        return torch.where(n == 0, log_left[..., :1], z + log_left)  # sigmoid(z) is e^z sigmoid(-z)


@register("path")
class PaTH(Encoding):
    """Each token between a key and a query reflects the key.

    k_j . H_(j+1) ... H_i q_i / sqrt(D), with a reflection H_t = I - b_t w_t w_t^T a token (Yang et al. 2025).
    The unit vector w_t and b_t in (0, 2) come from x_t alone: the paper's convolution on w would carry order itself.
    Position ids play no part. The queries are carried back through the keys a block at a time, so time is quadratic.
    """

    causal_only = True
    reads_positions = False
    lr_scale = 0.05  # its matrices sum over the model's width
    slow_to_compile = True
    BLOCK = 64

    def setup(self) -> None:
        layers, width = self.shape.n_layer, self.shape.n_embd
        self.to_w = nn.Parameter(torch.randn(layers, width, width) * width**-0.5)
        self.to_b = nn.Parameter(torch.zeros(layers, self.shape.n_head, width))

    def state(self, x: Tensor, layer: int) -> Tensor:
        w = F.linear(x, self.to_w[layer]).float().unflatten(-1, (self.shape.n_head, -1))
        b = 2 * F.linear(x, self.to_b[layer]).float().sigmoid()
        return torch.cat((F.normalize(w, dim=-1), b[..., None]), -1).transpose(1, 2)  # (B, H, T, D + 1)

    def score(self, c: Chunk, layer: int) -> Tensor:
        assert c.state is not None
        T, S = c.q.size(2), c.k.size(2)
        q = c.q * self.shape.head_dim**-0.5
        logits: list[Tensor] = []
        for start in reversed(range(0, S, self.BLOCK)):
            block = slice(start, start + self.BLOCK)
            k, w, b = c.k[:, :, block], c.state[:, :, block, :-1], c.state[:, :, block, -1:]
            bw = b * w
            along_w = (q @ w.mT).tril(S - T - start)  # a query meets only the reflections up to its own
            # The same, once the later reflections of the block have acted. The solver reads below the diagonal alone.
            along_w = torch.linalg.solve_triangular(bw @ w.mT, along_w, upper=False, left=False, unitriangular=True)
            logits.insert(0, q @ k.mT - along_w @ (bw @ k.mT).tril(-1))
            q = F.hardshrink(q - along_w @ bw, 1e-20)  # q dies away, and a CPU is very slow on denormal numbers
        return torch.cat(logits, -1)


# --------------------------------------------------------------------------------------------------------- combinations


class Combination(Encoding):
    """A combination is several encodings that act as one. `build` makes it from a string, and it has no options."""

    separator = ""

    def __init__(self, shape: Shape, members: list[Encoding]) -> None:
        nn.Module.__init__(self)  # Encoding.__init__ only deals with options
        self.shape = shape
        self.members: Any = nn.ModuleList(members)
        self.name = self.separator.join(member.name for member in members)
        self.reads_positions = any(member.reads_positions for member in members)
        self.causal_only = any(member.causal_only for member in members)
        self.max_length = min(member.max_length for member in members)

    @property
    def simple_parts(self) -> list[Encoding]:
        return [part for member in self.members for part in member.simple_parts]

    @property
    def spec(self) -> str:
        return self.separator.join(member.spec for member in self.members)

    def uses(self, *hooks: str) -> bool:
        return any(member.uses(*hooks) for member in self.members)

    def embed(self, x: Tensor, pos: Tensor) -> Tensor:
        for member in self.members:
            x = member.embed(x, pos)
        return x


class Sum(Combination):
    """A sum such as `rope+alibi` has all its parts in every layer.

    They act on q and k in the order given, and their biases add up. A part that replaces the score does not see them.
    """

    separator = "+"

    def __init__(self, shape: Shape, members: list[Encoding]) -> None:
        super().__init__(shape, members)
        windows = [member.attention_window for member in members if member.attention_window]
        require(len(windows) < 2, f"{self.name} has two windows in one sum, and a layer has one: keep the smaller")
        self.attention_window = max(windows, default=0)
        self.lookback = sum(member.lookback for member in members)
        for hook, what in (("score", "the score"), ("attention_weights", "the softmax")):
            count = sum(member.uses(hook) for member in members)
            require(count < 2, f"two parts of {self.name} each replace {what}, and only one can")
        for late in (member for member in members if getattr(member, "turns_late", False)):
            others_see_q = any(other.uses("rotate", "bias") for other in members if other is not late)
            require(not others_see_q, f"rerope and selfextend turn q and k last, which would change {self.name}")

        token = torch.zeros(1, 1, shape.n_embd)
        states = [member.state(token, 0) for member in members]
        self.state_widths = [0 if state is None else state.size(-1) for state in states]
        q = torch.zeros(1, shape.n_head, 1, shape.head_dim)
        try:
            self.attend(q, q, q, x=token)
        except RuntimeError:
            raise EncodingError(f"one part of {self.name} widens q and k, and another cannot read them so") from None

    def mix_input(self, x: Tensor, layer: int, sublayer: Sublayer) -> Tensor:
        for member in self.members:
            x = member.mix_input(x, layer, sublayer)
        return x

    def mix_keys(self, k: Tensor, layer: int) -> Tensor:
        for member in self.members:
            k = member.mix_keys(k, layer)
        return k

    def rotate(self, q: Tensor, k: Tensor, pos: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        for member in self.members:
            q, k = member.rotate(q, k, pos, layer)
        return q, k

    def scale_queries(self, q: Tensor, n_keys: Tensor, layer: int) -> Tensor:
        for member in self.members:
            q = member.scale_queries(q, n_keys, layer)
        return q

    def distance_bias(self, n: Tensor, layer: int) -> Tensor | None:
        return total([member.distance_bias(n, layer) for member in self.members])

    def state(self, x: Tensor, layer: int) -> Tensor | None:
        states = [member.state(x, layer) for member, width in zip(self.members, self.state_widths) if width]
        return torch.cat(states, -1) if states else None

    def log_decay(self, state: Tensor, layer: int) -> Tensor | None:
        own_states = state.split(self.state_widths, -1)
        return total([member.log_decay(own, layer) for member, own in zip(self.members, own_states)])

    def own_chunks(self, c: Chunk) -> list[Chunk]:
        """Return a chunk for each part, which holds only that part's state."""
        if c.state is None:
            return [c] * len(self.members)
        return [replace(c, state=state) for state in c.state.split(self.state_widths, -1)]

    def bias(self, c: Chunk, layer: int) -> Tensor | None:
        return total([member.bias(own, layer) for member, own in zip(self.members, self.own_chunks(c))])

    def score(self, c: Chunk, layer: int) -> Tensor:
        if not self.uses("score"):
            return super().score(c, layer)
        terms = [
            member.score(own, layer) if member.uses("score") else member.bias(own, layer)
            for member, own in zip(self.members, self.own_chunks(c))
        ]
        logits = total(terms)
        assert logits is not None
        return logits

    def attention_weights(self, scores: Tensor, layer: int) -> Tensor:
        for member in self.members:
            if member.uses("attention_weights"):
                return member.attention_weights(scores, layer)
        return super().attention_weights(scores, layer)


class ByLayer(Combination):
    """A list such as `rope:window=32/none` has one entry for each layer, and repeats over the depth."""

    separator = "/"

    def __init__(self, shape: Shape, members: list[Encoding]) -> None:
        super().__init__(shape, members)
        for member in members[1:]:
            reason = "is added to the tokens once, before the first layer, so it belongs in the first entry"
            require(not member.uses("embed"), f"{member.name} {reason}")
        windows = [member.attention_window for member in members]
        self.attention_window = max(windows) if all(windows) else 0  # the furthest that any layer sees

    def in_layer(self, layer: int) -> Encoding:
        return self.members[layer % len(self.members)]

    def mix_input(self, x: Tensor, layer: int, sublayer: Sublayer) -> Tensor:
        return self.in_layer(layer).mix_input(x, layer, sublayer)

    def refuse_hook(self, *arguments: Any, **keywords: Any) -> Any:
        raise EncodingError(f"{self.name} differs by layer, so call this hook on encoding.in_layer(layer)")

    mix_keys = rotate = scale_queries = distance_bias = state = log_decay = refuse_hook
    bias = score = attention_weights = refuse_hook


# ----------------------------------------------------------------------------------------- from a string to an encoding


type_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)  # it is slow, and extension methods ask often
PLUS = r"(?<![0-9.][eE])\+|\+(?![0-9])"  # a plus sign, but not that of a number such as 1e+6


def build(spec: str, shape: Shape) -> Encoding:
    if len(part_specs(spec)) > 1:
        require(all(part_specs(spec)), f"{spec!r} lacks an encoding beside a + or a /")
        if "/" in spec:
            require(spec.count("/") < shape.n_layer, f"{spec[:80]} has more entries than the {shape.n_layer} layers")
            return ByLayer(shape, [build(entry, shape) for entry in spec.split("/")])
        return Sum(shape, [build(part, shape) for part in part_specs(spec)])
    name, options = split_spec(spec)
    if name not in ENCODINGS:
        near = difflib.get_close_matches(name.lower(), ENCODINGS, 1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise EncodingError(f"unknown encoding {name!r}.{hint} There are: {', '.join(ENCODINGS)}")
    return ENCODINGS[name](shape, **options)


def split_spec(spec: str) -> tuple[str, dict[str, str]]:
    """Split 'rope:base=500' into 'rope' and {'base': '500'}."""
    name, *parts = spec.split(":")
    require(all("=" in part for part in parts), f"write options as {name}:key=value, not {spec!r}")
    return name, dict(part.split("=", 1) for part in parts)


def join_spec(name: str, options: dict[str, Any]) -> str:
    return ":".join([name, *(f"{key}={value}" for key, value in options.items())])


def part_specs(spec: str) -> list[str]:
    """Split 'rope:base=500+alibi/none' into ['rope:base=500', 'alibi', 'none']."""
    return [spec] if is_one_part(spec) else re.split(f"/|{PLUS}", spec)


def is_one_part(spec: str) -> bool:
    """Return True if each + and / belongs to the encoding's name, or to an option that takes text, such as a path."""
    if spec in ENCODINGS:
        return True
    first, *others = (piece.partition(":")[0] for piece in re.split(f"/|{PLUS}", spec))
    takes_text = first in ENCODINGS and str in option_types(ENCODINGS[first]).values()
    return takes_text and ":" in spec and not any(name in ENCODINGS for name in others)


def option_types(cls: type) -> dict[str, Any]:
    """Return the type of each option of an encoding's class. Its options are its annotated attributes."""
    inherited = type_hints(Encoding)
    return {key: kind for key, kind in type_hints(cls).items() if key not in inherited and hasattr(cls, key)}


def read_option(encoding: Encoding, key: str, text: object) -> Any:
    """Convert an option's text to the type that the encoding declares for it."""
    kinds = {"window": int} | option_types(type(encoding))
    require(key in kinds, f"{encoding.name} has no option {key!r}. It has: {', '.join(kinds)}")
    kind, option = kinds[key], f"{encoding.name}:{key}"
    if kind in (int, float):
        try:
            number = kind(str(text))
        except ValueError:
            number = math.nan
        limit = 2**63 if kind is int else math.inf  # torch has no larger integers
        wanted = "a whole number from 0 to below 2^63" if kind is int else "a finite number of at least 0"
        require(0 <= number < limit, f"{option} takes {wanted}, not {text!r}")
        return number
    word = str(text).lower() if kind is bool else str(text)
    choices = ("true", "false") if kind is bool else get_args(kind)
    require(not choices or word in choices, f"{option} is one of {', '.join(choices)}, not {text!r}")
    return word == "true" if kind is bool else word


# -------------------------------------------------------------------------------------------------------------- helpers


class EncodingError(ValueError):
    """An encoding was asked for something that it cannot do."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise EncodingError(message)


class Constant(nn.Module):
    """A constant is a float32 tensor that follows the model's device. It is kept as integer bits, so no cast changes
    it.
    """

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.bits = nn.Buffer(value.float().view(torch.int32), persistent=False)

    def __call__(self) -> Tensor:
        return self.bits.view(torch.float32)


UNFUSED_HOOKS = ("bias", "score", "attention_weights")  # no fused kernel can compute these


def attend_through_hooks(
    encoding: Encoding, q: Tensor, k: Tensor, v: Tensor, pos: Tensor | None, layer: int, x: Tensor | None
) -> Tensor:
    """Compute attention on (B, H, T, D) through all the hooks but `embed` and `mix_input`, with no cache.

    It is causal if the Shape is. `pos` is (T,) or (B, T), and `x` is the layer's input (B, T, C), which only an
    encoding with a `state` needs. Under a bias or a window it holds all T x T scores.
    """
    H, T, D = encoding.shape.n_head, q.size(-2), encoding.shape.head_dim
    fits = q.shape[1:] == (H, T, D) and k.shape[2:] == (T, D)
    require(fits, f"q and k must be (B, {H}, T, {D}), not {tuple(q.shape)} and {tuple(k.shape)}")
    require(x is not None or not encoding.uses("state"), f"{encoding.name} needs x, the layer's input (B, T, C)")
    places = torch.arange(T, device=q.device)
    pos = (places if pos is None else pos).reshape(-1, T)
    k, v = one_per_head(encoding.mix_keys(k, layer), q), one_per_head(v, q)

    causal, window = encoding.shape.causal, encoding.attention_window
    q, k = encoding.rotate(q, k, pos, layer)
    q = encoding.scale_queries(q, count_visible(places, T, causal, window), layer)
    if not (encoding.uses("distance_bias", "log_decay", *UNFUSED_HOOKS) or window):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=D**-0.5)

    state = None if x is None else encoding.state(x, layer)
    visible = is_visible(places[:, None] - places, causal, window)
    chunk = Chunk(q.float(), k.float(), pos[:, None, :, None], pos[:, None, None, :], state, visible)
    return chunk_weights(encoding, chunk, layer).type_as(v) @ v


def chunk_weights(encoding: Encoding, c: Chunk, layer: int) -> Tensor:
    """Return the attention weights (B, H, T, S) of a chunk, in the precision of its queries and keys."""
    with torch.autocast(c.q.device.type, enabled=False):
        scores = encoding.score(c, layer).masked_fill(~c.visible, -math.inf)
        return encoding.attention_weights(scores, layer)


def fold_decay(q: Tensor, k: Tensor, v: Tensor, log_decay: Any, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Put a decay into extra channels of q and k, so that a fused kernel can train it: c_i - c_j = (c_i, 1).(1, -c_j).

    The running sum c grows with the text, so the results are float32. `Encoding.bias` is slower, and more exact.
    """
    c = log_decay.cumsum(-1) / scale  # (B, H, S); the kernel multiplies by its scale again
    one, zero = torch.ones_like(c), torch.zeros_like(c)  # a GPU wants channels in fours
    q = torch.cat((q, torch.stack((c, one, zero, zero), -1)), -1)
    k = torch.cat((one_per_head(k, q), torch.stack((one, -c, zero, zero), -1)), -1)
    return q, k, F.pad(one_per_head(v, q), (0, 4)).type_as(q)


def is_visible(n: Tensor, causal: bool, window: int) -> Tensor:
    """Return whether a query sees the key that lies n tokens before it. A window of 0 means no window."""
    seen = n >= 0 if causal else torch.ones_like(n, dtype=torch.bool)
    if window:
        seen = seen & (n.abs() < window)
    return seen


def count_visible(places: Tensor, n_keys: int, causal: bool, window: int) -> Tensor:
    """Count the keys that a query at each of these places in the text sees, its own among them."""
    furthest = window - 1 if window else n_keys
    before = places.clamp(max=furthest)
    after = 0 if causal else (n_keys - 1 - places).clamp(max=furthest)
    return before + 1 + after


def narrower(window: int, other: int) -> int:
    """Return the narrower of two windows, where 0 means no window."""
    return min(window, other) if window and other else window or other


def one_per_head(x: Tensor, q: Tensor) -> Tensor:
    """Repeat each head of the keys or values x for the query heads that share it."""
    groups = q.size(1) // x.size(1)
    return x.repeat_interleave(groups, 1) if groups > 1 else x


def total(terms: list[Tensor | None]) -> Tensor | None:
    """Add up the terms that are not None. Return None if all are."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None
