"""Text in, cached tokens out. train.py does this by itself; to do it beforehand:

python -m data.prepare --data=my_books/ --tokenizer=bpe --vocab_size=4096
"""

import argparse
import json
import os
import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from data.cache import cache_dir, content_digest, digest, locked, write_json
from data.corpus import FORMAT_VERSION, Corpus, Tokens, load, save
from data.documents import file_format
from data.errors import UserError, notice
from data.pretokenized import TokenFiles, as_text, find_tokens
from data.recall import recall_file
from data.sources import find_files
from data.spool import Spool
from data.tokenizer import MARK, ByteTokenizer, Tokenizer, from_state, pieces
from data.vocabulary import TOKENIZERS, collect_chars, load_gpt2, train_bpe


def prepare(
    data: str = "sotu",
    tokenizer: str | Tokenizer = "bpe",
    vocab_size: int = 1024,
    text_key: str = "text",
    text_encoding: str = "auto",
    held_out: bool = False,
) -> Corpus:
    """The tokens of `data`, made on first use. A Tokenizer is used as it is; `held_out` puts all the text in val."""
    _check(tokenizer, vocab_size, text_encoding)
    try:
        if data == "recall":
            data, text_key, held_out = str(recall_file()), "text", False
            tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else "char"
        files, hidden = find_files(data)
        if ready := find_tokens(files):
            key = [content_digest(ready.files), len(ready.train), len(ready.val)]
        else:
            key = [content_digest(files), [file_format(path) for path in files], text_key, text_encoding]
        folder = cache_dir() / "tokens" / digest([FORMAT_VERSION, key])
        # A name points to the tokenizer that it made, so the name and that tokenizer lead to the same entry.
        name = "own" if ready else f"bpe-{vocab_size}" if tokenizer == "bpe" else tokenizer
        named = folder / f"{name}.json"

        def entry(made: Tokenizer) -> Path:
            return folder / (digest(made.state()) + "-held-out" * held_out)

        def cached() -> Corpus | None:
            made = tokenizer if isinstance(tokenizer, Tokenizer) else _load_tokenizer(named)
            return load(entry(made), made) if made else None

        if corpus := cached():
            return corpus
        with locked(folder), tempfile.TemporaryFile(dir=folder) as scratch:
            if corpus := cached():  # made by another process while this one waited
                return corpus
            if ready:
                made, train, val = _from_tokens(ready, tokenizer, held_out)
            else:
                if hidden:
                    notice(f"skipped {hidden:,} hidden file(s) or folder(s)")
                spool = Spool(scratch)
                spool.add_files(files, text_key, text_encoding)
                size = (spool.size - spool.documents) / 1e6
                notice(f"{data}: {spool.documents:,} document(s) in {len(files):,} file(s), {size:,.2f} MB of text")
                made, train, val = _from_text(spool, tokenizer, vocab_size, held_out)
            corpus = load(entry(made), made) or save(entry(made), made, _progress(train), val)
            if isinstance(tokenizer, str):
                write_json(named, made.state())
    except OSError as error:
        raise UserError(
            f"cannot prepare {data}: {error}. Check its permissions, and that the cache folder {cache_dir()} "
            "can be written and has room (NANOPOS_CACHE moves it)"
        ) from None
    notice(f"{len(corpus.train):,} train and {len(corpus.val):,} val tokens ({made.name}, {made.vocab_size:,} ids)")
    return corpus


def _check(tokenizer: str | Tokenizer, vocab_size: int, text_encoding: str) -> None:
    if isinstance(tokenizer, str) and tokenizer not in TOKENIZERS:
        raise UserError(f"unknown tokenizer {tokenizer!r}: choose one of {', '.join(TOKENIZERS)}")
    if tokenizer == "bpe" and not 257 <= vocab_size <= 1 << 24:
        raise UserError(f"vocab_size={vocab_size}: bpe takes from 257 ids (the 256 bytes and eot) to {1 << 24:,}")
    try:
        if text_encoding != "auto":
            "a".encode(text_encoding)
    except (LookupError, UnicodeError):
        raise UserError(f"unknown text_encoding {text_encoding!r}: use auto, or a name such as cp1252") from None


def _load_tokenizer(path: Path) -> Tokenizer | None:
    try:
        return from_state(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


Plan = tuple[Tokenizer, Iterator[Tokens], Iterator[Tokens]]  # train and val are made as they are read


def _from_text(spool: Spool, tokenizer: str | Tokenizer, vocab_size: int, held_out: bool) -> Plan:
    if isinstance(tokenizer, Tokenizer):
        made = tokenizer
    elif tokenizer == "bpe":
        made = train_bpe(spool.sample(spool.split()[0]), vocab_size)
    elif tokenizer == "char":
        made = collect_chars(spool.read([(0, spool.size)]))  # val's too, or it could not be encoded
    else:
        made = load_gpt2() if tokenizer == "gpt2" else ByteTokenizer()
    train, val = spool.split(held_out)
    return made, _encode(spool.read(train), made), _encode(spool.read(val), made)


def _from_tokens(ready: TokenFiles, tokenizer: str | Tokenizer, held_out: bool) -> Plan:
    own = ready.tokenizer(tokenizer)
    made = tokenizer if isinstance(tokenizer, Tokenizer) else own
    train, val = ready.split(own, held_out)
    found = f"{ready.files[0].parent}: {len(ready.train + ready.val):,} file(s) of {own.name} tokens"
    if (made.vocab, made.eot) == (own.vocab, own.eot):
        notice(f"{found}, used as they are, whatever --tokenizer says")
        return made, train, val
    notice(f"{found}, encoded again with the model's tokenizer")
    return made, _encode(as_text(train, own), made), _encode(as_text(val, own), made)


def _encode(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Tokens]:
    """Threads use all cores, because the tokenizers release the GIL. Few pieces are in flight, and order is kept."""
    eot = np.array([tokenizer.eot], np.uint32)

    def encode(piece: str) -> Tokens:
        rest, *documents = piece.split(MARK)
        parts = [tokenizer.encode_piece(rest, first=False)]
        for document in documents:
            parts += [eot, tokenizer.encode_piece(document, first=True)]
        return np.concatenate(parts)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pending: deque[Future[Tokens]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for piece in pieces(blocks):
            pending.append(pool.submit(encode, piece))
            if len(pending) > 4 * cores:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _progress(blocks: Iterable[Tokens]) -> Iterator[Tokens]:
    from tqdm import tqdm

    with tqdm(desc="encoding", unit=" tokens", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        for block in blocks:
            bar.update(len(block))
            yield block


def main() -> int:
    parser = argparse.ArgumentParser("python -m data.prepare", description="Prepare tokens.", allow_abbrev=False)
    for name, default, text in (
        ("data", "sotu", "sotu, shakespeare, fineweb-edu, recall, or a file, folder, glob or address"),
        ("tokenizer", "bpe", ", ".join(TOKENIZERS)),
        ("vocab_size", 1024, "how many ids bpe has"),
        ("text_key", "text", "the JSONL key or Parquet column that holds the text"),
        ("text_encoding", "auto", "the encoding of files that are not UTF-8 and have no BOM"),
    ):
        flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*flags, type=type(default), default=default, help=f"{text} (default: {default})")
    try:
        corpus = prepare(**vars(parser.parse_args()))
    except UserError as error:
        notice(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    counts = {
        "train_tokens": len(corpus.train),
        "val_tokens": len(corpus.val),
        "vocab_size": corpus.tokenizer.vocab_size,
    }
    print(json.dumps({**counts, "fingerprint": corpus.fingerprint, "folder": str(corpus.train.path.parent)}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
