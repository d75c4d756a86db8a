"""Text in, cached tokens out. train.py does this by itself; to do it beforehand:

python -m data.prepare --data=my_books/ --tokenizer=bpe --vocab_size=4096
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from data.cache import cache_dir, content_digest, digest, locked, write_json
from data.corpus import FORMAT_VERSION, Corpus, Tokens, load, save
from data.documents import file_format
from data.encode import encode_stream
from data.errors import UserError, notice
from data.pretokenized import TokenFiles, as_text, find_tokens
from data.recall import recall_file
from data.sources import find_files
from data.split import split_spool
from data.spool import Spool
from data.threads import no_tqdm_monitor, usable_cores
from data.tokenizer import ByteTokenizer, Tokenizer, from_state
from data.vocabulary import TOKENIZERS, collect_chars, load_gpt2, train_bpe

MAX_VOCAB_SIZE = 1 << 24


@dataclass(frozen=True)
class _Request:
    """The arguments of `prepare`."""

    data: str
    tokenizer: str | Tokenizer
    vocab_size: int
    text_key: str
    text_encoding: str
    held_out: bool


def prepare(
    data: str | Path = "sotu",
    tokenizer: str | Tokenizer = "bpe",
    vocab_size: int = 1024,
    text_key: str = "text",
    text_encoding: str = "auto",
    held_out: bool = False,
) -> Corpus:
    """The tokens of `data`, made on first use.

    A Tokenizer is used as it is. `held_out` puts all the text in the validation set.
    """
    _check_options(tokenizer, vocab_size, text_encoding)
    if isinstance(data, Path):
        data = os.path.join(os.curdir, data.expanduser())  # ./sotu is a folder, not the built-in text
    try:
        if data == "recall":
            data = str(recall_file())
            text_key = "text"
            held_out = False
            if isinstance(tokenizer, str):
                tokenizer = "char"
        with no_tqdm_monitor():
            return _load_or_make(_Request(data, tokenizer, vocab_size, text_key, text_encoding, held_out))
    except OSError as error:
        raise UserError(
            f"cannot prepare {data}: {error}. Check its permissions, and that the cache folder {cache_dir()} "
            "can be written and has room (NANOPOS_CACHE moves it)"
        ) from None


def _check_options(tokenizer: str | Tokenizer, vocab_size: int, text_encoding: str) -> None:
    if isinstance(tokenizer, str) and tokenizer not in TOKENIZERS:
        raise UserError(f"unknown tokenizer {tokenizer!r}: choose one of {', '.join(TOKENIZERS)}")
    if tokenizer == "bpe" and not 257 <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(
            f"vocab_size={vocab_size}: bpe takes from 257 ids (the 256 bytes and eot) to {MAX_VOCAB_SIZE:,}"
        )
    if text_encoding != "auto":
        try:
            "a".encode(text_encoding)
        except (LookupError, UnicodeError):
            raise UserError(f"unknown text_encoding {text_encoding!r}: use auto, or a name such as cp1252") from None


def _load_or_make(request: _Request) -> Corpus:
    files, hidden_count = find_files(request.data)
    token_files = find_tokens(files)
    folder = _source_folder(request, files, token_files)
    tokenizer_file = folder / _tokenizer_file_name(request, token_files)

    corpus = _load_cached(request, folder, tokenizer_file)
    if corpus:
        return corpus
    with locked(folder), ThreadPoolExecutor(usable_cores()) as pool:
        corpus = _load_cached(request, folder, tokenizer_file)
        if corpus:  # another process made it while this one waited for the lock
            return corpus
        if token_files:
            corpus = _make_from_tokens(request, token_files, folder, pool)
        else:
            if hidden_count:
                notice(f"skipped {hidden_count:,} hidden file(s) or folder(s)")
            corpus = _make_from_text(request, files, folder, pool)
        if isinstance(request.tokenizer, str):
            write_json(tokenizer_file, corpus.tokenizer.state())
    notice(
        f"{len(corpus.train):,} training and {len(corpus.val):,} validation tokens "
        f"({corpus.tokenizer.name}, {corpus.tokenizer.vocab_size:,} ids)"
    )
    return corpus


def _source_folder(request: _Request, files: list[Path], token_files: TokenFiles | None) -> Path:
    """The cache folder for these bytes, read in this way. It holds one entry for each tokenizer."""
    key: list[object]
    if token_files:
        key = [content_digest(token_files.files), len(token_files.train), len(token_files.val)]
    else:
        formats = [file_format(path) for path in files]
        key = [content_digest(files), formats, request.text_key, request.text_encoding]
    return cache_dir() / "tokens" / digest([FORMAT_VERSION, key])


def _tokenizer_file_name(request: _Request, token_files: TokenFiles | None) -> str:
    """The file that keeps the tokenizer which a name gave, so that the name and the tokenizer find the same entry."""
    if token_files:
        return "own.json"
    if request.tokenizer == "bpe":
        return f"bpe-{request.vocab_size}.json"
    return f"{request.tokenizer}.json"


def _entry_folder(folder: Path, tokenizer: Tokenizer, held_out: bool) -> Path:
    name = digest(tokenizer.state())
    if held_out:
        name += "-held-out"
    return folder / name


def _load_cached(request: _Request, folder: Path, tokenizer_file: Path) -> Corpus | None:
    if isinstance(request.tokenizer, Tokenizer):
        tokenizer = request.tokenizer
    else:
        try:
            tokenizer = from_state(json.loads(tokenizer_file.read_bytes()))
        except (FileNotFoundError, ValueError):
            return None
    return load(_entry_folder(folder, tokenizer, request.held_out), tokenizer)


def _make_from_text(request: _Request, files: list[Path], folder: Path, pool: ThreadPoolExecutor) -> Corpus:
    with tempfile.TemporaryFile(dir=folder) as scratch:
        spool = Spool(scratch)
        spool.add_files(files, request.text_key, request.text_encoding)
        megabytes = (spool.size - spool.documents) / 1e6  # without the byte that starts each document
        notice(
            f"{request.data}: {spool.documents:,} document(s) in {len(files):,} file(s), {megabytes:,.2f} MB of text"
        )

        tokenizer = _make_tokenizer(request, spool)
        train_spans, val_spans = split_spool(spool, request.held_out)
        train = encode_stream(spool.read(train_spans), tokenizer, pool)
        val = encode_stream(spool.read(val_spans), tokenizer, pool)
        return _store(_entry_folder(folder, tokenizer, request.held_out), tokenizer, train, val)


def _make_tokenizer(request: _Request, spool: Spool) -> Tokenizer:
    if isinstance(request.tokenizer, Tokenizer):
        return request.tokenizer
    if request.tokenizer == "bpe":
        train_spans, _ = split_spool(spool, held_out=False)
        return train_bpe(spool.sample(train_spans), request.vocab_size)
    if request.tokenizer == "char":
        return collect_chars(spool.read([(0, spool.size)]))  # the validation set too, or it could not be encoded
    if request.tokenizer == "gpt2":
        return load_gpt2()
    return ByteTokenizer()


def _make_from_tokens(request: _Request, token_files: TokenFiles, folder: Path, pool: ThreadPoolExecutor) -> Corpus:
    original = token_files.tokenizer(request.tokenizer)
    tokenizer = request.tokenizer if isinstance(request.tokenizer, Tokenizer) else original
    train, val = token_files.split(original, request.held_out)

    file_count = len(token_files.train) + len(token_files.val)
    found = f"{token_files.files[0].parent}: {file_count:,} file(s) of {original.name} tokens"
    if tokenizer.vocab == original.vocab and tokenizer.eot == original.eot:
        notice(f"{found}, used as they are, whatever --tokenizer says")
    else:
        notice(f"{found}, encoded again with the model's tokenizer")
        train = encode_stream(as_text(train, original), tokenizer, pool)
        val = encode_stream(as_text(val, original), tokenizer, pool)
    return _store(_entry_folder(folder, tokenizer, request.held_out), tokenizer, train, val)


def _store(entry: Path, tokenizer: Tokenizer, train: Iterable[Tokens], val: Iterable[Tokens]) -> Corpus:
    """`train` and `val` are lazy, so nothing is encoded if another name for this tokenizer has made the entry."""
    return load(entry, tokenizer) or save(entry, tokenizer, _with_progress(train), val)


def _with_progress(blocks: Iterable[Tokens]) -> Iterator[Tokens]:
    with tqdm(desc="encoding", unit=" tokens", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        for block in blocks:
            bar.update(len(block))
            yield block


def _parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    installed = (__package__ or "").startswith("nanopos")
    parser = argparse.ArgumentParser(
        prog="nanopos prepare" if installed else "python -m data.prepare",
        description="Prepare tokens.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--data", default="sotu", help="sotu, code, shakespeare, fineweb-edu, recall, or a file, folder, glob or URL"
    )
    parser.add_argument("--tokenizer", default="bpe", help=", ".join(TOKENIZERS))
    parser.add_argument("--vocab_size", "--vocab-size", type=int, default=1024, help="how many ids bpe has")
    parser.add_argument(
        "--text_key", "--text-key", default="text", help="the JSONL key or Parquet column that holds the text"
    )
    parser.add_argument(
        "--text_encoding",
        "--text-encoding",
        default="auto",
        help="the encoding of files that are not UTF-8 and have no BOM",
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parse_flags(argv)
    try:
        corpus = prepare(flags.data, flags.tokenizer, flags.vocab_size, flags.text_key, flags.text_encoding)
    except UserError as error:
        notice(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    summary = {
        "train_tokens": len(corpus.train),
        "val_tokens": len(corpus.val),
        "vocab_size": corpus.tokenizer.vocab_size,
        "fingerprint": corpus.fingerprint,
        "folder": str(corpus.train.path.parent),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
