"""The probe `decode` measures whether the hidden states hold the absolute position."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

import probes
from lab.adapter import require_our_model
from lab.inference.scoring import position_ids
from lab.probes.inputs import ProbeInput, Spans, longest
from lab.probes.rows import Row

CLASSES = 128  # at most this many positions are told apart, spread evenly over the window


@probes.register("decode", title="Error of a linear probe for position", x_name="layer")
def decode(probe: ProbeInput) -> Iterator[Row]:
    """Fit a linear probe for position on half of the text, and yield its mean error on the other half, by layer."""
    require_our_model(probe.model, "decode")
    size = min(probe.window, longest(probe.documents))
    spans = probe.spans(16 * probe.samples, size, apart=size + 1)
    half = len(spans) // 2
    if half < 2:
        yield Row("decode", "readout", 0, note="the text holds fewer than four windows")
        return
    tested = Spans(spans.tokens[half:], spans.documents[half:])
    slots = torch.linspace(0, size - 1, min(size, CLASSES)).round().long()
    chance = float((slots - slots.median()).abs().double().mean())  # this is the error of always guessing the middle
    for layer, states in enumerate(hidden_states(probe, spans.inputs(probe.model), slots)):
        guesses = slots[read_out(states[:half].double(), states[half:].double())]
        errors = (guesses - slots).abs().double().numpy()
        yield tested.row("decode", "readout", layer, list(errors), "tokens")
        yield Row("decode", "chance", layer, chance, unit="tokens", targets=tested.hash)


@torch.no_grad()
def hidden_states(probe: ProbeInput, inputs: Tensor, slots: Tensor) -> list[Tensor]:
    """Return the states (windows, slots, C) of the embeddings, and those after each block."""
    model = probe.model
    states = []  # it gets every layer of one batch, and then those of the next

    def keep_input(block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        states.append(arguments[0][:, slots].cpu())

    with ExitStack() as hooks:
        for block in set(model.blocks):
            hooks.enter_context(block.register_forward_pre_hook(keep_input))
        for batch in inputs.split(max(1, probe.batch_tokens // inputs.size(1))):
            output = model.hidden(batch, position_ids(model, batch.size(1)))
            states.append(output[:, slots].cpu())
    n_layers = len(model.blocks) + 1
    return [torch.cat(states[layer::n_layers]) for layer in range(n_layers)]


def read_out(fit: Tensor, test: Tensor) -> Tensor:
    """Fit linear discriminant analysis to states (N, positions, C), and return the position of each test state.

    The guess is the median of the posterior, since that minimises the absolute error.
    """
    centre = fit.mean((0, 1))
    scale = fit.std((0, 1)) + 1e-9
    fit = (fit - centre) / scale
    test = (test - centre) / scale
    means = fit.mean(0)  # (P, C)
    spread = (fit - means).flatten(0, 1)
    covariance = spread.T @ spread / len(spread) + 1e-3 * torch.eye(fit.size(-1))
    weights = torch.linalg.solve(covariance, means.T)  # (C, P)
    posterior = (test @ weights - (means * weights.T).sum(1) / 2).softmax(-1)
    return (posterior.cumsum(-1) < 0.5).sum(-1)
