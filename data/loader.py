"""Tokens in, batches out. A step's batch depends on the seed and the step alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.corpus import Corpus, Split
from data.recall import recall_windows, symbol_ids

Ids = NDArray[np.int64]
IGNORE = -100  # a target that is not scored
MASKED_SHARE = 0.15
BLOCK = 8192  # validation takes its targets in runs of this many


def masked_count(length: int) -> int:
    return max(1, round(MASKED_SHARE * length))


def choose_masks(rng: np.random.Generator, count: int, length: int) -> NDArray[np.bool_]:
    """(count, length), with the same number masked in each row."""
    return rng.permuted(np.tile(np.arange(length) < masked_count(length), (count, 1)), axis=1)


def examples(tokens: NDArray[Any], mask_id: int | None, masks: NDArray[np.bool_] | None = None) -> tuple[Ids, Ids]:
    """Inputs and targets (..., T) for tokens (..., T + 1): next-token prediction, or with a `mask_id` filling in.

    The masks are the same at every call unless they are given.
    """
    tokens = tokens.astype(np.int64)
    inputs, targets = tokens[..., :-1], tokens[..., 1:]
    if mask_id is None:
        return inputs, targets
    if masks is None:
        masks = choose_masks(np.random.default_rng(0), 1, targets.size).reshape(targets.shape)
    return np.where(masks, mask_id, targets), np.where(masks, targets, IGNORE)


@dataclass
class Loader:
    corpus: Corpus
    seed: int
    sequences: int  # in one step, over all processes
    length: int
    mask_id: int | None = None
    random_positions: int = 0
    recall_steps: int = 0  # above 0, make the recall task for a run of this many steps

    @property
    def targets_per_step(self) -> int:
        return self.sequences * (self.length if self.mask_id is None else masked_count(self.length))

    def batch(self, step: int, rows: range) -> tuple[Ids, Ids, Ids | None]:
        """Inputs, targets and any position ids for some rows of a step. Every process draws the whole step."""
        rng, part = np.random.default_rng([self.seed, step]), slice(rows.start, rows.stop)
        if self.recall_steps:
            symbols = symbol_ids(self.corpus.tokenizer)
            windows = symbols[recall_windows(rng, self.sequences, self.length + 1, step / self.recall_steps)[part]]
        else:
            tokens = self.corpus.train.tokens
            starts = rng.integers(len(tokens) - self.length, size=self.sequences)[part]
            windows = np.stack([tokens[start : start + self.length + 1] for start in starts])
        masks = None if self.mask_id is None else choose_masks(rng, self.sequences, self.length)[part]
        pos = None
        if self.random_positions:  # Ruoss et al. 2023
            draws = [rng.choice(self.random_positions, self.length, replace=False) for _ in range(self.sequences)]
            pos = np.sort(draws[part])
        return *examples(windows, self.mask_id, masks), pos


def validation_windows(split: Split, length: int, limit: int, mask_id: int | None) -> list[tuple[Ids, Ids]]:
    """Inputs and targets in disjoint windows of at most `length`, each target once.

    That is all of the split, or `limit` targets in runs spread evenly over it. They do not depend on `length`.
    """
    tokens = split.tokens
    if len(tokens) - 1 <= limit:
        inputs, targets = examples(tokens[None], mask_id)
    else:
        run = min(BLOCK, limit)
        starts = np.linspace(0, len(tokens) - 1 - run, limit // run).astype(int)
        inputs, targets = examples(np.stack([tokens[start : start + run + 1] for start in starts]), mask_id)
    return [(x[a : a + length], y[a : a + length]) for x, y in zip(inputs, targets) for a in range(0, len(x), length)]
