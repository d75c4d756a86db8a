"""The scaffold helps a short run learn to copy. It is the same for every encoding, and is gone by the end.

Copying needs a head that looks one token back, and a later head that matches on what that one found. Neither pays until
the other exists, so a short run finds neither. The scaffold starts both: by initial weights that hold nothing about
position, and by giving the first head the previous token's value, less and less. After that, each encoding must find
the previous token by its own means.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.errors import UserError, notice
from lab.checkpoint import Checkpoint
from model import GPT
from settings import Settings

HELD = 3 / 7  # the share of the scaffold's updates before it starts to fade


def check_scaffold(settings: Settings) -> None:
    obstacles = {
        "it takes two layers to copy, and n_layer is 1": settings.n_layer < 2,
        "it teaches a model to continue a text, which objective=mlm does not": settings.objective != "causal",
        "it sets initial weights, which init_from supplies": settings.inherits,
    }
    for obstacle, applies in obstacles.items():
        if settings.scaffold and applies:
            raise UserError(f"scaffold does not apply: {obstacle}. Add --scaffold=0.")


@torch.no_grad()
def wire_for_copying(model: GPT, seed: int) -> None:
    """Set the weights of head 0 in the first two layers, so that they copy. They are alike for every encoding."""
    C, D = model.config.n_embd, model.config.shape.head_dim
    generator = torch.Generator().manual_seed(seed)
    token, previous, copied = (nn.init.orthogonal_(torch.empty(D, C), generator=generator) for _ in range(3))
    first: Any = model.blocks[0].attn
    second: Any = model.blocks[1].attn
    # The first head reads a token, and writes it down as the previous one.
    first.v.weight[:D] = token
    first.out.weight[:, :D] = previous.T
    # The second looks for the place where the current token was the previous one, and copies what stands there.
    second.q.weight[:D] = token
    second.k.weight[:D] = previous
    second.v.weight[:D] = copied
    second.out.weight[:, :D] = copied.T
    assert model.head is not None
    model.head.weight.copy_(0.3 * model.embed.weight / C**0.5)  # the copy then raises that token's logit


class Scaffold:
    """The scaffold blends the previous token's value into the output of the first layer's head 0, in training alone."""

    def __init__(self, model: GPT, settings: Settings) -> None:
        self.end = settings.scaffold * settings.max_iters
        self.head_dim = model.config.shape.head_dim
        self.weight = torch.zeros((), device=model.device)  # it is a tensor, so that a compiled graph follows it
        self.values: list[Tensor] = []  # one hook leaves the values here for the other
        if self.end:
            attention: Any = model.blocks[0].attn
            attention.v.register_forward_hook(self.keep_values)
            attention.out.register_forward_pre_hook(self.blend)

    def fade(self, step: int) -> None:
        """Set the blend's weight for this update. It holds at 1, and then falls linearly to 0."""
        if self.end:
            falling = (self.end - step) / ((1 - HELD) * self.end)
            self.weight.fill_(min(1.0, max(0.0, falling)))

    def keep_values(self, v: nn.Module, inputs: tuple[Tensor], values: Tensor) -> None:
        if v.training:
            self.values.append(values[..., : self.head_dim])

    def blend(self, out: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        [heads] = inputs  # (B, T, C)
        if not out.training:
            return heads
        previous = F.pad(self.values.pop(), (0, 0, 1, -1))  # each position gets the value of the one before
        own, others = heads[..., : self.head_dim], heads[..., self.head_dim :]
        return torch.cat((own + self.weight * (previous - own), others), -1)


def warn_of_scaffold(saved: Checkpoint) -> None:
    settings = Settings.from_stored(saved.get("settings", {}))
    if saved["iter"] < settings.scaffold * settings.max_iters:
        notice("warning: this run was paused while it still relied on its scaffold, and it is scored without it")
