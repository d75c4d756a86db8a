"""The probe `hits`, the verdict, the scaffold and `copy_gain`, on controls whose answers are known."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from corpora import save
from models import randomised, tokens
from scripts import load, metrics, printed, same_weights, train
from test_probes import BYTES, Copier

from data.errors import UserError
from data.prepare import prepare
from eval import evaluate
from lab.checkpoint import load_model
from lab.probes.held_out import LoadedRun, ProbedText
from lab.probes.hits import hit_distances, hits
from lab.probes.inputs import ProbeInput
from lab.probes.options import EvalOptions
from lab.probes.run import run_probes
from lab.probes.verdict import RULE, judge
from lab.training.scaffold import Scaffold, wire_for_copying
from model import GPT, GPTConfig
from settings import Settings


def repeating_documents():
    """Random tokens, in which the last stretch repeats one from 40, 100, 200 or 400 tokens before."""
    rng, documents = np.random.default_rng(0), []
    for distance in (40, 100, 200, 400) * 4:
        text = rng.integers(1, 256, 513)
        text[-30:] = text[-30 - distance : -distance]
        documents.append(text)
    return documents


def hit_rows(model):
    probe = ProbeInput(model, BYTES, repeating_documents(), [64, 512], 512, samples=16)
    return {(row.probe, row.x): row for row in hits(probe)}


def test_a_model_that_sees_only_its_last_l_tokens_gains_nothing_on_hits():
    config = {"vocab_size": 257, "block_size": 64, "n_layer": 1}
    local, unlimited = hit_rows(randomised("rope:window=64", **config)), hit_rows(randomised("rope", **config))
    for x in (128, 256, 512):
        assert local["hits", x].n >= 4 and abs(local["hits", x].value) < 1e-4 < abs(unlimited["hits", x].value)
        assert local["hits", x].targets == unlimited["hits", x].targets


@pytest.mark.parametrize("reach", [64, 128, 256, 512])
def test_a_copier_gains_on_hits_up_to_its_reach_and_not_beyond(reach):
    rows = hit_rows(Copier(reach))
    for x in (128, 256, 512):
        gain = rows["hits", x].value
        assert 0.7 * math.log(257) < gain < math.log(257) if x <= reach else abs(gain) < 1e-6
        assert abs(rows["hits_other", x].value) < 0.05


def test_a_hit_is_a_rare_pair_at_the_distance_of_its_latest_occurrence(tmp_path):
    span = np.array([[1, 2, 9, 1, 2, 3, 4, 8, 1, 2, 7, 3, 4]])
    probe = ProbeInput(None, BYTES, list(span))
    assert hit_distances(probe, span, 5).tolist() == [[0, 5, 0, 0, 6]]
    common = save(tmp_path, BYTES, [np.array([3, 4] * 50)], []).train
    assert hit_distances(replace(probe, training=common), span, 5).tolist() == [[0, 5, 0, 0, 0]]


FLAT = {8: 3.0, 16: 3.0, 32: 3.05, 64: 2.9}
GAINS = {8: 1.0, 16: 1.0, 32: 1.0, 64: 1.0}


@pytest.mark.parametrize(
    ("losses", "hits", "recall", "words"),
    [
        (FLAT | {16: 3.2}, GAINS, GAINS, "breaks at 16 tokens (2x)"),
        (FLAT | {16: math.nan}, {}, {}, "breaks at 16 tokens (2x)"),
        (FLAT, GAINS, GAINS, "uses far context up to 64 tokens (8x)"),
        (FLAT, GAINS | {32: 0.1}, GAINS, "uses far context up to 16 tokens (2x)"),
        (FLAT | {64: 4.0}, GAINS, GAINS, "uses far context up to 32 tokens (4x), and breaks at 64 tokens (8x)"),
        (FLAT, {}, GAINS, "uses far context up to 64 tokens (8x), by recall alone"),
        (FLAT | {16: 2.5}, GAINS, {8: 0.0}, "ignores far context, and does not break up to 64 tokens (8x)"),
        (FLAT, {}, {}, "does not break up to 64 tokens (8x); whether it uses far context was not measured"),
        ({8: 3.0}, {}, {}, ""),
    ],
)
def test_the_verdict_follows_its_rule(losses, hits, recall, words):
    rises = {x: loss - losses[8] for x, loss in losses.items() if x > 8}
    intervals = ({x: (value, None, None) for x, value in values.items()} for values in (rises, hits, recall))
    assert judge(8, *intervals).words == words


def test_the_rule_does_not_give_an_accuracy_in_nats():
    assert "0.25 nats" not in RULE and "synthetic task is an accuracy" in RULE


@pytest.mark.parametrize("method", ["linear", "ntk", "yarn", "llama3", "selfextend"])
def test_a_verdict_rests_on_one_model_at_each_length(method, monkeypatch):
    """The control is the method with that length's options spelt out, which fixes the model for all probes."""
    run = LoadedRun(
        "run",
        randomised(vocab_size=257, n_layer=1, block_size=32),
        BYTES,
        ProbedText(None, documents=repeating_documents()),
        False,
        {},
    )
    fixed = "selfextend:group=8" if method == "selfextend" else f"{method}:factor=2"
    options = EvalOptions(probes=("length", "hits", "recall"), lengths=(32, 64), reach=512, samples=16)
    judged = []
    monkeypatch.setattr("lab.probes.verdict.judge", lambda _, *values: judged.append(values) or judge(32, *values))
    rows = sum(run_probes(run, [run], replace(options, extend=(method, fixed)), None), [])
    far = [row.value for row in rows if (row.probe, row.x) == ("length", 64)]
    own, control = ([loss, *gains[64], *recall[32]] for loss, (_, gains, recall) in zip(far, judged))
    assert own == control and not np.isnan(own).any()
    assert len({row.key for row in rows}) == len(rows)


