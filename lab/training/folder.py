"""This module reads a run folder, and decides whether a command may resume the run that it holds."""

import json
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from data.corpus import Corpus
from data.errors import UserError, notice
from data.files import write_text
from lab import checkpoint
from lab.checkpoint import Checkpoint
from lab.provenance import changes, training_origin
from lab.training.earlier import following
from lab.training.experiment import model_config
from lab.training.texts import load_text
from lab.transfer import describe_source, inherit
from settings import EXPERIMENT, PASSES, SOURCES, Settings

REPLACED = ".replaced"
WAY_OUT = "Choose another --out_dir, or discard that run with --overwrite=true."


def read_record(folder: Path) -> dict[str, Any] | None:
    """Read config.json, which holds the run's settings and what made it."""
    path = folder / "config.json"
    if not path.exists():
        return None
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        record = None
    if not isinstance(record, dict) or "code_hash" not in record:
        raise UserError(f"{path} is not the config of a nanopos run. Move it, or choose another out_dir.")
    return record


def stored_record(folder: Path) -> dict[str, Any] | None:
    """Read config.json, or else take the same facts from the checkpoint."""
    with suppress(UserError):
        if record := read_record(folder):
            return record
    with suppress(UserError):
        saved = checkpoint.load(folder / "ckpt.pt")
        return saved | saved["settings"]
    return None


def snapshots(folder: Path) -> list[Path]:
    return [path for path in folder.glob("ckpt-*.pt") if re.fullmatch(r"ckpt-\d+", path.stem)]


def own_files(folder: Path) -> list[Path]:
    """List what a run and its probes have written, and nothing else that the user keeps there."""
    names = ("ckpt.pt", "metrics.jsonl", "summary.jsonl", "eval", "config.json")
    return [path for path in (*snapshots(folder), *(folder / name for name in names)) if path.exists()]


def move_run(folder: Path, to: Path) -> None:
    to.mkdir(exist_ok=True)
    for path in own_files(folder):
        path.replace(to / path.name)


def delete_run(folder: Path) -> None:
    with TemporaryDirectory(prefix=".", dir=folder) as trash:
        move_run(folder, Path(trash))


def set_aside(folder: Path) -> None:
    """Empty the folder for a run that starts again. The old run waits in REPLACED until the new one has finished."""
    if (folder / REPLACED / "ckpt.pt").exists():  # the folder's own run is then an unfinished replacement
        delete_run(folder)
    else:
        shutil.rmtree(folder / REPLACED, ignore_errors=True)
        move_run(folder, folder / REPLACED)


def restore_if_failed(folder: Path) -> None:
    """Put the old run back if the one that was to replace it has ended before its first checkpoint."""
    if (folder / REPLACED / "ckpt.pt").exists() and not (folder / "ckpt.pt").exists():
        delete_run(folder)
        move_run(folder / REPLACED, folder)
        shutil.rmtree(folder / REPLACED)


def read_metrics(folder: Path, name: str = "metrics.jsonl") -> list[dict[str, Any]]:
    """Read the whole lines of a metrics file. A crash can tear the last one."""
    path = folder / name
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and "iter" in record:
                records.append(record)
    return records


def rewind_metrics(folder: Path, step: int) -> None:
    """Drop what was logged after the checkpoint at `step`, since those updates are about to run again."""
    kept = [record for record in read_metrics(folder) if record["iter"] <= step]
    write_text(folder / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in kept))


class Found(NamedTuple):
    settings: Settings  # these follow a stored run where it has fixed a choice, such as its split
    saved: Checkpoint | None  # this is the checkpoint to resume from
    source: Checkpoint | None  # this is the checkpoint that init_from names
    stale_reason: str  # this says why the results are marked, under --stale=keep


