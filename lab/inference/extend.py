"""An extension method runs a trained model past its training length, with no retraining."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any, get_args

import torch

import posenc
from data.errors import UserError, notice
from lab.adapter import require_our_model
from lab.inference.scoring import consecutive_ids_note
from lab.options import LARGEST, nearest, read_in_range
from lab.specs import with_parts
from lab.weights import store_buffers
from model import GPT, GPTConfig

# These are the methods, each with the options that it takes.
METHODS = {
    "plain": (),
    "crop": ("stride",),
    "window": ("size",),
    "linear": ("factor",),
    "ntk": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor",),
    "logn": (),
    "rerope": ("size",),
    "selfextend": ("size", "group"),
}
USUAL_METHODS = [name for name in METHODS if name not in ("rerope", "selfextend")]  # those have no fused kernel


@dataclass(frozen=True)
class Extension:
    """This is a method with its options, and any others that are added to it. An option of 0 has its default."""

    name: str = "plain"
    factor: float = 0  # a scaling stretches the training length this many times
    size: int = 0  # this is the window's size, or the furthest distance that keeps its true value
    group: int = 0  # selfextend counts this many far positions as one
    stride: int = 0  # in sampling, crop drops this many tokens at a time
    others: tuple["Extension", ...] = ()  # these are the methods after a +

    @classmethod
    def parse(cls, spec: str) -> "Extension":
        """Read one method, or a sum such as rerope+logn."""
        first, *others = methods = list(map(read_method, re.split(posenc.PLUS, spec)))
        kinds = {"scaling" if method.rescales else method.name.replace("selfextend", "rerope") for method in methods}
        if others and (len(kinds) < len(methods) or kinds & {"plain", "crop"}):
            raise UserError(
                f"the methods of {spec} do not combine. A sum may have window, logn, one of rerope and selfextend, "
                "and one of linear, ntk, yarn and llama3."
            )
        return replace(first, others=tuple(others))

    def __str__(self) -> str:
        options = {key: f"{value:g}" for key in METHODS[self.name] if (value := getattr(self, key))}
        return "+".join([posenc.join_spec(self.name, options), *map(str, self.others)])

    @property
    def rescales(self) -> bool:
        return "factor" in METHODS[self.name]

    @property
    def follows_length(self) -> bool:
        """Return True if an option is left to depend on the length, so that each length gets a model of its own."""
        own = (self.rescales and not self.factor) or (self.name == "selfextend" and not self.group)
        return own or any(other.follows_length for other in self.others)

    def with_room(self, length: int, block_size: int) -> "Extension":
        """Double any default factor. The usual one puts the farthest token at the very edge of the training length."""
        needs_room = self.rescales and not self.factor and length > block_size
        others = tuple(other.with_room(length, block_size) for other in self.others)
        return replace(self, factor=2 * length / block_size if needs_room else self.factor, others=others)

    def apply(self, model: GPT, length: int) -> GPT:
        """Return a model that shares the weights and suits `length` tokens. Raise EncodingError if there is none.

        The factor is fixed here, once for a sequence, so that the cache agrees with a full pass. Where a method changes
        nothing, this returns the model itself. So does `crop`, which changes only the input.
        """
        for method in (self, *self.others):
            model = method.change_model(model, length)
        limit = model.posenc.max_length
        posenc.require(self.name == "crop" or length <= limit, f"{model.posenc.name} has only {limit} positions")
        return model

    def change_model(self, model: GPT, length: int) -> GPT:
        if self.name not in ("plain", "crop"):
            require_our_model(model, self.name)
        config = self.change_config(model, length)
        spec = self.change_spec(model.posenc, length)
        if config == model.config and spec == model.posenc.spec:
            return model
        extended = with_config(model, replace(config, posenc=spec))
        if spec != model.posenc.spec:
            can_rebuild = follows_its_spec(model, length)
            posenc.require(can_rebuild, f"{self.name} builds the encoding anew, which would undo its edits")
            extended.posenc = rebuilt(model, spec)
        if self.rescales:
            is_scaled = any(map(acts_differently, model.posenc.simple_parts, extended.posenc.simple_parts))
            posenc.require(is_scaled, f"{model.posenc.name} takes {self.name} scaling, but it changes nothing")
        return extended

    def change_config(self, model: GPT, length: int) -> GPTConfig:
        """Return the model's config under `window` or `logn`, which fit any encoding."""
        config = model.config
        most_keys = min(length, model.posenc.attention_window or length)
        if self.name == "window":
            size = self.size or config.block_size
            return replace(config, window=size) if most_keys > size else config
        if self.name == "logn":
            posenc.require(config.causal, "logn counts the keys before a query, which needs a causal mask")
            return replace(config, logn=min(most_keys, config.window or length) > config.block_size)
        return config

    def change_spec(self, encoding: posenc.Encoding, length: int) -> str:
        """Return the encoding's string, with the method set in each part that takes it. At least one part must."""
        specs, refusals = [], []
        for part in encoding.simple_parts:
            try:
                specs.append(posenc.join_spec(part.name, self.change_options(part, length)))
            except posenc.EncodingError as refusal:
                specs.append(part.spec)
                refusals.append(str(refusal))
        posenc.require(len(refusals) < len(specs), "; ".join(dict.fromkeys(refusals)))
        return with_parts(encoding.spec, specs)

    def change_options(self, encoding: posenc.Encoding, length: int) -> dict[str, Any]:
        if self.name == "rerope":
            posenc.require("rerope" in encoding.options, f"rerope applies to rope, not to {encoding.name}")
            size = self.size or encoding.shape.block_size // 2
            furthest = min(length, encoding.attention_window or length) - 1
            return encoding.options | {"rerope": size} if furthest > size else encoding.options
        if self.name == "selfextend":
            posenc.require("selfextend" in encoding.options, f"selfextend applies to rope, not to {encoding.name}")
            return self_extended(encoding, length, self.size, self.group)
        if self.rescales:
            return rescaled(encoding, self.name, self.factor or length / encoding.shape.block_size)
        return encoding.options


