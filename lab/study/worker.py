"""One job of a study in a process of its own, so that no crash or leak reaches the others."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from lab.cli import short_errors
from lab.files import write_json
from lab.fresh import start_fresh
from lab.probes.options import EvalOptions
from lab.probes.store import FORMAT_VERSION
from lab.provenance import probing_origin
from lab.settings import Settings
from lab.study.job import current_rows
from lab.study.tracking import log_headline


@dataclass
class Scripts:
    """The functions of train.py and eval.py. ablate.py hands them down, since nothing here imports a script."""

    train: Callable[..., Path]
    evaluate: Callable[..., list[dict[str, Any]]]


@dataclass
class Task:
    scripts: Scripts
    settings: Settings
    probing: EvalOptions
    rows_file: Path

    @property
    def folder(self) -> Path:
        return Path(self.settings.out_dir)

    def log(self, stage: str) -> Path:
        return self.folder / f"{stage}.log"

    @property
    def stage(self) -> str:
        return "eval" if self.log("eval").exists() else "train"

    def start(self, threads: int) -> subprocess.Popen[bytes]:
        self.folder.mkdir(parents=True, exist_ok=True)
        process = start_fresh(self.run, self.log("train"), os.environ | {"OMP_NUM_THREADS": str(threads)})
        assert process.stdin
        process.stdin.close()
        return process

    def run(self) -> None:
        """In the new process. It waits for any other on this job: of the same study, started twice or killed."""
        with short_errors(), FileLock(self.folder / ".job"):
            origin = probing_origin()
            if current_rows(self.rows_file, origin):
                return
            self.log("eval").unlink(missing_ok=True)
            self.scripts.train(settings=self.settings)
            with open(self.log("eval"), "wb") as log:
                os.dup2(log.fileno(), sys.stdout.fileno())
                os.dup2(log.fileno(), sys.stderr.fileno())
            rows = self.scripts.evaluate(self.folder, options=self.probing)
            log_headline(self.settings, rows)
            write_json(self.rows_file, {"format_version": FORMAT_VERSION, "origin": origin, "rows": rows})
