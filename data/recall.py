"""The synthetic recall task: random symbols in which a span comes back, so that only looking back predicts it."""

import json
import string
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data.cache import cache_dir, locked, writing
from data.tokenizer import Tokenizer

SYMBOLS = string.ascii_letters + string.digits + "+/"


def recall_file() -> Path:
    """Documents that each repeat one random span. They give the vocabulary and the held-out text."""
    path = cache_dir() / "synthetic" / "recall-1.jsonl"
    if not path.exists():
        rng = np.random.default_rng(0)
        spans = ("".join(rng.choice(list(SYMBOLS), rng.integers(8, 33))) for _ in range(400))
        with locked(path.parent), writing(path) as file:
            file.write("".join(json.dumps({"text": (span * 512)[:4096]}) + "\n" for span in spans).encode())
    return path


def symbol_ids(tokenizer: Tokenizer) -> NDArray[np.int64]:
    """One by one, since a BPE would merge neighbours."""
    return np.array([tokenizer.encode(symbol)[-1] for symbol in SYMBOLS], np.int64)


def recall_windows(rng: np.random.Generator, count: int, length: int, progress: float) -> NDArray[np.int64]:
    """Indices into SYMBOLS, (count, length): a random prefix, then a random span repeated to the end.

    Without a prefix, models learn a shortcut; with a long one from the start, they learn nothing. So its greatest
    length grows over the first half of training.
    """
    longest = max(2, length * 11 // 16)
    prefix = rng.integers(0, int(longest * min(1, 2 * progress)) + 1, (count, 1))
    period = rng.integers(2, np.maximum(3, np.minimum(longest, length - prefix - length // 16) + 1))
    at = np.arange(length)
    source = np.where(at < prefix, at, prefix + (at - prefix) % period)
    return np.take_along_axis(rng.integers(len(SYMBOLS), size=(count, length)), source, 1)
