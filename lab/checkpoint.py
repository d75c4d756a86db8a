"""This module finds, saves and loads checkpoints. Loading one never runs code from it."""

import pickle
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Literal

import torch

import posenc
from data.errors import UserError, notice
from data.files import replacing
from data.reading.text import refuse_stub
from data.tokenizer import Tokenizer, from_state
from lab.adapter import Adapter
from lab.cli import command
from lab.device import torch_defaults
from lab.options import as_list, option
from lab.plugins import plugged_in
from lab.pretrained import load_pretrained
from lab.provenance import agree, outputs
from lab.specs import part_names
from lab.weights import from_weights
from model import GPT, GPTConfig

FORMAT_VERSION = 1
CHANGED = "the model's code changed after it was trained, or its weights were edited, so it gives other outputs now"
Checkpoint = dict[str, Any]
Stale = Literal["refuse", "keep"]


def stale_option() -> Any:
    return option("refuse", "what to do with a model whose code has changed since training; keep marks the results")


def pack(model: GPT, tokenizer: Tokenizer, **rest: Any) -> Checkpoint:
    return {
        "format_version": FORMAT_VERSION,
        "model": model.state_dict(),
        "model_config": asdict(replace(model.config, posenc=model.posenc.spec)),
        "tokenizer": tokenizer.state(),
        **rest,
    }


def save(checkpoint: Checkpoint, path: Path) -> None:
    with replacing(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # this is how torch reports a write that failed
            raise OSError("the disk is full, or refuses a file this large") from error


def find(run: str | Path | None) -> str:
    """Return RUN as given, or else the latest run under out/."""
    if run:
        return str(run)
    found = list(Path("out").glob("*/ckpt.pt"))
    if not found:
        raise UserError(f"there is no run under out/. Name one, or train one: {command('train', 'rope')}")
    latest = max(found, key=lambda path: path.stat().st_mtime).parent
    notice(f"using the latest run, {latest}")
    return str(latest)


def is_pretrained(run: str | Path) -> bool:
    if str(run).startswith("hf:"):
        return True
    has_their_weights = any(Path(run).glob("*.safetensors")) or any(Path(run).glob("pytorch_model*.bin"))
    return has_their_weights and not Path(run, "ckpt.pt").exists()


def load(run: str | Path) -> Checkpoint:
    """Load a run folder, a file, `hf:owner/name` or a folder of a Hugging Face model, on the CPU."""
    if is_pretrained(run):
        model, tokenizer = load_pretrained(str(run).removeprefix("hf:"))
        adapter = {"adapter": model} if isinstance(model, Adapter) else {}
        return pack(model, tokenizer, iter=0, **adapter)
    path = Path(run, "ckpt.pt") if Path(run).is_dir() else Path(run)
    checkpoint = read_file(path)
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has the newer format {version}, and this reads {FORMAT_VERSION}. Upgrade nanopos.")
    if version != FORMAT_VERSION or not {"model", "model_config", "tokenizer"} <= checkpoint.keys():
        raise UserError(f"{path} is not a nanopos checkpoint: another program wrote it.")
    check_encoding(checkpoint, path)
    return checkpoint


def read_file(path: Path) -> Any:
    """Load a checkpoint's file, and refuse one that is missing, damaged or could run code."""
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}. Give a run folder, a ckpt.pt or hf:owner/name.")
    refuse_stub(path)
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except zipfile.BadZipFile:
        raise UserError(f"{path} is truncated or damaged, or is not a nanopos checkpoint. Get a whole copy.") from None
    except (pickle.UnpicklingError, RuntimeError):
        raise UserError(f"{path} is not a nanopos checkpoint: it holds more than tensors and plain values.") from None


def check_encoding(checkpoint: Checkpoint, path: Path) -> None:
    """Name the plugin that is missing. Importing it is the user's decision, since that runs its code."""
    for name in part_names(checkpoint["model_config"]["posenc"]):
        if name in posenc.ENCODINGS:
            continue
        files = ",".join(checkpoint.get("settings", {}).get("plugin", ()))
        advice = f"It was trained with --plugin={files}: give that too" if files else "Give its file as --plugin=FILE"
        raise UserError(f"{path} needs the encoding {name!r}, which is not built in. {advice}.")


def stored_config(checkpoint: Checkpoint) -> GPTConfig:
    """Return a checkpoint's GPTConfig. A newer field gets its default, and one that is gone is ignored."""
    if "adapter" in checkpoint:
        raise UserError(f"init_from needs a model that model.py can hold, and {checkpoint['adapter'].reason}.")
    known = [item.name for item in fields(GPTConfig)]
    try:
        return GPTConfig(**{name: value for name, value in checkpoint["model_config"].items() if name in known})
    except ValueError as error:
        raise UserError(f"the checkpoint does not fit this model.py: {error}.") from None


def stored_model(checkpoint: Checkpoint) -> GPT:
    """Build the checkpoint's model, on the CPU and in eval mode."""
    if "adapter" in checkpoint:
        return checkpoint["adapter"]
    weights = {name: tensor.cpu() for name, tensor in checkpoint["model"].items()}
    try:
        return from_weights(stored_config(checkpoint), weights).eval()
    except RuntimeError as error:
        raise UserError(f"the weights do not fit this model.py and posenc.py. {error}") from None


def has_other_outputs(checkpoint: Checkpoint) -> bool:
    """Return True if today's code does not give the logits that were stored with these weights."""
    try:
        return "outputs" in checkpoint and not agree(checkpoint["outputs"], outputs(stored_model(checkpoint)))
    except UserError:
        return True


def check_model(checkpoint: Checkpoint, stale: str) -> str:
    """Refuse a model whose code has changed, unless `stale` is "keep". Return the mark for its results, if any."""
    if has_other_outputs(checkpoint):
        if stale != "keep":
            raise UserError(f"{CHANGED}. Undo the edit, train it again, or add --stale=keep, which marks the results.")
        reason = CHANGED
    else:
        reason = checkpoint.get("stale_reason", "")  # it was resumed or continued under --stale=keep
    if reason:
        notice(f"stale: {reason}")
    elif "settings" in checkpoint and "outputs" not in checkpoint:
        notice("an earlier version of nanopos trained this model, so edits to its code since then cannot be noticed")
    return reason


def unpack(checkpoint: Checkpoint) -> tuple[GPT, Tokenizer]:
    return stored_model(checkpoint), from_state(checkpoint["tokenizer"])


@torch_defaults()
def load_model(
    run: str | Path | None = None, plugin: str | Path | Sequence[str | Path] = (), stale: Stale = "refuse"
) -> tuple[GPT, Tokenizer]:
    """Return the model, on the CPU and in eval mode, and its tokenizer."""
    with plugged_in(as_list(plugin)):
        saved = load(find(run))
        model, tokenizer = unpack(saved)
        check_model(saved, stale)
    return model, tokenizer
