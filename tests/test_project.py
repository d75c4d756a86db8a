"""The project as it is shipped: the wheel, the docs' example and bench.py."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
from scripts import ROOT, flags, run


def copy_of_the_tree(target):
    return shutil.copytree(
        ROOT, target, ignore=shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__")
    )


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_wheel_works_in_an_empty_folder_and_beside_a_users_model(tmp_path):
    call(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-w",
        tmp_path,
        copy_of_the_tree(tmp_path / "tree"),
        cwd=tmp_path,
    )
    shutil.rmtree(tmp_path / "tree")
    venv, home = tmp_path / "venv", tmp_path / "home"
    call(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    python = venv / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"), cwd=tmp_path)
    [site] = venv.glob("lib/*/site-packages")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"nanopos"}
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # borrowed, to save installing torch again
    home.mkdir()
    small = ["--max_iters=3", "--n_layer=1", "--n_embd=16", "--block_size=16", "--eval_tokens=999"]
    assert "Next: nanopos eval" in call(venv / "bin/nanopos", "train", "rope", *small, cwd=home)
    (home / "model.py").write_text("raise SystemExit('the wrong model.py')")
    assert call(venv / "bin/nanopos", "sample", "--prompt=We", cwd=home).startswith("We")
    study = ["--posenc=t5", "--seed=0", "--probes=length", "--extend=plain", "--samples=2"]
    assert "t5" in call(venv / "bin/nanopos", "ablate", *small, *study, cwd=home)
    assert "train_tokens" in call(venv / "bin/nanopos", "prepare", cwd=home)
    assert str(site) in call(python, "-c", "from nanopos import posenc; print(posenc.__file__)", cwd=home)


@pytest.mark.slow
def test_the_docs_example_works_everywhere_with_no_other_edit(tmp_path, text):
    tree = copy_of_the_tree(tmp_path / "tree")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/add-an-encoding.md").read_text(), re.DOTALL)[1]
    with open(tree / "posenc.py", "a") as file:
        file.write(f"\n\n{example}")
    tested = call(
        sys.executable, "-m", "pytest", "-q", "tests/test_contract.py", "-k", "power", "-m", "not slow", cwd=tree
    )
    assert int(re.search(r"(\d+) passed", tested)[1]) >= 6
    call(sys.executable, "train.py", *flags(data=text, posenc="power:exponent=0.7", out_dir="out/a"), cwd=tree)
    assert "length: " in call(sys.executable, "eval.py", "--samples=2", cwd=tree)
    assert (tree / "out/a/eval/inspect-score.png").exists()
    study = flags(data=text, posenc="alibi,power", seed=0)
    assert "power" in call(sys.executable, "ablate.py", *study, "--probes=length", "--samples=2", cwd=tree)


@pytest.mark.slow
def test_bench_runs_every_measure(tmp_path, text):
    (tmp_path / "tiny.py").write_text("n_layer = 1\nn_embd = 16\nblock_size = 16\nbatch_size = 2")
    shown = run(
        "bench", f"--size={tmp_path / 'tiny.py'}", "--rounds=1", "--length=600", "--baseline_steps=3", f"--data={text}"
    ).out
    assert shown.count("times faster than x-transformers") == 12
    assert all(words in shown for words in ("race_open", "with a window", "than generate", "peak memory", "GFLOP/s"))


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert len(links) > 8 and [link for link in links if not os.path.exists(link)] == []
