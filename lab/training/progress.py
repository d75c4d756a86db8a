"""What a run reports as it goes: the progress bar, metrics.jsonl and wandb."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Self

from lab.cli import progress_bar
from lab.device import dtype_name, peak_flops, synchronize
from lab.training.folder import append_metrics
from lab.training.loss import Loss
from lab.training.run import Run
from lab.training.tracking import Tracker
from lab.training.validation import Scores
from model import GPT


class Progress:
    def __init__(self, run: Run, model: GPT, loss: Loss) -> None:
        self.run = run
        self.model = model
        self.loss = loss
        self.tracker = Tracker()
        self.logged_step = run.step
        self.logged_seconds = run.seconds

    def __enter__(self) -> Self:
        """Announce the run, and start the clock."""
        run, settings, world = self.run, self.run.settings, self.run.world
        parameters = sum(p.numel() for p in self.model.parameters())
        work = f"{settings.max_iters:,} updates of {settings.step_tokens:,} tokens"
        world.notice(f"{run.folder}: {settings.posenc}, {parameters:,} parameters, {work}")
        precision = dtype_name(self.loss.dtype)
        world.notice(f"{world.size} x {self.model.device.type}, {precision}, {self.loss.mode}")
        if run.step:
            world.notice(f"resuming after update {run.step}")
        if world.is_main:
            self.tracker = run.start_tracker(run.record["wandb_id"], parameters=parameters)
        self.bar = progress_bar(shown=world.is_main, total=settings.max_iters, initial=run.step, unit="step")
        self.clock_started = time.perf_counter()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.tracker.finish(failed=failure is not None and issubclass(failure, Exception))

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """`train_seconds` counts the updates alone."""
        synchronize(self.model.device)
        self.run.seconds += time.perf_counter() - self.clock_started
        yield
        self.clock_started = time.perf_counter()

    def log_training(self, loss: float, learning_rate: float) -> None:
        run = self.run
        tokens = (run.step - self.logged_step) * run.settings.step_tokens
        speed = tokens / (run.seconds - self.logged_seconds)
        metrics = {"train_loss": loss, "lr": learning_rate, "tokens_per_sec": speed}
        if peak := peak_flops(self.model.device, self.loss.dtype):
            metrics["mfu"] = speed * self.model.flops_per_token() / (peak * run.world.size)
        self.log(metrics)
        self.bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self.logged_step = run.step
        self.logged_seconds = run.seconds

    def log_validation(self, scores: Scores) -> None:
        self.log({key: value for key, value in asdict(scores).items() if value is not None})
        self.run.world.notice(f"update {self.run.step}: validation {scores}")

    def log(self, metrics: dict[str, float]) -> None:
        if self.run.world.is_main:
            line = {"iter": self.run.step, **metrics, "train_seconds": round(self.run.seconds, 3)}
            append_metrics(self.run.folder, line)
            self.tracker.log(line)
