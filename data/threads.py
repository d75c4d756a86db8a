"""How many threads to use, and how to leave none behind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


def usable_cores() -> int:
    """The cores that this process may run on. Under Slurm or taskset, that is fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def no_tqdm_monitor() -> Iterator[None]:
    """The first progress bar, even a hidden one inside a library, would start a thread that never ends."""
    interval = tqdm.monitor_interval
    tqdm.monitor_interval = 0
    try:
        yield
    finally:
        tqdm.monitor_interval = interval
