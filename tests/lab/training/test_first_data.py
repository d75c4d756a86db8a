"""`--first_data`: the first updates train on another text, of which none is held out and none is scored."""

import json
import shutil

import numpy as np
import pytest
import torch
from corpora import cache, prose  # noqa: F401
from scripts import load, train

from ablate import ablate
from data.errors import UserError
from eval import evaluate
from lab.training.experiment import plan
from settings import Settings

QUICK = {"probes": "length", "extend": "plain", "lengths": 32, "samples": 4, "no_figures": True}


@pytest.fixture
def digits(tmp_path):
    path = tmp_path / "digits.txt"
    path.write_text(" ".join(map(str, range(3000))))
    return path


def experiment(text, **settings):
    return plan(Settings.of(data=str(text), tokenizer="byte", block_size=16, max_iters=10_000, **settings), None)


@pytest.mark.parametrize("sampling", ["random", "epochs"])
def test_the_first_updates_draw_from_it_and_the_others_do_not(text, digits, sampling):
    loader = experiment(text, first_data=str(digits), first_iters=3, sampling=sampling).loader()
    for step in range(6):
        inputs, _, _ = loader.batch(step, range(16))
        assert (set(inputs.flatten()) <= {*b"0123456789 ", 256}) == (step < 3)


def test_the_later_batches_are_those_of_a_run_without_it(text, digits):
    started, alone = experiment(text, first_data=str(digits), first_iters=3), experiment(text)
    assert np.array_equal(started.loader().batch(3, range(16))[0], alone.loader().batch(3, range(16))[0])


def test_the_first_epoch_of_the_main_text_is_whole(text, digits):
    started = experiment(text, first_data=str(digits), first_iters=3, sampling="epochs")
    alone = experiment(text, sampling="epochs")
    assert np.array_equal(started.loader().batch(3, range(16))[0], alone.loader().batch(0, range(16))[0])


def test_none_of_it_is_held_out_even_if_its_files_are_named_so(tmp_path, text):
    parts = {"train.txt": prose(200, 1), "valid.txt": prose(200, 2)}
    for name, words in parts.items():
        (tmp_path / "first").mkdir(exist_ok=True)
        (tmp_path / "first" / name).write_text(words)
    first = experiment(text, first_data=str(tmp_path / "first")).corpus.first
    assert [bytes(document[1:].tolist()).decode() for document in first.train.documents()] == list(parts.values())
    assert len(first.val) == 0


def test_the_tokenizer_is_that_of_the_main_text(tmp_path, text, digits):
    options = {"tokenizer": "bpe", "vocab_size": 300}
    train(tmp_path / "started", text, first_data=digits, first_iters=2, **options)
    train(tmp_path / "alone", text, **options)
    assert load(tmp_path / "started")["tokenizer"] == load(tmp_path / "alone")["tokenizer"]


def test_a_text_key_of_the_main_text_does_not_refuse_a_plain_first_text(tmp_path, digits):
    records = tmp_path / "records.jsonl"
    records.write_text("".join(json.dumps({"body": prose(100, seed)}) + "\n" for seed in range(20)))
    first = experiment(records, text_key="body", first_data=str(digits)).corpus.first
    assert len(first.train) == 1 + len(digits.read_text())


@pytest.mark.parametrize("stop_at", [2, 3, 5])
def test_a_resume_is_exact_on_either_side_of_the_change(tmp_path, text, digits, stop_at):
    options = {"first_data": digits, "first_iters": 3, "tokenizer": "byte"}
    train(tmp_path / "whole", text, **options)
    train(tmp_path / "paused", text, stop_at=stop_at, **options)
    assert load(tmp_path / "paused")["iter"] == stop_at
    train(tmp_path / "paused", text, **options)
    whole, resumed = (load(tmp_path / name)["model"] for name in ("whole", "paused"))
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)


def test_a_resume_finds_a_moved_first_text_and_refuses_a_changed_one(tmp_path, text, digits):
    options = {"first_iters": 3, "tokenizer": "byte"}
    train(tmp_path / "run", text, first_data=digits, stop_at=1, **options)
    moved = digits.rename(tmp_path / "moved.txt")
    train(tmp_path / "run", text, first_data=moved, stop_at=2, **options)
    moved.write_text("other " * 1000)
    with pytest.raises(UserError, match=r"first_data=.*moved\.txt"):
        train(tmp_path / "run", text, first_data=moved, **options)
    assert load(tmp_path / "run")["iter"] == 2


def test_what_it_holds_is_cut_from_the_validation_text(tmp_path, text):
    seen, new = prose(300, 1), prose(300, 2)
    (tmp_path / "first.txt").write_text(seen)
    (tmp_path / "val").mkdir()
    (tmp_path / "val/a.txt").write_text(seen)
    (tmp_path / "val/b.txt").write_text(new)
    corpus = experiment(text, val_data=str(tmp_path / "val"), first_data=str(tmp_path / "first.txt")).corpus
    assert [bytes(document[1:].tolist()).decode() for document in corpus.val.documents()] == [new]


@pytest.mark.parametrize("loses_cache", [False, True])
def test_it_is_not_scored_by_a_probe_or_after_init_from(tmp_path, text, digits, loses_cache, cache):  # noqa: F811
    train(tmp_path / "run", text, first_data=digits, first_iters=2, tokenizer="byte")
    train(tmp_path / "later", text, init_from=tmp_path / "run", tokenizer="byte")
    assert load(tmp_path / "later")["settings"]["first_data"] == ""
    if loses_cache:
        shutil.rmtree(cache)
    for run in ("run", "later"):
        with pytest.raises(UserError, match="none of it is held out"):
            evaluate(tmp_path / run, data=str(digits), **QUICK)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"first_data": "sotu", "first_iters": 500}, "leaves none of the 500 updates"),
        ({"first_data": "task:copy"}, "from one text to another"),
        ({"first_data": "recall"}, "from one text to another"),
        ({"first_data": "sotu", "data": "task:copy"}, "from one text to another"),
        ({"first_data": "nowhere.txt"}, "no file matches"),
    ],
)
def test_what_cannot_work_is_refused(text, settings, message):
    with pytest.raises(UserError, match=message):
        plan(Settings.of(**{"data": str(text), "tokenizer": "byte"} | settings), None)


def test_a_first_text_that_is_too_short_or_is_the_main_one_is_refused(tmp_path, text):
    (tmp_path / "short.txt").write_text("abc")
    with pytest.raises(UserError, match=r"short\.txt has 4 training tokens"):
        experiment(text, first_data=str(tmp_path / "short.txt"))
    with pytest.raises(UserError, match="none of it is held out"):
        experiment(text, first_data=str(text))


@pytest.mark.slow
def test_a_study_compares_it_with_a_control_and_notices_when_it_changes(tmp_path, text, digits):
    size = {"n_layer": 1, "n_embd": 16, "block_size": 16, "max_iters": 4, "tokenizer": "byte", "wandb": "disabled"}
    study = {"posenc": "rope", "seed": [0, 1], "first_data": ["", digits], "first_iters": 2, "probes": "length"}
    folder = ablate(data=text, out_dir=tmp_path / "study", **size, **study)
    assert "not comparable" not in (folder / "report.md").read_text()
    digits.write_text("other " * 1000)
    with pytest.raises(UserError, match="before the text changed"):
        ablate(data=text, out_dir=tmp_path / "study", **size, **study)
