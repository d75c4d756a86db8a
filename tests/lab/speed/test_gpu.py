"""What must work on a GPU. `bench.py --check` runs these tests on any device, and prints their figures as a table."""

import gc
import os
import shutil
import socket
import subprocess
import sys
import time
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from nanopos.data.files import INSTALLED, ROOT
from nanopos.lab import checkpoint
from nanopos.lab.device import autocast, has_native_bfloat16, peak_flops, using_device
from nanopos.lab.speed.measures import seconds
from nanopos.lab.training.folder import read_metrics
from nanopos.model import CHUNK, GPT, GPTConfig
from nanopos.settings import Settings
from nanopos.train import Loss, train

from nanopos import posenc

pytestmark = pytest.mark.gpu

SHORT = 64
LONG = CHUNK + 37  # two chunks, of a length that suits no kernel's tiles
VERY_LONG = 4 * CHUNK + 64  # where a GPU runs a chunk under a distance bias again in the backward pass
SMALL = GPTConfig(vocab_size=250, block_size=LONG, n_layer=2, n_head=2, n_embd=128)
COMBINATIONS = ("rope+alibi", "rope:window=32/fox")  # these run with grouped-query attention
# The largest errors that pass, as shares of the norm: of the logits, and of any one parameter's gradient.
# Emulated TF32 is off by up to 0.001 and 0.005, and by 0.06 in CoPE's gradients.
TOLERANCES = {torch.float32: (0.004, 0.04), torch.bfloat16: (0.05, 0.2), torch.float16: (0.05, 0.2)}

QUIET = {"log_interval": 1, "eval_tokens": 2048, "wandb": "disabled", "summary": False}
TINY = QUIET | {
    "data": ROOT / "posenc.py",  # a text that every install has
    "tokenizer": "byte",
    "posenc": "rope+t5",
    "n_layer": 2,
    "n_head": 2,
    "block_size": 64,
    "batch_size": 8,
    "gradient_accumulation_steps": 2,
    "max_iters": 10**6,  # so that a run cannot end before it is killed
    "compile": False,
}
LOOPBACK = {"linux": "lo", "darwin": "lo0"}  # the network interface's name
UPDATES = 5  # that are timed; also before a run is broken off, and again after it is resumed
LEAST_FALL = 1.5  # nats, from the first batch's loss to the validation loss
# Of the distance that the weights move after the checkpoint. A GPU adds in no fixed order, and so do several processes.
DRIFT_TOLERANCE = 0.1
TARGET_MFU = 0.4  # with rope
TARGET_SLOWDOWN = 1.2  # of alibi and t5 against rope


@pytest.fixture
def device(tmp_path, monkeypatch):
    """Work in an empty folder, on the device that bench.py names, or else on CUDA."""
    name = os.environ.get("NANOPOS_CHECK_DEVICE", "cuda")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs CUDA")
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()  # the models share their code, and the compiler allows it only a few graphs
    with using_device(name) as device:
        if device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, as in training
            gc.collect()  # earlier tests' models
            torch.cuda.reset_peak_memory_stats()
        yield device


@pytest.fixture
def report(record_property):
    """Record the figures for the table of `bench.py --check`."""

    def report(detail, tokens_per_sec, mfu, verdict="ok"):
        peak_bytes = torch.cuda.max_memory_allocated()  # 0 where no GPU is in use
        record_property("verdict", verdict)
        record_property("tokens_per_sec", f"{tokens_per_sec:,.0f}")
        record_property("mfu", f"{mfu:.1%}" if mfu else "")
        record_property("peak_memory", f"{peak_bytes / 1e6:,.0f} MB" if peak_bytes else "")
        record_property("detail", detail)

    return report


def in_16_bits(device):
    return torch.float16 if device.type == "cuda" and not has_native_bfloat16(device) else torch.bfloat16


@pytest.mark.parametrize("bits", [32, 16], ids=["32 bits", "16 bits"])
@pytest.mark.parametrize("encoding", [*posenc.ENCODINGS, *COMBINATIONS])
def test_encoding(encoding, bits, device, report):
    if (device.type, bits) == ("cpu", 32):
        pytest.skip("the CPU's float32 is the reference")
    config = replace(SMALL, posenc=encoding, n_kv_head=1 if encoding in COMBINATIONS else 2)
    report(*against_the_cpu(device, torch.float32 if bits == 32 else in_16_bits(device), config))


