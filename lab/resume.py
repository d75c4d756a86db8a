"""Opening a run folder: start it, resume it, or refuse. Nothing in it changes until every check has passed."""

import os
import secrets
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from data.corpus import Corpus
from data.errors import DataError
from data.tokenizer import from_state
from lab import checkpoint, folder
from lab.checkpoint import Checkpoint
from lab.cli import UserError, say
from lab.experiment import Experiment, load_corpus
from lab.files import write_json
from lab.settings import Settings, resolve
from lab.transfer import inherit

WAY_OUT = "Choose another --out_dir, or discard that run with --overwrite=true."


def look(given: dict[str, Any]) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The checkpoint to resume from and the one that init_from names. Either may be None."""
    path, init_from = Path(given["out_dir"]), given.get("init_from", "scratch")
    if Path(init_from).resolve() in (path.resolve(), (path / "ckpt.pt").resolve()):
        raise UserError("init_from names this run's own folder. Choose another --out_dir.")
    overwrite = given.get("overwrite")
    if overwrite and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise UserError("with --max-restarts, --overwrite would discard the run at every restart. Leave it out.")
    config, saved = folder.read_config(path), None
    if (path / "ckpt.pt").exists() and not (overwrite and config):
        saved = checkpoint.load(path / "ckpt.pt")
    if not (config or saved) and (foreign := [name for name in ("eval", "metrics.jsonl") if (path / name).exists()]):
        raise UserError(f"{path / foreign[0]} belongs to no nanopos run. Move it, or choose another --out_dir.")
    if overwrite or not (saved or folder.read_metrics(path)):  # a run that failed at once has nothing to lose
        config = saved = None
    source = None
    if init_from != "scratch":  # a resume does not need the source's weights, which may be gone
        source = (
            saved["source"] | {"tokenizer": saved["tokenizer"]}
            if saved and saved["source"]
            else checkpoint.load(init_from)
        )
    s, old = resolve(inherit(source, given) if source else given), saved["settings"] if saved else config or {}
    # A checkpoint knows its tokens by their fingerprint, so the text may move.
    movable = ("data", "text_encoding") if saved and "recall" not in (s.data, old["data"]) else ()
    if changed := folder.differences(old, asdict(s), movable):
        raise UserError(f"{path} holds a run with other settings: {changed}. {WAY_OUT}")
    if saved and saved["code_hash"] != folder.code_hash():
        say("warning: model.py or posenc.py has changed since this run began")
    if saved and saved["iter"] >= s.max_iters:
        with suppress(DataError) if s.data == old["data"] else nullcontext():  # a finished run can do without its text
            check_text(saved, s, load_corpus(s, from_state(source["tokenizer"]) if source else None))
    return saved, source


def check_text(saved: Checkpoint, s: Settings, corpus: Corpus) -> None:
    if saved["data_fingerprint"] != corpus.fingerprint:
        was = saved["settings"]["data"]
        raise UserError(f"the data differ from those that {s.out_dir} was trained on. Restore {was}. Or: {WAY_OUT}")


def begin(experiment: Experiment, saved: Checkpoint | None, source: Checkpoint | None) -> dict[str, Any]:
    """Make the folder ready to train in. Returns what every checkpoint of the run records."""
    s, path = experiment.settings, Path(experiment.settings.out_dir)
    code = folder.code_hash()
    if saved:
        check_text(saved, s, experiment.corpus)
        code = "+".join(dict.fromkeys([*saved["code_hash"].split("+"), code]))
    earlier = saved or (None if s.overwrite else folder.read_config(path))
    record = {
        "data_fingerprint": experiment.corpus.fingerprint,
        "code_hash": code,
        "wandb_id": earlier["wandb_id"] if earlier else os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6),
        "versions": folder.versions(),
    }
    if s.overwrite:
        folder.clear(path)
    write_json(path / "config.json", asdict(s) | record | {"model_config": asdict(experiment.config)})
    folder.rewind_metrics(path, saved["iter"] if saved else 0)
    origin = source and {key: source.get(key) for key in ("model_config", "settings")}
    return record | {"settings": asdict(s), "source": origin}
