"""Each encoding against transformers or x-transformers, or else against its formula as a float64 loop."""

import cmath
import itertools
import math

import pytest
import torch
from models import randomised, tokens
from torch.testing import assert_close

import model as transformer
import posenc
from model import GPTConfig, attend

H, T, D, L, LAYER = 3, 40, 16, 16, 1
C = H * D
_generator = torch.Generator().manual_seed(0)
Q, K = torch.randn(2, 1, H, T, D, generator=_generator)
X = torch.randn(1, T, C, generator=_generator)
POS = torch.arange(T)[None]
both_masks = pytest.mark.parametrize("causal", [True, False], ids=["causal", "unmasked"])


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(transformer, "CHUNK", 16)
    with torch.no_grad():
        yield


def make(spec, causal=True, block_size=L):
    return randomised(spec, n_head=H, n_embd=C, block_size=block_size, causal=causal).posenc


def attention(encoding, q=Q, k=K, pos=None, layer=LAYER):
    """The attention weights that the model computes: with one-hot values, they are its output."""
    q, k = encoding.rotate(q, k, POS if pos is None else pos, layer)
    return attend(
        q, k, torch.eye(T).expand(1, H, T, T), encoding.state(X, layer), pos, encoding, layer, encoding.attention_window
    )


def masked(logits, causal=True):
    return logits.masked_fill(torch.ones(T, T).triu(1).bool(), -math.inf) if causal else logits


def check(encoding, logits, atol=1e-5, **inputs):
    expected = masked(logits, encoding.shape.causal).softmax(-1).float()
    assert_close(attention(encoding, **inputs), expected, atol=atol, rtol=0)


def dot(q=Q, k=K):
    return q @ k.mT / math.sqrt(D)


def loop(entry):
    """The (1, H, T, T) float64 table of entry(head, query, key)."""
    values = [entry(*index) for index in itertools.product(range(H), range(T), range(T))]
    return torch.tensor(values, dtype=torch.float64).view(1, H, T, T)


