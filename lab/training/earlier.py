"""These builders read and split text as earlier versions did, so that stored runs can find their tokens again.

Rules 1, of the first release, read every file, CSV as plain text, and split by position alone. Rules 2 guessed a split
from the files' names, and left duplicates of held-out documents out of the training text. None of this may change.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import blake2b
from itertools import chain, compress, groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.corpus import Split, Tokens, write_split
from data.errors import NotText, UserError
from data.overlap import document_bounds, documents_in, windows_in
from data.reading.build import Builder
from data.reading.documents import Document, format_by_name
from data.reading.sources import BUILT_IN, relative_names
from data.reading.split import Part, Spool, split_by_position
from data.reading.text import COMPRESSED, read_text
from data.tokenizer import MARK_BYTE, Tokenizer
from settings import Settings


def following(settings: Settings, old: Settings) -> Settings:
    """Return the settings with a stored run's rules, and with its sampling if that could only be random."""
    return replace(settings, rules=old.rules, sampling="random" if is_older_than_epochs(old) else settings.sampling)


def is_older_than_epochs(settings: Settings) -> bool:
    return settings.rules == 1 and settings.sampling == "random"


class FirstRules(Builder):
    rules = 1

    def __post_init__(self) -> None:
        for key in ("data", "val_data"):
            if getattr(self, key) == "code" and os.path.exists("code"):  # a folder won over the built-in text
                setattr(self, key, "./code")
        super().__post_init__()

    def check_ids(self) -> None:
        """Check nothing, since these rules took any ids for GPT-2's."""

    def refuse_unused_key(self, formats: Iterable[str]) -> None:
        """Refuse nothing, since these rules allowed an unused --text_key."""

    def choose_files(self) -> None:
        """Leave out no file, since these rules read them all."""

    def format(self, path: Path) -> str:
        kind = format_by_name(path)
        is_array = kind == "json" and next(read_text(path, self.text_encoding), "").lstrip().startswith("[")
        with path.open("rb") as file:
            if file.read(4) == b"\x28\xb5\x2f\xfd" or is_array:
                raise NotText(f"{path} is compressed with zstd or is a JSON array, which were left out")
        return "text" if kind == "table" else kind

    def documents(self, path: Path, kind: str) -> Iterator[Document]:
        """Leave out a file that cannot be read to its end. A stored run cannot have been trained on any of it."""
        try:
            for document in super().documents(path, kind):
                max(map(len, document), default=0)
        except UserError as error:
            raise NotText(str(error)) from None
        return super().documents(path, kind)

    def split(self, text: Spool, val_text: Spool) -> tuple[Part, Part]:
        return split_by_position(text, self.val_share)


