"""Each step's batch, on the device and cut into forward passes."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from data.loader import Loader


class Batch(NamedTuple):
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T)
    pos: Tensor | None = None  # (B, T), under random_positions


def batches(loader: Loader, first_step: int, rows: range, size: int, device: torch.device) -> Iterator[list[Batch]]:
    """This process's `rows` of each step from `first_step` on, in passes of at most `size` rows."""
    if device.type == "cuda":
        steps = fetch_ahead(loader, first_step, rows, device)
    else:
        steps = (fetch(loader, step, rows) for step in itertools.count(first_step))
    for tensors in steps:
        parts = [tensor.to(device, non_blocking=device.type == "cuda").split(size) for tensor in tensors]
        yield [Batch(*part) for part in zip(*parts)]


def fetch(loader: Loader, step: int, rows: range) -> list[Tensor]:
    return [torch.from_numpy(array).contiguous() for array in loader.batch(step, rows) if array is not None]


def fetch_ahead(loader: Loader, first_step: int, rows: range, device: torch.device) -> Iterator[list[Tensor]]:
    """A thread reads and pins the next step's tensors while the GPU works on this one's."""

    def fetch_pinned(step: int) -> list[Tensor]:
        return [tensor.pin_memory() for tensor in fetch(loader, step, rows)]

    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        ahead = pool.submit(fetch_pinned, first_step)
        for step in itertools.count(first_step + 1):
            ready = ahead.result()
            ahead = pool.submit(fetch_pinned, step)
            yield ready
