"""The loss on the validation set, on targets that are the same in every run on one text."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from data.loader import IGNORE, validation_windows
from lab.device import autocast
from lab.inference.scoring import score
from lab.probes.inputs import ProbeInput, supported, usual_lengths
from lab.probes.options import SAMPLES
from lab.probes.recall import copy_gain
from lab.training.experiment import Experiment
from lab.training.processes import World
from model import GPT

COPY_BUDGET = 0.015  # of the training between two validations


@dataclass
class Scores:
    val_loss: float
    val_bpb: float
    copy_gain: float | None  # the probe `recall` at a quarter of the training length, where that applies

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.val_loss)

    def __str__(self) -> str:
        losses = f"{self.val_loss:.4f} nats/token, {self.val_bpb:.4f} bits/byte"
        return losses if self.copy_gain is None else f"{losses}, copy gain {self.copy_gain:z.2f}"


class Validation:
    def __init__(self, model: GPT, experiment: Experiment, world: World, dtype: torch.dtype) -> None:
        settings, corpus = experiment.settings, experiment.corpus
        self.model = model
        self.world = world
        self.dtype = torch.float32 if model.device.type == "cpu" else dtype  # there, exactly as the probes compute
        self.batch_tokens = settings.batch_size * settings.block_size
        L = settings.block_size
        windows = validation_windows(corpus.val, L, settings.eval_tokens, experiment.mask_id, settings.rules)
        self.copy_probe = copy_probe(model, experiment)
        self.own_windows = [windows[i] for i in world.share(len(windows))]

        targets = np.concatenate([y[y != IGNORE] for _, y in windows])
        self.n_targets = len(targets)
        ids, counts = np.unique(targets, return_counts=True)
        self.n_bytes = sum(len(corpus.tokenizer.token_bytes(i)) * n for i, n in zip(ids.tolist(), counts.tolist()))

    def score(self) -> Scores:
        """Every process must call this, and gets the result for all the windows."""
        self.model.eval()
        with autocast(self.model.device, self.dtype):
            losses = score(self.model, self.own_windows, self.batch_tokens)
        gain = copy_gain(self.copy_probe)
        self.model.train()
        nats = self.world.sum(float(sum(window.sum() for window in losses)))
        return Scores(nats / self.n_targets, nats / math.log(2) / max(self.n_bytes, 1), gain)


def copy_probe(model: GPT, experiment: Experiment) -> ProbeInput:
    """The targets of eval.py's defaults, or fewer where validations are so frequent that those would cost too much."""
    settings, corpus = experiment.settings, experiment.corpus
    L = settings.block_size
    documents = corpus.val.documents()
    reach = max(supported(documents, usual_lengths(L), L, settings.rules), default=0)
    passes_trained = 3 * settings.step_sequences * min(settings.eval_interval, settings.max_iters)  # as forward ones
    samples = min(SAMPLES, int(COPY_BUDGET * passes_trained / 2))  # a sample takes two
    synthetic = settings.data == "recall"
    return ProbeInput(
        model,
        corpus.tokenizer,
        documents,
        [L],
        reach,
        samples=max(2, samples),
        synthetic=synthetic,
        rules=settings.rules,
    )
