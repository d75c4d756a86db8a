"""How GPT-2, Llama and GPT-NeoX, as transformers stores them, map onto our config and our weights."""

import math
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

import posenc
from data.errors import UserError
from model import GPTConfig

Json = dict[str, Any]

# Their modules -> ours. Those of a block go under "blocks.N.".
GPT2_NAMES = {
    "wte": "embed",
    "wpe": "posenc.table",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn.qkv",
    "attn.c_proj": "attn.out",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp.up",
    "mlp.c_proj": "mlp.out",
    "ln_f": "norm",
    "lm_head": "head",
}
LLAMA_NAMES = {
    "embed_tokens": "embed",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn.q",
    "self_attn.k_proj": "attn.k",
    "self_attn.v_proj": "attn.v",
    "self_attn.o_proj": "attn.out",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.down_proj": "mlp.out",
    "norm": "norm",
    "lm_head": "head",
}
NEOX_NAMES = {
    "embed_in": "embed",
    "input_layernorm": "attn_norm",
    "attention.query_key_value": "attn.qkv",
    "attention.dense": "attn.out",
    "post_attention_layernorm": "mlp_norm",
    "mlp.dense_h_to_4h": "mlp.up",
    "mlp.dense_4h_to_h": "mlp.out",
    "final_layer_norm": "norm",
    "embed_out": "head",
    "lm_head": "head",
}
NAMES = {"gpt2": GPT2_NAMES, "llama": LLAMA_NAMES, "gpt_neox": NEOX_NAMES}
BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")  # masks and frequencies, which old files hold


def convert_config(theirs: Json, name: str) -> GPTConfig:
    kind = theirs.get("model_type")
    if kind not in NAMES:
        raise UserError(f"{name} has the architecture {kind!r}. Only {', '.join(NAMES)} can be loaded.")
    try:
        only(theirs, quantization_config=None)
        config = {"gpt2": gpt2_config, "llama": llama_config, "gpt_neox": neox_config}[kind](theirs)
        posenc.build(config.posenc, config.shape)  # checks the options
        return config
    except KeyError as error:
        raise UserError(f"the config.json of {name} lacks {error}.") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{name} cannot be loaded: {error}.") from None


def only(theirs: Json, **supported: Any) -> None:
    """Refuse a setting that is given, and is not the one value that our model computes."""
    for key, value in supported.items():
        given = theirs.get(key)
        is_rounded = isinstance(given, float) and isinstance(value, float) and math.isclose(given, value, rel_tol=1e-6)
        if given not in (None, value) and not is_rounded:
            raise ValueError(f"{key}={theirs[key]} is not supported, only {value}")


