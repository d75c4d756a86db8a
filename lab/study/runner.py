"""Running a study's jobs side by side, under one progress bar."""

import signal
import time
from dataclasses import replace

from data.errors import notice
from lab.cli import Interrupted, progress_bar
from lab.files import locked, write_text
from lab.study.grid import Study
from lab.study.job import Job
from lab.study.plan import Plan
from lab.study.worker import Scripts, Task
from lab.training.folder import clear
from lab.training.signals import handling_signals


class Worker:
    """A job on a device."""

    def __init__(self, job: Job, study: Study, plan: Plan, device: str, scripts: Scripts) -> None:
        self.job = job
        self.name = f"{job.run.arm} seed={job.run.seed}"
        if study.tunes:
            self.name += f" lr={job.run.learning_rate}"
        group = study.folder.resolve().name
        settings = job.run.settings.with_defaults(summary=False, wandb_group=group, wandb_run_name=self.name)
        settings = replace(settings, device=device, dtype=plan.precision)
        self.task = Task(scripts, settings, replace(job.probing, device=device), job.rows_file)
        job.failure_file.unlink(missing_ok=True)
        self.process = self.task.start(plan.threads)

    def __str__(self) -> str:
        return f"{self.task.stage} {self.name}"

    def has_ended(self) -> bool:
        """It records a failure."""
        status = self.process.poll()
        if status:
            write_text(self.job.failure_file, self.cause_of_failure(status))
        return status is not None

    def cause_of_failure(self, status: int) -> str:
        if status < 0:
            return f"killed by signal {-status}"
        log = self.task.log(self.task.stage).read_text(encoding="utf-8", errors="replace")
        last_line = log.strip().rpartition("\n")[2].removeprefix("error: ")
        if last_line.startswith("training diverged"):
            return last_line.removeprefix("training ")
        return f"failed with status {status}: {last_line}"

    def stop(self) -> None:
        self.process.terminate()  # training answers with a checkpoint
        self.process.wait()


def discard(job: Job) -> None:
    with locked(job.run.folder):
        clear(job.run.folder)
    job.stale = ""


def run_all(study: Study, plan: Plan, todo: list[Job], scripts: Scripts) -> None:
    try:
        with handling_signals(signal.default_int_handler):
            run_side_by_side(study, plan, todo, scripts)
    except KeyboardInterrupt:
        notice("interrupted. The same command goes on from here.")
        raise Interrupted from None


def run_side_by_side(study: Study, plan: Plan, todo: list[Job], scripts: Scripts) -> None:
    waiting = list(todo)
    workers: dict[int, Worker] = {}  # by their place in plan.devices
    ended: list[Job] = []
    bar = progress_bar(
        total=sum(job.experiment.settings.max_iters for job in todo),
        initial=sum(job.steps_done for job in todo),
        bar_format="{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}",
        smoothing=0,
    )
    try:
        while waiting or workers:
            for place, device in enumerate(plan.devices):
                if place not in workers and waiting:
                    workers[place] = Worker(waiting.pop(0), study, plan, device, scripts)
                if place in workers and workers[place].has_ended():
                    job = workers.pop(place).job
                    ended.append(job)
                    if job.failure or bar.disable:
                        notice(f"[{len(ended)}/{len(todo)}] {job.run.folder}: {job.failure or 'done'}")
            steps = sum(job.experiment.settings.max_iters for job in ended)
            steps += sum(worker.job.steps_done for worker in workers.values())
            bar.n = max(bar.n, steps)
            bar.set_description_str(f"{len(ended)}/{len(todo)} runs; {', '.join(map(str, workers.values()))}")
            time.sleep(0.25)
    finally:
        bar.close()
        for worker in workers.values():
            worker.stop()
