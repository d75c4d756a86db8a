"""The race to nanoGPT's validation loss: its CPU recipe on transformers' GPT-2, against two runs of train.py."""

import io
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data.corpus import Corpus
from data.errors import notice
from data.loader import Ids, Loader, validation_windows
from data.prepare import prepare
from lab.speed.peers import hf_gpt2, training_step
from lab.speed.timing import Result, ratio, seconds
from lab.training.folder import read_metrics
from model import GPTConfig

GOAL = 1.89  # nats a character
SEEDS = (1, 2, 3)  # the presets were tuned on seed 100
PRESETS = ("race", "race_open")
BATCH_SIZE = 12  # of nanoGPT's recipe
BLOCK_SIZE = 64


class Finish(NamedTuple):
    seconds: float  # of training
    loss: float  # on the validation set


def race(train: Callable[..., Path], data: str, steps: int, rounds: int, device: torch.device) -> Iterator[Result]:
    corpus = prepare(data, "char")
    finishes: dict[str, list[Finish]] = {name: [] for name in ("baseline", *PRESETS)}
    for seed in SEEDS[:rounds]:
        for name in finishes:
            if name == "baseline":
                finish = nanogpt_recipe(corpus, seed, steps, device)
            else:
                finish = our_preset(train, name, data, seed, device)
            finishes[name].append(finish)
            notice(f"{name}, seed {seed}: {finish.loss:.4f} in {finish.seconds:.1f} s")

    baseline_times = [finish.seconds for finish in finishes["baseline"]]
    for name, own in finishes.items():
        times, losses = zip(*own)
        figures = f"{mean(times):.1f} s to loss {mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
        if name == "baseline":
            yield Result(f"nanoGPT's recipe, {steps:,} steps", "", figures)
        else:
            faster = ratio(baseline_times, times) if mean(losses) <= GOAL else "goal not reached"
            yield Result(f"{name}: times faster to loss {GOAL}", faster, figures)


def our_preset(train: Callable[..., Path], preset: str, data: str, seed: int, device: torch.device) -> Finish:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        train(preset, data=data, seed=seed, device=str(device), out_dir=folder, wandb="disabled", summary=False)
        final = read_metrics(Path(folder))[-1]
    return Finish(final["train_seconds"], final["val_loss"])


def nanogpt_learning_rate(step: int, steps: int) -> float:
    """100 steps of warm-up to 1e-3, then a cosine down to 1e-4."""
    if step < 100:
        return 1e-3 * (step + 1) / 101
    progress = (step - 100) / max(steps - 100, 1)
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * progress)) / 2


def nanogpt_recipe(corpus: Corpus, seed: int, steps: int, device: torch.device) -> Finish:
    torch.manual_seed(seed)
    model = hf_gpt2(GPTConfig(vocab_size=corpus.tokenizer.vocab_size, block_size=BLOCK_SIZE)).to(device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    loader = Loader(corpus, seed, BATCH_SIZE, BLOCK_SIZE)

    def on_device(ids: Ids) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(ids)).to(device)

    def forward(x: Tensor) -> Tensor:
        return model(x, use_cache=False).logits

    def train() -> None:
        for step in range(steps):
            for group in optimizer.param_groups:
                group["lr"] = nanogpt_learning_rate(step, steps)
            inputs, targets, _ = loader.batch(step, range(BATCH_SIZE))
            training_step(forward, [optimizer], on_device(inputs), on_device(targets))

    training_seconds = seconds(train, device)
    nats = 0.0
    with torch.no_grad():
        for inputs, targets in validation_windows(corpus.val, BLOCK_SIZE, len(corpus.val), None):
            [logits] = forward(on_device(inputs[None]))
            nats += F.cross_entropy(logits, on_device(targets), reduction="sum").item()
    return Finish(training_seconds, nats / (len(corpus.val) - 1))
