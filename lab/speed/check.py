"""`bench.py --check`: the paths that are tried on a device, and the table of their verdicts."""

import platform
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import posenc
from lab.device import has_native_bfloat16
from lab.plugins import is_from_a_file
from lab.settings import Settings, read_settings
from lab.speed.check_runs import Runs
from lab.speed.check_steps import against_the_cpu, speed
from lab.speed.check_worker import Outcome, Verdict, Worker
from model import CHUNK

SHORT = 64
LONG = CHUNK + 37  # two chunks, of a length that suits no kernel's tiles
VERY_LONG = 4 * CHUNK + 64  # where a GPU runs a chunk under a distance bias again in the backward pass
SMALL = Settings(n_layer=2, n_head=2, n_embd=128, block_size=LONG, vocab_size=250, batch_size=2, compile="false")
COMBINATIONS = ("rope+alibi", "rope:window=32/fox")  # these run with grouped-query attention

QUICK_LIMIT = 90  # seconds for one check, which may have to start the worker
COMPILE_LIMIT = 300
GPT2_VOCAB_SIZE = 50257  # its tokenizer would be a download
TARGET_MFU = 0.4  # with rope
TARGET_SLOWDOWN = 1.2  # of alibi and t5 against rope


class Row(NamedTuple):
    path: str
    verdict: Verdict
    tokens_per_sec: str
    mfu: str
    peak_memory: str
    seconds: str  # that the check took
    detail: str


def check_device(train: Callable[..., Path], device: torch.device, plugins: Sequence[str]) -> list[Row]:
    """Prints each row as it comes. The plugins must be plugged in."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} ({platform.machine()})"
    print(f"{hardware}, torch {torch.__version__}\n")
    print("| Path | Verdict | Tokens/s | MFU | Peak memory | Seconds | Detail |")
    print("|---|---|--:|--:|--:|--:|---|", flush=True)
    rows = []
    started = previous = time.monotonic()
    with tempfile.TemporaryDirectory() as name, Worker(device, plugins, Path(name)) as worker:
        for path, outcome in outcomes(worker, Runs(train, Path(name))):
            now = time.monotonic()
            row = as_row(path, outcome, now - previous)
            previous = now
            print(f"| {' | '.join(row)} |", flush=True)
            rows.append(row)

    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(row.verdict for row in rows).items())
    print(f"\n{counts}, in {time.monotonic() - started:.0f} s", flush=True)
    if failed := [row.path for row in rows if row.verdict == "FAILED"]:
        raise ChildProcessError(f"these paths failed: {'; '.join(failed)}")
    return rows


def outcomes(worker: Worker, runs: Runs) -> Iterator[tuple[str, Outcome]]:
    on_cuda = worker.device.type == "cuda"
    in_16_bits = replace(SMALL, dtype="float16" if on_cuda and not has_native_bfloat16(worker.device) else "bfloat16")
    if worker.device.type == "cpu":
        yield "every encoding, float32", Outcome("skipped", "the CPU's float32 is the reference")
    else:
        yield from encodings(worker, replace(SMALL, dtype="float32"))
    yield from encodings(worker, in_16_bits)

    # Each compile is slow, so one model takes in a rotation, a trained bias and a decay, and another a general score.
    compiled = replace(in_16_bits, compile="true", posenc="rope+t5/shaw")
    length = LONG if on_cuda else SHORT  # a CPU takes minutes to compile the chunks
    yield "compile", worker.ask(partial(against_the_cpu, compiled, [length]), COMPILE_LIMIT)
    if on_cuda:
        flex = replace(compiled, flex=True, posenc="t5")
        yield "flex", worker.ask(partial(against_the_cpu, flex, [LONG]), COMPILE_LIMIT)
    else:
        yield "flex", Outcome("skipped", "it needs CUDA")

    yield f"torchrun, {'NCCL' if on_cuda else 'gloo'}", worker.ask(runs.shares, COMPILE_LIMIT)
    yield "kill and resume", worker.ask(runs.resumes, QUICK_LIMIT)
    yield "training", worker.ask(runs.learns, QUICK_LIMIT)
    if on_cuda:
        yield from speeds(worker, replace(read_settings(["gpt2_124m"], {}), vocab_size=GPT2_VOCAB_SIZE, compile="true"))
    else:
        yield "gpt2_124m", Outcome("skipped", "it needs CUDA")


def encodings(worker: Worker, settings: Settings) -> Iterator[tuple[str, Outcome]]:
    def compare(changed: Settings) -> Outcome:
        return worker.ask(partial(against_the_cpu, changed, [SHORT, changed.block_size]), QUICK_LIMIT)

    for name, encoding in posenc.ENCODINGS.items():
        if is_from_a_file(encoding):
            outcome = compare(replace(settings, posenc=name))
        else:
            outcome = Outcome("skipped", "checks run in another process, which needs it as a plugin file")
        yield f"{name}, {settings.dtype}", outcome
    for spec in COMBINATIONS:
        yield f"{spec}, {settings.dtype}", compare(replace(settings, posenc=spec, n_kv_head=1))
    very_long = replace(settings, posenc="t5", block_size=VERY_LONG, batch_size=1)
    yield f"t5 on {VERY_LONG:,} tokens, {settings.dtype}", compare(very_long)


def speeds(worker: Worker, settings: Settings) -> Iterator[tuple[str, Outcome]]:
    """A path that works but misses its target is slow, and has not failed."""
    rope = worker.ask(partial(speed, replace(settings, posenc="rope")), COMPILE_LIMIT)
    if rope.mfu:
        rope.verdict = "ok" if rope.mfu >= TARGET_MFU else "slow"
        rope.detail = f"the target is {TARGET_MFU:.0%} MFU"
    elif rope.verdict == "ok":
        rope.detail = "no MFU: this device's peak FLOP/s are not known"
    yield "gpt2_124m, rope", rope

    for name in ("alibi", "t5"):
        outcome = worker.ask(partial(speed, replace(settings, posenc=name)), COMPILE_LIMIT)
        if rope.tokens_per_sec and outcome.tokens_per_sec:
            slowdown = rope.tokens_per_sec / outcome.tokens_per_sec
            outcome.verdict = "ok" if slowdown <= TARGET_SLOWDOWN else "slow"
            outcome.detail = f"{slowdown:.2f}x RoPE's time; the target is {TARGET_SLOWDOWN}x"
        yield f"gpt2_124m, {name}", outcome


def as_row(path: str, outcome: Outcome, seconds: float) -> Row:
    return Row(
        path,
        outcome.verdict,
        tokens_per_sec=f"{outcome.tokens_per_sec:,.0f}" if outcome.tokens_per_sec else "",
        mfu=f"{outcome.mfu:.1%}" if outcome.mfu else "",
        peak_memory=f"{outcome.peak_bytes / 1e6:,.0f} MB" if outcome.peak_bytes else "",
        seconds=f"{seconds:.0f}",
        detail=outcome.detail.replace("|", "\\|")[:200],
    )
