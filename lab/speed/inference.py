"""The speed of scoring a long text and of sampling, and the memory of scoring."""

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

from lab.checkpoint import load_model
from lab.inference.extend import Extension
from lab.inference.generate import Sampler, generate
from lab.inference.scoring import score
from lab.speed.peers import hf_gpt2, hf_llama, x_transformer
from lab.speed.timing import Result, interleave, ratio
from model import GPT, GPTConfig


def scorer(config: GPTConfig, length: int, device: torch.device) -> Callable[[], object]:
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=length + 1)
    return partial(score, GPT(config).to(device).eval(), [(tokens[:-1], tokens[1:])])


def long_text(config: GPTConfig, length: int, rounds: int, device: torch.device) -> Iterator[Result]:
    warm_up = scorer(config, config.block_size, device)
    warm_up()
    contenders = {name: scorer(replace(config, posenc=name), length, device) for name in ("none", "alibi", "t5")}
    times = interleave(contenders, rounds, device, warm_up=0)
    for name in ("alibi", "t5"):
        figures = f"{median(times[name]):.1f} s against {median(times['none']):.1f} s"
        yield Result(f"scoring {length:,} tokens, {name}: time over none", ratio(times[name], times["none"]), figures)

    windowed = replace(config, posenc="alibi", window=config.block_size)
    contenders = {"short": scorer(windowed, length // 4, device), "long": scorer(windowed, length, device)}
    times = interleave(contenders, rounds, device, warm_up=1)
    measure = f"with a window, {length:,} tokens: time over {length // 4:,} (linear is 4x)"
    figures = f"{median(times['long']):.2f} s against {median(times['short']):.2f} s"
    yield Result(measure, ratio(times["long"], times["short"]), figures)


def against_generate(name: str, ours: GPT, peer: Any, rounds: int, device: torch.device) -> Result:
    """Greedy, through each one's cache: 64 tokens after 64, or what fits the training length."""
    count = min(64, ours.config.block_size // 2)
    prompt = torch.randint(ours.config.vocab_size, (1, count), device=device)
    ours.to(device).eval()
    peer.to(device).eval()

    def run_ours() -> None:
        list(generate(ours, prompt[0].tolist(), count, Sampler(temperature=0), torch.Generator(), Extension()))

    @torch.inference_mode()
    def run_peer() -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        peer.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, pad_token_id=0, **lengths)

    times = interleave({"ours": run_ours, "peer": run_peer}, rounds, device, warm_up=1)
    figures = f"{count / median(times['ours']):,.0f} against {count / median(times['peer']):,.0f} tokens/s"
    return Result(f"sampling, {name}: times faster than generate", ratio(times["peer"], times["ours"]), figures)


def sampling(config: GPTConfig, rounds: int, device: torch.device) -> Iterator[Result]:
    learned = GPT(replace(config, posenc="learned"))
    yield against_generate("learned against GPT-2", learned, hf_gpt2(config), rounds, device)
    rope = GPT(replace(config, posenc="rope"))
    yield against_generate("rope against Llama", rope, hf_llama(config), rounds, device)


def pretrained(rounds: int, device: torch.device) -> Iterator[Result]:
    from transformers import AutoModelForCausalLM

    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM-135M"):
        ours, _ = load_model(f"hf:{name}")
        peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        yield against_generate(name, ours, peer, rounds, device)


def peak_bytes(config: GPTConfig, is_peer: bool, device: torch.device) -> float:
    model = x_transformer(config, flash=True, same_trunk=True) if is_peer else GPT(config)
    model.to(device).eval()
    with torch.no_grad():
        model(torch.zeros(1, config.block_size, dtype=torch.long, device=device))
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # where ru_maxrss is inherited from the parent
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory(config: GPTConfig, length: int, device: torch.device) -> Iterator[Result]:
    """Each model runs in a fresh process."""
    config = replace(config, posenc="alibi", block_size=length)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        ours = pool.submit(peak_bytes, config, False, device).result()
        peer = pool.submit(peak_bytes, config, True, device).result()
    measure = f"peak memory at {length:,} tokens, alibi: times less than x-transformers"
    yield Result(measure, f"{peer / ours:.1f}x", f"{ours / 1e6:,.0f} MB against {peer / 1e6:,.0f} MB")
