"""A run has one process, or under torchrun many. `World` lets them agree on values."""

import os
import secrets
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from data.errors import UserError, notice
from posenc import EncodingError

T = TypeVar("T")


def fresh_store() -> Any:
    """Return torchrun's key-value store, under a prefix that is new for this attempt.

    The store outlives a restart, so the new workers would read the dead ones' addresses and hang. Nodes count restarts
    differently, so rank 0 makes up the prefix, and leaves it under each worker's own random name.
    """
    store, rank, size = next(rendezvous("env://"))
    name = secrets.token_hex(8)
    prefix = name
    store.set(f"worker/{rank}", name)
    if rank > 0:
        prefix = store.get(name).decode()
        store.add(f"{prefix}/joined", 1)
    while rank == 0 and store.add(f"{prefix}/joined", 0) < size - 1:
        for other in range(1, size):
            store.set(store.get(f"worker/{other}").decode(), prefix)
        time.sleep(0.05)
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def connect(backend: str, rank: int, size: int) -> None:
    store = fresh_store()
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "not set")
        raise UserError(
            "gloo cannot connect the processes. On each node, set GLOO_SOCKET_IFNAME to the network interface that "
            f"reaches the others, such as eth0 (`ip address` lists them). Here it is {interface}. "
            f"gloo says: {str(error).splitlines()[0]}"
        ) from None


class World:
    left_open = False  # it is True if an earlier run in this process has failed and left its process group behind

    def __init__(self, device: torch.device) -> None:
        self.is_distributed = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        self.rank = int(os.environ["RANK"]) if self.is_distributed else 0
        self.size = int(os.environ["WORLD_SIZE"]) if self.is_distributed else 1
        self.is_main = self.rank == 0
        if self.is_distributed and device.type == "mps":
            raise UserError("torchrun does not work with device mps. Run one process, or use --device=cpu.")
        if self.is_distributed:
            if World.left_open and dist.is_initialized():  # the caller has caught the error, and is trying again
                dist.destroy_process_group()
            World.left_open = False
            # Gradients go by NCCL. Small CPU tensors go by gloo, so that agreeing on them never stalls a GPU.
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            connect(backend, self.rank, self.size)
        # NCCL's own timeout frees the GPUs ten minutes after a rank hangs. gloo's 30 must cover preparing the text.
        self.gpus = dist.new_group(backend="nccl") if self.is_distributed and device.type == "cuda" else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not self.is_distributed:
            return
        # gloo's threads need the GIL to free a finished exchange's tensors, and torch has no call that waits for that.
        # One that is still at it when Python exits aborts the process.
        time.sleep(0.25)
        if failure:
            # Closing may wait for the other processes, which may be waiting for this one, and the error would never
            # be printed. torchrun stops them when this one exits.
            World.left_open = True
        else:
            dist.destroy_process_group()

    def notice(self, message: str) -> None:
        """Print a notice from rank 0 alone."""
        if self.is_main:
            notice(message)

    def share(self, count: int) -> range:
        """Return this process's part of `count` items."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        if self.is_distributed:
            dist.all_reduce(total)
        return total.item()

    def any(self, value: object) -> bool:
        return self.sum(bool(value)) > 0

    def all_equal(self, value: object) -> bool:
        on_main = self.from_main(lambda: value)
        return not self.any(value != on_main)

    def from_main(self, make: Callable[[], T]) -> T:
        """Call `make` on rank 0, and give every process its result or its refusal. Nodes need no shared disk."""
        message: list[Any] = [None]
        if self.is_main:
            try:
                message = [make()]
            except (UserError, EncodingError, OSError) as error:
                message = [error]
        if self.is_distributed:
            dist.broadcast_object_list(message, device=torch.device("cpu"))
        if isinstance(message[0], Exception):
            raise message[0]
        return message[0]
