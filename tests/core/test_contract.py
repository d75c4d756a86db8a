"""What every encoding must do. A class added to `posenc.ENCODINGS` is picked up with no edit here.

`make test` runs each test once for each encoding: conftest.py marks the further cases slow.
"""

import re
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from models import TINY, randomised, tokens
from nanopos.data.loader import IGNORE
from nanopos.data.tokenizer import ByteTokenizer
from nanopos.lab import checkpoint
from nanopos.lab.inference.scoring import score
from nanopos.lab.transfer import convert_rope
from nanopos.lab.weights import from_weights
from nanopos.model import GPT, GPTConfig
from torch.testing import assert_close

from nanopos import model as transformer
from nanopos import posenc

NAMES = list(posenc.ENCODINGS)
SPECS = [
    *NAMES,
    "sinusoidal:layout=half",
    "sinusoidal:scaling=linear:factor=2",
    "learned:scaling=linear:factor=2",
    "rope:layout=half:base=100",
    "rope:partial=0.5",
    "rope:p=0.5",
    "rope:skip_every=2",
    "rope:rerope=3",
    "rope:rerope=3:layout=half:partial=0.5:skip_every=2:scaling=yarn:factor=2",
    *(f"rope:scaling={scaling}:factor=4" for scaling in ("linear", "ntk", "yarn", "llama3")),
    *(f"{name}+alibi" for name in NAMES),
    *(f"{name}:window=3/rope:window=5" for name in NAMES),
    "rope:window=4/ssmax",
    "rope:base=1e+6+t5:window=4+ssmax",
    "learned+rope/kerple:window=2",
    "fox+cope+fox+shaw",
    "pope+fox/xpos",
    "rope:selfextend=4:group=2",
    "rope+shift+shift/txl+shift:window=3",
    "path+rope/stickbreaking+fox",
    "rope:window=4+canon/ssmax+canon",
    "lerope:rerope=3+canon+shift+canon:size=2+sink",
    "inkling+fox+sink/cope+inkling:extent=3",
    "lerope:partial=0.5:layout=half:scaling=linear:factor=2",
]
LLAMA = {"n_kv_head": 2, "mlp": "swiglu", "norm": "rmsnorm", "qk_norm": False, "tie_embeddings": True}
OPTIONS = [
    *((spec, {}) for spec in SPECS),
    *((name, {"n_kv_head": 2, "window": 4}) for name in NAMES),
    *((name, {"logn": True, "block_size": 4}) for name in ("rope", "alibi", "fox")),
    ("rope:layout=half", LLAMA),
    ("learned", {"bias": True, "mlp": "gelu"}),
    ("rope", {"window": 1}),
    ("rope+canon", {"qk_gain": True, "parallel": True}),
    ("rope:window=3/ssmax", {"window": 5, "logn": True, "block_size": 4, "n_layer": 3}),
]
BUILT = {spec: posenc.build(spec, GPTConfig(**TINY).shape) for spec in SPECS}
UNMASKED = [spec for spec in SPECS if not BUILT[spec].causal_only]
RELATIVE = [spec for spec in SPECS if BUILT[spec].relative]
IDX = tokens(2, 12)
POS = torch.tensor([[0, 1, 3, 4, 5, 7, 8, 9, 11, 12, 14, 15], [2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 15]])
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def each(cases):
    """Run a test on each (spec, config)."""
    ids = [",".join([spec, *(f"{key}={value}" for key, value in config.items())]) for spec, config in cases]
    return pytest.mark.parametrize(("spec", "config"), cases, ids=ids)


def same(a, b, atol=1e-4):
    assert a.shape == b.shape, f"the shapes are {tuple(a.shape)} and {tuple(b.shape)}"
    error = (a - b).abs().nan_to_num(torch.inf)
    place = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
    assert error.max() <= atol, f"results that must agree differ by {error.max():.2g} at {place}; the limit is {atol}"
    assert a.dtype == b.dtype, f"the dtypes are {a.dtype} and {b.dtype}"


def near(logits, exact):
    error = (logits - exact).norm() / exact.norm()
    assert error < 0.05, f"the logits in bfloat16 are off by {error:.0%} of their norm; the limit is 5%"


def differs(a, b):
    return (a - b).abs().max() > 1e-2


