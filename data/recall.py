"""In the synthetic recall task, a span of random symbols repeats, so that only copying can predict it."""

import json
import string
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data.files import cache_dir, replacing, waiting_for
from data.tokenizer import Tokenizer

SYMBOLS = string.ascii_letters + string.digits + "+/"
DOCUMENTS = 400
DOCUMENT_LENGTH = 4096


def recall_file() -> Path:
    """Return a file whose documents each repeat one random span. It gives the vocabulary and the validation set."""
    path = cache_dir() / "synthetic" / "recall-1.jsonl"
    if path.exists():
        return path
    rng = np.random.default_rng(0)
    with waiting_for(path.parent), replacing(path) as file:
        for _ in range(DOCUMENTS):
            span_length = rng.integers(8, 33)
            span = "".join(rng.choice(list(SYMBOLS), span_length))
            text = (span * DOCUMENT_LENGTH)[:DOCUMENT_LENGTH]
            file.write(json.dumps({"text": text}).encode() + b"\n")
    return path


def symbol_ids(tokenizer: Tokenizer) -> NDArray[np.int64]:
    """Return the id of each symbol. They are encoded one by one, since a BPE would merge neighbours."""
    return np.array([tokenizer.encode(symbol)[-1] for symbol in SYMBOLS], np.int64)


def recall_windows(rng: np.random.Generator, count: int, length: int, progress: float) -> NDArray[np.int64]:
    """Return indices into SYMBOLS (count, length). A row has a random prefix, and then repeats a random span.

    Without a prefix, models learn a shortcut; with a long one from the start, they learn nothing. So its greatest
    length grows over the first half of training.
    """
    longest = max(2, length * 11 // 16)
    longest_prefix = int(longest * min(1, 2 * progress))
    prefix = rng.integers(0, longest_prefix + 1, (count, 1))
    room = length - prefix - length // 16  # the last sixteenth of a window is always a repeat
    longest_period = np.clip(room, 2, longest)
    period = rng.integers(2, longest_period + 1)  # (count, 1)

    # With a prefix of 2 and a period of 3, the positions copy from 0 1 2 3 4 2 3 4 2 ...
    position = np.arange(length)
    source = np.where(position < prefix, position, prefix + (position - prefix) % period)  # (count, length)
    symbols = rng.integers(len(SYMBOLS), size=(count, length))
    return np.take_along_axis(symbols, source, axis=1)
