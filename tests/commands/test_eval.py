"""eval.py, as a function and as a script."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from models import randomised
from scripts import ROOT, metrics, printed, run, snapshot, train, write_text

import posenc
from data.errors import UserError
from data.tokenizer import ByteTokenizer
from eval import evaluate
from lab import checkpoint
from lab.checkpoint import load_model
from lab.probes.inputs import ProbeInput
from lab.probes.rows import USUAL_PROBES as PROBES
from lab.provenance import outputs
from lab.reports import pictures
from sample import sample
from train import train as train_preset

QUICK = {"probes": "length", "lengths": "32,64", "reach": 64, "samples": 2, "extend": "plain", "no_figures": True}


@pytest.fixture
def folder(tmp_path, trained):
    """A copy of a run, with weights large enough for every edit to show."""
    copy = shutil.copytree(trained, tmp_path / "run")
    saved = checkpoint.load(copy)
    saved["model"] = {name: 4 * value if ".out." in name else value for name, value in saved["model"].items()}
    saved["outputs"] = outputs(checkpoint.stored_model(saved))
    checkpoint.save(saved, copy / "ckpt.pt")
    return copy


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rows_of(text):
    result = json.loads(text)
    assert result["format_version"] == 1
    return by_key(result["rows"])


def by_key(rows):
    return {(row["probe"], row["variant"], row["x"]): row for row in rows}


@pytest.mark.slow
def test_all_probes_then_a_few_then_other_text(tmp_path, text):
    out = tmp_path / "run"
    train(out, text, max_iters=150, n_embd=32, block_size=64)
    before = snapshot(out)
    shown = printed(evaluate, out, samples=4)
    assert all(f"{probe}: " in shown for probe in {*PROBES} - {"inspect"}) and before.items() <= snapshot(out).items()
    assert {path.stem for path in (out / "eval").glob("*.png")} >= {*PROBES} - {"inspect", "hits"} | {
        "hits_other",
        "inspect-table",
    }
    first = rows_of((out / "eval/eval.json").read_text())
    assert all(row["low"] <= row["value"] <= row["high"] for row in first.values() if row["n"] > 1)
    assert first["order", "shuffle", 1]["low"] > 0 and first["pairs", "exchange", 1]["value"] > 0.9

    texts = ["a dog bit my man", "dog a bit man my"]
    few = [
        "--probes=length",
        "--lengths=64,100",
        "--extend=plain,yarn:factor=4",
        "--samples=4",
        "--json",
        "--no-figures",
    ]
    second = rows_of(run("eval", out / "ckpt.pt", *few, "--text", *texts).out)
    stored = rows_of((out / "eval/eval.json").read_text())
    assert len(second) == 6 and stored["length", "plain", 64] == first["length", "plain", 64]
    assert second["text", texts[0], 17]["value"] < second["text", texts[1], 17]["value"]
    totals = {key: {"totals": stored[key]["totals"]} for key in second if key[0] == "length"}  # only the file has them
    assert stored == first | {key: row | totals.get(key, {}) for key, row in second.items()}

    other = write_text(tmp_path / "other", documents=1, sentences=20, seed=1)
    third = by_key(evaluate(out, data=other, probes="length", extend="plain"))
    assert third["length", "plain", 512]["value"] and "can supply is 519" in third["length", "plain", 1024]["note"]
    assert len(list(out.glob("eval/other-*/eval.json"))) == 1
    assert rows_of((out / "eval/eval.json").read_text()) == stored
    with pytest.raises(UserError, match="can supply 1,559"):
        evaluate(out, lengths=[5000])


def test_results_of_other_weights_are_set_aside(tmp_path, trained):
    out = shutil.copytree(trained, tmp_path / "run")
    shutil.copytree(ROOT / "tests/fixtures/format1/run/eval", out / "eval")
    old = (out / "eval/eval.json").read_bytes()
    assert "other weights" in printed(evaluate, out, text=["a dog"], no_figures=True)
    assert len(rows_of((out / "eval/eval.json").read_text())) == 1
    assert next(out.glob("eval/eval-*.json")).read_bytes() == old


def test_a_config_file_lists_calls(tmp_path, trained):
    (tmp_path / "calls.py").write_text(f"calls = [\"{trained} --text 'a dog'\", \"{trained} --text 'my man'\"]")
    assert len(evaluate(tmp_path / "calls.py", out_dir=tmp_path / "out", no_figures=True)) == 2
    assert [row["variant"] for row in csv.DictReader((tmp_path / "out/results.csv").open())] == ["a dog", "my man"]


@pytest.mark.slow
def test_masked_training_is_blind_without_an_encoding(tmp_path, text):
    cost, loss = {}, {}
    for name in ("none", "rope"):
        train(
            tmp_path / name, text, objective="mlm", posenc=name, max_iters=200, n_embd=32, batch_size=16, summary=True
        )
        rows = by_key(evaluate(tmp_path / name, samples=4, no_figures=True, probes=["order", "recall"]))
        cost[name], loss[name] = rows["order", "shuffle", 1]["value"], metrics(tmp_path / name, "val_loss")[-1][1]
        assert "causal" in rows["recall", "plain", 0]["note"]
    assert abs(cost["none"]) < 1e-5 < 1e-3 < abs(cost["rope"]) and loss["none"] > loss["rope"] + 0.5
    with pytest.raises(UserError, match="objective=mlm"):
        sample(tmp_path / "rope")


@pytest.mark.slow
def test_a_model_of_the_recall_task_recalls(tmp_path):
    train_preset("alibi", "recall", max_iters=700, out_dir=tmp_path, wandb="disabled", summary=False)
    rows = by_key(evaluate(tmp_path, probes="recall", extend="plain,crop", samples=8))
    assert rows["recall", "plain", 16]["value"] > 0.7 and rows["recall", "crop", 128]["value"] < 0.06


def values(run, **flags):
    return [row["value"] for row in evaluate(run, **QUICK | flags)]


def stored_with(folder, edit):
    """A checkpoint beside the run's, whose weights have had `edit`."""
    saved = checkpoint.load(folder)
    edit(saved["model"])
    del saved["outputs"]
    checkpoint.save(saved, folder / "other.pt")
    return folder / "other.pt"


