"""What a run folder already holds: nothing, this very run, or something that must not be overwritten."""

import os
from pathlib import Path

from data.corpus import Corpus
from data.errors import UserError, notice
from data.tokenizer import from_state
from lab import checkpoint
from lab.checkpoint import Checkpoint
from lab.provenance import code_hash
from lab.settings import Settings
from lab.training.folder import read_metrics, read_record
from lab.transfer import inherit

WAY_OUT = "Choose another --out_dir, or discard that run with --overwrite=true."


def find_checkpoint(settings: Settings) -> tuple[Checkpoint | None, Checkpoint | None]:
    """The checkpoint to resume from and the one that init_from names. Either may be None. This changes nothing."""
    folder = Path(settings.out_dir)
    if Path(settings.init_from).resolve() in (folder.resolve(), (folder / "ckpt.pt").resolve()):
        raise UserError("init_from names this run's own folder. Choose another --out_dir.")
    if settings.overwrite and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
        raise UserError("with --max-restarts, --overwrite would discard the run at every restart. Leave it out.")

    record = read_record(folder)
    if record is None:
        refuse_foreign_files(folder)
    saved = None
    if (folder / "ckpt.pt").exists() and not settings.overwrite:
        saved = checkpoint.load(folder / "ckpt.pt")
    source = find_source(settings, saved)
    if source:
        settings = inherit(settings, source)

    if saved:
        check_resumable(saved, settings, source)
    elif record and not settings.overwrite and read_metrics(folder):  # a run that failed at once has nothing to lose
        refuse_differences(settings.differences(Settings.from_stored(record)), folder)
    return saved, source


def refuse_foreign_files(folder: Path) -> None:
    """For a folder with no config.json."""
    if (folder / "ckpt.pt").exists():
        checkpoint.load(folder / "ckpt.pt")  # refuses another program's
        return
    for name in ("eval", "metrics.jsonl"):
        if (folder / name).exists():
            raise UserError(f"{folder / name} belongs to no nanopos run. Move it, or choose another --out_dir.")


def find_source(settings: Settings, saved: Checkpoint | None) -> Checkpoint | None:
    if not settings.inherits:
        return None
    if saved and saved["source"]:  # a resume does not need the source's weights, which may be gone
        return saved["source"] | {"tokenizer": saved["tokenizer"]}
    return checkpoint.load(settings.init_from)


def refuse_differences(differences: str, folder: Path) -> None:
    if differences:
        raise UserError(f"{folder} holds a run with other settings: {differences}. {WAY_OUT}")


def check_resumable(saved: Checkpoint, settings: Settings, source: Checkpoint | None) -> None:
    old = Settings.from_stored(saved["settings"])
    # A checkpoint knows its tokens by their fingerprint, so the text may move.
    movable = [] if "recall" in (settings.data, old.data) else ["data", "text_encoding"]
    refuse_differences(settings.differences(old, movable), Path(settings.out_dir))
    if saved["code_hash"] != code_hash(settings.plugin):
        notice("warning: model.py, posenc.py or a plugin has changed since this run began")

    if saved["iter"] >= settings.max_iters:  # an unfinished run checks its text when it begins
        try:
            corpus = settings.corpus(from_state(source["tokenizer"]) if source else None)
        except UserError:
            if settings.data == old.data:  # a finished run can do without its text
                return
            raise
        check_text(saved, settings, corpus)


def check_text(saved: Checkpoint, settings: Settings, corpus: Corpus) -> None:
    if saved["data_fingerprint"] != corpus.fingerprint:
        was = saved["settings"]["data"]
        raise UserError(
            f"the data differ from those that {settings.out_dir} was trained on. Restore {was}. Or: {WAY_OUT}"
        )
