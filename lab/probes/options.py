"""The options that choose probes, which eval.py and ablate.py share, and those of eval.py alone."""

import shlex
from dataclasses import dataclass
from typing import Any, Literal, get_args

from data.errors import UserError
from lab.cli import Parser
from lab.configs import read_config
from lab.inference.extend import METHODS
from lab.options import option
from lab.plugins import plugin_option

Probe = Literal["length", "position", "chunked", "order", "pairs", "recall", "hits", "decode", "inspect"]
PROBES: tuple[Probe, ...] = get_args(Probe)
SAMPLES = 24
PRETRAINED_SAMPLES = 4


@dataclass(frozen=True)
class ProbeOptions:
    probes: tuple[Probe, ...] = option((), f"some of {', '.join(PROBES)}")
    lengths: tuple[int, ...] = option((), "context lengths (default: up to 16x the training length)", low=1)
    extend: tuple[str, ...] = option((), f"some of {', '.join(METHODS)}, with options as in yarn:factor=4")
    samples: int = option(0, f"long windows to score; short ones are a multiple (default: {SAMPLES})", low=1)


@dataclass(frozen=True)
class EvalOptions(ProbeOptions):
    reach: int = option(0, "the context that each target has, which decides the targets (default: the longest)", low=1)
    text: tuple[str, ...] = option((), "show these texts' losses and attention; alone, it runs no probe", words=True)
    data: str = option("", "probe other text, all of which counts as held out")
    text_key: str = option("", "as in train.py")
    text_encoding: str = option("", "as in train.py")
    separator: str = option("", "as in train.py")
    join: bool = option(False, "as in train.py")
    half: bool = option(False, "probe half of the text, and give the loss on the other half as `tuning`", switch=True)
    batch_size: int = option(0, "windows of the training length in one pass (default: 4,096 tokens)", low=1)
    device: str = option("auto", "cpu, cuda or mps")
    out_dir: str = option("", "the folder for the results (default: eval/ in the run folder)", path=True)
    json: bool = option(False, "print this call's rows as JSON instead of tables", switch=True)
    no_figures: bool = option(False, "draw no figures but those of inspect", switch=True)
    plugin: tuple[str, ...] = plugin_option()

    def __post_init__(self) -> None:
        if not all(text.strip() for text in self.text):
            raise UserError("--text needs some words.")

    @property
    def chosen_probes(self) -> tuple[Probe, ...]:
        return self.probes or (() if self.text else PROBES)


def read_calls(config: str) -> list[dict[str, Any]]:
    """The arguments of each call of eval.py that a config file lists."""
    calls = read_config(config).get("calls")
    if not isinstance(calls, list):
        raise UserError(f"{config} has no list `calls` of eval.py's arguments. Give a run folder.")
    parser = Parser("eval", None, EvalOptions)
    parser.add_run(several=True)
    return [parser.read(shlex.split(call)) for call in calls]
