"""Turn text into cached tokens. train.py does this by itself, and this script does it beforehand:

python -m data.prepare --data=my_books/ --tokenizer=bpe --vocab_size=4096
"""

import argparse
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from data.corpus import Corpus, HeldOut, Split
from data.errors import UserError, no_tqdm_monitor, notice
from data.files import INSTALLED, cache_dir
from data.overlap import PASSAGE, without_training_text
from data.reading.build import Builder
from data.reading.download import Address
from data.recall import recall_file
from data.tokenizer import TOKENIZERS, Tokenizer


def prepare(data: str | Path = "sotu", tokenizer: str | Tokenizer = "bpe", *more: Any, **options: Any) -> Corpus:
    """Return the tokens of `data`, which are made on first use. The caller shows the result's `notes`.

    The options are the flags of this script. A Tokenizer is used as it is, and `held_out=True` holds out all the text.
    What the training tokens hold is already cut from the validation tokens.
    """
    corpus = open_corpus(Builder, data, tokenizer, *more, **options)
    corpus.val = cut(corpus.val, [corpus.train], corpus.notes)
    return corpus


def cut(text: HeldOut, trained: Iterable[Split], notes: list[str]) -> HeldOut:
    """Cut what was trained on from text that is to be scored, and note how much. Refuse it if nothing is left."""
    rest = without_training_text(text, trained)
    if not rest.documents() and (rest.cut_share or not len(text)):
        raise UserError(
            "all of the text to be scored is in the training text too, so none of it is held out. "
            "Give other text: as --val_data to train, or as --data to probe"
        )
    if rest.cut_share > text.cut_share:
        notes.append(
            f"{rest.cut_share:.2%} of the held-out tokens are not scored, since the training text has their document "
            f"or a passage of {PASSAGE} tokens around them"
        )
    return rest


def open_corpus(
    builder: type[Builder], data: str | Path, tokenizer: str | Tokenizer, *more: Any, **options: Any
) -> Corpus:
    """Check the options, and open the cache entry that the builder makes of them."""
    if data == "recall":
        data, tokenizer = recall_file(), "char" if isinstance(tokenizer, str) else tokenizer
        options |= {"text_key": "text", "held_out": False}
    options["val_data"] = as_address(options.get("val_data", ""))
    try:
        with no_tqdm_monitor():
            return builder(as_address(data), tokenizer, *more, **options).corpus()
    except OSError as error:
        raise UserError(
            f"cannot prepare {as_address(data)}: {error}. Check its permissions, and that the cache folder "
            f"{cache_dir()} can be written and has room (NANOPOS_CACHE moves it)"
        ) from None


def as_address(data: str | Path) -> Address:
    """Return the name of a text. A Path is always a file or a folder, also where it has the name of a built-in text."""
    return Address(os.path.join(os.curdir, data.expanduser()) if isinstance(data, Path) else data)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "nanopos prepare" if INSTALLED else "python -m data.prepare",
        usage="%(prog)s [--key=value ...]",
        description="Turn text into cached tokens, as training does on first use.",
        argument_default=argparse.SUPPRESS,
    )
    flag = parser.add_argument
    flag("--data", help="sotu, code, shakespeare, fineweb-edu, recall, or a file, folder, glob or URL")
    flag("--val_data", help="the held-out text, in any form that --data takes")
    flag("--val_share", type=float, help="the share of the text to hold out, up to 4 MB")
    flag("--separator", help="split plain text into documents at this string")
    flag("--join", nargs="?", const="true", type=str.lower, choices=["true", "false"], help="join short documents")
    flag("--tokenizer", choices=TOKENIZERS, help="bpe is trained on the training text")
    flag("--vocab_size", type=int, help="how many ids bpe has")
    flag("--text_key", help="the JSON key, or the column of a table, that holds the text")
    flag("--text_encoding", help="the encoding of files that are not UTF-8 and have no BOM")
    flags = vars(parser.parse_args(argv))
    flags["join"] = flags.get("join") == "true"
    try:
        corpus = prepare(**flags)
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "interrupted\n")
    for note in corpus.notes:
        notice(note)
    summary = {
        "train_tokens": len(corpus.train),
        "val_tokens": len(corpus.val),
        "cut_share": corpus.val.cut_share,
        "vocab_size": corpus.tokenizer.vocab_size,
        "fingerprint": corpus.fingerprint,
        "folder": str(corpus.train.path.parent),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
