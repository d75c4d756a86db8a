"""Tokens that people already have: nanoGPT's train.bin, val.bin and meta.pkl, and llm.c's shards."""

import codecs
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from data.corpus import Tokens
from data.errors import UserError
from data.tokenizer import MARK, CharTokenizer, Tokenizer
from data.vocabulary import load_gpt2

VAL_TOKENS = 5_000_000  # llm.c's val shard has 100 million
LLMC_GPT2, LLMC_LLAMA3 = 20240520, 20240801  # the first int32 of a shard's 1,024-byte header


@dataclass
class TokenFiles:
    train: list[Path]
    val: list[Path]
    meta: Path | None

    @property
    def files(self) -> list[Path]:
        return self.train + self.val + ([self.meta] if self.meta else [])

    def tokenizer(self, given: str | Tokenizer) -> Tokenizer:
        """The one that made these tokens: the characters in meta.pkl, or else GPT-2's, as nanoGPT assumes."""
        if self.meta and (chars := _read_chars(self.meta)):
            return CharTokenizer(chars)
        return given if isinstance(given, Tokenizer) and given.name == "gpt2" else load_gpt2()

    def split(self, tokenizer: Tokenizer, held_out: bool) -> tuple[Iterator[Tokens], Iterator[Tokens]]:
        if held_out:
            return iter([]), _read(self.val + self.train, tokenizer, VAL_TOKENS)
        if not (self.train and self.val):
            raise UserError(
                f"{self.files[0]} has no {'val' if self.train else 'train'} file with it: "
                "point --data at a folder with train.bin and val.bin, or with *_train_*.bin and *_val_*.bin"
            )
        return _read(self.train, tokenizer), _read(self.val, tokenizer, VAL_TOKENS)


def find_tokens(files: list[Path]) -> TokenFiles | None:
    """Token files at the top level win over the text and scripts that nanoGPT keeps beside them."""
    top = min(len(path.parts) for path in files)
    train, val = (
        [p for p in files if len(p.parts) == top and re.fullmatch(rf"(.*_)?{split}(_\d+)?\.bin", p.name)]
        for split in ("train", "val")
    )
    if not train + val:
        return None
    meta = (train + val)[0].with_name("meta.pkl")
    return TokenFiles(train, val, meta if meta.exists() else None)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        # A pickle can only run code that it imports. Dicts, strings and numbers need no import.
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def _read_chars(path: Path) -> str:
    """The characters by id, or "" where the file only gives GPT-2's vocabulary size."""
    try:
        with path.open("rb") as file:
            meta = _PlainUnpickler(file).load()
        if "itos" not in meta and meta["vocab_size"] in (50257, 50304):
            return ""
        chars = [meta["itos"][i] for i in range(len(meta["itos"]))]
        if not chars or any(len(char) != 1 for char in chars):
            raise ValueError("its tokens are not single characters")
        return "".join(chars)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is not nanoGPT's table of characters ({type(error).__name__}: {error}): point --data at the text"
        ) from None


def _read(files: list[Path], tokenizer: Tokenizer, limit: int = 1 << 62) -> Iterator[Tokens]:
    largest = tokenizer.eot - (tokenizer.name == "char")  # nanoGPT's characters have no eot
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            magic, _, count = np.frombuffer(file.read(12).ljust(12, b"\0"), "<i4").tolist()
            if magic == LLMC_LLAMA3:
                raise UserError(f"{path} holds Llama 3 tokens: use llm.c's GPT-2 shards, or point --data at the text")
            if size % 2 or size == 0 or (magic == LLMC_GPT2 and size != 1024 + 2 * count):
                raise UserError(f"{path} is empty, cut short or damaged ({size:,} bytes): get a whole copy")
            file.seek(1024 if magic == LLMC_GPT2 else 0)
            while raw := file.read(2 * min(limit, 1 << 20)):
                block = np.frombuffer(raw, "<u2")
                if block.max() > largest:
                    raise UserError(
                        f"{path} has the id {block.max()}, but its {tokenizer.name} vocabulary ends at {largest}: "
                        "token files must be uint16, and GPT-2's unless a meta.pkl lists their characters"
                    )
                limit -= len(block)
                yield block


def as_text(blocks: Iterable[Tokens], tokenizer: Tokenizer) -> Iterator[str]:
    """Tokens back as text with a MARK for each eot, for a model that has another tokenizer."""
    table = list(tokenizer.vocab)
    table[tokenizer.eot] = MARK.encode(errors="surrogateescape")
    raw = (b"".join(map(table.__getitem__, block.tolist())) for block in blocks)
    return codecs.iterdecode(raw, "utf-8", "surrogateescape")
