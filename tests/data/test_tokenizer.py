import json
import random
import string

import pytest
import tiktoken
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from data.errors import UserError
from data.prepare import prepare
from data.tokenizer import (
    ByteTokenizer,
    CharTokenizer,
    HubTokenizer,
    collect_chars,
    from_state,
    load_gpt2,
    pieces,
    train_bpe,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TEXT = "The café's cat sat,  on the mat.\n\nIt's 1905: 世界 is   the world 🌍!\n" * 40
TRICKY = st.lists(st.sampled_from(["the", " ", "  ", "\n", "'s", "é", "世", "🌍", "19", ".", "\t", "\xa0"])).map(
    "".join
)
# As published with GPT-2; the product has a faster equivalent.
GPT2_PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""


def byte_level():
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator([TEXT], vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False)
    return HubTokenizer(inner.to_str(), eot=0)


def sentencepiece():
    """Built like Llama 2's tokenizer.json."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    names = ["<s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", *string.ascii_lowercase, *map("".join, merges)]
    n, d = tokenizers.normalizers, tokenizers.decoders
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(names)}, merges, byte_fallback=True))
    inner.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    inner.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    inner.add_special_tokens(["<s>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return HubTokenizer(inner.to_str(), eot=0)


MAKERS = {
    "bpe": lambda: train_bpe([TEXT], 280),
    "byte": ByteTokenizer,
    "byte-level": byte_level,
    "sentencepiece": sentencepiece,
}


@pytest.fixture(scope="module", params=MAKERS)
def kind(request):
    return request.param, MAKERS[request.param]()


@seeded
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")) | TRICKY)
@example(text="<|endoftext|> and <s>")
def test_round_trip(kind, text):
    name, tokenizer = kind
    ids = tokenizer.encode(text)
    assert all(type(i) is int and 0 <= i < tokenizer.vocab_size and i != tokenizer.eot for i in ids)
    assert tokenizer.decode([tokenizer.eot, *ids]) == text
    lead = " " if name == "sentencepiece" and text else ""
    assert b"".join(map(tokenizer.token_bytes, ids)) == (lead + text).encode()


@seeded
@given(text=st.text())
def test_char_round_trip_and_nanogpt_ids(text):
    tokenizer = from_state(json.loads(json.dumps(collect_chars([text]).state())))
    assert tokenizer.encode(text) == [sorted(set(text)).index(char) for char in text]
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.vocab_size == tokenizer.eot + 1 == len(set(text)) + 1


def test_char_names_an_unknown_character():
    with pytest.raises(UserError, match=r"'é' \(U\+00E9\)"):
        CharTokenizer("acf").encode("café")


def test_state_rebuilds_the_tokenizer(kind):
    _, tokenizer = kind
    state = tokenizer.state()
    assert all(type(value) in (str, int) for value in state.values())
    copy = from_state(json.loads(json.dumps(state)))
    assert (copy.encode(TEXT), copy.eot, copy.state()) == (tokenizer.encode(TEXT), tokenizer.eot, state)
    assert copy.token_bytes(copy.eot) == b""


def test_unknown_states_are_refused():
    with pytest.raises(UserError, match="newer"):
        from_state({"kind": "future"})
    with pytest.raises(UserError, match="cannot be read"):
        HubTokenizer("{}", 0)


def test_wordpiece_marks_its_words_as_other_tokenizers_do():
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[CLS]": 0, "we": 1, "##ll": 2, ".": 3}))
    assert HubTokenizer(inner.to_str(), 0).vocab == [b"", b" we", b"ll", b"."]


@seeded
@given(words=st.lists(TRICKY.map(lambda text: text[:8] + "a b"), max_size=30))
def test_cutting_into_pieces_changes_no_token(kind, words):
    _, tokenizer = kind
    parts = list(pieces(words, 16))
    assert "".join(parts) == "".join(words) and all(0 < len(part) <= 16 for part in parts)
    ids = [i for n, part in enumerate(parts) for i in tokenizer.encode_piece(part, n == 0)]
    assert ids == tokenizer.encode("".join(words))


def test_long_text_equals_tiktoken_with_the_published_pattern():
    tokenizer = MAKERS["bpe"]()
    ranks = {tokenizer.token_bytes(i): i for i in range(tokenizer.eot)}
    reference = tiktoken.Encoding("reference", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={})
    assert tokenizer.encode(TEXT * 80) == reference.encode(TEXT * 80)
    assert tokenizer.vocab_size == 280 and b" the" in ranks


def test_a_million_spaces():
    text = " " * 1_100_000 + "x"
    tokenizer = train_bpe([text, TEXT], 280)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_half_a_surrogate_pair_is_replaced(kind):
    _, tokenizer = kind
    assert tokenizer.decode(tokenizer.encode("a\ud83db\udcff")) == "a\ufffdb\ufffd"


@pytest.mark.slow
def test_a_vocabulary_above_65535(tmp_path):
    rng = random.Random(0)
    text = " ".join("".join(rng.choices(string.ascii_lowercase, k=8)) for _ in range(40_000))
    (tmp_path / "words.txt").write_text(text)
    corpus = prepare(str(tmp_path), vocab_size=70_000)
    assert corpus.tokenizer.vocab_size == 70_000 and corpus.train.tokens[1:].max() > 65_535
    assert corpus.tokenizer.decode([*corpus.train.tokens, *corpus.val.tokens]) == text


@pytest.mark.hub
@pytest.mark.parametrize("repo, eot", [("openai-community/gpt2", 50256), ("HuggingFaceTB/SmolLM-135M", 0)])
def test_pretrained_tokenizers(repo, eot):
    from huggingface_hub import hf_hub_download

    reference = tokenizers.Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    ours = [HubTokenizer(reference.to_str(), eot)]
    if eot:
        ours.append(from_state(load_gpt2().state()))
        assert ours[1].encode("hello world") == [31373, 995] and ours[0].vocab == ours[1].vocab
    text = TEXT * 80
    for tokenizer in ours:
        ids = tokenizer.encode(text)
        assert ids == reference.encode(text).ids and tokenizer.vocab_size == reference.get_vocab_size()
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
        assert tokenizer.eot == eot and eot not in tokenizer.encode("<|endoftext|>")


def test_a_tokenizers_release_with_another_interface_is_named(monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    with pytest.raises(UserError, match="tokenizers<1"):
        HubTokenizer("{}", 0)
