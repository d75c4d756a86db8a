"""The peers' models at a given shape, and one training step that serves them and ours alike."""

import platform
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.errors import UserError
from lab.device import autocast, has_native_bfloat16
from lab.settings import Settings
from lab.training.optimizer import make_optimizers
from model import GPTConfig

X_TRANSFORMERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # the wrapper's options, and the decoder's
    "none": ({"use_abs_pos_emb": False}, {}),
    "sinusoidal": ({"scaled_sinu_pos_emb": True}, {}),
    "learned": ({}, {}),
    "rope": ({"use_abs_pos_emb": False}, {"rotary_pos_emb": True}),
    "alibi": ({"use_abs_pos_emb": False}, {"alibi_pos_bias": True}),
    "t5": ({"use_abs_pos_emb": False}, {"rel_pos_bias": True}),
}


def describe_machine(device: torch.device) -> str:
    try:
        versions = [f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "x-transformers")]
    except metadata.PackageNotFoundError:
        raise UserError("bench.py needs its peers: pip install transformers x-transformers") from None
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({platform.machine()})"
    return ", ".join([hardware, f"{torch.get_num_threads()} threads", *versions])


def x_transformer(config: GPTConfig, flash: bool, same_trunk: bool) -> nn.Module:
    """With our trunk's QK-norm and squared ReLU, or with the library's own, which does less."""
    from x_transformers import Decoder, TransformerWrapper

    wrapper_options, decoder_options = X_TRANSFORMERS[config.posenc]
    decoder = Decoder(
        dim=config.n_embd,
        depth=config.n_layer,
        heads=config.n_head,
        attn_dim_head=config.shape.head_dim,
        rotary_emb_dim=config.shape.head_dim,
        attn_flash=flash,
        attn_qk_norm=same_trunk,
        ff_relu_squared=same_trunk,
        ff_no_bias=True,
        verbose=False,
        **decoder_options,
    )
    return TransformerWrapper(
        num_tokens=config.vocab_size, max_seq_len=config.block_size, attn_layers=decoder, **wrapper_options
    )


def hf_gpt2(config: GPTConfig) -> Any:
    """transformers' GPT-2 with fused attention, no dropout, and nanoGPT's GELU, which is also its quickest."""
    from transformers import GPT2Config, GPT2LMHeadModel

    theirs = GPT2Config(
        vocab_size=config.vocab_size,
        n_positions=config.block_size,
        n_embd=config.n_embd,
        n_layer=config.n_layer,
        n_head=config.n_head,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=None,
        eos_token_id=None,
        activation_function="gelu",
        attn_implementation="sdpa",
    )
    return GPT2LMHeadModel(theirs)


def hf_llama(config: GPTConfig) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    theirs = LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        num_hidden_layers=config.n_layer,
        num_attention_heads=config.n_head,
        intermediate_size=config.mlp_width * 2 // 3,  # three matrices with as many weights as our two
    )
    return LlamaForCausalLM(theirs)


def our_optimizers(peer: nn.Module, settings: Settings, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    matrices, others = [], []
    for name, parameter in peer.named_parameters():
        if ".layers." in name and parameter.ndim == 2:
            matrices.append(parameter)
        else:
            others.append(parameter)
    return make_optimizers(settings, matrices, [(others, settings.head_lr_scale)], dtype)


def shared_dtype(device: torch.device) -> torch.dtype:
    """On a CPU it is float32, since the peers' attention is slow there in bfloat16."""
    return torch.bfloat16 if device.type == "cuda" and has_native_bfloat16(device) else torch.float32


def training_step(
    forward: Callable[[Tensor], Tensor], optimizers: list[torch.optim.Optimizer], x: Tensor, y: Tensor
) -> None:
    with autocast(x.device, shared_dtype(x.device)):
        loss = F.cross_entropy(forward(x).flatten(0, 1).float(), y.flatten())
    loss.backward()
    parameters = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    nn.utils.clip_grad_norm_(parameters, 1.0, foreach=x.device.type != "mps")
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
