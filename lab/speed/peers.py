"""The peers' models at a given shape, and one training step that serves them and ours alike."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.device import choose_dtype
from lab.optim import make_optimizers
from lab.settings import Settings
from model import GPTConfig

X_TRANSFORMERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # the wrapper's options, and the decoder's
    "none": ({"use_abs_pos_emb": False}, {}),
    "sinusoidal": ({"scaled_sinu_pos_emb": True}, {}),
    "learned": ({}, {}),
    "rope": ({"use_abs_pos_emb": False}, {"rotary_pos_emb": True}),
    "alibi": ({"use_abs_pos_emb": False}, {"alibi_pos_bias": True}),
    "t5": ({"use_abs_pos_emb": False}, {"rel_pos_bias": True}),
}


def x_transformer(c: GPTConfig, flash: bool, same_trunk: bool) -> nn.Module:
    """With our trunk's QK-norm and squared ReLU, or with the library's own, which does less."""
    from x_transformers import Decoder, TransformerWrapper

    outer, inner = X_TRANSFORMERS[c.posenc]
    size = {"dim": c.n_embd, "depth": c.n_layer, "heads": c.n_head, "attn_dim_head": c.n_embd // c.n_head}
    trunk = {"attn_qk_norm": same_trunk, "ff_relu_squared": same_trunk, "ff_no_bias": True}
    decoder = Decoder(**size, **trunk, **inner, attn_flash=flash, rotary_emb_dim=c.n_embd // c.n_head, verbose=False)
    return TransformerWrapper(num_tokens=c.vocab_size, max_seq_len=c.block_size, attn_layers=decoder, **outer)


def hf_gpt2(c: GPTConfig) -> Any:
    """transformers' GPT-2 with fused attention, no dropout, and nanoGPT's GELU, which is also its quickest."""
    from transformers import GPT2Config, GPT2LMHeadModel

    size = {"n_positions": c.block_size, "n_embd": c.n_embd, "n_layer": c.n_layer, "n_head": c.n_head}
    plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": None, "eos_token_id": None}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=c.vocab_size, **size, **plain, activation_function="gelu", attn_implementation="sdpa")
    )


def our_optimizers(peer: nn.Module, s: Settings) -> list[torch.optim.Optimizer]:
    named = dict(peer.named_parameters())
    inside = [name for name, p in named.items() if ".layers." in name and p.ndim == 2]
    rest = [p for name, p in named.items() if name not in inside]
    return make_optimizers(s, [named[name] for name in inside], [(rest, s.head_lr_scale)])


def training_step(
    forward: Callable[[Tensor], Tensor], optimizers: list[torch.optim.Optimizer], x: Tensor, y: Tensor
) -> None:
    bf16 = choose_dtype("auto", x.device) == torch.bfloat16
    with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
        loss = F.cross_entropy(forward(x).flatten(0, 1).float(), y.flatten())
    loss.backward()
    parameters = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    nn.utils.clip_grad_norm_(parameters, 1.0, foreach=x.device.type != "mps")
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
