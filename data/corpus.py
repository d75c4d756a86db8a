"""Prepared tokens, and the cache entry that holds them: train.bin, val.bin and meta.json."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.cache import cache_dir, digest, write_json, writing
from data.tokenizer import Tokenizer

__all__ = ["FORMAT_VERSION", "Corpus", "Split", "Tokens", "cache_dir", "load", "save"]

FORMAT_VERSION = 1  # part of every entry's key: raise it when the same input would give other files
Tokens = NDArray[np.unsignedinteger[Any]]


@dataclass(frozen=True)
class Split:
    path: Path
    dtype: str
    length: int
    eot: int

    def __len__(self) -> int:
        return self.length

    @property
    def tokens(self) -> Tokens:
        """A fresh map each time: pages read through a map count as the process's memory until it is dropped."""
        return np.memmap(self.path, self.dtype, "r") if self.length else np.empty(0, self.dtype)

    def documents(self) -> list[Tokens]:
        """Views, each starting with its eot where it has one. This reads the whole split: it is meant for val."""
        tokens = np.asarray(self.tokens)
        parts = np.split(tokens, np.flatnonzero(tokens == self.eot))
        return [part for part in parts if len(part) and part[-1] != self.eot]


@dataclass
class Corpus:
    train: Split
    val: Split
    tokenizer: Tokenizer
    fingerprint: str  # of both splits' tokens and the tokenizer, so the same on any machine and under any path


def save(entry: Path, tokenizer: Tokenizer, train: Iterable[Tokens], val: Iterable[Tokens]) -> Corpus:
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    lengths, hashes = {}, []
    for name, blocks in (("train", train), ("val", val)):
        sha = hashlib.sha256()
        with writing(entry / f"{name}.bin") as file:
            for block in blocks:
                raw = block.astype(dtype).tobytes()
                sha.update(raw)
                file.write(raw)
            lengths[name] = file.tell() // np.dtype(dtype).itemsize
        hashes.append(sha.hexdigest())
    fingerprint = digest([hashes, tokenizer.state()])
    # Written last: an entry without it does not exist.
    meta = {"format_version": FORMAT_VERSION, "dtype": dtype, "tokens": lengths, "fingerprint": fingerprint}
    write_json(entry / "meta.json", meta)
    return _open(entry, tokenizer)


def load(entry: Path, tokenizer: Tokenizer) -> Corpus | None:
    """None if the entry is missing, unfinished or damaged."""
    try:
        corpus = _open(entry, tokenizer)
        whole = all(s.path.stat().st_size == len(s) * np.dtype(s.dtype).itemsize for s in (corpus.train, corpus.val))
    except (FileNotFoundError, ValueError, KeyError):
        return None
    return corpus if whole else None


def _open(entry: Path, tokenizer: Tokenizer) -> Corpus:
    meta = json.loads((entry / "meta.json").read_bytes())
    train, val = (Split(entry / f"{s}.bin", meta["dtype"], meta["tokens"][s], tokenizer.eot) for s in ("train", "val"))
    return Corpus(train, val, tokenizer, meta["fingerprint"])
