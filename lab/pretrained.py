"""transformers reads a pretrained model. GPT-2, Llama and Pythia then become our GPT, and others get an adapter."""

import math
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import posenc
from data.errors import UserError, no_tqdm_monitor
from data.reading.text import refuse_stub
from data.tokenizer import PLAIN_SENTENCE, HubTokenizer, Tokenizer
from lab.adapter import Adapter, stated_length
from lab.options import as_list
from lab.weights import from_weights
from model import GPT, GPTConfig

USUAL_LENGTH = 2048  # this serves where a config states no length, as with BLOOM or Mamba
TOLERANCE = 1e-3  # our logits may differ from theirs by this share of the largest


def load_pretrained(name: str) -> tuple[GPT, Tokenizer]:
    """Return the model, in float32 and eval mode, and its tokenizer. `name` is a folder, or owner/name[@revision]."""
    if not find_spec("transformers"):
        raise UserError("pretrained models need the `pretrained` extra: pip install transformers")
    for path in filter(Path.is_file, Path(name).expanduser().glob("*")):
        refuse_stub(path)
    try:
        with no_tqdm_monitor(), torch.random.fork_rng(devices=[]):
            try:
                theirs, their_tokenizer, causal = read_model(name, offline=True)  # going online first can hang
            except (OSError, ValueError):
                theirs, their_tokenizer, causal = read_model(name, offline=False)
    except Exception as error:  # the errors of transformers and its libraries share no base class
        raise UserError(f"cannot load {name}: {' '.join(str(error).split())[:500]}") from None
    tokenizer = our_tokenizer(their_tokenizer, theirs)
    try:
        return as_our_model(theirs), tokenizer
    except (ValueError, RuntimeError) as error:
        reason = f"{name} does not load into it: {str(error).splitlines()[0]}"
        return Adapter(theirs, their_tokenizer, training_length(theirs), causal, reason).eval(), tokenizer