def read_method(spec: str) -> Extension:
    name, options = posenc.split_spec(spec)
    if name not in METHODS:
        raise UserError(f"unknown extension method {name!r}.{nearest(name, METHODS)} There are: {', '.join(METHODS)}")
    values: dict[str, Any] = {}
    for key, text in options.items():
        if key not in METHODS[name]:
            raise UserError(f"{name} has no option {key}. Its options are: {', '.join(METHODS[name]) or 'none'}.")
        values[key] = read_in_range(key, text, float if key == "factor" else int, 1, LARGEST)
    return Extension(name, **values)


def sampling_extension(model: GPT, spec: str, length: int) -> Extension:
    """Return the method that the user names, or else the default one. Refuse one that cannot reach `length` tokens."""
    L = model.config.block_size
    extension = Extension.parse(spec) if spec else default_crop(L)
    try:
        extension.apply(model, length)
    except posenc.EncodingError as error:
        raise UserError(f"--extend={extension} cannot reach {length} tokens: {error}. Leave --extend out.") from None
    if length > L and not spec:
        notice(f"the model sees at most its last {L} tokens, as in training. --extend=plain lets the context grow.")
    if extension.name != "crop" and (note := consecutive_ids_note(model, length)):
        notice(note)
    return extension


def default_crop(block_size: int) -> Extension:
    """Return the default for sampling. It suits every encoding, and dropping a quarter at a time keeps the cache."""
    return Extension("crop", stride=math.ceil(block_size / 4))


def room_note(extension: Extension, length: int, block_size: int) -> str:
    if extension.with_room(length, block_size) == extension:
        return ""
    return "past the training length, the default factor here is twice the context over L, unlike that of the verdict"


