"""Logging to wandb. Nothing that goes wrong here may stop a run, and nothing here prompts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lab.cli import say
from lab.settings import Settings

TIMEOUT = 30  # seconds, for starting and for finishing


def choose_mode(mode: str) -> tuple[str, str]:
    """The mode, and why."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read when wandb is imported
    why = f"wandb={mode}"
    if mode == "auto" and (named := os.environ.get("WANDB_MODE")):
        mode, why = (
            {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}.get(named, "online"),
            "WANDB_MODE",
        )
    if mode in ("offline", "disabled"):
        return mode, why
    import wandb

    wandb.setup(wandb.Settings(silent=True, mode="online"))
    if wandb.login(prompt=False, verify=False):
        return "online", "logged in"
    return "offline", "not logged in; after `wandb login`, `wandb sync` uploads the run"


class Tracker:
    """One wandb run. It does nothing until it is started, or after it has failed."""

    def __init__(self) -> None:
        self.run: Any = None

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            say(f"wandb failed, and the work goes on without it: {type(error).__name__}: {error}")

    def start(self, s: Settings, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        with self.guard():
            mode, why = choose_mode(s.wandb)
            if mode == "online":
                try:
                    self.init("online", s, folder, run_id, config)
                    why = self.run.url
                except Exception as error:
                    import wandb

                    wandb.teardown()  # or the failed attempt keeps the id in use
                    mode, why = "offline", f"going online failed: {error}"
            if mode == "offline":
                self.init("offline", s, folder, run_id, config)
            say(f"wandb: {mode} ({why})")

    def init(self, mode: Any, s: Settings, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        import wandb

        self.run = wandb.init(
            project=s.wandb_project or os.environ.get("WANDB_PROJECT", "nanopos"),
            name=s.wandb_run_name or folder.resolve().name,
            group=s.wandb_group or None,
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=folder,
            config=config,
            settings=wandb.Settings(silent=True, console="off", init_timeout=TIMEOUT, finish_timeout=TIMEOUT),
        )
        # wandb drops a step that goes backwards, as one does after a crash, so `iter` is a metric of its own.
        self.run.define_metric("*", step_metric="iter")

    def log(self, record: dict[str, Any]) -> None:
        if self.run:
            with self.guard():
                self.run.log(record)

    def log_table(self, key: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        if self.run:
            import wandb

            with self.guard():
                self.run.log({key: wandb.Table(columns=list(columns), data=[list(row) for row in rows])})

    def log_images(self, paths: Sequence[Path]) -> None:
        if self.run:
            import wandb

            with self.guard():
                self.run.log({path.stem: wandb.Image(str(path)) for path in paths})

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self.run:
            with self.guard():
                self.run.finish(exit_code=int(failure is not None))
