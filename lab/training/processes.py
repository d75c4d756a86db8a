"""The processes of one run: one, or many under torchrun."""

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
    """torchrun's store, under a prefix that is new for this attempt.

    The store outlives a restart, so the new workers would read the dead ones' addresses and hang. Nodes count
    restarts differently, so rank 0 makes up the prefix, and leaves it under each worker's own random name.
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


class World:
    def __init__(self, device: torch.device) -> None:
        self.is_distributed = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        self.rank = int(os.environ["RANK"]) if self.is_distributed else 0
        self.size = int(os.environ["WORLD_SIZE"]) if self.is_distributed else 1
        self.is_main = self.rank == 0
        if self.is_distributed and device.type == "mps":
            raise UserError("torchrun does not work with device mps. Run one process, or use --device=cpu.")
        if self.is_distributed:
            # Gradients go by NCCL. Small CPU tensors go by gloo, so that agreeing on them never stalls a GPU.
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=fresh_store(), rank=self.rank, world_size=self.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_distributed:
            dist.destroy_process_group()

    def notice(self, message: str) -> None:
        """Once, not once a process."""
        if self.is_main:
            notice(message)

    def share(self, count: int) -> range:
        """This process's part of `count` items."""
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
        box: list[Any] = [None]
        if self.is_main:
            try:
                box[0] = make()
            except (UserError, EncodingError, OSError) as error:
                box[0] = error
        if self.is_distributed:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        if isinstance(box[0], Exception):
            raise box[0]
        return box[0]
