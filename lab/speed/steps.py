"""The speed of a training step: against x-transformers, against no encoding, and against a matrix product."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from lab.settings import Settings
from lab.speed.peers import X_TRANSFORMERS, our_optimizers, shared_dtype, training_step, x_transformer
from lab.speed.timing import Result, interleave, ratio
from lab.training.optimizer import optimizers_for
from model import GPT, GPTConfig

TRUNKS = {"the same trunk": True, "its own lighter trunk": False}


def steps(
    config: GPTConfig, settings: Settings, more_encodings: list[str], rounds: int, device: torch.device
) -> Iterator[Result]:
    """On a GPU every model is compiled. On a CPU none is, as in a default run."""
    x, y = torch.randint(config.vocab_size, (2, settings.batch_size, config.block_size), device=device)
    side = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=shared_dtype(device))

    def step(model: nn.Module, **options: bool) -> Callable[[], None]:
        model.to(device)
        if isinstance(model, GPT):
            optimizers = optimizers_for(model, settings, shared_dtype(device))
        else:
            optimizers = our_optimizers(model, settings, shared_dtype(device))
        forward: Callable[..., Tensor] = torch.compile(model) if device.type == "cuda" else model
        return partial(training_step, partial(forward, **options), optimizers, x, y)

    ours = {name: step(GPT(replace(config, posenc=name))) for name in (*X_TRANSFORMERS, *more_encodings)}
    if device.type == "cuda":
        for name in ("alibi", "t5"):
            ours[f"{name} with flex"] = step(GPT(replace(config, posenc=name)), flex=True)
    peers = {}
    for name in X_TRANSFORMERS:
        for trunk, is_same in TRUNKS.items():
            peer_config = replace(config, posenc=name)
            peers[f"{name}, {trunk}, plain"] = step(x_transformer(peer_config, flash=False, same_trunk=is_same))
            if name != "t5":  # its T5 bias has no fused path
                peers[f"{name}, {trunk}, fused"] = step(x_transformer(peer_config, flash=True, same_trunk=is_same))
    with torch._dynamo.config.patch(recompile_limit=64):  # the models share their code
        times = interleave({"product": lambda: matrix @ matrix, **ours, **peers}, rounds, device)

    for trunk in TRUNKS:
        for name in X_TRANSFORMERS:
            peer = min((times[key] for key in peers if key.startswith(f"{name}, {trunk}")), key=median)
            figures = f"{milliseconds(times[name])} against {milliseconds(peer)}"
            measure = f"step, {name}: times faster than x-transformers with {trunk}"
            yield Result(measure, ratio(peer, times[name]), figures)
    for name in ours:
        if name != "none":
            yield Result(f"step, {name}: time over none", ratio(times[name], times["none"]), milliseconds(times[name]))

    product_speeds = [2 * side**3 / seconds for seconds in times["product"]]
    step_flops = GPT(config).flops_per_token() * x.numel()
    for name in ("none", "rope"):
        speeds = [step_flops / seconds for seconds in times[name]]
        figures = f"{median(speeds) / 1e9:,.0f} of {median(product_speeds) / 1e9:,.0f} GFLOP/s"
        yield Result(f"model FLOP/s over a matrix product's, {name}", ratio(speeds, product_speeds, "{:.0%}"), figures)


def milliseconds(times: list[float]) -> str:
    return f"{median(times) * 1e3:.0f} ms"
