"""Running a study's jobs side by side, as train.py and eval.py processes, under one progress bar."""

import os
import subprocess
import sys
import time
from collections.abc import Generator
from pathlib import Path

from tqdm import tqdm

from lab import folder
from lab.cli import ROOT, say
from lab.files import write_text
from lab.study.grid import Study
from lab.study.plan import Job, Plan

# A script's name and its arguments.
Stage = tuple[str, list[str]]


def stages(job: Job, study: Study, device: str) -> list[Stage]:
    run = job.run
    name = f"{run.arm} seed={run.seed}" + f" lr={run.rate}" * study.tunes
    settings = {"summary": False, "wandb_group": study.folder.resolve().name, "wandb_run_name": name}
    settings |= run.given | {"out_dir": run.folder, "device": device}
    return [
        ("train", [f"--{key}={value}" for key, value in settings.items()]),
        ("eval", [str(run.folder.absolute()), *job.probe_flags, f"--device={device}", "--json", "--no_figures"]),
    ]


def work(job: Job, study: Study, device: str, threads: int) -> Generator[str, None, None]:
    """Does one job, and yields what it is doing whenever it has to wait. Closing it stops the job cleanly."""
    path, environment = job.run.folder, os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONIOENCODING": "utf-8"}
    for name in ("RANK", "WANDB_RUN_ID"):  # each job is a run of its own
        environment.pop(name, None)
    while folder.is_locked(path) or folder.is_locked(path / "eval"):  # by a process that outlived a killed study
        yield "waiting"
    path.mkdir(parents=True, exist_ok=True)
    job.failure_file.unlink(missing_ok=True)
    for script, arguments in stages(job, study, device):
        log, output = path / f"{script}.log", path / f"{script}.out"
        with open(log, "wb") as stderr, open(output, "wb") as stdout:
            command = [sys.executable, str(ROOT / f"{script}.py"), *arguments]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=environment)
        try:
            while process.poll() is None:
                yield script
        finally:
            process.terminate()  # train.py answers with a checkpoint
            process.wait()
        if process.returncode:
            record_failure(job, log, process.returncode)
            return
        if script == "eval":
            output.replace(job.rows_file)
        output.unlink(missing_ok=True)


def record_failure(job: Job, log: Path, status: int) -> None:
    last = (log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or [""])[-1].removeprefix("error: ")
    diverged = last.startswith("training diverged")
    write_text(job.failure_file, last.removeprefix("training ") if diverged else f"failed with status {status}: {last}")


def run_all(study: Study, plan: Plan, todo: list[Job]) -> None:
    waiting, running = list(todo), dict[int, tuple[Job, Generator[str, None, None]]]()
    total, ended, finished = sum(job.experiment.settings.max_iters for job in todo), 0, 0
    start = sum(job.steps_done for job in todo)
    layout = "{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}"
    with tqdm(total=total, initial=start, bar_format=layout, disable=None, smoothing=0, dynamic_ncols=True) as bar:
        try:
            while waiting or running:
                doing = []
                for slot, device in enumerate(plan.devices):
                    if slot not in running and waiting:
                        job = waiting.pop(0)
                        running[slot] = job, work(job, study, device, plan.threads)
                    if slot not in running:
                        continue
                    job, steps = running[slot]
                    if stage := next(steps, None):
                        doing.append(f"{stage} {job.run.arm} seed={job.run.seed}")
                        continue
                    del running[slot]
                    ended, finished = ended + 1, finished + job.experiment.settings.max_iters
                    if job.failure or bar.disable:
                        say(f"[{ended}/{len(todo)}] {job.run.folder}: {job.failure or 'done'}")
                bar.set_description_str(f"{ended}/{len(todo)} runs; {', '.join(doing)}", refresh=False)
                bar.n = max(bar.n, finished + sum(job.steps_done for job, _ in running.values()))
                bar.refresh()
                time.sleep(0.25)
        finally:
            for _, steps in running.values():
                steps.close()
