"""This module times training, scoring and sampling against other libraries, and compares their memory."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.checkpoint import load_model
from lab.device import autocast, has_native_bfloat16, synchronize
from lab.inference.extend import Extension
from lab.inference.scoring import score
from model import GPT, GPTConfig
from optim import make_optimizers
from sample import Sampler, generate
from settings import Settings

# These helpers time contenders against each other on a noisy machine.

Work = Callable[..., Any]
Rounds = np.ndarray  # one value for each round


class Result(NamedTuple):
    measure: str
    ratio: str  # this is the median, with the lowest and the highest
    figures: str  # these are the measurements behind the ratio


def seconds(work: Work, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def interleave(contenders: Mapping[str, Work], rounds: int, device: torch.device, warm_up: int) -> dict[str, Rounds]:
    """Time each contender once a round, in alternating order, so that a slow spell hits all alike."""
    times = {name: np.zeros(warm_up + rounds) for name in contenders}
    order = list(contenders)
    for turn in range(warm_up + rounds):
        order.reverse()
        for name in order:
            times[name][turn] = seconds(contenders[name], device)
    return {name: values[warm_up:] for name, values in times.items()}


def compare(measure: str, above: Rounds, below: Rounds, unit: str = "s") -> Result:
    """Give the median of the rounds' ratios, with the lowest and the highest."""
    ratios = above / below
    ratio = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
    return Result(measure, ratio, f"{np.median(above):.4g} over {np.median(below):.4g} {unit}")


# These functions build the other libraries' models at a given shape.

X_ENCODINGS = ("none", "sinusoidal", "learned", "rope", "alibi", "t5")  # x-transformers has these too


def x_transformer(config: GPTConfig, flash: bool) -> nn.Module:
    """Build the model of x-transformers that has our architecture, with QK-norm and squared ReLU."""
    from x_transformers import Decoder, TransformerWrapper

    decoder = Decoder(
        dim=config.n_embd,
        depth=config.n_layer,
        heads=config.n_head,
        attn_dim_head=config.shape.head_dim,
        rotary_emb_dim=config.shape.head_dim,
        attn_flash=flash,
        attn_qk_norm=True,
        ff_relu_squared=True,
        ff_no_bias=True,
        rotary_pos_emb=config.posenc == "rope",
        alibi_pos_bias=config.posenc == "alibi",
        rel_pos_bias=config.posenc == "t5",
        verbose=False,
    )
    return TransformerWrapper(
        num_tokens=config.vocab_size,
        max_seq_len=config.block_size,
        attn_layers=decoder,
        use_abs_pos_emb=config.posenc in ("learned", "sinusoidal"),
        scaled_sinu_pos_emb=config.posenc == "sinusoidal",
    )


def hf_gpt2(config: GPTConfig) -> Any:
    """Build transformers' GPT-2 with fused attention, no dropout, and nanoGPT's GELU, which is also its quickest."""
    from transformers import GPT2Config, GPT2LMHeadModel

    theirs = GPT2Config(
        vocab_size=config.vocab_size,
        n_positions=config.block_size,
        n_embd=config.n_embd,
        n_layer=config.n_layer,
        n_head=config.n_head,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=None,
        eos_token_id=None,
        activation_function="gelu",
        attn_implementation="sdpa",
    )
    return GPT2LMHeadModel(theirs)


def hf_llama(config: GPTConfig) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    theirs = LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        num_hidden_layers=config.n_layer,
        num_attention_heads=config.n_head,
        intermediate_size=config.mlp_width * 2 // 3,  # three matrices with as many weights as our two
    )
    return LlamaForCausalLM(theirs)


# These functions time a training step, against x-transformers and against a model with no encoding.


def shared_dtype(device: torch.device) -> torch.dtype:
    """Choose the precision for all contenders. On a CPU it is float32, as the peers are slow there in 16 bits."""
    return torch.bfloat16 if device.type == "cuda" and has_native_bfloat16(device) else torch.float32