class SecondRules(FirstRules):
    rules = 2

    def choose_files(self) -> None:
        if self.val_tokens:
            self.val_files = self.val_tokens.files
        elif self.val_files:
            self.val_files = without_cards(self.val_files)
            train, val, test, _ = group_by_role(self.val_files)
            self.val_files = (val or test or self.val_files) if train else self.val_files
        if self.tokens or self.data in BUILT_IN:
            return
        self.files = files = without_cards(self.files)
        train, val, test, others = group_by_role(files)
        if not any(map(self.has_text, val)):
            self.files = files = [path for path in files if path not in val] or files
            val = []
        if not (val or test):
            return
        if not (train or others):
            self.files = val or test
            return
        leaves_others = train and others and (len(others) <= len(files) / 2 or size(others) < size(train))
        self.files = train if leaves_others else [path for path in files if path not in val + test]
        self.val_files = self.val_files or val

    def format(self, path: Path) -> str:
        """Go by the file's ending, but read a table that lacks the column as plain text."""
        kind = format_by_name(path)
        try:
            if kind == "table":
                next(Builder.documents(self, path, kind), None)
        except NotText:
            return "text"
        return kind

    def split(self, text: Spool, val_text: Spool) -> tuple[Part, Part]:
        """Split the distinct documents, and then leave copies of the held-out ones out of the training text."""
        train = text.whole()
        if self.val_files:
            is_new = ~np.isin(hashes(train), hashes(val_text.whole()))
            return self.select(train, is_new), split_by_position(val_text, 1)[1]
        _, firsts = np.unique(hashes(train), return_index=True)
        distinct = self.select(train, np.isin(np.arange(text.documents), firsts)).spool
        distinct_train, val = split_by_position(distinct, self.val_share)
        was_cut = not {start for start, _ in val.spans} <= set(distinct.starts)
        if text.documents == 1 or not (was_cut or len(firsts) < text.documents):
            return distinct_train, val
        train = distinct_train if was_cut else train
        return self.select(train, ~np.isin(hashes(train), hashes(val))), val

    def select(self, part: Part, keep: NDArray[np.bool_]) -> Part:
        if keep.all():
            return part
        copy = self.new_spool(part.spool.joined_bytes)
        for start, end, _ in compress(hashed_documents(part), keep):
            copy.file.writelines(part.spool.blocks(start, end))
            copy.end_document(end - start)
        return copy.whole()

    def write_val(self, blocks: Iterable[Tokens], train: Split, tokenizer: Tokenizer) -> Split:
        """Leave out the documents of a user's own validation set that seem trained on, unless all do."""
        val = super().write_val(blocks, train, tokenizer)
        documents = val.documents()
        if self.tokens or self.val_files:
            kept = list(compress(documents, seem_new(documents, train)))
            if 0 < len(kept) < len(documents):
                return write_split(val.path, tokenizer, kept)
        return val


BUILDERS = {builder.rules: builder for builder in (FirstRules, SecondRules, Builder)}


def hashed_documents(part: Part) -> Iterator[tuple[int, int, bytes]]:
    """Yield the start, the end and a hash of each document, or of the piece of it that is in this part."""
    for span in part.spans:
        start = end = span[0]
        content = blake2b(digest_size=8)
        for block in chain(part.spool.blocks(*span), [MARK_BYTE]):  # one more mark ends the last document
            continuation, *texts = block.split(MARK_BYTE)
            content.update(continuation)
            end += len(continuation)
            for text in texts:
                if end > start:
                    yield start, end, content.digest()
                start = end
                end += 1 + len(text)
                content = blake2b(text, digest_size=8)


def hashes(part: Part) -> NDArray[np.uint64]:
    return np.fromiter((int.from_bytes(content) for _, _, content in hashed_documents(part)), np.uint64)


def seem_new(documents: list[Tokens], train: Split) -> Iterator[bool]:
    """Judge each document by how many of its tiles of 32 tokens the training text has."""
    texts = [document[document != train.eot] for document in documents]
    tokens = np.concatenate([np.insert(text, 0, train.eot) for text in texts])
    starts = document_bounds(tokens, train.eot)[0][1:]
    has_tile = windows_in(train, tokens, 32)
    longest = sorted(zip(*document_bounds(train.tokens, train.eot)), key=lambda span: span[1] - span[0])[-64:]
    for text, start, is_document in zip(texts, starts, documents_in(train, tokens)[1:]):
        if len(text) < 32:
            yield not is_document
            continue
        edge = 4 if len(text) >= 128 else 0
        last = start + len(text) - edge - 32
        found = has_tile[[*range(start + edge, last, 32), last]]
        longest_run = max(sum(run) for _, run in groupby(found.tolist()))
        was_cut = found.mean() >= 0.2 and any(
            np.array_equal(text[: stop - first - 4], train.tokens[first : stop - 4])
            for first, stop in longest
            if max(32, len(text) / 4) <= stop - first <= len(text) + 4
        )
        yield not (found.mean() >= 0.98 or 32 * longest_run >= max(len(text) / 2, 50_000) or was_cut)


# The rest guesses a split from the names in a folder, as rules 2 did.