def self_extended(encoding: posenc.Encoding, length: int, size: int, group: int) -> dict[str, Any]:
    """Return RoPE's options for Self-Extend. By default, the groups leave room for twice the context."""
    L = encoding.shape.block_size
    size = size or L // 2
    posenc.require(size < L, f"selfextend:size must be below the training length, {L}")
    most_keys = min(length, encoding.attention_window or length)
    if most_keys <= (size if group else L) or group == 1:
        return encoding.options
    if not group:
        least = math.ceil((2 * length - size) / (L - size))
        group = next((divisor for divisor in range(least, size + 1) if size % divisor == 0), least)
    return encoding.options | {"selfextend": size, "group": group}


def rescaled(encoding: posenc.Encoding, scaling: str, factor: float) -> dict[str, Any]:
    old = encoding.options
    posenc.require("scaling" in old, f"{scaling} rescales positions, and {encoding.name} has no such scale")
    posenc.require(old["scaling"] in ("none", scaling), f"the model already has {old['scaling']} scaling")
    type(encoding)(encoding.shape, **old | {"scaling": scaling})  # this refuses a scaling that the encoding lacks
    if factor <= 1:
        return old
    new = old | {"scaling": scaling, "factor": old["factor"] * factor}
    if "train_length" in old and old["scaling"] == "none":  # the model may since have trained at a longer length
        new["train_length"] = max(old["train_length"], encoding.shape.block_size)
    return new


@torch.no_grad()
def acts_differently(old: posenc.Encoding, new: posenc.Encoding, length: int = 0) -> bool:
    """Return True if two encodings give other outputs on random tokens, spread over `length` positions."""
    shape = old.shape
    device = next(chain(new.parameters(), new.buffers()), torch.empty(0)).device
    pos = torch.linspace(0, (length or shape.block_size) - 1, 8, device=device).long()[None]
    x = torch.randn(1, 8, shape.n_embd, generator=torch.Generator().manual_seed(0)).to(device)
    if not torch.equal(old.embed(x, pos), new.embed(x, pos)):
        return True
    for place in product(range(shape.n_layer), get_args(posenc.Sublayer)):
        if not torch.equal(old.mix_input(x, *place), new.mix_input(x, *place)):
            return True
    q = x.view(1, 8, shape.n_head, -1).transpose(1, 2)
    k = q.flip(-1)
    layers = range(shape.n_layer)
    return any(not torch.equal(old.attend(q, k, q, pos, i, x), new.attend(q, k, q, pos, i, x)) for i in layers)


def follows_its_spec(model: GPT, length: int) -> bool:
    """Return True if the encoding is what its string builds. One that was edited in memory may not be."""
    encoding = model.posenc
    try:
        return not acts_differently(encoding, rebuilt(model, encoding.spec), int(min(length, encoding.max_length)))
    except (posenc.EncodingError, RuntimeError):  # it has a name or parameters of its own
        return False


def rebuilt(model: GPT, spec: str) -> posenc.Encoding:
    """Build the encoding of a string, with the weights of the model's own encoding."""
    encoding = posenc.build(spec, model.posenc.shape).to(model.device).train(model.training)
    store_buffers(encoding, model.posenc.state_dict())
    encoding.load_state_dict(model.posenc.state_dict(), assign=True)
    return encoding


def with_config(model: GPT, config: GPTConfig) -> GPT:
    """Return a copy with another config, which shares the model's modules, weights and hooks."""
    is_patched = vars(model).keys() & {"forward", "hidden"}  # such a method would call the original
    posenc.require(not is_patched, "an extension method needs a copy of the model, which its patched method would skip")
    twin = copy.copy(model)
    twin._modules = dict(model._modules)
    twin.config = config
    return twin


@contextmanager
def borrowed(model: GPT, device: torch.device) -> Iterator[None]:
    """Put the model on the device and in eval mode for a while. A copy would lose the user's hooks."""
    home = model.device
    modes = {module: module.training for module in model.modules()}
    try:
        model.to(device).eval()
        yield
    finally:
        model.to(home)
        for module, mode in modes.items():
            module.training = mode
