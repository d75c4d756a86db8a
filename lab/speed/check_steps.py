"""Checks of single training steps on random tokens: their values against the CPU's, and their speed."""

import gc
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from lab.device import autocast, choose_compile, choose_dtype, peak_flops
from lab.settings import Settings
from lab.speed.check_worker import Outcome
from lab.speed.timing import seconds
from lab.training.batches import Batch
from lab.training.experiment import model_config
from lab.training.loss import Loss
from lab.training.optimizer import Optimizer
from lab.training.processes import World
from model import GPT

# The largest errors that pass, as shares of the norm: of the logits, and of any one parameter's gradient.
TOLERANCES = {torch.float32: (0.001, 0.01), torch.bfloat16: (0.05, 0.2), torch.float16: (0.05, 0.2)}
CPU = torch.device("cpu")


def against_the_cpu(settings: Settings, lengths: Sequence[int], device: torch.device) -> Outcome:
    """The logits and the gradients at each length, against those of eager float32 on the CPU."""
    if settings.compile == "true" and device.type != "cuda":
        can_compile, why_not = choose_compile("auto", device, flops=float("inf"), steps=settings.max_iters)
        if not can_compile:
            return Outcome("skipped", why_not)
    reference = noisy_model(settings)
    model = deepcopy(reference).to(device)
    exact_loss = loss_of(reference, replace(settings, dtype="float32", compile="false", flex=False))
    loss = loss_of(model, settings)
    torch.set_float32_matmul_precision("highest")  # Loss has chosen TF32, whose rounding would hide small faults

    logit_errors = []
    gradient_errors = []
    for length in lengths:
        on_cpu = random_batch(settings, length, CPU)
        batch = random_batch(settings, length, device)
        with torch.no_grad():  # as in scoring, which takes other paths than training
            exact_logits = reference.eval()(on_cpu.inputs)
            with autocast(device, loss.dtype):
                logits = model.eval()(batch.inputs)
        logit_errors.append(relative_error(logits, exact_logits))
        exact = gradients(reference, exact_loss, on_cpu)
        found = gradients(model, loss, batch)
        gradient_errors += [(relative_error(found[name], exact[name]), name) for name in exact]

    logit_error = max(logit_errors)
    gradient_error, name = max(gradient_errors)
    logit_tolerance, gradient_tolerance = TOLERANCES[loss.dtype]
    if settings.posenc == "cope":  # its gradient jumps where rounding picks another row of its table
        gradient_tolerance *= 2
    errors = f"error {logit_error:.1e} in logits, {gradient_error:.1e} in gradients"
    if logit_error > logit_tolerance or gradient_error > gradient_tolerance:
        return Outcome("FAILED", f"{errors} ({name}); the limits are {logit_tolerance} and {gradient_tolerance}")
    return replace(time_steps(model, loss, settings, batch, steps=1 if device == CPU else 5), detail=errors)


def speed(settings: Settings, device: torch.device) -> Outcome:
    model = new_model(settings).to(device)
    batch = random_batch(settings, settings.block_size, device)
    return time_steps(model, loss_of(model, settings), settings, batch, steps=5)


def time_steps(model: GPT, loss: Loss, settings: Settings, batch: Batch, steps: int) -> Outcome:
    """Updates as train.py makes them, all on one batch."""
    device = model.device
    optimizer = Optimizer(model, settings, loss.dtype)
    step_tokens = settings.gradient_accumulation_steps * batch.targets.numel()

    def step() -> None:
        for _ in range(settings.gradient_accumulation_steps):
            optimizer.backward(loss(batch) / step_tokens)
        optimizer.step(learning_rate_share=0.01)

    step()  # which compiles, and makes the optimizer's state
    reset_peak_memory(device)
    tokens_per_sec = step_tokens / median(seconds(step, device) for _ in range(steps))
    if not optimizer.is_finite():
        return Outcome("FAILED", "a gradient or a weight is not finite")
    peak = peak_flops(device, loss.dtype)
    mfu = tokens_per_sec * model.flops_per_token() / peak if peak else None
    return Outcome("ok", "", tokens_per_sec, mfu, peak_memory(device))


def new_model(settings: Settings) -> GPT:
    torch.manual_seed(settings.seed)
    return GPT(replace(model_config(settings, None), vocab_size=settings.vocab_size))


@torch.no_grad()
def noisy_model(settings: Settings) -> GPT:
    """With noise on every parameter: a new model's blocks are the identity, so it ignores its attention."""
    model = new_model(settings)
    for parameter in model.blocks.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=parameter.size(-1) ** -0.5)
    for parameter in model.posenc.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def loss_of(model: GPT, settings: Settings) -> Loss:
    if settings.compile == "true":
        torch.compiler.reset()  # the models share their code, and the compiler allows it only a few graphs
    return Loss(model, settings, World(model.device), choose_dtype(settings.dtype, model.device))


def random_batch(settings: Settings, length: int, device: torch.device) -> Batch:
    """The same on every device."""
    generator = torch.Generator().manual_seed(length)
    inputs, targets = torch.randint(settings.vocab_size, (2, settings.batch_size, length), generator=generator)
    return Batch(inputs.to(device), targets.to(device))


def gradients(model: GPT, loss: Loss, batch: Batch) -> dict[str, Tensor]:
    """By the parameter's name. One that the loss does not reach gets zeros."""
    model.train()
    loss(batch).backward()
    found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
    model.zero_grad()
    return found


def relative_error(found: Tensor, exact: Tensor) -> float:
    """Infinite for a NaN, which would pass any comparison with a limit."""
    error = (found.cpu().float() - exact).norm() / exact.norm().clamp(min=1e-6)
    return error.item() if error.isfinite() else float("inf")


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()  # earlier checks' models
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int | None:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
