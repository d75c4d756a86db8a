"""This is the whole transformer. Order reaches it only through the causal mask and the hooks of `posenc.Encoding`.

The modules come first, and are all that most edits need. `attend`, at the end, computes the attention itself.

Shapes: B batch, H heads, T new tokens (the queries), S all tokens (the keys), C model width, D head size, V vocabulary.
"""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args, get_origin, get_type_hints

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import posenc
from posenc import Encoding, Shape

TARGETS_WARNING = (
    "the model's second argument is position ids, and these look like targets. It returns only the logits: "
    "use F.cross_entropy(model(x).flatten(0, 1), y.flatten()) for the loss."
)


@dataclass
class GPTConfig:
    """These are the model's options. A field that you add is a flag, and the comment beside it is that flag's help.

    settings.py names the few fields that are no flags.
    """

    vocab_size: int = 1024
    block_size: int = 128  # the training length in tokens; not a limit
    n_layer: int = 4  # the number of blocks
    n_head: int = 4  # the number of attention heads
    n_embd: int = 128  # the model's width
    posenc: str = "rope"  # an encoding with its options, as in alibi or rope:base=500000:layout=half
    causal: bool = True
    dropout: float = 0.0  # dropout probability
    bias: bool = False  # biases in linear layers and LayerNorms
    n_kv_head: int = 0  # key and value heads, for grouped-query attention; 0 means n_head
    mlp: Literal["relu2", "gelu", "gelu_exact", "swiglu"] = "relu2"  # the MLP's activation
    mlp_width: int = 0  # the MLP's hidden width; 0 means 4 * n_embd
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"  # the norm before each sublayer
    norm_eps: float = 1e-5
    qk_norm: bool = True  # normalise each head's queries and keys
    tie_embeddings: bool = False
    random_positions: int = 0  # above 0, position ids are sorted random numbers below this
    window: int = 0  # each layer attends to this many latest keys; 0 means all
    logn: bool = False  # past the training length, sharpen attention by ln(keys seen) / ln(block_size)
    parallel: bool = False  # the MLP reads the block's input, not attention's output, as in GPT-NeoX
    qk_gain: bool = False  # a trained gain for each head after QK-norm, which otherwise caps the logits

    def __post_init__(self) -> None:
        self.n_kv_head = self.n_kv_head or self.n_head
        self.mlp_width = self.mlp_width or 4 * self.n_embd
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}")
        if self.n_head % self.n_kv_head:
            raise ValueError(f"n_head={self.n_head} must be a multiple of n_kv_head={self.n_kv_head}")
        for name, kind in get_type_hints(GPTConfig).items():
            if get_origin(kind) is Literal and getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} is one of {get_args(kind)}, not {getattr(self, name)!r}")

    @property
    def shape(self) -> Shape:
        return Shape(self.n_layer, self.n_head, self.n_embd, self.block_size, self.causal)


class Cache(dict[object, Tensor]):
    """The KV cache holds the tensors of earlier tokens, so that sampling runs each token only once."""

    length = 0  # the number of tokens that the model has been given

    def append(self, name: object, new: Tensor) -> Tensor:
        """Add the new tokens' tensor (..., T, any) to the one stored under that name, and return all (..., S, any)."""
        self[name] = torch.cat((self[name], new), -2) if name in self else new
        return self[name]

    def with_lookback(self, name: object, new: Tensor, lookback: int) -> Tensor:
        """Return the new tokens' tensor, led by that of up to `lookback` earlier tokens."""
        self[name] = self.append(name, new)[..., -(lookback + new.size(-2)) :, :]
        return self[name]


