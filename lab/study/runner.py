"""A study's jobs run side by side, each in a process of its own, so that no crash or memory leak reaches the others."""

import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from filelock import FileLock

from data.errors import notice
from data.files import digest, write_json, write_text
from data.reading.build import usable_cores
from lab import checkpoint
from lab.cli import Interrupted, deferred_signals, progress_bar, short_errors
from lab.device import choose_device
from lab.folders import mark
from lab.probes.options import EvalOptions
from lab.probes.rows import Row, log_to_wandb, read_results, to_json
from lab.provenance import continued, probing_origin, weights_hash
from lab.study.grid import Study
from lab.study.plan import Job
from lab.tracking import Tracker
from lab.training.folder import read_metrics, stored_record
from lab.workers import Worker, print_to
from settings import Settings

BYTES_PER_RUN = 10**9  # a small run takes about this much memory on a CPU, with torch itself


class Commands(NamedTuple):
    """These are the functions of train.py and eval.py, which a study's workers call."""

    train: Callable[..., object]
    evaluate: Callable[..., list[dict[str, Any]]]


def run_all(study: Study, todo: list[Job], commands: Commands) -> None:
    devices = choose_devices(study)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // len(devices)))
    forks = (sys.platform, devices[0]) == ("linux", "cpu")
    workers = [Worker(os.environ | {"OMP_NUM_THREADS": threads}, forks) for _ in devices[: len(todo)]]
    notice(f"{len(workers)} at a time, on {', '.join(dict.fromkeys(devices))}")
    waiting = deque((job, last_change(job.rows_file)) for job in todo)
    ended: list[Job] = []

    def work_through(worker: Worker, device: str) -> None:
        with closing(worker):
            while True:
                try:
                    job, seen = waiting.popleft()
                except IndexError:
                    return
                failure = run_job(study, job, seen, commands, worker, device)
                ended.append(job)
                notice(f"[{len(ended)}/{len(todo)}] {job.folder}: {failure or 'done'}")

    bar = progress_bar(total=sum(job.experiment.settings.max_iters for job in todo), unit=" updates", smoothing=0)
    with deferred_signals() as signals, bar, ThreadPoolExecutor(len(workers)) as pool:
        signals.wait = True
        futures = [pool.submit(work_through, worker, device) for worker, device in zip(workers, devices)]
        while wait(futures, timeout=0.5).not_done:
            if signals.received:
                waiting.clear()
                for worker in workers:
                    worker.stop()
            elif not bar.disable:
                started = todo[: len(todo) - len(waiting)]
                bar.update(sum(line["iter"] for job in started for line in read_metrics(job.folder)[-1:]) - bar.n)
    if signals.received:
        notice("interrupted. The same command goes on from here.")
        raise Interrupted(signals.received)
    for future in futures:
        future.result()


def choose_devices(study: Study) -> list[str]:
    """Return a device for each run that goes on at a time.

    That depends on the whole study, and not on what is left of it, since the number of threads changes the rounding.
    """
    device = choose_device(study.settings.device)
    if device.type == "cpu":
        fit_in_memory = max(1, psutil.virtual_memory().total // BYTES_PER_RUN)
        names = ["cpu"] * min(usable_cores(), len({point.folder for point in study.points}), fit_in_memory)
    elif device.type == "cuda" and study.settings.device in ("auto", "cuda"):
        names = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    else:
        names = [str(device)]
    return [names[i % len(names)] for i in range(study.options.jobs or len(names))]


def last_change(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def run_job(study: Study, job: Job, seen: int, commands: Commands, worker: Worker, device: str) -> str:
    """Have the worker do the job. If it fails, record the cause, with what it failed under, and return it."""
    redo = bool(job.stale) and study.settings.stale == "redo"
    settings = replace(named_settings(study, job), device=device, dtype=job.experiment.settings.dtype, overwrite=redo)
    labels = {"arm": job.point.arm, "chosen": None if study.tunes else True}  # the report chooses among rates
    trains = redo or not job.is_trained
    probing = replace(job.probing, device=device)
    mark(job.folder, "train")
    (job.folder / "failure.txt").unlink(missing_ok=True)
    work = partial(train_and_probe, commands, settings, trains, probing, job.rows_file, seen, labels)
    status = worker.run(work, job.folder / "train.log")
    if not status:
        return ""

    log = max(job.folder / "eval.log", job.folder / "train.log", key=last_change)
    last_line = log.read_text("utf-8", "replace").strip().rpartition("\n")[2].removeprefix("error: ")
    if status < 0:
        failure = f"killed by signal {-status}"
    elif status == 1 and last_line.startswith("training diverged"):
        failure = last_line.removeprefix("training ")
    else:
        failure = f"failed with status {status}: {last_line}"
    write_text(job.folder / "failure.txt", f"{failure}\n{digest(job.origin)}")
    return failure


def train_and_probe(
    commands: Commands,
    settings: Settings,
    trains: bool,
    probing: EvalOptions,
    rows_file: Path,
    seen: int,
    labels: dict[str, Any],
) -> None:
    """Do one job, in a worker's process. `seen` is when the rows had last changed as the study began."""
    folder = Path(settings.out_dir)
    with short_errors(), FileLock(folder / ".job"):
        if last_change(rows_file) != seen:  # another copy of the study has done this job meanwhile
            return
        origin = probing_origin(probing.plugin)
        (folder / "eval.log").unlink(missing_ok=True)
        if trains:
            commands.train(settings=settings)
        print_to(folder / "eval.log")
        mark(folder / "eval", "eval")
        records = commands.evaluate(folder, options=probing)
        by_key = {row.key: row for row in read_results(folder / "eval/eval.json")[0]}  # only the file has their totals
        rows = [by_key[Row(**record).key] for record in records]
        add_to_wandb(settings, labels, rows)
        weights = weights_hash(checkpoint.read_file(folder / "ckpt.pt")["model"].values())
        origin = continued(origin, probing_origin(probing.plugin))  # the code may have been edited meanwhile
        write_json(rows_file, to_json([row.stored() for row in rows], weights=weights, origin=origin))


def add_to_wandb(settings: Settings, labels: dict[str, Any], rows: Sequence[Row] = ()) -> None:
    """Reopen the wandb run that was trained with these settings, to add labels to its config, and the probes' rows."""
    folder = Path(settings.out_dir)
    stored = stored_record(folder)
    if not stored:
        return
    # The config and the last metrics are given again, so that this part of the run takes nothing away when synced.
    last_metrics = {key: value for line in read_metrics(folder) for key, value in line.items()}
    with Tracker(quiet=True) as tracker:
        tracker.start(settings, folder, stored["wandb_id"], Settings.from_stored(stored).stored() | labels)
        tracker.set_summary(last_metrics)
        log_to_wandb(tracker, rows, stored["block_size"])


def named_settings(study: Study, job: Job) -> Settings:
    """Return the job's settings, with its name and its group in wandb."""
    settings = job.point.settings
    name = f"{job.point.arm} seed={settings.seed}"
    if study.tunes:
        name += f" lr={job.experiment.settings.learning_rate}"
    group = os.environ.get("WANDB_RUN_GROUP") or study.folder.resolve().name
    return settings.with_defaults(summary=False, wandb_group=group, wandb_run_name=name)
