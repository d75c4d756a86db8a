"""Every path of `model.attend`, against attention written out in float64."""

import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from models import randomised, tokens
from torch.testing import assert_close

import model as transformer
import posenc
from model import GPTConfig, attend

B, H, S, D, LAYER = 2, 4, 13, 8, 1
cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]


class ByDistance(posenc.Encoding):
    """Differs by head, by layer and by the sign of n, so that no mix-up cancels."""

    def setup(self):
        self.rate = torch.nn.Parameter(torch.tensor([0.3, 0.7, 1.1, 1.9]))

    def distance_bias(self, n, layer):
        return 2 * (self.rate[:, None] * n + layer).sin()


class General(posenc.Encoding):
    def bias(self, c, layer):
        return (0.7 * c.q_pos - 0.4 * c.k_pos + layer).sin() * c.state.mT + c.q[..., :1] * c.k[..., :1].mT


def naive(q, k, v, state, pos, encoding, layer, window):
    causal, pos = encoding.shape.causal, torch.arange(S, device=q.device)[None] if pos is None else pos
    q, k, v = q.double(), *(x.double().repeat_interleave(H // x.size(1), 1) for x in (k, v))
    rows = []
    for i in range(S - q.size(2), S):
        keys = [j for j in range(S) if (j <= i or not causal) and (not window or abs(i - j) < window)]
        query, q_pos, k_pos = q[:, :, i - S, None], pos[:, None, i, None].double(), pos[:, None, keys].double()
        logits = (query * k[:, :, keys]).sum(-1) / math.sqrt(D)  # (B, H, keys)
        if isinstance(encoding, ByDistance):
            logits = logits + 2 * (encoding.rate.double()[:, None] * (q_pos - k_pos) + LAYER).sin()
        if isinstance(encoding, General):
            logits = logits + (0.7 * q_pos - 0.4 * k_pos + LAYER).sin() * state[:, :, keys, 0]
            logits = logits + query[..., 0] * k[:, :, keys, 0]
        rows.append((logits.softmax(-1)[..., None] * v[:, :, keys]).sum(2))
    return torch.stack(rows, 2)


def inputs(kind, queries, causal, window, kv_heads=H, positions="consecutive", device="cpu", flex=False):
    """The arguments of `attend`, up to the window."""
    torch.manual_seed(0)
    config = GPTConfig(n_head=H, n_embd=H * D, causal=causal)
    shapes = (B, H, queries, D), (B, kv_heads, S, D), (B, kv_heads, S, D), (B, H, S, 1)
    q, k, v, state = (torch.randn(shape, device=device, requires_grad=not flex) for shape in shapes)
    pos = {"gaps": 3 * torch.randperm(S)[None].to(device), "rows": tokens(B, S).to(device)}.get(positions)
    return q, k, v, state, pos, kind(config.shape).to(device), LAYER, window


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("positions", ["consecutive", "gaps", "rows"])
@pytest.mark.parametrize(("causal", "queries"), [(True, S), (True, 6), (True, 1), (False, S)])
@pytest.mark.parametrize("kind", [posenc.Encoding, ByDistance, General])
def test_output_and_gradients(kind, causal, queries, positions, device, monkeypatch):
    for window, kv_heads in ((0, H), (0, 2), (3, 1), (S - 1, H), (S, 2)):
        arguments = inputs(kind, queries, causal, window, kv_heads, positions, device)
        q, k, v, state, _, encoding, *_ = arguments
        leaves = [q, k, v, *encoding.parameters(), *([state] if kind is General else [])]
        expected = naive(*arguments)
        expected_gradients = torch.autograd.grad(expected.square().sum(), leaves)
        for chunk in (512, 4):
            monkeypatch.setattr(transformer, "CHUNK", chunk)
            got = attend(*arguments)
            assert_close(got, expected.float(), atol=1e-4, rtol=0)
            assert_close(torch.autograd.grad(got.square().sum(), leaves), expected_gradients, atol=1e-3, rtol=1e-4)
            with torch.no_grad():  # a bias that needs no gradient takes another kernel
                assert_close(attend(*arguments), expected.float(), atol=1e-4, rtol=0)


@pytest.fixture
def masks(monkeypatch):
    """The mask of every call to the fused kernel."""
    seen, fused = [], F.scaled_dot_product_attention

    def spy(q, k, v, mask=None, *args, **kwargs):
        seen.append(mask)
        return fused(q, k, v, mask, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return seen


def test_plain_attention_builds_no_mask_when_decoding(masks):
    model = randomised("rope", n_layer=1)
    cache = model.new_cache()
    for part in tokens(1, 8).split([4, 1, 1, 1, 1], 1):
        model(part, cache=cache)
    assert masks == [None] * 5


def test_a_long_distance_bias_is_a_view_of_one_row(masks, monkeypatch):
    monkeypatch.setattr(transformer, "CHUNK", 4)
    randomised("alibi", n_layer=1)(tokens(1, 12))
    assert [mask.shape[2:] for mask in masks] == [(4, 12), (4, 8), (4, 4)]
    assert {mask.untyped_storage().nbytes() for mask in masks} == {4 * H * 23}


@pytest.mark.parametrize("chunk", [512, 4])
@pytest.mark.parametrize("kind", [posenc.Encoding, ByDistance, General])
def test_dropout_zeroes_some_weights_and_scales_the_rest(kind, chunk, monkeypatch):
    monkeypatch.setattr(transformer, "CHUNK", chunk)
    q, k, _, *rest = inputs(kind, S, causal=False, window=0)
    whole, dropped = (attend(q, k, torch.eye(S).expand(B, H, S, S), *rest, p) for p in (0.0, 0.5))
    assert 0.4 < (dropped == 0).float().mean() < 0.6
    assert_close(dropped, 2 * whole * (dropped != 0))


FLEX = [
    (ByDistance, S, True, 0, H),
    (ByDistance, 6, True, 3, H),
    (ByDistance, S, False, 0, H),
    (posenc.Encoding, S, False, 3, H),
]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("kind", "queries", "causal", "window", "kv_heads"), FLEX)
@torch.no_grad()  # on a CPU, flex_attention has no backward pass
@pytest.mark.slow
def test_flex(kind, queries, causal, window, kv_heads, masks, monkeypatch):
    compiling = SimpleNamespace(is_compiling=lambda: True)  # for the model alone: the compiler must see the real one
    monkeypatch.setattr("model.torch", SimpleNamespace(**vars(torch) | {"compiler": compiling}))
    arguments = inputs(kind, queries, causal, window, kv_heads, flex=True)
    expected = naive(*arguments)
    assert_close(attend(*arguments, flex=True), expected.float(), atol=1e-4, rtol=0)
    assert not masks


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("spec", "window"), [("alibi", 0), ("t5", 0), ("rope", 40)])
def test_compiled_flex_equals_the_fused_kernel(spec, window, device):
    torch.compiler.reset()
    model, idx = randomised(spec, n_layer=1, n_embd=64, window=window).to(device), tokens(2, 200).to(device)
    with torch.set_grad_enabled(device == "cuda"):
        expected = model(idx)
        # Inductor's CPU kernel cannot read a bias that is computed in the same graph, so a CPU only traces.
        model.use_flex(True)
        got = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")(idx)
    assert_close(got, expected, atol=1e-3, rtol=0)
    if device == "cuda":
        ours, theirs = (torch.autograd.grad(y.square().mean(), list(model.parameters())) for y in (got, expected))
        assert_close(ours, theirs, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("outputs", [37, 64])
def test_padding_the_vocabulary_changes_nothing(outputs, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    x, weight = torch.randn(2, 12, 8, requires_grad=True), torch.randn(outputs, 8, requires_grad=True)
    padded, plain = transformer.padded_linear(x, weight), x @ weight.T
    assert_close(padded, plain)
    assert_close(*(torch.autograd.grad(y.logsumexp(-1).mean(), (x, weight)) for y in (padded, plain)))


SCORE = """
import re, sys, torch
from model import GPT, GPTConfig
idx = torch.randint(1024, (1, 8193))
with torch.inference_mode():
    loss = torch.nn.functional.cross_entropy(GPT(GPTConfig(posenc=sys.argv[1])).eval()(idx[:, :-1])[0], idx[0, 1:])
print(loss.item(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("spec", [*posenc.ENCODINGS, "rope:rerope=64", "rope:selfextend=64:group=256"])
def test_8192_tokens_are_scored_in_under_1_5_gb(spec):
    spec = "learned:size=8192" if spec == "learned" else spec
    root = Path(transformer.__file__).parent
    loss, peak = subprocess.check_output([sys.executable, "-c", SCORE, spec], cwd=root, text=True).split()
    print(f"{spec}: {int(peak) * 1024 / 1e9:.2f} GB")
    assert math.isfinite(float(loss))
    assert int(peak) * 1024 < 1.5e9
