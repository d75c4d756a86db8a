"""Sums, one entry a layer, windows and ssmax, against equivalent simple models and float64 loops."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import randomised, tokens
from torch.testing import assert_close

import posenc
from lab.inference.extend import Extension
from model import GPT
from optim import make_optimizers
from sample import Sampler, generate
from settings import Settings

IDX = tokens(2, 40)


def twin(model, **config):
    """The same trunk under an encoding with no parameters of its own."""
    other = GPT(replace(model.config, **config)).eval()
    other.load_state_dict(dict(model.named_parameters()), strict=False)
    return other


@pytest.mark.parametrize(
    ("spec", "config"),
    [
        ("rope/none", {"posenc": "rope:skip_every=2"}),
        ("rope+none", {"posenc": "rope"}),
        ("alibi+rope", {"posenc": "rope+alibi"}),
        ("sinusoidal/none", {"posenc": "sinusoidal"}),
        ("rope:window=5", {"posenc": "rope", "window": 5}),
        ("alibi:window=5/alibi+none:window=5", {"posenc": "alibi", "window": 5}),
    ],
)
def test_a_combination_equals_its_simple_form(spec, config):
    model = randomised(spec, n_layer=4)
    assert torch.equal(model(IDX), twin(model, **config)(IDX))
    assert not torch.allclose(model(IDX), twin(model, posenc="none")(IDX), atol=1e-2)


def test_options_stay_with_their_part_and_plus_binds_tighter_than_slash():
    encoding = randomised("rope:base=1e+6+alibi:window=7/rope:base=50").posenc
    first, second = encoding.in_layer(0), encoding.in_layer(1)
    assert (first.name, first.simple_parts[0].base, first.attention_window) == ("rope+alibi", 1e6, 7)
    assert (second.name, second.base, second.attention_window) == ("rope", 50, 0)
    q, pos = torch.ones(1, 4, 3, 8), torch.arange(3)
    with pytest.raises(posenc.EncodingError, match="differs by layer"):
        encoding.rotate(q, q, pos[None], 3)
    assert_close(encoding.in_layer(3).rotate(q, q, pos[None], 3), second.rotate(q, q, pos[None], 3))
    assert encoding.in_layer(1).distance_bias(pos, 1) is None and encoding.in_layer(2).distance_bias(pos, 2).shape == (
        4,
        3,
    )


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 3])
@torch.no_grad()
def test_a_sum_with_ssmax_against_a_float64_loop(window, causal):
    encoding = randomised(f"rope+alibi:window={window}+ssmax", causal=causal).posenc
    q, k, v = torch.randn(3, 1, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    pos = torch.tensor([0, 2, 3, 7, 8, 20, 21, 22, 40])  # ssmax counts keys, not ids
    turns = torch.exp(1j * pos[:, None].double() * 10000 ** (-torch.arange(4).double() / 4))
    qc, kc = (torch.view_as_complex(x[0].double().unflatten(-1, (4, 2))) * turns for x in (q, k))
    expected = torch.zeros(4, 9, 8, dtype=torch.float64)
    for head in range(4):
        s = encoding.simple_parts[2].log_s[1, head].double().exp()
        for i in range(9):
            keys = [j for j in range(9) if (j <= i or not causal) and (not window or abs(i - j) < window)]
            dots = (qc[head, i] * kc[head, keys].conj()).real.sum(-1) / math.sqrt(8)
            logits = s * math.log(len(keys)) * dots - 4.0 ** -(head + 1) * (pos[i] - pos[keys]).abs()
            expected[head, i] = logits.softmax(0) @ v[0, head, keys].double()
    assert_close(encoding.attend(q, k, v, pos, layer=1)[0], expected.float(), atol=1e-4, rtol=0)


@torch.no_grad()
def test_each_part_keeps_its_own_state_beside_a_part_that_replaces_the_score():
    encoding = randomised("fox+cope+fox").posenc
    x, pos = torch.randn(1, 6, 32), torch.arange(6)
    q, k = torch.randn(2, 1, 4, 6, 8)

    def chunk(part):
        return posenc.Chunk(
            q, k, pos[None, None, :, None], pos[None, None, None], part.state(x, 1), pos[:, None] >= pos
        )

    first, cope, last = encoding.simple_parts
    expected = cope.score(chunk(cope), 1) + first.bias(chunk(first), 1) + last.bias(chunk(last), 1)
    assert_close(encoding.score(chunk(encoding), 1), expected)


def test_sampling_under_windows_by_layer_equals_a_full_pass():
    model, text = randomised("rope:window=3/ssmax/alibi:window=7", n_layer=4), IDX[0, :20].tolist()
    text += generate(model, text, 20, Sampler(0), Extension())
    assert model(torch.tensor([text[:-1]]))[0, 19:].argmax(-1).tolist() == text[20:]


@pytest.mark.parametrize("spec", ["rope:window=4/ssmax", "rope+alibi", "t5:window=4+ssmax/fox"])
def test_layers_that_can_use_the_fused_kernel_do(spec, monkeypatch):
    calls, fused = [], F.scaled_dot_product_attention
    model = randomised(spec)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k))
    model(IDX)
    assert len(calls) == 2


def test_an_extension_method_acts_on_each_part_that_takes_it():
    model = randomised("sinusoidal+rope:window=8/alibi")
    scaled = "rope:window=8:scaling={0}:factor=2.5/alibi"
    for method, spec in (("yarn", f"sinusoidal+{scaled}"), ("linear", f"sinusoidal:scaling={{0}}:factor=2.5+{scaled}")):
        assert torch.equal(Extension(method).apply(model, 40)(IDX), twin(model, posenc=spec.format(method))(IDX))
    with pytest.raises(posenc.EncodingError, match="alibi has no such scale.*t5 has no such scale"):
        Extension("yarn").apply(randomised("alibi/t5"), 40)


def test_logn_counts_keys_and_not_position_ids():
    model, pos = randomised("none", logn=True), torch.arange(40)
    assert torch.equal(model(IDX, 50 * pos), model(IDX, pos))


def test_each_part_learns_at_its_own_rate():
    model = randomised("t5+kerple")
    rates = {
        id(p): group["lr"] for group in make_optimizers(model, Settings())[1].param_groups for p in group["params"]
    }
    t5, kerple = model.posenc.simple_parts
    assert (rates[id(t5.table)], rates[id(kerple.log_r1)]) == pytest.approx((0.1, 0.03))


def test_an_encoding_with_its_own_option_called_window_keeps_it():
    class Own(posenc.Encoding):
        window: int = 4

    encoding = Own(posenc.Shape(1, 1, 2, 8), window="6")
    assert (encoding.window, encoding.attention_window, encoding.options) == (6, 0, {"window": 6})


@pytest.mark.parametrize("spec", ["rope+alibi+ssmax", "rope+fox/shaw+cope", "rope:window=4+canon/harmonic+shift"])
@torch.no_grad()
def test_in_a_combination_of_relative_parts_only_distances_matter(spec):
    model, x = randomised(spec), tokens(2, 12)
    torch.testing.assert_close(model(x, torch.arange(12) + 37), model(x), atol=1e-3, rtol=0)
    assert (model(x, 2 * torch.arange(12)) - model(x)).abs().max() > 1e-2
