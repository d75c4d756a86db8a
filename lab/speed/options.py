"""The options of bench.py."""

from dataclasses import dataclass
from typing import Literal, get_args

from lab.options import option
from lab.plugins import plugin_option

Measure = Literal["step", "long", "sample", "memory", "race", "pretrained"]
MEASURES = get_args(Measure)
ROUNDS = {"step": 15, "long": 3, "sample": 15, "memory": 1, "race": 3, "pretrained": 3}


@dataclass(frozen=True)
class BenchOptions:
    measures: tuple[Measure, ...] = option(MEASURES[:-1], f"some of {', '.join(MEASURES)} (default: all but the last)")
    size: str = option("rope", "a preset or config file that gives the model's shape")
    rounds: int = option(0, "repeats of each timing; for the race, seeds, at most 3 (default: by measure)", low=1)
    length: int = option(32768, "tokens for long; memory takes a quarter", low=16)
    data: str = option("shakespeare", "the race's text")
    baseline_steps: int = option(2000, "of nanoGPT's recipe", low=1)
    device: str = option("auto", "cpu, cuda or mps")
    plugin: tuple[str, ...] = plugin_option()
    check: bool = option(False, "in place of the measures, check that training works on the device", switch=True)
