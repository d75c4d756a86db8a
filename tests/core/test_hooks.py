"""Position as today's models do it: canon, sink, inkling, lerope and their hooks; qk_gain; sums of methods."""

import math
import re
from dataclasses import replace
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch
from models import randomised, tokens
from scripts import ROOT, example, train
from test_attention import masks as masks
from test_contract import through_cache
from test_encodings import LAYER, C, D, H, K, Q, T, X, attention, check, dot, make, masked
from test_encodings import several_chunks as several_chunks
from torch import nn
from torch.testing import assert_close

import posenc
from data.errors import UserError
from eval import evaluate
from lab.inference.extend import Extension
from lab.inference.scoring import has_shortcuts
from lab.plugins import plugged_in
from lab.probes.inspect import attention_weights
from lab.transfer import convert_rope
from lab.weights import from_weights
from model import GPT, GPTConfig
from sample import sample

IDX = tokens(2, 12)


def conv1d(weight):
    """torch's own causal depthwise convolution, with these (size, C) weights by distance."""
    size, width = weight.shape
    conv = nn.Conv1d(width, width, size, padding=size - 1, groups=width, bias=False)
    conv.weight.copy_(weight.flip(0).T[:, None])
    return lambda x: conv(x.mT)[..., : x.size(1)].mT


@pytest.mark.parametrize("size", [2, 4, 20])
@pytest.mark.parametrize("parallel", [False, True])
def test_canon_is_conv1d_after_both_norms(size, parallel):
    model, plain = (randomised(spec, parallel=parallel) for spec in (f"canon:size={size}", "none"))
    plain.load_state_dict(model.state_dict(), strict=False)
    for block, weights in zip(plain.blocks, model.posenc.w):
        for norm, conv in zip((block.attn_norm, block.mlp_norm), map(conv1d, weights)):
            norm.register_forward_hook(lambda _, __, h, conv=conv: h + conv(h))
    assert_close(model(IDX), plain(IDX), atol=2e-5, rtol=0)


def test_canon_keeps_the_fused_kernel(masks):
    model = randomised("rope+canon")
    cache = model.new_cache()
    masks.clear()
    model(IDX, cache=cache)
    assert masks == [None, None]


def test_sink_equals_gpt_oss(hf):
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    encoding = make("sink")
    module = SimpleNamespace(num_key_value_groups=1, sinks=encoding.logit[LAYER], training=False)
    _, theirs = eager_attention_forward(module, Q, K, K, masked(torch.zeros(T, T)), D**-0.5)
    assert_close(attention(encoding), theirs, atol=1e-6, rtol=0)


def test_inspect_shows_what_a_sink_leaves():
    model = randomised("rope+sink")
    assert (attention_weights(model, IDX[0]).sum(-1) < 0.999).all()
    model.posenc.members[1].logit.fill_(-100)
    assert_close(attention_weights(model, IDX[0]).sum(-1), torch.ones(2, 4, 12))


