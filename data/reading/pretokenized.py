"""This module reads ready-made tokens: nanoGPT's train.bin, val.bin and meta.pkl, and llm.c's or NumPy's shards."""

import codecs
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from data.corpus import Tokens
from data.errors import UserError
from data.reading.text import refuse_stub
from data.tokenizer import MARK_BYTE, CharTokenizer, Tokenizer, load_gpt2

VAL_TOKENS = 5_000_000  # llm.c's validation shard has 100 million
BLOCK_TOKENS = 1 << 20
ID = "<u2"
WIDER_IDS = ("<u8", "<u4")  # signed ids have the same bytes, and negative ones never fit
GPT2_VOCAB_SIZES = (50257, 50304)  # the second is the size to which nanoGPT pads it
RAREST_GPT2_IDS = 49_152  # GPT-2's ids from here on occur in any long text, and smaller vocabularies end before
# An llm.c shard has a header that starts with three int32s: a magic number, a version and the number of tokens.
LLMC_HEADER_BYTES = 1024
LLMC_GPT2 = 20240520
LLMC_LLAMA3 = 20240801
Layout = tuple[int, np.dtype[Any]]  # a layout is the byte at which a file's ids start, and their type


@dataclass
class TokenFiles:
    train: list[Path]
    val: list[Path]
    meta: Path | None

    @property
    def files(self) -> list[Path]:
        return self.train + self.val + ([self.meta] if self.meta else [])

    @cached_property
    def chars(self) -> str:
        return _read_chars(self.meta) if self.meta else ""

    @property
    def vocab_size(self) -> int:
        return len(self.chars) or GPT2_VOCAB_SIZES[0]  # nanoGPT's characters have no eot

    def tokenizer(self, requested: str | Tokenizer) -> Tokenizer:
        """Return the tokenizer that made the ids: the characters in meta.pkl, or else GPT-2's, as nanoGPT assumes."""
        if self.chars:
            return CharTokenizer(self.chars)
        if isinstance(requested, Tokenizer) and requested.name == "gpt2":
            return requested  # this saves the download
        return load_gpt2()

    def refuse_other_vocabulary(self) -> None:
        """Without a meta.pkl the ids are taken for GPT-2's, so refuse them if they stay far below its size."""
        largest = max(block.max() for block in self.read(self.train + self.val, BLOCK_TOKENS))
        if not self.meta and largest < RAREST_GPT2_IDS:
            raise UserError(
                f"the ids in {self.files[0]} end at {largest:,}, so they do not seem to be GPT-2's 50,257. Samples, "
                "probes and bits per byte need each token's text: give the text, or --tokenizer=gpt2 if they are"
            )

    def read(self, files: list[Path], limit: int) -> Iterator[Tokens]:
        """Yield the first `limit` tokens of the files, in blocks."""
        for path in files:
            start, dtype = _layout(path, self.vocab_size, limit)
            size = path.stat().st_size
            if limit and (size == 0 or (size - start) % dtype.itemsize):
                raise UserError(f"{path} is empty, cut short or damaged ({size:,} bytes): get a whole copy")
            for block in _blocks(path, start, dtype, limit):
                if len(strays := block[(block < 0) | (block >= self.vocab_size)]):
                    raise UserError(
                        f"{path} has the id {strays[0]}, read as {dtype}, but its vocabulary ends at "
                        f"{self.vocab_size - 1}: ids must be GPT-2's, unless a meta.pkl lists their characters"
                    )
                limit -= len(block)
                yield block

    def require(self, files: list[Path], side: str) -> list[Path]:
        if not files:
            raise UserError(
                f"{self.files[0]} has no {side} file with it: "
                "point --data at a folder with train.bin and val.bin, or with *_train_*.bin and *_val_*.bin"
            )
        return files


