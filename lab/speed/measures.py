"""The speed of a training step, of scoring a long text and of sampling, and the memory of scoring."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import nn

from lab.checkpoint import load_model
from lab.device import choose_dtype
from lab.extend import Extension
from lab.generate import Sampler, generate
from lab.optim import optimizers_for
from lab.scoring import score
from lab.settings import Settings
from lab.speed.peers import X_TRANSFORMERS, hf_gpt2, our_optimizers, training_step, x_transformer
from lab.speed.timing import Result, interleave, ratio
from model import GPT, GPTConfig


def steps(config: GPTConfig, s: Settings, rounds: int, device: torch.device) -> Iterator[Result]:
    """On a GPU every model is compiled. On a CPU none is, as in a default run."""
    x, y = torch.randint(config.vocab_size, (2, s.batch_size, config.block_size), device=device)
    a = torch.randn(*(2048 if device.type == "cpu" else 8192,) * 2, device=device, dtype=choose_dtype("auto", device))

    def step(model: nn.Module) -> Callable[[], None]:
        model.to(device)
        optimizers = optimizers_for(model, s) if isinstance(model, GPT) else our_optimizers(model, s)
        return partial(training_step, torch.compile(model) if device.type == "cuda" else model, optimizers, x, y)

    ours = {name: GPT(replace(config, posenc=name)) for name in X_TRANSFORMERS}
    if device.type == "cuda":
        torch._dynamo.config.recompile_limit = 64  # the models share their code
        for name in ("alibi", "t5"):
            ours[f"{name} with flex"] = GPT(replace(config, posenc=name))
            ours[f"{name} with flex"].flex = True
    contenders: dict[Any, Callable[[], object]] = {"product": lambda: a @ a}
    for name, model in ours.items():
        contenders[name] = step(model)
        for same in (True, False) if name in X_TRANSFORMERS else ():
            for flash in (False,) if name == "t5" else (True, False):  # its T5 bias has no fused path
                contenders[name, same, flash] = step(x_transformer(model.config, flash, same))
    times = interleave(contenders, rounds, device)

    for same, trunk in ((True, "the same trunk"), (False, "its own lighter trunk")):
        for name in X_TRANSFORMERS:
            peer = min((times[key] for key in times if key[:2] == (name, same)), key=median)
            figures = f"{median(times[name]) * 1e3:.0f} ms against {median(peer) * 1e3:.0f} ms"
            yield f"step, {name}: times faster than x-transformers with {trunk}", ratio(peer, times[name]), figures
    for name in list(ours)[1:]:
        yield f"step, {name}: time over none", ratio(times[name], times["none"]), f"{median(times[name]) * 1e3:.0f} ms"
    product = [2 * len(a) ** 3 / t for t in times["product"]]
    for name in ("none", "rope"):
        rates = [ours[name].flops_per_token() * x.numel() / t for t in times[name]]
        figures = f"{median(rates) / 1e9:,.0f} of {median(product) / 1e9:,.0f} GFLOP/s"
        yield f"model FLOP/s over a matrix product's, {name}", ratio(rates, product, "{:.0%}"), figures


def scorer(config: GPTConfig, length: int, device: torch.device) -> Callable[[], object]:
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=length + 1)
    return partial(score, GPT(config).to(device).eval(), [(tokens[:-1], tokens[1:])])


def long_text(config: GPTConfig, length: int, rounds: int, device: torch.device) -> Iterator[Result]:
    scorer(config, config.block_size, device)()
    contenders = {name: scorer(replace(config, posenc=name), length, device) for name in ("none", "alibi", "t5")}
    times = interleave(contenders, rounds, device, warm_up=0)
    for name in ("alibi", "t5"):
        figures = f"{median(times[name]):.1f} s against {median(times['none']):.1f} s"
        yield f"scoring {length:,} tokens, {name}: time over none", ratio(times[name], times["none"]), figures
    windowed = replace(config, posenc="alibi", window=config.block_size)
    by_size = interleave({n: scorer(windowed, n, device) for n in (length // 4, length)}, rounds, device, warm_up=1)
    short, long = by_size.values()
    figures = f"{median(long):.2f} s against {median(short):.2f} s"
    yield f"with a window, {length:,} tokens: time over {length // 4:,} (linear is 4x)", ratio(long, short), figures


def against_generate(name: str, ours: GPT, peer: Any, rounds: int, device: torch.device) -> Result:
    """Greedy, through each one's cache: 64 tokens after 64, or what fits the training length."""
    count = min(64, ours.config.block_size // 2)
    prompt = torch.randint(ours.config.vocab_size, (1, count), device=device)
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    ours, peer = ours.to(device).eval(), peer.to(device).eval()
    contenders = {
        "ours": lambda: list(generate(ours, prompt[0].tolist(), count, Sampler(0), torch.Generator(), Extension())),
        "peer": lambda: torch.inference_mode()(peer.generate)(
            prompt, attention_mask=torch.ones_like(prompt), **options
        ),
    }
    times = interleave(contenders, rounds, device, warm_up=1)
    figures = f"{count / median(times['ours']):,.0f} against {count / median(times['peer']):,.0f} tokens/s"
    return f"sampling, {name}: times faster than generate", ratio(times["peer"], times["ours"]), figures


def sampling(config: GPTConfig, rounds: int, device: torch.device) -> Iterator[Result]:
    from transformers import LlamaConfig, LlamaForCausalLM

    yield against_generate(
        "learned against GPT-2", GPT(replace(config, posenc="learned")), hf_gpt2(config), rounds, device
    )
    size = {"hidden_size": config.n_embd, "num_hidden_layers": config.n_layer, "num_attention_heads": config.n_head}
    llama = LlamaConfig(
        vocab_size=config.vocab_size, intermediate_size=config.mlp_width * 2 // 3, **size
    )  # as many weights
    yield against_generate(
        "rope against Llama", GPT(replace(config, posenc="rope")), LlamaForCausalLM(llama), rounds, device
    )


def pretrained(rounds: int, device: torch.device) -> Iterator[Result]:
    from transformers import AutoModelForCausalLM

    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM-135M"):
        peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        yield against_generate(name, load_model(f"hf:{name}")[0], peer, rounds, device)


def peak_bytes(config: GPTConfig, peer: bool, device: torch.device) -> float:
    model = x_transformer(config, True, True) if peer else GPT(config)
    with torch.no_grad():
        model.to(device).eval()(torch.zeros(1, config.block_size, dtype=torch.long, device=device))
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # where ru_maxrss is inherited from the parent
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory(config: GPTConfig, length: int, device: torch.device) -> Iterator[Result]:
    config = replace(config, posenc="alibi", block_size=length)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        ours, peer = (pool.submit(peak_bytes, config, peer, device).result() for peer in (False, True))
    figures = f"{ours / 1e6:,.0f} MB against {peer / 1e6:,.0f} MB"
    yield f"peak memory at {length:,} tokens, alibi: times less than x-transformers", f"{peer / ours:.1f}x", figures