def test_an_unedited_model_gives_the_runs_rows_and_leaves_its_results_alone(folder, capsys):
    flags = QUICK | {"probes": "length,recall", "extend": "plain,yarn", "text": "a dog"}
    own = evaluate(folder, **flags)
    before = snapshot(folder)
    shown = capsys.readouterr().out
    assert all(f"{probe}: " in shown for probe in ("length", "recall", "text"))
    model, _ = load_model(folder)
    model.train()  # it has dropout
    model.blocks[0].eval()
    modes = [module.training for module in model.modules()]
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    assert evaluate(folder, model=model, **flags) == own
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    [results] = folder.glob("eval/edited-*")
    assert str(results) in capsys.readouterr().err
    assert {path: data for path, data in snapshot(folder).items() if results not in path.parents} == before


def test_the_callers_model_is_restored_after_an_error(folder):
    model = load_model(folder)[0].train()
    with pytest.raises(UserError, match="too long"):
        evaluate(folder, model=model, lengths=10**6)
    assert all(module.training for module in model.modules())


def test_rows_of_two_models_in_memory_are_never_merged(folder, tmp_path):
    model, _ = load_model(folder)
    for out_dir in (None, tmp_path / "results"):
        for x in (32, 64):
            values(folder, model=model, lengths=x, out_dir=out_dir)
    values(folder, lengths=16, out_dir=tmp_path / "results")
    assert [len(rows_of(path.read_text())) for path in tmp_path.rglob("eval*.json")] == [1] * 5


def test_what_a_model_in_memory_does_not_go_with(folder, tmp_path):
    model, tokenizer = load_model(folder)
    for runs, given in (([folder, folder], model), ("calls.py", model), (folder, (model, tokenizer))):
        with pytest.raises(UserError, match="model= takes a GPT"):
            evaluate(runs, model=given)
    values(folder, out_dir=tmp_path / "stored")
    for out_dir in (folder / "eval", folder / ".." / "run/eval", tmp_path / "stored"):
        with pytest.raises(UserError, match="own results"):
            values(folder, model=model, out_dir=out_dir)
    assert not (folder / "eval").exists()
    model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        values(folder, model=model)


class Skip(torch.nn.Module):
    def forward(self, x, *_):
        return x


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.blocks[-1].register_forward_hook(lambda block, inputs, output: inputs[0]),
        slow(lambda model: model.blocks.__setitem__(-1, Skip())),
        slow(lambda model: model.blocks.pop(-1)),
    ],
)
def test_a_skipped_block_equals_one_whose_weights_add_nothing(folder, edit):
    def silence(weights):
        weights["blocks.1.attn.out.weight"].zero_()
        weights["blocks.1.mlp.out.weight"].zero_()

    model, _ = load_model(folder)
    edit(model)
    flags = {"extend": "plain,yarn,logn", "lengths": 64}
    edited = values(folder, model=model, **flags)
    assert edited == pytest.approx(values(stored_with(folder, silence), **flags), abs=1e-5)
    assert edited != pytest.approx(values(folder, **flags), abs=1e-3)