def find_tokens(files: list[Path]) -> TokenFiles | None:
    """Return the token files at the top level, if any. They win over the text that nanoGPT keeps beside them."""
    top_depth = min(len(path.parts) for path in files)
    top_files = [path for path in files if len(path.parts) == top_depth]
    # A folder with both kinds would hold the same tokens twice.
    ending = "bin" if _named(top_files, "train|val", "bin") else "npy"
    train = _named(top_files, "train", ending)
    val = _named(top_files, "val", ending)
    if train and not val:
        val = _named(top_files, "valid|validation|dev", ending)
    shards = train + val
    if not shards:
        return None
    meta = shards[0].with_name("meta.pkl")
    for path in (*shards, meta):
        refuse_stub(path)
    return TokenFiles(train, val, meta if meta.exists() else None)


def _named(files: list[Path], words: str, ending: str) -> list[Path]:
    return [path for path in files if re.fullmatch(rf"(.*_)?({words})(_\d+)?\.{ending}", path.name)]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        # A pickle can only run code that it imports. Dicts, strings and numbers need no import.
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def _read_chars(path: Path) -> str:
    """Return the characters by id, or an empty string where the file only gives GPT-2's vocabulary size."""
    try:
        with path.open("rb") as file:
            meta = _PlainUnpickler(file).load()
        if "itos" not in meta and meta["vocab_size"] in GPT2_VOCAB_SIZES:
            return ""
        chars = [meta["itos"][i] for i in range(len(meta["itos"]))]
        if not chars or any(len(char) != 1 for char in chars):
            raise ValueError("its tokens are not single characters")
        return "".join(chars)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is not nanoGPT's table of characters ({type(error).__name__}: {error}): point --data at the text"
        ) from None


def _layout(path: Path, vocab_size: int, limit: int) -> Layout:
    """Return where a file's ids start, and their type. Bare ids have the widest type at which they all fit."""
    with path.open("rb") as file:
        head = file.read(12)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_layout(path)
    if int.from_bytes(head[:4], "little") == LLMC_LLAMA3:
        raise UserError(f"{path} is a Llama 3 token shard: give llm.c's GPT-2 shards, or the text")
    size = path.stat().st_size
    if int.from_bytes(head[:4], "little") == LLMC_GPT2:
        count = int.from_bytes(head[8:], "little")
        for dtype in map(np.dtype, (ID, *WIDER_IDS)):
            if size == LLMC_HEADER_BYTES + count * dtype.itemsize:
                return LLMC_HEADER_BYTES, dtype
        raise UserError(f"{path} is cut short or damaged ({size:,} bytes): get a whole copy")

    widths = [*WIDER_IDS, ID]
    if vocab_size <= 256:  # in a larger vocabulary any file would fit as bytes
        widths.append("u1")
    for dtype in map(np.dtype, widths):
        if size >= dtype.itemsize and all(block.max() < vocab_size for block in _blocks(path, 0, dtype, limit)):
            return 0, dtype
    return 0, np.dtype(ID)  # reading it names an id that does not fit


def _npy_layout(path: Path) -> Layout:
    try:
        array = np.load(path, mmap_mode="r")
    except Exception as error:  # a damaged header can raise nearly anything
        raise UserError(f"{path} is not a whole NumPy array of ids ({error}): get a whole copy") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UserError(f"{path} is not integer ids in row order: save them so, or point --data at the text alone")
    return array.offset, array.dtype


def _blocks(path: Path, start: int, dtype: np.dtype[Any], limit: int) -> Iterator[Tokens]:
    with path.open("rb") as file:
        file.seek(start)
        while len(block := np.fromfile(file, dtype, min(limit, BLOCK_TOKENS))):
            limit -= len(block)
            yield block


def as_text(blocks: Iterable[Tokens], tokenizer: Tokenizer) -> Iterator[str]:
    """Turn tokens back into text with a MARK for each eot, for a model that has another tokenizer."""
    vocab = list(tokenizer.vocab)
    vocab[tokenizer.eot] = MARK_BYTE
    byte_blocks = (b"".join([vocab[token] for token in block.tolist()]) for block in blocks)
    return codecs.iterdecode(byte_blocks, "utf-8", "surrogateescape")
