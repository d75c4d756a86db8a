"""This module builds a model around weights that already exist."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import posenc
from model import GPT, GPTConfig


def from_weights(config: GPTConfig, weights: dict[str, Tensor]) -> GPT:
    """Return a model that uses these very tensors, with no time or memory spent on random ones."""
    with torch.random.fork_rng(devices=[]):
        with SkipInit():
            model = GPT(replace(config, posenc="none"))
        model.config = config
        model.posenc = posenc.build(config.posenc, config.shape)  # its constants are not among the weights
    store_buffers(model, weights)
    model.load_state_dict(weights, assign=True)
    return model


def random_constants(model: GPT) -> list[str]:
    """Name the encoding's buffers that come out differently when it is built again. A checkpoint must hold those."""
    with torch.random.fork_rng(devices=[]):
        twin = dict(posenc.build(model.config.posenc, model.config.shape).named_buffers("posenc"))
    buffers = model.posenc.named_buffers("posenc")
    return [name for name, buffer in buffers if not torch.equal(buffer.cpu(), twin[name])]


def store_buffers(model: nn.Module, names: Collection[str]) -> None:
    """Make the buffers with these names part of the state dict."""
    for name, buffer in list(model.named_buffers()):
        if name in names:
            owner, _, own_name = name.rpartition(".")
            model.get_submodule(owner).register_buffer(own_name, buffer, persistent=True)


class SkipInit(torch.overrides.TorchFunctionMode):
    """This mode skips the initialisation of parameters, so that those which will be replaced take no memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_init = getattr(func, "__module__", "") == "torch.nn.init" or func is Tensor.zero_
        if is_init and isinstance(args[0] if args else kwargs["tensor"], nn.Parameter):
            return None
        return func(*args, **(kwargs or {}))
