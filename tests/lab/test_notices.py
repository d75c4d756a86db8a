"""The notices and refusals that keep a user from a wrong number."""

import pytest
from models import randomised
from scripts import TINY, printed, tiny, train
from test_study import small

import posenc
from ablate import ablate
from data.errors import UserError
from data.tokenizer import ByteTokenizer
from eval import evaluate
from lab import checkpoint
from lab.inference.extend import Extension
from lab.training.experiment import advice, plan
from settings import read_settings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, ""),
        ({"learning_rate": 1e-3, "optimizer": "adamw"}, ""),
        ({"learning_rate": 1e-3}, "--optimizer=adamw"),
        ({"block_size": 128}, "Raise eval_tokens"),
    ],
)
def test_training_settings(text, settings, words):
    experiment = plan(tiny(data=text, **settings), None)
    said = " ".join(line for line in advice(experiment) if line not in experiment.corpus.notes)
    assert words in said if words else not said


def test_a_scaling_that_an_encoding_ignores_is_not_applicable(monkeypatch):
    class Tilt(posenc.Scalable):
        name = "tilt"

        def distance_bias(self, n, layer):
            return -0.1 * n.abs().float().expand(self.shape.n_head, -1)

    monkeypatch.setitem(posenc.ENCODINGS, "tilt", Tilt)
    with pytest.raises(posenc.EncodingError, match="tilt takes yarn scaling, but it changes nothing"):
        Extension("yarn").apply(randomised("tilt"), 64)


def test_a_preset_that_replaces_an_encoding_is_not_silent():
    assert "alibi" in printed(read_settings, ["rope", "alibi"], {})
    assert not printed(read_settings, ["rope", "gpu"], {})


def test_short_documents_in_a_study_point_to_join(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "line number {i}"}}\n' for i in range(3000)))
    settings = small(tmp_path / "out", tmp_path / "a.jsonl", dry_run=True)
    with pytest.raises(UserError, match="--join"):
        ablate(**settings)
    assert "18 of 18 runs to do" in printed(ablate, **settings, join=True)


def test_what_the_reader_skipped_is_said_on_every_run(tmp_path, text):
    for number, name in enumerate(("train.txt", "valid.txt", "test.txt")):
        (tmp_path / name).write_text((text / f"{number}.txt").read_text())
    assert all("test.txt" in train(tmp_path / "out" / run, tmp_path, max_iters=1) for run in "ab")


def test_a_masked_models_text_has_a_stated_limit(tmp_path):
    model = randomised(vocab_size=258, causal=False, block_size=TINY["block_size"])
    checkpoint.save(checkpoint.pack(model, ByteTokenizer(), iter=0), tmp_path / "ckpt.pt")
    with pytest.raises(UserError, match="its limit is 4,096"):
        evaluate(tmp_path, text="a" * 5000)
