"""Fair by construction: batches, validation targets and the optimizer."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from corpora import save
from models import randomised
from scripts import tiny

from data.examples import IGNORE
from data.loader import Loader, validation_windows
from data.recall import recall_windows
from data.tokenizer import ByteTokenizer
from lab.training.experiment import Experiment, plan
from lab.training.processes import World
from optim import Muon, make_optimizers, orthogonalize
from posenc import ENCODINGS
from settings import Settings
from train import schedule, validate

CPU = torch.device("cpu")


def loader(text, **changes):
    return plan(tiny(**{"data": text} | changes), None).loader()


def split_of(folder, tokens):
    return save(folder, ByteTokenizer(), [], [np.asarray(tokens)]).val


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"objective": "mlm", "random_positions": 100},
        {"data": "recall"},
        {"sampling": "epochs"},
        {"scramble": "words", "objective": "mlm"},
    ],
)
def test_a_batch_depends_on_seed_and_step_alone(text, extra):
    whole = loader(text, **extra).batch(7, range(6))
    other = loader(text, posenc="t5", batch_size=2, gradient_accumulation_steps=3, eval_interval=1, **extra)
    other.batch(3, range(6))
    parts = [other.batch(7, rows) for rows in (range(1), range(1, 6))]
    for array, pieces in zip(whole, zip(*parts)):
        assert array is pieces[0] or np.array_equal(array, np.concatenate(pieces))
    assert not np.array_equal(whole[0], other.batch(8, range(6))[0])
    assert not np.array_equal(whole[0], replace(other, seed=1).batch(7, range(6))[0])
    assert (whole[1] != IGNORE).sum() == other.count_targets(0)


def test_targets_are_the_next_tokens_or_the_masked_ones(text):
    x, y, pos = loader(text).batch(0, range(6))
    assert pos is None and np.array_equal(x[:, 1:], y[:, :-1])
    masked = loader(text, objective="mlm")
    inputs, targets, _ = masked.batch(0, range(6))
    hidden = inputs == masked.mask_id
    assert masked.mask_id == masked.corpus.tokenizer.vocab_size and (hidden.sum(1) == 5).all()
    assert np.array_equal(np.where(hidden, targets, inputs), y) and (targets[~hidden] == IGNORE).all()


def test_an_epoch_has_nearly_every_target_and_none_twice(tmp_path):
    corpus = save(tmp_path, ByteTokenizer(), [np.arange(250)], [np.arange(9)])  # a token tells its own place
    in_epochs = Loader(corpus, seed=0, sequences=7, length=8, in_epochs=True)
    rows = np.concatenate([in_epochs.batch(step, range(7))[1] for step in range(30)])
    epochs = rows.reshape(7, 30 * 8)  # 31 windows would fit, and steps straddle the epochs
    assert all(len(set(targets)) == 240 for targets in epochs)
    assert all((np.diff(targets) < 0).sum() > 5 for targets in epochs)
    assert len({targets.min() for targets in epochs}) > 2
    assert np.array_equal(replace(in_epochs, skipped_steps=4).batch(1, range(7))[1], rows[35:42])


def test_a_text_of_one_window_has_epochs_of_that_window(tmp_path):
    corpus = save(tmp_path, ByteTokenizer(), [np.arange(9)], [np.arange(9)])
    _, targets, _ = Loader(corpus, seed=0, sequences=3, length=8, in_epochs=True).batch(5, range(3))
    assert targets.tolist() == [list(range(1, 9))] * 3


def test_random_positions_are_sorted_and_spread(text):
    pos = loader(text, random_positions=500).batch(0, range(6))[2]
    assert (np.diff(pos) > 0).all() and pos.min() >= 0 and 400 < pos.max() < 500


def test_recall_windows_end_in_a_repeated_span():
    for row in recall_windows(np.random.default_rng(0), 200, 65, 1.0):
        assert any(np.array_equal(row[-4:], row[-4 - period : -period]) for period in range(2, 61))


def test_101_tokens_in_windows_of_16_are_100_targets_of_equal_weight(tmp_path):
    corpus = save(tmp_path, ByteTokenizer(), [], [np.arange(101)])
    windows = validation_windows(corpus.val, 16, 10**6, None)
    assert np.concatenate([y for _, y in windows]).tolist() == list(range(1, 101))
    model, nats = randomised(vocab_size=257, dropout=0.5), 0.0
    for a in range(0, 100, 16):
        x = torch.arange(a, min(a + 16, 100))
        nats -= model(x[None])[0].double().log_softmax(-1)[range(len(x)), x + 1].sum().item()
    experiment = Experiment(Settings(block_size=16, batch_size=2), corpus, model.config)
    scores = validate(model.train(), experiment, World(CPU), torch.float32)
    assert (scores["val_loss"], scores["val_bpb"]) == pytest.approx((nats / 100, nats / 100 / math.log(2)), rel=1e-6)
    assert model.training


@pytest.mark.parametrize("mask", [None, 257])
def test_validation_targets_do_not_depend_on_the_window(tmp_path, mask):
    split = split_of(tmp_path, np.random.default_rng(0).integers(256, size=50000))
    a, b = (np.concatenate([y for _, y in validation_windows(split, size, 16384, mask)]) for size in (64, 100))
    assert len(a) == 16384 and np.array_equal(a, b)


@pytest.mark.parametrize("warmup", [0, 10, 50])
@pytest.mark.parametrize("decay", [0, 0.6, 1])
def test_rates_are_finite_and_positive(warmup, decay):
    s = Settings(max_iters=10, warmup_iters=warmup, decay_share=decay)
    assert all(0 < schedule(step, s) <= 1 for step in range(10))


def test_the_schedule_rises_holds_and_falls():
    s = Settings(max_iters=10, warmup_iters=1, decay_share=0.4)
    assert [schedule(step, s) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("shape", [(32, 128), (260, 520)])
def test_orthogonalize_keeps_the_singular_vectors_and_levels_the_values(shape):
    x = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-4, 50])[:, None, None]
    u, _, vh = torch.linalg.svd(x.double(), full_matrices=False)
    inner = u.mT @ orthogonalize(x).double() @ vh.mT
    values = inner.diagonal(dim1=1, dim2=2)
    assert (values - 1).abs().max() < 0.35 and (inner - values.diag_embed()).abs().max() < 1e-3
    assert not orthogonalize(torch.zeros(1, *shape)).any()


@pytest.mark.parametrize("shape", [(24, 8), (8, 24)])
def test_muon_moves_as_torchs_does(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(2))
    optimizers = Muon([ours], 0.1, 0.9, 0.5), torch.optim.Muon([theirs], lr=0.1, momentum=0.9, weight_decay=0.5)
    for _ in range(5):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    # Each levels singular values only to within 0.3, with its own polynomials.
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.95
    assert 0.8 < ours.norm() / theirs.norm() < 1.3


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_parameter_has_exactly_one_optimizer(optimizer):
    for name in (*ENCODINGS, "t5+kerple/fox"):
        model = randomised(name, bias=True)
        groups = [group for o in make_optimizers(model, Settings(optimizer=optimizer)) for group in o.param_groups]
        assert sorted(id(p) for group in groups for p in group["params"]) == sorted(map(id, model.parameters()))
