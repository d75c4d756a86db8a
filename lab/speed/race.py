"""The race to nanoGPT's validation loss: its CPU recipe on transformers' GPT-2, against two runs of train.py."""

import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F

from data.corpus import Corpus
from data.loader import Loader, validation_windows
from data.prepare import prepare
from lab import folder
from lab.cli import ROOT, UserError, say
from lab.speed.peers import hf_gpt2, training_step
from lab.speed.timing import Result, ratio, seconds
from model import GPTConfig

GOAL = 1.89  # nats a character
SEEDS = (1, 2, 3)  # the presets were tuned on seed 100


def baseline(corpus: Corpus, seed: int, steps: int, device: torch.device) -> tuple[float, float]:
    """Training seconds and the final loss: AdamW at 1e-3, 100 warm-up steps, then a cosine down to 1e-4."""
    torch.manual_seed(seed)
    model = hf_gpt2(GPTConfig(vocab_size=corpus.tokenizer.vocab_size, block_size=64)).to(device)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer, loader = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True), Loader(corpus, seed, 12, 64)

    def forward(x: torch.Tensor) -> torch.Tensor:
        return model(x, use_cache=False).logits

    def train() -> None:
        for step in range(steps):
            cosine = (1 + math.cos(math.pi * (step - 100) / max(steps - 100, 1))) / 2
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else 1e-4 + 9e-4 * cosine
            x, y = (torch.from_numpy(np.ascontiguousarray(a)).to(device) for a in loader.batch(step, range(12))[:2])
            training_step(forward, [optimizer], x, y)

    time, total = seconds(train, device), 0.0
    with torch.no_grad():
        for window in validation_windows(corpus.val, 64, len(corpus.val), None):
            x, y = (torch.from_numpy(a).to(device) for a in window)
            total += F.cross_entropy(forward(x[None])[0], y, reduction="sum").item()
    return time, total / (len(corpus.val) - 1)


def ours(preset: str, data: str, seed: int, device: torch.device) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--data={data}", f"--seed={seed}", f"--device={device}", f"--out_dir={out}"]
        command = [sys.executable, str(ROOT / "train.py"), preset, *flags, "--wandb=disabled", "--summary=false"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"{preset} failed:\n{done.stderr}")
        last = folder.read_metrics(Path(out))[-1]
    return last["train_seconds"], last["val_loss"]


def race(data: str, steps: int, rounds: int, device: torch.device) -> Iterator[Result]:
    corpus = prepare(data, "char")
    runs: dict[str, list[tuple[float, float]]] = {"baseline": [], "race": [], "race_open": []}
    for seed in SEEDS[:rounds]:
        for name, results in runs.items():
            results.append(
                baseline(corpus, seed, steps, device) if name == "baseline" else ours(name, data, seed, device)
            )
            say(f"{name}, seed {seed}: {results[-1][1]:.4f} in {results[-1][0]:.1f} s")
    for name, results in runs.items():
        times, losses = zip(*results)
        figures = f"{mean(times):.1f} s to loss {mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
        if name == "baseline":
            yield f"nanoGPT's recipe, {steps:,} steps", "", figures
        else:
            faster = (
                ratio([time for time, _ in runs["baseline"]], times) if mean(losses) <= GOAL else "goal not reached"
            )
            yield f"{name}: times faster to loss {GOAL}", faster, figures
