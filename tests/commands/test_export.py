"""Exported folders, loaded by the real transformers and lm-evaluation-harness."""

import json
import math
import os
import random
import re
import shlex
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from scripts import ROOT, TINY, same_weights, snapshot, train, write_text

import posenc
import train as train_script
from data.errors import UserError
from data.tokenizer import ByteTokenizer, HubTokenizer, collect_chars, load_gpt2, train_bpe
from eval import evaluate
from export import convert_tokenizer, export
from lab.checkpoint import load_model
from model import GPT
from sample import sample

pytestmark = pytest.mark.slow

PROMPT = "a dog bit my"
NEW_TOKENS = 3 * TINY["block_size"]
PLUGIN = """
import torch
{imports}

@register("mine")
class Mine(Encoding):
    def setup(self):
        self.slopes = Constant(torch.linspace(0.5, 2, self.shape.n_head))
        self.bare = torch.tensor(3.0)  # neither a parameter nor a buffer
        self.gain = torch.nn.Parameter(torch.ones(()))

    def distance_bias(self, n, layer):
        return -self.gain * self.slopes()[:, None] * (n.abs() / self.bare).log1p()
"""
NAMES = "\nConstant, Encoding, register = p.Constant, p.Encoding, p.register"
IMPORTS = [
    "from nanopos.posenc import Constant, Encoding, register",
    "from posenc import Constant, Encoding, register",
    "from nanopos import posenc as p" + NAMES,
    "import nanopos.posenc as p" + NAMES,
    "import posenc  # the encodings\np = posenc" + NAMES,
]
ELSEWHERE = f"""
import sys
sys.modules.update(dict.fromkeys(["nanopos", "model", "posenc", "lab", "data", "settings"]))  # to import one fails
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    ids = model.generate(**tokenizer({PROMPT!r}, return_tensors="pt"), max_new_tokens={NEW_TOKENS}, use_cache=True)
    torch.save((tokenizer.decode(ids[0]), ids, model(ids).logits), folder + ".pt")
"""


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    """The environment of another machine."""
    home = tmp_path_factory.mktemp("hf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(home / "modules"))
        yield os.environ | {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "PYTHONPATH": ""}


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return export(trained, out_dir=tmp_path_factory.mktemp("exported") / "rope")


def load(hf, folder, **options):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)
    return model, hf.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def test_every_encoding_gives_our_logits_and_text_where_nanopos_cannot_be_imported(tmp_path, text, offline):
    cases = {name: {"posenc": name} for name in posenc.ENCODINGS}
    cases["learned"] = {"posenc": "learned:size=128"}
    cases["combined"] = {"posenc": "rope:window=8+canon+ssmax/ssmax+harmonic+shift+canon", "n_kv_head": 1}
    cases["yarn"] = {"posenc": "rope:scaling=yarn:factor=4:layout=half", "qk_gain": True, "bias": True}
    for i, imports in enumerate(IMPORTS):
        plugin = tmp_path / f"my-encoding.{i}.py"
        plugin.write_text(PLUGIN.format(imports=imports), "utf-8-sig", newline="\r\n" if i % 2 else "\n")
        cases[f"plugin{i}"] = {"posenc": "mine", "plugin": [plugin]}
    for name, flags in cases.items():
        train(tmp_path / "runs" / name, text, **flags)
        export(tmp_path / "runs" / name, out_dir=tmp_path / name, plugin=flags.get("plugin", []))
    subprocess.run([sys.executable, "-P", "-c", ELSEWHERE, *cases], cwd=tmp_path, env=offline, check=True)

    for name, flags in cases.items():
        run, plugin = tmp_path / "runs" / name, flags.get("plugin", [])
        words, ids, logits = torch.load(tmp_path / f"{name}.pt")
        model, _ = load_model(run, plugin)
        error = (model(ids) - logits).abs().max().item()
        print(f"{name}: {error:.1e} over {ids.size(1)} tokens")
        assert error < 1e-5 and ids.size(1) == len(PROMPT) + NEW_TOKENS
        options = {"prompt": PROMPT, "max_new_tokens": NEW_TOKENS, "temperature": 0, "extend": "plain"}
        assert [words] == sample(run, plugin=plugin, **options)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_gives_each_rows_own_result(exported, hf, side):
    model, tokenizer = load(hf, exported)
    texts = ["a owl", "a cat saw my hen so well. a man fed my dog so"]
    batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side=side)
    logits = model(**batch).logits
    continued = model.generate(**batch, max_new_tokens=8)[:, -8:]
    for row, words in enumerate(texts):
        alone = tokenizer(words, return_tensors="pt")
        torch.testing.assert_close(logits[row, batch.attention_mask[row].bool()], model(**alone).logits[0])
        if side == "left":  # which generate asks for
            assert torch.equal(continued[row], model.generate(**alone, max_new_tokens=8)[0, -8:])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_change_the_loss(exported, hf, side):
    model, tokenizer = load(hf, exported)
    alone = tokenizer("a owl", return_tensors="pt")
    padded = tokenizer("a owl", return_tensors="pt", padding="max_length", max_length=12, padding_side=side)
    losses = [model(**batch, labels=batch.input_ids).loss for batch in (padded, alone)]
    torch.testing.assert_close(*losses)