class Attention(nn.Module):
    flex = False  # it is True if a compiled step uses flex_attention

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.qk_norm = config.qk_norm
        self.head_dim = config.n_embd // config.n_head
        self.q = make_linear(config.n_embd, config.n_embd, config.bias)
        self.k = make_linear(config.n_embd, config.n_kv_head * self.head_dim, config.bias)
        self.v = make_linear(config.n_embd, config.n_kv_head * self.head_dim, config.bias)
        self.out = make_linear(config.n_embd, config.n_embd, config.bias)
        self.qk_gain = nn.Parameter(torch.ones(config.n_head)) if config.qk_gain else None

    def init_weights(self) -> None:
        std = self.q.in_features**-0.5
        nn.init.normal_(self.q.weight, std=0.2 * std)  # QK-norm cancels their scale, so small ones learn sooner
        nn.init.normal_(self.k.weight, std=0.2 * std)
        nn.init.normal_(self.v.weight, std=std)
        nn.init.zeros_(self.out.weight)  # every block starts as the identity

    def heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Project x (B, T, C) to the queries, keys and values, each (B, H, T, D)."""
        B, T, _ = x.shape
        D = self.head_dim
        q = self.q(x).view(B, T, -1, D)
        k = self.k(x).view(B, T, -1, D)
        v = self.v(x).view(B, T, -1, D)
        if self.qk_norm:  # this bounds the logits, which allows high learning rates
            q = torch.layer_norm(q, (D,)).type_as(v)
            k = torch.layer_norm(k, (D,)).type_as(v)
        if self.qk_gain is not None:
            q = (q * self.qk_gain[:, None]).type_as(v)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(
        self,
        x: Tensor,
        pos: Tensor | None,
        encoding: Encoding,
        config: GPTConfig,
        cache: Cache | None,
        shared: dict[str, Tensor],
        last: int = 0,
    ) -> Tensor:
        """Attend from the new tokens x (B, T, C) to all S tokens. `GPT.hidden` explains the other arguments."""
        layer = self.layer
        T = x.size(1)
        S = T if cache is None else cache.length
        window = posenc.narrower(config.window, encoding.attention_window)
        q, k, v = self.heads(x)

        # The encoding acts on the new tokens. RoPE, for one, turns q and k here.
        if encoding.uses("mix_keys"):
            if cache is not None:
                k = cache.with_lookback((layer, "unmixed keys"), k, encoding.lookback)
            k = encoding.mix_keys(k, layer)[:, :, -T:]
        q, k = encoding.rotate(q, k, position_ids(pos, S - T, S, x.device), layer)
        state = encoding.state(x, layer)
        if encoding.uses("scale_queries") or config.logn:
            n_keys = posenc.count_visible(torch.arange(S - T, S, device=x.device), S, config.causal, window)
            q = encoding.scale_queries(q, n_keys, layer)
            if config.logn:  # past the training length, larger queries keep attention from spreading thin
                q = q * (n_keys.log() / math.log(config.block_size)).clamp(min=1)[:, None]
        q, k = q.type_as(v), k.type_as(v)  # autocast may have acted inside a hook
        if k.size(-1) > v.size(-1):  # the encoding has widened q and k, and the fused kernels want v as wide
            v = F.pad(v, (0, k.size(-1) - v.size(-1)))

        # The cache adds the earlier tokens.
        if cache is not None:
            k = cache.append((layer, "keys"), k)
            v = cache.append((layer, "values"), v)
            if state is not None:
                state = cache.append((layer, "state"), state)
        if last:  # the tokens before those are needed only as keys and values
            x, q = x[:, -last:], q[:, :, -last:]

        dropout = config.dropout if self.training else 0.0
        with torch.autocast(x.device.type, enabled=False):  # attend chooses its own precision
            y = attend(q, k, v, state, pos, encoding, layer, window, dropout, self.flex).type_as(v)
        y = y[..., : self.head_dim].transpose(1, 2).reshape(x.shape)  # the heads side by side, (B, T, C)
        return self.out(y)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.kind = config.mlp
        self.gate = make_linear(config.n_embd, config.mlp_width, config.bias) if config.mlp == "swiglu" else None
        self.up = make_linear(config.n_embd, config.mlp_width, config.bias)
        self.out = make_linear(config.mlp_width, config.n_embd, config.bias)

    def init_weights(self) -> None:
        for layer in filter(None, (self.gate, self.up)):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
        nn.init.zeros_(self.out.weight)

    def forward(self, x: Tensor) -> Tensor:
        h = self.up(x)
        if self.gate is not None:
            h = F.silu(self.gate(x)) * h
        elif self.kind == "gelu":  # spelt out as in GPT-2, whose logits move by 3e-3 with the fused kernel's rounding
            h = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        elif self.kind == "gelu_exact":
            h = F.gelu(h)
        else:
            h = h.clamp(0, 255) if h.dtype == torch.float16 else F.relu(h)  # float16 ends below 256 squared
            h = h * h  # pow is three times slower on a CPU
        return self.out(h)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.attn_norm = make_norm(config)
        self.attn = Attention(config, layer)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        pos: Tensor | None,
        encoding: Encoding,
        config: GPTConfig,
        cache: Cache | None,
        shared: dict[str, Tensor],
        last: int = 0,
    ) -> Tensor:
        attn_input = self.mix_input(self.attn_norm(x), "attention", encoding, cache)
        attended = self.attn(attn_input, pos, encoding, config, cache, shared, last)
        if last:
            x = x[:, -last:]
        after_attention = x + self.drop(attended)
        mlp_input = self.mlp_norm(x if config.parallel else after_attention)
        mlp_input = self.mix_input(mlp_input, "mlp", encoding, cache)
        return after_attention + self.drop(self.mlp(mlp_input))

    def mix_input(self, x: Tensor, sublayer: posenc.Sublayer, encoding: Encoding, cache: Cache | None) -> Tensor:
        """Let the encoding mix each token's input with the few before it, as `canon` does. Most encodings do not."""
        if cache is None or not encoding.uses("mix_input"):
            return encoding.mix_input(x, self.layer, sublayer)
        longer = cache.with_lookback((self.layer, sublayer), x, encoding.lookback)
        return encoding.mix_input(longer, self.layer, sublayer)[:, -x.size(1) :]


