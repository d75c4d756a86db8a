"""The manual is the promise to users, so its commands and examples run here, page by page, at a tiny size."""

import pkgutil
import re
import shlex
import shutil
import tomllib
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from models import randomised
from scripts import ROOT, example, printed, write_text
from test_edits import Tree
from test_settings import help_of
from test_study import quick_workers

import bench
import posenc
from data.tokenizer import ByteTokenizer
from eval import evaluate
from lab.checkpoint import load_model
from lab.plugins import plugged_in
from settings import Settings
from train import train

PAGES = {path.name: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
MANUAL = "\n".join(PAGES.values())
MAKEFILE = (ROOT / "Makefile").read_text()
STEP = re.compile(r"```python\n(?P<code>(?s:.*?))```|^ *(?P<command>(?:python|torchrun|make|nanopos) .*)", re.MULTILINE)
LARGEST = {"n_layer": 2, "n_head": 2, "n_embd": 16, "batch_size": 2, "gradient_accumulation_steps": 1, "max_iters": 2}
LARGEST |= {"eval_tokens": 1024, "vocab_size": 1024, "first_iters": 1}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Enter a folder with the files that the manual takes for granted, and shrink every run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(posenc, "ENCODINGS", dict(posenc.ENCODINGS))
    full_size = Settings.of

    def shrunk(**given):
        settings = full_size(**given)
        changes = {key: min(getattr(settings, key), most) for key, most in LARGEST.items()}
        if settings.data == "fineweb-edu":
            changes |= {"data": "sotu", "tokenizer": "bpe"}
        return replace(settings, **changes, wandb="disabled", summary=False, compile="false")

    monkeypatch.setattr(Settings, "of", shrunk)
    small_llama = randomised("rope", vocab_size=257, block_size=2048), ByteTokenizer()
    monkeypatch.setattr("lab.checkpoint.load_pretrained", lambda name: small_llama)
    monkeypatch.setattr(bench, "measure", lambda *_: [])  # test_project.py and test_check.py run these two
    monkeypatch.setattr(bench, "try_paths", lambda *_: [])
    quick_workers(monkeypatch)

    for seed, name in enumerate(("my.txt", "other.txt")):
        (write_text(tmp_path / "drafts", 1, 20_000, seed) / "0.txt").rename(name)
    for name in ("my_books", "lab"):
        for path in write_text(Path(name), 40, 1000, seed=2).glob("*.txt"):
            path.rename(path.with_suffix(".py"))
    for name, code in zip(("my_task.py", "my_probe.py"), re.findall(r"(?s)```python\n(.*?)```", PAGES["tasks.md"])):
        Path(name).write_text(code)
    Path("my_enc.py").write_text(example("add-an-encoding.md"))
    Path("mine.py").write_text(example("../README.md") + example("../README.md").replace('"root"', '"mine"'))
    with plugged_in([]):  # what the examples register is gone afterwards
        yield


def arguments_of(command):
    """Return the module and the arguments that a command line runs."""
    words = shlex.split(command, comments=True)
    if words[0] == "make":
        recipe = re.search(rf"(?m)^{words[1]}:.*\n\t(.*)", MAKEFILE)[1]
        return arguments_of(recipe.replace("$(BIN)/", "")) if re.match(r"\S+python \w+\.py", recipe) else None
    if words[0] == "nanopos":  # test_project.py runs the installed command
        return None
    place = next(i for i, word in enumerate(words) if word.endswith(".py") or word == "data.prepare")
    return words[place].removesuffix(".py"), words[place + 1 :]


def run(command):
    if not (parsed := arguments_of(command)):
        return
    script, arguments = parsed
    if script == "ablate":
        arguments += ["--seed=0", "--samples=1", "--probes=length", "--extend=plain"]
    if script == "eval":
        arguments += ["--samples=1"]
    if script == "train" and "--help" not in arguments:
        arguments += ["--overwrite=true"]
    try:
        import_module(script).main(arguments)
    except SystemExit as end:
        assert end.code == 0, command


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if STEP.search(PAGES[page]) and page != "change-the-model.md"])
def test_every_command_and_example_runs(page, project, hf):
    for name in ("sinusoidal", "alibi", "rope"):
        printed(train, name)
    for update in (100, 200):
        shutil.copy("out/rope/ckpt.pt", f"out/rope/ckpt-{update}.pt")
    q = torch.randn(1, 4, 5, 32)
    names = {"torch": torch, "self": SimpleNamespace(), "q": q, "k": q, "v": q}
    names |= {"load_model": load_model, "evaluate": evaluate, "__name__": __name__}
    for step in STEP.finditer(PAGES[page]):
        print(step[0])
        if step["code"]:
            exec(step["code"], names)
        else:
            run(step["command"])


@pytest.mark.slow
def test_the_commands_that_follow_an_edit_run(tmp_path, text):
    tree = Tree(tmp_path)
    tree.apply_example(0)
    commands = [step["command"] for step in STEP.finditer(PAGES["change-the-model.md"])]
    small = [f"--data={text}", "--tokenizer=char", "--max_iters=2", "--n_embd=16", "--wandb=disabled"]
    for script, arguments in map(arguments_of, commands):
        tree.run(f"{script}.py", *arguments, *small, "--dry_run" if script == "ablate" else "--summary=false")
    assert len(commands) == 2 and list(tmp_path.glob("out/rope-attn_gate=True*/ckpt.pt"))


def test_every_name_target_extra_and_flag_in_the_manual_exists():
    names = set(re.findall(r"`(nanopos(?:\.\w+)+|data\.\w+\.\w+)[(`]", MANUAL))
    assert len(names) > 8 and all(pkgutil.resolve_name(name) for name in names)

    targets = set(re.findall(r"\bmake ([a-z-]+)(?:`| +#|\n)", MANUAL))
    assert len(targets) > 5 and targets <= set(re.findall(r"(?m)^([\w-]+):", MAKEFILE))

    extras = {extra for group in re.findall(r"'\.\[(.*?)\]'", MANUAL) for extra in group.split(",")}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extras and extras <= project["optional-dependencies"].keys()

    helps = " ".join(map(help_of, ("train", "sample", "eval", "ablate", "bench", "export", "data.prepare")))
    of_others = {"--z_loss", "--model", "--model_args"}  # of an example's edit, and of lm-eval
    flags = set(re.findall(r"`(--\w+)", MANUAL)) - of_others
    assert len(flags) > 20 and flags <= set(re.findall(r"--\w+", helps))
