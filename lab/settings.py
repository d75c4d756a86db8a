"""Every training setting, and how it is read: defaults < config files, in order < flags."""

import hashlib
import math
import os
import re
import runpy
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

from lab.cli import ROOT, Parser, UserError, nearest


def setting(default: Any, help: str, low: float = 0, high: float = math.inf, free: bool = False) -> Any:
    """A `free` setting does not define the experiment: it may change on a resume, and is not in the folder's name."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, "free": free})


@dataclass(frozen=True)
class Settings:
    # The model
    posenc: str = setting("rope", "an encoding with its options, as in alibi or rope:base=500000:layout=half")
    n_layer: int = setting(4, "blocks", low=1)
    n_head: int = setting(4, "attention heads", low=1)
    n_embd: int = setting(128, "model width", low=1)
    block_size: int = setting(128, "training length in tokens", low=2)
    dropout: float = setting(0.0, "dropout probability", high=0.99)
    bias: bool = setting(False, "biases in linear layers and LayerNorms")
    n_kv_head: int = setting(0, "key and value heads; 0 means n_head")
    mlp: Literal["relu2", "gelu", "swiglu"] = setting("relu2", "the MLP's activation")
    mlp_width: int = setting(0, "the MLP's hidden width; 0 means 4 * n_embd")
    norm: Literal["layernorm", "rmsnorm"] = setting("layernorm", "the norm before each sublayer")
    qk_norm: bool = setting(True, "normalise each head's queries and keys")
    init_from: str = setting("scratch", "start from the weights and shape of a run, a checkpoint or hf:owner/name")
    # The text
    data: str = setting("sotu", "sotu, shakespeare, fineweb-edu, recall, or a file, folder, glob or address")
    tokenizer: Literal["bpe", "gpt2", "char", "byte"] = setting("bpe", "bpe is trained on the train split")
    vocab_size: int = setting(1024, "of the bpe tokenizer", low=1)
    text_key: str = setting("text", "the field of JSONL and Parquet records that holds the text")
    text_encoding: str = setting("auto", "of the text files, as in cp1252")
    objective: Literal["causal", "mlm"] = setting("causal", "next-token prediction, or masked language modelling")
    random_positions: int = setting(0, "train on sorted position ids drawn from below this; 0 means consecutive ids")
    # The optimisation
    seed: int = setting(0, "of the weights, the batches and dropout", high=2**32 - 1)
    batch_size: int = setting(16, "sequences in one forward pass, at most", low=1)
    gradient_accumulation_steps: int = setting(1, "a step has batch_size times this many sequences in all", low=1)
    max_iters: int = setting(500, "updates", low=1)
    optimizer: Literal["muon", "adamw"] = setting("muon", "for the blocks' matrices; AdamW takes the rest")
    learning_rate: float = setting(0.02, "the peak rate of the blocks' matrices; 0.003 by default with adamw")
    embedding_lr_scale: float = setting(5.0, "embeddings' and encoding's rate over learning_rate; 30 with adamw")
    head_lr_scale: float = setting(0.5, "the rate of the head, gains and biases over learning_rate; 2 with adamw")
    momentum: float = setting(0.9, "Muon's momentum", high=0.999)
    beta1: float = setting(0.8, "AdamW's decay of the gradient's mean", high=0.999)
    beta2: float = setting(0.95, "AdamW's decay of the gradient's square", high=0.9999)
    weight_decay: float = setting(0.0, "decoupled, on the blocks' matrices")
    grad_clip: float = setting(1.0, "the gradient's greatest norm; 0 means no clipping")
    warmup_iters: int = setting(5, "updates over which the rate rises")
    decay_share: float = setting(0.6, "the last share of the updates, over which the rate falls linearly", high=1)
    eval_tokens: int = setting(131072, "held-out tokens that a validation scores, at most", low=1)
    # The run
    out_dir: str = setting("", "the run folder; by default named after the configs and flags, under out/", free=True)
    overwrite: bool = setting(False, "discard the run in out_dir and start again", free=True)
    stop_at: int = setting(0, "pause after this many updates; 0 means never", free=True)
    eval_interval: int = setting(250, "updates between validations", low=1, free=True)
    log_interval: int = setting(10, "updates between lines of metrics.jsonl", low=1, free=True)
    checkpoint_interval: int = setting(100, "updates between checkpoints", low=1, free=True)
    summary: bool = setting(True, "end with a few seconds of probes and a sample", free=True)
    device: str = setting("auto", "cpu, cuda, cuda:1 or mps", free=True)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting("auto", "of the forward pass", free=True)
    compile: Literal["auto", "true", "false"] = setting("auto", "auto compiles a run long enough to gain", free=True)
    flex: bool = setting(False, "use flex_attention for distance biases (CUDA, compiled)", free=True)
    wandb: Literal["auto", "online", "offline", "disabled"] = setting("auto", "auto is online if logged in", free=True)
    wandb_project: str = setting("", "by default WANDB_PROJECT, or nanopos", free=True)
    wandb_run_name: str = setting("", "by default the run folder's name", free=True)
    wandb_group: str = setting("", "the wandb group", free=True)

    @property
    def step_sequences(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps


FIELDS = {f.name: f for f in fields(Settings)}
EXPERIMENT = [name for name, f in FIELDS.items() if not f.metadata["free"]]
PASSES = ("batch_size", "gradient_accumulation_steps")  # only their product defines the experiment
ADAMW_DEFAULTS: dict[str, Any] = {"learning_rate": 0.003, "embedding_lr_scale": 30.0, "head_lr_scale": 2.0}
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def resolve(given: dict[str, Any]) -> Settings:
    """The given settings over the defaults, some of which depend on the optimizer."""
    return Settings(**(ADAMW_DEFAULTS if given.get("optimizer") == "adamw" else {}) | given)


def convert(key: str, value: object) -> Any:
    """A flag's text or a config file's value as the setting's type, checked."""
    if key not in FIELDS:
        raise UserError(f"unknown setting {key}.{nearest(key, FIELDS)} See --help.")
    kind, low, high = FIELDS[key].type, FIELDS[key].metadata["low"], FIELDS[key].metadata["high"]
    text, wanted = str(value), "text"
    if kind is str and isinstance(value, (str, Path)):
        if key == "init_from" and text in ("", "resume"):  # resuming needs no flag
            return "scratch"
        return os.path.expanduser(text) if key in ("out_dir", "init_from") else text  # a shell leaves --key=~ alone
    if kind is bool or get_args(kind):
        choices = BOOLEANS if kind is bool else {choice: choice for choice in get_args(kind)}
        if text.lower() in choices:
            return choices[text.lower()]
        wanted = "true or false" if kind is bool else "one of " + ", ".join(choices)
    elif kind in (int, float):
        try:
            x = float(text)
        except ValueError:
            x = math.nan
        if low <= x <= high and x < 2**53 and (kind is float or x.is_integer()):
            return x if kind is float else int(x)
        wanted = "a whole number" if kind is int else "a finite number"
        wanted += f" of at least {low}" if high == math.inf else f" from {low} to {high}"
    hint = " For a list of values, use ablate.py." if "," in text else ""
    raise UserError(f"{key} takes {wanted}, not {value!r}.{hint}")