def through_cache(model, idx, sizes, pos=None):
    cache = model.new_cache()
    positions = [None] * len(sizes) if pos is None else pos.split(sizes, -1)
    return torch.cat([model(part, at, cache) for part, at in zip(idx.split(sizes, 1), positions)], 1)


def gradients(model, logits):
    loss = F.cross_entropy(logits.float().flatten(0, 1), IDX.to(logits.device).roll(-1, 1).flatten())
    names, parameters = zip(*model.named_parameters())
    return dict(zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True)))


def long_enough(name, length, **config):
    """A model that has positions up to `length`: only a table needs to be told."""
    bounded = randomised(name, **config).posenc.max_length < length
    return randomised(name, **config | ({"block_size": length} if bounded else {}))


@each(OPTIONS)
def test_a_token_changes_no_earlier_logit(spec, config):
    model, other = randomised(spec, **config), IDX.clone()
    other[:, 7:] = (other[:, 7:] + 1) % TINY["vocab_size"]
    same(model(other)[:, :7], model(IDX)[:, :7], 1e-5)
    assert differs(model(other)[:, 7], model(IDX)[:, 7])


@each(OPTIONS)
def test_cached_equals_full(spec, config):
    model = randomised(spec, **config)
    same(through_cache(model, IDX, [5, 1, 1, 5]), model(IDX))
    same(through_cache(model, IDX, [5, 1, 1, 5], POS), model(IDX, POS))
    cache = model.new_cache()
    model.hidden(IDX[:, :9], cache=cache, last=1)
    same(model(IDX[:, 9:], cache=cache), model(IDX)[:, 9:])


@each(OPTIONS + [(spec, {"causal": False}) for spec in UNMASKED])
@torch.no_grad()
def test_the_last_tokens_alone_get_the_same_outputs(spec, config):
    model = randomised(spec, **config)
    for last in (1, 5):
        same(model.hidden(IDX, last=last), model.hidden(IDX)[:, -last:])


@pytest.mark.parametrize(("first", "second"), [(POS[:, :5], None), (None, POS[:, 5:])])
def test_a_cache_takes_position_ids_in_every_call_or_in_none(first, second):
    model = randomised()
    cache = model.new_cache()
    model(IDX[:, :5], first, cache)
    with pytest.raises(ValueError, match="in every call"):
        model(IDX[:, 5:], second, cache)


@pytest.mark.parametrize("pos", [None, POS], ids=["default", "given"])
@each([(spec, {"n_kv_head": 2}) for spec in SPECS] + [(spec, {"causal": False}) for spec in UNMASKED])
def test_attend_drops_into_another_attention(spec, config, pos):
    model, x = randomised(spec, qk_norm=False, **config), torch.randn(2, 12, 32, generator=torch.Generator())
    for layer, attention in enumerate(block.attn for block in model.blocks):
        q, k, v = (f(x).view(2, 12, -1, 8).transpose(1, 2) for f in (attention.q, attention.k, attention.v))
        y = model.posenc.attend(q, k, v, pos, layer, x)
        expected = attention(x, pos, model.posenc.in_layer(layer), model.config, None, {})
        same(attention.out(y.transpose(1, 2).flatten(2)), expected)


@pytest.mark.parametrize("spec", SPECS)
def test_mix_input_drops_into_another_block(spec):
    model, x = randomised(spec), torch.randn(2, 12, 32, generator=torch.Generator())
    for layer, block in enumerate(model.blocks):
        rest = None, model.posenc.in_layer(layer), model.config, None, {}
        y = x + block.attn(model.posenc.mix_input(block.attn_norm(x), layer, "attention"), *rest)
        same(y + block.mlp(model.posenc.mix_input(block.mlp_norm(y), layer, "mlp")), block(x, *rest))


@pytest.mark.parametrize("spec", SPECS)
def test_a_key_that_is_not_visible_gets_no_weight(spec):
    scores = torch.randn(2, 4, 3, 5, generator=torch.Generator()).index_fill(-1, torch.tensor([0, 4]), -torch.inf)
    weights = randomised(spec).posenc.in_layer(0).attention_weights(scores, 0)
    assert weights.shape == scores.shape and weights.any() and not weights[..., [0, 4]].any()


