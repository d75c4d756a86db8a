"""Timing things against each other on a noisy machine."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median
from typing import TypeVar

import torch

from lab.device import synchronize

Name = TypeVar("Name", bound=Hashable)
Result = tuple[str, str, str]  # what was measured, the ratio with its spread, and the figures behind it


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def interleave(
    contenders: Mapping[Name, Callable[[], object]], rounds: int, device: torch.device, warm_up: int = 2
) -> dict[Name, list[float]]:
    """Each round times everything once, in alternating order, so that a slow spell hits all alike."""
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    for turn in range(warm_up + rounds):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            times[name].append(seconds(contenders[name], device))
    return {name: values[warm_up:] for name, values in times.items()}


def ratio(above: Sequence[float], below: Sequence[float], form: str = "{:.2f}x") -> str:
    """The median of the rounds' ratios, with the lowest and the highest."""
    ratios = [a / b for a, b in zip(above, below)]
    return f"{form} ({form} to {form})".format(median(ratios), min(ratios), max(ratios))
