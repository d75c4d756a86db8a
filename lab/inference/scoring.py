"""This module computes the loss of each target in some windows of text, for validation and for every probe."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from data.errors import UserError
from data.examples import IGNORE, Window
from lab.device import ROUNDING, full_precision
from model import GPT

Floats = NDArray[np.float64]
BATCH_TOKENS = 4096
LARGEST_LOGIT = 1e15


def mask_id(model: GPT) -> int | None:
    """Return the id of the mask token, which is a masked model's last id, or None for a causal model."""
    return None if model.config.causal else model.config.vocab_size - 1


def position_ids(model: GPT, length: int) -> torch.Tensor | None:
    """Return the position ids to test the model on, or None for consecutive ones.

    A model that was trained on random ids gets one fixed draw of them, as in Ruoss et al. 2023.
    """
    count = max(length, model.config.block_size)
    limit = model.config.random_positions
    if count >= limit:
        return None
    ids = np.sort(np.random.default_rng(0).choice(limit, count, replace=False))
    return torch.from_numpy(ids[:length]).to(model.device)


def consecutive_ids_note(model: GPT, length: int) -> str:
    """Return a note if the model was trained on random position ids, and that many tokens leave no room for gaps."""
    limit = model.config.random_positions
    if model.config.block_size < limit <= length:
        return f"from {limit:,} tokens on the position ids are consecutive, and the model was trained on random ones"
    return ""


def refuse_unknown_ids(model: GPT, largest: int) -> None:
    if largest >= model.config.vocab_size:
        raise UserError(
            f"the text has the token {largest}, which the tokenizer knows and the model does not: its embedding table "
            f"ends at {model.config.vocab_size - 1}. Remove that token, or use the tokenizer that it was trained with."
        )


@torch.no_grad()
def refuse_broken_weights(model: GPT) -> None:
    logits = model(torch.arange(2, device=model.device)[None] % model.config.vocab_size)
    if not logits.abs().max() < LARGEST_LOGIT:  # this catches NaN too
        raise UserError("this model's logits are huge or not finite: its training diverged, or its file is damaged.")


@torch.no_grad()
def has_shortcuts(model: GPT) -> bool:
    """Return True if `hidden`, `logits` and the cache give what `forward` does. The model must be in eval mode.

    They may not after an edit to `forward`, or with a layer that mixes tokens outside attention. Scoring and sampling
    then call `forward` on the whole context.
    """
    tokens = torch.arange(min(8, model.config.block_size), device=model.device)[None] % model.config.vocab_size
    with full_precision(), suppress(Exception):  # a user's hook may fail unless it gets every token
        whole = model(tokens)
        endings = [model.hidden(tokens, last=1)]
        if model.config.causal:
            cache = model.new_cache()
            model.hidden(tokens[:, :-1], cache=cache)
            endings.append(model.hidden(tokens[:, -1:], cache=cache))
        error = (model.logits(torch.cat(endings)) - whole[:, -1:]).abs().max()
        return torch.equal(whole, model.logits(model.hidden(tokens))) and bool(error <= ROUNDING * whole.abs().max())
    return False


@torch.no_grad()
def score(
    model: GPT,
    windows: Sequence[Window],
    batch_tokens: int = BATCH_TOKENS,
    accuracy: bool = False,
    progress: Callable[[int], object] | None = None,
    shortcuts: bool = True,
) -> list[Floats]:
    """Return the losses of each window's targets. With `accuracy`, return 1 for each that is the likeliest token."""
    by_length = defaultdict(list)
    for i, window in enumerate(windows):
        by_length[len(window[0]), len(window)].append(i)  # those with position ids of their own go together
    results = [np.empty(0)] * len(windows)
    for (length, _), indices in by_length.items():
        batch_size = max(1, batch_tokens // length)
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            values = score_batch(model, [windows[i] for i in batch], accuracy, shortcuts)
            for i, window_values in zip(batch, values):
                results[i] = window_values
            if progress:
                progress(len(batch) * length)
    return results


def score_batch(model: GPT, windows: Sequence[Window], accuracy: bool, shortcuts: bool) -> list[Floats]:
    inputs, targets, *own_pos = (np.stack(side) for side in zip(*windows))
    refuse_unknown_ids(model, max(inputs.max(), targets.max()))
    x = torch.from_numpy(inputs).to(model.device)
    y = torch.from_numpy(targets)  # a mask made on the host never stalls a GPU
    if own_pos:
        outputs = model(x, torch.from_numpy(own_pos[0]).to(model.device))
        shortcuts = False
    elif shortcuts:
        first_scored = int((targets != IGNORE).any(0).argmax())  # the tokens before it need no output
        y = y[:, first_scored:]
        outputs = model.hidden(x, position_ids(model, x.size(1)), last=y.size(1))
    else:
        outputs = model(x, position_ids(model, x.size(1)))
    scored = y != IGNORE
    at_once = max(1, 2**22 // model.config.vocab_size)  # all logits at once can outweigh the model
    states, wanted = outputs[scored], y[scored].to(model.device)
    values = torch.empty(len(wanted), device=model.device)  # small new tensors would keep the logits' memory from reuse
    for start in range(0, len(wanted), at_once):
        part = slice(start, start + at_once)
        logits = (model.logits(states[part]) if shortcuts else states[part]).float()
        if accuracy:
            values[part] = logits.argmax(-1) == wanted[part]
        else:
            values[part] = F.cross_entropy(logits, wanted[part], reduction="none")
    by_window = values.cpu().double().split(scored.sum(1).tolist())
    return [part.numpy() for part in by_window]