@each(OPTIONS)
def test_given_positions_and_chunks_change_nothing(spec, config, monkeypatch):
    model = randomised(spec, **config)
    whole, by_row = model(IDX), torch.cat([model(IDX[row, None], POS[row]) for row in range(2)])
    same(model(IDX, torch.arange(12)), whole)
    monkeypatch.setattr(transformer, "CHUNK", 5)
    same(model(IDX), whole)
    same(model(IDX, POS), by_row)


def test_the_default_model_is_one_graph():
    model = randomised(n_layer=1).train()
    same(torch.compile(model, fullgraph=True, backend="eager")(IDX), model(IDX))


@pytest.mark.slow
@pytest.mark.parametrize("pos", [None, POS], ids=["default", "given"])
@each(OPTIONS)
def test_one_graph(spec, config, pos):
    torch.compiler.reset()
    model = randomised(spec, **config).train()
    same(torch.compile(model, fullgraph=True, backend="eager")(IDX, pos), model(IDX, pos))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_one_graph_at_a_second_length_and_backward(name):
    torch.compiler.reset()
    model = randomised(name, n_layer=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, compiled(IDX)), gradients(model, model(IDX)), atol=1e-5, rtol=1e-3)
    same(compiled(IDX[:, :7]), model(IDX[:, :7]))  # traced again, with the length as a symbol


@each([case for case in OPTIONS if case[1] != {"window": 1}] + [(spec, {"causal": False}) for spec in UNMASKED])
def test_every_parameter_gets_a_gradient(spec, config):
    """A plugin may have parameters that only some of its layers use."""
    is_plugin = any(type(part).__module__ != posenc.__name__ for part in randomised(spec).posenc.simple_parts)
    model = randomised(spec, **config | ({"n_layer": 4} if is_plugin else {}))
    largest = {}
    for name, gradient in gradients(model, model(IDX)).items():
        assert gradient.isfinite().all(), f"the gradient of {name} is not finite"
        if is_plugin and name.startswith("posenc."):
            if "/" in spec:  # there it does not act in every layer
                continue
            name = re.sub(r"\.\d+", ".N", name)
        largest[name] = max(largest.get(name, 0), gradient.abs().max())
    for name, size in largest.items():
        assert size > 1e-7, f"the largest gradient of {name} is {size:.1g}, so it cannot train"


@each(OPTIONS)
def test_checkpoint_round_trip(spec, config, tmp_path):
    model = randomised(spec, **config)
    checkpoint.save(checkpoint.pack(model, ByteTokenizer()), tmp_path / "ckpt.pt")
    loaded, _ = checkpoint.load_model(tmp_path)
    assert loaded.posenc.spec == model.posenc.spec
    assert torch.equal(loaded(IDX), model(IDX))


@pytest.mark.parametrize("name", [name for name in NAMES if "scaling" in BUILT[name].options])
def test_each_scaling_is_refused_or_changes_the_logits(name):
    for scaling in ("linear", "ntk", "yarn", "llama3"):
        model = randomised(name)
        config = replace(model.config, posenc=f"{model.posenc.spec}:scaling={scaling}:factor=4")
        with suppress(posenc.EncodingError):
            assert differs(from_weights(config, model.state_dict())(IDX), model(IDX)), f"{scaling} does nothing"


@pytest.mark.parametrize("name", NAMES)
def test_from_weights_shares_them_and_draws_no_random_numbers(name):
    model, before = randomised(name), torch.get_rng_state()
    loaded = from_weights(model.config, model.state_dict())
    assert torch.equal(torch.get_rng_state(), before)
    assert loaded.embed.weight.data_ptr() == model.embed.weight.data_ptr()
    assert loaded.config == model.config and all(p.requires_grad for p in loaded.parameters())
    assert torch.equal(loaded(IDX), model(IDX))


@each([(spec, {"causal": causal}) for spec in RELATIVE for causal in (True, False) if causal or spec in UNMASKED])
def test_relative_encodings_see_distances_alone(spec, config):
    model, pos = randomised(spec, **config), torch.arange(12)
    same(model(IDX, pos + 100), model(IDX), 1e-3)
    assert differs(model(IDX, pos * 2), model(IDX)) or not model.posenc.reads_positions