def find_checkpoint(settings: Settings) -> Found:
    """Return the checkpoint to resume from, if any, and that of init_from. This writes no file."""
    folder = Path(settings.out_dir)
    own_paths = [folder, folder / "ckpt.pt", *snapshots(folder)]
    if Path(settings.init_from).resolve() in [path.resolve() for path in own_paths]:
        raise UserError("init_from names this run's own folder. Choose another --out_dir.")
    if settings.overwrite and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise UserError("with --max-restarts, --overwrite would discard the run at every restart. Leave it out.")

    record = read_record(folder)
    saved = None
    if (folder / "ckpt.pt").exists() and not settings.overwrite:
        saved = checkpoint.load(folder / "ckpt.pt")
    source = find_source(settings, saved)

    if saved:
        old = Settings.from_stored(saved["settings"])
        settings = following(settings, old)
        if source:
            settings = settings.with_defaults(random_positions=old.random_positions)
            settings = replace(settings, explicit=settings.explicit | {"random_positions"})
    complete = inherit(settings, source) if source else settings
    if saved:
        check_resumable(saved, complete, source)
    elif record and not settings.overwrite and read_metrics(folder):  # a run that failed at once has nothing to lose
        refuse_differences(differences(complete, Settings.from_stored(record)), folder)
    start = saved or source
    stale_reason = checkpoint.check_model(start, settings.stale) if start else ""
    if saved:
        warn_of_changes(saved, complete, source)
    return Found(settings, saved, source, stale_reason)


def find_source(settings: Settings, saved: Checkpoint | None) -> Checkpoint | None:
    if not settings.inherits:
        return None
    if saved and saved["source"]:  # a resume does not need the source's weights, which may be gone
        return saved["source"] | {"tokenizer": saved["tokenizer"]}
    source = checkpoint.load(settings.init_from)
    source.pop("optimizers", None)  # they are most of the file, which is sent to every process
    return source


def differences(settings: Settings, old: Settings, ignored: Sequence[str] = ()) -> str:
    """Describe where the settings define another experiment than `old`, or return an empty string."""
    if settings.step_sequences == old.step_sequences:
        ignored = [*ignored, *PASSES]
    changed = [key for key in EXPERIMENT if key not in ignored and getattr(old, key) != getattr(settings, key)]
    return "; ".join(f"{key} was {getattr(old, key)}, now {getattr(settings, key)}" for key in changed)


def refuse_differences(changes: str, folder: Path) -> None:
    if changes:
        raise UserError(f"{folder} holds a run with other settings: {changes}. {WAY_OUT}")


def check_resumable(saved: Checkpoint, settings: Settings, source: Checkpoint | None) -> None:
    if "optimizers" not in saved:
        raise UserError(f"the ckpt.pt in {settings.out_dir} is a snapshot, which cannot resume. Give it as init_from.")
    old = Settings.from_stored(saved["settings"])
    # A checkpoint knows its tokens by their fingerprint, so the text may move.
    movable = [] if "recall" in (settings.data, old.data) else [*SOURCES, "text_encoding"]
    refuse_differences(differences(settings, old, movable), Path(settings.out_dir))

    if saved["iter"] >= settings.max_iters:  # an unfinished run checks its text when it begins
        try:
            corpus = load_text(settings, source)
        except UserError:
            # A finished run can do without its text.
            if (settings.data, settings.first_data) == (old.data, old.first_data):
                return
            raise
        check_text(saved, settings, corpus)


def warn_of_changes(saved: Checkpoint, settings: Settings, source: Checkpoint | None) -> None:
    """Warn if the code has changed since the run began, or the weights of an init_from that is still on this disk."""
    weights = ""
    if settings.inherits and Path(settings.init_from).exists():
        with suppress(UserError):
            weights = describe_source(checkpoint.load(settings.init_from))["weights"]
    config = replace(model_config(settings, source), vocab_size=saved["model_config"]["vocab_size"])
    if changed := changes(saved.get("origin", {}), training_origin(config, weights)):
        notice(f"warning: {changed} changed after this run began. To start again, add --overwrite=true.")


def check_text(saved: Checkpoint, settings: Settings, corpus: Corpus) -> None:
    if not corpus.is_text_of(saved):
        was = ", ".join(f"{key}={name}" for key in SOURCES if (name := saved["settings"].get(key)))
        raise UserError(
            f"the data differ from those that {settings.out_dir} was trained on. Restore {was}. Or: {WAY_OUT}"
        )