def test_inkling_equals_transformers(hf):
    from transformers.models.inkling.modeling_inkling import InklingRelativeLogits

    encoding = make("inkling:rank=5")
    assert encoding.extent == 8
    theirs = InklingRelativeLogits(5, 8)
    theirs.proj.copy_(encoding.profiles[LAYER])
    states = (X @ encoding.w[LAYER].T).view(1, T, H, 5)
    for pos in (None, torch.arange(T)[None] * 3 // 2):
        ids = torch.arange(T) if pos is None else pos[0]
        check(encoding, dot() + theirs(states, ids, ids), pos=pos)


@pytest.mark.parametrize("factor", [1.0, 4.0])
def test_lerope_equals_mistral_large_4(hf, factor):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
    from transformers.models.mistral_large4.modeling_mistral_large4 import MistralLarge4TextRotaryEmbedding

    encoding = make(f"lerope:layout=half:scaling=linear:factor={factor}")
    parameters = {"rope_type": "linear", "factor": factor, "rope_theta": 10000.0}
    config = hf.LlamaConfig(hidden_size=C, num_attention_heads=H, rope_parameters=parameters)
    theirs = MistralLarge4TextRotaryEmbedding(config)
    theirs.alpha.copy_(encoding.a)
    check(encoding, dot(*apply_rotary_pos_emb(Q, K, *theirs(Q, torch.arange(T)[None]))))


def test_lerope_starts_as_rope_and_changes_its_pairing():
    model, rope = randomised("lerope"), randomised("rope")
    assert_close(convert_rope(model, "half")(IDX), model(IDX), atol=1e-4, rtol=0)
    model.load_state_dict(rope.state_dict() | {"posenc.a": posenc.build("lerope", model.config.shape).a})
    assert torch.equal(model(IDX), rope(IDX))


@pytest.mark.parametrize("method", ["ntk", "yarn", "llama3"])
def test_lerope_refuses_scalings_that_go_by_untrained_frequencies(method):
    with pytest.raises(posenc.EncodingError, match=f"{method} scaling does not apply to lerope"):
        Extension(method).apply(randomised("lerope"), 64)


@pytest.mark.parametrize("spec", ["sink+sink", "canon:size=1", "inkling:rank=0"])
def test_refusals(spec):
    with pytest.raises(posenc.EncodingError, match="only one can|at least"):
        randomised(spec)


def test_qk_gain_is_a_power_of_each_heads_weights():
    model = randomised(qk_gain=True, n_layer=1, n_kv_head=2)
    gain = model.blocks[0].attn.qk_gain
    gain.fill_(1)
    expected = attention_weights(model, IDX[0])[0] ** torch.arange(1, 5)[:, None, None]
    gain.copy_(torch.arange(1, 5))
    assert_close(attention_weights(model, IDX[0])[0], expected / expected.sum(-1, keepdim=True))
    assert_close(through_cache(model, IDX, [5, 1, 6]), model(IDX), atol=1e-4, rtol=0)
    assert not [name for name in GPT(GPTConfig(n_layer=1)).state_dict() if "gain" in name]


def test_the_docs_two_short_plugins_do_what_they_say(tmp_path):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/add-an-encoding.md").read_text(), re.DOTALL)
    (tmp_path / "short.py").write_text("\n".join(code))
    with plugged_in([str(tmp_path / "short.py")]):
        assert_close(attention(make("sigmoid")), masked(dot() - math.log(16)).sigmoid())
        assert_close(make("smear").mix_input(X, 0, "attention")[:, 1:], (X[:, 1:] + X[:, :-1]) / 2)
        model = randomised("rope:window=5+smear+sigmoid/alibi+smear")
        assert_close(through_cache(model, IDX, [5, 1, 1, 5]), model(IDX), atol=1e-4, rtol=0)
        assert has_shortcuts(model)


def models_of_the_docs():
    page = (ROOT / "docs/encodings.md").read_text().partition("## What today's models use")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| ([^|]+) \| `([^`]+)`", page, re.MULTILINE))


def bases_and_windows(model):
    layers = [model.posenc.in_layer(layer) for layer in range(12)]
    ropes = [next((part for part in layer.simple_parts if part.name == "rope"), None) for layer in layers]
    bases = [rope.base if rope and not rope.skips(i) else None for i, rope in enumerate(ropes)]
    return bases, [layer.attention_window > 0 for layer in layers]


CONFIGS = {
    "SmolLM3": "SmolLM3Config",
    "Command A": "Cohere2Config",
    "Gemma 3": "Gemma3TextConfig",
    "gpt-oss": "GptOssConfig",
    "ModernBERT": "ModernBertConfig",
    "Llama 4": "Llama4TextConfig",
    "Inkling": "InklingTextConfig",
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_docs_spec_of_a_model_runs_and_has_its_layers(name, hf):
    model = randomised(models_of_the_docs()[name], n_layer=12, block_size=128, causal=name != "ModernBERT")
    assert model(tokens(1, 40)).isfinite().all()
    config = getattr(hf, CONFIGS[name])()
    is_local = [kind not in ("full_attention", "hybrid") for kind in config.layer_types[:12]]
    has_rope = is_local if name == "Command A" else getattr(config, "no_rope_layers", [name != "Inkling"] * 12)
    bases = [
        config.rope_parameters.get(kind, config.rope_parameters)["rope_theta"] if turns else None
        for kind, turns in zip(config.layer_types[:12], has_rope)
    ]
    assert bases_and_windows(model) == (bases, is_local)


@pytest.mark.parametrize(
    ("spec", "methods", "same_spec", "config"),
    [
        ("rope", "rerope+logn", "rope:rerope=8", {"logn": True}),
        ("rope", "logn+yarn:factor=1e+1+rerope:size=4", "rope:rerope=4:scaling=yarn:factor=10", {"logn": True}),
        ("alibi", "window:size=24+logn", "alibi", {"logn": True, "window": 24}),
        ("learned", "window+linear", "learned:size=16:scaling=linear:factor=3", {"window": 16}),
    ],
)
def test_methods_combine_in_any_order(spec, methods, same_spec, config):
    model, idx = randomised(spec), tokens(1, 48)
    expected = from_weights(replace(model.config, posenc=same_spec, **config), model.state_dict())(idx)
    extension = Extension.parse(methods)
    assert Extension.parse(str(extension)) == extension
    for order in permutations(re.split(posenc.PLUS, methods)):
        extended = Extension.parse("+".join(order)).apply(model, 48)
        assert_close(through_cache(extended, idx, [30, 1, 17]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "methods", ["ntk+logn+yarn", "selfextend+rerope", "logn+crop", "plain+logn", "window+window:size=4", "logn+"]
)
def test_methods_that_contradict_each_other_are_refused(methods):
    with pytest.raises(UserError, match="do not combine|unknown extension method"):
        Extension.parse(methods)


def test_each_method_of_a_sum_must_apply():
    with pytest.raises(posenc.EncodingError, match="rerope applies to rope"):
        Extension.parse("logn+rerope").apply(randomised("alibi"), 48)
    assert str(Extension.parse("logn+yarn").with_room(48, 16)) == "logn+yarn:factor=6"


def test_the_scripts_take_a_sum_of_methods(trained, tmp_path):
    methods = ["rerope", "logn", "rerope+logn"]
    rows = evaluate(trained, probes="length", lengths=128, extend=methods, samples=2, no_figures=True, out_dir=tmp_path)
    losses = {row["variant"]: row["value"] for row in rows}
    assert list(losses) == methods and len(set(losses.values())) == 3
    assert sample(trained, extend="rerope+logn", max_new_tokens=40)


def test_the_readmes_encoding_trains(tmp_path, text):
    (tmp_path / "mine.py").write_text(example("../README.md"))
    assert "validation" in train(tmp_path / "run", text, plugin=tmp_path / "mine.py", posenc="root", max_iters=2)


def test_an_encoding_with_a_path_among_its_options_runs_in_any_precision(monkeypatch):
    class Mine(posenc.Encoding):
        name = "mine"
        file: str = ""

        def setup(self):
            self.parts = torch.nn.Parameter(torch.eye(self.shape.head_dim))

        def rotate(self, q, k, pos, layer):
            return q @ self.parts, k @ self.parts

    monkeypatch.setitem(posenc.ENCODINGS, "mine", Mine)
    model, idx = randomised("mine:file=tables/a+b.pt"), tokens(1, 9)
    exact = model(idx)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.posenc.file == "tables/a+b.pt" and (model(idx) - exact).norm() < 0.05 * exact.norm()
