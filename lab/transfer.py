"""A run with init_from takes over settings and weights from a trained model. This module decides which."""

import os
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

import posenc
from data.errors import UserError
from lab.checkpoint import Checkpoint, stored_config, stored_model
from lab.device import torch_defaults
from lab.provenance import weights_hash
from lab.specs import part_names, with_parts
from lab.weights import store_buffers
from model import GPT
from settings import MODEL, PASSES, TEXT, Settings

# A continued run cannot change these.
SHAPE = [key for key in MODEL if key not in ("posenc", "block_size", "dropout", "random_positions")]
OPTIMIZER = ("optimizer", "learning_rate", "embedding_lr_scale", "head_lr_scale")
# A pretrained model's weights are small, and the learning rates that suit training from scratch would wreck them.
PRETRAINED = {"optimizer": "adamw", "learning_rate": 1e-4, "embedding_lr_scale": 1.0, "head_lr_scale": 1.0}


def inherit(settings: Settings, source: Checkpoint) -> Settings:
    """Return the settings, with the source's in place of those that the user did not give."""
    config = asdict(stored_config(source))
    inherited: dict[str, Any] = {key: config[key] for key in (*SHAPE, "block_size")}
    inherited["objective"] = "causal" if config["causal"] else "mlm"
    if source.get("settings") is None:
        inherited |= PRETRAINED
        inherited |= {"batch_size": 1, "tokenizer": source["tokenizer"]["kind"], "vocab_size": config["vocab_size"]}
    else:
        old = Settings.from_stored(source["settings"])
        inherited |= {key: getattr(old, key) for key in (*TEXT, *PASSES, "answer_key", "task_size", "sampling")}
        is_other_text = "data" in settings.explicit and os.path.realpath(settings.data) != os.path.realpath(old.data)
        if is_other_text:  # these describe the old text alone
            inherited |= {key: getattr(Settings, key) for key in ("val_data", "separator", "join", "answer_key")}
        else:  # another split of the same text would hold out little that the source has not seen
            settings = replace(settings, rules=min(settings.rules, old.rules))
        block_size = settings.block_size if "block_size" in settings.explicit else old.block_size
        if old.random_positions >= block_size:
            inherited["random_positions"] = old.random_positions
        if "optimizer" not in settings.explicit or settings.optimizer == old.optimizer:
            inherited |= {key: getattr(old, key) for key in OPTIMIZER}
            inherited["learning_rate"] = old.learning_rate / 4

    for key in (*SHAPE, "objective", "tokenizer", "vocab_size"):
        if key in settings.explicit and getattr(settings, key) != inherited[key]:
            asked_for = f"{key}={getattr(settings, key)}"
            raise UserError(f"{asked_for} does not fit init_from, which has {inherited[key]}. Leave {key} out.")
    asked = settings.posenc if "posenc" in settings.explicit else None
    spec = inherit_encoding(config["posenc"], asked, config["block_size"])
    return replace(settings.with_defaults(**inherited), posenc=spec)


def describe_source(source: Checkpoint) -> dict[str, Any]:
    """Return what a run keeps of the checkpoint that it starts from, so that it can resume without it."""
    earlier = source.get("source") or {}
    return {
        "model_config": source["model_config"],
        "settings": source.get("settings"),
        "iter": source.get("iter", 0) + earlier.get("iter", 0),  # a run goes on with the batches that come after these
        "weights": weights_hash(source["model"].values()) if "model" in source else source.get("weights", ""),
        # These let eval.py find all the text that the weights were trained on.
        "data_fingerprint": source.get("data_fingerprint"),
        "first_fingerprint": source.get("first_fingerprint"),
        "started_in": source.get("started_in"),
        "earlier": earlier or source.get("earlier"),
    }


def predecessors(old_names: list[str], names: list[str]) -> list[int | None]:
    """Match each part of the new encoding to an old one of its name, in order. Return their indices, or None."""
    found = []
    for i, name in enumerate(names):
        namesakes = [number for number, old_name in enumerate(old_names) if old_name == name]
        earlier = names[:i].count(name)
        found.append(namesakes[min(earlier, len(namesakes) - 1)] if namesakes else None)
    return found


