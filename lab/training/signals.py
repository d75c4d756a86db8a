"""Signals that wait for a good moment."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def is_ignored(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Send the signals that ask a program to stop to `handler`, for a while. Only the main thread gets any."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = [number for number in STOP_SIGNALS if number.name == "SIGHUP" and is_ignored(number)]
    handled = set(STOP_SIGNALS) - set(under_nohup) if in_main_thread else ()
    before = {number: signal.signal(number, handler) for number in handled}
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
    """Ctrl-C, SIGTERM and a closed terminal only leave a mark, so that no step or save is cut in half."""
    signals = Signals()

    def mark(number: int, frame: FrameType | None) -> None:
        signals.received = number

    with handling_signals(mark):
        yield signals