def test_very_long_text(device, report):
    config = replace(SMALL, posenc="t5", block_size=VERY_LONG)
    report(*against_the_cpu(device, in_16_bits(device), config, [SHORT, VERY_LONG]))


def test_compile(device, report):
    """Each compile is slow, so one model takes in a rotation, a trained bias and a general score."""
    if device.type == "mps" or (device.type == "cpu" and not shutil.which("g++")):
        pytest.skip("it needs CUDA, or a CPU with g++")
    length = LONG if device.type == "cuda" else SHORT  # a CPU takes minutes to compile the chunks
    report(*against_the_cpu(device, in_16_bits(device), replace(SMALL, posenc="rope+t5/shaw"), [length], compiled=True))


def test_flex(device, report):
    if device.type != "cuda":
        pytest.skip("it needs CUDA")
    report(*against_the_cpu(device, in_16_bits(device), replace(SMALL, posenc="t5"), [LONG], compiled=True, flex=True))


def test_torchrun(device, report):
    """Several processes go on from the checkpoint of one. On GPUs they compile, as their presets do."""
    if device.type == "mps" or sys.platform not in LOOPBACK:
        pytest.skip("it needs CUDA or a CPU, on Linux or macOS")
    flags = TINY | {"device": str(device), "dtype": "float32", "out_dir": "torchrun"}
    saved = checkpoint.load(train(**flags, stop_at=UPDATES))
    flags["stop_at"] = 2 * UPDATES
    with socket.create_server(("127.0.0.1", 0)) as listener:
        free_port = listener.getsockname()[1]
    processes = min(torch.cuda.device_count() - device.index, 8) if device.type == "cuda" else 2
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
    command += ["--master_addr=127.0.0.1", f"--master_port={free_port}"]
    command += train_script(**flags | {"compile": device.type == "cuda"})
    environment = os.environ | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK[sys.platform])
    with subprocess.Popen(command, env=environment) as process:
        try:
            assert process.wait(timeout=240) == 0
        finally:
            process.terminate()  # torchrun then stops its workers
    drift = drift_from_unbroken(flags, saved)
    assert drift <= DRIFT_TOLERANCE
    report(f"{processes} x {device.type}; drift {drift:.1e} from an unbroken run", *speed_of("torchrun"))


def test_kill_and_resume(device, report):
    flags = TINY | {"device": str(device), "dtype": "float32", "out_dir": "killed", "checkpoint_interval": UPDATES}
    deadline = time.monotonic() + 240
    with subprocess.Popen([sys.executable, *train_script(**flags)]) as process:
        while not os.path.exists("killed/ckpt.pt") and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        process.kill()
    saved = checkpoint.load("killed")
    flags["stop_at"] = saved["iter"] + UPDATES
    train(**flags)
    drift = drift_from_unbroken(flags, saved)
    assert drift <= (0 if device.type == "cpu" else DRIFT_TOLERANCE)
    report(f"killed after update {saved['iter']}; drift {drift:.1e} from an unbroken run", *speed_of("killed"))


def test_training(device, report):
    """A whole run, with its validation, probes and sample."""
    run = train(**TINY | {"device": str(device), "max_iters": 60, "summary": True})
    metrics = read_metrics(run)
    first, last = metrics[0]["train_loss"], metrics[-1]["val_loss"]
    assert last < first - LEAST_FALL
    report(f"the loss went from {first:.2f} to {last:.2f}", *speed_of(run))


@pytest.mark.parametrize("encoding", ["rope", "alibi", "t5"])
def test_gpt2_124m(encoding, device, report):
    """train() raises unless all stays finite. A run that misses its target is slow, and has not failed."""
    if device.type != "cuda":
        pytest.skip("it needs CUDA")
    speed, mfu = gpt2_speed(device, encoding)
    if encoding == "rope":
        report(f"the target is {TARGET_MFU:.0%} MFU", speed, mfu, "slow" if mfu and mfu < TARGET_MFU else "ok")
    else:
        slowdown = gpt2_speed(device, "rope")[0] / speed
        verdict = "ok" if slowdown <= TARGET_SLOWDOWN else "slow"
        report(f"{slowdown:.2f}x RoPE's time; the target is {TARGET_SLOWDOWN}x", speed, mfu, verdict)


