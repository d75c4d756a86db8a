"""Edits that a user makes to a copy of the tree, and what notices them."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from models import TINY as TINY_MODEL
from models import randomised, tokens
from scripts import ROOT, finish, flags, load, metrics, printed, tiny, train
from test_study import jobs_of, small
from torch import nn

import model as model_file
import posenc
from data.errors import UserError
from data.examples import IGNORE
from lab import provenance
from lab.checkpoint import load_model
from lab.folders import mark
from lab.inference.scoring import has_shortcuts
from lab.options import declared
from lab.probes.inputs import ProbeInput
from lab.training.experiment import plan
from model import GPTConfig
from sample import sample


class Tree:
    def __init__(self, folder):
        self.folder = folder
        for path in ROOT.glob("*.py"):
            shutil.copy(path, folder)
        for name in ("config", "data", "lab"):
            shutil.copytree(ROOT / name, folder / name)

    def edit(self, name, old, new):
        source = (self.folder / name).read_text()
        assert source.count(old) == 1, old
        (self.folder / name).write_text(source.replace(old, new))

    def append(self, name, code):
        with open(self.folder / name, "a") as file:
            file.write(f"\n{code}\n")

    def apply_example(self, number):
        diff = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/change-the-model.md").read_text(), re.DOTALL)[number]
        for name, hunks in (part.split("\n", 1) for part in diff.split("--- ")[1:]):
            for hunk in hunks.split("@@\n"):
                lines = hunk.splitlines(keepends=True)
                old = "".join(line[1:] for line in lines if line[0] != "+")
                self.edit(name, old, "".join(line[1:] for line in lines))

    def run(self, *arguments, status=0):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        done = finish(subprocess.Popen([sys.executable, *arguments], cwd=self.folder, text=True, **pipes), status)
        return done.out + done.err


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


@pytest.mark.slow
def test_the_output_gate_of_the_docs(tree, text, trained):
    tree.apply_example(0)
    assert "a sigmoid of its input" in " ".join(tree.run("train.py", "--help").split())
    assert "warning" not in tree.run("sample.py", trained, "--max_new_tokens=3")

    tree.run("ablate.py", *flags(**small("study", text, posenc="rope", seed=0, attn_gate="false,true")))
    rows = pd.read_csv(tree.folder / "study/results.csv").query("probe == 'length' and x == 32 and variant == 'plain'")
    assert rows["attn_gate"].tolist() == [False, True] and rows["value"].nunique() == 2

    [gated] = tree.folder.glob("study/runs/*attn_gate=True*")
    tree.run("train.py", *flags(init_from=gated, out_dir="on", max_iters=2))
    before, after = load(gated), load(tree.folder / "on")
    assert after["settings"]["attn_gate"] is after["model_config"]["attn_gate"] is True
    for name in ("blocks.0.attn.gate.weight", "blocks.0.attn.gate.bias"):
        assert 0 < (after["model"][name] - before["model"][name]).norm() < 0.5 * before["model"][name].norm()
    assert "Leave attn_gate out" in tree.run("train.py", *flags(init_from=gated, attn_gate=False), status=2)


@pytest.mark.parametrize("spec", [*posenc.ENCODINGS, "rope:window=4+canon+ssmax/ssmax+harmonic+shift+canon"])
@torch.no_grad()
def test_the_value_residual_of_the_docs_works_under_every_encoding_and_with_the_cache(with_value_residual, spec):
    plain, idx = randomised(spec, n_layer=3, n_kv_head=2), tokens(2, 12)
    model = with_value_residual.GPT(with_value_residual.GPTConfig(**vars(plain.config), value_residual=0.25)).eval()
    model.load_state_dict(plain.state_dict())

    first_values = []  # the control does the same by hooks on the unedited model
    plain.blocks[0].attn.v.register_forward_hook(lambda module, inputs, v: first_values.append(v))
    for block in plain.blocks[1:]:
        block.attn.v.register_forward_hook(lambda module, inputs, v: 0.75 * v + 0.25 * first_values[0])
    expected = plain(idx)
    cache = model.new_cache()
    cached = torch.cat([model(part, cache=cache) for part in idx.split([5, 1, 1, 5], 1)], 1)
    for logits in (model(idx), cached):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert has_shortcuts(model)


@pytest.fixture(scope="module")
def with_value_residual(tmp_path_factory):
    tree = Tree(tmp_path_factory.mktemp("tree"))
    tree.apply_example(1)
    return SimpleNamespace(**runpy.run_path(str(tree.folder / "model.py")))


@pytest.mark.slow
def test_the_z_loss_of_the_docs_and_a_logged_value(tree, text, tmp_path):
    study = flags(**small("study", text, posenc="rope", seed=0))
    tree.run("ablate.py", *study)
    [plain] = tree.folder.glob("study/runs/*")
    tree.edit("train.py", '"lr": ', '"grad_norm": grad_norm, "lr": ')

    tree.apply_example(2)
    refusal = tree.run("ablate.py", *study, status=2)
    assert "made before the code of training changed" in refusal
    assert "the weight of the z-loss" in " ".join(tree.run("train.py", "--help").split())
    tree.run("train.py", *flags(data=text, out_dir="z", z_loss=1e-4))
    out = tree.folder / "z"
    [(_, z_loss), *_], vocab_size = metrics(out, "z_loss"), load(out)["model_config"]["vocab_size"]
    assert z_loss == pytest.approx(1e-4 * torch.tensor(vocab_size).log().item() ** 2, rel=0.3)
    assert metrics(out, "train_loss")[0] == metrics(plain, "train_loss")[0]
    assert metrics(out, "train_loss")[-1] != metrics(plain, "train_loss")[-1]
    assert len(metrics(out, "grad_norm")) == 20


@pytest.mark.parametrize(("kind", "default"), [(tuple[int, ...], ()), (float | None, None)])
def test_a_field_that_cannot_be_a_flag_is_refused(kind, default):
    with pytest.raises(TypeError, match="Config.widths cannot be a flag"):
        declared(make_dataclass("Config", [("widths", kind, default)]))


@pytest.mark.slow
def test_a_field_of_the_model_cannot_take_the_name_of_a_setting(tree):
    tree.append("model.py", "@dataclass\nclass GPTConfig(GPTConfig):\n    momentum: float = 0.5")
    assert "the name of another setting" in tree.run("train.py", "--momentum=0.1", status=1)


class Added(model_file.Block):
    """A block with parameters of every kind, a buffer that is not stored, and a layer that nothing calls."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.cube = nn.Parameter(torch.ones(1, 1, config.n_embd))
        self.conv = nn.Conv1d(config.n_embd, config.n_embd, 1)
        self.table = nn.Embedding(2, config.n_embd)
        self.linear = nn.Linear(config.n_embd, config.n_embd)
        nn.init.zeros_(self.linear.weight)
        nn.init.ones_(self.linear.bias)
        self.forgotten = nn.Linear(2, 2, bias=False)
        self.register_buffer("row", torch.ones((), dtype=torch.long), persistent=False)

    def forward(self, x, *rest):
        x = x + self.scalar * self.cube * self.conv(x.mT).mT + self.table(self.row) + self.linear(x)
        return super().forward(x, *rest)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_every_added_parameter_trains_or_is_named(tmp_path, text, monkeypatch, optimizer):
    monkeypatch.setattr(model_file, "Block", Added)
    shown = train(tmp_path, text, optimizer=optimizer, stop_at=2) + train(
        tmp_path, text, optimizer=optimizer, stop_at=4
    )
    assert "cannot train: blocks.0.forgotten.weight, blocks.1.forgotten.weight" in shown and "changed" not in shown
    after, _ = load_model(tmp_path)
    torch.manual_seed(0)
    before = model_file.GPT(after.config)
    assert not before.blocks[0].linear.weight.any() and before.blocks[0].linear.bias.all()
    unmoved = [name for name, p in before.named_parameters() if torch.equal(p, after.get_parameter(name))]
    assert unmoved == ["blocks.0.forgotten.weight", "blocks.1.forgotten.weight"]


