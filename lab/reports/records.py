"""This module writes what a study leaves for programs to read: results.csv, study.json and a run in wandb."""

import secrets
from dataclasses import replace
from pathlib import Path

from data.files import write_json
from lab.probes.rows import Row, to_csv
from lab.reports.tables import Table
from lab.specs import option_axes, split_option
from lab.study.grid import Study
from lab.study.results import Arm, flags_of, rows_of
from lab.study.runner import add_to_wandb, named_settings
from lab.study.sources import read_study_json
from lab.tracking import Tracker
from settings import EXPERIMENT, Settings


def varied_settings(all_settings: list[Settings]) -> list[str]:
    return [key for key in EXPERIMENT if len({getattr(settings, key) for settings in all_settings}) > 1]


def as_csv(arms: list[Arm]) -> str:
    """Give every row, with a column for each setting that varies. A rate that was not chosen is named in `arm`."""
    runs = [(arm, jobs is arm.jobs, job) for arm in arms for jobs in arm.tuning.values() for job in jobs]
    all_settings = [job.experiment.settings for _, _, job in runs]
    varied = varied_settings(all_settings)
    options = option_axes([settings.posenc for settings in all_settings])
    records = []
    for (arm, is_chosen, job), settings in zip(runs, all_settings):
        name = arm.name if is_chosen else f"{arm.name} learning_rate={settings.learning_rate}"
        own = {key: getattr(settings, key) for key in varied}
        own |= {axis: split_option(settings.posenc, axis)[0] for axis in options}
        # A setting is written as text, since the CSV rounds its floats.
        own = {key: repr(value) if type(value) is float else value for key, value in own.items()}
        flags = [Row("run", "", 0, note=flag) for flag in flags_of(job)]
        records += [{"arm": name, "seed": settings.seed} | row.record() | own for row in (*flags, *rows_of(job))]
    return to_csv(records)


def log_report(study: Study, arms: list[Arm], results: Table, pictures: list[Path]) -> None:
    """Write study.json, and log the report to wandb as the run `summary`."""
    runs = []
    for arm in arms:
        for jobs in arm.tuning.values():
            for job in jobs:
                labels = {"arm": arm.name, "chosen": jobs is arm.jobs}
                runs.append(labels | {"seed": job.point.settings.seed, "folder": f"runs/{job.folder.name}"})
                if study.tunes:
                    add_to_wandb(named_settings(study, job), labels)
    stored = read_study_json(study.folder)
    run_id = stored.get("wandb_id") or secrets.token_hex(6)
    # Earlier grids are kept, since init_from may name their arms.
    earlier = [grid for grid in stored["grids"] if any(run not in runs for run in grid)]
    record = {"format_version": 1, "command": study.command, "wandb_id": run_id, "runs": runs, "earlier": earlier}
    write_json(study.folder / "study.json", record)

    settings = replace(named_settings(study, arms[0].jobs[0]), wandb_run_name="summary")
    with Tracker() as tracker:
        tracker.start(settings, study.folder, run_id, {"command": study.command, "arms": study.arms})
        tracker.log_table("results", results, pictures)
        tracker.log_artifact(f"report-{run_id}", [study.folder / name for name in ("report.html", "results.csv")])