def training_step(forward: Work, optimizers: list[torch.optim.Optimizer], x: Tensor, y: Tensor) -> None:
    """Make one update, in the same way for the peers' models and for ours."""
    with autocast(x.device, shared_dtype(x.device)):
        loss = F.cross_entropy(forward(x).flatten(0, 1).float(), y.flatten())
    loss.backward()
    parameters = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    nn.utils.clip_grad_norm_(parameters, 1.0, foreach=x.device.type != "mps")
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def steps(
    config: GPTConfig, settings: Settings, more_encodings: list[str], rounds: int, device: torch.device
) -> Iterator[Result]:
    """Time a training step of each encoding. Every model is compiled on a GPU, and none on a CPU."""
    dtype = shared_dtype(device)
    x, y = torch.randint(config.vocab_size, (2, settings.batch_size, config.block_size), device=device)

    def step(model: Any, flex: bool = False) -> Work:
        if flex:
            model.use_flex(True)
        blocks = model.blocks if isinstance(model, GPT) else model.attn_layers
        optimizers = make_optimizers(model.to(device), settings, dtype, blocks=blocks)
        forward = torch.compile(model) if device.type == "cuda" else model
        return partial(training_step, forward, optimizers, x, y)

    ours = {name: step(GPT(replace(config, posenc=name))) for name in (*X_ENCODINGS, *more_encodings)}
    if device.type == "cuda":
        for name in ("alibi", "t5"):
            ours[f"{name} with flex"] = step(GPT(replace(config, posenc=name)), flex=True)
    peers = {}
    for name, flash in product(X_ENCODINGS, (False, True)):
        if not (flash and name == "t5"):  # its T5 bias has no fused path
            peers[f"{name}, {flash}"] = step(x_transformer(replace(config, posenc=name), flash))
    with torch._dynamo.config.patch(recompile_limit=64):  # the models share their code
        times = interleave(ours | peers, rounds, device, warm_up=2)

    for name in X_ENCODINGS:
        peer = min((times[key] for key in peers if key.startswith(name)), key=np.median)
        yield compare(f"step, {name}: times faster than x-transformers", peer, times[name])
    for name in list(ours)[1:]:
        yield compare(f"step, {name}: time over none", times[name], times["none"])


# These functions time scoring a long text and sampling, and measure the memory of scoring.


def long_text(config: GPTConfig, length: int, rounds: int, device: torch.device) -> Iterator[Result]:
    def scorer(length: int, **changes: Any) -> Work:
        model = GPT(replace(config, **changes)).to(device).eval()
        tokens = np.random.default_rng(0).integers(config.vocab_size, size=length + 1)
        return partial(score, model, [(tokens[:-1], tokens[1:])])

    warm_up = scorer(config.block_size)
    warm_up()
    contenders = {name: scorer(length, posenc=name) for name in ("none", "alibi", "t5")}
    times = interleave(contenders, rounds, device, warm_up=0)
    for name in ("alibi", "t5"):
        yield compare(f"scoring {length:,} tokens, {name}: time over none", times[name], times["none"])

    windowed = partial(scorer, posenc="alibi", window=config.block_size)
    times = interleave({"short": windowed(length // 4), "long": windowed(length)}, rounds, device, warm_up=1)
    measure = f"with a window, {length:,} tokens: time over {length // 4:,} (linear is 4x)"
    yield compare(measure, times["long"], times["short"])


def against_generate(name: str, ours: GPT, peer: Any, rounds: int, device: torch.device) -> Result:
    """Time greedy sampling through each model's cache: 64 tokens after 64, or what fits the training length."""
    count = min(64, ours.config.block_size // 2)
    prompt = torch.randint(ours.config.vocab_size, (1, count), device=device)
    ours.to(device).eval()
    peer.to(device).eval()

    def run_ours() -> None:
        list(generate(ours, prompt[0].tolist(), count, Sampler(temperature=0), Extension()))

    @torch.inference_mode()
    def run_peer() -> None:
        mask = torch.ones_like(prompt)
        peer.generate(
            prompt, attention_mask=mask, do_sample=False, pad_token_id=0, min_new_tokens=count, max_new_tokens=count
        )

    times = interleave({"ours": run_ours, "peer": run_peer}, rounds, device, warm_up=1)
    measure = f"sampling, {name}: times faster than generate"
    return compare(measure, count / times["ours"], count / times["peer"], "tokens/s")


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
    model = x_transformer(config, flash=True) if is_peer else GPT(config)
    model.to(device).eval()
    with torch.no_grad():
        model(torch.zeros(1, config.block_size, dtype=torch.long, device=device))
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # there, ru_maxrss includes the parent's peak
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory(config: GPTConfig, length: int, device: torch.device) -> Iterator[Result]:
    """Compare the peak memory of one forward pass. Each model runs in a new process."""
    config = replace(config, posenc="alibi", block_size=length)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        ours = pool.submit(peak_bytes, config, False, device).result()
        peer = pool.submit(peak_bytes, config, True, device).result()
    measure = f"peak memory at {length:,} tokens, alibi: times less than x-transformers"
    yield Result(measure, f"{peer / ours:.1f}x", f"{ours / 1e6:,.0f} MB against {peer / 1e6:,.0f} MB")
