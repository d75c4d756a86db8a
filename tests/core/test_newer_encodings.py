"""txl, shift, stickbreaking, path and Self-Extend, each against a float64 loop from its formula."""

import math

import numpy as np
import pytest
import torch
from models import randomised
from test_encodings import LAYER, C, D, H, K, Q, T, X, attention, both_masks, check, loop, make, rope_loop
from test_encodings import several_chunks as several_chunks
from test_far_context import repeating_documents
from test_probes import BYTES
from torch.testing import assert_close

import posenc
from lab.inference.extend import Extension
from lab.probes.hits import hits
from lab.probes.inputs import ProbeInput
from lab.probes.recall import recall

q, k = Q[0].double(), K[0].double()


def txl_loop(encoding):
    u, v, projection = (p[LAYER].double() for p in (encoding.u, encoding.v, encoding.projection))
    w = 10000 ** (-torch.arange(0, C, 2).double() / C)

    def entry(h, i, j):
        r = torch.cat((((i - j) * w).sin(), ((i - j) * w).cos()))
        return ((q[h, i] + u[h, 0]) @ k[h, j] + (q[h, i] + v[h, 0]) @ projection[h] @ r) / math.sqrt(D)

    return loop(entry)


@both_masks
def test_txl(causal):
    encoding = make("txl", causal)
    check(encoding, txl_loop(encoding), atol=5e-5)


def test_the_txl_loop_equals_xlnet(hf):
    encoding = make("txl", causal=False)
    xlnet = hf.XLNetModel(hf.XLNetConfig(vocab_size=2, d_model=C, n_head=H, n_layer=1, d_inner=2)).eval()
    theirs = xlnet.layer[0].rel_attn
    theirs.r_w_bias.copy_(encoding.u[LAYER, :, 0])
    theirs.r_r_bias.copy_(encoding.v[LAYER, :, 0])
    by_distance = torch.einsum("ibc,hdc->ibhd", xlnet.relative_positional_encoding(T, T, 1), encoding.projection[LAYER])
    queries, keys = Q.permute(2, 0, 1, 3), K.permute(2, 0, 1, 3)
    one_hot = torch.eye(T)[:, None, None].expand(T, 1, H, T)
    weights = theirs.rel_attn_core(queries, keys, one_hot, by_distance)
    weights = weights[0] if isinstance(weights, tuple) else weights
    assert_close(weights.permute(1, 2, 0, 3), txl_loop(encoding).softmax(-1).float(), atol=5e-5, rtol=0)


def test_shift():
    encoding = make("shift")
    a = encoding.a_logit[LAYER].double().sigmoid()
    logits = loop(lambda h, i, j: q[h, i] @ (a[h] * k[h, j] + (1 - a[h]) * k[h, max(j - 1, 0)]) / math.sqrt(D))
    check(encoding, logits, k=encoding.mix_keys(K, LAYER))


@pytest.mark.parametrize("spec", ["rope+shift", "shift+rope"])
def test_shift_acts_before_the_other_parts(spec):
    encoding, one_hot = make(spec), torch.eye(T).expand(1, H, T, T)
    [shift] = [part for part in encoding.simple_parts if part.name == "shift"]
    expected = attention(make("rope"), k=shift.mix_keys(K, LAYER))
    assert_close(encoding.attend(Q, K, one_hot, layer=LAYER), expected)


def stick_loop(window=T, gain=2):
    shares, weights = (gain * q @ k.mT / math.sqrt(D)).sigmoid(), torch.zeros(H, T, T, dtype=torch.float64)
    for i in range(T):
        left = torch.ones(H, dtype=torch.float64)
        for j in range(i - 1, max(i - window, -1), -1):
            weights[:, i, j] = left * shares[:, i, j]
            left = left * (1 - shares[:, i, j])
        weights[:, i, i] = left
    return weights[None]


@pytest.mark.parametrize("window", [T, 3])
def test_stickbreaking(window):
    check(make(f"stickbreaking:window={window}"), stick_loop(window).log())


def test_stickbreaking_reaches_far_under_qk_norm():
    keys = -torch.ones(1, 1, 2001, 32)
    keys[:, :, 0] = 1
    first_only = torch.eye(2001, 1)[None, None]
    encoding = posenc.build("stickbreaking", posenc.Shape(1, 1, 32, 128))
    assert encoding.attend(keys.abs(), keys, first_only)[0, 0, -1] > 0.95


def path_loop(encoding):
    w = (X[0].double() @ encoding.to_w[LAYER].double().T).view(T, H, D)
    w = w / w.norm(dim=-1, keepdim=True)
    b = 2 * (X[0].double() @ encoding.to_b[LAYER].double().T).sigmoid()
    logits = torch.zeros(1, H, T, T, dtype=torch.float64)
    for h in range(H):
        for i in range(T):
            carried = q[h, i]
            for j in range(i, -1, -1):
                logits[0, h, i, j] = k[h, j] @ carried / math.sqrt(D)
                carried = carried - b[j, h] * w[j, h] * (w[j, h] @ carried)
    return logits


@pytest.mark.parametrize("block", [64, 7])
def test_path(block, monkeypatch):
    monkeypatch.setattr(posenc.PaTH, "BLOCK", block)
    encoding = make("path")
    check(encoding, path_loop(encoding))


@pytest.mark.parametrize(("size", "group"), [(8, 4), (6, 4), (4, 1)])
def test_selfextend(size, group):
    far = rope_loop(lambda n: n + size - size // group, pos=[i // group for i in range(T)])
    is_far = torch.arange(T)[:, None] - torch.arange(T) >= size
    check(make(f"rope:selfextend={size}:group={group}"), torch.where(is_far, far, rope_loop(lambda n: n)))


@pytest.mark.parametrize(("length", "group"), [(128, 1), (129, 4), (512, 16), (600, 32), (2048, 64), (4096, 127)])
def test_selfextends_default_group_divides_the_window_and_reaches_twice_the_context(length, group):
    encoding = Extension("selfextend").apply(randomised(block_size=128), length).posenc
    assert (encoding.selfextend, encoding.group) == (64 * (group > 1), group)
    assert str(Extension.parse("selfextend:group=8")) == "selfextend:group=8"


@pytest.mark.slow
@pytest.mark.parametrize(("probe", "x", "factor"), [(recall, 128, 2 * (128 + 16) / 64), (hits, 256, 8)])
def test_probes_of_far_context_leave_the_rescalings_room(probe, x, factor):
    methods = [Extension("yarn"), Extension("yarn", factor), Extension("yarn", factor / 2)]
    model = randomised(vocab_size=257, block_size=64)
    rows = list(probe(ProbeInput(model, BYTES, repeating_documents(), [256], 512, methods, samples=16)))
    default, given, usual = (row for row in rows if (row.probe, row.x) == (probe.__name__, x))
    assert default.value == given.value and not np.isclose(default.value, usual.value)
    assert "twice the context" in default.note and "twice" not in given.note