def test_labels_bfloat16_and_saving_again_work(exported, trained, hf, tmp_path):
    model, tokenizer = load(hf, exported)
    ids = tokenizer("a cat saw my hen so well.", return_tensors="pt").input_ids
    logits = load_model(trained)[0](ids)
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:])
    torch.testing.assert_close(model(ids, labels=ids).loss, loss)
    rounded = load(hf, exported, dtype=torch.bfloat16)[0](ids).logits
    assert rounded.dtype == torch.bfloat16 and (rounded - logits).norm() < 0.03 * logits.norm()
    model.save_pretrained(tmp_path)
    again = hf.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    torch.testing.assert_close(again(ids).logits, logits)


PIECES = [
    *"abe ten\n\t\r'0123.,(é—😀中\u0301\u00a0\u2028\x00",
    "  ",
    "    ",
    "'ll",
    "the",
    "self",
    "👩‍👩‍👧",
    "<|endoftext|>",
]


def hub_tokenizer(_):
    from huggingface_hub import hf_hub_download

    with open(hf_hub_download("EleutherAI/pythia-14m", "tokenizer.json"), encoding="utf-8") as file:
        return HubTokenizer(file.read(), 0)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda texts: train_bpe(texts, 2000), id="bpe"),
        pytest.param(collect_chars, id="char"),
        pytest.param(lambda _: ByteTokenizer(), id="byte"),
        pytest.param(lambda _: load_gpt2(), id="gpt2", marks=pytest.mark.hub),
        pytest.param(hub_tokenizer, id="hub", marks=pytest.mark.hub),
    ],
)
def test_the_tokens_are_ours(make, hf, tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices(PIECES, k=rng.randrange(60))) for _ in range(2000)]
    texts += ["naïve café 😀  a   b" + " " * 300 + "\n\n  c ", (ROOT / "model.py").read_text("utf-8")]
    ours = make(texts[1000:])
    convert_tokenizer(ours).save_pretrained(tmp_path)
    theirs = hf.AutoTokenizer.from_pretrained(tmp_path)
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eot)
    for words in texts:
        ids = theirs(words).input_ids
        assert ids == ours.encode(words) and theirs.decode(ids) == ours.decode(ids)
    if ours.name == "char":
        with pytest.raises(Exception, match="outside the char vocabulary"):
            theirs("ж")
        convert_tokenizer(collect_chars("ab")).save_pretrained(tmp_path)
        assert hf.AutoTokenizer.from_pretrained(tmp_path)("b<|endoftext|>").input_ids == [1, 2]  # lm-eval's stop


def test_the_card_gives_a_command_that_trains_the_same_model_and_code_that_runs(tmp_path, text, offline):
    train(tmp_path / "run", text, posenc="alibi", optimizer="adamw", learning_rate=0.02, tokenizer="byte")
    card = (export(tmp_path / "run", out_dir=tmp_path / "folder") / "README.md").read_text()
    assert "`alibi" in card and "at a length of 32 tokens" in card
    flags = shlex.split(re.search(r"python train\.py (.*)", card)[1])
    train_script.main([*flags, f"--out_dir={tmp_path / 'again'}", "--dtype=float32", "--wandb=disabled"])
    assert same_weights(tmp_path / "run", tmp_path / "again")
    code = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("path/to/this/folder", "folder")
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=offline).startswith(b"The")

    more = {"init_from": tmp_path / "run", "posenc": "rope", "block_size": 128, "tokenizer": "byte"}  # two defaults
    train(tmp_path / "more", text, **more)
    card = (export(tmp_path / "more", out_dir=tmp_path / "folder") / "README.md").read_text()
    flags = shlex.split(re.search(r"python train\.py (.*)", card)[1])
    train_script.main([*flags, f"--out_dir={tmp_path / 'more again'}", "--dtype=float32", "--wandb=disabled"])
    assert same_weights(tmp_path / "more", tmp_path / "more again")