def inherit_encoding(old_spec: str, asked: str | None, old_block_size: int) -> str:
    """Return the new encoding's string. A part that stays keeps its options, even any fitted to the old length."""
    old_parts = posenc.part_specs(old_spec)
    old_names = part_names(old_spec)
    spec = asked or with_parts(old_spec, old_names)
    names = part_names(spec)
    parts = []
    for part, predecessor in zip(posenc.part_specs(spec), predecessors(old_names, names)):
        name, options = posenc.split_spec(part)
        if predecessor is not None:
            _, old_options = posenc.split_spec(old_parts[predecessor])
            if names != old_names:  # a window belongs to the arrangement of the parts
                old_options.pop("window", None)
            old_layout = old_options.get("layout")
            is_convertible = names == old_names and names in (["rope"], ["lerope"])
            if options.get("layout", old_layout) != old_layout and not is_convertible:
                raise UserError(
                    f"init_from was trained with {name}:layout={old_layout}, which cannot change. Leave layout out."
                )
            options = inherit_options(old_options, options, old_block_size)
        parts.append(posenc.join_spec(name, options))
    return with_parts(spec, parts)


def inherit_options(old: dict[str, str], new: dict[str, str], old_block_size: int) -> dict[str, str]:
    if old.get("scaling") == "none" and "train_length" in old:  # the model may since have trained at a longer length
        old["train_length"] = str(max(int(old["train_length"]), old_block_size))
    if new.get("scaling") == "none":
        old.pop("factor", None)
    return old | new


def rotary_parts(model: GPT, layer: int) -> list[posenc.Rope]:
    return [part for part in model.posenc.in_layer(layer).simple_parts if isinstance(part, posenc.Rope)]


def weights_for_pairing(old: GPT, new: GPT) -> dict[str, Tensor]:
    """Return the old weights. In each layer where RoPE's pairing changes, the rows of q and k are reordered to suit."""
    weights = old.state_dict()
    for layer in range(old.config.n_layer):
        before, after = rotary_parts(old, layer), rotary_parts(new, layer)
        if not (before and after) or {part.layout for part in before} == {part.layout for part in after}:
            continue
        parts = old.posenc.in_layer(layer).simple_parts
        readers = [part for part in parts if part.uses("mix_keys", "rotate", "score") and part not in before]
        if len(before + after) > 2 or readers:
            raise UserError(f"the pairing cannot change beside these encodings. Keep layout={before[0].layout}.")

        first, second = torch.arange(before[0].width).view(2, -1)  # a name for each channel of each pair
        old_places = posenc.join_pairs(first, second, before[0].layout).argsort()
        new_names = posenc.join_pairs(first, second, after[0].layout)
        unturned = torch.arange(before[0].width, old.config.shape.head_dim)
        order = torch.cat((old_places[new_names], unturned))
        for name, weight in weights.items():
            if name.startswith((f"blocks.{layer}.attn.q.", f"blocks.{layer}.attn.k.")):
                weights[name] = weight.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
    return weights


@torch_defaults()
def convert_rope(model: GPT, layout: str) -> GPT:
    """Return a model that computes the same function under RoPE's other pairing."""
    rope = model.posenc
    if not isinstance(rope, posenc.Rope):
        raise UserError(f"only rope has pairings to convert, and this model has {rope.name}.")
    converted = GPT(replace(model.config, posenc=posenc.join_spec(rope.name, rope.options | {"layout": layout})))
    weights = weights_for_pairing(model, converted)
    weights[f"posenc.layout_{layout}"] = weights.pop(f"posenc.layout_{rope.layout}")
    store_buffers(converted, weights)
    converted.load_state_dict(weights)
    return converted.train(model.training)


@torch.no_grad()
def take_weights(model: GPT, source: Checkpoint) -> list[str]:
    """Copy the source's weights into a new model. Return the names of the encoding's tensors that start afresh."""
    old = stored_model(source)
    trunk = {name: weight for name, weight in weights_for_pairing(old, model).items() if not name.startswith("posenc.")}
    model.load_state_dict(trunk, strict=False)

    old_parts, parts = old.posenc.simple_parts, model.posenc.simple_parts
    fresh = []
    for part, match in zip(parts, predecessors([part.name for part in old_parts], [part.name for part in parts])):
        old_weights = {} if match is None else old_parts[match].state_dict()
        for name, new in part.state_dict().items():
            weight = old_weights.get(name)
            if weight is not None and weight.shape == new.shape:
                new.copy_(weight)
            elif weight is not None and isinstance(part, posenc.Learned):
                new.mul_(weight.std())  # new rows start on the scale of the trained ones
                new[: len(weight)] = weight[: len(new)]
            elif not name.startswith("layout_"):  # that one only names the pairing
                fresh.append(f"{part.name}.{name}")
    return fresh
