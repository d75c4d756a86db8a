"""Pretrained models against transformers: tiny random ones of each kind, and two real ones (`-m hub`)."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tokenizers
import torch
from huggingface_hub import HfApi, constants
from models import tokens
from safetensors.torch import load_file, save_file
from scripts import metrics, printed
from torch.testing import assert_close

import posenc
from data.errors import UserError
from data.prepare import prepare
from eval import evaluate
from lab import checkpoint, pretrained
from lab.adapter import Adapter
from lab.pretrained import load_pretrained
from lab.weights import from_weights
from sample import sample
from train import train

pytestmark = pytest.mark.slow  # transformers takes seconds to import

V = 257
SENTENCE = "Good my lord, it is 12."
IDX = tokens(2, 48, vocab_size=V)
TINY = {
    "vocab_size": V,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "max_position_embeddings": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TRAINED_AT_16 = {"factor": 4.0, "original_max_position_embeddings": 16}
HALF_TURNED = {"gpt_neox": {"partial_rotary_factor": 0.5}}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "yarn": TRAINED_AT_16,
    "llama3": TRAINED_AT_16 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a pretrained model's results go to ./out


def save_byte_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eot>"])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture
def save(hf):
    """Has transformers save a tiny random model with a byte-level tokenizer. Returns the model."""

    def save(folder, kind, dtype=torch.float32, shard="1GB", **options):
        torch.manual_seed(0)
        sizes = TINY | ({"intermediate_size": 40} if kind != "gpt2" else {})
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes | options)).eval()
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.2 * torch.randn_like(parameter)).to(dtype))
        state = {name: weight.to(dtype) for name, weight in model.state_dict().items()}
        model.save_pretrained(folder, state_dict=state if dtype != torch.float32 else None, max_shard_size=shard)
        save_byte_tokenizer(folder)
        return model

    return save


@pytest.fixture
def llama(tmp_path):
    """The folder of a tiny random Llama."""
    block = {f"self_attn.{letter}_proj": (32, 32) for letter in "qkvo"}
    block |= {"mlp.gate_proj": (40, 32), "mlp.up_proj": (40, 32), "mlp.down_proj": (32, 40)}
    block |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {"model.embed_tokens": (V, 32), "model.norm": (32,), "lm_head": (V, 32)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    torch.manual_seed(0)
    weights = {f"{name}.weight": 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    config = TINY | {"model_type": "llama", "intermediate_size": 40} | rope("default", rope_theta=10000.0)

    folder = tmp_path / "llama"
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    save_byte_tokenizer(folder)
    return folder


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind} | ROPES.get(kind, {}) | parameters}


def edit(folder, *drop, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))


def greedy(model, idx, n):
    cache, out = model.new_cache(), [idx]
    for _ in range(n):
        out.append(model(out[-1], cache=cache)[:, -1:].argmax(-1))
    return torch.cat(out, 1)


def agree(folder, theirs):
    ours, _ = checkpoint.load_model(folder)
    assert not isinstance(ours, Adapter), ours.reason
    assert_close(ours(IDX), theirs(IDX).logits, atol=1e-4, rtol=0)
    return ours


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 24, "layer_norm_epsilon": 0.1}),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh", "shard": "20KB"}),
        ("gpt_neox", {}),
        ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast", "layer_norm_eps": 0.1}),
        ("gpt_neox", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}}),
        ("llama", {}),
        ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True, "rms_norm_eps": 0.1}),
        ("llama", {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 2, "attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("gpt_neox", {"attention_bias": False}),
        ("llama", {"dtype": torch.bfloat16, "shard": "20KB"}),
    ],
)
def test_logits_and_greedy_tokens_equal_transformers(kind, options, tmp_path, save):
    theirs = save(tmp_path, kind, **options)
    assert (tmp_path / "model.safetensors").exists() == ("shard" not in options)
    ours = agree(tmp_path, theirs)
    assert ours.config.block_size == 64
    assert all(p.dtype == torch.float32 and p.is_contiguous() and p.requires_grad for p in ours.parameters())
    expected = theirs.generate(IDX[:1, :8], max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert torch.equal(greedy(ours, IDX[:1, :8], 8), expected)


@pytest.mark.parametrize("style", ["rope_parameters", "rope_type", "type"])
@pytest.mark.parametrize("kind", ROPES)
def test_rope_types_in_new_and_old_configs(kind, style, tmp_path, save):
    theirs = save(tmp_path, "llama", rope_parameters={"rope_type": kind, "rope_theta": 500.0} | ROPES[kind])
    if style != "rope_parameters":
        scaling = None if kind == "default" else {style: kind} | ROPES[kind]
        edit(tmp_path, "rope_parameters", rope_theta=500.0, rope_scaling=scaling)
    assert agree(tmp_path, theirs).posenc.train_length == (16 if kind in ("yarn", "llama3") else 64)


@pytest.mark.parametrize("harmless", [{"finetuned": True}, {"mscale": 0.7}, {"attention_factor": 1.138629436}])
def test_a_config_that_computes_the_same_loads(harmless, tmp_path, save):
    agree(tmp_path, save(tmp_path, "llama", hidden_act="swish", **rope("yarn", rope_theta=500.0, **harmless)))


@pytest.mark.parametrize(
    ("kind", "scaling", "options"),
    [
        ("llama", "yarn", {"attention_factor": 1.0, "truncate": False}),
        ("llama", "yarn", {"beta_fast": 2, "beta_slow": 0.1}),
        ("llama", "yarn", {"beta_fast": 2, "beta_slow": 0.1, "truncate": False}),
        ("llama", "yarn", {"mscale": 0.7, "mscale_all_dim": 2.0}),
        ("llama", "yarn", {"mscale": 0.7, "mscale_all_dim": 2.0, "attention_factor": 1.5}),
        ("llama", "yarn", {"factor": None}),
        ("llama", "llama3", {"low_freq_factor": 0.5, "high_freq_factor": 8.0}),
        ("llama", "llama3", {"low_freq_factor": 2.0, "high_freq_factor": 2.0}),
        ("gpt_neox", "yarn", {"attention_factor": 1.5, "truncate": False, "partial_rotary_factor": 0.5}),
    ],
)
def test_the_options_of_yarn_and_llama3_equal_transformers(kind, scaling, options, tmp_path, save):
    agree(tmp_path, save(tmp_path, kind, **rope(scaling, rope_theta=100.0, **options)))


def test_usual_options_leave_the_spec_as_it_was_released(llama):
    edit(llama, **rope("llama3"))
    assert load_pretrained(str(llama))[0].posenc.spec == (
        "rope:scaling=llama3:factor=4.0:base=10000.0:layout=half:partial=1.0:p=1.0"
        ":skip_every=0:rerope=0:selfextend=0:group=1:train_length=16"
    )


def test_an_option_of_one_scaling_is_refused_under_another():
    with pytest.raises(posenc.EncodingError, match="yarn_gain does nothing with scaling=llama3"):
        posenc.build("rope:scaling=llama3:yarn_gain=1.5", posenc.Shape(1, 1, 8, 16))


def test_yarn_that_was_added_by_hand_extends_the_length(llama):
    edit(llama, "rope_parameters", rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64})
    assert load_pretrained(str(llama))[0].config.block_size == 256


def test_a_conversion_that_gives_other_logits_is_not_used(llama, monkeypatch):
    monkeypatch.setitem(pretrained.LLAMA_NAMES, "mlp.gate_proj", "mlp.up")
    monkeypatch.setitem(pretrained.LLAMA_NAMES, "mlp.up_proj", "mlp.gate")
    assert "other logits" in load_pretrained(str(llama))[0].reason


def test_gpt2_takes_the_sizes_under_their_common_names(tmp_path, save, hf):
    save(tmp_path, "gpt2")
    edit(tmp_path, "n_positions", "n_embd", "n_layer", "n_head", **TINY)
    agree(tmp_path, hf.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_linear_scaling_extends_the_length_that_an_early_config_gives_apart(llama):
    edit(llama, "rope_parameters", rope_scaling={"type": "linear", "factor": 4.0})
    assert load_pretrained(str(llama))[0].config.block_size == 64
    edit(llama, max_sequence_length=256)
    assert load_pretrained(str(llama))[0].config.block_size == 256


@pytest.mark.slow
def test_a_model_of_131k_positions_is_probed_at_the_lengths_that_are_asked(llama, text):
    edit(llama, max_position_embeddings=131072)
    rows = evaluate(llama, data=text, probes="recall,decode,inspect", lengths=512, extend="plain", no_figures=True)
    measured = [(row["probe"], row["x"]) for row in rows if row["value"] is not None and row["variant"] != "chance"]
    assert measured == [("recall", 128), ("recall", 256), ("decode", 0), ("decode", 1), ("decode", 2)]


def sentencepiece_tokenizer(folder, **config):
    """Laid out like Llama 2's: it adds a space and a start token."""
    steps, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(["once", "upon", "a", "time", "dog", "bites", "man"], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"} | config))
    return tokenizer.get_vocab_size()


SENTENCEPIECE_CONFIGS = [
    {},
    {"legacy": True},
    {"legacy": False},
    {"add_prefix_space": False},
    {"tokenizer_class": "PreTrainedTokenizerFast"},
]


@pytest.mark.parametrize("config", [None, *SENTENCEPIECE_CONFIGS])
def test_prompts_and_texts_get_the_tokens_of_transformers(tmp_path, config, save, hf):
    if config is None:  # byte-level, with no start token
        theirs = save(tmp_path, "llama")
    else:
        size = sentencepiece_tokenizer(tmp_path)
        theirs = save(tmp_path, "llama", vocab_size=size, bos_token_id=1, eos_token_id=2)
        sentencepiece_tokenizer(tmp_path, **config)
    reference = hf.AutoTokenizer.from_pretrained(tmp_path)
    for prompt in ("once upon a time", " dog  bites ", "a</s>man<eot>"):
        ids = reference(prompt, return_tensors="pt").input_ids
        new = theirs.generate(ids, max_new_tokens=5, do_sample=False, eos_token_id=None)[0, ids.size(1) :].tolist()
        pieces = load_pretrained(str(tmp_path))[1].token_bytes
        expected = prompt + b"".join(map(pieces, new)).decode(errors="replace")
        assert sample(tmp_path, prompt=prompt, temperature=0, max_new_tokens=5)[0].replace("\n\n", "") == expected

        led = torch.cat((torch.tensor([[256]]), ids), 1) if config is None else ids
        nats = theirs(led, labels=led).loss.item() * (led.size(1) - 1)
        [row] = evaluate(tmp_path, text=[prompt], no_figures=True)
        assert (row["x"], row["value"]) == (led.size(1) - 1, pytest.approx(nats, abs=1e-3))


def name_tokens(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("where", [name_tokens, edit])
@pytest.mark.parametrize(
    "name", ["LlamaTokenizer", "LlamaTokenizerFast", "GPT2Tokenizer", "GPTNeoXTokenizer", "PreTrainedTokenizerFast"]
)
def test_a_byte_level_tokenizer_under_any_class_gives_the_tokens_of_transformers(name, where, llama, hf, capsys):
    where(llama, tokenizer_class=name)
    tokenizer = checkpoint.load_model(llama)[1]
    assert "warning" not in capsys.readouterr().err
    assert tokenizer.encode_prompt(SENTENCE) == hf.AutoTokenizer.from_pretrained(llama)(SENTENCE).input_ids
    assert tokenizer.decode(tokenizer.encode(SENTENCE)) == SENTENCE


def test_a_tokenizer_that_loses_spaces_gets_a_warning_and_a_run_that_holds_it_opens(llama, tmp_path, capsys):
    saved = checkpoint.load(llama)
    misread = json.loads(saved["tokenizer"]["json"])
    misread["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    (llama / "tokenizer.json").write_text(json.dumps(misread))
    saved["tokenizer"] |= {"json": json.dumps(misread), "eot": 0}
    checkpoint.save(saved, tmp_path / "ckpt.pt")
    for run, eot in ((llama, 256), (tmp_path, 0)):
        assert checkpoint.load_model(run)[1].eot == eot
        assert "warning: this model's tokenizer cannot give back" in capsys.readouterr().err


@pytest.mark.parametrize("stale", [0, 2, 5, None])  # <unk>, </s>, a letter, and none
def test_the_token_that_starts_prompts_starts_documents_too(stale, llama, tmp_path):
    sentencepiece_tokenizer(llama, bos_token=None)
    edit(llama, bos_token_id=stale)
    tokenizer = load_pretrained(str(llama))[1]
    (tmp_path / "story.txt").write_text("once upon a time " * 10)
    assert prepare(str(tmp_path / "story.txt"), tokenizer=tokenizer).train.tokens[0] == 1
    assert tokenizer.encode_prompt("dog")[0] == tokenizer.encode_document("dog", True)[0] == 1


@pytest.mark.parametrize(
    ("named", "bos", "eos", "start"),
    [
        ({"bos_token": "<go>"}, 256, 256, 257),
        ({"bos_token": None, "eos_token": "<eot>"}, 257, 256, 257),
        ({"bos_token": None, "eos_token": "<eot>"}, 1, 2, 256),
        ({"bos_token": "<absent>"}, 1, 256, 256),
        ({"bos_token": "<unembedded>"}, 256, 256, 256),
        ({}, None, [2, 257], 257),
    ],
)
def test_a_tokenizer_that_adds_no_start_token_names_one_and_never_an_ordinary_one(named, bos, eos, start, llama):
    inner = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    inner.add_special_tokens(["<go>", "<unembedded>"])
    inner.save(str(llama / "tokenizer.json"))
    weights = {name: weight.clone() for name, weight in load_file(llama / "model.safetensors").items()}
    weights |= {name: torch.zeros(V + 1, 32) for name in ("lm_head.weight", "model.embed_tokens.weight")}
    save_file(weights, llama / "model.safetensors")
    edit(llama, vocab_size=V + 1, bos_token_id=bos, eos_token_id=eos)
    name_tokens(llama, **named)
    assert load_pretrained(str(llama))[1].eot == start


@pytest.mark.parametrize("config", [None, *SENTENCEPIECE_CONFIGS, {"tokenizer_class": "CodeLlamaTokenizerFast"}])
def test_an_empty_prompt_gives_the_text_of_transformers(config, llama, hf, monkeypatch):
    if config is not None:
        sentencepiece_tokenizer(llama, **config)
    reference = hf.AutoTokenizer.from_pretrained(llama)
    drawn = reference.convert_tokens_to_ids(["Ġ", "a", "Ġ", "b"] if config is None else ["▁dog", "▁", "▁man"])
    monkeypatch.setattr("sample.generate", lambda *args: iter(drawn))
    assert sample(llama) == [reference.decode(drawn)]
    assert sample(llama, prompt="a")[0].startswith("a ")
    assert load_pretrained(str(llama))[1].encode_prompt(" dog</s>man") == reference(" dog</s>man").input_ids


@pytest.mark.parametrize("no_figures", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_folder_is_sampled_and_scores_a_text(llama, tmp_path, no_figures):
    assert sample(llama, prompt="dog", max_new_tokens=3)[0].startswith("dog")
    [row] = evaluate(llama, text=["dog"], no_figures=no_figures)
    assert row["x"] == 3 and row["value"] > 0
    assert any(tmp_path.rglob("*.png")) != no_figures


def test_a_token_beyond_the_embedding_table_is_named(tmp_path, save):
    save(tmp_path, "llama", vocab_size=256, bos_token_id=0, eos_token_id=0)
    name_tokens(tmp_path, bos_token="Ā")
    with pytest.raises(UserError, match="token 256.*ends at 255"):
        sample(tmp_path, prompt="a<eot>")
    with pytest.raises(UserError, match="token 256.*ends at 255"):
        evaluate(tmp_path, text="a<eot>")


def test_old_pythia_files_with_their_own_keys_masks_and_pickled_weights(tmp_path, save):
    theirs = save(tmp_path, "gpt_neox", rope_parameters={"rope_theta": 500.0, "partial_rotary_factor": 0.5})
    edit(tmp_path, "rope_parameters", rotary_pct=0.5, rotary_emb_base=500)
    weights = {name: weight.clone() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights | {"gpt_neox.layers.0.attention.bias": torch.ones(4, 4)}, tmp_path / "pytorch_model.bin")
    agree(tmp_path, theirs)
    torch.save(weights | {"path": tmp_path}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Weights only load failed"):
        load_pretrained(str(tmp_path))


def test_old_gpt2_files_with_masks_and_no_prefix(tmp_path, save):
    theirs, path = save(tmp_path, "gpt2"), tmp_path / "model.safetensors"
    weights = {name.removeprefix("transformer."): weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.ones(())}, path)
    agree(tmp_path, theirs)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_matrix_stored_as_the_head(keep_embedding, tmp_path, save):
    theirs, path = save(tmp_path, "llama", tie_word_embeddings=True), tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in theirs.state_dict().items()}
    save_file({name: weight for name, weight in weights.items() if keep_embedding or "embed" not in name}, path)
    assert agree(tmp_path, theirs).head is None


def test_a_head_that_differs_from_the_embedding_is_kept_whatever_the_config_says(tmp_path, save):
    theirs = save(tmp_path, "llama")
    edit(tmp_path, tie_word_embeddings=True)
    assert agree(tmp_path, theirs).head is not None


def test_a_saved_checkpoint_needs_the_folder_no_more(llama, tmp_path):
    model, tokenizer = load_pretrained(str(llama))
    expected = model(IDX)
    checkpoint.save(checkpoint.load(llama), tmp_path / "ckpt.pt")
    shutil.rmtree(llama)
    again, same_tokenizer = checkpoint.load_model(tmp_path)
    assert torch.equal(again(IDX), expected) and torch.equal(model(IDX), expected)
    assert same_tokenizer.decode(tokenizer.encode("naïve 🙂")) == "naïve 🙂"
    assert same_tokenizer.eot == 256


def test_training_from_scratch_imports_no_transformers():
    code = "import sys, train, eval, ablate, sample; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=Path(posenc.__file__).parent, text=True)
    assert "transformers" not in modules.split()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "t5 is neither a causal nor a masked"),
        ({"bos_token_id": None, "eos_token_id": None}, "no special token.*bos_token"),
        ({"num_hidden_layers": 3}, "lack weights.*layers.2"),
    ],
)
def test_what_cannot_be_scored_is_refused_by_name(changes, message, llama):
    name_tokens(llama, tokenizer_class="PreTrainedTokenizerFast")
    edit(llama, **changes)
    with pytest.raises(UserError, match=message):
        load_pretrained(str(llama))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-100])])