def read_model(name: str, offline: bool) -> tuple[Any, Any, bool]:
    """Have transformers load the model and its tokenizer, with no code from their files. Say too if it is causal."""
    import transformers as hf

    folder = Path(name).expanduser()
    source, _, revision = (str(folder), "", "") if folder.is_dir() else name.partition("@")
    options = {"revision": revision or "main", "local_files_only": offline, "trust_remote_code": False}
    config = hf.AutoConfig.from_pretrained(source, **options)
    causal = type(config) not in hf.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or (causal and type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise ValueError(f"{config.model_type} is neither a causal nor a masked language model.")
    tokenizer = hf.AutoTokenizer.from_pretrained(source, **options)
    ids = tokenizer(PLAIN_SENTENCE, add_special_tokens=False).input_ids
    if not hasattr(tokenizer, "backend_tokenizer") or set(ids) <= set(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer.json, or files from which to make one. Save its tokenizer beside it.")
    if not causal and (tokenizer.mask_token is None or not tokenizer("").input_ids):
        raise ValueError("its tokenizer has no mask token, or puts no start token before a text.")

    config._attn_implementation = None  # a config.json could name kernels to download and run
    kind = hf.AutoModelForCausalLM if causal else hf.AutoModelForMaskedLM
    model, found = kind.from_pretrained(source, config=config, dtype=torch.float32, output_loading_info=True, **options)
    if missing := sorted(found["missing_keys"]):  # transformers has made these up at random
        raise ValueError(f"its files lack weights of a language model, such as {missing[0]}.")
    return model.eval(), tokenizer, causal


def our_tokenizer(tokenizer: Any, model: Any) -> HubTokenizer:
    """Wrap the tokenizer, and keep the files that an export needs. Documents start with the token that starts texts."""
    config = model.config.get_text_config()
    candidates = tokenizer(" ").input_ids[:1]
    for role in ("bos_token_id", "eos_token_id"):
        candidates += [getattr(tokenizer, role), *as_list(getattr(config, role, None))]
    added = tokenizer.added_tokens_decoder
    n_ids = len(model.get_input_embeddings().weight)
    start = next((token for token in candidates if token in added and added[token].special and token < n_ids), None)
    if start is None:  # an id in config.json may be stale, and name an ordinary token
        raise UserError(
            "this model has no special token to start a text. Name one as bos_token in tokenizer_config.json."
        )
    tokenizer.init_kwargs.pop("auto_map", None)  # it would make an export run the repository's code
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = filter(Path.is_file, Path(folder).rglob("*.j*"))  # the JSON files and the chat templates
        files = {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return HubTokenizer(files.pop("tokenizer.json"), start, files)


def training_length(model: Any) -> int:
    """Return the longest context that the model was made for. With a scaling of RoPE, that is the extended one."""
    config = model.config.get_text_config()
    length = stated_length(config) or USUAL_LENGTH
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # people add YaRN by hand, and leave the length
        length = max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", length)))
    if rope.get("rope_type") == "linear":  # early configs keep the extended length apart
        length = max(length, getattr(config, "max_sequence_length", 0))
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
            length = min(length, module.num_embeddings - module.padding_idx - 1)  # RoBERTa's positions start there
    return length


# The rest converts a model of transformers into our GPT. A ValueError or a RuntimeError says why it cannot.

ACTIVATIONS = {"gelu": "gelu_exact", "gelu_new": "gelu", "gelu_fast": "gelu", "gelu_pytorch_tanh": "gelu"}
# These map each scaling's parameters to the options of rope.
SCALINGS = {
    "linear": {},
    "yarn": {
        "beta_fast": "yarn_fast",
        "beta_slow": "yarn_slow",
        "truncate": "yarn_truncate",
        "attention_factor": "yarn_gain",
    },
    "llama3": {"high_freq_factor": "llama3_fast", "low_freq_factor": "llama3_slow"},
}


# These map their modules' names to ours. Those of a block go under "blocks.N.".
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


@torch.no_grad()
def as_our_model(theirs: Any) -> GPT:
    """Return a GPT with their weights, once it has given their logits."""
    kind = theirs.config.model_type
    if kind not in NAMES:
        raise ValueError(f"its architecture is {kind}, and not one of {', '.join(NAMES)}")
    config = convert_config(theirs.config, training_length(theirs))
    weights: dict[str, Tensor] = {}
    for key, tensor in theirs.state_dict().items():
        for name, weight in convert_weight(key, tensor, kind, config):
            weights[name] = weight.clone(memory_format=torch.contiguous_format)  # theirs may be a map of the file
            if config.bias and re.search(r"\.(attn|mlp)\.", name):  # a model may have biases in only one of them
                weights.setdefault(name.replace("weight", "bias"), weight.new_zeros(weight.shape[:1]))
    config.tie_embeddings = torch.equal(weights["embed.weight"], weights["head.weight"])
    if config.tie_embeddings:
        del weights["head.weight"]
    if kind != "gpt2":
        weights["posenc.layout_half"] = torch.ones((), dtype=torch.uint8)
    ours = from_weights(config, weights).eval()

    pos = torch.linspace(0, min(config.block_size, USUAL_LENGTH) - 1, 16).long()[None]
    idx = (pos + 100) % config.vocab_size
    expected = theirs(idx, position_ids=pos, attention_mask=torch.ones_like(idx)).logits
    if not (ours(idx, pos) - expected).abs().max() <= TOLERANCE * expected.abs().max():
        raise ValueError("model.py would give other logits than transformers does")
    return ours


def convert_config(theirs: Any, length: int) -> GPTConfig:
    config = GPTConfig(
        theirs.vocab_size, length, theirs.num_hidden_layers, theirs.num_attention_heads, theirs.hidden_size
    )
    config.qk_norm = False
    config.bias = True
    if theirs.model_type == "gpt2":
        usual: dict[str, object] = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
        activation = theirs.activation_function
        config.posenc = "learned"
        config.mlp_width = theirs.n_inner or config.mlp_width
        config.norm_eps = theirs.layer_norm_epsilon
    else:
        usual = {"head_dim": config.shape.head_dim}
        activation = theirs.hidden_act
        config.posenc = rope_spec(theirs.rope_parameters, theirs.max_position_embeddings)
        config.mlp_width = theirs.intermediate_size
    if theirs.model_type == "gpt_neox":
        config.norm_eps = theirs.layer_norm_eps
        config.parallel = theirs.use_parallel_residual
    activations: dict[str, Any] = ACTIVATIONS
    if theirs.model_type == "llama":
        activations = {"silu": "swiglu", "swish": "swiglu"}
        config.bias = theirs.attention_bias or theirs.mlp_bias
        config.n_kv_head = theirs.num_key_value_heads
        config.norm = "rmsnorm"
        config.norm_eps = theirs.rms_norm_eps
    for key, value in usual.items():
        if getattr(theirs, key, value) != value:
            raise ValueError(f"it has {key}={getattr(theirs, key)}")
    if activation not in activations:
        raise ValueError(f"it has the activation {activation}")
    config.mlp = activations[activation]
    return config


def rope_spec(parameters: dict[str, Any], length: int) -> str:
    rope = {key: value for key, value in parameters.items() if value is not None}
    kind = rope["rope_type"]
    train_length = rope.get("original_max_position_embeddings", length)
    rope.setdefault("factor", length / train_length)
    if kind == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = 0.1 * math.log(max(rope["factor"], 1))
        rope.setdefault("attention_factor", (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))

    options = {"layout": "half", "base": rope["rope_theta"], "partial": rope.get("partial_rotary_factor", 1.0)}
    if kind in SCALINGS:
        options |= {"scaling": kind, "factor": rope["factor"], "train_length": train_length}
        options |= {ours: rope[key] for key, ours in SCALINGS[kind].items() if key in rope}
    elif kind != "default":  # dynamic scaling is one of these: its frequencies follow the input's length
        raise ValueError(f"it has the RoPE type {kind}")
    return posenc.join_spec("rope", options)


def convert_weight(key: str, tensor: Tensor, kind: str, config: GPTConfig) -> Iterator[tuple[str, Tensor]]:
    """Yield a tensor under our names. One that has no name here keeps its own, and fails to load."""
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
