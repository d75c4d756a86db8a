"""Signals that wait for a good moment."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Send the signals that ask a program to stop to `handler`, for a while. Only the main thread gets any."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS if in_main_thread}
    try:
        yield
    finally:
        for number, old_handler in before.items():
            signal.signal(number, old_handler)


@dataclass
class Signals:
    received: int = 0  # the number of the latest


@contextmanager
def deferred_signals() -> Iterator[Signals]:
    """Ctrl-C and SIGTERM only leave a mark, so that no step or save is cut in half."""
    signals = Signals()

    def mark(number: int, frame: FrameType | None) -> None:
        signals.received = number

    with handling_signals(mark):
        yield signals
