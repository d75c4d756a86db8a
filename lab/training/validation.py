"""The loss on the validation set, on targets that are the same in every run on one text."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from data.loader import IGNORE, validation_windows
from lab.device import autocast
from lab.inference.scoring import score
from lab.training.experiment import Experiment
from lab.training.processes import World
from model import GPT


@dataclass
class Scores:
    val_loss: float
    val_bpb: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.val_loss)

    def __str__(self) -> str:
        return f"{self.val_loss:.4f} nats/token, {self.val_bpb:.4f} bits/byte"


class Validation:
    def __init__(self, experiment: Experiment, world: World, dtype: torch.dtype) -> None:
        settings, corpus = experiment.settings, experiment.corpus
        self.world = world
        self.dtype = dtype
        self.batch_tokens = settings.batch_size * settings.block_size
        windows = validation_windows(corpus.val, settings.block_size, settings.eval_tokens, experiment.mask_id)
        self.own_windows = [windows[i] for i in world.share(len(windows))]

        targets = np.concatenate([y[y != IGNORE] for _, y in windows])
        self.n_targets = len(targets)
        ids, counts = np.unique(targets, return_counts=True)
        self.n_bytes = sum(len(corpus.tokenizer.token_bytes(i)) * n for i, n in zip(ids.tolist(), counts.tolist()))

    def score(self, model: GPT) -> Scores:
        """Every process must call this, and gets the result for all the windows."""
        model.eval()
        with autocast(model.device, self.dtype):
            losses = score(model, self.own_windows, self.batch_tokens)
        model.train()
        nats = self.world.sum(float(sum(window.sum() for window in losses)))
        return Scores(nats / self.n_targets, nats / math.log(2) / max(self.n_bytes, 1))
