"""Each probe on a control whose answer is known."""

import json
import math
import random
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from models import randomised
from scipy import stats
from scripts import printed

from data.errors import UserError
from data.recall import SYMBOLS
from data.tokenizer import ByteTokenizer, CharTokenizer
from data.words import REORDERINGS, split_sentences, split_words
from eval import evaluate
from lab.inference.extend import Extension
from lab.probes.decode import decode
from lab.probes.inputs import ProbeInput, Spans, choose_lengths, halves, usual_lengths
from lab.probes.inspect import attention_by_distance, score_by_distance
from lab.probes.length import chunked, length, position
from lab.probes.order import order
from lab.probes.pairs import pairs
from lab.probes.recall import recall
from lab.probes.rows import USUAL_PROBES, Row, bootstrap, merge
from lab.probes.run import measure
from lab.probes.text import own_texts
from lab.reports.pictures import inspect
from model import GPT, GPTConfig
from posenc import ENCODINGS

BYTES = ByteTokenizer()


@cache
def documents(count=10, spaces=True):
    rng = np.random.default_rng(0)

    def sentence():
        return (" " * spaces).join("".join(rng.choice(list(SYMBOLS[:52]), rng.integers(1, 4))) for _ in range(8)) + "."

    return [np.array([256, *(" " * spaces).join(sentence() for _ in range(50)).encode()]) for _ in range(count)]


def probe_input(posenc="rope", model=None, text=None, samples=8, **config):
    config = {"vocab_size": 257 + (not config.get("causal", True)), "block_size": 64} | config
    return ProbeInput(
        model or randomised(posenc, **config), BYTES, text or documents(), [8, 64, 128, 256], 256, samples=samples
    )


def values(rows):
    return [row.value for row in rows]


@pytest.mark.parametrize("blind", [{"n_layer": 1}, pytest.param({"causal": False}, marks=pytest.mark.slow)])
@pytest.mark.parametrize("spaces", [True, False])
def test_reordering_costs_nothing_without_an_encoding(blind, spaces):
    rows = list(order(probe_input("none", text=documents(spaces=spaces), samples=2, **blind)))
    assert {row.variant for row in rows} == set(REORDERINGS) and max(map(abs, values(rows))) < 1e-5
    assert all(("no spaces" in row.note) != spaces for row in rows)
    assert abs(next(order(probe_input("rope", text=documents(spaces=spaces), samples=2, **blind))).value) > 1e-3


def test_reorderings_move_whole_words():
    tokens = np.array(list(b"x a bb. ccc d!\n\ne"))
    words = split_words(BYTES, tokens, True)
    sentences = split_sentences(BYTES, tokens, words[1:-1])
    texts = {
        name: bytes(tokens[sum(move(sentences, np.random.default_rng(0)), [])].tolist())
        for name, move in REORDERINGS.items()
    }
    shuffled = texts.pop("shuffle")
    assert texts == {"reverse": b" d! ccc bb. a", "swap": b" bb. a d! ccc", "sentence": b" ccc d! a bb."}
    assert sorted(shuffled.split()) == [b"a", b"bb.", b"ccc", b"d!"] and shuffled != b" a bb. ccc d!"


def test_a_blind_masked_model_ties_every_pair():
    blind = probe_input("none", causal=False, samples=1)
    assert values(row for row in pairs(blind) if row.variant == "exchange") == [0.5, 0.5, 0.5, None]
    a, b = values(own_texts(blind, ["dog bit man", "man bit dog"]))
    c, d = values(own_texts(probe_input("rope", causal=False), ["dog bit man", "man bit dog"]))
    assert a == pytest.approx(b, abs=1e-3) and abs(c - d) > 0.01


def bigram_shares(probe):
    return values(row for row in pairs(probe) if row.variant == "bigram")[:3]


def test_the_bigram_floor_knows_a_fixed_order_and_ignores_the_model():
    text = [np.array([256, *b" a b c d e f g h." * 40])] * 10
    assert bigram_shares(probe_input(text=text)) == [0.5] * 3  # by bytes, every word lies between two spaces
    tokenizer = CharTokenizer("一二三四五六七八。")
    text = [np.array([tokenizer.eot, *tokenizer.encode(tokenizer.chars * 40)])] * 10
    for encoding in ("rope", "none"):
        assert bigram_shares(replace(probe_input(encoding, text=text), tokenizer=tokenizer)) == [1.0] * 3


