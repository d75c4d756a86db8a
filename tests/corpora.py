"""Helpers that make small texts and corpora, in a cache of their own."""

import io
import json
import random

import pytest
from xopen import xopen

from data.corpus import finish, load, write_split


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NANOPOS_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def prose(words, seed=0):
    vocabulary = ["the", "café", "of", "state", "union", "世界", "🌍", "people.\n", "1905,", "government"]
    return " ".join(random.Random(seed).choices(vocabulary, k=words))


def write(path, *documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "\n".join(json.dumps({"text": d}) for d in documents) if path.suffix == ".jsonl" else documents[0]
    path.write_bytes(text.encode())
    return str(path)


def zstd_compress(raw):
    with xopen(buffer := io.BytesIO(), "wb", format="zst", threads=0) as file:
        file.write(raw)
    return buffer.getvalue()


def texts(corpus):
    return [[corpus.tokenizer.decode(d.tolist()) for d in split.documents()] for split in (corpus.train, corpus.val)]


def save(folder, tokenizer, train, val):
    """A corpus of the given blocks of ids."""
    train, val = write_split(folder / "train.bin", tokenizer, train), write_split(folder / "val.bin", tokenizer, val)
    finish(tokenizer, train, val, notes=[])
    return load(folder, tokenizer)
