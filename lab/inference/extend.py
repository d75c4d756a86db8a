"""Ways to run a trained model past its training length, with no retraining."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import posenc
from data.errors import UserError
from lab.options import nearest
from model import GPT, GPTConfig

# Each method, and the option that it takes.
METHODS = {
    "plain": "",
    "crop": "stride",
    "window": "size",
    "linear": "factor",
    "ntk": "factor",
    "yarn": "factor",
    "llama3": "factor",
    "logn": "",
    "rerope": "size",
}
USUAL_METHODS = [name for name in METHODS if name != "rerope"]  # which has no fused kernel, and so runs on request


@dataclass(frozen=True)
class Extension:
    name: str = "plain"
    option: float = 0  # 0 means the default

    @classmethod
    def parse(cls, spec: str) -> "Extension":
        name, options = posenc.split_spec(spec)
        if name not in METHODS:
            hint = nearest(name, METHODS)
            raise UserError(f"unknown extension method {name!r}.{hint} There are: {', '.join(METHODS)}")
        if not options:
            return cls(name)
        key = METHODS[name]
        if not key:
            raise UserError(f"{name} takes no options: {spec}")
        if list(options) != [key]:
            raise UserError(f"{name} takes only the option {key}: {spec}")
        kind, wanted = (float, "a number") if key == "factor" else (int, "a whole number")
        try:
            value = kind(options[key])
        except ValueError:
            value = 0
        if not 1 <= value < math.inf:
            raise UserError(f"{name}:{key} takes {wanted} of at least 1: {spec}")
        return cls(name, value)

    def __str__(self) -> str:
        return f"{self.name}:{METHODS[self.name]}={self.option:g}" if self.option else self.name

    def apply(self, model: GPT, length: int) -> GPT:
        """A model that shares the weights and suits `length` tokens, or an EncodingError that says why there is none.

        The factor is fixed here, once for a sequence, so that the cache agrees with a full pass. `crop` changes the
        input, not the model. Where a method changes nothing, the model itself comes back.
        """
        config = self.change_config(model.config, length)
        spec = self.change_spec(model.posenc, length)
        if config != model.config or spec != model.posenc.spec:
            model = with_config(model, replace(config, posenc=spec))
        limit = model.posenc.max_length
        posenc.require(self.name == "crop" or length <= limit, f"{model.posenc.name} has only {limit} positions")
        return model

    def change_config(self, config: GPTConfig, length: int) -> GPTConfig:
        """For the methods that fit any encoding."""
        if self.name == "window":
            size = int(self.option) or config.block_size
            return replace(config, window=size) if length > size else config
        if self.name == "logn":
            posenc.require(config.causal, "logn counts the keys before a query, which needs a causal mask")
            return replace(config, logn=length > config.block_size)
        return config

    def change_spec(self, encoding: posenc.Encoding, length: int) -> str:
        """For the methods that are options of an encoding. They act on each part that takes them, and one must."""
        specs, refusals = [], []
        for part in encoding.parts:
            try:
                specs.append(posenc.join_spec(part.name, self.change_options(part, length)))
            except posenc.EncodingError as refusal:
                specs.append(part.spec)
                refusals.append(str(refusal))
        posenc.require(len(refusals) < len(specs), "; ".join(dict.fromkeys(refusals)))
        return posenc.with_parts(encoding.spec, specs)

    def change_options(self, encoding: posenc.Encoding, length: int) -> dict[str, Any]:
        if self.name == "rerope":
            posenc.require("rerope" in encoding.options, f"rerope applies to rope, not to {encoding.name}")
            return encoding.options | {"rerope": int(self.option) or encoding.shape.block_size // 2}
        if METHODS[self.name] == "factor":
            return rescaled(encoding, self.name, self.option or length / encoding.shape.block_size)
        return encoding.options


def rescaled(encoding: posenc.Encoding, scaling: str, factor: float) -> dict[str, Any]:
    old = encoding.options
    posenc.require("scaling" in old, f"{scaling} rescales positions, and {encoding.name} has no such scale")
    posenc.require(old["scaling"] in ("none", scaling), f"the model already has {old['scaling']} scaling")
    type(encoding)(encoding.shape, **old | {"scaling": scaling})  # refuses a scaling that it lacks
    if factor <= 1:
        return old
    new = old | {"scaling": scaling, "factor": old["factor"] * factor}
    if "train_length" in old and old["scaling"] == "none":  # it may have trained on, longer
        new["train_length"] = max(old["train_length"], encoding.shape.block_size)
    return new


def with_config(model: GPT, config: GPTConfig) -> GPT:
    """A twin that shares the weights, with its encoding built anew. The original stays as it is."""
    twin = copy.copy(model)
    twin._modules = dict(model._modules)
    twin.config = config
    twin.posenc = posenc.build(config.posenc, config.shape).to(model.device)
    twin.posenc.load_state_dict(model.posenc.state_dict(), assign=True)
    return twin
