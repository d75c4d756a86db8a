"""A device that is not the CPU, so that the branches for GPUs run here. Its tensors wrap CPU tensors.

It refuses float64, as MPS does, and operands on two devices. Importing it changes torch for good, so it runs in a
process of its own: `python pretend_device.py PLUGIN SPEC ...` prints, as JSON, what is wrong with each encoding.
"""

import json
import sys
import traceback
from copy import deepcopy

import torch
import torch.nn.functional as F
from models import randomised, tokens
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

import model as model_file
from lab.plugins import plugged_in

aten = torch.ops.aten
CPU = torch.device("cpu")
COPIES = (aten._to_copy.default, aten.copy_.default)  # these alone may cross devices


class Backend(_DummyBackendModule):
    """With what autocast and activation checkpointing ask of a device."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def device(self, index):
        return torch.device("cpu")


_setup_privateuseone_for_python_backend("pretend", Backend())
DEVICE = torch.device("pretend", 0)


class Wrapped(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        if inner.dtype in (torch.float64, torch.complex128):
            raise TypeError("the pretend device has no float64")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Pretending(TorchDispatchMode):
    """It also sees calls with no tensor, such as torch.arange(device=...)."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = any(isinstance(tensor, Wrapped) for tensor in tensors)
    on_cpu = any(not isinstance(tensor, Wrapped) and tensor.ndim > 0 for tensor in tensors)  # scalars may stay there
    if on_device and on_cpu and func not in COPIES:
        raise RuntimeError(f"{func} got tensors on two devices")
    if func is aten.copy_.default:
        on_device = isinstance(args[0], Wrapped)
    inner_args, inner_kwargs = tree_map_only(Wrapped, lambda tensor: tensor.inner, (args, kwargs))
    if kwargs.get("device") is not None:
        on_device = kwargs["device"].type == DEVICE.type
        inner_kwargs["device"] = CPU
    result = func(*inner_args, **inner_kwargs)
    if not on_device:
        return result
    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Wrapped, result))


def results(model, length):
    """Training's logits and gradients; then scoring, with gapped position ids, and through the cache."""
    inputs, targets = tokens(2, 2, length).to(model.device)
    logits = model.train()(inputs)
    F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    found["training"] = logits.detach()
    model.zero_grad()
    with torch.no_grad():
        found["scoring"] = model.eval()(inputs)
        found["gapped"] = model(inputs[:, :5], 2 * torch.arange(5, device=model.device))
        cache = model.new_cache()
        found["cached"] = torch.cat([model(part, cache=cache) for part in inputs[:, :7].split(3, 1)], 1)
    assert all(tensor.device == model.device for tensor in found.values())
    return {name: tensor.cpu() for name, tensor in found.items()}


def compare(spec):
    # Small limits bring chunks, and running them again in the backward pass, to a text of 21 tokens.
    model_file.CHUNK, model_file.SHORT = 4, 8
    model = randomised(spec, block_size=21, n_kv_head=2)
    expected = results(deepcopy(model), 21)
    with Pretending():
        found = results(model.to(DEVICE), 21)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def fault(spec):
    try:
        compare(spec)
    except Exception:
        return traceback.format_exc()
    return ""


if __name__ == "__main__":
    plugin, *specs = sys.argv[1:]
    with plugged_in([plugin]):
        print(json.dumps({spec: fault(spec) for spec in specs}))
