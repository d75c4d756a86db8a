"""The loss of each target in some windows of text, which validation and every probe are made of."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from data.loader import IGNORE, Ids
from data.tokenizer import Tokenizer
from lab.world import World
from model import GPT

Window = tuple[Ids, Ids]  # inputs and targets of one length; targets that are IGNORE are not scored
Floats = NDArray[np.float64]
BATCH_TOKENS = 4096


def mask_id(model: GPT) -> int | None:
    """A masked language model has one id more than its tokenizer."""
    return None if model.config.causal else model.config.vocab_size - 1


def position_ids(model: GPT, length: int) -> torch.Tensor | None:
    """None means consecutive ids. A model trained on random ones is tested on a fixed draw, as in Ruoss et al. 2023."""
    count, limit = max(length, model.config.block_size), model.config.random_positions
    if count >= limit:
        return None
    ids = np.sort(np.random.default_rng(0).choice(limit, count, replace=False))
    return torch.from_numpy(ids[:length]).to(model.embed.weight.device)


@torch.no_grad()
def score(
    model: GPT,
    windows: Sequence[Window],
    batch_tokens: int = BATCH_TOKENS,
    hits: bool = False,
    progress: Callable[[int], object] | None = None,
) -> list[Floats]:
    """For each window, the loss of its scored targets; with `hits`, 1 where the likeliest token is the target."""
    device, by_length = model.embed.weight.device, defaultdict(list)
    for i, (inputs, _) in enumerate(windows):
        by_length[len(inputs)].append(i)
    results = [np.empty(0)] * len(windows)
    for length, indices in by_length.items():
        rows, pos = max(1, batch_tokens // length), position_ids(model, length)
        for batch in (indices[a : a + rows] for a in range(0, len(indices), rows)):
            x, y = (torch.from_numpy(np.stack([windows[i][side] for i in batch])).to(device) for side in (0, 1))
            scored, values = y != IGNORE, []
            step = max(1, 2**22 // model.config.vocab_size)  # all logits at once can outweigh the model
            for hidden, target in zip(model.hidden(x, pos)[scored].split(step), y[scored].split(step)):
                logits = model.logits(hidden).float()
                values.append(
                    logits.argmax(-1) == target if hits else F.cross_entropy(logits, target, reduction="none")
                )
            for i, part in zip(batch, torch.cat(values).cpu().double().split(scored.sum(1).tolist())):
                results[i] = part.numpy()
            if progress:
                progress(x.numel())
    return results


def validate(model: GPT, tokenizer: Tokenizer, windows: list[Window], world: World, tokens: int) -> dict[str, float]:
    """Nats a token and bits a byte, with the windows shared among the processes and scored `tokens` at a time."""
    mine = [windows[i] for i in world.share(len(windows))]
    nats = sum(losses.sum() for losses in score(model.eval(), mine, tokens))
    model.train()
    ids, counts = np.unique(np.concatenate([y[y != IGNORE] for _, y in windows]), return_counts=True)
    n_bytes = sum(len(tokenizer.token_bytes(int(i))) * int(n) for i, n in zip(ids, counts))
    [total] = world.sum(float(nats))
    return {"val_loss": total / int(counts.sum()), "val_bpb": total / math.log(2) / max(n_bytes, 1)}
