"""Checking a whole study before its first run, and working out what is left to do."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

import posenc
from data.errors import UserError
from data.threads import usable_cores
from lab import checkpoint
from lab.device import choose_device, choose_dtype, dtype_name, stored_dtype
from lab.inference.extend import Extension
from lab.plugins import is_from_a_file
from lab.probes.inputs import choose_lengths, halves, longest, usual_lengths
from lab.probes.options import EvalOptions
from lab.provenance import code_hash
from lab.settings import Settings
from lab.study.grid import Run, Study
from lab.training.experiment import Experiment, memory_needed, plan
from lab.training.folder import read_metrics, read_record


@dataclass
class Job:
    """One run folder: trained, then probed."""

    run: Run
    experiment: Experiment
    probing: EvalOptions
    stale: str = ""  # why its results may not be those of today's code and text

    @property
    def rows_file(self) -> Path:
        """Named by a hash of how it is probed. Stored studies are found by it, so its spelling is fixed."""
        words = []
        for key in ("probes", "lengths", "reach", "extend", "samples"):
            if values := getattr(self.probing, key):
                words.append(f"--{key}={','.join(map(str, values)) if isinstance(values, tuple) else values}")
        if self.probing.half:
            words.append("--half")
        digest = hashlib.sha256(repr(words).encode()).hexdigest()
        return self.run.folder / "eval" / f"study-{digest[:8]}.json"

    @property
    def failure_file(self) -> Path:
        return self.run.folder / "failure.txt"

    @property
    def failure(self) -> str:
        if self.rows_file.exists() or not self.failure_file.exists():  # another copy of the study may have succeeded
            return ""
        return self.failure_file.read_text(encoding="utf-8")

    @property
    def finished(self) -> bool:
        """A run that diverged would only do so again. One that failed otherwise gets another try."""
        return self.rows_file.exists() or self.failure.startswith("diverged")

    @property
    def steps_done(self) -> int:
        return max((record["iter"] for record in read_metrics(self.run.folder)), default=0)


@dataclass
class Plan:
    jobs: dict[Path, Job]
    devices: list[str]  # one for each run that goes on at a time
    threads: int  # for each run
    precision: Any  # the name of the dtype, for all runs


def plan_study(study: Study) -> Plan:
    runs: dict[Path, Run] = {}
    for run in sorted(study.runs, key=lambda run: run.seed):  # so that an interrupted study has whole seeds
        runs.setdefault(run.folder, run)
    device = choose_device(study.runs[0].settings.device)
    experiments = plan_runs(list(runs.values()), device)
    block_sizes = {experiment.settings.block_size for experiment in experiments}
    jobs = {
        run.folder: Job(run, experiment, probing(study, experiment, block_sizes))
        for run, experiment in zip(runs.values(), experiments)
    }

    precision = choose_precision(study, device)
    for job in jobs.values():
        job.stale = staleness(job, precision, device)
    stale = [job for job in jobs.values() if job.stale]
    if stale and study.options.stale == "refuse":
        listing = "".join(f"\n  {job.run.folder}: {job.stale}" for job in stale)
        raise UserError(f"some runs are out of date:{listing}\nUse them, flagged, with --stale=keep, or --stale=redo.")

    devices = choose_devices(study, experiments, device)
    # From the whole study, not from what is left of it: the number of threads changes the rounding.
    threads = int(os.environ.get("OMP_NUM_THREADS") or max(1, usable_cores() // len(devices)))
    return Plan(jobs, devices, threads, precision)


def plan_runs(runs: list[Run], device: torch.device) -> list[Experiment]:
    names = {run.settings.init_from for run in runs if run.settings.inherits}
    sources = {name: checkpoint.load(name) for name in names}
    experiments = []
    for run in runs:
        try:
            experiment = plan(run.settings, sources.get(run.settings.init_from), device)
            check_workers_can_build(experiment.settings.posenc)
        except (UserError, posenc.EncodingError) as error:
            raise UserError(f"arm {run.arm}: {error}") from None
        experiments.append(experiment)
    return experiments


def check_workers_can_build(spec: str) -> None:
    for name in posenc.part_names(spec):
        if not is_from_a_file(posenc.ENCODINGS[name]):
            raise UserError(
                f"{name} is registered in this process alone, and each run has a process of its own. "
                "Put its class in a file, and give that as plugin."
            )


def probing(study: Study, experiment: Experiment, block_sizes: set[int]) -> EvalOptions:
    """Every arm gets the same lengths and reach, whatever its block_size, and so the same targets."""
    options = study.options
    documents = experiment.corpus.val.documents()
    if study.tunes:
        _, documents = halves(documents)
    usual = sorted({x for size in block_sizes for x in usual_lengths(size)})
    asked = options.lengths or [x for x in usual if x <= longest(documents)]
    lengths, reach = choose_lengths(documents, usual, sorted({*asked, *block_sizes}))
    methods = [str(Extension.parse(spec)) for spec in options.extend]
    return EvalOptions(
        probes=tuple(probe for probe in study.probes if probe != "inspect"),  # the report draws that one
        lengths=tuple(lengths),
        reach=reach,
        extend=tuple(dict.fromkeys(["plain", "crop", *methods])) if methods else (),
        samples=options.samples,
        half=study.tunes,
        no_figures=True,
        plugin=experiment.settings.plugin,
    )


def choose_precision(study: Study, device: torch.device) -> str:
    """Under `auto`, that of the runs which the study already has."""
    asked = study.runs[0].settings.dtype
    stored = study.stored_record
    if asked == "auto" and stored:
        return dtype_name(stored_dtype(stored, stored["dtype"], device))
    return dtype_name(choose_dtype(asked, device))


def staleness(job: Job, precision: str, device: torch.device) -> str:
    run, experiment = job.run, job.experiment
    record = read_record(run.folder)
    if record is None:
        return ""
    if record["code_hash"] != code_hash(run.settings.plugin):
        return "made before model.py, posenc.py or a plugin changed"
    if record["data_fingerprint"] != experiment.corpus.fingerprint:
        return "made before the text changed"
    made_in = dtype_name(stored_dtype(record, record["dtype"], device))
    if made_in != precision:
        return f"made in {made_in}, and the study is in {precision}"
    return experiment.settings.differences(Settings.from_stored(record))


def choose_devices(study: Study, experiments: list[Experiment], device: torch.device) -> list[str]:
    if device.type == "cpu":
        largest = max(sum(memory_needed(each.config, each.settings.batch_size)) for each in experiments)
        bytes_per_run = 6e8 + 3 * largest  # torch itself, and room above the lower bound
        fit_in_memory = int(psutil.virtual_memory().total * 0.8 // bytes_per_run)
        names = ["cpu"] * max(1, min(usable_cores(), len(experiments), fit_in_memory))
    elif device.type == "cuda" and study.runs[0].settings.device in ("auto", "cuda"):
        names = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    else:
        names = [str(device)]
    return [names[i % len(names)] for i in range(study.options.jobs or len(names))]
