"""Whether the hidden states hold the absolute position: the probe `decode`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from data.loader import examples
from lab.probes.rows import Row
from lab.probes.subject import Draw, Subject, longest
from lab.scoring import mask_id, position_ids

CLASSES = 128  # positions to tell apart, spread evenly over a longer window


@torch.no_grad()
def hidden_states(s: Subject, inputs: Tensor, slots: Tensor) -> list[Tensor]:
    """(windows, slots, C) for the embeddings, and after each block."""
    layers: list[list[Tensor]] = [[] for _ in range(len(s.model.blocks) + 1)]
    hooks = [
        block.register_forward_pre_hook(lambda _, args, kept=kept: kept.append(args[0][:, slots].cpu()))
        for block, kept in zip(s.model.blocks, layers)
    ]
    try:
        for batch in inputs.split(max(1, s.batch_tokens // inputs.size(1))):
            last = s.model.hidden(batch.to(s.model.embed.weight.device), position_ids(s.model, batch.size(1)))
            layers[-1].append(last[:, slots].cpu())
            if s.progress:
                s.progress(batch.numel())
    finally:
        for hook in hooks:
            hook.remove()
    return [torch.cat(parts) for parts in layers]


def read_out(fit: Tensor, test: Tensor) -> Tensor:
    """Linear discriminant analysis, which has no settings to tune: (N, P, C) twice -> a class for each test state.

    The guess is the median of the posterior, since that minimises the absolute error.
    """
    centre, scale = fit.mean((0, 1)), fit.std((0, 1)) + 1e-9
    fit, test = (fit - centre) / scale, (test - centre) / scale
    means = fit.mean(0)
    spread = (fit - means).flatten(0, 1)
    weights = torch.linalg.solve(spread.T @ spread / len(spread) + 1e-3 * torch.eye(fit.size(-1)), means.T)  # (C, P)
    posterior = (test @ weights - (means * weights.T).sum(1) / 2).softmax(-1)
    return (posterior.cumsum(-1) < 0.5).sum(-1)


def decode(s: Subject) -> Iterator[Row]:
    """The mean error in tokens at each layer. It is fitted on the first half of the text, and tested on the second."""
    size = min(s.block_size, longest(s.documents))
    draw = s.draw(16 * s.samples, size, size + 1)
    half = len(draw.spans) // 2
    if half < 2:
        yield Row("decode", "readout", 0, note="the text holds fewer than four windows")
        return
    test = Draw(draw.spans[half:], draw.documents[half:])
    slots = torch.linspace(0, size - 1, min(size, CLASSES)).round().long()
    inputs = torch.from_numpy(examples(np.stack(draw.spans), mask_id(s.model))[0])
    chance = float((slots - slots.median()).abs().double().mean())  # of always guessing the middle
    for layer, states in enumerate(hidden_states(s, inputs, slots)):
        guesses = slots[read_out(states[:half].double(), states[half:].double())]
        yield test.row("decode", "readout", layer, list((guesses - slots).abs().double().numpy()), "tokens")
        yield Row("decode", "chance", layer, chance, unit="tokens", targets=test.hash)