def test_weights_that_an_edit_shares_are_exported(tmp_path, text, monkeypatch):
    def tied(model, config, init=GPT.__init__):
        init(model, config)
        model.blocks[1].mlp = model.blocks[0].mlp

    monkeypatch.setattr(GPT, "__init__", tied)
    train(tmp_path / "run", text)
    weights = load_file(export(tmp_path / "run", out_dir=tmp_path / "folder") / "model.safetensors")
    assert torch.equal(weights["gpt.blocks.0.mlp.out.weight"], weights["gpt.blocks.1.mlp.out.weight"])


def test_only_an_earlier_export_is_overwritten(tmp_path, text, trained, hf):
    folder = tmp_path / "folder"
    train(tmp_path / "other", text, posenc="t5")
    loaded, _ = load(hf, export(tmp_path / "other", out_dir=folder))
    ids = torch.arange(8)[None]
    logits = loaded(ids).logits
    assert "rope" in (export(trained, out_dir=folder) / "config.json").read_text()
    assert torch.equal(loaded(ids).logits, logits)
    (folder / "notes.txt").write_text("mine")
    assert (export(trained, out_dir=folder) / "notes.txt").read_text() == "mine"
    (tmp_path / "own").mkdir()
    (tmp_path / "own/model.py").write_text("mine")
    before = snapshot(tmp_path)
    for taken in (tmp_path / "own", tmp_path / "other"):
        with pytest.raises(UserError, match="holds other files"):
            export(tmp_path / "other", out_dir=taken)
    assert snapshot(tmp_path) == before


