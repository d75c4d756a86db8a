"""Stored runs find the tokens that earlier versions made of their files, even with no cache."""

import csv
import gzip
import json
import random

import pytest
from corpora import cache, prose  # noqa: F401
from scripts import ROOT

from data.prepare import open_corpus
from lab.training.earlier import BUILDERS

NAMES = """train valid val dev test eval wiki.train wiki.valid wiki.test trainSet devset dev_matched test_hard a b book
README LICENSE NOTICE dev-notes train/a val/a test/a src/x data/train-00000-of-00001 data/validation-00000-of-00001"""
ENDINGS = [".txt", ".txt", ".txt", ".jsonl", ".csv", ".json", ".py", ".md", ".txt.gz", ".tsv"]


def write_file(path, rng):
    """Its documents come from a small pool, so that some are repeated, and some lie inside others."""
    documents = [prose(rng.choice([3, 40, 300]), rng.randrange(12)) for _ in range(rng.randint(1, 6))]
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="", encoding="utf-8") as file:
            header = ["id", rng.choice(["text", "text", "body"])]
            csv.writer(file, delimiter=rng.choice(",;\t")).writerows([header, *enumerate(documents)])
        return
    records = [{"text": document} for document in documents]
    texts = {".jsonl": "\n".join(map(json.dumps, records)), ".json": json.dumps(rng.choice([records, {"rows": 3}]))}
    raw = texts.get(path.suffix, "\n===\n".join(documents)).encode() + rng.choice([b""] * 9 + [b"\0"])
    path.write_bytes(gzip.compress(raw, mtime=0) if path.suffix == ".gz" else raw)


def random_text(folder, seed):
    """Write a random folder, and return the options with which to read it."""
    rng = random.Random(seed)
    for name in rng.sample(NAMES.split(), rng.randint(1, 6)):
        write_file(folder / "text" / (name + rng.choice(ENDINGS)), rng)
    options = {"data": folder / "text", "tokenizer": rng.choice(["byte", "char"])}
    if seed % 4:  # the other seeds are for the first release, which had none of these options
        if rng.random() < 0.25:
            write_file(folder / "other.jsonl", rng)
            options["val_data"] = folder / "other.jsonl"
        options |= rng.choice([{}, {}, {"join": True}, {"separator": "==="}, {"val_share": 0.25}])
    return options


# The commit 4e0f1d6 made these fingerprints, by seed. They are never made again.
FINGERPRINTS = json.loads((ROOT / "tests/fixtures/fingerprints-4e0f1d6.json").read_text())


@pytest.mark.parametrize("seed", [pytest.param(int(s), marks=[pytest.mark.slow] * (int(s) > 30)) for s in FINGERPRINTS])
def test_the_earlier_rules_give_the_tokens_that_they_gave(tmp_path, seed):
    corpus = open_corpus(BUILDERS[2 if seed % 4 else 1], **random_text(tmp_path, seed))
    assert corpus.fingerprint == FINGERPRINTS[str(seed)]