@pytest.mark.parametrize("spec", SPECS)
def test_position_ids_matter_unless_reads_positions_is_false(spec):
    model = randomised(spec)
    change = f"ids with gaps move the logits by {(model(IDX, POS) - model(IDX)).abs().max():.2g}"
    reads = model.posenc.reads_positions
    assert differs(model(IDX, POS), model(IDX)) == reads, f"{change}, and reads_positions is {reads}"


@pytest.mark.parametrize("spec", [spec for spec in UNMASKED if "window" not in spec])  # a window follows the slots
def test_without_a_mask_only_the_encoding_sees_order(spec):
    model, order = randomised(spec, causal=False), torch.tensor([3, 0, 7, 1, 11, 5, 2, 9, 4, 10, 8, 6])
    if not model.posenc.reads_positions:
        same(model(IDX[:, order]), model(IDX)[:, order])
    else:
        assert differs(model(IDX[:, order]), model(IDX)[:, order])
    same(model(IDX[:, order], order), model(IDX)[:, order])  # tokens that keep their positions


@pytest.mark.parametrize("declares", [{}, {"reads_positions": False, "rotate": lambda _, q, k, *__: (q.tanh(), k)}])
def test_an_order_blind_plugin_passes(declares, monkeypatch):
    hooks = {"name": "blind", "scale_queries": lambda _, q, *__: 2 * q}
    monkeypatch.setitem(posenc.ENCODINGS, "blind", type("Blind", (posenc.Encoding,), hooks | declares))
    for spec in ("blind", "blind+alibi", "blind+ssmax"):
        test_without_a_mask_only_the_encoding_sees_order(spec)
        test_position_ids_matter_unless_reads_positions_is_false(spec)


def test_with_no_encoding_the_mask_gives_order_to_two_layers_but_not_to_one():
    swapped = IDX[:, [5, 1, 2, 3, 4, 0, *range(6, 12)]]
    one, two = randomised("none", n_layer=1), randomised("none", n_layer=2)
    same(one(swapped)[:, -1], one(IDX)[:, -1])
    assert differs(two(swapped)[:, -1], two(IDX)[:, -1])


@pytest.mark.parametrize("name", [name for name in NAMES if posenc.ENCODINGS[name].causal_only])
def test_causal_only_encodings_refuse_to_go_without_the_mask(name):
    with pytest.raises(posenc.EncodingError, match=f"{name} exists only in causal form"):
        randomised(name, causal=False)


@pytest.mark.parametrize("name", NAMES)
def test_one_seed_gives_the_same_shared_weights(name):
    def shared(spec):
        torch.manual_seed(3)
        weights = GPT(GPTConfig(**TINY, posenc=spec)).state_dict()
        return {key: value for key, value in weights.items() if not key.startswith("posenc.")}

    assert_close(shared(name), shared("none"), atol=0, rtol=0)


@each(OPTIONS)
def test_bf16_runs_and_stays_close(spec, config):
    model = randomised(spec, **config)
    exact = model(IDX)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(IDX)
    assert all(gradient.isfinite().all() for gradient in gradients(model, mixed).values())
    for logits in (mixed, model.bfloat16()(IDX), through_cache(model, IDX, [11, 1])):
        assert logits.dtype == torch.bfloat16
        near(logits, exact)


