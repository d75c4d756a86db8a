"""Errors, notices and progress bars reach the user through this module."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from tqdm import tqdm


class UserError(Exception):
    """The user's input is wrong. The message says why, and what to do. A script prints it and exits with status 2."""


class NotText(UserError):
    """A file holds no text. In a folder it is left out, and where it is named alone it is refused."""


def notice(message: str) -> None:
    """Print to stderr, above any progress bar."""
    with suppress(OSError):  # a closed terminal must not come between a run and its last checkpoint
        tqdm.write(message, file=sys.stderr)


def progress(description: str, unit: str, total: int | None = None) -> "tqdm[NoReturn]":
    """Return a progress bar that is drawn only on a terminal, and only for work that takes a while."""
    return tqdm(desc=description, unit=unit, total=total, unit_scale=True, delay=1, leave=False, disable=None)


@contextmanager
def no_tqdm_monitor() -> Iterator[None]:
    """Keep tqdm from starting its monitor, a thread that never ends. Even a hidden bar in a library starts it."""
    interval = tqdm.monitor_interval
    tqdm.monitor_interval = 0
    try:
        yield
    finally:
        tqdm.monitor_interval = interval