def read_config(name: str) -> dict[str, Any]:
    """The assignments of a config file, or of a preset named `rope` or `config/rope.py` from any folder."""
    path, presets = Path(name), {p.stem: p for p in sorted((ROOT / "config").glob("*.py"))}
    if not (path.suffix == ".py" and path.is_file()):
        if path.parent not in (Path(), Path("config")) or path.stem not in presets or path.suffix not in ("", ".py"):
            hint = " Flags start with --." if "=" in name else nearest(path.stem, presets)
            raise UserError(f"there is no config file or preset {name}.{hint} Presets: {', '.join(presets)}")
        path = presets[path.stem]
    try:
        values = runpy.run_path(str(path))
    except Exception as error:
        raise UserError(f"cannot read {name}: {type(error).__name__}: {error}") from None
    return {k: v for k, v in values.items() if not (k.startswith("_") or isinstance(v, ModuleType) or callable(v))}


def settings_parser(script: str, description: str | None) -> Parser:
    parser = Parser(script, description)
    parser.usage = "%(prog)s [CONFIG ...] [--key=value ...]"
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="config files or presets; later ones win")
    for name, f in FIELDS.items():
        switch = f.type is bool or name == "compile"
        default = str(f.default).lower() if switch else f.default
        parser.add_argument(
            f"--{name}",
            metavar="|".join(get_args(f.type))
            or {bool: "true|false", int: "N", float: "X", str: "TEXT"}[type(f.default)],
            help=f.metadata["help"] + (f" (default: {default})" if default != "" else ""),
            nargs="?" if switch else None,
            const="true" if switch else None,
        )
    return parser


def parse(argv: Sequence[str], description: str | None = None) -> dict[str, Any]:
    """The settings that a train.py command line gives, always with `out_dir`."""
    arguments = vars(settings_parser("train", description).read(argv))
    configs, from_files = arguments.pop("configs"), {}
    for name in configs:
        for key, value in read_config(name).items():
            try:
                from_files[key] = convert(key, value)
            except UserError as error:
                raise UserError(f"{name}: {error}") from None
    flags = {key: convert(key, value) for key, value in arguments.items() if value is not None}
    given = from_files | flags
    if not given.get("out_dir"):
        base = resolve(from_files | {"optimizer": given.get("optimizer", Settings.optimizer)})
        inherits = given.get("init_from", "scratch") != "scratch"  # then a default's value is an override too
        changed = {k: v for k, v in flags.items() if inherits or v != getattr(base, k)}
        changed |= {k: v for k, v in flags.items() if k == "optimizer" and v != resolve(from_files).optimizer}
        if not inherits and resolve(given).step_sequences == base.step_sequences:  # the same steps, in other passes
            changed = {k: v for k, v in changed.items() if k not in PASSES}
        stems = [Path(name).stem for name in configs] or [
            changed.pop("posenc", "inherited" if inherits else base.posenc)
        ]
        given["out_dir"] = str(Path("out") / folder_name(stems, changed))
    return given


def folder_name(stems: list[str], overrides: dict[str, Any]) -> str:
    """`rope-seed=2`. Where that is too long or unsafe for a file system, a hash keeps the shortened names apart."""
    name = "-".join([*stems, *(f"{key}={overrides[key]}" for key in sorted(overrides) if key in EXPERIMENT)])
    safe = re.sub(r"[^A-Za-z0-9_.=+-]", "_", name.replace(":", "+"))[:100]
    if safe == name.replace(":", "+"):
        return safe
    return f"{safe}-{hashlib.sha256(name.encode(errors='backslashreplace')).hexdigest()[:6]}"