def test_the_bigram_floor_is_at_chance_on_random_words_that_it_has_counted():
    tokenizer = CharTokenizer("".join(map(chr, range(0x4E00, 0x4EC8))) + "。")
    rng = np.random.default_rng(0)
    sentences = np.concatenate([rng.integers(200, size=(10, 200, 9)), np.full((10, 200, 1), 200)], -1)
    text = [np.array([tokenizer.eot, *document.flatten()]) for document in sentences]
    shares = bigram_shares(replace(probe_input(text=text, samples=20), tokenizer=tokenizer))
    assert shares == pytest.approx([0.5] * 3, abs=0.15)  # it would be near 1 if a sentence counted its own bigrams


def test_own_texts_get_their_log_probability():
    s, x = probe_input(), torch.tensor([256, *b" a b"])
    expected = -s.model(x[None, :-1])[0].log_softmax(-1)[range(4), x[1:]].sum().item()
    assert values(own_texts(s, ["a b"])) == pytest.approx([expected])


def test_a_model_that_ignores_context_is_flat():
    fresh = GPT(GPTConfig(257, 64, 2, 2, 16)).eval()  # its blocks are the identity
    rows = list(length(probe_input(model=fresh)))
    assert np.ptp(values(rows)) < 1e-6 and len({row.targets for row in rows}) == 1 and rows[0].n == 8
    assert np.ptp(values(chunked(probe_input(model=fresh)))) < 1e-6
    assert np.ptp(values(length(probe_input()))) > 0.01


def test_the_length_probes_equal_a_direct_computation():
    s = replace(probe_input(), extensions=[Extension(), Extension("crop")])

    def losses(spans):
        x = torch.from_numpy(np.stack(spans.tokens))
        return -s.model(x[:, :-1]).log_softmax(-1).gather(-1, x[:, 1:, None]).detach()

    rows = {row.key: row.value for row in (*length(s), *position(s), *chunked(s))}
    assert rows["length", "plain", 256] == pytest.approx(losses(s.spans(8, 256, 51))[:, -51:].mean().item())
    assert rows["length", "crop", 256] == rows["length", "plain", 64]
    assert rows["position", "plain", 64] == pytest.approx(losses(s.spans(8, 256, 256))[:, 32:64].mean().item())
    assert rows["chunked", "plain", 256] == pytest.approx(losses(s.spans(4, 256, 256)).mean().item())
    assert rows["chunked", "crop", 256] is None


def test_targets_lie_in_one_document_and_do_not_depend_on_the_model():
    assert not any(256 in span[1:] for span in probe_input().spans(1000, 256, 16).tokens)
    others = (probe_input("alibi", block_size=32), replace(probe_input(), lengths=[64]))
    assert {next(length(s)).targets for s in (probe_input(), *others)} == {next(length(probe_input())).targets}
    assert next(length(replace(probe_input(), reach=300))).targets != next(length(probe_input())).targets


def test_what_does_not_fit_is_not_applicable_with_its_reason():
    s = replace(probe_input("learned"), extensions=[Extension(), Extension("linear"), Extension("yarn")])
    rows = {row.key: row for probe in (length, position) for row in probe(s)}
    for probe in ("length", "position"):
        assert rows[probe, "plain", 64].value and rows[probe, "linear", 256].value
        assert rows[probe, "plain", 128].value is None and "only 64 positions" in rows[probe, "plain", 128].note
        assert rows[probe, "yarn", 64].value is None and "yarn" in rows[probe, "yarn", 64].note


def test_a_length_that_the_text_cannot_supply():
    assert usual_lengths([128]) == [8, 16, 32, 64, 128, 256, 512, 1024, 2048]
    assert choose_lengths([[np.zeros(600)]], [128], [32]) == ([32], 512)
    with pytest.raises(UserError, match="can supply 599"):
        choose_lengths([[np.zeros(600)]], [128], [600])