@pytest.mark.parametrize(
    ("owner", "change"),
    [
        (model_file.GPT, lambda logits: 2 * (logits / 2).tanh()),
        (model_file.MLP, lambda y: y + y.cumsum(1) / 4),  # it mixes tokens outside attention
    ],
)
def test_validation_probes_and_samples_follow_any_edit(tmp_path, text, monkeypatch, owner, change):
    forward = owner.forward
    monkeypatch.setattr(owner, "forward", lambda *arguments, **flags: change(forward(*arguments, **flags)))
    train(tmp_path, text, posenc="rope:window=4", max_iters=5)
    model, tokenizer = load_model(tmp_path)
    experiment = plan(tiny(data=text), None)

    def mean_loss(windows):
        inputs, targets = (torch.tensor(np.stack(side)) for side in zip(*windows))
        return F.cross_entropy(model(inputs).mT, targets).item()

    assert metrics(tmp_path, "val_loss")[0][1] == pytest.approx(mean_loss(experiment.validation_set()[0]), abs=1e-5)
    tokens = experiment.corpus.val.documents()[0][:33].astype(int)
    window = tokens[:-1], np.where(np.arange(32) < 30, IGNORE, tokens[1:])
    assert ProbeInput(model, tokenizer).score([window])[0].mean() == pytest.approx(mean_loss([window]), abs=1e-5)

    ids = tokenizer.encode("a dog")
    for _ in range(35):
        ids.append(int(model(torch.tensor([ids[-32:]]))[0, -1].argmax()))
    assert sample(tmp_path, prompt="a dog", temperature=0, max_new_tokens=35, extend="crop") == [tokenizer.decode(ids)]


