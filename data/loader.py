"""The loader draws batches from a corpus. A step's batch depends on the seed and the step alone."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data.corpus import Corpus, HeldOut, Tokens
from data.examples import IGNORE, Window
from data.recall import recall_windows, symbol_ids

Ids = NDArray[np.int64]
MASKED_SHARE = 0.15
LONGEST_RUN = 8192  # validation takes its targets in runs of at most this many
EPOCH_STREAM, SCRAMBLE_STREAM = 1, 2  # in a seed, these keep their random numbers apart from those of a step


def masked_count(length: int) -> int:
    return max(1, round(MASKED_SHARE * length))


def choose_masks(rng: np.random.Generator, count: int, length: int) -> NDArray[np.bool_]:
    """Choose the tokens to mask in (count, length), with the same number in each row."""
    row = np.arange(length) < masked_count(length)
    return rng.permuted(np.tile(row, (count, 1)), axis=1)


def examples(tokens: NDArray[Any], mask_id: int | None, masks: NDArray[np.bool_] | None = None) -> tuple[Ids, Ids]:
    """Return inputs and targets (..., T) for tokens (..., T + 1): the next token, or with a `mask_id` the masked ones.

    The masks are the same at every call unless they are given.
    """
    tokens = tokens.astype(np.int64)
    targets = tokens[..., 1:]
    if mask_id is None:
        return tokens[..., :-1], targets
    if masks is None:
        masks = choose_masks(np.random.default_rng(0), 1, targets.size).reshape(targets.shape)
    masked_inputs = np.where(masks, mask_id, targets)
    masked_targets = np.where(masks, targets, IGNORE)
    return masked_inputs, masked_targets


@lru_cache(maxsize=2)  # a step may straddle two epochs
def epoch_starts(seed: int, epoch: int, n_tokens: int, length: int) -> Ids:
    """Return where an epoch's windows start, shuffled. They share no target, and their edges move with the epoch."""
    rng = np.random.default_rng([seed, epoch, EPOCH_STREAM])
    count = windows_per_epoch(n_tokens, length)
    offset = rng.integers(n_tokens - count * length)
    return offset + length * rng.permutation(count)


