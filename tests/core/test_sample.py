from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import randomised, tokens
from scripts import run

from data.errors import UserError
from data.tokenizer import ByteTokenizer
from lab import checkpoint
from lab.inference.extend import METHODS, Extension, default_crop
from lab.weights import from_weights
from posenc import ENCODINGS, EncodingError
from sample import Sampler, generate, sample


def greedy(model, prompt, count, extension):
    return list(generate(model, prompt, count, Sampler(0), extension))


@pytest.mark.parametrize("count", [40, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ENCODINGS)
def test_many_tokens_at_block_size_16(name, count):
    model = randomised(name, n_layer=1)
    drawn = list(generate(model, [1], count, Sampler(5, 0), default_crop(16)))
    assert len(drawn) == count and len(set(drawn)) >= {40: 15, 400: 37}[count]


@pytest.mark.parametrize("method", METHODS)
def test_cached_sampling_equals_rerunning_the_model(method):
    model, text = randomised(), tokens(20).tolist()
    drawn, extended = greedy(model, text, 21, Extension(method)), Extension(method).apply(model, 40)
    for token in drawn:
        assert token == extended(torch.tensor([text[-16:] if method == "crop" else text]))[0, -1].argmax()
        text = [*text, token]


@pytest.mark.parametrize(
    ("spec", "config"),
    [
        ("window", {"window": 16}),
        ("window:size=5", {"window": 5}),
        ("logn", {"logn": True}),
        ("linear", {"posenc": "rope:scaling=linear:factor=4"}),
        ("ntk", {"posenc": "rope:scaling=ntk:factor=4"}),
        ("yarn:factor=2", {"posenc": "rope:scaling=yarn:factor=2"}),
        ("llama3", {"posenc": "rope:scaling=llama3:factor=4"}),
        ("rerope", {"posenc": "rope:rerope=8"}),
        ("selfextend:size=4:group=2", {"posenc": "rope:selfextend=4:group=2"}),
    ],
)
def test_a_method_is_the_model_with_those_options_and_leaves_the_original_alone(spec, config):
    model, x = randomised(), tokens(1, 64)
    before, expected = model(x), from_weights(replace(model.config, **config), model.state_dict())(x)
    assert torch.equal(Extension.parse(spec).apply(model, 64)(x), expected)
    assert not torch.allclose(expected, before, atol=1e-3) and torch.equal(model(x), before)


def test_scaling_a_scaled_model_multiplies_the_factor():
    encoding = Extension("yarn").apply(randomised("rope:scaling=yarn:factor=4:train_length=4"), 32).posenc
    assert (encoding.factor, encoding.train_length) == (8, 4)


@pytest.mark.parametrize(
    ("name", "method", "words"),
    [
        ("learned", "plain", "only 16 positions"),
        ("learned", "window", "only 16 positions"),
        ("sinusoidal", "yarn", "does not apply"),
        ("alibi", "linear", "no such scale"),
        ("t5", "rerope", "applies to rope"),
        ("t5", "selfextend", "applies to rope"),
        ("rope:scaling=ntk:factor=2", "yarn", "already has ntk"),
    ],
)
def test_a_method_that_does_not_fit_says_why(name, method, words):
    with pytest.raises(EncodingError, match=words):
        Extension(method).apply(randomised(name), 17)


@pytest.mark.parametrize(
    "spec", ["yarm", "yarn:size=2", "yarn:factor=0.5", "yarn:factor=nan", "plain:x=1", "crop:stride=1.5"]
)
def test_bad_methods(spec):
    with pytest.raises(UserError):
        Extension.parse(spec)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (Sampler(1, 0), [0.1, 0.5, 0.15, 0.25]),
        (Sampler(0.5, 0), [0.029, 0.725, 0.065, 0.181]),
        (Sampler(1, 2), [0, 2 / 3, 0, 1 / 3]),
        (Sampler(1, 0, 0.8), [0, 0.556, 0.167, 0.278]),
        (Sampler(1, 0, 0), [0, 1, 0, 0]),
        (Sampler(1e-300), [0, 1, 0, 0]),
    ],
)
def test_temperature_top_k_and_top_p(sampler, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()
    counts = torch.tensor([sampler.draw(logits) for _ in range(3000)]).bincount(minlength=4)
    assert (counts / 3000).tolist() == pytest.approx(expected, abs=0.03)
    assert [bool(count) for count in counts] == [bool(p) for p in expected]


def test_a_split_character_is_streamed_whole():
    assert [piece for piece in ByteTokenizer().stream([*"é🙂".encode(), 256]) if piece] == ["é", "🙂", "\n\n"]


def test_a_model_that_was_changed_in_memory(trained):
    options = {"prompt": "a dog", "max_new_tokens": 40, "temperature": 0, "extend": "yarn"}
    model, tokenizer = checkpoint.load_model(trained)
    model.train()  # it has dropout
    assert sample(trained, model=model, **options) == sample(trained, **options) and model.training
    [only_w] = F.one_hot(torch.tensor(tokenizer.encode("w")), tokenizer.vocab_size)
    logits = model.logits
    model.logits = lambda x: logits(x) + 100 * only_w
    assert sample(trained, model=model, **options) == ["a dog" + 40 * "w"]


@pytest.mark.slow
def test_the_script(tmp_path, trained):
    (tmp_path / "prompt.txt").write_bytes("a dog".encode("utf-16"))
    arguments = [trained, "--num_samples=2", "--max_new_tokens=40", "--seed=3", "--top_p=0.95"]
    done = run("sample", *arguments, "--prompt", "a dog")
    first, second = done.out.split("---\n")
    assert first.startswith("a dog") and len(first) >= 46 and first != second
    assert "its last 32 tokens" in done.err
    texts = sample(trained, num_samples=2, max_new_tokens=40, seed=3, top_p=0.95, prompt_file=tmp_path / "prompt.txt")
    assert texts == [first.removesuffix("\n"), second.removesuffix("\n")]
    with pytest.raises(UserError, match="'Z'"):
        sample(trained, prompt="Z")


@pytest.mark.slow
def test_a_console_without_unicode_and_a_table_that_ends(tmp_path):
    checkpoint.save(checkpoint.pack(randomised("learned", vocab_size=257), ByteTokenizer(), iter=0), tmp_path / "m.pt")
    done = run("sample", tmp_path / "m.pt", "--prompt=漢🙂", env={"PYTHONIOENCODING": "cp1252"})
    assert done.out.startswith("\\u6f22\\U0001f642")
    with pytest.raises(UserError, match="only 16 positions"):
        sample(tmp_path / "m.pt", extend="plain")
