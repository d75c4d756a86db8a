"""This module logs to wandb. No failure here may stop a run, and nothing here prompts."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from data.errors import notice
from data.reading.download import without_secrets
from settings import Settings

TIMEOUT = 30  # wandb gets this many seconds to start, and as many to finish


def choose_mode(asked: str) -> tuple[str, str]:
    """Return wandb's mode and the reason for it. Under `auto`, wandb's own settings decide."""
    if asked in ("offline", "disabled"):
        return asked, f"wandb={asked}"
    import wandb

    own_mode = wandb.setup(wandb.Settings(silent=True)).settings.mode
    if asked == "auto" and own_mode in ("offline", "dryrun", "disabled"):
        return own_mode.replace("dryrun", "offline"), "by wandb's own settings"
    if callers_run() and not callers_run().offline:  # wandb.login() returns False while a run is open
        return "online", "as the caller's run is"
    if own_mode != "online":
        wandb.setup(wandb.Settings(mode="online"))  # in another mode, wandb would not look for a login
    if wandb.login(prompt=False, verify=False):
        return "online", "logged in"
    return "offline", "not logged in; after `wandb login`, `wandb sync` uploads the run"


def requested_id() -> str:
    """Return the id that a sweep's agent expects this run to have, or an empty string."""
    return os.environ.get("WANDB_RUN_ID", "")


def callers_run() -> Any:
    """Return the run of the caller's own `wandb.init()`, if there is one."""
    return getattr(sys.modules.get("wandb"), "run", None)


def stop_service() -> None:
    """Stop wandb's background process, which also makes wandb read its settings anew."""
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


class Tracker:
    """A tracker logs to one wandb run. It does nothing until it is started, or after wandb has failed."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet  # a quiet tracker does not announce its mode, but still reports a failure
        self.run: Any = None
        self.cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        has_failed = failure is not None and issubclass(failure, Exception)  # Ctrl-C is no failure
        with self.guard(), self.cleanup:
            if self.run and self.run is not callers_run():
                folder = Path(self.run.dir).parent
                try:
                    self.run.finish(exit_code=int(has_failed))
                except TimeoutError:
                    notice(f"wandb's last upload took over {TIMEOUT} s, and was cut off. Run: wandb sync {folder}")

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.run = None
            notice(f"wandb failed, and the work goes on without it: {type(error).__name__}: {error}")

    def start(self, settings: Settings, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        for name in ("exit", "excepthook", "argv"):  # wandb replaces the first two, and never puts them back
            self.cleanup.callback(setattr, sys, name, getattr(sys, name))
        sys.argv = list(map(without_secrets, sys.argv))  # wandb records the command
        if "WANDB_ERROR_REPORTING" not in os.environ:  # read when wandb is imported, and by its service
            os.environ["WANDB_ERROR_REPORTING"] = "false"
            self.cleanup.callback(os.environ.pop, "WANDB_ERROR_REPORTING")
        if "WANDB_SERVICE" not in os.environ and settings.wandb != "disabled":  # otherwise any service is the caller's
            self.cleanup.callback(stop_service)
        with self.guard():
            mode, why = choose_mode(settings.wandb)
            own = callers_run()
            if mode != "disabled" and own and own.id == run_id:  # a sweep's function has begun this very run
                self.run = own
                own.config.setdefaults(config)
                own.define_metric("*", step_metric="iter")
                return
            if mode == "online":
                try:
                    self.init("online", settings, folder, run_id, config)
                    why = self.run.url
                except Exception as error:
                    stop_service()  # the failed attempt would otherwise keep the id in use
                    mode = "offline"
                    why = f"going online failed: {error}"
            if mode == "offline":
                self.init("offline", settings, folder, run_id, config)
            if not self.quiet:
                notice(f"wandb: {mode} ({why})")

    def init(self, mode: Any, settings: Settings, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        import wandb

        own = wandb.setup(wandb.Settings(silent=True)).settings
        self.run = wandb.init(
            project=settings.wandb_project or own.project or "nanopos",
            name=settings.wandb_run_name or own.run_name or folder.resolve().name,
            group=settings.wandb_group or None,
            id=run_id,
            resume="allow",
            mode=mode,
            reinit="create_new",  # a run of the caller's own goes on
            dir=folder,
            config=config,
            settings=wandb.Settings(
                silent=True, console="off", init_timeout=TIMEOUT, finish_timeout=TIMEOUT, finish_timeout_raises=True
            ),
        )
        # wandb drops a step that goes backwards, as one does after a crash, so `iter` is a metric of its own.
        self.run.define_metric("*", step_metric="iter")

    def log(self, record: dict[str, Any]) -> None:
        if self.run:
            with self.guard():
                self.run.log(record)

    def log_table(self, key: str, rows: list[list[str]], pictures: Sequence[Path] = ()) -> None:
        """Log a table, whose first row is its header, together with any pictures."""
        if self.run:
            import wandb

            with self.guard():
                images = {path.stem: wandb.Image(str(path)) for path in pictures}
                self.run.log({key: wandb.Table(columns=[*rows[0]], data=rows[1:]), **images})

    def log_artifact(self, name: str, paths: Sequence[Path]) -> None:
        if self.run:
            import wandb

            with self.guard():
                artifact = wandb.Artifact(name, type="report")
                for path in paths:
                    artifact.add_file(str(path))
                self.run.log_artifact(artifact)

    def log_curve(self, x_key: str, y_key: str, points: Mapping[int, float]) -> None:
        """Log a curve against an x of its own, so that a line panel can overlay the runs."""
        if self.run:
            with self.guard():
                self.run.define_metric(y_key, step_metric=x_key)
                for x, y in points.items():
                    self.run.log({x_key: x, y_key: y})

    def set_summary(self, values: dict[str, Any]) -> None:
        if self.run:
            with self.guard():
                self.run.summary.update(values)
