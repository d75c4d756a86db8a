"""The processes of one run: one, or many under torchrun."""

import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from data.errors import DataError
from lab.cli import UserError
from posenc import EncodingError

T = TypeVar("T")


def fresh_store() -> Any:
    """torchrun's store, under a prefix that is new for this attempt.

    The store outlives a restart, so the new workers would read the dead ones' addresses and hang. Nodes count
    restarts differently, so rank 0 makes up the prefix, and leaves it under each worker's own random name.
    """
    store, rank, size = next(rendezvous("env://"))
    prefix = name = secrets.token_hex(8)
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
        self.distributed = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        self.rank, self.size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if self.distributed else (0, 1)
        self.main, self.signal = self.rank == 0, 0
        if self.distributed and device.type == "mps":
            raise UserError("torchrun does not work with device mps. Run one process, or use --device=cpu.")
        if self.distributed:
            # Gradients go by NCCL. Small CPU tensors go by gloo, so that agreeing on them never stalls a GPU.
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=fresh_store(), rank=self.rank, world_size=self.size)

    def __enter__(self) -> "World":
        return self

    def __exit__(self, *_: object) -> None:
        if self.distributed:
            dist.destroy_process_group()

    def share(self, count: int) -> range:
        """This process's part of `count` items."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, *values: float) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64)
        if self.distributed:
            dist.all_reduce(total)
        return total.tolist()

    def from_main(self, make: Callable[[], T]) -> T:
        """Call `make` on rank 0, and give every process its result or its refusal. Nodes need no shared disk."""
        box: list[Any] = [None]
        if self.main:
            try:
                box[0] = make()
            except (UserError, DataError, EncodingError, OSError) as error:
                box[0] = error
        if self.distributed:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        if isinstance(box[0], Exception):
            raise box[0]
        return box[0]

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM only leave a mark, so that no step or save is cut in half."""

        def mark(number: int, _: object) -> None:
            self.signal = number

        before = {number: signal.signal(number, mark) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def interrupted(self) -> bool:
        """Whether any process got a signal: they must all stop after the same step."""
        return self.sum(self.signal)[0] > 0
