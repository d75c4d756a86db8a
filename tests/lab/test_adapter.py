"""Models that stay in transformers, behind the adapter: tiny random ones of many families, and a real BERT."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from scripts import ROOT
from test_pretrained import save_byte_tokenizer

from data.errors import UserError
from data.examples import IGNORE
from eval import evaluate
from lab.adapter import Adapter
from lab.checkpoint import load_model
from lab.inference.scoring import has_shortcuts
from lab.probes.inputs import ProbeInput
from sample import sample
from train import train

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 64, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
LLAMA_LIKE = {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 8}
CAUSAL = {
    "qwen3": LLAMA_LIKE,
    "gemma2": LLAMA_LIKE | {"sliding_window": 8, "final_logit_softcapping": 2.0},
    "gemma3_text": LLAMA_LIKE | {"sliding_window": 8},
    "mistral": LLAMA_LIKE | {"sliding_window": 8},
    "smollm3": LLAMA_LIKE | {"no_rope_layer_interval": 2},
    "granite": {"intermediate_size": 40, "logits_scaling": 4.0},
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 16},
    "bloom": {"max_position_embeddings": None},
    "mamba": {"max_position_embeddings": None},
    "llama": LLAMA_LIKE | {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}
MASKED = {
    "bert": {"intermediate_size": 40},
    "roberta": {"intermediate_size": 40, "pad_token_id": 1},
    "distilbert": {"hidden_dim": 40},
}
WORDS = ["a", "dog", "man", "cat", "owl", "fox", "hen", "bit", "saw", "fed", "led", "my", "so", "we", "##ll", "."]
SENTENCE = "a dog bit my owl so well."


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.no_grad():
        yield


@pytest.fixture
def save(hf, tmp_path):
    """Have transformers save a tiny random model, with a tokenizer, as the folder `model`. Return the model."""

    def save(kind, **options):
        folder = tmp_path / "model"
        torch.manual_seed(0)
        options = SIZES | (CAUSAL | MASKED)[kind] | options
        if options["max_position_embeddings"] is None:
            del options["max_position_embeddings"]
        auto = hf.AutoModelForMaskedLM if kind in MASKED else hf.AutoModelForCausalLM
        model = auto.from_config(hf.AutoConfig.for_model(kind, **options)).eval()
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
        model.save_pretrained(folder)
        if kind in MASKED:
            vocab = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
            hf.BertTokenizer({word: i for i, word in enumerate(vocab)}).save_pretrained(folder)
        else:
            save_byte_tokenizer(folder)
            config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<eot>", "eos_token": "<eot>"}
            (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return auto.from_pretrained(folder)

    return save


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_causal_model_gives_the_losses_and_the_text_of_transformers(kind, save, hf):
    theirs = save(kind)
    ours, tokenizer = load_model("model")
    assert isinstance(ours, Adapter) and has_shortcuts(ours)
    rng = np.random.default_rng(0)
    texts = [rng.integers(256, size=n + 1) for n in ((64, 40, 40) if kind in ("opt", "gpt2") else (200, 100, 40, 40))]
    found = ProbeInput(ours, tokenizer).score([(ids[:-1], ids[1:]) for ids in texts])
    for ids, losses in zip(map(torch.tensor, texts), found):
        theirs(ids[None, :1])  # dynamic NTK remembers the longest text so far, until it gets a short one
        expected = F.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:], reduction="none")
        assert np.abs(losses - expected.numpy()).max() < 1e-4

    reference = hf.AutoTokenizer.from_pretrained("model")
    ids = reference(SENTENCE, return_tensors="pt").input_ids
    drawn = theirs.generate(ids, max_new_tokens=12, do_sample=False, eos_token_id=None)[0, ids.size(1) :].tolist()
    expected = SENTENCE + "".join(tokenizer.stream(drawn))
    assert sample("model", prompt=SENTENCE, temperature=0, max_new_tokens=12) == [expected]


@pytest.mark.parametrize("kind", MASKED)
def test_a_masked_model_gives_the_losses_of_transformers(kind, save, hf):
    theirs = save(kind)
    ids = hf.AutoTokenizer.from_pretrained("model")(SENTENCE, return_tensors="pt").input_ids
    expected = []
    for place in range(1, ids.size(1) - 1):  # between [CLS] and [SEP]
        is_masked = torch.arange(ids.size(1)) == place
        expected.append(theirs(ids.masked_fill(is_masked, 4), labels=ids.masked_fill(~is_masked, -100)).loss.item())
    [row] = evaluate("model", text=SENTENCE, no_figures=True)
    assert (row["x"], row["value"]) == (len(expected), pytest.approx(sum(expected), abs=1e-4))

    ours, tokenizer = load_model("model")
    assert ours.config.block_size == (57 if kind == "roberta" else 59) and has_shortcuts(ours)
    windows = []
    for text in (ids[0, 1:-1].numpy(), ids[0, :-2].numpy()):  # from inside a document, and from its start
        is_masked = text == ids[0, 3].item()
        windows.append((np.where(is_masked, ours.config.vocab_size - 1, text), np.where(is_masked, text, IGNORE)))
    inside, from_start = ProbeInput(ours, tokenizer).score(windows, whole=True)
    assert inside == pytest.approx(expected[2], abs=1e-4)
    assert from_start == pytest.approx(ProbeInput(ours, tokenizer).score(windows[1:], whole=True)[0], abs=1e-4)
    open_ended = torch.cat((ids[:, :-1], torch.tensor([[4, 4, 4]]), ids[:, -1:]), 1)
    open_ended[0, 3] = 4
    loss = F.cross_entropy(theirs(open_ended).logits[0, 3], ids[0, 3])
    assert ProbeInput(ours, tokenizer).score(windows[:1])[0] == pytest.approx(loss.item(), abs=1e-4)
    with pytest.raises(UserError, match="cannot continue a text"):
        sample("model")


@pytest.mark.parametrize("kind", ["qwen3", "bert"])
def test_every_probe_runs_or_gives_the_true_reason(kind, save, text):
    save(kind)
    rows = evaluate("model", data=text, samples=2, extend="plain,crop,window,yarn") + evaluate("model", text=SENTENCE)
    measured = {(row["probe"], row["variant"]) for row in rows if row["value"] is not None}
    notes = {(row["probe"], row["variant"]): row["note"] for row in rows if row["value"] is None}
    assert {probe for probe, _ in measured} >= {"length", "position", "chunked", "order", "pairs", "text"}
    assert ("length", "crop") in measured and not {"window", "yarn"} & {variant for _, variant in measured}
    for key in (("length", "window"), ("length", "yarn"), ("decode", "plain"), ("inspect", "plain")):
        assert "needs the layers of model.py" in notes[key] and f"its architecture is {kind}" in notes[key]
    if kind == "bert":
        assert "causal" in notes["recall", "plain"] and notes["length", "plain"] == "bert has only 62 positions"
    else:
        assert {("recall", "plain"), ("hits_other", "plain")} <= measured


@pytest.mark.parametrize(
    ("kind", "words"), [("qwen3", "is qwen3"), ("llama", "RoPE type dynamic"), ("gpt2", "inverse")]
)
def test_what_needs_our_model_is_refused_by_name(kind, words, save, text):
    save(kind)
    with pytest.raises(UserError, match=f"init_from needs .*{words}"):
        train(init_from="model", data=text)
    with pytest.raises(UserError, match=words):
        sample("model", extend="logn")


def test_a_model_without_its_head_is_refused_and_not_given_a_random_one(save, tmp_path):
    save("bert").bert.save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="lack weights of a language model, such as cls"):
        load_model("model")


@pytest.mark.parametrize("kind", ["qwen3", "unknown"])
def test_code_from_a_repository_is_never_run(kind, save, tmp_path):
    save("qwen3")
    folder = tmp_path / "model"
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B", "AutoTokenizer": ["own.C", "own.C"]}
    for name in ("config.json", "tokenizer_config.json"):
        (folder / name).write_text(
            json.dumps(json.loads((folder / name).read_text()) | {"auto_map": classes, "model_type": kind})
        )
    if kind == "unknown":
        with pytest.raises(UserError, match="custom code"):
            load_model("model")
    else:
        assert "auto_map" not in load_model("model")[1].files["tokenizer_config.json"]
    assert not (tmp_path / "ran").exists()


def test_a_special_token_that_only_the_config_lists_is_one_token(save, tmp_path):
    save("qwen3")
    path = tmp_path / "model/tokenizer_config.json"
    added = {"256": {"content": "<eot>", "special": True}, "257": {"content": "<|turn|>", "special": True}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added}))
    assert tokenizers.Tokenizer.from_file("model/tokenizer.json").token_to_id("<|turn|>") is None
    assert load_model("model")[1].encode_prompt("<|turn|>") == [257]


LARGE_VOCABULARY = """
import sys
from eval import evaluate
rows = evaluate("model", data="long.txt", probes="position", lengths=8192, extend="plain", samples=1, no_figures=True)
assert rows[-1]["x"] == 8192 and rows[-1]["value"]
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_vocabulary_of_150000_scores_8192_tokens_within_4_gb(save, text, tmp_path):
    save("qwen3", vocab_size=150_000, max_position_embeddings=2048)
    (tmp_path / "long.txt").write_text(" ".join(path.read_text() for path in sorted(text.iterdir())))
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{LARGE_VOCABULARY}"
    kilobytes = int(subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1])
    print(f"peak memory {kilobytes / 1e6:.2f} GB")
    assert kilobytes < 4e6


@pytest.mark.hub
def test_the_real_bert_prefers_the_real_order():
    texts = ["the dog chased the cat.", "dog the the chased cat."]
    real, shuffled = evaluate("hf:google-bert/bert-base-uncased", text=texts, no_figures=True)
    assert real["x"] == shuffled["x"] == 6 and real["value"] < shuffled["value"] - 10
    rows = evaluate("hf:google-bert/bert-base-uncased", probes="order", lengths=8, samples=8, no_figures=True)
    assert rows[0]["variant"] == "shuffle" and rows[0]["value"] > 0