@pytest.mark.parametrize("name", posenc.ENCODINGS)
def test_an_unedited_model_keeps_its_shortcuts(name):
    assert has_shortcuts(randomised(name))


def change_result(monkeypatch, owner, name, change):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(original(*arguments), *arguments))


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (model_file.MLP, "forward", lambda y, *_: 1.01 * y),
        (model_file.GPT, "logits", lambda logits, *_: 30 * (logits / 30).tanh()),
        (posenc, "apply_rope", lambda y, x, *_: y.lerp(x, 0.01)),
        (posenc.Rope, "turn", lambda y, rope, x, pos: torch.where(pos < 32, y, x)),  # past the training length alone
    ],
)
def test_an_edit_that_changes_the_outputs_is_noticed_on_loading(trained, monkeypatch, owner, name, change):
    assert not printed(load_model, trained)
    change_result(monkeypatch, owner, name, change)
    with pytest.raises(UserError, match="it gives other outputs now"):
        load_model(trained)


@pytest.mark.parametrize("name", posenc.ENCODINGS)
def test_rounding_is_no_edit(name):
    model = randomised(name)
    assert provenance.agree(provenance.outputs(model), provenance.outputs(model.double()))
    assert not provenance.agree(provenance.outputs(model), provenance.outputs(randomised(name, seed=1)))


@pytest.fixture
def staleness(tmp_path, text):
    """Of a study whose one run has been trained."""
    settings = small(tmp_path / "study", text, posenc="kerple", seed=0, max_iters=2)
    mark(tmp_path / "study", "ablate")
    train(jobs_of(**settings)[0].folder, text, posenc="kerple", max_iters=2)
    return lambda: jobs_of(**settings)[0].stale


def test_edits_that_only_training_sees_make_a_study_stale(staleness, monkeypatch):
    edits = [
        lambda patch: patch.setattr(posenc.Kerple, "lr_scale", 0.2),
        lambda patch: change_result(patch, posenc, "alibi_slopes", lambda slopes, _: 2 * slopes),  # how it starts
        lambda patch: patch.setattr(model_file.MLP, "init_weights", lambda mlp: None),
        lambda patch: change_result(patch, model_file.MLP, "forward", lambda y, *_: y.detach()),
    ]
    for edit in edits:
        with monkeypatch.context() as patch:
            edit(patch)
            assert staleness() == "made before the model changed"
    monkeypatch.setitem(posenc.ENCODINGS, "unused", type("Unused", (posenc.Alibi,), {}))
    change_result(monkeypatch, posenc, "apply_rope", lambda y, *_: -y)
    assert staleness() == ""


