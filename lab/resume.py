"""Opening a run folder: start it, resume it, or refuse. Nothing in it changes until every check has passed."""

import os
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lab import checkpoint, folder
from lab.checkpoint import Checkpoint
from lab.cli import UserError, say
from lab.experiment import Experiment
from lab.files import write_json
from lab.settings import resolve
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
    if overwrite:
        config = saved = None
    source = None
    if init_from != "scratch":  # a resume does not need the source's weights, which may be gone
        source = (
            saved["source"] | {"tokenizer": saved["tokenizer"]}
            if saved and saved["source"]
            else checkpoint.load(init_from)
        )
    new = asdict(resolve(inherit(source, given) if source else given))
    if changed := folder.differences(saved["settings"] if saved else config or {}, new):
        raise UserError(f"{path} holds a run with other settings: {changed}. {WAY_OUT}")
    return saved, source


def begin(experiment: Experiment, saved: Checkpoint | None, source: Checkpoint | None) -> dict[str, Any]:
    """Make the folder ready to train in. Returns what every checkpoint of the run records."""
    s, path = experiment.settings, Path(experiment.settings.out_dir)
    if saved and saved["data_fingerprint"] != experiment.corpus.fingerprint:
        raise UserError(f"the data differ from those that {path} was trained on. Restore {s.data}. Or: {WAY_OUT}")
    code = folder.code_hash()
    if saved and saved["code_hash"] != code:
        say("warning: model.py or posenc.py has changed since this run began")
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
