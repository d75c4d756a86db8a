"""Timing things against each other on a noisy machine."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

import torch

from lab.device import synchronize


class Result(NamedTuple):
    measure: str
    ratio: str  # with its spread
    figures: str  # behind it


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int, device: torch.device, warm_up: int = 2
) -> dict[str, list[float]]:
    """Each round times everything once, in alternating order, so that a slow spell hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(warm_up + rounds):
        order = list(contenders)
        if turn % 2 == 0:
            order.reverse()
        for name in order:
            times[name].append(seconds(contenders[name], device))
    return {name: values[warm_up:] for name, values in times.items()}


def ratio(above: Sequence[float], below: Sequence[float], form: str = "{:.2f}x") -> str:
    """The median of the rounds' ratios, with the lowest and the highest."""
    ratios = [a / b for a, b in zip(above, below)]
    return f"{form} ({form} to {form})".format(median(ratios), min(ratios), max(ratios))
