"""The race times presets of train.py to nanoGPT's validation loss, against its CPU recipe on transformers' GPT-2."""

import json
import math
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data.errors import notice
from data.loader import Loader, validation_windows
from data.prepare import prepare
from lab.speed.measures import Result, Work, compare, hf_gpt2, seconds, training_step
from lab.training.folder import read_metrics
from lab.workers import Worker
from model import GPTConfig
from train import train

GOAL = 1.89  # the goal is in nats per character
SEEDS = (1, 2, 3)  # the presets were tuned on seed 100
PRESETS = ("race", "race_learned", "race_open", "race_quick")
BATCH_SIZE = 12  # this and the next are those of nanoGPT's recipe
BLOCK_SIZE = 64


def race(data: str, steps: int, rounds: int, device: torch.device) -> Iterator[Result]:
    prepare(data, "char")  # the text is prepared first, so that no contender pays for it
    contenders: dict[str, Work] = {"baseline": partial(nanogpt_recipe, data, steps, device)}
    for preset in PRESETS:
        contenders[preset] = partial(train, preset, data=data, device=str(device), wandb="disabled", summary=False)
    finishes = defaultdict(list)
    for seed in SEEDS[:rounds]:
        for name, contender in contenders.items():
            finishes[name].append(run_alone(name, contender, seed))

    baseline_training, baseline_process, _ = np.transpose(finishes["baseline"])
    for name in contenders:
        training, process, losses = np.transpose(finishes[name])
        figures = f"{training.mean():.1f} s to loss {losses.mean():.3f} ({losses.min():.3f} to {losses.max():.3f})"
        measure = f"{name}: times faster to loss {GOAL}"
        if name == "baseline":
            yield Result(f"nanoGPT's recipe, {steps:,} steps", "", f"{figures}; {process.mean():.1f} s as a process")
        elif losses.mean() > GOAL:
            yield Result(measure, "goal not reached", figures)
        else:
            yield compare(measure, baseline_training, training)._replace(figures=figures)
            yield compare(f"{name}: as whole processes", baseline_process, process)


def run_alone(name: str, contender: Work, seed: int) -> list[float]:
    """Train in a new process. Return the seconds in updates and in the whole process, and the validation loss."""
    with tempfile.TemporaryDirectory() as folder:
        out_dir, log = Path(folder, "run"), Path(folder, "log")
        start = time.perf_counter()
        with closing(Worker(os.environ)) as worker:
            status = worker.run(partial(contender, seed=seed, out_dir=out_dir), log)
        process_seconds = time.perf_counter() - start
        if status:
            raise ChildProcessError(f"a run of the race failed:\n{log.read_text('utf-8', 'replace')}")
        final = read_metrics(out_dir)[-1]
    notice(f"{name}, seed {seed}: {final['val_loss']:.4f} in {final['train_seconds']:.1f} s")
    return [final["train_seconds"], process_seconds, final["val_loss"]]


def nanogpt_learning_rate(step: int, steps: int) -> float:
    """Warm up to 1e-3 over 100 steps, and then follow a cosine down to 1e-4."""
    if step < 100:
        return 1e-3 * (step + 1) / 101
    progress = (step - 100) / max(steps - 100, 1)
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * progress)) / 2


def nanogpt_recipe(data: str, steps: int, device: torch.device, seed: int, out_dir: Path) -> None:
    corpus = prepare(data, "char")
    torch.manual_seed(seed)
    model = hf_gpt2(GPTConfig(vocab_size=corpus.tokenizer.vocab_size, block_size=BLOCK_SIZE)).to(device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    loader = Loader(corpus, seed, BATCH_SIZE, BLOCK_SIZE)
    on_device = partial(torch.tensor, device=device)

    def forward(x: Tensor) -> Tensor:
        return model(x, use_cache=False).logits

    def updates() -> None:
        for step in range(steps):
            for group in optimizer.param_groups:
                group["lr"] = nanogpt_learning_rate(step, steps)
            inputs, targets, _ = loader.batch(step, range(BATCH_SIZE))
            training_step(forward, [optimizer], on_device(inputs), on_device(targets))

    train_seconds = seconds(updates, device)
    nats = 0.0
    with torch.no_grad():
        for inputs, targets in validation_windows(corpus.val, BLOCK_SIZE, len(corpus.val), None):
            [logits] = forward(on_device(inputs[None]))
            nats += F.cross_entropy(logits, on_device(targets), reduction="sum").item()
    out_dir.mkdir()
    final = {"iter": steps, "train_seconds": train_seconds, "val_loss": nats / (len(corpus.val) - 1)}
    (out_dir / "metrics.jsonl").write_text(json.dumps(final) + "\n")
