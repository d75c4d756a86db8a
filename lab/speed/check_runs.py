"""Checks of whole runs of train.py: a short training, a kill and a resume, and torchrun."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lab import checkpoint
from lab.files import INSTALLED, ROOT
from lab.speed.check_steps import peak_memory, reset_peak_memory
from lab.speed.check_worker import Outcome
from lab.training.folder import read_metrics

FLAGS = {
    "data": ROOT / "posenc.py",  # a text that every install has
    "tokenizer": "byte",
    "posenc": "rope+t5",
    "n_layer": 2,
    "n_head": 2,
    "block_size": 64,
    "batch_size": 8,
    "gradient_accumulation_steps": 2,
    "max_iters": 10**6,  # so that a run cannot end before it is killed
    "log_interval": 1,
    "eval_tokens": 2048,
    "compile": "false",
    "wandb": "disabled",
    "summary": False,
}
TRAIN_SCRIPT = ["-m", "nanopos.train"] if INSTALLED else [str(ROOT / "train.py")]
LOOPBACK = {"linux": "lo", "darwin": "lo0"}  # the network interface's name
LEAST_FALL = 1.5  # nats, from the first batch's loss to the validation loss
UPDATES = 5  # before a run is broken off, and again after it is resumed
# Of the distance that the weights move after the checkpoint. A GPU adds in no fixed order, and so do several processes.
DRIFT_TOLERANCE = 0.1


@dataclass
class Runs:
    train: Callable[..., Path]  # bench.py hands it down, since nothing here imports a script
    folder: Path

    def flags(self, name: str, device: torch.device, **more: Any) -> dict[str, Any]:
        return FLAGS | {"out_dir": self.folder / name, "device": str(device)} | more

    def learns(self, device: torch.device) -> Outcome:
        """To the end of a run, with its validation, probes and sample."""
        reset_peak_memory(device)
        run = self.train(**self.flags("whole", device, max_iters=60, summary=True))
        metrics = read_metrics(run)
        first, last = metrics[0]["train_loss"], metrics[-1]["val_loss"]
        detail = f"the loss went from {first:.2f} to {last:.2f}"
        return outcome_of(run, last < first - LEAST_FALL, detail, peak_memory(device))

    def resumes(self, device: torch.device) -> Outcome:
        flags = self.flags("killed", device, dtype="float32", checkpoint_interval=UPDATES)
        process = subprocess.Popen([sys.executable, *arguments(flags)], cwd=self.folder, stdin=subprocess.DEVNULL)
        while not (flags["out_dir"] / "ckpt.pt").exists():
            if process.poll() is not None:
                return Outcome("FAILED", f"train.py ended with status {process.returncode}")
            time.sleep(0.005)
        process.kill()
        process.wait()

        saved = checkpoint.load(flags["out_dir"])
        flags["stop_at"] = saved["iter"] + UPDATES
        reset_peak_memory(device)
        resumed = self.train(**flags)
        unbroken = self.train(**flags | {"out_dir": self.folder / "unbroken"})
        share = drift(saved, resumed, unbroken)
        tolerance = 0 if device.type == "cpu" else DRIFT_TOLERANCE
        detail = f"killed after update {saved['iter']}; drift {share:.1e} from an unbroken run"
        return outcome_of(resumed, share <= tolerance, detail, peak_memory(device))

    def shares(self, device: torch.device) -> Outcome:
        """Under torchrun, from one process's checkpoint. On GPUs it is compiled, as their presets are."""
        if device.type == "mps" or sys.platform not in LOOPBACK:
            return Outcome("skipped", "it needs CUDA or a CPU, on Linux or macOS")
        processes = min(torch.cuda.device_count() - device.index, 8) if device.type == "cuda" else 2
        flags = self.flags("shared", device, dtype="float32")
        shared = self.train(**flags, stop_at=UPDATES)
        saved = checkpoint.load(shared)
        alone = shutil.copytree(shared, self.folder / "alone")
        self.train(**flags | {"out_dir": alone}, stop_at=2 * UPDATES)

        flags |= {"stop_at": 2 * UPDATES, "compile": device.type == "cuda"}
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
        torchrun += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
        environment = os.environ | dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK[sys.platform])
        status = subprocess.call(
            [*torchrun, *arguments(flags)], cwd=self.folder, env=environment, stdin=subprocess.DEVNULL
        )
        if status:
            return Outcome("FAILED", f"torchrun ended with status {status}")
        share = drift(saved, shared, alone)
        detail = f"{processes} x {device.type}; drift {share:.1e} from one process"
        return outcome_of(shared, share <= DRIFT_TOLERANCE, detail, peak_bytes=None)


def arguments(flags: dict[str, Any]) -> list[str]:
    return [*TRAIN_SCRIPT, *(f"--{key}={value}" for key, value in flags.items())]


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def drift(start: checkpoint.Checkpoint, run: Path, reference: Path) -> float:
    """How far a run's weights are from the reference's, over how far those have moved since `start`."""
    found = weights(checkpoint.load(run))
    expected = weights(checkpoint.load(reference))
    return ((found - expected).norm() / (expected - weights(start)).norm()).item()


def weights(saved: checkpoint.Checkpoint) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in saved["model"].values()])


def outcome_of(run: Path, passed: bool, detail: str, peak_bytes: int | None) -> Outcome:
    """With the speed of the run's last update."""
    last = [line for line in read_metrics(run) if "tokens_per_sec" in line][-1]
    return Outcome("ok" if passed else "FAILED", detail, last["tokens_per_sec"], last.get("mfu"), peak_bytes)