def gpt2_config(theirs: Json) -> GPTConfig:
    only(theirs, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    if theirs.get("activation_function") != "gelu_pytorch_tanh":  # another name for the same function
        only(theirs, activation_function="gelu_new")
    return GPTConfig(
        vocab_size=theirs["vocab_size"],
        block_size=theirs["n_positions"],
        n_layer=theirs["n_layer"],
        n_head=theirs["n_head"],
        n_embd=theirs["n_embd"],
        posenc="learned",
        bias=True,
        mlp="gelu",
        mlp_width=theirs.get("n_inner") or 0,
        norm="layernorm",
        norm_eps=theirs.get("layer_norm_epsilon", 1e-5),
        qk_norm=False,
        tie_embeddings=theirs.get("tie_word_embeddings", True),
    )


def llama_config(theirs: Json) -> GPTConfig:
    bias = theirs.get("attention_bias", False)
    if theirs.get("hidden_act") != "swish":  # another name for the same function
        only(theirs, hidden_act="silu")
    only(theirs, head_dim=theirs["hidden_size"] // theirs["num_attention_heads"])
    if theirs.get("mlp_bias", False) != bias:
        raise ValueError("attention_bias and mlp_bias are supported only when they are equal")
    return GPTConfig(
        vocab_size=theirs["vocab_size"],
        block_size=llama_length(theirs),
        n_layer=theirs["num_hidden_layers"],
        n_head=theirs["num_attention_heads"],
        n_embd=theirs["hidden_size"],
        posenc=rope_spec(theirs),
        bias=bias,
        n_kv_head=theirs.get("num_key_value_heads") or 0,
        mlp="swiglu",
        mlp_width=theirs["intermediate_size"],
        norm="rmsnorm",
        norm_eps=theirs.get("rms_norm_eps", 1e-6),
        qk_norm=False,
        tie_embeddings=theirs.get("tie_word_embeddings", False),
    )


def neox_config(theirs: Json) -> GPTConfig:
    only(theirs, attention_bias=True)
    activation = theirs.get("hidden_act", "gelu")
    if activation not in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        raise ValueError(f"hidden_act={activation} is not supported, only kinds of gelu")
    rope = theirs.get("rope_parameters") or {}
    partial: Any = rope.get("partial_rotary_factor", theirs.get("rotary_pct", 0.25))
    return GPTConfig(
        vocab_size=theirs["vocab_size"],
        block_size=theirs["max_position_embeddings"],
        n_layer=theirs["num_hidden_layers"],
        n_head=theirs["num_attention_heads"],
        n_embd=theirs["hidden_size"],
        posenc=rope_spec(theirs | {"rope_theta": theirs.get("rotary_emb_base")}, partial),
        bias=True,
        mlp="gelu_exact" if activation == "gelu" else "gelu",
        mlp_width=theirs["intermediate_size"],
        norm_eps=theirs.get("layer_norm_eps", 1e-5),
        qk_norm=False,
        tie_embeddings=theirs.get("tie_word_embeddings", False),
        parallel=theirs.get("use_parallel_residual", True),
    )


def llama_length(theirs: Json) -> int:
    """Early configs with linear scaling keep the extended length under another key."""
    length = theirs["max_position_embeddings"]
    if "scaling=linear" in rope_spec(theirs):
        return max(length, theirs.get("max_sequence_length") or 0)
    return length


def rope_spec(theirs: Json, partial: float = 1.0) -> str:
    """transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 both as `rope_parameters`."""
    given = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    rope = {key: theirs.get(key) for key in ("rope_theta", "partial_rotary_factor")} | given
    rope = {key: value for key, value in rope.items() if value is not None}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "linear", "yarn", "llama3"):
        raise ValueError(f"the RoPE type {kind!r} is not supported, only default, linear, yarn and llama3")
    options: Json = {"layout": "half", "base": rope.pop("rope_theta", 10000.0), "partial": partial}
    length = rope.pop("original_max_position_embeddings", theirs["max_position_embeddings"])
    fixed: Json = {"partial_rotary_factor": partial}
    if kind != "default":
        options |= {"scaling": kind, "factor": rope.pop("factor")}
        options["train_length"] = theirs.get("original_max_position_embeddings") or length
    if kind == "yarn":
        gain = 0.1 * math.log(max(options["factor"], 1)) + 1
        fixed |= {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": gain}
    if kind == "llama3":
        fixed |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if kind == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim") and "attention_factor" not in rope:
        raise ValueError("the RoPE parameter mscale is not supported together with mscale_all_dim")
    only(rope, **fixed)  # transformers ignores any other key
    return posenc.join_spec("rope", options)


def convert_weight(key: str, tensor: Tensor, kind: str, config: GPTConfig) -> Iterator[tuple[str, Tensor]]:
    """Under our names. One that has no name here keeps its own, and fails to load."""
    if key.endswith(BUFFERS):
        return
    match = re.fullmatch(r"(?:transformer\.|model\.|gpt_neox\.)?(?:(?:h|layers)\.(\d+)\.)?(.+)\.(weight|bias)", key)
    if not match or match[2] not in NAMES[kind]:
        yield key, tensor
        return
    layer, module, role = match.groups()
    name = f"{NAMES[kind][module]}.{role}".replace("table.weight", "table")
    if layer:
        name = f"blocks.{layer}.{name}"
    if layer and kind == "gpt2":  # its matrices are stored as (in, out)
        tensor = tensor.t()
    if ".qkv." not in name:
        yield name, tensor
        return
    groups = config.n_head if kind == "gpt_neox" else 1  # GPT-NeoX stores q, k and v head by head
    for letter, part in zip("qkv", tensor.unflatten(0, (groups, 3, -1)).unbind(1)):
        yield name.replace("qkv", letter), part.flatten(0, 1)