def test_what_cannot_be_exported_is_refused_with_the_reason(tmp_path, text, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helper.py").write_text("")
    plugin = tmp_path / "plugin.py"
    plugin.write_text(PLUGIN.format(imports=IMPORTS[0] + "\nimport my_helper"))
    cases = [
        ({"objective": "mlm"}, [], "only a causal"),
        ({"random_positions": 99}, [], "random position ids"),
        ({"posenc": "mine", "plugin": [plugin]}, [], "trained with --plugin="),
        ({"posenc": "mine", "plugin": [plugin]}, [plugin], "imports my_helper"),
    ]
    for i, (flags, plugins, reason) in enumerate(cases):
        train(tmp_path / f"run{i}", text, max_iters=1, **flags)
        with pytest.raises(UserError, match=reason):
            export(tmp_path / f"run{i}", out_dir=tmp_path / "folder", plugin=plugins)
    for line in ("import math, posenc", "import posenc, math", "import nanopos", "import nanopos.posenc"):
        plugin.write_text(PLUGIN.format(imports=f"{IMPORTS[0]}\n{line}"))
        with pytest.raises(UserError, match="on a line of its own"):
            export(tmp_path / "run3", out_dir=tmp_path / "folder", plugin=plugin)
    with pytest.raises(UserError, match="--out_dir"):
        export(tmp_path / "run0")
    assert not (tmp_path / "folder").exists()


@pytest.mark.parametrize("run", ["format1/run", "format1-312ecd8/out/run"])
def test_a_released_checkpoint_is_exported(run, hf, tmp_path):
    run, ids = ROOT / "tests/fixtures" / run, torch.arange(12)[None]
    model, _ = load(hf, export(run, out_dir=tmp_path / "released"))
    torch.testing.assert_close(model(ids).logits, load_model(run)[0](ids))


TASKS = {
    "pairs": {  # the form of BLiMP's tasks
        "output_type": "multiple_choice",
        "doc_to_text": "",
        "doc_to_target": 0,
        "doc_to_choice": "{{[sentence_good, sentence_bad]}}",
        "metric_list": [{"metric": "acc"}],
    },
    "prose": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def rolling_log_likelihood(model, ids):
    """In windows of the training length that score each token once. The last is filled up with earlier tokens."""
    total, L = 0.0, model.config.block_size
    for start in range(1, len(ids), L):
        stop = min(start + L, len(ids))
        window = torch.tensor(ids[max(0, stop - 1 - L) : stop])
        losses = torch.nn.functional.cross_entropy(model(window[None, :-1])[0], window[1:], reduction="none")
        total -= losses[start - stop :].sum().item()
    return total


def test_lm_eval_gives_our_log_likelihoods(tmp_path, text, offline):
    run = tmp_path / "run"
    train(run, text, tokenizer="bpe", vocab_size=280, posenc="rope+alibi", max_iters=100)
    export(run, out_dir=tmp_path / "exported")
    documents = [path.read_text() for path in sorted(write_text(tmp_path / "new", 4, 9, seed=1).iterdir())]
    sentences = sorted({sentence.strip() + "." for sentence in "".join(documents).split(".")[:-1]})
    pairs = [(good, re.sub(r"(\w+) (my)", r"\2 \1", good)) for good in sentences]
    records = {
        "pairs": [{"sentence_good": good, "sentence_bad": bad} for good, bad in pairs],
        "prose": [{"text": document} for document in documents],
    }
    for name, task in TASKS.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records[name]))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": f"{name}.jsonl"}, "test_split": "train"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))

    documented = re.search(r"(?m)^lm_eval (.*) --tasks blimp", (ROOT / "docs/export.md").read_text())[1]
    command = [sys.executable, "-m", "lm_eval", *documented.split(), "--tasks", "pairs,prose", "--include_path", "."]
    subprocess.run([*command, "--log_samples", "--output_path", "results"], cwd=tmp_path, env=offline, check=True)

    def theirs(task):
        [path] = tmp_path.glob(f"results/*/samples_{task}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]

    rows = evaluate(run, text=[sentence for pair in pairs for sentence in pair], no_figures=True)
    ours = {row["variant"]: -row["value"] for row in rows}
    expected = [[ours[sentence] for sentence in pair] for pair in pairs]
    found = [[float(score) for score, _ in choices] for choices in theirs("pairs")]
    model, tokenizer = load_model(run)
    expected_prose = [rolling_log_likelihood(model, [tokenizer.eot, *tokenizer.encode(words)]) for words in documents]
    found_prose = [float(score) for [score] in theirs("prose")]
    for name, a, b in (("pairs", found, expected), ("prose", found_prose, expected_prose)):
        a, b = torch.tensor(a), torch.tensor(b)
        print(f"{name}: {a.numel()} texts; lm-eval {a.sum():.4f}, ours {b.sum():.4f}; off by {(a - b).abs().max():.1e}")
        torch.testing.assert_close(a, b, atol=1e-3, rtol=0)
    [results] = [json.loads(path.read_text())["results"] for path in tmp_path.glob("results/*/results_*.json")]
    assert results["pairs"]["acc,none"] == sum(good > bad for good, bad in expected) / len(pairs) > 0.9
    bits = -sum(expected_prose) / math.log(2) / len("".join(documents))
    assert results["prose"]["bits_per_byte,none"] == pytest.approx(bits)


def test_generate_takes_padding_on_either_side_beams_and_empty_rows(exported, hf):
    model, tokenizer = load(hf, exported)
    assert tokenizer.padding_side == "left"
    alone = tokenizer("a owl", return_tensors="pt")
    for side, beams in (("left", 1), ("right", 1), ("left", 3)):
        batch = tokenizer(["a owl", "a cat saw my hen", ""], return_tensors="pt", padding=True, padding_side=side)
        together, single = (model.generate(**each, max_new_tokens=6, num_beams=beams) for each in (batch, alone))
        assert torch.equal(together[0, -6:], single[0, -6:]) and model(**batch).logits.isfinite().all()
    generator = hf.pipeline("text-generation", model=model, tokenizer=tokenizer)
    [[first], _] = generator(["a owl", "a cat saw"], max_new_tokens=6, do_sample=False, batch_size=2)
    assert first["generated_text"] == tokenizer.decode(model.generate(**alone, max_new_tokens=6)[0])


def test_hidden_states_and_the_other_arguments_are_as_a_llamas(exported, trained, hf):
    model, tokenizer = load(hf, exported)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": model.config.vocab_size}
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, use_cache=False))
    batch = tokenizer(["a owl", "a cat saw my hen"], return_tensors="pt", padding=True)

    def shapes(value):
        return value.shape if torch.is_tensor(value) else list(map(shapes, value))

    for options in ({"output_hidden_states": True}, {"logits_to_keep": 2}, {"labels": batch.input_ids}):
        assert shapes(model(**batch, **options, return_dict=False)) == shapes(llama(**batch, **options).to_tuple())
    ids = batch.input_ids[1:]
    output = model(ids, output_hidden_states=True)
    torch.testing.assert_close(output.hidden_states[0], model.get_input_embeddings()(ids))
    torch.testing.assert_close(model.get_output_embeddings()(output.hidden_states[-1]), output.logits)
    base = hf.AutoModel.from_pretrained(exported, trust_remote_code=True)
    torch.testing.assert_close(base(ids).last_hidden_state, output.hidden_states[-1])
    torch.testing.assert_close(model(inputs_embeds=output.hidden_states[0]).logits, output.logits)
    packed = model(ids.repeat(1, 2), position_ids=torch.arange(ids.size(1)).repeat(1, 2)).logits
    torch.testing.assert_close(packed, output.logits.repeat(1, 2, 1))