class Copier(GPT):
    """Predicts what followed its last four tokens, if they stood together at most `reach` tokens back."""

    def __init__(self, reach):
        super().__init__(GPTConfig(257, 64, 1, 1, 2, "none"))
        self.reach = reach

    def hidden(self, idx, pos=None, cache=None, last=0):
        guess, grams = torch.zeros_like(idx), torch.nn.functional.pad(idx, (3, 0)).unfold(1, 4, 1)
        for back in range(1, min(self.reach + 1, idx.size(1))):
            match = (grams[:, back:] == grams[:, :-back]).all(-1)
            guess[:, back:] = torch.where(match, idx[:, 1 : idx.size(1) - back + 1], guess[:, back:])
        return guess[:, -last:, None]

    def logits(self, x):
        return 30.0 * torch.nn.functional.one_hot(x[..., 0], 257) * (x > 0)


@pytest.mark.parametrize("synthetic", [False, True])
@pytest.mark.parametrize("reach", [8, 32, 127, 128])
def test_a_perfect_copier_recalls_up_to_its_reach_and_no_further(synthetic, reach):
    rows = list(recall(replace(probe_input(model=Copier(reach)), synthetic=synthetic)))
    plain = [row for row in rows if row.variant == "plain"]
    assert [row.x for row in plain] == [16, 32, 64, 128]
    perfect = 1 if synthetic else math.log(257)
    assert values(plain) == pytest.approx([perfect * (row.x <= reach) for row in plain], abs=1e-3, rel=0.1)
    assert all(("cannot recall" in row.note) == (reach < 16) for row in plain)
    assert values(row for row in rows if row.variant == "chance") == [1 / 64] * 4 * synthetic


def test_the_read_out_finds_an_added_position_and_nothing_else():
    added, absent = ({row.key[1:]: row.value for row in decode(probe_input(name))} for name in ("learned", "none"))
    assert absent["chance", 0] == 16 and absent["readout", 0] == pytest.approx(16, rel=0.1)
    assert added["readout", 0] < 4


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_batch_size_changes_no_result(causal):
    s = probe_input("alibi", samples=1, causal=causal)
    for name in set(USUAL_PROBES) - {"inspect"}:
        small, large = (measure(name, replace(s, batch_tokens=size)) for size in (150, 10**5))
        assert [row.key for row in small] == [row.key for row in large]
        assert values(small) == pytest.approx(values(large), abs=1e-4)


@pytest.mark.parametrize("count", [1, 20])
def test_halves_share_no_text(count):
    first, second = halves(np.split(np.arange(1000), count))
    assert sorted(np.concatenate(first + second)) == list(range(1000)) and sum(map(len, first)) == 500


def test_one_unit_gives_no_interval():
    assert bootstrap(np.array([4.0]), np.array([2])) == (2, None, None)


def test_the_bootstrap_covers_95_percent_when_tokens_are_correlated():
    rng, counts = np.random.default_rng(0), np.arange(20, 32)
    intervals = [bootstrap(rng.normal(size=12) * counts, counts) for _ in range(600)]
    assert 0.92 < np.mean([low < 0 < high for _, low, high in intervals]) < 0.98


