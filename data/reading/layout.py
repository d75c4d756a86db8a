"""This module tells from the names of files and folders which are for training, for validation and for testing.

A name marks a split if it is only a split word, as `valid.txt`, `dev/` and `test-00000-of-00001.parquet` are. So do
names that differ only in that word, as `wiki.train.raw` and `wiki.valid.raw` do. A tree of source code has no split,
unless a file of data in it is named for training or validation.
"""

import re
from collections.abc import Callable
from pathlib import Path

from data.errors import UserError
from data.reading.documents import format_by_name
from data.reading.sources import relative_names
from data.reading.text import COMPRESSED

ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SOURCE = re.compile(r"\.(py|ipynb|sh|c|h|cc|cpp|hpp|cu|rs|go|java|kt|jsx?|tsx?|rb|php|cs|lua|r|jl|swift|md|rst|html)")
CARD = re.compile(r"(?i:(read_?me|licen[cs]e|copying)(\.(md|txt|rst|html))?)|(README|LICEN[CS]E)[._-][\w.-]+")


def parse_name(name: str) -> tuple[str, tuple[str, ...]]:
    """Return the role that a word of the name gives, or an empty string, and the name's other words."""
    name = re.sub(r"\d+-of-\d+(-[0-9a-f]+)?", "", name.lower())  # this drops the Hub's numbering of shards
    words = re.findall(r"[^\W\d_]+", name)
    role = next((ROLES[word] for word in words if word in ROLES), "")
    return role, tuple(word for word in words if word not in ROLES)


def parse_path(path: Path) -> list[tuple[str, tuple[str, ...]]]:
    """Parse the name of each folder, and that of the file without its endings."""
    file = Path(path.stem) if path.suffix.lower() in COMPRESSED else path
    # The ending may be the split's name, as in corpus.valid.
    stem = file.name if file.suffix[1:].lower() in ROLES else file.stem
    return [parse_name(name) for name in (*path.parts[:-1], stem)]


def group_by_role(files: list[Path]) -> dict[str, list[Path]]:
    """Group the files under "train", "val" and "test", and under "" where they are part of no split."""
    parsed = {path: parse_path(name) for path, name in relative_names(files).items()}
    every_name = {name for own in parsed.values() for name in own}
    paired = {rest for role, rest in every_name if role in ("val", "test") and ("train", rest) in every_name}
    groups: dict[str, list[Path]] = {"train": [], "val": [], "test": [], "": []}
    for path, own in parsed.items():
        roles = (role for role, rest in own if role and (not rest or rest in paired))
        groups[next(roles, "")].append(path)

    is_source = {path: bool(SOURCE.fullmatch(path.suffix.lower())) for path in files}
    has_named_data = any(not is_source[path] for path in groups["train"] + groups["val"])
    is_source_tree = any(is_source[path] for path in groups[""]) and not has_named_data
    if is_source_tree or len(files) == 1:
        return {"train": [], "val": [], "test": [], "": files}
    return groups


def without_cards(files: list[Path]) -> list[Path]:
    """Leave out READMEs and licences, unless there is nothing else."""
    return [path for path in files if not CARD.fullmatch(path.name) or format_by_name(path) != "text"] or files


def validation_files(files: list[Path]) -> list[Path]:
    """Return the files of --val_data. Where it names a whole data set, return that set's held-out part."""
    train, val, test, _ = group_by_role(files).values()
    return (val or test or files) if train else files


def named_split(files: list[Path], has_text: Callable[[Path], bool]) -> tuple[list[Path], list[Path]]:
    """Return the training and the validation files. Refuse names that leave it unclear which is which."""
    train, val, test, others = group_by_role(files).values()
    if not (val or test):  # a name such as dev_matched.jsonl beside train.jsonl is doubtful
        others = [path for path in others if any(role for role, _ in parse_path(Path(path.name)))]
    doubtful = list(filter(has_text, others)) if train else []
    if doubtful or (val and test and not train and not others):
        raise UserError(
            f"it is unclear from its name whether {(doubtful or val)[0]} is for training. Give the training files "
            "as --data, which may be a glob, and the validation files as --val_data"
        )
    return (train or others, val) if (train or others) and (val or test) else (files, [])
