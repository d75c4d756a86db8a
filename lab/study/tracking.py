"""What a study adds to wandb: each run's headline values, and a run `summary` that holds the report."""

import json
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from lab.files import write_json
from lab.probes.headline import headline_values
from lab.probes.rows import Row
from lab.settings import Settings
from lab.study.grid import Study
from lab.training.folder import read_metrics, stored_record
from lab.training.tracking import Tracker

REPORT_FILES = ("report.html", "results.csv")


def log_headline(settings: Settings, records: list[dict[str, Any]]) -> None:
    """Reopen a run that has been trained with these settings, to add the rows that `evaluate` gave for it."""
    folder = Path(settings.out_dir)
    stored = stored_record(folder)
    assert stored  # it has a checkpoint
    values = headline_values([Row(**record) for record in records], stored["block_size"])
    # The config and the last metrics are given again, so that this part of the run takes nothing away when synced.
    last_metrics = {key: value for line in read_metrics(folder) for key, value in line.items()}
    tracker = Tracker()
    try:
        tracker.start(settings, folder, stored["wandb_id"], Settings.from_stored(stored).stored())
        tracker.set_summary(last_metrics | values)
    finally:
        tracker.finish()


def log_report(study: Study, settings: Settings, table: list[list[str]], pictures: list[Path]) -> None:
    """Also writes study.json, which keeps the id of this run."""
    path = study.folder / "study.json"
    try:
        run_id = json.loads(path.read_bytes())["wandb_id"]
    except (OSError, ValueError, KeyError, TypeError):  # the rest of the file is written anew anyway
        run_id = secrets.token_hex(6)
    runs = [{"arm": run.arm, "seed": run.seed, "folder": f"runs/{run.folder.name}"} for run in study.runs]
    write_json(path, {"format_version": 1, "command": study.command, "wandb_id": run_id, "runs": runs})

    group = settings.wandb_group or study.folder.resolve().name
    settings = replace(settings, wandb_run_name="summary", wandb_group=group)
    tracker = Tracker()
    try:
        tracker.start(settings, study.folder, run_id, {"command": study.command, "arms": study.arms})
        tracker.log_table("results", table[0], table[1:])
        tracker.log_images(pictures)
        tracker.log_artifact(f"report-{run_id}", [study.folder / name for name in REPORT_FILES])
    finally:
        tracker.finish()