def rope_loop(distance, decay=lambda m, n: 1.0, pos=range(T)):
    """q.k / sqrt(D), with pair m as a complex number turned by distance(n) w_m."""
    q, k = (torch.view_as_complex(x[0].double().view(H, T, -1, 2)).tolist() for x in (Q, K))

    def entry(h, i, j):
        n, total = pos[i] - pos[j], 0.0
        for m in range(D // 2):
            turn = cmath.rect(1, distance(n) * 10000 ** (-2 * m / D))
            total += (q[h][i][m] * k[h][j][m].conjugate() * turn).real * decay(m, n)
        return total / math.sqrt(D)

    return loop(entry)


# ---------------------------------------------------------------------------------------------------- added to tokens


@both_masks
def test_none(causal):
    encoding = make("none", causal)
    check(encoding, dot())
    assert torch.equal(encoding.embed(X, POS), X)


def test_sinusoid_values():
    expected = torch.tensor([[0, 1, 0, 1], [0.8415, 0.5403, 0.0100, 1.0000]])
    assert_close(posenc.sinusoidal(2, 4), expected, atol=1e-4, rtol=0)
    assert_close(posenc.sinusoidal(2, 4, layout="half"), expected[:, [0, 2, 1, 3]], atol=1e-4, rtol=0)
    table = posenc.sinusoidal(61, 64)
    cosines = torch.cosine_similarity(table[10, None], table[[11, 20, 60]])
    assert_close(cosines, torch.tensor([0.966, 0.658, 0.490]), atol=1e-3, rtol=0)


def test_sinusoid_equals_marian(hf):
    theirs = hf.models.marian.modeling_marian.MarianSinusoidalPositionalEmbedding(T, C)
    assert_close(posenc.sinusoidal(T, C, layout="half"), theirs.create_weight())


def test_sinusoid_rows_are_bounded_and_distinct():
    table = posenc.sinusoidal(1024, 64)
    assert table.abs().max() <= 1
    assert torch.pdist(table).min() > 1


@pytest.mark.parametrize("shift", [1, 7, 100])
def test_a_shift_of_the_sinusoid_is_one_linear_map(shift):
    angles = [shift * 10000 ** (-2 * m / 16) for m in range(8)]
    turn = torch.block_diag(*(torch.tensor([[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]]) for a in angles))
    table = posenc.sinusoidal(500 + shift, 16)
    assert_close(table[:-shift] @ turn, table[shift:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["interleaved", "half"])
def test_sinusoidal_adds_its_table_and_linear_scaling_divides_positions(layout):
    expected, spec = X + posenc.sinusoidal(T, C, 500, layout), f"sinusoidal:base=500:layout={layout}"
    assert_close(make(spec).embed(X, POS), expected)
    assert_close(make(spec + ":scaling=linear:factor=3").embed(X, 3 * POS), expected)


def test_learned_adds_rows_and_linear_scaling_interpolates_them():
    plain, stretched = make("learned"), make(f"learned:size={L}:scaling=linear:factor=4")
    rows, zeros = plain.table, torch.zeros(1, 4, C)
    assert_close(plain.embed(X[:, :L], POS[:, :L]), X[:, :L] + rows)
    stretched.load_state_dict(plain.state_dict())
    expected = torch.stack((rows[0], 0.75 * rows[1] + 0.25 * rows[2], rows[15], rows[15]))
    assert_close(stretched.embed(zeros, torch.tensor([[0, 5, 60, 63]]))[0], expected)
    assert stretched.max_length == 4 * L


@pytest.mark.parametrize("name", ["sinusoidal", "learned"])
def test_additive_encodings_start_on_the_scale_of_the_tokens(name):
    torch.manual_seed(0)
    model = transformer.GPT(GPTConfig(posenc=name))
    added = model.posenc.embed(torch.zeros(1, T, model.config.n_embd), POS)
    assert 0.5 < added.square().mean().sqrt() / model.embed.weight.std() < 2


# ---------------------------------------------------------------------------------------------------- rotations


@pytest.mark.parametrize(
    ("layout", "expected"), [("interleaved", [0.5403, 0.8415, 0, 0]), ("half", [0.5403, 0, 0.8415, 0])]
)
def test_rope_values(layout, expected):
    turned = posenc.apply_rope(torch.tensor([[1.0, 0, 0, 0]]), posenc.rope_frequencies(4)[0][None], layout)
    assert_close(turned[0], torch.tensor(expected), atol=1e-4, rtol=0)


def test_apply_rope_takes_any_strides():
    angles = POS.T * posenc.rope_frequencies(D)[0]
    for x in (torch.randn(T, D + 1)[:, 1:], torch.randn(D, T).T, torch.randn(T, 2 * D)[:, ::2]):
        assert_close(posenc.apply_rope(x, angles), posenc.apply_rope(x.double(), angles).float())


@both_masks
def test_rope_equals_gptj(causal, hf):
    gptj = hf.models.gptj.modeling_gptj
    sin, cos = gptj.create_sinusoidal_positions(T, D)[None].chunk(2, -1)
    q, k = (gptj.apply_rotary_pos_emb(x.transpose(1, 2), sin, cos).transpose(1, 2) for x in (Q, K))
    check(make("rope", causal), dot(q, k))


def llama_config(hf, head_dim=D, length=L, **rope):
    if rope["rope_type"] in ("yarn", "llama3"):
        rope["original_max_position_embeddings"] = length
    if rope["rope_type"] == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"hidden_size": head_dim, "num_attention_heads": 1, "max_position_embeddings": 4 * length}
    return hf.LlamaConfig(**sizes, rope_parameters={"rope_theta": 10000.0} | rope)


@pytest.mark.parametrize(
    ("options", "rope"),
    [
        ("base=10000", {"rope_type": "default"}),
        ("base=500", {"rope_type": "default", "rope_theta": 500.0}),
        ("p=0.5", {"rope_type": "proportional", "partial_rotary_factor": 0.5}),
        ("p=0.3", {"rope_type": "proportional", "partial_rotary_factor": 0.3}),
        *((f"scaling={name}:factor=4", {"rope_type": name, "factor": 4.0}) for name in ("linear", "yarn", "llama3")),
    ],
)
def test_rope_equals_llama(options, rope, hf):
    llama = hf.models.llama.modeling_llama
    cos, sin = llama.LlamaRotaryEmbedding(llama_config(hf, **rope))(X, POS)
    check(make(f"rope:layout=half:{options}"), dot(*llama.apply_rotary_pos_emb(Q, K, cos, sin)))


@pytest.mark.parametrize("scaling", ["linear", "yarn", "llama3"])
@pytest.mark.parametrize(
    ("head_dim", "length", "base"), [(32, 8, 1e4), (32, 128, 1e4), (64, 2048, 1e4), (128, 8192, 5e5)]
)
def test_scaled_frequencies_equal_transformers(scaling, head_dim, length, base, hf):
    config = llama_config(hf, head_dim, length, rope_type=scaling, factor=4.0, rope_theta=base)
    expected = hf.ROPE_INIT_FUNCTIONS[scaling](config)
    w, gain = posenc.rope_frequencies(head_dim, base, scaling, 4.0, length)
    assert_close(w, expected[0], atol=0, rtol=1e-5)
    assert gain == pytest.approx(expected[1]) == pytest.approx(1.1386 if scaling == "yarn" else 1, abs=1e-4)


@pytest.mark.parametrize("yarn", [False, True])
def test_partial_rope_equals_neox(yarn, hf):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": L} if yarn else {}
    config = hf.GPTNeoXConfig(hidden_size=C, num_attention_heads=H, max_position_embeddings=4 * L, rope_parameters=rope)
    neox = hf.models.gpt_neox.modeling_gpt_neox
    q, k = neox.apply_rotary_pos_emb(Q, K, *neox.GPTNeoXRotaryEmbedding(config)(X, POS))
    check(make("rope:layout=half:partial=0.5" + ":scaling=yarn:factor=4" * yarn), dot(q, k))


def test_ntk_equals_x_transformers(xt):
    angles, _ = xt.RotaryEmbedding(D, base_rescale_factor=4.0)(POS)
    check(make("rope:scaling=ntk:factor=4"), dot(*(xt.apply_rotary_pos_emb(x, angles) for x in (Q, K))))


@pytest.mark.parametrize("rerope", [0, 5])
def test_skip_every_leaves_every_nth_layer_without_an_encoding(rerope):
    encoding = randomised(f"rope:skip_every=3:rerope={rerope}", n_layer=6, n_head=H, n_embd=C).posenc
    for layer in range(6):
        expected = make("none" if layer in (2, 5) else f"rope:rerope={rerope}")
        assert_close(attention(encoding, layer=layer), attention(expected))


@both_masks
def test_rerope(causal):
    check(make("rope:rerope=5", causal), rope_loop(lambda n: max(-5, min(n, 5))))


def test_rerope_keeps_the_other_options():
    spec = "rope:layout=half:partial=0.5:scaling=yarn:factor=2"
    assert_close(attention(make(f"{spec}:rerope={T}")), attention(make(spec)))


def test_logn():
    """With one layer, the last logits are those of a model whose queries are all scaled as the last one is."""
    idx = tokens(1, 64)
    logn, plain = (randomised(n_layer=1, qk_norm=False, block_size=8, logn=flag) for flag in (True, False))
    assert_close(logn(idx)[:, :8], plain(idx)[:, :8])
    plain.blocks[0].attn.q.weight *= math.log(64) / math.log(8)
    assert_close(logn(idx)[:, -1], plain(idx)[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("scale", [512, 8])
def test_xpos_equals_x_transformers(scale, xt):
    angles, decay = xt.RotaryEmbedding(D, use_xpos=True, scale_base=scale)(POS)
    q, k = xt.apply_rotary_pos_emb(Q, angles, decay), xt.apply_rotary_pos_emb(K, angles, 1 / decay)
    check(make(f"xpos:scale={scale}"), dot(q, k))


@pytest.mark.parametrize(
    "pos", [range(40_000, 40_000 + T), range(0, 40_000, 1000), [*range(20), *range(40_000, 40_020)]]
)
def test_xpos_at_40000_positions(pos):
    logits = rope_loop(lambda n: n, lambda m, n: ((2 * m / D + 0.4) / 1.4) ** (max(n, 0) / 512), pos)
    check(make("xpos"), logits, atol=2e-3, pos=torch.tensor([pos]))  # a float32 angle is off by 0.002


def test_xpos_stays_finite_with_a_short_scale(monkeypatch):
    monkeypatch.setattr(transformer, "CHUNK", 512)
    with pytest.raises(posenc.EncodingError, match="at least 8"):
        make("xpos:scale=2")
    assert randomised("xpos:scale=8")(tokens(1, 1024)).isfinite().all()


@both_masks
def test_pope_equals_x_transformers(causal, xt):
    encoding, theirs = make("pope", causal), xt.PolarEmbedding(D, H)
    theirs.learned_bias.copy_(encoding.delta[LAYER] % (2 * math.pi) - 2 * math.pi)  # the same angles, in its range
    angles, delta = theirs(POS)
    check(encoding, dot(xt.apply_polar_pos_emb(Q, angles), xt.apply_polar_pos_emb(K, angles, delta)))


# ---------------------------------------------------------------------------------------------------- distance biases


def test_alibi_slopes():
    assert posenc.alibi_slopes(6).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]


def test_alibi_equals_bloom(hf):
    build_alibi_tensor = hf.models.bloom.modeling_bloom.build_alibi_tensor
    for heads in range(1, 34):
        assert_close(posenc.alibi_slopes(heads), build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1])
    check(make("alibi"), dot() + build_alibi_tensor(torch.ones(1, T), H, torch.float32))


def test_alibi_without_a_mask_takes_the_absolute_distance():
    slopes = [2**-4, 2**-8, 2**-2]
    check(make("alibi", causal=False), dot() + loop(lambda h, i, j: -slopes[h] * abs(i - j)))


@pytest.mark.parametrize("name", ["alibi", "kerple", "harmonic"])
def test_distance_biases_stay_float32_in_a_bf16_model(name):
    bias = make(name).bfloat16().distance_bias(torch.arange(4080, 4096), LAYER)
    assert (bias.diff() < 0).all()  # in bf16, these 16 distances are all but one number


@both_masks
@pytest.mark.parametrize(("n_buckets", "max_distance"), [(32, 128), (8, 16), (64, 1000)])
def test_t5_buckets_equal_transformers(n_buckets, max_distance, causal, hf):
    n = torch.arange(-2000, 2000)
    expected = hf.models.t5.modeling_t5.T5Attention._relative_position_bucket(-n, not causal, n_buckets, max_distance)
    assert torch.equal(posenc.t5_bucket(n, n_buckets, max_distance, causal), expected)


@both_masks
def test_t5_equals_transformers(causal, hf):
    encoding = make("t5", causal)
    sizes = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
    config = hf.T5Config(d_model=C, d_kv=D, num_heads=H, is_decoder=causal, **sizes)
    theirs = hf.models.t5.modeling_t5.T5Attention(config, has_relative_attention_bias=True, layer_idx=0)
    theirs.relative_attention_bias.weight.copy_(encoding.table)
    check(encoding, dot() + theirs.compute_bias(T, T))


@both_masks
def test_t5_fits_its_buckets_so_that_training_reaches_all_that_any_length_uses(causal):
    for length in (*range(4, 140), 1024):
        t5 = posenc.build("t5", posenc.Shape(1, H, C, length, causal))
        trained, used = (
            set(posenc.t5_bucket(torch.arange(1 - n, n), t5.n_buckets, t5.max_distance, causal).tolist())
            for n in (length, 2000)
        )
        assert trained == used, length
    assert (t5.n_buckets, t5.max_distance) == (32, 128)


@both_masks
def test_kerple(causal):
    encoding = make("kerple", causal)
    r1, r2 = (x[LAYER].double().exp().tolist() for x in (encoding.log_r1, encoding.log_r2))
    check(encoding, dot() + loop(lambda h, i, j: -r1[h] * math.log(1 + r2[h] * abs(i - j))))


@both_masks
def test_harmonic(causal):
    check(make("harmonic:scale=3", causal), dot() + loop(lambda h, i, j: math.log(3 / (3 + abs(i - j)))))


# ---------------------------------------------------------------------------------------------------- general biases


@both_masks
def test_shaw_equals_wav2vec2_bert(causal, hf):
    encoding = make("shaw:clip=5", causal)
    reach = {"left_max_position_embeddings": 5, "right_max_position_embeddings": 0 if causal else 5}
    config = hf.Wav2Vec2BertConfig(
        hidden_size=C, num_attention_heads=H, position_embeddings_type="relative_key", **reach
    )
    config._attn_implementation = "eager"
    theirs = hf.models.wav2vec2_bert.modeling_wav2vec2_bert.Wav2Vec2BertSelfAttention(config).eval()
    theirs.distance_embedding.weight.copy_(encoding.table[LAYER])
    q, k = (project(X).view(1, T, H, D).transpose(1, 2) for project in (theirs.linear_q, theirs.linear_k))
    assert_close(attention(encoding, q, k), theirs(X, masked(torch.zeros(1, 1, T, T), causal))[1])


@both_masks
def test_fire(causal):
    fire = make("fire:width=5", causal)
    c, threshold = math.exp(fire.log_c[LAYER]), math.exp(fire.log_threshold[LAYER])
    units = list(zip(*(x[LAYER].tolist() for x in (fire.w_in, fire.b_in, fire.w_out))))

    def entry(h, i, j):
        x = math.log(1 + c * abs(i - j)) / math.log(1 + c * max(i, threshold))
        return sum(max(0, w * x + b) * out[h] for w, b, out in units)

    assert 1 < threshold < T - 1
    check(fire, dot() + loop(entry))


@pytest.mark.parametrize("size", [4, 64])
def test_cope_equals_x_transformers(size, xt):
    encoding, theirs = make(f"cope:size={size}"), xt.CoPE(D, H, size)
    theirs.pos_emb.copy_(encoding.table[LAYER])
    check(encoding, dot() + theirs(Q, masked(dot())))


def test_fox_equals_x_transformers(xt):
    encoding, theirs = make("fox"), xt.DataDependentAlibi(C, H)
    theirs.to_forget_gates[0].load_state_dict({"weight": encoding.w[LAYER], "bias": encoding.c[LAYER]})
    check(encoding, dot() + theirs(X))


def test_fox_starts_as_alibi():
    assert_close(attention(posenc.build("fox", posenc.Shape(2, H, C, L))), attention(make("alibi")))


@pytest.mark.parametrize("hook", ["bias", "score"])
def test_a_subclass_of_rope_can_add_a_general_bias(hook):
    def bias(self, c, layer):
        return c.distance.cos()

    def score(self, c, layer):
        return c.dot(c.q, c.k) + c.distance.cos()

    encoding = type("Both", (posenc.Rope,), {hook: {"bias": bias, "score": score}[hook]})(posenc.Shape(2, H, C, L))
    check(encoding, rope_loop(lambda n: n) + loop(lambda h, i, j: math.cos(i - j)))
