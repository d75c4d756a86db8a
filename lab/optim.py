"""Muon for the blocks' matrices, AdamW for the rest, and the learning-rate schedule."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lab.settings import Settings
from model import GPT

# A Newton-Schulz step maps each singular value s to a s + b s^3 + c s^5. QUICK holds, step by step, the polynomial
# nearest to 1 on what is left of [0.01, 1], as in Amsel et al. 2025, and ends within 0.3 of 1. On small matrices it
# trains as well as Muon's usual five steps. Large ones have smaller singular values, and keep the five.
QUICK = [(8.0172, -22.941, 16.6113), (3.6119, -2.6521, 0.5123), (2.661, -1.9451, 0.4357)]
USUAL = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalize(x: Tensor) -> Tensor:
    """Bring the singular values of a batch of wide matrices (N, rows, columns) near 1."""
    small = x.size(1) <= 256
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if x.is_cuda and not small and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for i, (a, b, c) in enumerate(QUICK if small else USUAL):
        gram = x @ x.mT
        if i == 0:  # the Gram matrix's norm is a tighter bound on the largest singular value
            bound = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
            x, gram = x * bound.rsqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalised (Jordan et al. 2024).

    torch.optim.Muon works in bfloat16, which a CPU emulates slowly, and on one matrix at a time.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for p in group["params"]:
                if "momentum" not in self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
                update = p.grad.lerp(self.state[p]["momentum"].lerp_(p.grad, 1 - group["momentum"]), group["momentum"])
                by_shape[min(p.shape), max(p.shape)].append((p, update.T if p.size(0) > p.size(1) else update))
            for pairs in by_shape.values():
                for (p, _), update in zip(pairs, orthogonalize(torch.stack([update for _, update in pairs]))):
                    if group["weight_decay"]:
                        p.mul_(1 - group["lr"] * group["weight_decay"])
                    tall = p.size(0) / p.size(1)
                    p.add_(update.T if tall > 1 else update, alpha=-group["lr"] * max(tall, 1) ** 0.5)


def make_optimizers(
    s: Settings, matrices: list[nn.Parameter], scaled: list[tuple[list[nn.Parameter], float]]
) -> list[torch.optim.Optimizer]:
    """`scaled` pairs the other parameters with their rates, as multiples of learning_rate."""
    groups: list[dict[str, Any]] = [{"params": p, "lr": s.learning_rate * scale} for p, scale in scaled if p]
    optimizers: list[torch.optim.Optimizer] = []
    if s.optimizer == "muon":
        optimizers.append(Muon(matrices, s.learning_rate, s.momentum, s.weight_decay))
    else:
        groups.append({"params": matrices, "lr": s.learning_rate, "weight_decay": s.weight_decay})
    optimizers.append(torch.optim.AdamW(groups, betas=(s.beta1, s.beta2), eps=1e-10, weight_decay=0.0, fused=True))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers


def optimizers_for(model: GPT, s: Settings) -> list[torch.optim.Optimizer]:
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = [
        p
        for name, p in model.named_parameters()
        if name.startswith("head.") or (p.ndim == 1 and not name.startswith("posenc."))
    ]
    scaled = [
        (list(model.embed.parameters()), s.embedding_lr_scale),
        (list(model.posenc.parameters()), s.embedding_lr_scale * model.posenc.lr_scale),
        (rest, s.head_lr_scale),
    ]
    return make_optimizers(s, matrices, scaled)


def schedule(step: int, s: Settings) -> float:
    """The share of the peak rate for update `step`, from 0: a rise, a plateau and a linear fall. It is never zero."""
    rise = (step + 1) / (s.warmup_iters + 1)
    fall = (s.max_iters - step) / max(s.decay_share * s.max_iters, 1)
    return min(rise, 1.0, fall)


def set_rates(optimizers: list[torch.optim.Optimizer], share: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * share