def test_a_changed_default_of_an_encoding_is_a_warning_on_a_resume(tmp_path, text, monkeypatch):
    train(tmp_path, text, stop_at=1)
    monkeypatch.setattr(posenc.Rope, "base", 50.0)
    assert "the model changed after this run began" in train(tmp_path, text, stop_at=2)
    assert "base=10000.0" in load(tmp_path)["model_config"]["posenc"]


def test_a_run_outlives_a_field_that_it_did_not_use(tmp_path, text, trained):
    saved = load(trained)
    saved["model_config"]["softcap"] = saved["settings"]["softcap"] = 0.0
    torch.save(saved, tmp_path / "ckpt.pt")
    assert not printed(load_model, tmp_path)
    assert "afresh: none" in train(tmp_path / "on", text, init_from=tmp_path, max_iters=1)


def test_a_heads_bias_counts_in_training_off_the_cpu():
    head = model_file.Head(4, 5, device="meta")
    head(torch.ones(2, 4, device="meta", requires_grad=True)).sum().backward()
    assert head.bias.grad is not None


def test_a_models_gradients_take_no_random_numbers_of_the_callers():
    before = torch.get_rng_state()
    config = GPTConfig(**TINY_MODEL, dropout=0.1)
    assert provenance.first_gradients(config) == provenance.first_gradients(config)
    assert torch.equal(torch.get_rng_state(), before)


def test_which_edits_count_as_the_code_of_training_or_of_the_probes(tree, monkeypatch):
    monkeypatch.setattr(provenance, "ROOT", tree.folder)

    def hashes():
        return provenance.code_hash(provenance.TRAINING_FILES), provenance.code_hash(provenance.PROBING_FILES)

    def changed_by(name, code):
        before = hashes()
        tree.append(name, code)
        return [job for job, a, b in zip(("training", "probes"), before, hashes()) if a != b]

    for name in ("train.py", "optim.py", "lab/training/run.py"):
        assert changed_by(name, "# A remark.") == []
        assert changed_by(name, "x = 1") == ["training"]
    for name in ("posenc.py", "lab/probes/pairs.py"):
        assert changed_by(name, "x = 1") == ["probes"]
    assert changed_by("data/loader.py", "x = 1") == ["training", "probes"]

    (tree.folder / "my_loss.py").write_text("WEIGHT = 1")
    assert changed_by("train.py", "from my_loss import WEIGHT") == ["training"]
    assert changed_by("my_loss.py", "WEIGHT = 2") == ["training"]


@pytest.mark.parametrize(
    ("code", "alike"),
    [
        (b'def f():\n    "A docstring."\n    return 1', b"def f():\n    return 1"),
        (b"from model import GPT", b"from nanopos.model import GPT"),
        (b"import posenc", b"from nanopos import posenc"),
    ],
)
def test_docstrings_and_the_imports_of_an_install_are_no_edit(code, alike):
    assert provenance.read_code(code)[0] == provenance.read_code(alike)[0] != provenance.read_code(b"")[0]


WITHOUT_THE_LAB = """
import sys
blocked = ["matplotlib", "pandas", "markdown_it", "huggingface_hub"]
sys.modules.update(dict.fromkeys(blocked))
from sample import sample
from train import Loss
from train import train
run = train(data={text!r}, vocab_size=300, n_layer=1, n_embd=16, block_size=16, max_iters=3, eval_tokens=512)
print(sample(run, prompt="a dog", max_new_tokens=5))
"""


@pytest.mark.slow
def test_training_and_sampling_need_none_of_the_labs_packages(tree, text):
    shown = tree.run("-c", WITHOUT_THE_LAB.format(text=str(text / "0.txt")))
    assert "wandb: offline" in shown and "wandb failed" not in shown and "Shuffling" in shown and "['a dog" in shown
    assert json.loads(next(tree.folder.glob("out/*/summary.jsonl")).read_text())["iter"] == 3
