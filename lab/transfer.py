"""Continued training: what a new run takes over from a trained model."""

from dataclasses import replace
from typing import Any

import torch

import posenc
from data.errors import UserError
from lab.checkpoint import Checkpoint, unpack
from lab.settings import Settings
from model import GPT

SHAPE = ("n_layer", "n_head", "n_embd", "bias", "n_kv_head", "mlp", "mlp_width", "norm", "qk_norm")
TEXT = ("data", "tokenizer", "vocab_size", "text_key", "text_encoding")
OPTIMIZER = ("optimizer", "learning_rate", "embedding_lr_scale", "head_lr_scale")
# A pretrained model's weights are small, and the learning rates that suit training from scratch would wreck them.
PRETRAINED = {"optimizer": "adamw", "learning_rate": 1e-4, "embedding_lr_scale": 1.0, "head_lr_scale": 1.0}


def inherit(settings: Settings, source: Checkpoint) -> Settings:
    """The settings, with the source's in place of the defaults."""
    config = source["model_config"]
    inherited: dict[str, Any] = {key: config[key] for key in (*SHAPE, "block_size")}
    inherited["objective"] = "causal" if config["causal"] else "mlm"
    if source.get("settings") is None:
        inherited |= PRETRAINED
        inherited |= {"batch_size": 1, "tokenizer": source["tokenizer"]["kind"], "vocab_size": config["vocab_size"]}
    else:
        old = Settings.from_stored(source["settings"])
        inherited |= {key: getattr(old, key) for key in (*TEXT, "batch_size", "gradient_accumulation_steps")}
        if "optimizer" not in settings.explicit or settings.optimizer == old.optimizer:
            inherited |= {key: getattr(old, key) for key in OPTIMIZER}
            inherited["learning_rate"] = old.learning_rate / 4

    for key in (*SHAPE, "objective", "tokenizer", "vocab_size"):
        if key in settings.explicit and getattr(settings, key) != inherited[key]:
            raise UserError(f"{key}={getattr(settings, key)} does not fit the weights of init_from. Leave {key} out.")
    asked = settings.posenc if "posenc" in settings.explicit else None
    spec = inherit_encoding(config["posenc"], asked, config["block_size"])
    return replace(settings.with_defaults(**inherited), posenc=spec)


def inherit_encoding(old_spec: str, asked: str | None, old_block_size: int) -> str:
    """The same encoding keeps its options, also those that were fitted to the old block_size."""
    old_name, old_options = posenc.split_spec(old_spec)
    name, options = posenc.split_spec(asked or old_name)
    if name != old_name:
        return posenc.join_spec(name, options)
    if old_options.get("scaling") == "none" and "train_length" in old_options:  # it may have trained on, longer
        old_options["train_length"] = str(max(int(old_options["train_length"]), old_block_size))
    if options.get("scaling") == "none":
        old_options.pop("factor", None)
    old_layout = old_options.get("layout")
    if name != "rope" and options.get("layout", old_layout) != old_layout:
        raise UserError(f"init_from was trained with {name}:layout={old_layout}, which cannot change.")
    return posenc.join_spec(name, old_options | options)


def convert_rope(model: GPT, layout: str) -> GPT:
    """The same function under RoPE's other pairing, made by reordering each head's rows of the q and k matrices."""
    rope = model.posenc
    if not isinstance(rope, posenc.Rope):
        raise UserError(f"only rope has pairings to convert, and this model has {rope.name}.")
    spec = posenc.join_spec("rope", rope.options | {"layout": layout})
    converted = GPT(replace(model.config, posenc=spec))

    first, second = torch.arange(rope.width).view(2, -1)  # a name for each channel of each pair
    old_places = posenc.join_pairs(first, second, rope.layout).argsort()
    new_names = posenc.join_pairs(first, second, layout)
    unturned = torch.arange(rope.width, rope.shape.head_dim)
    order = torch.cat((old_places[new_names], unturned))

    state = converted.state_dict()
    for name, weight in model.named_parameters():
        if ".attn.q." in name or ".attn.k." in name:
            by_head = weight.unflatten(0, (-1, len(order)))
            state[name] = by_head[:, order].flatten(0, 1)
        else:
            state[name] = weight
    converted.load_state_dict(state)
    return converted.train(model.training)


@torch.no_grad()
def take_weights(model: GPT, source: Checkpoint) -> str:
    """Copy the source's weights into a new model, and say which."""
    old, _ = unpack(source)
    before, after = old.posenc, model.posenc
    trunk = [name for name in source["model"] if not name.startswith("posenc.")]
    notes = [f"kept all {len(trunk)} tensors of the trunk"]
    if isinstance(before, posenc.Rope) and isinstance(after, posenc.Rope) and before.layout != after.layout:
        notes.append(f"reordered q and k from the {before.layout} pairing to {after.layout}")
        old = convert_rope(old, after.layout)
    weights = dict(old.named_parameters())
    if before.name != after.name:
        notes.append(f"replaced the encoding {before.name} by {after.name}")
        for name, _ in before.named_parameters(prefix="posenc"):
            notes.append(f"dropped {name}")
            del weights[name]

    for name, new in model.named_parameters():
        weight = weights.get(name)
        if weight is not None and weight.shape == new.shape:
            new.copy_(weight)
            if name.startswith("posenc."):
                notes.append(f"kept {name}")
        elif weight is not None and isinstance(after, posenc.Learned):
            rows = min(len(weight), len(new))
            new.mul_(weight.std())  # new rows start on the scale of the trained ones
            new[:rows] = weight[:rows]
            notes.append(f"kept {rows} rows of {name}, with {len(new) - rows} new")
        else:
            notes.append(f"started {name} afresh")
    return "; ".join(notes)
