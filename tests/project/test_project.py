"""The project as it is shipped: its installs, its layout, the docs' examples and bench.py."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from graphlib import TopologicalSorter
from importlib import metadata
from pathlib import Path

import pytest
from scripts import ROOT, example, run, torchrun

GENERIC = "{'model', 'posenc', 'data', 'lab', 'train', 'eval', 'config'}"


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, kind):
    """Into a new environment, which borrows this one's dependencies to save installing torch again."""
    tree = shutil.copytree(ROOT, folder / "nanopos", ignore=shutil.ignore_patterns(".*", "out", "__pycache__"))
    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    if kind == "wheel":
        call(*pip, "wheel", "--no-deps", tree, cwd=folder)
        source = list(folder.glob("*.whl"))
    elif kind == "git":
        for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
            call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=tree)
        source = [f"git+{tree.as_uri()}"]
    else:
        source = ["-e", tree]
    call(*pip, "install", "--no-deps", *source, cwd=folder)
    if kind != "editable":
        shutil.rmtree(tree)
    [site] = folder.glob("venv/lib/*/site-packages")
    assert {re.split("[-.]", path.name)[0] for path in site.iterdir()} <= {"nanopos", "__pycache__"}
    assert (site / "nanopos.py").exists() == (kind == "editable")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "venv/bin"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git", "editable"])
def test_an_install_is_an_ordinary_package_beside_a_users_own_files(tmp_path, kind):
    bin = install(tmp_path, kind)
    (tmp_path / "data").mkdir()
    for name in ("model.py", "train.py", "posenc.py", "data/__init__.py"):
        (tmp_path / name).write_text(f"raise SystemExit('the wrong {name}')")
    check = f"import sys; assert not {GENERIC} & set(sys.modules); assert {str(tmp_path)!r} in posenc.__file__"
    (tmp_path / "mine.py").write_text(f"{example('library.md')}\n{check}")
    assert "\nWe" in call(bin / "python", "mine.py", cwd=tmp_path)

    (tmp_path / "my_enc.py").write_text(example("add-an-encoding.md"))
    plugin = "--plugin=my_enc.py"
    small = ["--max_iters=3", "--n_layer=1", "--n_embd=16", "--block_size=16", "--eval_tokens=999", plugin]
    study = ["--posenc=power", "--seed=0", "--probes=length", "--extend=plain", "--samples=2"]
    assert "power" in call(bin / "nanopos", "ablate", *small, *study, cwd=tmp_path)
    if kind == "git":  # which builds the same wheel
        return
    assert "Next: nanopos eval" in call(bin / "nanopos", "train", "--posenc=power", *small, cwd=tmp_path)
    assert call(bin / "nanopos", "sample", "--prompt=We", plugin, cwd=tmp_path).startswith("We")
    call(bin / "nanopos", "export", "--out_dir=exported", plugin, cwd=tmp_path)
    assert not re.search("(?m)^ *(from|import) nanopos", "".join(map(Path.read_text, tmp_path.glob("exported/*.py"))))
    assert "train_tokens" in call(bin / "nanopos", "prepare", cwd=tmp_path)
    tested = call(bin / "nanopos", "contract", plugin, cwd=tmp_path)
    assert 20 < int(re.search(r"(\d+) passed", tested)[1]) < 100
    launcher = [bin / "python", "-P", *torchrun(2), "--no-python", bin / "nanopos"]
    assert "out/two" in call(*launcher, "train", "--posenc=power", *small, "--out_dir=out/two", cwd=tmp_path)


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    found = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            found += [f"{node.module}.{alias.name}" for alias in node.names]
    return found


def sources():
    return [path for pattern in ("*.py", "data/**/*.py", "lab/**/*.py") for path in ROOT.glob(pattern)]


def own_imports():
    """The project's modules that each of them imports, inside functions too."""
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in sources()}

    def module_of(name):
        return name if name in modules else name.rpartition(".")[0]

    return {name: set(map(module_of, imports(path))) & modules.keys() for name, path in modules.items()}


def test_no_import_is_part_of_a_cycle():
    graph = own_imports()
    assert "lab.checkpoint" in graph["eval"] and "lab.wrapper" in graph["export"]  # the latter is inside a function
    TopologicalSorter(graph).prepare()


def test_imports_point_one_way():
    lab = ["lab", "lab.inference", "lab.training", "lab.probes", "lab.study", "lab.reports"]
    order = [
        "posenc",
        "model",
        "tasks",
        "probes",
        "data",
        *lab,
        "sample",
        "train",
        "eval",
        "ablate",
        "export",
        "lab.speed",
        "bench",
    ]

    def level(module):
        places = [i for i, name in enumerate(order) if f"{module}.".startswith(f"{name}.")]
        return max(places, default=order.index("lab"))  # settings.py and optim.py stand beside lab's shared files

    for module, imported in own_imports().items():
        assert [name for name in imported if level(name) > level(module)] == [], module


def test_all_that_is_imported_is_declared():
    def plain(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(map(plain, sum(project["optional-dependencies"].values(), project["dependencies"])))
    own = {path.stem for path in ROOT.iterdir()}
    used = {name.split(".")[0] for path in sources() for name in imports(path)} - own - sys.stdlib_module_names
    packages = metadata.packages_distributions()
    assert len(used) > 10 and [name for name in used if not declared & set(map(plain, packages[name]))] == []


@pytest.mark.slow
def test_bench_runs_every_measure(tmp_path, text):
    (tmp_path / "tiny.py").write_text("n_layer = 1\nn_embd = 16\nblock_size = 16\nbatch_size = 2")
    (tmp_path / "my_enc.py").write_text(example("add-an-encoding.md"))
    small = ["--size=tiny.py", "--rounds=1", "--length=600", "--baseline_steps=3", f"--data={text}"]
    shown = run("bench", *small, "--plugin=my_enc.py", cwd=tmp_path).out
    assert "step, power: time over none" in shown
    assert shown.count("times faster than x-transformers") == 6
    assert all(words in shown for words in ("race_open", "with a window", "than generate", "peak memory"))


def test_links_in_the_docs_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert len(links) > 8 and [link for link in links if not os.path.exists(link)] == []
