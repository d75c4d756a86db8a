"""Making a cache entry: read the files, split the text, make the tokenizer, write the tokens."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data.cache import digest
from data.corpus import Corpus, Tokens, Written, finish, load, write_split
from data.documents import Reader
from data.encode import encode_stream
from data.errors import notice
from data.notes import Notes
from data.overlap import trained_on
from data.plan import Plan
from data.pretokenized import TokenFiles, as_text
from data.separator import split_at
from data.sides import own_training, own_validation, split_by_content, split_plainly
from data.spool import Part, Scratch, Spool
from data.threads import usable_cores
from data.tokenizer import MARK, ByteTokenizer, Tokenizer
from data.vocabulary import collect_chars, load_gpt2, train_bpe

Sides = tuple[Tokenizer, Iterable[Tokens], Iterable[Tokens]]  # the training and validation tokens are lazy


def entry_folder(folder: Path, tokenizer: Tokenizer, held_out: bool) -> Path:
    name = digest(tokenizer.state())
    if held_out:
        name += "-held-out"
    return folder / name


def build(plan: Plan, folder: Path) -> Corpus:
    with Scratch(folder) as scratch, ThreadPoolExecutor(usable_cores()) as pool:
        builder = _Builder(plan, scratch, pool)
        tokenizer, train, val = builder.from_tokens(plan.tokens) if plan.tokens else builder.from_text()
        entry = entry_folder(folder, tokenizer, plan.request.held_out)
        corpus = load(entry, tokenizer)
        if corpus:  # another name for this tokenizer has made the entry
            return corpus
        written_train = write_split(entry / "train.bin", tokenizer, _with_progress(train))
        written_val = write_split(entry / "val.bin", tokenizer, val)
    if plan.own_split and plan.request.rules > 1:
        written_val = _without_trained_on(written_val, written_train, tokenizer, builder.notes)
    return finish(entry, tokenizer, written_train, written_val, builder.notes.lines())


class _Builder:
    def __init__(self, plan: Plan, scratch: Scratch, pool: ThreadPoolExecutor) -> None:
        request = plan.request
        self.plan = plan
        self.request = request
        self.scratch = scratch
        self.pool = pool
        self.notes = Notes(plan.names)
        self.reader = Reader(self.notes, request.text_key, request.text_encoding, request.separator, request.rules)

    def from_text(self) -> Sides:
        spool = Spool(self.scratch)
        spool.add_files(self.plan.text, self.reader)
        megabytes = (spool.size - spool.documents) / 1e6  # without the byte that starts each document
        notice(
            f"{self.request.data}: {spool.documents:,} document(s) in {len(self.plan.text):,} file(s), "
            f"{megabytes:,.2f} MB of text"
        )

        if self.plan.val_files:
            val_spool = self._read_validation()
            spools = [spool, val_spool]
            self._apply_options(spools)
            train = own_training(spool, val_spool, self.notes)
            val = own_validation(val_spool, self.notes)
        else:
            spools = [spool]
            self._apply_options(spools)
            if self.request.held_out or self.request.rules == 1:
                train, val = split_plainly(spool, self.request.held_out)
            else:
                train, val = split_by_content(spool, self.notes)

        tokenizer = self._make_tokenizer(train, spools)
        return tokenizer, self._encode(train.read(), tokenizer), self._encode(val.read(), tokenizer)

    def from_tokens(self, files: TokenFiles) -> Sides:
        requested = self.request.tokenizer
        original = files.tokenizer(requested)
        tokenizer = requested if isinstance(requested, Tokenizer) else original
        is_same = tokenizer.vocab == original.vocab and tokenizer.eot == original.eot

        def converted(blocks: Iterable[Tokens]) -> Iterable[Tokens]:
            return blocks if is_same else self._encode(as_text(blocks, original), tokenizer)

        train: Iterable[Tokens] = []
        if self.request.held_out:
            val = converted(files.held_out_tokens(original))
        elif self.plan.val_files:
            train = converted(files.training_tokens(original))
            val_spool = self._read_validation()
            self._apply_options([val_spool])
            val = self._encode(own_validation(val_spool, self.notes).read(), tokenizer)
        else:
            train = converted(files.training_tokens(original))
            val = converted(files.validation_tokens(original))

        found = f"{files.files[0].parent}: {len(files.train) + len(files.val):,} file(s) of {original.name} tokens"
        notice(f"{found}, used as they are" if is_same else f"{found}, encoded again with the model's tokenizer")
        return tokenizer, train, val

    def _read_validation(self) -> Spool:
        spool = Spool(self.scratch)
        files = self.plan.val_tokens
        if not files:
            spool.add_files(self.plan.val_text, self.reader)
            return spool
        original = files.tokenizer(self.request.tokenizer)
        text = as_text(files.validation_tokens(original), original)
        spool.add_documents(split_at(text, MARK, with_line_ends=False))
        return spool

    def _apply_options(self, spools: list[Spool]) -> None:
        self.reader.note_unused_options()
        if self.request.join:
            joined = [spool.join() for spool in spools]
            if not any(joined):
                self.notes.add("--join did nothing: no short document is followed by another")

    def _make_tokenizer(self, train: Part, spools: list[Spool]) -> Tokenizer:
        requested = self.request.tokenizer
        if isinstance(requested, Tokenizer):
            return requested
        if requested == "bpe":
            if self.request.held_out:  # there is no training text, so take what a split would give
                train, _ = split_plainly(spools[0], held_out=False)
            return train_bpe(train.sample(), self.request.vocab_size)
        if requested == "char":
            # The validation set too, or it could not be encoded; and the line end that joining puts in.
            texts = chain.from_iterable(spool.whole().read() for spool in spools)
            return collect_chars(chain(texts, ["\n"] if self.request.join else []))
        if requested == "gpt2":
            return load_gpt2()
        return ByteTokenizer()

    def _encode(self, blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Tokens]:
        return encode_stream(blocks, tokenizer, self.pool)


def _without_trained_on(val: Written, train: Written, tokenizer: Tokenizer, notes: Notes) -> Written:
    """A user's validation documents may also lie in token files, or inside longer training documents."""
    documents = val.split.documents()
    verdicts = trained_on(documents, train.split)
    if not any(verdicts):
        return val
    if all(verdicts):
        notes.add(
            "the whole validation text also occurs in the training text, so its loss is not a held-out one: "
            "take it out of --data, or give other text as --val_data"
        )
        return val
    notes.add(f"{sum(verdicts):,} validation document(s) are duplicates of training text, and are left out")
    kept = np.concatenate([document for document, is_trained in zip(documents, verdicts) if not is_trained])
    del documents  # they map the file, which Windows would then refuse to replace
    return write_split(val.split.path, tokenizer, [kept])


def _with_progress(blocks: Iterable[Tokens]) -> Iterator[Tokens]:
    with tqdm(desc="encoding", unit=" tokens", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        for block in blocks:
            bar.update(len(block))
            yield block
