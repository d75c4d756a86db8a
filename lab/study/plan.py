"""Checking a whole study before its first run, and working out what is left to do."""

import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import torch

from lab import checkpoint, folder
from lab.cli import UserError, table
from lab.device import choose_device, synchronize
from lab.experiment import Experiment, memory_needed
from lab.experiment import plan as plan_run
from lab.extend import USUAL_METHODS, Extension
from lab.probes.options import SAMPLES
from lab.probes.run import choose_lengths, usual_lengths
from lab.probes.subject import halves, longest
from lab.study.grid import Run, Study
from posenc import EncodingError


@dataclass
class Job:
    """One run folder: trained, then probed."""

    run: Run
    experiment: Experiment
    probe_flags: list[str]
    stale: str  # why its results may not be those of today's code and text

    @property
    def rows_file(self) -> Path:
        return (
            self.run.folder / "eval" / f"study-{hashlib.sha256(repr(self.probe_flags).encode()).hexdigest()[:8]}.json"
        )

    @property
    def failure_file(self) -> Path:
        return self.run.folder / "failure.txt"

    @property
    def failure(self) -> str:
        return self.failure_file.read_text(encoding="utf-8") if self.failure_file.exists() else ""

    @property
    def finished(self) -> bool:
        """A run that diverged would only do so again. One that failed otherwise gets another try."""
        return self.rows_file.exists() or self.failure.startswith("diverged")

    @property
    def steps_done(self) -> int:
        return max((record["iter"] for record in folder.read_metrics(self.run.folder)), default=0)


@dataclass
class Plan:
    jobs: dict[Path, Job]
    devices: list[str]  # one for each run that goes on at a time
    threads: int  # for each run


def staleness(run: Run, experiment: Experiment) -> str:
    config = folder.read_config(run.folder)
    if config is None:
        return ""
    if config["code_hash"] != folder.code_hash():
        return "made before model.py or posenc.py changed"
    if config["data_fingerprint"] != experiment.corpus.fingerprint:
        return "made before the text changed"
    return folder.differences(config, asdict(experiment.settings))


def check(study: Study) -> Plan:
    options, runs = study.options, dict[Path, Run]()
    for run in sorted(study.runs, key=lambda run: run.seed):  # so that an interrupted study has whole seeds
        runs.setdefault(run.folder, run)
    device = choose_device(study.runs[0].given.get("device", "auto"))
    extensions = [str(Extension.parse(spec)) for spec in options.extend or ["plain"]]
    sources = {
        name: checkpoint.load(name) for name in {r.given.get("init_from", "scratch") for r in study.runs} - {"scratch"}
    }
    experiments = {}
    for path, run in runs.items():
        try:
            experiments[path] = plan_run(run.given, sources.get(run.given.get("init_from")), device)
        except (UserError, EncodingError) as error:
            raise UserError(f"arm {run.arm}: {error}") from None

    # Every arm gets the same lengths and reach, whatever its block_size, and so the same targets.
    sizes = {experiment.settings.block_size for experiment in experiments.values()}
    usual, jobs = sorted({x for size in sizes for x in usual_lengths(size)}), {}
    for path, experiment in experiments.items():
        documents = experiment.corpus.val.documents()
        documents = halves(documents)[1] if study.tunes else documents
        asked = sorted({*(options.lengths or [x for x in usual if x <= longest(documents)]), *sizes})
        lengths, reach = choose_lengths(documents, usual, asked)
        flags: dict[str, Sequence[object] | None] = {
            "probes": [probe for probe in study.probes if probe != "inspect"],  # the report draws that one
            "lengths": lengths,
            "reach": [reach],
            "extend": list(dict.fromkeys(["plain", "crop", *extensions])) if options.extend else None,
            "samples": [options.samples] if options.samples else None,
        }
        words = [f"--{key}={','.join(map(str, values))}" for key, values in flags.items() if values]
        jobs[path] = Job(runs[path], experiment, words + ["--half"] * study.tunes, staleness(runs[path], experiment))

    if (stale := [job for job in jobs.values() if job.stale]) and not options.stale:
        listing = "".join(f"\n  {job.run.folder}: {job.stale}" for job in stale)
        raise UserError(f"some runs are out of date:{listing}\nUse them, flagged, with --stale=keep, or --stale=redo.")

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if device.type == "cpu":
        need = max(6e8 + 3 * sum(memory_needed(e.config, e.settings.batch_size)) for e in experiments.values())
        names = ["cpu"] * max(1, min(cores, len(jobs), int(psutil.virtual_memory().total * 0.8 // need)))
    elif study.runs[0].given.get("device", "auto") in ("auto", "cuda") and device.type == "cuda":
        names = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    else:
        names = [str(device)]
    devices = [names[i % len(names)] for i in range(options.jobs or len(names))]
    # From the whole study, not from what is left of it: the number of threads changes the rounding.
    return Plan(jobs, devices, int(os.environ.get("OMP_NUM_THREADS") or max(1, cores // len(devices))))


def flops_per_second(device: torch.device, threads: int) -> float:
    """A rough rate for training: a share of that of a matrix product."""
    before, size = torch.get_num_threads(), 512 if device.type == "cpu" else 4096
    x, best = torch.randn(size, size, device=device, dtype=torch.float16 if device.type == "cuda" else None), 0.0
    torch.set_num_threads(threads)
    for _ in range(5):
        start = time.perf_counter()
        x @ x
        synchronize(device)
        best = max(best, 2 * size**3 / (time.perf_counter() - start))
    torch.set_num_threads(before)
    return best * (0.45 if device.type == "cpu" else 0.2)


def seconds_left(job: Job, study: Study, rate: float) -> float:
    s, c = job.experiment.settings, job.experiment.config
    token = 6 * c.n_embd * (c.n_layer * (4 * c.n_embd + 2 * c.mlp_width + 2 * c.block_size) + c.vocab_size)
    trained = (s.max_iters - job.steps_done) * s.step_sequences * s.block_size
    methods = len(study.options.extend or USUAL_METHODS) if "rope" in s.posenc else 3
    probed = (study.options.samples or SAMPLES) * s.block_size * (45 * methods + 60 * (len(study.probes) - 1))
    return 10 + token * (trained + (probed + s.eval_tokens * -(-s.max_iters // s.eval_interval)) / 3) / rate


def describe(study: Study, plan: Plan, todo: list[Job]) -> str:
    rows = [["arm", "seeds", "runs", "to do"]]
    for arm in study.arms:
        runs = [run for run in study.runs if run.arm == arm]
        left = sum(any(job.run.folder == run.folder for job in todo) for run in runs)
        rows.append([arm, ",".join(map(str, dict.fromkeys(run.seed for run in runs))), str(len(runs)), str(left)])
    lines = [f"{study.folder}: {len(todo)} of {len(plan.jobs)} runs to do", table(rows, left=2)]
    if todo:
        rate = flops_per_second(torch.device(plan.devices[0]), plan.threads)
        minutes = sum(seconds_left(job, study, rate) for job in todo) / min(len(plan.devices), len(todo)) / 60
        where = ", ".join(dict.fromkeys(plan.devices))
        lines.append(f"{len(plan.devices)} at a time on {where}: roughly {max(minutes, 1):.0f} min")
    return "\n".join(lines)
