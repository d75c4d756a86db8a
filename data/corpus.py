"""A corpus is a prepared text. Its cache entry has the files train.bin, val.bin and meta.json."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.errors import progress
from data.files import cache_dir, digest, file_digest, replacing, write_json
from data.tokenizer import Tokenizer

FORMAT_VERSION = 1
Tokens = NDArray[np.unsignedinteger[Any]]


@dataclass(frozen=True)
class HeldOut:
    """These are tokens that are kept out of training, in order to be scored."""

    tokens: Tokens
    eot: int
    cut_share: float = 0.0  # the share of the original tokens that was cut, because a model was trained on them

    def __len__(self) -> int:
        return len(self.tokens)

    def documents(self) -> list[Tokens]:
        """Return views of the documents, each starting with its eot where it has one."""
        parts = np.split(self.tokens, np.flatnonzero(self.tokens == self.eot))
        return [part for part in parts if len(part) and part[-1] != self.eot]  # a lone eot is no document


@dataclass(frozen=True)
class Split:
    """A split is a file of tokens, which may be larger than the memory."""

    path: Path
    dtype: str
    length: int
    eot: int

    def __len__(self) -> int:
        return self.length

    @property
    def tokens(self) -> Tokens:
        """Map the file anew, since pages that were read through a map count as memory until it is dropped."""
        if self.length == 0:  # an empty file cannot be mapped
            return np.empty(0, self.dtype)
        return np.memmap(self.path, self.dtype, "r")

    def in_memory(self) -> HeldOut:
        return HeldOut(np.array(self.tokens), self.eot)

    def documents(self) -> list[Tokens]:
        return self.in_memory().documents()


@dataclass
class Corpus:
    train: Split
    val: HeldOut
    tokenizer: Tokenizer
    fingerprint: str  # a hash of both files and the tokenizer, so it is the same on any machine and under any path
    notes: list[str]  # these are shown to the user on every run
    examples: Any = None  # the Examples of data/examples.py, where the text is prompts with answers
    first: "Corpus | None" = None  # the text of first_data, on which the first updates train

    @property
    def fingerprints(self) -> dict[str, str | None]:
        """Return the hashes by which a run's record knows its texts."""
        first_fingerprint = self.first.fingerprint if self.first else None
        return {"data_fingerprint": self.fingerprint, "first_fingerprint": first_fingerprint}

    def is_text_of(self, record: Mapping[str, Any]) -> bool:
        return all(record.get(key) == fingerprint for key, fingerprint in self.fingerprints.items())


def write_split(path: Path, tokenizer: Tokenizer, blocks: Iterable[Tokens]) -> Split:
    dtype = "<u2" if tokenizer.vocab_size <= 65_536 else "<u4"
    length = 0
    with replacing(path) as file, progress("encoding", " tokens") as bar:
        for block in blocks:
            file.write(block.astype(dtype).tobytes())
            length += block.size
            bar.update(block.size)
    return Split(path, dtype, length, tokenizer.eot)


def finish(tokenizer: Tokenizer, train: Split, val: Split, notes: list[str]) -> None:
    """Write meta.json. It comes last, since an entry without it does not exist."""
    fingerprint = digest([[file_digest(train.path), file_digest(val.path)], tokenizer.state()])
    meta = {
        "format_version": FORMAT_VERSION,
        "dtype": train.dtype,
        "tokens": {"train": len(train), "val": len(val)},
        "fingerprint": fingerprint,
        "notes": notes,
    }
    write_json(train.path.with_name("meta.json"), meta)


def load(entry: Path, tokenizer: Tokenizer) -> Corpus | None:
    """Open an entry, whose validation tokens are not cut. Return None if it is missing, unfinished or damaged."""
    try:
        meta = json.loads((entry / "meta.json").read_bytes())
        train = Split(entry / "train.bin", meta["dtype"], meta["tokens"]["train"], tokenizer.eot)
        val = Split(entry / "val.bin", meta["dtype"], meta["tokens"]["val"], tokenizer.eot)
        if any(split.path.stat().st_size != len(split) * np.dtype(split.dtype).itemsize for split in (train, val)):
            return None
        return Corpus(train, val.in_memory(), tokenizer, meta["fingerprint"], meta.get("notes", []))
    except (FileNotFoundError, ValueError, KeyError):
        return None


def find_by_fingerprint(fingerprint: str | None, tokenizer: Tokenizer) -> Corpus | None:
    """Open the entry that a run was trained on, if the cache still has it."""
    corpora = (load(entry, tokenizer) for entry in cache_dir().glob(f"tokens/*/{digest(tokenizer.state())}"))
    return next((corpus for corpus in corpora if corpus and corpus.fingerprint == fingerprint), None)
