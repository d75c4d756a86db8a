"""Which text is held out: the user's own split, the automatic one, joining, and validation's targets."""

import numpy as np
import pytest
from corpora import cache, prose, save, texts, write  # noqa: F401

from data.errors import UserError
from data.loader import validation_windows
from data.prepare import main, open_corpus, prepare
from data.tokenizer import ByteTokenizer
from lab.training.earlier import FirstRules

HUB = "-00000-of-00001"


def folder_of(folder, names):
    """Each file's text is its name, many times, between words that no other file has in that order."""
    for name in names:
        write(folder / name, "".join(f"<{name}>{prose(2, name + str(i))}" for i in range(60)))
    return str(folder)


def sides(corpus, names):
    return [[name for name in names if f"<{name}>" in "".join(side)] for side in texts(corpus)]


@pytest.mark.parametrize(
    "train, val, left_out",
    [
        ("train.txt", "valid.txt", "test.txt README.md"),
        ("Training.TXT", "Dev.TXT", "Testing.TXT"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("corpus.train", "corpus.dev", "corpus.test"),
        ("StoriesV2-GPT4-train.txt", "StoriesV2-GPT4-valid.txt", "LICENSE"),
        (f"data/train{HUB}.jsonl", f"data/validation{HUB}-0a1b2c3d4e5f6a7b.jsonl", f"data/test{HUB}.jsonl README.md"),
        ("train/a.txt train/test.txt train/the-turing-test.txt", "val/a.txt", "test/a.txt test/train.txt"),
        ("en/train/a.py de/train/b.py", "en/validation/c.py", "en/test/d.py"),
        ("a.txt the-great-train-robbery.txt", "valid.txt", "test.txt"),
    ],
)
def test_the_users_split_is_honoured(tmp_path, train, val, left_out):
    names = f"{train} {val} {left_out}".split()
    corpus = prepare(folder_of(tmp_path / "test", names), "byte")
    assert sides(corpus, names) == [train.split(), val.split()]
    assert all(name in "\n".join(corpus.notes) for name in f"{val} {left_out}".split())
    assert prepare(str(tmp_path / "test"), "byte").notes == corpus.notes


@pytest.mark.parametrize("first", ["train.txt", "book.txt"])
def test_a_test_file_is_neither_trained_nor_validated_on(tmp_path, first):
    names = [first, "test.txt"]
    corpus = prepare(folder_of(tmp_path, names), "byte")
    assert sides(corpus, names) == [[first], [first]]
    assert "left out by their names: test.txt" in corpus.notes


@pytest.mark.parametrize(
    "names",
    [
        "the-great-train-robbery.txt dev-notes.md the-turing-test.txt contest.txt license-to-kill.txt",
        "model.py train.py eval.py tests/test_x.py test_y.py",
        "src/a.py src/b.py src/c.py test/d.py dev/e.py",
        "training.md testing.md install.md usage.md settings.md",
        "train.txt more.txt",
        "test.txt",
    ],
)
def test_ordinary_names_are_no_split(tmp_path, names):
    corpus = prepare(folder_of(tmp_path, names.split()), "byte")
    assert corpus.fingerprint == open_corpus(FirstRules, tmp_path, "byte").fingerprint


@pytest.mark.parametrize(
    "names", ["train.txt valid.txt input.txt", "train.jsonl dev_matched.jsonl test_hard.jsonl", "valid.txt test.txt"]
)
def test_names_that_leave_the_split_unclear_are_refused(tmp_path, names):
    with pytest.raises(UserError, match="unclear.*--val_data"):
        prepare(folder_of(tmp_path, names.split()), "byte")


def test_val_data_replaces_the_split(tmp_path, capsys):
    names = ["d/train.txt", "d/valid.txt", "d/test.txt", "other.txt"]
    folder_of(tmp_path, names)
    corpus = prepare(tmp_path / "d", "char", val_data=tmp_path / "other.txt")
    assert sides(corpus, names) == [["d/train.txt"], ["other.txt"]]
    main([f"--data={tmp_path}/other.txt", f"--val_data={tmp_path}/d", "--tokenizer=byte", "--join"])
    assert "the validation text is: valid.txt" in capsys.readouterr().err
    with pytest.raises(UserError, match="none of it is held out"):
        prepare(tmp_path / "other.txt", "byte", val_data=tmp_path / "other.txt")
    with pytest.raises(UserError, match="no file matches"):
        prepare(tmp_path / "other.txt", "byte", val_data=tmp_path / "missing")


def test_joined_documents_are_long_consecutive_and_share_no_line(tmp_path):
    lines = [f"line {i:05} of the text" for i in range(5000)]
    corpus = prepare(write(tmp_path / "a.jsonl", *lines), "char", join=True)
    train, val = texts(corpus)
    assert len(val) > 1 and min(map(len, val[:-1] + train[:-1])) >= 4095
    assert all(document in "\n".join(lines) for document in val)
    train_lines, val_lines = (set("\n".join(side).split("\n")) for side in (train, val))
    assert not train_lines & val_lines and train_lines | val_lines == set(lines)


def test_a_few_short_documents_are_joined_and_then_split_as_one(tmp_path):
    corpus = prepare(write(tmp_path / "a.jsonl", "one line", "another line"), "byte", join=True)
    assert texts(corpus) == [["one line\nanother l"], ["ine"]]


@pytest.mark.parametrize("limit", [10, 999, 16_000, 30_000, 99_000])
def test_validation_spreads_about_limit_targets_over_the_split(tmp_path, limit):
    tokenizer = ByteTokenizer()
    tokenizer.vocab_size = 100_000  # so that each token can be its own position
    split = save(tmp_path, tokenizer, [], [np.arange(100_000)]).val
    a, b = (np.concatenate([y for _, y in validation_windows(split, size, limit, None)]) for size in (64, 100))
    assert np.array_equal(a, b) and len(set(a)) == len(a) == pytest.approx(limit, rel=0.07)
    assert limit == 10 or set(a // 10_000) == set(range(10))


@pytest.mark.parametrize("documents", [1, 200])
def test_val_share_sets_how_much_is_held_out(tmp_path, documents):
    for i in range(documents):
        (tmp_path / f"{i}.txt").write_text(" ".join(f"{i:03}-{j:04}" for j in range(4000 // documents)))
    for share in (0.1, 0.25, 0.02):
        corpus = prepare(tmp_path, "byte", val_share=share)
        assert len(corpus.val) / (len(corpus.train) + len(corpus.val)) == pytest.approx(share, abs=0.006)
    for share in (0, 1, float("nan")):
        with pytest.raises(UserError, match="val_share takes"):
            prepare(tmp_path, "byte", val_share=share)
