"""Measure speed and memory against x-transformers and transformers. Run it on an idle machine.

python bench.py
python bench.py --measures=step --size=gpu
python bench.py --measures=race --data=tinyshakespeare.txt
python bench.py --check       # does training work on this GPU? It needs no peers and no network.
"""

import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal, get_args

import torch

from data.errors import UserError, notice
from lab.cli import Parser, short_errors
from lab.device import choose_device, using_device
from lab.options import checked, option
from lab.plugins import plugged_in, plugin_option
from lab.speed.check import Line, try_paths
from lab.speed.measures import Result, long_text, memory, pretrained, sampling, steps
from lab.speed.race import race
from model import GPTConfig
from settings import read_settings

Measure = Literal["step", "long", "sample", "memory", "race", "pretrained"]
MEASURES = get_args(Measure)
ROUNDS = {"step": 15, "long": 3, "sample": 15, "memory": 1, "race": 3, "pretrained": 3}


@dataclass(frozen=True)
class BenchOptions:
    measures: tuple[Measure, ...] = option(
        MEASURES[:-1], f"what to time: any of {', '.join(MEASURES)} (default: all but the last)"
    )
    size: str = option("rope", "a preset or config file that gives the model's shape")
    rounds: int = option(0, "how often to repeat each timing, at most 3 for race (default: 1 to 15)", low=1)
    length: int = option(
        32768, "the number of tokens that long scores; memory takes a quarter as many", low=16, high=2**24
    )
    data: str = option("shakespeare", "the text that race trains on")
    baseline_steps: int = option(2000, "the number of updates of nanoGPT's recipe in race", low=1)
    device: str = option("auto", "the device: cpu, cuda or mps")
    plugin: tuple[str, ...] = plugin_option()
    check: bool = option(False, "in place of the measures, check that training works on the device", switch=True)


def bench(**flags: Any) -> list[Result] | list[Line]:
    """Print a table of timings, and return its lines. The keywords are the script's flags, as in measures=["step"].

    bench(check=True) raises ChildProcessError, after the whole table, if any path has failed.
    """
    options = BenchOptions(**checked(BenchOptions, flags))
    with plugged_in(options.plugin) as plugin_encodings:
        if options.check:
            return check(choose_device(options.device), options.plugin)
        with using_device(options.device) as device:
            describe_machine(device, "torch", "transformers", "x-transformers")
            print("| Measure | Median (lowest to highest) | Behind it |\n|---|---|---|")
            return print_lines(measure(options, plugin_encodings, device))


def measure(options: BenchOptions, plugin_encodings: list[str], device: torch.device) -> Iterator[Result]:
    size = read_settings([options.size], {})
    vocab_size = 50304 if size.tokenizer == "gpt2" else size.vocab_size
    config = GPTConfig(vocab_size, size.block_size, size.n_layer, size.n_head, size.n_embd)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    for name in options.measures:
        notice(f"measuring: {name}")
        rounds = options.rounds or ROUNDS[name]
        match name:
            case "step":
                yield from steps(config, size, plugin_encodings, rounds, device)
            case "long":
                yield from long_text(config, options.length, rounds, device)
            case "sample":
                yield from sampling(config, rounds, device)
            case "memory":
                yield from memory(config, options.length // 4, device)
            case "race":
                yield from race(options.data, options.baseline_steps, rounds, device)
            case "pretrained":
                yield from pretrained(rounds, device)


def check(device: torch.device, plugins: Sequence[str]) -> list[Line]:
    describe_machine(device, "torch")
    notice("The tests take some minutes.")
    print("| Path | Verdict | Tokens/s | MFU | Peak memory | Seconds | Detail |\n|---|---|--:|--:|--:|--:|---|")
    lines = print_lines(try_paths(str(device), plugins))
    if failed := [line.path for line in lines if line.verdict == "FAILED"]:
        raise ChildProcessError(f"these paths failed: {'; '.join(failed)}")
    print("\nNo path has failed.")
    return lines


def describe_machine(device: torch.device, *packages: str) -> None:
    try:
        versions = [f"{name} {metadata.version(name)}" for name in packages]
    except metadata.PackageNotFoundError:
        raise UserError(
            "bench.py needs the libraries that it compares with: pip install transformers x-transformers"
        ) from None
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({platform.machine()})"
    print(f"{hardware}, {torch.get_num_threads()} threads, {', '.join(versions)}\n")


def print_lines(lines: Iterable[Any]) -> list[Any]:
    """Print the lines of a table, each as it comes, and return them."""
    printed = []
    for line in lines:
        print(f"| {' | '.join(line)} |", flush=True)
        printed.append(line)
    return printed


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        bench(**Parser("bench", __doc__, BenchOptions).read(argv))


if __name__ == "__main__":
    main()