ROLES = {
    **dict.fromkeys("train training trn".split(), "train"),  # noqa: SIM905
    **dict.fromkeys("val valid validation validate dev development heldout holdout".split(), "val"),  # noqa: SIM905
    **dict.fromkeys("test testing tst eval evaluation devtest".split(), "test"),  # noqa: SIM905
}
FILLER = re.compile("of|set|data|dataset|split|part|shard|chunk|raw|text|txt|tokens|corpus")
CODE = r"\.(py|ipynb|sh|c|h|cc|cpp|hpp|cu|rs|go|java|kt|jsx?|tsx?|rb|php|cs|lua|r|jl|swift|scala|hs|sql|css|toml|ya?ml|cfg)"  # noqa: E501
CARD = r"""(?x)(
    (?i: read_?me ([._-][a-z]{2})? | licen[cs]e | copying | (data|dataset)[ _-]?(card|sheet) )
    | (README|LICEN[CS]E) [._-] [\w.-]+
    | NOTICE | AUTHORS | CITATION | CHANGELOG | (MD5|SHA\d+)SUMS
) (?i: \.(md|txt|rst|html|cff|ya?ml) )?"""
Name = tuple[tuple[str, ...], str, bool]  # the other words, the split word, and whether that is the last word


def size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def without_cards(files: list[Path]) -> list[Path]:
    return [path for path in files if not re.fullmatch(CARD, path.name) or format_by_name(path) != "text"] or files


def parse_name(name: str) -> Name:
    name = re.sub(r"\b[0-9a-f]{16,}\b", "", name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"(held|hold)[ _-]out", r"\1out", name)
    words = [re.sub(r"(?<=.)(set|data)$", "", word) for word in re.findall(r"[^\W\d_]+", name)]
    words = [word for word in words if not FILLER.fullmatch(word)]
    for index, word in reversed(list(enumerate(words))):
        if word in ROLES:
            del words[index]
            return tuple(words), word, index == len(words)
    return tuple(words), "", False


def parse_path(name: Path) -> list[Name]:
    words = list(name.parts[:-1])
    if name.suffix.lower() in COMPRESSED:
        name = Path(name.stem)
    if name.suffix.lower()[1:] in ROLES:
        words.append(name.name)
    elif not re.fullmatch(CODE, name.suffix.lower()):
        words.append(name.stem)
    return list(map(parse_name, words))


def group_by_role(files: list[Path]) -> list[list[Path]]:
    """Return the files for training, for validation and for testing, and the others."""
    parsed = {path: parse_path(name) for path, name in relative_names(files).items()}
    namesakes: dict[Any, set[str]] = defaultdict(set)  # the roles of the names with the same depth and other words
    for depth, (rest, word, _) in chain(*map(enumerate, parsed.values())):
        namesakes[depth, rest].add(ROLES.get(word, ""))

    def claim(depth: int, name: Name) -> tuple[int, str]:
        """Return how sure it is, from 0 to 2, that the name marks a split, and its role."""
        rest, word, is_last = name
        roles = namesakes[depth, rest]
        is_paired = "train" in roles and roles & {"val", "test"}
        stands_alone = not rest or (is_last and (len(roles) > 1 or word in ("val", "valid")))
        return 2 if is_paired else int(stands_alone), ROLES[word]

    claims = {}
    for path, names in parsed.items():
        if found := [claim(depth, name) for depth, name in enumerate(names) if name[1]]:
            claims[path] = max(found, key=lambda one: one[0])
    roles = sure = {path: role for path, (sureness, role) in claims.items() if sureness}
    sources = [p for p in files if p not in sure and re.fullmatch(CODE + r"|\.(mdx?|rst|html)", p.suffix.lower())]
    if len(sources) > 1 and size(sources) > size(sure):
        roles = {}
    elif "train" in sure.values() and len(claims) > len(files) / 2:
        endings = {path.suffix for path in sure}
        roles = {path: role for path, (_, role) in claims.items() if path.suffix in endings}
    return [[path for path in files if roles.get(path, "") == role] for role in ("train", "val", "test", "")]