@pytest.mark.parametrize("config", [{}, {"bias": True, "qk_norm": False}, {"norm": "rmsnorm", "n_kv_head": 2}])
@torch.no_grad()
def test_the_attention_by_distance_is_that_of_the_first_layers_queries_and_keys(config):
    model, x = randomised("none", **config), torch.arange(16)
    block = model.blocks[0]
    q, k, _ = block.attn.heads(block.attn_norm(model.embed(x[None])))
    logits = (q @ k.repeat_interleave(q.size(1) // k.size(1), 1).mT)[0] / q.size(-1) ** 0.5
    weights = logits.masked_fill(torch.ones(16, 16).triu(1).bool(), -math.inf).softmax(-1)
    expected = torch.stack([weights.diagonal(-n, 1, 2)[:, -8:].mean(-1) for n in range(8)], 1)
    torch.testing.assert_close(attention_by_distance(model, x[None])[0], expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_score_by_distance():
    assert score_by_distance(randomised("alibi"), 3)[0].tolist() == pytest.approx([0, -0.25, -0.5], abs=1e-5)
    assert score_by_distance(randomised("alibi:window=2/rope"), 3).shape == (4, 2)
    assert all(score_by_distance(randomised(name), 16).isfinite().all() for name in ENCODINGS)


@pytest.mark.parametrize(
    ("name", "drawn"),
    [
        pytest.param("learned", "attention table", marks=pytest.mark.slow),
        pytest.param("fox", "attention score", marks=pytest.mark.slow),
        pytest.param("learned+alibi/ssmax", "attention score table", marks=pytest.mark.slow),
        ("none", "attention"),
    ],
)
def test_inspect_draws_what_applies(tmp_path, name, drawn):
    rows = list(inspect(replace(probe_input(name, samples=1), folder=tmp_path)))
    for pattern in ("*.png", "*.pdf"):
        assert sorted(path.stem.removeprefix("inspect-") for path in tmp_path.glob(pattern)) == drawn.split()
    assert {row.variant for row in rows if row.note} == {"attention", "score", "table"} - set(drawn.split())


def test_every_length_up_to_the_reach_fits_its_span():
    for reach in (9, 40, 256):
        s = replace(probe_input(n_layer=1, samples=1), reach=reach, lengths=list(range(1, reach + 1, 1 + reach // 20)))
        assert None not in values(length(s))


def test_a_masked_model_gets_more_context_only_on_the_left():
    s = probe_input("alibi", causal=False, n_layer=1, window=32)  # what lies further left cannot matter
    assert np.ptp(values(length(replace(s, lengths=[64, 128, 256])))) < 1e-5


def test_one_reach_gives_models_of_any_training_length_the_same_targets():
    text = [np.zeros(5000)]
    assert {choose_lengths([text], [L], [128], 512)[1] for L in (16, 128)} == {512}
    with pytest.raises(UserError, match="--reach"):
        choose_lengths([text], [16], [128], 64)


def test_shared_lengths_suit_every_training_length_and_every_text():
    long, short = ([np.zeros(size)] for size in (5000, 100))
    assert choose_lengths([long], [32, 48], times=1) == ([2, 3, 4, 6, 8, 12, 16, 24, 32, 48], 48)
    assert choose_lengths([long, short], [32], asked=[8]) == ([8], 64)
    with pytest.raises(UserError, match="can supply 99"):
        choose_lengths([long, short], [32], reach=128)


def test_a_harmful_method_is_not_taken_for_a_model_that_cannot_recall(monkeypatch):
    s = replace(probe_input(model=Copier(64)), extensions=[Extension("window", size=2)])
    monkeypatch.setattr(Extension, "apply", lambda self, model, _: Copier(1) if self.size else model)
    assert all(abs(row.value) < 0.1 and not row.note for row in recall(s))


def test_a_position_curve_is_replaced_whole():
    old = [Row(probe, "yarn", x, 1.0) for probe in ("position", "length") for x in (8, 16)]
    new = [Row(probe, "yarn", 8, 2.0) for probe in ("position", "length")]
    assert set(merge(old, new)) == {*new, old[3]}


@pytest.mark.parametrize("wins", [0, 20])
def test_a_share_of_none_or_all_has_the_exact_binomial_interval(wins):
    spans = Spans([np.arange(4)] * 20, list(range(20)))
    row = spans.row("pairs", "exchange", 1, [np.full(3, wins / 20)] * 20, "share")
    assert (row.low, row.high) == pytest.approx(stats.binomtest(wins, 20).proportion_ci())


def test_records_of_one_sentence_are_scored_by_pairs_and_by_order(tmp_path, trained):
    rng = random.Random(0)
    words = ["dog", "saw", "my", "a", "hen", "so", "well", "fed"]
    records = (json.dumps({"text": " ".join(rng.choices(words, k=rng.randint(7, 8))) + "."}) for _ in range(200))
    (tmp_path / "a.jsonl").write_text("\n".join(records))
    flags = {"data": tmp_path / "a.jsonl", "probes": "pairs,order", "out_dir": tmp_path / "out", "no_figures": True}
    assert re.search(r"documents scored: \d+", printed(evaluate, trained, **flags))
    rows = {(row["variant"], row["x"]): row for row in evaluate(trained, **flags)}
    assert rows["exchange", 1]["n"] > 50 and rows["shuffle", 1]["n"] > 50 and rows["sentence", 1]["value"] is None