def test_a_missing_or_truncated_file_is_refused(name, damage, llama):
    damage(llama / name)
    with pytest.raises(UserError, match="cannot load"):
        load_pretrained(str(llama))


@pytest.mark.parametrize(
    "name",
    ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors", "ckpt.pt"]
    + ["pytorch_model.bin", "model.safetensors.index.json", "shard.safetensors"],
)
def test_a_git_lfs_stub_is_named(name, llama):
    (llama / "model.safetensors").rename(llama / "shard.safetensors")
    if name != "pytorch_model.bin":
        (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"all": "shard.safetensors"}}))
    (llama / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4' * 64}\nsize 12345\n")
    with pytest.raises(UserError, match=f"{name} is a Git LFS stub.*git lfs pull"):
        checkpoint.load_model(llama)


def test_a_missing_extra_is_named(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        load_pretrained(str(llama))


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """A local stand-in for the Hub that holds tiny/llama, and the real client pointed at it with an empty cache."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if self.path.startswith("/api/"):
                return self.describe()
            _, _, repo, _, revision, name = self.path.split("/", 5)
            is_main = revision in ("main", "0" * 40)
            folder = llama if is_main else llama / revision.replace("1" * 40, "step8")
            error = {"gated": "GatedRepo", "llama": None if (folder / name).exists() else "EntryNotFound"}
            error = error.get(repo, "RepoNotFound") if folder.exists() else "RevisionNotFound"
            body = b"" if error else (folder / name).read_bytes()
            self.send_response(404 if error else 200)
            headers = {
                "X-Repo-Commit": "10"[is_main] * 40,
                "ETag": hashlib.sha256(body).hexdigest(),
                "Content-Length": len(body),
            }
            for key, value in (headers | ({"X-Error-Code": error} if error else {})).items():
                self.send_header(key, value)
            self.end_headers()
            server.requests.append(name)
            return body

        def describe(self):
            """Answer a request for a revision's commit, or for its files."""
            is_early = "step8" in self.path or "1" * 40 in self.path
            self.send_response(404 if "step9" in self.path else 200)
            if "step9" in self.path:
                self.send_header("X-Error-Code", "RevisionNotFound")
            self.end_headers()
            names = [] if "templates" in self.path else [path.name for path in llama.glob("*.*")]
            files = [
                {"type": "file", "path": name, "size": (llama / name).stat().st_size, "oid": name} for name in names
            ]
            info = {"id": "tiny/llama", "sha": "01"[is_early] * 40, "siblings": [{"rfilename": name} for name in names]}
            return json.dumps(files if "/tree/" in self.path else info).encode()

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        real = constants.ENDPOINT  # a client outlives a test, and keeps the address that it was made with
        own_address = property(lambda _: endpoint, lambda client, _: vars(client).update(endpoint=real))
        monkeypatch.setattr(HfApi, "endpoint", own_address, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()


def test_a_sharded_model_is_downloaded_once(hub, llama, save):
    shutil.rmtree(llama)
    theirs = save(llama, "llama", shard="50KB")
    agree("hf:tiny/llama", theirs)
    hub.requests.clear()
    agree("hf:tiny/llama", theirs)
    assert hub.requests == []


def test_a_revision_is_a_model_of_its_own(hub, llama, save, hf):
    early, final = save(llama / "step8", "gpt_neox"), hf.AutoModelForCausalLM.from_pretrained(llama)
    for _ in range(2):
        hub.requests.clear()
        agree("hf:tiny/llama@step8", early)
        agree("hf:tiny/llama", final)
    assert hub.requests == []
    with pytest.raises(UserError, match="step9 is not a valid"):
        load_pretrained("tiny/llama@step9")


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, llama):
    edit(llama, model_type="vit")
    with pytest.raises(UserError, match="vit is neither"):
        load_pretrained("tiny/llama")
    assert set(hub.requests) == {"config.json"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("tiny/absent", "not a local folder"), ("no/such/folder", "cannot load no/such"), ("tiny/gated", "gated repo")],
)
def test_a_model_that_cannot_be_had_is_named(name, message, hub):
    with pytest.raises(UserError, match=message):
        load_pretrained(name)


def test_no_network(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="cannot load tiny/llama.*connection"):
        load_pretrained("tiny/llama")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox"])
def test_training_goes_on_from_a_pretrained_model_and_resumes_without_it(tmp_path, text, kind, save):
    save(tmp_path / "hf", kind)
    settings = {"init_from": tmp_path / "hf", "data": text, "out_dir": tmp_path / "run", "block_size": 96}
    settings |= {"max_iters": 40, "eval_interval": 2, "eval_tokens": 500, "wandb": "disabled", "summary": False}
    with torch.enable_grad():
        assert "afresh: none" in printed(train, **settings, stop_at=2)
        shutil.rmtree(tmp_path / "hf")
        assert "resuming" in printed(train, **settings)
    losses = dict(metrics(tmp_path / "run", "val_loss"))
    assert losses[40] < losses[2] - 0.05


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "yarn", "length", "logit_tolerance"),
    [
        ("openai-community/gpt2", False, 1024, 1e-3),
        ("EleutherAI/pythia-14m", False, 1024, 5e-2),  # transformers' own two attention kernels differ by 2e-2
        ("HuggingFaceTB/SmolLM-135M", False, 512, 1e-3),
        ("HuggingFaceTB/SmolLM-135M", True, 512, 1e-3),
    ],
)
def test_real_models_equal_transformers(name, yarn, length, logit_tolerance, hf):
    import sotu

    ours, tokenizer = checkpoint.load_model(f"hf:{name}")
    options = {}
    if yarn:
        config = replace(ours.config, posenc=ours.posenc.spec + ":scaling=yarn:factor=4")
        ours = from_weights(config, ours.state_dict()).eval()
        options = rope("yarn", rope_theta=10000.0, original_max_position_embeddings=2048)
        options["max_position_embeddings"] = 8192
    theirs = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)

    text = sotu.raw(sotu.fileids()[-1])[:10_000]
    assert tokenizer.encode(text) == hf.AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False).input_ids
    idx = torch.tensor([tokenizer.encode(text)[:length]])
    logits, expected = ours(idx), theirs(idx).logits
    differences = {
        "logits": logits - expected,
        "log-probabilities": logits.log_softmax(-1) - expected.log_softmax(-1),
        "probabilities": logits.softmax(-1) - expected.softmax(-1),
    }
    for what, difference in differences.items():
        print(f"\n{name}, yarn={yarn}, {idx.size(1)} tokens, {what}: {difference.abs().max():.1e}")
        assert difference.abs().max() < (1e-3 if what == "probabilities" else logit_tolerance), what
    assert torch.equal(greedy(ours, idx[:, :16], 24), theirs.generate(idx[:, :16], max_new_tokens=24, do_sample=False))
