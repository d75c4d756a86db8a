"""Speed and memory beside x-transformers and transformers, as ratios from interleaved runs. Run it on an idle machine.

python bench.py
python bench.py --measures=step --size=gpu
python bench.py --measures=race --data=tinyshakespeare.txt
"""

import argparse
import sys

from lab.cli import Parser, UserError, listed, number, say, short_errors
from lab.settings import convert, read_config, resolve

ROUNDS = {"step": 15, "long": 3, "sample": 15, "memory": 1, "race": 3, "pretrained": 3}


def parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser("bench", __doc__)
    add = parser.add_argument
    add(
        "--measures",
        type=listed(str),
        default=list(ROUNDS)[:-1],
        help=f"some of {','.join(ROUNDS)} (default: all but the last)",
    )
    add(
        "--size", default="rope", help="a preset or config file that gives the model's shape (default: the default one)"
    )
    add("--rounds", type=number(int, 1), help="repeats of each timing; for the race, seeds (at most 3)")
    add(
        "--length", type=number(int, 16), default=32768, help="tokens for long; memory takes a quarter (default: 32768)"
    )
    add("--data", default="shakespeare", help="the race's text (default: shakespeare, which is downloaded)")
    add("--baseline_steps", type=number(int, 1), default=2000, help="of nanoGPT's recipe (default: 2000)")
    add("--device", default="auto", help="cpu, cuda or mps (default: auto)")
    args = parser.read(argv)
    if unknown := set(args.measures) - set(ROUNDS):
        raise UserError(f"unknown measure {unknown.pop()!r}. There are: {', '.join(ROUNDS)}")
    return args


if __name__ == "__main__":  # before torch's import, so that --help and a bad flag answer at once
    with short_errors():
        ARGS = parse(sys.argv[1:])

import platform
from importlib import metadata

import torch

from lab.device import choose_device
from lab.speed import measures
from lab.speed.race import race
from model import GPTConfig


def bench(args: argparse.Namespace) -> None:
    try:
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "x-transformers"))
    except metadata.PackageNotFoundError:
        raise UserError("bench.py needs its peers: pip install transformers x-transformers") from None
    device = choose_device(args.device)  # its allocator setting serves the peers too
    s = resolve({key: convert(key, value) for key, value in read_config(args.size).items()})
    config = GPTConfig(50304 if s.tokenizer == "gpt2" else s.vocab_size, s.block_size, s.n_layer, s.n_head, s.n_embd)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({platform.machine()})"
    print(f"{hardware}, {torch.get_num_threads()} threads, {versions}\n")
    print("| Measure | Median (lowest to highest) | Behind it |\n|---|---|---|", flush=True)
    for name in args.measures:
        say(f"measuring: {name}")
        rounds = args.rounds or ROUNDS[name]
        results = {  # generators: only the chosen one runs
            "step": measures.steps(config, s, rounds, device),
            "long": measures.long_text(config, args.length, rounds, device),
            "sample": measures.sampling(config, rounds, device),
            "memory": measures.memory(config, args.length // 4, device),
            "race": race(args.data, args.baseline_steps, rounds, device),
            "pretrained": measures.pretrained(rounds, device),
        }[name]
        for result in results:
            print(f"| {' | '.join(result)} |", flush=True)


if __name__ == "__main__":
    with short_errors():
        bench(ARGS)
