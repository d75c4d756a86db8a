"""A result's origin identifies the code and the data that made it. It is checked before the result is reused.

A trained model is known by what it computes, so a refactoring never makes it stale, and an edit that moves its numbers
by under ROUNDING goes unnoticed. Training and the probes' rows are known by their code, apart from comments.
Code is read from the disk, not from memory. Versions of libraries are recorded, and not compared.
"""

import ast
import hashlib
import platform
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from data.errors import notice
from data.files import ROOT, digest
from lab.device import ROUNDING, full_precision
from model import GPT, GPTConfig

Origin = dict[str, str]  # each value is a hash, or else numbers with spaces between

CODE = "the code of training"  # an origin without this key was made by an earlier version, from other files
TEXT_FILES = (
    *(f"data/{name}.py" for name in ("loader", "words", "recall", "overlap", "examples")),
    "lab/inference/scoring.py",
)
TRAINING_FILES = (
    *TEXT_FILES,
    "train.py",
    "lab/transfer.py",
    *(f"lab/training/{name}.py" for name in ("experiment", "run", "scaffold")),
)
PROBING_FILES = (
    *TEXT_FILES,
    "model.py",
    "posenc.py",
    "tasks.py",
    "lab/adapter.py",
    "lab/inference/*.py",
    "lab/probes/*.py",
)
# Imports of these are not followed: a run knows them by their effects, or the lists above name the parts that count.
NOT_FOLLOWED = ("", "model", "posenc", "tasks", "probes", "settings", "sample", "nanopos", "lab", "data")


@torch.no_grad()
def outputs(model: GPT) -> str:
    """Return a few logits of a model on the CPU in eval mode: on a short text, a longer one, and far positions."""
    L, V = model.config.block_size, model.config.vocab_size
    numbers: list[Tensor] = []
    for count, pos in ((min(L, 16), None), (min(2 * L, 256), None), (16, torch.arange(16) * L // 4)):
        with full_precision(), suppress(Exception):  # the model may end at L, or need a GPU
            logits = model(fixed_tokens(count, V), pos)[0]
            for stretch in logits.chunk(4):
                numbers += [stretch.max(), stretch.std(), stretch[-1, 0]]
    return as_words(numbers)


def first_gradients(config: GPTConfig) -> str:
    """Return numbers that show what logits cannot: a model's initial weights, its gradients and its learning rates."""
    with full_precision(), torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model = GPT(config)
        parameters = [parameter for _, parameter in sorted(model.named_parameters())]
        for parameter in parameters:  # without this noise, new blocks would be the identity
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        tokens = fixed_tokens(min(config.block_size, 32), config.vocab_size)
        try:
            F.cross_entropy(model(tokens)[0].float(), tokens[0].roll(-1)).backward()
        except Exception as error:  # a model with a kernel for GPUs alone fails here, and must still train
            notice(f"warning: the model fails on a CPU, so edits to it cannot be noticed: {error}")
    norms = [parameter.grad.norm() for parameter in parameters if parameter.grad is not None]
    return as_words([*norms, *(part.lr_scale for part in model.posenc.simple_parts)])


def fixed_tokens(count: int, vocab_size: int) -> Tensor:
    return torch.arange(count)[None] ** 2 % vocab_size


def as_words(numbers: Iterable[float | Tensor]) -> str:
    return " ".join(f"{float(number):.7g}" for number in numbers)


def agree(recorded: str, now: str) -> bool:
    """Return True if two hashes are equal, or two lists of numbers are equal within rounding."""
    if " " not in now or recorded.count(" ") != now.count(" "):
        return recorded == now
    old, new = (torch.tensor(list(map(float, words.split()))) for words in (recorded, now))
    return recorded == now or bool((old - new).abs().max() <= ROUNDING * old.abs().max())


def changes(recorded: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Name the entries that both origins have and disagree on, or return an empty string."""
    return " and ".join(name for name in now if name in recorded and not agree(recorded[name], now[name]))


def continued(earlier: Origin, now: Origin) -> Origin:
    """Return the origin of a result that was begun under one and continued under another. It may equal neither."""
    return {name: value if agree(value, now.get(name, value)) else "several" for name, value in earlier.items()}


def training_origin(config: GPTConfig, source_weights: str) -> Origin:
    origin = {CODE: code_hash(TRAINING_FILES), "the model": first_gradients(config)}
    if source_weights:
        origin["the weights of init_from"] = source_weights
    return origin


def probing_origin(plugins: Iterable[str]) -> Origin:
    return {"the code of the model, the encodings or the probes": code_hash(PROBING_FILES, plugins)}


def code_hash(patterns: Iterable[str], plugins: Iterable[str] = ()) -> str:
    """Hash the syntax trees of these files, and of the files beside them or beside train.py that they import."""
    files = [path for pattern in patterns for path in ROOT.glob(pattern)]
    files += [Path(plugin).absolute() for plugin in plugins]
    hashes = set()
    for path in files:  # the list grows meanwhile
        tree_hash, imported = read_code(path.read_bytes())
        hashes.add(tree_hash)
        names = [name for name in imported if name.partition(".")[0] not in NOT_FOLLOWED]
        for folder, name in product((ROOT, path.parent), names):
            neighbour = folder / f"{name.replace('.', '/')}.py"
            if neighbour.is_file() and neighbour not in files:
                files.append(neighbour)
    return digest(sorted(hashes))[:16]


@lru_cache(maxsize=256)
def read_code(source: bytes) -> tuple[str, set[str]]:
    """Return a hash of a file without its comments and docstrings, and the names of the modules that it imports."""
    tree = ast.parse(source)
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add("." * node.level + (node.module or ""))
        elif isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node):
            del node.body[0]
    code = re.sub(r"from nanopos import|nanopos\.|\bimport\b", "", ast.unparse(tree))  # an install's spelling is alike
    return digest(code), {name.removeprefix("nanopos.") for name in imported}


def weights_hash(weights: Iterable[Tensor]) -> str:
    sha = hashlib.sha256()
    for weight in weights:
        sha.update(weight.detach().cpu().contiguous().numpy().data)
    return sha.hexdigest()[:12]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("nanopos", "torch", "numpy", "tiktoken", "rustbpe"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found