def test_the_trainer_trains_it_and_accumulation_changes_nothing(exported, hf, tmp_path):
    losses = []
    for batch_size, accumulation in ((4, 1), (2, 2)):
        model, tokenizer = load(hf, exported)
        tokenizer.padding_side = "right"  # on the left, Trainer counts a first token that nothing predicts
        model.gpt.config.dropout = 0.0
        for module in model.modules():
            module.p = 0.0  # of nn.Dropout
        model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[-2:] = 0
        texts = [tokenizer(words) for words in ("a owl", "a cat saw my hen", "so well.", "a dog bit my man so well.")]
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        arguments = hf.TrainingArguments(
            tmp_path, max_steps=4, learning_rate=0.01, logging_steps=1, use_cpu=True, report_to="none", **sizes
        )
        collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = hf.Trainer(model, arguments, collator, texts, processing_class=tokenizer)
        trainer.train()
        losses.append([line["loss"] for line in trainer.state.log_history[:4]])
    assert losses[0] == pytest.approx(losses[1], abs=1e-3) and losses[0][-1] < losses[0][0]
    again, _ = load(hf, tmp_path / "checkpoint-4")
    torch.testing.assert_close(again(torch.arange(4)[None]).logits, model.eval()(torch.arange(4)[None]).logits)


def test_a_continued_chat_model_keeps_its_tokenizer(tmp_path, text, hf):
    source = tmp_path / "source"
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    hf.LlamaForCausalLM(
        hf.LlamaConfig(**sizes, vocab_size=260, bos_token_id=257, eos_token_id=[256, 258])
    ).save_pretrained(source)
    chat = convert_tokenizer(ByteTokenizer())
    chat.add_special_tokens({"bos_token": "<|open|>", "eos_token": "<|close|>"})
    chat.chat_template = "{% for turn in messages %}<|open|>{{ turn.content }}<|close|>{% endfor %}"
    chat.save_pretrained(source)
    train_script.train(
        init_from=source,
        data=text,
        max_iters=1,
        block_size=32,
        wandb="disabled",
        summary=False,
        eval_tokens=64,
        out_dir=tmp_path / "run",
    )
    model, ours = load(hf, export(tmp_path / "run", out_dir=tmp_path / "exported"))
    theirs, turns = hf.AutoTokenizer.from_pretrained(source), [{"role": "user", "content": "owl"}]
    assert ours.apply_chat_template(turns) == theirs.apply_chat_template(turns)
    assert ours.special_tokens_map == theirs.special_tokens_map and model.generation_config.eos_token_id == [256, 258]


def test_an_edited_card_is_kept_and_other_plugins_or_an_interruption_are_no_obstacle(tmp_path, trained, monkeypatch):
    folder, plugin = tmp_path / "folder", tmp_path / "plugin.py"
    plugin.write_text(PLUGIN.format(imports=IMPORTS[0]))
    export(trained, out_dir=folder, plugin=plugin)
    before = snapshot(folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("export.write_card", Mock(side_effect=KeyboardInterrupt))
        export(trained, out_dir=folder)
    assert snapshot(folder) == before
    export(trained, out_dir=folder)
    assert not (folder / "plugin_1.py").exists() and not (folder / "README.new.md").exists()
    card = "Mine.\n" + (folder / "README.md").read_text()
    (folder / "README.md").write_text(card)
    for _ in range(2):
        export(trained, out_dir=folder)
    assert (folder / "README.md").read_text() == card and "trained with nanopos" in (
        folder / "README.new.md"
    ).read_text()