def windows_per_epoch(n_tokens: int, length: int) -> int:
    """Count one window fewer than would fit, which leaves room to move the edges."""
    return max(1, (n_tokens - 1) // length - 1)


@dataclass
class Loader:
    corpus: Corpus
    seed: int
    sequences: int  # a step has this many, over all processes
    length: int
    mask_id: int | None = None
    random_positions: int = 0  # above 0, draw each row's position ids from this many (Ruoss et al. 2023)
    recall_steps: int = 0  # above 0, make the recall task for a run of this many steps
    skipped_steps: int = 0  # the run that this one continues has already drawn this many batches
    first_steps: int = 0  # this many steps draw from the corpus's `first` text
    in_epochs: bool = False  # draw every window once before any comes again
    scramble: Callable[[Tokens, np.random.Generator], Tokens] | None = None  # this function reorders each window
    # This holds the number of targets in each step of examples.
    answer_counts: dict[int, int] = field(default_factory=dict)

    def count_targets(self, step: int) -> int:
        """Return the number of targets in a step that has been drawn, over all processes. Call this once for it."""
        if self.corpus.examples:
            return self.answer_counts.pop(step)
        if self.mask_id is None:
            return self.sequences * self.length
        return self.sequences * masked_count(self.length)

    def batch(self, step: int, rows: range) -> tuple[Ids, Ids, Ids | None]:
        """Return the inputs, targets and any position ids of some rows of a step. Each process draws it whole."""
        rng = np.random.default_rng([self.seed, self.skipped_steps + step])
        own_rows = slice(rows.start, rows.stop)
        if self.corpus.examples:
            inputs, targets, *own_pos = self.corpus.examples.draw(rng, self.sequences, self.length)
            self.answer_counts[step] = int((targets != IGNORE).sum())
            pos = own_pos[0] if own_pos else self._draw_positions(rng)
            return inputs[own_rows], targets[own_rows], None if pos is None else pos[own_rows]

        windows = self._draw_windows(rng, step, own_rows)  # (rows, T + 1)
        if self.scramble:
            for i, row in enumerate(rows):
                row_rng = np.random.default_rng([self.seed, self.skipped_steps + step, SCRAMBLE_STREAM, row])
                windows[i] = self.scramble(windows[i], row_rng)

        masks = None
        if self.mask_id is not None:
            masks = choose_masks(rng, self.sequences, self.length)[own_rows]
        inputs, targets = examples(windows, self.mask_id, masks)  # (rows, T) each
        pos = self._draw_positions(rng)
        return inputs, targets, None if pos is None else pos[own_rows]

    def _draw_positions(self, rng: np.random.Generator) -> Ids | None:
        if not self.random_positions:
            return None
        return np.sort([rng.choice(self.random_positions, self.length, replace=False) for _ in range(self.sequences)])

    def _draw_windows(self, rng: np.random.Generator, step: int, own_rows: slice) -> NDArray[Any]:
        if self.recall_steps:
            progress = step / self.recall_steps
            symbols = recall_windows(rng, self.sequences, self.length + 1, progress)
            return symbol_ids(self.corpus.tokenizer)[symbols[own_rows]]
        if self.corpus.first and step < self.first_steps:
            tokens, step_in_text = self.corpus.first.train.tokens, step
        else:
            tokens, step_in_text = self.corpus.train.tokens, step - self.first_steps
        if self.in_epochs:
            starts = self._starts_in_epochs(self.skipped_steps + step_in_text, len(tokens))
        else:
            starts = rng.integers(len(tokens) - self.length, size=self.sequences).tolist()
        return np.stack([tokens[start : start + self.length + 1] for start in starts[own_rows]])

    def _starts_in_epochs(self, step: int, n_tokens: int) -> list[int]:
        starts = []
        for drawn in range(step * self.sequences, (step + 1) * self.sequences):
            epoch, place = divmod(drawn, windows_per_epoch(n_tokens, self.length))
            starts.append(epoch_starts(self.seed, epoch, n_tokens, self.length)[place])
        return starts


def validation_run_length(limit: int) -> int:
    """Choose the length of the runs in which validation takes its targets.

    Short runs cover more of the text, but no window is longer than its run. So there are 32 runs or more where each
    can have 1,024 targets, and at least 8 where each can have 64.
    """
    wanted = max(limit // 32, min(1024, limit // 8), 64)
    power_of_two = 1 << (wanted.bit_length() - 1)  # the usual context lengths divide a power of two
    return min(power_of_two, LONGEST_RUN, limit)


def validation_windows(split: HeldOut, length: int, limit: int, mask_id: int | None) -> list[Window]:
    """Return inputs and targets in disjoint windows of at most `length`, with each target once.

    That is all of the text, or about `limit` targets in runs spread evenly over it. They do not depend on `length`.
    """
    tokens = split.tokens
    target_count = len(tokens) - 1
    if target_count <= limit:
        runs = tokens[None]
    else:
        run_length = validation_run_length(limit)
        run_count = min(round(limit / run_length), target_count // run_length)
        starts = np.linspace(0, target_count - run_length, run_count).astype(int)
        runs = np.stack([tokens[start : start + run_length + 1] for start in starts])
    inputs, targets = examples(runs, mask_id)  # (runs, run length) each

    windows: list[Window] = []
    for run_inputs, run_targets in zip(inputs, targets):
        for start in range(0, len(run_inputs), length):
            window = slice(start, start + length)
            windows.append((run_inputs[window], run_targets[window]))
    return windows


class Batch(NamedTuple):
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T)
    pos: Tensor | None = None  # (B, T), under random_positions, or from a task


def batches(loader: Loader, first_step: int, rows: range, size: int, device: torch.device) -> Iterator[list[Batch]]:
    """Yield this process's `rows` of each step from `first_step` on, in passes of at most `size` rows."""
    if device.type == "cuda":
        steps = fetch_ahead(loader, first_step, rows, device)
    else:
        steps = (fetch(loader, step, rows) for step in itertools.count(first_step))
    for tensors in steps:
        parts = [tensor.to(device, non_blocking=device.type == "cuda").split(size) for tensor in tensors]
        yield [Batch(*part) for part in zip(*parts)]


def fetch(loader: Loader, step: int, rows: range) -> list[Tensor]:
    return [torch.from_numpy(array).contiguous() for array in loader.batch(step, rows) if array is not None]


def fetch_ahead(loader: Loader, first_step: int, rows: range, device: torch.device) -> Iterator[list[Tensor]]:
    """Yield each step's tensors, which a thread reads and pins while the GPU works on the step before."""

    def fetch_pinned(step: int) -> list[Tensor]:
        return [tensor.pin_memory() for tensor in fetch(loader, step, rows)]

    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        ahead = pool.submit(fetch_pinned, first_step)
        for step in itertools.count(first_step + 1):
            ready = ahead.result()
            ahead = pool.submit(fetch_pinned, step)
            yield ready