@torch.no_grad()
def test_the_scaffold_copies_before_any_training_and_only_in_training_mode():
    torch.manual_seed(0)
    model = GPT(GPTConfig(vocab_size=500, n_layer=2, posenc="none"))
    wire_for_copying(model, seed=0)
    text = tokens(8, 20, vocab_size=500).repeat(1, 2)
    plain = model(text)
    scaffold = Scaffold(model, Settings(scaffold=0.7, max_iters=100))

    def logit_of_the_repeat():
        return model(text)[:, 20:-1].gather(-1, text[:, 21:, None]).mean()

    weights = []
    for step in (0, 30, 50, 70, 99):
        scaffold.fade(step)
        weights.append(scaffold.weight.item())
    assert weights == pytest.approx([1, 1, 0.5, 0, 0]) and torch.equal(model(text), plain)
    unaided = logit_of_the_repeat()
    scaffold.fade(0)
    assert logit_of_the_repeat() > 3 * unaided
    assert torch.equal(model.eval()(text), plain)


@pytest.mark.slow
def test_a_scaffolded_run_resumes_exactly_and_ends_as_a_plain_model(tmp_path, text, trained):
    whole, paused = tmp_path / "whole", tmp_path / "paused"
    settings = {"scaffold": 0.5, "dropout": 0.1, "eval_tokens": 10**6}
    train(whole, text, **settings)
    train(paused, text, stop_at=6, **settings)
    assert "still relied on its scaffold" in printed(evaluate, paused, text="a dog")
    train(paused, text, **settings)
    assert same_weights(whole, paused) and not same_weights(whole, trained)
    assert load(whole)["model"].keys() == load(trained)["model"].keys()

    model, tokenizer = load_model(whole)
    val = torch.from_numpy(prepare(text, tokenizer).val.tokens.astype(np.int64))
    windows = zip(val[:-1].split(32), val[1:].split(32))
    nats = sum(torch.nn.functional.cross_entropy(model(x[None])[0], y, reduction="sum") for x, y in windows)
    assert metrics(whole, "val_loss")[-1][1] == pytest.approx(nats.item() / (len(val) - 1), abs=1e-5)
    with pytest.raises(UserError, match="scaffold does not apply.*init_from"):
        train(tmp_path / "more", text, scaffold=0.5, init_from=trained)


def test_eval_computes_a_scaffolded_runs_last_validation_loss(tmp_path):
    """With one validation document of whole windows, `chunked` has the very targets of validation."""
    (tmp_path / "a.txt").write_text("".join(np.random.default_rng(0).choice(list("abc "), 5120)))
    train(tmp_path / "run", tmp_path / "a.txt", scaffold=0.5)
    [row] = evaluate(tmp_path / "run", probes="chunked", lengths=32, reach=512, extend="plain", no_figures=True)
    assert row["value"] == pytest.approx(metrics(tmp_path / "run", "val_loss")[-1][1], abs=1e-6)


def test_copy_gain_is_recall_at_a_quarter_of_the_training_length(trained):
    rows = evaluate(trained, probes="recall", samples=2, out_dir=trained.parent / "recall", no_figures=True)
    assert rows[0]["x"] == 8 and metrics(trained, "copy_gain") == [(20, pytest.approx(rows[0]["value"], abs=1e-6))]