@pytest.mark.parametrize("cast", [False, True], ids=["autocast", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_bf16_tells_far_positions_apart(name, cast):
    """bf16 holds only every 16th integer here, so a rounded position or angle would move the logits a long way."""
    model, pos = long_enough(name, 4096), torch.arange(4084, 4096)
    exact = model(IDX, pos)
    with torch.autocast("cpu", torch.bfloat16, enabled=not cast):
        logits = (model.bfloat16() if cast else model)(IDX, pos)
    near(logits, exact)


@pytest.mark.parametrize("cast", [False, True], ids=["autocast", "bfloat16"])
def test_rope_angles_at_position_4095_in_bf16(cast):
    model = randomised("rope", n_head=1)
    x = torch.tensor([1.0, 0.0], dtype=torch.bfloat16).repeat(16).view(1, 1, 1, 32)
    with torch.autocast("cpu", torch.bfloat16, enabled=not cast):
        turned, _ = (model.bfloat16() if cast else model).posenc.rotate(x, x, torch.tensor([[4095]]), 0)
    angles = 4095 * 10000 ** (-torch.arange(16, dtype=torch.float64) / 16)
    same(turned.view(16, 2).double(), torch.stack((angles.cos(), angles.sin()), 1), 1e-2)


@pytest.mark.parametrize("name", NAMES)
def test_float64_runs(name):
    same(randomised(name).double()(IDX).float(), randomised(name)(IDX))


@pytest.mark.parametrize("spec", SPECS)
def test_a_long_evaluation_leaves_no_trace(spec):
    model, short = long_enough(spec, 128), tokens(1, 32)
    with torch.inference_mode():
        first = model(short)
        model(tokens(1, 128))
        assert torch.equal(model(short), first)
    untouched = long_enough(spec, 128).train()
    assert_close(gradients(model, model.train()(IDX)), gradients(untouched, untouched(IDX)), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@torch.inference_mode()
def test_400_tokens_through_the_cache(name):
    model, idx = long_enough(name, 400, n_layer=1), tokens(1, 400)
    same(through_cache(model, idx, [1] * 400), model(idx), 1e-3)


@pytest.mark.parametrize("spec", [*NAMES, "rope+shift+shift/txl+shift:window=3", "rope:window=2/ssmax"])
def test_scoring_under_a_window_leaves_out_only_what_cannot_matter(spec):
    model = randomised(spec, window=3)
    inputs, targets = tokens(2, 16).numpy()
    expected = F.cross_entropy(
        model(torch.from_numpy(inputs)[None])[0, -2:], torch.tensor(targets[-2:]), reduction="none"
    )
    targets[:-2] = IGNORE
    [losses] = score(model, [(inputs, targets)])
    same(torch.from_numpy(losses).float(), expected)


@pytest.mark.parametrize("name", NAMES)
def test_dropout_acts_only_in_training(name):
    model = randomised(name, dropout=0.5)
    assert torch.equal(model(IDX), randomised(name)(IDX))
    assert differs(model.train()(IDX), model(IDX))


@pytest.mark.parametrize("name", ["rope", "sinusoidal"])
def test_weights_never_load_under_the_other_layout(name):
    for saved, other in (("half", "interleaved"), ("interleaved", "half")):
        model = randomised(f"{name}:layout={saved}")
        with pytest.raises(RuntimeError, match=f"layout_{saved}"):
            randomised(f"{name}:layout={other}").load_state_dict(model.state_dict())
        with pytest.raises(RuntimeError, match=f"layout_{saved}"):
            from_weights(replace(model.config, posenc=f"{name}:layout={other}"), model.state_dict())


@pytest.mark.parametrize(("old", "new"), [("half", "interleaved"), ("interleaved", "half"), ("half", "half")])
@each([("", {}), (":partial=0.75", {"bias": True}), (":p=0.5:scaling=yarn:factor=2", LLAMA), (":rerope=3", {})])
def test_converting_the_pairing_keeps_the_logits(spec, config, old, new):
    model = randomised(f"rope:layout={old}{spec}", **config)
    converted = convert_rope(model, new)
    assert converted.posenc.layout == new
    same(converted(IDX), model(IDX))


def test_a_table_refuses_positions_that_it_lacks_and_leaves_the_cache_whole():
    model, idx = randomised("learned"), tokens(1, 17)
    cache = model.new_cache()
    model(idx[:, :15], cache=cache)
    for arguments in ((idx,), (IDX, POS + 1), (IDX, POS - 1), (idx[:, 15:], None, cache)):
        with pytest.raises(posenc.EncodingError, match="only 16 positions"):
            model(*arguments)
    same(model(idx[:, 15:16], cache=cache), model(idx[:, :16])[:, 15:])


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="causal=True"):
        randomised(causal=False).new_cache()
    with pytest.raises(ValueError, match=r"pos must be \(T,\) or \(B, T\)"):
        randomised()(IDX, torch.arange(11))


@cuda
@pytest.mark.gpu
@each(OPTIONS)
def test_cuda_equals_the_cpu(spec, config):
    model, idx = randomised(spec, **config), IDX.cuda()
    exact, expected = model(IDX), gradients(model, model(IDX))
    model.cuda()
    same(through_cache(model, idx, [5, 1, 1, 5]).cpu(), exact, 1e-3)
    assert_close(gradients(model, model(idx)), expected, atol=1e-4, rtol=1e-2, check_device=False)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("cuda", dtype):
            assert (model(idx).cpu() - exact).norm() < 0.05 * exact.norm()
