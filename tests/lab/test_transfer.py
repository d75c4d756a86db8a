"""What init_from keeps."""

import pytest
import torch
from models import randomised, tokens
from scripts import metrics, train

from data.errors import UserError
from data.recall import SYMBOLS
from data.tokenizer import BPETokenizer, ByteTokenizer
from lab.checkpoint import pack
from lab.inference.extend import Extension
from lab.inference.scoring import position_ids, score
from lab.training.experiment import plan
from lab.transfer import inherit, take_weights
from model import GPT
from sample import Sampler, generate
from settings import Settings


def continued(text, posenc, /, **given):
    old = randomised(posenc, vocab_size=257)
    source = pack(old, ByteTokenizer())
    new = GPT(plan(Settings.of(data=str(text), **given), source).config).eval()
    return old, new, take_weights(new, source)


@pytest.mark.parametrize(
    ("posenc", "given", "fresh"),
    [
        ("rope:layout=half:base=500", {"block_size": 64}, []),
        ("rope:layout=half", {"posenc": "rope"}, []),
        ("rope", {"posenc": "rope:layout=half"}, []),
        ("sinusoidal:layout=half", {"posenc": "sinusoidal"}, []),
        ("rope:window=4/ssmax", {"block_size": 64}, []),
        ("rope:base=500", {"posenc": "t5+rope"}, ["t5.table"]),
        ("rope:layout=half:base=50", {"posenc": "rope:window=16/rope"}, []),
        ("t5+kerple", {"posenc": "kerple+none+t5"}, []),
        ("t5", {"block_size": 256}, []),
        ("learned", {"block_size": 64}, []),
    ],
)
def test_the_new_model_starts_as_the_old_function(text, posenc, given, fresh):
    old, new, found = continued(text, posenc, **given)
    assert found == fresh
    torch.testing.assert_close(new(tokens(2, 16)), old(tokens(2, 16)), atol=1e-4, rtol=0)


def test_dropping_the_encoding_keeps_the_trunk(text):
    old, new, _ = continued(text, "learned", posenc="none")
    assert all(torch.equal(p, old.get_parameter(name)) for name, p in new.named_parameters())


@pytest.mark.parametrize(
    "given", [{"posenc": "sinusoidal:layout=half"}, {"n_embd": 64}, {"objective": "mlm"}, {"tokenizer": "gpt2"}]
)
def test_what_the_weights_cannot_follow_is_refused(text, given):
    with pytest.raises(UserError, match="init_from"):
        continued(text, "sinusoidal", **given)


def test_random_positions_reach_the_model(tmp_path, text, trained):
    train(tmp_path, text, dropout=0.1, random_positions=512)
    random, usual = (dict(metrics(out, "train_loss")) for out in (tmp_path, trained))
    assert random[1] == usual[1] and random[20] != usual[20]  # the same start and batches, but other positions


def test_a_model_of_random_positions_is_scored_and_sampled_on_such_ids():
    model, x = randomised(random_positions=64), tokens(1, 25)
    pos = position_ids(model, 24)
    assert pos.diff().min() >= 1 and 24 < pos[-1] < 64 and position_ids(model, 64) is None
    assert torch.equal(position_ids(model, 5), position_ids(model, 16)[:5])  # a prefix, as in training
    logits = model(x[:, :-1], pos)[0].detach()
    [losses] = score(model, [(x[0, :-1].numpy(), x[0, 1:].numpy())])
    assert losses == pytest.approx(torch.nn.functional.cross_entropy(logits, x[0, 1:], reduction="none").numpy())
    text = x[0, :5].tolist()
    text += generate(model, text, 20, Sampler(0), Extension())
    assert model(torch.tensor([text[:-1]]), pos)[0, 4:].argmax(-1).tolist() == text[5:]


def test_yarn_after_longer_training_starts_from_the_longer_length(text):
    _, longer, _ = continued(text, "rope", block_size=64)
    assert Extension("yarn").apply(longer, 256).posenc.train_length == 64
    settings = Settings.of(posenc="rope:scaling=yarn:factor=4")
    assert "train_length=64" in inherit(settings, pack(longer, ByteTokenizer())).posenc


def test_a_bpe_model_goes_on_with_the_recall_task():
    tokenizer = BPETokenizer("bpe", [*(bytes([i]) for i in range(256)), b"ab"])
    source = pack(randomised(vocab_size=258), tokenizer)
    inputs, _, _ = plan(Settings.of(data="recall", batch_size=64), source).loader().batch(0, range(64))
    assert set(tokenizer.decode(inputs.flatten())) == set(SYMBOLS)