class Head(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        logits = padded_linear(x, self.weight)
        return logits if self.bias is None else logits + self.bias


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(config.vocab_size, config.n_embd)  # unit variance, the scale of a sinusoid
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.norm = make_norm(config)
        self.head = None if config.tie_embeddings else Head(config.n_embd, config.vocab_size, bias=False)
        for module in self.blocks.modules():  # a layer that you add keeps the weights that you give it
            if isinstance(module, (Attention, MLP)):
                module.init_weights()
        # The encoding is made last, so that one seed gives every encoding the same shared weights.
        self.posenc = posenc.build(config.posenc, config.shape)

    def forward(self, idx: Tensor, pos: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Return the logits (B, T, V) for the token ids (B, T)."""
        return self.logits(self.hidden(idx, pos, cache))

    def hidden(self, idx: Tensor, pos: Tensor | None = None, cache: Cache | None = None, last: int = 0) -> Tensor:
        """Return the final block's output (B, T, C) for the token ids (B, T).

        pos     holds the position ids, (T,) or (B, T). None means 0, 1, 2 and so on.
        cache   holds the earlier tokens of the same text, and gains these.
        last    asks for the output of only that many tokens at the end, which saves work. 0 means all.
        """
        T = idx.size(1)
        S = T if cache is None else cache.length + T
        self.check_positions(idx, pos, cache, S)
        if pos is not None:
            pos = pos.reshape(-1, T)
        if cache is not None:
            cache.length = S
            if pos is not None:  # from here on it covers all S tokens
                pos = cache.append("pos", pos[..., None])[..., 0]

        x = self.embed(idx)
        x = self.posenc.embed(x, position_ids(pos, S - T, S, idx.device))
        x = self.drop(x)
        shared: dict[str, Tensor] = {}  # a layer can leave a tensor of the new tokens here for a later layer
        for layer, block in enumerate(self.blocks):
            encoding = self.posenc.in_layer(layer)
            is_cut = last and layer == len(self.blocks) - 1
            needed = last + encoding.lookback if is_cut else 0  # the MLP's input may mix in a few earlier tokens
            x = block(x, pos, encoding, self.config, cache, shared, needed)
        return x[:, -last:] if last else x

    def logits(self, x: Tensor) -> Tensor:
        """Return the logits (..., V) for hidden states (..., C). Callers pay only for the tokens that they pass."""
        x = self.norm(x)
        logits = padded_linear(x, self.embed.weight) if self.head is None else self.head(x)
        return logits

    def check_positions(self, idx: Tensor, pos: Tensor | None, cache: Cache | None, S: int) -> None:
        """Refuse position ids that do not fit the tokens, the cache or the encoding."""
        if cache and ("pos" in cache) == (pos is None):
            raise ValueError("give pos in every call that uses this cache, or in none of them")
        if pos is not None and pos.shape not in (idx.shape, idx[:1].shape, idx[0].shape):
            raise ValueError(f"pos must be (T,) or (B, T) for tokens {tuple(idx.shape)}, not {tuple(pos.shape)}")
        limit = self.posenc.max_length  # on a GPU, a lookup past the end of a table would end the process
        fits = pos is not None or limit >= S
        if pos is not None and not torch.compiler.is_compiling():  # a compiled graph cannot branch on values
            fits = limit == math.inf or bool(pos.min() >= 0 and pos.max() < limit)
            can_look = pos.is_cpu or not self.training  # reading a value would stall a GPU's training
            if can_look and idx.size(1) > 3 and torch.equal(pos[..., :-1], idx[:, 1:]):
                warnings.warn(TARGETS_WARNING, stacklevel=2)
        if not fits:
            raise posenc.EncodingError(f"{self.posenc.name} has only {limit} positions")

    def use_flex(self, flex: bool) -> None:
        for module in self.modules():
            if isinstance(module, Attention):
                module.flex = flex

    def new_cache(self) -> Cache:
        if not self.config.causal:
            raise ValueError("a cache needs causal=True: without the mask, new tokens change the earlier ones")
        return Cache()

    @property
    def device(self) -> torch.device:
        return self.embed.weight.device

    def flops_per_token(self) -> int:
        """Count the FLOPs of a forward and backward pass as nanoGPT does: 6 for each matrix weight, plus attention."""
        config = self.config
        in_blocks = sum(p.numel() for p in self.blocks.parameters() if p.ndim == 2)
        in_head = config.vocab_size * config.n_embd
        attention = 12 * config.n_layer * config.n_embd * config.block_size
        return 6 * (in_blocks + in_head) + attention


def make_linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rmsnorm":
        return nn.RMSNorm(config.n_embd, config.norm_eps)
    return nn.LayerNorm(config.n_embd, config.norm_eps, bias=config.bias)


def padded_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute F.linear. To train on a GPU, pad the outputs to a multiple of 64 meanwhile, as tensor cores want."""
    outputs = weight.size(0)
    if x.is_cpu or not x.requires_grad or outputs % 64 == 0:
        return F.linear(x, weight)
    padded = F.pad(weight, (0, 0, 0, -outputs % 64))
    return F.linear(x, padded)[..., :outputs]


def position_ids(pos: Tensor | None, start: int, stop: int, device: torch.device) -> Tensor:
    """Return the position ids (B or 1, stop - start) of the tokens from start to stop."""
    return arange(start, stop, 1, device)[None] if pos is None else pos[:, start:stop]


def arange(start: int, stop: int, step: int, device: torch.device) -> Tensor:
    """Return torch.arange in a form that the compiler cannot simplify. Doing so crashes torch 2.14 on a GPU."""
    steps = torch.arange(start, stop, step, device=device)
    return steps & steps if torch.compiler.is_compiling() else steps


CHUNK = 512  # attention takes this many queries at a time, which keeps memory linear in the length
SHORT = 256  # up to this many keys, training can keep every score for the backward pass
WIDEST_FLEX = 128  # with more channels in a head, flex_attention outgrows most GPUs' shared memory


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    pos: Tensor | None,
    encoding: Encoding,
    layer: int,
    window: int = 0,
    dropout: float = 0.0,
    flex: bool = False,
) -> Tensor:
    """Return softmax(q.k / sqrt(D) + bias) v, where the T queries belong to the last T of the S tokens."""
    T, S = q.size(2), k.size(2)
    device, causal = q.device, encoding.shape.causal
    scale = encoding.shape.head_dim**-0.5  # it stays the same where an encoding has widened q and k
    has_bias = encoding.uses("distance_bias")

    # Choose between a fused kernel and writing out the scores. The kernel cannot compute every hook, nor a bias by
    # distance for position ids that may have gaps, and on a CPU it is slow in 16 bits.
    is_unfusable = encoding.uses(*posenc.UNFUSED_HOOKS) or (has_bias and pos is not None)
    if state is not None and encoding.uses("log_decay") and not is_unfusable:
        if q.requires_grad and T == S:
            q, k, v = posenc.fold_decay(q, k, v, encoding.log_decay(state, layer), scale)
            flex = False
        else:
            is_unfusable = True
    is_16_bit_cpu = q.is_cpu and q.itemsize == 2
    writes_scores = is_unfusable or (is_16_bit_cpu and S <= SHORT)
    if is_unfusable:
        q, k = q.float(), k.float()
    elif is_16_bit_cpu and S > SHORT:
        q, k, v = q.float(), k.float(), v.float()
    if writes_scores or not q.is_cpu:  # only the CPU's fused kernel can always share keys among heads
        k, v = posenc.one_per_head(k, q), posenc.one_per_head(v, q)
    fused = partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=scale, enable_gqa=q.size(1) != k.size(1))

    # With no bias and no window, this is nanoGPT's one call. A single query sees every key.
    if not (writes_scores or has_bias or 0 < window < S) and T in (1, S):
        return fused(q, k, v, is_causal=causal if T > 1 else False)

    # A bias or a window that depends on distance alone is one row, from distance S - 1 down to 1 - T.
    # The mask of each query is a stretch of it:     row  3  2  1  0 -1
    #                                         last query  3  2  1  0
    #                                         one before     2  1  0 -1
    if not writes_scores:
        distances = arange(S - 1, -T, -1, device)
        bias = encoding.distance_bias(distances, layer)
        row = torch.where(posenc.is_visible(distances, causal, window), 0.0 if bias is None else bias, -math.inf)
        row = row.expand(q.size(1), -1).contiguous()
        if flex and torch.compiler.is_compiling() and not dropout and q.size(-1) <= WIDEST_FLEX:
            # flex_attention skips the blocks in which no key is visible. Its functions get (batch, head, query, key).
            blocks = create_block_mask(
                lambda b, h, i, j: posenc.is_visible(S - T + i - j, causal, window), None, None, T, S, device
            )
            return flex_attention(q, k, v, lambda score, b, h, i, j: score + row[h, T - 1 - i + j], blocks, scale)

    def attend_chunk(queries: Tensor, start: int, stop: int, first_key: int, end_key: int) -> Tensor:
        """Attend from the tokens between start and stop to those between first_key and end_key."""
        keys, values = k[:, :, first_key:end_key], v[:, :, first_key:end_key]
        if writes_scores:
            places = torch.arange(S, device=device)
            chunk = posenc.Chunk(
                q=queries,
                k=keys,
                q_pos=position_ids(pos, start, stop, device)[:, None, :, None],
                k_pos=position_ids(pos, first_key, end_key, device)[:, None, None, :],
                state=None if state is None else state[:, :, first_key:end_key],
                visible=posenc.is_visible(places[start:stop, None] - places[first_key:end_key], causal, window),
            )
            weights = posenc.chunk_weights(encoding, chunk, layer)
            return F.dropout(weights, dropout).type_as(values) @ values

        stretch = row[None, :, S - stop + first_key : S - start + end_key - 1]
        if q.is_cpu:  # this view takes no memory
            mask = stretch.unfold(-1, keys.size(2), 1)
        elif torch.compiler.is_compiling():  # the compiler can give that view a layout that CUDA refuses
            mask = stretch[..., arange(0, stop - start, 1, device)[:, None] + arange(0, keys.size(2), 1, device)]
        else:
            mask = stretch.unfold(-1, keys.size(2), 1).contiguous()
        return fused(queries.flip(2), keys, values, mask.type_as(q)).flip(2)  # the mask has the last query first

    # Take the queries a chunk at a time. The largest chunk goes first, so that the others reuse its memory.
    size = min(CHUNK, max(16, 2**21 // S)) if writes_scores else CHUNK
    keeps_scores = writes_scores or (q.is_cpu and row.requires_grad)  # otherwise the backward pass needs only the mask
    most_kept = SHORT if keeps_scores else 4 * CHUNK
    reach = window or S
    outputs: list[Tensor] = []
    for start in reversed(range(S - T, S, size)):
        stop = min(start + size, S)
        first_key = max(0, start - reach + 1)
        end_key = stop if causal else min(S, stop + reach - 1)
        queries = q[:, :, start - S + T : stop - S + T]
        if torch.is_grad_enabled() and end_key - first_key > most_kept:  # the backward pass will compute it again
            y = checkpoint(attend_chunk, queries, start, stop, first_key, end_key, use_reentrant=False)
        else:
            y = attend_chunk(queries, start, stop, first_key, end_key)
        outputs.insert(0, y)
    return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]
