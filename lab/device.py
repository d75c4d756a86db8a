"""This module makes the choices that depend on the machine: the device, the precision and whether to compile."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel

from data.errors import UserError, notice

DEVICES = ("cpu", "cuda", "mps")
# On an H100 torch would prefer cuDNN's attention, which `make test-cuda` cannot test.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Logits agree within this share of the largest. Other kernels move ours by 3e-7, and Pythia-14M's by 2e-5.
ROUNDING = 1e-4

# Dense 16-bit FLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}


def keep_freed_memory() -> None:
    """Stop glibc from returning large freed blocks to the system, which would cost page faults at every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-3, 32 << 20)  # this raises M_MMAP_THRESHOLD to its maximum
        libc.mallopt(-1, 512 << 20)  # this raises M_TRIM_THRESHOLD


def nvidia_gpus() -> list[str]:
    """Return the names of the GPUs that the driver lists, even if torch cannot use them."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, errors="replace", timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return []
    return re.findall(r"^GPU \d+: (.+) \(UUID", listing.stdout, re.MULTILINE)


@cache  # the warning is printed only once
def warn_of_unusable_gpu() -> None:
    """Warn if the machine has a GPU that torch cannot use, since the run would silently be far slower."""
    is_hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden_on_purpose or os.environ.get("LOCAL_RANK", "0") != "0":
        return
    gpus = nvidia_gpus()
    if not gpus:
        return
    if torch.version.cuda:
        reason = f"is built for CUDA {torch.version.cuda}, and the driver may be too old for that"
    else:
        reason = "is built without CUDA"
    notice(
        f"\nWARNING: RUNNING ON THE CPU. This machine has a GPU ({gpus[0]}) that torch cannot use.\n"
        f"torch {torch.__version__} {reason}.\n"
        "Install a build for the CUDA version that nvidia-smi shows: https://pytorch.org/get-started/locally/\n"
        "If you want the CPU, give --device=cpu.\n"
    )


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        if torch.cuda.is_available():
            name = "cuda"
        elif torch.backends.mps.is_available():
            name = "mps"
        else:
            name = "cpu"
            warn_of_unusable_gpu()
    kind, _, index = name.partition(":")
    if kind not in DEVICES or not (index or "0").isdecimal():
        raise UserError(f"device is auto, cpu, cuda, cuda:N or mps, not {name!r}.")
    if kind == "cuda":
        gpu = int(os.environ.get("LOCAL_RANK", 0)) + int(index or 0)
        if gpu >= torch.cuda.device_count():
            raise UserError(
                f"device cuda:{gpu} is needed, and there are {torch.cuda.device_count()} GPUs. "
                "Start fewer processes, or use --device=cpu."
            )
        refuse_missing_kernels(gpu)
        return torch.device("cuda", gpu)
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("device mps is not available on this machine. Use --device=cpu.")
    if kind == "mps" and torch.__version__ < "2.13":  # pytorch's issues 181133 and 195910
        raise UserError(f"torch {torch.__version__} gives wrong attention on mps. Install 2.13, or use --device=cpu.")
    return torch.device(kind)


def refuse_missing_kernels(gpu: int) -> None:
    """Refuse a GPU for which torch has no kernels. sm_80 runs on 8.0 to 8.9, and compute_80 on later cards too."""
    major, minor = torch.cuda.get_device_capability(gpu)
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))  # a build for ROCm lists none
    earlier = [(kind, int(number) // 10) for kind, number in builds if int(number) <= 10 * major + minor]
    if builds and not any(kind == "compute" or built == major for kind, built in earlier):
        raise UserError(
            f"torch {torch.__version__} has no kernels for this GPU ({torch.cuda.get_device_name(gpu)}, capability "
            f"{major}.{minor}). Install a build that has, from https://pytorch.org/get-started/, or use --device=cpu."
        )


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Give torch the settings that it has in a new process, and afterwards restore the caller's."""
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(without_tf32())
        if torch.get_default_device().type != "cpu":  # a device context slows every call to torch
            stack.enter_context(torch.device("cpu"))
        for kind in DEVICES:
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, False)
        # Inside another autocast block, even a disabled one, ours would keep stale 16-bit copies of the weights.
        while torch.autocast_decrement_nesting() >= 0:
            stack.callback(torch.autocast_increment_nesting)
        torch.autocast_increment_nesting()
        yield


@contextmanager
def using_device(name: str) -> Iterator[torch.device]:
    """Work on the device. The caller gets torch back as it was: its random state, current GPU and precision."""
    device = choose_device(name)
    with torch_defaults(), ExitStack() as stack:
        # The compiler would assume that backward runs under autocast too, and give float32 attention 16-bit gradients.
        stack.enter_context(functorch_config.patch(backward_pass_autocast="off"))
        stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(sdpa_kernel(ATTENTION_KERNELS))
        else:
            keep_freed_memory()
        yield device


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32 and the CPU's autocast, whatever the caller or a run has chosen."""
    with without_tf32(), torch.autocast("cpu", enabled=False):
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Multiply matrices in full float32. torch has an older and a newer setting for this, and both are put back."""
    with ExitStack() as stack:
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"  # torch refuses to read the older setting while the newer one is TF32
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def has_native_bfloat16(device: torch.device) -> bool:
    """Return True if the device computes in bfloat16. Others emulate it, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def choose_dtype(name: str, device: torch.device, stored: Mapping[str, Any] | None = None) -> torch.dtype:
    """Choose the precision. Under `auto` a stored run keeps its own, which in early versions was float32 on a CPU."""
    if name == "auto" and stored:
        name = stored.get("precision") or stored.get("settings", stored)["dtype"]
        if name == "auto" and device.type != "cuda":
            return torch.float32
    if name != "auto":
        return getattr(torch, name)
    if has_native_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def choose_compile(choice: str, device: torch.device, flops: float, steps: int) -> tuple[bool, str]:
    """Return whether to compile a run of this size, and the reason if not."""
    if choice == "false":
        return False, "compile=false"
    compiler = os.environ.get("CXX", "cl" if sys.platform == "win32" else "g++")
    pays = {"cuda": steps >= 2000, "cpu": flops >= 2e14}  # compiling takes about a minute, and gains little on a CPU
    if device.type == "cpu" and not shutil.which(compiler):
        problem = "no C++ compiler"
    elif choice == "auto" and not pays.get(device.type):
        return False, "compiling would not pay in this run"
    else:
        problem = try_compiler(device)
    if problem and choice == "true":
        raise UserError(f"cannot compile here: {problem}. Use --compile=false.")
    return not problem, problem


def try_compiler(device: torch.device) -> str:
    """Compile a tiny function, and return the error if that fails. A broken toolchain shows only at the first call."""
    try:
        torch.compile(torch.sin, fullgraph=True)(torch.ones(4, device=device))
    except Exception as error:
        return f"the compiler fails: {str(error).strip().splitlines()[0]}"
    return ""


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype == torch.float32:
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for key, peak in PEAK_FLOPS.items() if re.search(rf"{key}(?!\d)", name)), None)


@contextmanager
def out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        signs = ("out of memory", "can't allocate memory", "bad_alloc", "size calculation overflowed")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise UserError(f"out of memory. {advice}") from None
        raise
