"""This module makes a cache entry: it reads the files, splits the text, makes the tokenizer and writes the tokens."""

import json
import os
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from data.corpus import FORMAT_VERSION, Corpus, Split, Tokens, finish, load, write_split
from data.errors import NotText, UserError, progress
from data.files import cache_dir, content_digest, digest, waiting_for, write_json
from data.reading.documents import Document, file_format, format_by_name, read_documents
from data.reading.layout import named_split, validation_files, without_cards
from data.reading.pretokenized import VAL_TOKENS, TokenFiles, as_text, find_tokens
from data.reading.sources import BUILT_IN, find_files, relative_names
from data.reading.split import VAL_SHARE, Part, Spool, split_by_position
from data.reading.text import check_expansion, split_at
from data.tokenizer import (
    MARK,
    MARK_BYTE,
    TOKENIZERS,
    ByteTokenizer,
    Tokenizer,
    collect_chars,
    from_state,
    load_gpt2,
    pieces,
    train_bpe,
)

RULES = 3  # the version of how text is read and split. Raise it when the same input would give other tokens.
FORMAT_NAMES = {"text": "plain text", "table": "CSV or TSV", "json": "JSON", "jsonl": "JSONL"}


@dataclass
class Builder:
    """A builder holds the options of `prepare`, and has the steps that turn them into a cache entry."""

    data: str = "sotu"
    tokenizer: str | Tokenizer = "bpe"
    vocab_size: int = 1024
    text_key: str = "text"
    text_encoding: str = "auto"
    held_out: bool = False
    val_data: str = ""
    separator: str = ""
    join: bool = False
    val_share: float = VAL_SHARE
    all_training: bool = False  # hold none of the text out, as for first_data
    rules = RULES

    def __post_init__(self) -> None:
        self.check_options()
        self.separator = self.separator.replace(r"\n", "\n").replace(r"\t", "\t")  # a shell passes these as typed
        self.notes: list[str] = []
        self.files = find_files(self.data)
        self.val_files = find_files(self.val_data) if self.val_data and not self.held_out else []
        self.names = relative_names(self.val_files) | relative_names(self.files)
        self.tokens = find_tokens(self.files)
        self.val_tokens = find_tokens(self.val_files) if self.val_files else None
        self.check_ids()
        self.choose_files()

    def check_options(self) -> None:
        if not 0.001 <= self.val_share <= 0.5:
            raise UserError(f"val_share takes a share of the text from 0.001 to 0.5, not {self.val_share}")
        if isinstance(self.tokenizer, str) and self.tokenizer not in TOKENIZERS:
            raise UserError(f"unknown tokenizer {self.tokenizer!r}: choose one of {', '.join(TOKENIZERS)}")
        if self.tokenizer == "bpe" and not 257 <= self.vocab_size <= 2**24:
            raise UserError(
                f"vocab_size={self.vocab_size}: bpe takes from 257 ids (the 256 bytes and eot) to {2**24:,}"
            )
        try:
            "a".encode("utf-8" if self.text_encoding == "auto" else self.text_encoding)
        except (LookupError, UnicodeError):
            raise UserError(f"unknown text_encoding {self.text_encoding!r}: use a name such as cp1252") from None

    def note(self, message: str, files: list[Path]) -> None:
        if files:
            more = f" and {len(files) - 5:,} more" if len(files) > 5 else ""
            self.notes.append(f"{message}: {', '.join(self.names[path].as_posix() for path in files[:5])}{more}")

    def check_ids(self) -> None:
        for tokens in filter(None, [self.tokens, self.val_tokens]):
            if getattr(self.tokenizer, "name", self.tokenizer) != "gpt2":
                tokens.refuse_other_vocabulary()

    def choose_files(self) -> None:
        """Leave the training text in `files`, and any validation text that the user has chosen in `val_files`."""
        if self.val_tokens:
            self.val_files = self.val_tokens.files
        elif self.val_files:
            self.val_files = validation_files(without_cards(self.val_files))
        if self.tokens or self.data in BUILT_IN:
            return
        found = self.files
        self.files = without_cards(found)
        if not (self.held_out or self.all_training):
            self.files, val = named_split(self.files, self.has_text)
            self.val_files = self.val_files or val
        self.note("the validation text is", self.val_files)
        self.note("left out by their names", sorted(set(found) - set(self.files + self.val_files)))

    def has_text(self, path: Path) -> bool:
        with suppress(NotText):
            return any(block.strip() for document in self.documents(path, self.format(path)) for block in document)
        return False

    def format(self, path: Path) -> str:
        return file_format(path, self.text_key, self.text_encoding)

    def documents(self, path: Path, kind: str) -> Iterator[Document]:
        return read_documents(path, kind, self.text_key, self.text_encoding, self.separator)

    def cache_key(self) -> str:
        """Hash the files' bytes and the options. Those at their defaults add nothing, so older entries are found."""

        def describe(files: list[Path]) -> list[object]:
            return [content_digest(files), list(map(format_by_name, files)), self.text_key, self.text_encoding]

        tokens = self.tokens
        key = [content_digest(tokens.files), len(tokens.train), len(tokens.val)] if tokens else describe(self.files)
        if self.val_files:
            key += describe(self.val_files)
        if self.separator or self.join:
            key += [self.separator, self.join]
        names = [name.as_posix() for name in self.names.values()]  # the entry's notes name files, if it has several
        key += [self.rules, self.held_out, names if len(names) > 1 else []]
        if self.val_share != VAL_SHARE:
            key.append(self.val_share)
        if self.all_training:
            key.append("all for training")
        return digest([FORMAT_VERSION, key])

    def corpus(self) -> Corpus:
        """Open the cache entry, which is made on first use. Its validation tokens are not yet cut."""
        folder = cache_dir() / "tokens" / self.cache_key()  # it holds one entry for each tokenizer
        name = f"bpe-{self.vocab_size}" if self.tokenizer == "bpe" else self.tokenizer
        # This file records which tokenizer that name gave, so that a BPE is trained only once.
        tokenizer_file = folder / ("own.json" if self.tokens else f"{name}.json")
        notes = list(self.notes)

        def cached() -> Corpus | None:
            tokenizer = self.tokenizer
            if isinstance(tokenizer, str):
                try:
                    tokenizer = from_state(json.loads(tokenizer_file.read_bytes()))
                except (FileNotFoundError, ValueError):
                    return None
            return load(self.entry(folder, tokenizer), tokenizer)

        if not (corpus := cached()):
            with waiting_for(folder), ExitStack() as self.cleanup:
                if not cached():  # another process may have made it while this one waited
                    self.folder = folder
                    tokenizer = self.build()
                    if isinstance(self.tokenizer, str):
                        write_json(tokenizer_file, tokenizer.state())
            corpus = cached()
        assert corpus
        corpus.notes = notes + corpus.notes
        return corpus

    def entry(self, folder: Path, tokenizer: Tokenizer) -> Path:
        return folder / (digest(tokenizer.state()) + ("-held-out" if self.held_out else ""))

    def build(self) -> Tokenizer:
        self.notes = []  # later notes are about the content, so the cache entry stores them
        text, val_text = self.new_spool(), self.new_spool()
        if not self.tokens:
            self.read(self.files, text)
        if tokens := self.val_tokens:
            blocks = tokens.read(tokens.require(tokens.val, "validation"), VAL_TOKENS)
            for document in split_at(as_text(blocks, tokens.tokenizer(self.tokenizer)), MARK, line_end=""):
                val_text.add_document(document)
        elif self.val_files:
            self.read(self.val_files, val_text)
        if self.join:
            text.join()
            val_text.join()

        if self.tokens:
            tokenizer, train, val = self.from_tokens(self.tokens, val_text)
        else:
            train_part, val_part = self.split(text, val_text)
            tokenizer = self.make_tokenizer(train_part, text, val_text)
            train, val = _encode(train_part.read(), tokenizer), _encode(val_part.read(), tokenizer)
        entry = self.entry(self.folder, tokenizer)
        if not load(entry, tokenizer):  # another name for this tokenizer may have made the entry
            train_split = write_split(entry / "train.bin", tokenizer, train)
            finish(tokenizer, train_split, self.write_val(val, train_split, tokenizer), self.notes)
        return tokenizer

    def new_spool(self, joined_bytes: int = 0) -> Spool:
        return Spool(self.cleanup.enter_context(tempfile.TemporaryFile(dir=self.folder)), joined_bytes)

    def write_val(self, blocks: Iterable[Tokens], train: Split, tokenizer: Tokenizer) -> Split:
        return write_split(train.path.with_name("val.bin"), tokenizer, blocks)

    def read(self, files: list[Path], spool: Spool) -> None:
        """Add the files' documents to the spool, and note how they were read."""
        formats: Counter[str] = Counter()
        skipped: dict[Path, NotText] = {}
        packed = expanded = 0
        with progress("reading", " characters") as bar:

            def watched(document: Document) -> Iterator[str]:
                nonlocal expanded
                for block in document:
                    expanded += len(block)
                    check_expansion(packed, expanded)
                    bar.update(len(block))
                    yield block

            for path in files:
                packed += path.stat().st_size
                try:
                    kind = self.format(path)
                    for document in self.documents(path, kind):
                        spool.add_document(watched(document))
                    formats[kind] += 1
                except NotText as error:
                    skipped[path] = error
        if not spool.documents:
            raise next(iter(skipped.values()), UserError(f"{files[0]} is empty. Give a file with some text"))
        self.note("left out, since they are binary or have no field of text", list(skipped))
        self.refuse_unused_key(formats)
        self.describe(formats, spool)

    def refuse_unused_key(self, formats: Iterable[str]) -> None:
        if self.text_key != "text" and set(formats) == {"text"} and not (self.val_files or self.all_training):
            raise UserError(
                f"--text_key={self.text_key} names a field, but {self.data} is not JSONL, CSV or Parquet with that "
                "field. Convert it to one of those, or leave --text_key out to read it as plain text"
            )

    def describe(self, formats: Counter[str], spool: Spool) -> None:
        ways = ", ".join(
            f"{count:,} file(s) as {FORMAT_NAMES.get(kind, kind.title())}" for kind, count in formats.items()
        )
        field = f" (the field {self.text_key!r})" if formats.keys() - {"text"} else ""
        start = spool.read(1, min(spool.size, 400)).split(MARK_BYTE)[0].decode(errors="ignore")[:80]
        size = f"{spool.documents:,} document(s), {spool.size / 1e6:,.2f} MB"
        self.notes.append(f"read {ways}{field}: {size}. The first starts {start!r}")

    def split(self, text: Spool, val_text: Spool) -> tuple[Part, Part]:
        if self.all_training:
            return text.whole(), Part(text, [])
        if self.val_files:
            train, val = text.whole(), split_by_position(val_text, 1)[1]
        else:
            train, val = split_by_position(text, 1 if self.held_out else self.val_share)
        return train, self.without_repeats(val, train) if self.join else val

    def without_repeats(self, val: Part, train: Part) -> Part:
        """Leave out the documents that are in the training text too. Once they are joined, nothing could find them."""
        documents = list(filter(None, val.short_documents()))
        repeated = set(documents).intersection(train.short_documents())
        if not repeated:
            return val
        self.notes.append(f"{len(repeated):,} held-out document(s) are training ones too, and were cut before joining")
        rest = self.new_spool(val.spool.joined_bytes)
        for document in documents:
            if document not in repeated:
                rest.add_document([document.decode(errors="ignore")])
        return rest.whole()

    def make_tokenizer(self, train: Part, text: Spool, val_text: Spool) -> Tokenizer:
        match self.tokenizer:
            case Tokenizer():
                return self.tokenizer
            case "bpe":
                return train_bpe((text.whole() if self.held_out else train).sample(), self.vocab_size)
            case "char":  # it must encode the validation text too, and the line end that joining puts in
                return collect_chars(chain(text.whole().read(), val_text.whole().read(), "\n" if self.join else ""))
            case "gpt2":
                return load_gpt2()
        return ByteTokenizer()

    def from_tokens(self, tokens: TokenFiles, val_text: Spool) -> tuple[Tokenizer, Iterator[Tokens], Iterator[Tokens]]:
        """Return the tokenizer, and the training and validation tokens, encoded again if a model has another one."""
        original = tokens.tokenizer(self.tokenizer)
        tokenizer = self.tokenizer if isinstance(self.tokenizer, Tokenizer) else original
        is_same = tokenizer.vocab == original.vocab and tokenizer.eot == original.eot
        self.note(f"read as {original.name} tokens", tokens.train + tokens.val)

        def read(files: list[Path], limit: int = sys.maxsize) -> Iterator[Tokens]:
            blocks = tokens.read(files, limit)
            return blocks if is_same else _encode(as_text(blocks, original), tokenizer)

        if self.all_training:
            return tokenizer, read(tokens.train + tokens.val), read([])
        train = read([] if self.held_out else tokens.require(tokens.train, "training"))
        if self.held_out:
            return tokenizer, train, read(tokens.val + tokens.train, VAL_TOKENS)
        if self.val_files:
            return tokenizer, train, _encode(split_by_position(val_text, 1)[1].read(), tokenizer)
        return tokenizer, train, read(tokens.require(tokens.val, "validation"), VAL_TOKENS)


def usable_cores() -> int:
    """Count the cores that this process may run on. Under Slurm or taskset, that is fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _encode(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Tokens]:
    """Yield the tokens in order, with an eot for each MARK. Threads are enough, since tokenizers release the GIL."""
    cores = usable_cores()
    pending: deque[Future[Tokens]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for piece in pieces(blocks):
            pending.append(pool.submit(_encode_piece, piece, tokenizer))
            if len(pending) > 4 * cores:  # this keeps every core busy, with little text in memory
                yield pending.popleft().result()
    for future in pending:
        yield future.result()


def _encode_piece(piece: str, tokenizer: Tokenizer) -> Tokens:
    eot = np.array([tokenizer.eot], np.uint32)
    continuation, *documents = piece.split(MARK)  # what precedes the first MARK began in an earlier piece
    parts = [tokenizer.encode_piece(continuation, first=False)]
    for document in documents:
        parts += [eot, tokenizer.encode_piece(document, first=True)]
    return np.concatenate(parts)
