"""The forward pass of training: in the run's precision, compiled where that pays, and shared among the processes."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.nn.parallel import DistributedDataParallel

from data.errors import UserError
from lab.device import autocast, choose_compile
from lab.settings import Settings
from lab.training.batches import Batch
from lab.training.processes import World
from model import GPT


class SummedLoss(nn.Module):
    """The model and its loss as one module, so that they compile as one graph."""

    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, targets: Tensor, pos: Tensor | None, flex: bool) -> Tensor:
        logits = self.model(inputs, pos, flex=flex)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")


class Loss:
    def __init__(self, model: GPT, settings: Settings, world: World, dtype: torch.dtype) -> None:
        self.device = model.device
        self.dtype = dtype
        self.flex = settings.flex
        flops = settings.max_iters * settings.step_tokens * model.flops_per_token()
        compiled, why_not = choose_compile(settings.compile, self.device, flops, settings.max_iters)
        self.is_compiled = compiled
        self.mode = "compiled" if compiled else f"eager ({why_not})"

        head_dim = settings.n_embd // settings.n_head
        flex_works = compiled and self.device.type == "cuda" and head_dim >= 16 and not settings.dropout
        if settings.flex and not flex_works:
            raise UserError("flex=true needs device=cuda, compile=true, dropout=0 and n_embd / n_head of 16 or more.")
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32

        self.module: nn.Module = SummedLoss(model)
        if compiled:
            self.module.compile(fullgraph=True, dynamic=False)
        if world.is_distributed:
            self.module = DistributedDataParallel(self.module, gradient_as_bucket_view=True)

    def __call__(self, batch: Batch) -> Tensor:
        """The sum over the batch's targets."""
        with autocast(self.device, self.dtype), self.compiler_settings():
            return self.module(batch.inputs, batch.targets, batch.pos, self.flex)

    def compiler_settings(self) -> AbstractContextManager[None]:
        """It would assume that backward runs under autocast too, and give float32 attention 16-bit gradients."""
        if not self.is_compiled:
            return nullcontext()
        return functorch_config.patch(backward_pass_autocast="off")

    def syncing_gradients(self, sync: bool) -> AbstractContextManager[None]:
        """The processes need to exchange gradients only in a step's last pass."""
        if isinstance(self.module, DistributedDataParallel) and not sync:
            return self.module.no_sync()
        return nullcontext()