@cache
def gpt2_speed(device, encoding):
    # GPT-2's tokenizer would be a download. With eot, these characters make a vocabulary of the same size.
    characters = "".join(map(chr, range(0x20000, 0x20000 + 50256)))
    Path("characters.txt").write_text(characters + characters[::-1], "utf-8")
    flags = QUIET | {"data": "characters.txt", "tokenizer": "char", "compile": True, "device": str(device)}
    run = train("gpt2_124m", **flags, posenc=encoding, max_iters=1 + UPDATES, out_dir=encoding)  # the first compiles
    (run / "ckpt.pt").unlink()  # it takes over a gigabyte
    return speed_of(run)


def against_the_cpu(device, dtype, config, lengths=(SHORT, LONG), compiled=False, flex=False):
    """Compare the logits and the gradients with those of eager float32 on the CPU. Return the errors and the speed."""
    reference = noisy_model(config)
    model = deepcopy(reference).to(device)
    model.use_flex(flex)
    loss = Loss(model, Settings())
    if compiled:
        loss.compile(fullgraph=True, dynamic=False)

    logit_errors = []
    gradient_errors = []
    for length in lengths:
        sequences = 2 if length <= LONG else 1
        torch.manual_seed(length)
        on_cpu = torch.randint(config.vocab_size, (2, sequences, length))  # the inputs and the targets
        inputs, targets = on_cpu.to(device)
        with torch.no_grad():  # as in scoring, which takes other paths than training
            exact_logits = reference.eval()(on_cpu[0])
            with autocast(device, dtype):
                logit_errors.append(relative_error(model.eval()(inputs), exact_logits))
        exact = gradients(Loss(reference, Settings()), torch.float32, *on_cpu)
        found = gradients(loss, dtype, inputs, targets)
        gradient_errors += [(relative_error(found[name], exact[name]), name) for name in exact]

    logit_error = max(logit_errors)
    gradient_error, name = max(gradient_errors)
    logit_tolerance, gradient_tolerance = TOLERANCES[dtype]
    if config.posenc == "cope":  # its gradient jumps where rounding picks another row of its table
        gradient_tolerance *= 2
    assert logit_error <= logit_tolerance, f"the logits are off by {logit_error:.1e}"
    assert gradient_error <= gradient_tolerance, f"the gradient of {name} is off by {gradient_error:.1e}"

    speed = inputs.numel() / seconds(partial(gradients, loss, dtype, inputs, targets), device)
    peak = peak_flops(device, dtype)
    mfu = speed * model.flops_per_token() / peak if peak else None
    return f"error {logit_error:.1e} in logits, {gradient_error:.1e} in gradients", speed, mfu


@torch.no_grad()
def noisy_model(config):
    """With noise on every parameter: a new model's blocks are the identity, so it ignores its attention."""
    torch.manual_seed(0)
    model = GPT(config)
    for parameter in model.blocks.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=parameter.size(-1) ** -0.5)
    for parameter in model.posenc.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model


def gradients(loss, dtype, inputs, targets):
    """By the parameter's name. One that the loss does not reach gets zeros."""
    loss.train().zero_grad()
    with autocast(inputs.device, dtype):
        terms = loss(inputs, targets, None)
    terms["train_loss"].backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in loss.model.named_parameters()}


def relative_error(found, exact):
    """Infinite for a NaN, which would pass any comparison with a limit."""
    error = (found.cpu().float() - exact).norm() / exact.norm().clamp(min=1e-6)
    return error.item() if error.isfinite() else float("inf")


def drift_from_unbroken(flags, saved):
    """The run of `flags` has gone on from `saved`. Compare how it has moved since with one unbroken process."""
    unbroken = train(**flags | {"out_dir": "unbroken"})
    checkpoints = saved, checkpoint.load(flags["out_dir"]), checkpoint.load(unbroken)
    start, found, expected = (torch.cat([x.flatten().float() for x in each["model"].values()]) for each in checkpoints)
    return relative_error(found - start, expected - start)


def train_script(**flags):
    script = ["-m", "nanopos.train"] if INSTALLED else [str(ROOT / "train.py")]
    return script + [f"--{key}={value}" for key, value in flags.items()]


def speed_of(run):
    """Return the tokens a second and the MFU, as the median of the last updates."""
    lines = [line for line in read_metrics(Path(run)) if "tokens_per_sec" in line]
    return sorted((line["tokens_per_sec"], line.get("mfu")) for line in lines[-UPDATES:])[UPDATES // 2]
