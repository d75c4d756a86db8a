"""Training on text whose order is destroyed."""

import numpy as np
import pytest
import torch
from scripts import same_weights, tiny, train

from data.errors import UserError
from eval import evaluate
from lab.training.experiment import plan
from lab.training.processes import World
from model import GPT
from train import validate

CPU = torch.device("cpu")


def sequences(text, scramble):
    """A step's rows as strings, each with its last target."""
    loader = plan(tiny(data=text, scramble=scramble, block_size=150), None).loader()
    inputs, targets, _ = loader.batch(0, range(6))
    assert np.array_equal(inputs[:, 1:], targets[:, :-1])
    rows = [loader.corpus.tokenizer.decode([*x.tolist(), int(y[-1])]) for x, y in zip(inputs, targets)]
    return [row.removesuffix(" ") for row in rows]


def words_of(text, scramble):
    """For the rows within one document: their words, real and scrambled."""
    pairs = zip(sequences(text, "none"), sequences(text, scramble))
    found = [(real.split(), changed.split()) for real, changed in pairs if len(real) == 151 and "." in real]
    assert len(found) >= 2
    return found


def test_words_are_shuffled_whole(text):
    for real, changed in words_of(text, "words"):
        assert sorted(real) == sorted(changed)
        assert np.mean([a != b for a, b in zip(real, changed)]) > 0.6


def test_a_window_keeps_each_word_among_its_five(text):
    for real, changed in words_of(text, "words:window=5"):
        assert real != changed
        assert all(sorted(real[i : i + 5]) == sorted(changed[i : i + 5]) for i in range(1, len(real), 5))


def test_reverse_turns_the_words_round_and_not_their_letters(text):
    for real, changed in words_of(text, "reverse"):
        assert changed == [real[0], *real[-2:0:-1], real[-1]]


def test_sentences_move_whole(text):
    for real, changed in words_of(text, "sentences"):
        whole_sentences = " ".join(real[1:-1]).split(". ")[1:-1]
        assert real != changed and sorted(real) == sorted(changed)
        assert len(whole_sentences) > 2 and all(sentence in " ".join(changed) for sentence in whole_sentences)


@pytest.mark.parametrize("spec", ["word", "true", "", "reverse:window=5", "words:size=5", "words:window=1"])
def test_a_mistyped_scramble_is_refused(text, spec):
    with pytest.raises(UserError, match="scramble is none, words|window takes a whole number"):
        plan(tiny(data=text, scramble=spec), None)


def test_the_recall_task_is_refused():
    with pytest.raises(UserError, match="real text"):
        plan(tiny(data="recall", scramble="words"), None)


def test_validation_reads_the_real_text(text):
    real, scrambled = (plan(tiny(data=text, scramble=spec), None) for spec in ("none", "words"))
    model = GPT(real.config)
    real_scores, scores = (validate(model, each, World(CPU), torch.float32) for each in (real, scrambled))
    assert scores == real_scores


def test_a_scrambled_run_resumes_exactly(tmp_path, text):
    train(tmp_path / "whole", text, scramble="words", max_iters=6)
    train(tmp_path / "paused", text, scramble="words", max_iters=6, stop_at=3)
    with pytest.raises(UserError, match="scramble was words, now none"):
        train(tmp_path / "paused", text, max_iters=6)
    train(tmp_path / "paused", text, scramble="words", max_iters=6)
    assert same_weights(tmp_path / "whole", tmp_path / "paused")


@pytest.mark.slow
def test_a_model_trained_on_shuffled_words_loses_far_less_to_shuffling_than_its_twin(tmp_path, text):
    rise = {}
    for spec in ("none", "words"):
        train(tmp_path / spec, text, scramble=spec, max_iters=120, n_embd=32, log_interval=120)
        rows = evaluate(tmp_path / spec, probes="order", samples=16, no_figures=True)
        [rise[spec]] = [row["value"] for row in rows if (row["variant"], row["x"]) == ("shuffle", 1)]
    assert rise["none"] > 0.1 and abs(rise["words"]) < rise["none"] / 5