def test_a_hook_on_the_logits_counts_and_a_patched_forward_refuses_a_twin(folder):
    halved = values(stored_with(folder, lambda weights: weights["head.weight"].mul_(0.5)), extend="plain,yarn")
    model, _ = load_model(folder)
    with model.register_forward_hook(lambda model, inputs, logits: logits / 2):
        assert values(folder, model=model, extend="plain,yarn") == pytest.approx(halved, abs=1e-5)
    forward = model.forward
    model.forward = lambda *inputs: forward(*inputs) / 2
    assert values(folder, model=model, extend="plain,yarn") == pytest.approx([*halved[:3], None], abs=1e-5)


class Still(posenc.Rope):
    def turn(self, x, pos):
        return x


class Gained(Still):
    def setup(self):
        super().setup()
        self.unused = torch.nn.Parameter(torch.ones(1))


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.posenc.w().zero_(),
        slow(lambda model: setattr(model.posenc, "rotate", lambda q, k, pos, layer: (q, k))),
        slow(lambda model: setattr(model, "posenc", Still(model.config.shape))),
        slow(lambda model: setattr(model, "posenc", Gained(model.config.shape))),
    ],
)
def test_an_extension_method_keeps_an_edit_to_the_encoding_or_says_that_it_cannot(folder, edit):
    model, _ = load_model(folder)
    edit(model)  # each turns RoPE off
    flags = QUICK | {"lengths": 64, "extend": "plain,window,logn,yarn"}
    *kept, yarn = evaluate(folder, model=model, **flags)
    assert yarn["value"] is None and "undo its edits" in yarn["note"]
    model.posenc = posenc.build("none", model.config.shape)
    assert [row["value"] for row in kept] == pytest.approx(values(folder, model=model, **flags)[:3], abs=1e-6)
    assert kept[0]["value"] != pytest.approx(values(folder, **flags)[0], abs=1e-4)


@pytest.mark.slow
def test_a_swapped_encoding_is_extended_as_itself(folder):
    saved = checkpoint.load(folder)
    saved["model_config"]["posenc"] = "rope:base=20"
    del saved["outputs"]
    checkpoint.save(saved, folder / "other.pt")
    model, _ = load_model(folder)
    model.posenc = posenc.build("rope:base=20", model.config.shape)
    swapped = values(folder, model=model, extend="yarn")
    assert swapped == values(folder / "other.pt", extend="yarn") != values(folder, extend="yarn")


@pytest.mark.parametrize(
    ("edit", "refused"),
    [
        (lambda block: None, []),
        (lambda block: block.mlp.register_forward_hook(lambda mlp, inputs, output: 0 * output), []),
        (lambda block: setattr(block, "attn", Skip()), ["attention"]),
        (lambda block: setattr(block.attn, "forward", lambda x, *_: x), ["attention"]),
    ],
)
def test_inspect_draws_nothing_that_an_edit_has_made_untrue(tmp_path, monkeypatch, edit, refused):
    for name in ("position_table", "attention_picture"):  # to draw is slow
        monkeypatch.setattr(pictures, name, lambda *_: None)
    model = randomised("learned:size=64", vocab_size=257, random_positions=64)
    edit(model.blocks[0])
    rows = pictures.inspect(ProbeInput(model, ByteTokenizer(), [np.arange(100)], samples=1, folder=tmp_path))
    assert [row.variant for row in rows if "edit" in row.note] == refused


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_probe_and_figure_of_a_model_in_memory(folder, dtype):
    model = load_model(folder)[0].to(dtype)
    model.blocks[0].attn.register_forward_hook(lambda attention, inputs, output: output / 2)
    model.blocks.append(model.blocks[0])
    evaluate(folder, model=model, samples=2, reach=64, probes=list(PROBES), text="a dog", half=True)
    drawn = {path.stem for path in folder.glob("eval/edited-*/*.png")}
    assert drawn >= {"length", "decode", "inspect-attention", "text-attention-layer3"}
    assert [path.name[:6] for path in folder.glob("eval/*")] == ["edited"]


SCORE = """
import sys, numpy as np
from lab.device import keep_freed_memory
from lab.inference.extend import Extension
from lab.inference.scoring import score
from model import GPT, GPTConfig
keep_freed_memory()
extension = Extension("linear" if sys.argv[1] == "learned" else "plain")
model = extension.apply(GPT(GPTConfig(n_layer=1, posenc=sys.argv[1])), 32768)
score(model, [(np.zeros(32768, int), np.zeros(32768, int))])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["none", "sinusoidal", "learned", "rope", "alibi", "t5"])
def test_32768_tokens_need_no_square_tensor(name):
    assert int(subprocess.check_output([sys.executable, "-c", SCORE, name], cwd=ROOT)) < 1.5e6  # kB
