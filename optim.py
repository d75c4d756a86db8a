"""Muon updates the linear layers of the blocks, and AdamW updates every other parameter."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from posenc import Combination, Encoding
from settings import Settings

# A Newton-Schulz step maps each singular value s to a s + b s^3 + c s^5. QUICK holds, step by step, the polynomial
# nearest to 1 on what is left of [0.01, 1], as in Amsel et al. 2025, and ends within 0.3 of 1. On small matrices it
# trains as well as Muon's usual five steps. Large ones have smaller singular values, and keep the five.
QUICK = [(8.0172, -22.941, 16.6113), (3.6119, -2.6521, 0.5123), (2.661, -1.9451, 0.4357)]
USUAL = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalize(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of a batch of wide matrices (N, rows, columns) near 1."""
    small = x.size(1) <= 256
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(dtype)
    for i, (a, b, c) in enumerate(QUICK if small else USUAL):
        gram = x @ x.mT
        if i == 0:  # the Gram matrix's norm is a tighter bound on the largest singular value
            bound = gram.norm(dim=(1, 2), keepdim=True) + 1e-12
            x = x * bound.rsqrt()
            gram = gram / bound
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # this is b G + c G G, for the Gram matrix G
        x = torch.baddbmm(x, polynomial, x, beta=a)  # this is a x + polynomial @ x
    return x


class Muon(torch.optim.Optimizer):
    """Muon is Nesterov momentum whose update is orthogonalised (Jordan et al. 2024).

    torch.optim.Muon takes one matrix at a time, and always works in bfloat16, which many CPUs emulate slowly.
    """

    found_inf: Tensor | None = None  # under float16, 1 skips the update on the device, as it does for fused AdamW

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32  # float16 lacks the range

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)  # matrices of one shape, turned to be wide, are one batch
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[min(weight.shape), max(weight.shape)].append(weight)
            for weights in by_shape.values():
                updates = torch.stack([wide(self.look_ahead(weight, group["momentum"])) for weight in weights])
                updates = orthogonalize(updates, self.dtype)
                decay = group["lr"] * group["weight_decay"]
                if self.found_inf is not None:
                    updates = updates.masked_fill(self.found_inf.bool(), 0)
                    decay = decay * (1 - self.found_inf)
                for weight, update in zip(weights, updates):
                    if group["weight_decay"]:
                        weight.mul_(1 - decay)
                    tallness = max(weight.size(0) / weight.size(1), 1)
                    wide(weight).add_(update, alpha=-group["lr"] * tallness**0.5)

    def look_ahead(self, weight: Tensor, momentum: float) -> Tensor:
        """Update the running mean of the gradient, and return Nesterov's blend of the two."""
        assert weight.grad is not None
        state = self.state[weight]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(weight)
        grad = weight.grad
        if self.found_inf is not None:
            # A skipped update then leaves the momentum as it is.
            grad = torch.where(self.found_inf.bool(), state["momentum"], grad)
        state["momentum"].lerp_(grad, 1 - momentum)
        return grad.lerp(state["momentum"], momentum)


def wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.size(0) > matrix.size(1) else matrix


def make_optimizers(
    model: nn.Module, settings: Settings, dtype: torch.dtype = torch.float32, blocks: nn.Module | None = None
) -> list[torch.optim.Optimizer]:
    """Put each parameter in the first group that claims it. `blocks` names the blocks of a model that is not ours."""
    claimed: set[Tensor] = set()

    def claim(parameters: Iterable[Tensor]) -> list[nn.Parameter]:
        own = [p for p in dict.fromkeys(parameters) if isinstance(p, nn.Parameter) and p not in claimed]
        claimed.update(own)
        return own

    peak = settings.learning_rate
    encodings = [m for m in model.modules() if isinstance(m, Encoding) and not isinstance(m, Combination)]
    positions = [(claim(part.parameters()), settings.embedding_lr_scale * part.lr_scale) for part in encodings]
    embeddings = claim(m.weight for m in model.modules() if isinstance(m, nn.Embedding))
    matrices = claim(m.weight for m in (blocks or model.get_submodule("blocks")).modules() if isinstance(m, nn.Linear))
    rest = claim(model.parameters())  # the head, gains, biases, and whatever else is added to the model
    scaled = [(embeddings, settings.embedding_lr_scale), *positions, (rest, settings.head_lr_scale)]
    groups: list[dict[str, Any]] = [{"params": params, "lr": peak * scale} for params, scale in scaled if params]

    optimizers: list[torch.optim.Optimizer] = []
    if settings.optimizer == "muon":
        optimizers.append(Muon(matrices, peak, settings.momentum, settings.weight_decay, dtype))
    else:
        groups.append({"params": matrices, "lr": peak, "weight_decay": settings.weight_decay})
    betas = (settings.beta1, settings.beta2)
    optimizers.append(torch.optim.AdamW(groups, betas=betas, eps=1e-10, weight_decay=0.0, fused=True))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["peak_lr"] = group["lr"]
    return optimizers
