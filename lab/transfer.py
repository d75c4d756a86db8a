"""Continued training: what a new run takes over from a trained model."""

from dataclasses import replace
from typing import Any

import torch

import posenc
from lab.checkpoint import Checkpoint, unpack
from lab.cli import UserError
from model import GPT

SHAPE = ("n_layer", "n_head", "n_embd", "bias", "n_kv_head", "mlp", "mlp_width", "norm", "qk_norm")
TEXT = ("data", "tokenizer", "vocab_size", "text_key", "text_encoding")
OPTIMIZER = ("optimizer", "learning_rate", "embedding_lr_scale", "head_lr_scale")
# A pretrained model's weights are small, and the rates that suit training from scratch would wreck them.
PRETRAINED = {"optimizer": "adamw", "learning_rate": 1e-4, "embedding_lr_scale": 1.0, "head_lr_scale": 1.0}


def inherit(source: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    """The given settings, with the source's in place of the defaults."""
    config, old = source["model_config"], source.get("settings")
    inherited = {key: config[key] for key in (*SHAPE, "block_size")}
    inherited["objective"] = "causal" if config["causal"] else "mlm"
    if old is None:
        inherited |= PRETRAINED | {"batch_size": 1}
        inherited |= {"tokenizer": source["tokenizer"]["kind"], "vocab_size": config["vocab_size"]}
    else:
        inherited |= {key: old[key] for key in (*TEXT, "batch_size", "gradient_accumulation_steps")}
        if given.get("optimizer", old["optimizer"]) == old["optimizer"]:
            inherited |= {key: old[key] for key in OPTIMIZER} | {"learning_rate": old["learning_rate"] / 4}
    for key in (*SHAPE, "objective", "tokenizer", "vocab_size"):
        if key in given and given[key] != inherited.get(key):
            raise UserError(f"{key}={given[key]} does not fit the weights of init_from. Leave {key} out.")
    old_name, old_options = posenc.split_spec(config["posenc"])
    name, options = posenc.split_spec(given.get("posenc", old_name))
    if name == old_name:  # options that were fitted to the old block_size, such as train_length, keep their values
        if old_options.get("scaling") == "none" and "train_length" in old_options:  # unless it has since trained longer
            old_options["train_length"] = str(max(int(old_options["train_length"]), config["block_size"]))
        if options.get("scaling") == "none":
            old_options.pop("factor", None)
        if name != "rope" and options.get("layout", old_options.get("layout")) != old_options.get("layout"):
            raise UserError(f"init_from was trained with {name}:layout={old_options['layout']}, which cannot change.")
        options = old_options | options
    return inherited | given | {"posenc": posenc.join_spec(name, options)}


def convert_rope(model: GPT, layout: str) -> GPT:
    """The same function under RoPE's other pairing, made by reordering each head's rows of the q and k matrices."""
    rope = model.posenc
    if not isinstance(rope, posenc.Rope):
        raise UserError(f"only rope has pairings to convert, and this model has {rope.name}.")
    converted = GPT(replace(model.config, posenc=posenc.join_spec("rope", rope.options | {"layout": layout})))
    pairs = torch.arange(rope.width).view(2, -1)  # name each channel by its pair and its side of it
    old, new = (posenc.join_pairs(pairs[0], pairs[1], name) for name in (rope.layout, layout))
    order = torch.cat((old.argsort()[new], torch.arange(rope.width, rope.shape.head_dim)))
    state = converted.state_dict()
    for name, weight in model.named_parameters():
        rotated = ".attn.q." in name or ".attn.k." in name
        state[name] = weight.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1) if rotated else weight
    converted.load_state_dict(state)
    return converted.train(model.training)


@torch.no_grad()
def take_weights(model: GPT, source: Checkpoint) -> str:
    """Copy the source's weights into a new model, and say which."""
    old, _ = unpack(source)
    notes = [f"kept all {sum(not name.startswith('posenc.') for name in source['model'])} tensors of the trunk"]
    before, after = old.posenc, model.posenc
    if isinstance(before, posenc.Rope) and isinstance(after, posenc.Rope) and before.layout != after.layout:
        notes.append(f"reordered q and k from the {before.layout} pairing to {after.layout}")
        old = convert_rope(old, after.layout)
    weights = dict(old.named_parameters())
    if old.posenc.name != model.posenc.name:
        notes.append(f"replaced the encoding {old.posenc.name} by {model.posenc.name}")
        for name, _ in old.posenc.named_parameters(prefix="posenc"):
            notes.append(f"dropped {name}")
            del weights[name]
    for name, new in model.named_parameters():
        weight = weights.get(name)
        if weight is not None and weight.shape == new.shape:
            new.copy_(weight)
            notes += [f"kept {name}"] * name.startswith("posenc.")
        elif weight is not None and isinstance(model.posenc, posenc.Learned):
            rows = min(len(weight), len(new))
            new.mul_(weight.std())[:rows] = weight[:rows]
            notes.append(f"kept {rows} rows of {name}, with {len(new) - rows} new")
        else:
            notes.append(f"started {name} afresh")
    return "; ".join(notes)
