"""One job of a study in a process of its own, so that no crash or leak reaches the others."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from lab.cli import short_errors
from lab.files import INSTALLED, ROOT, write_json
from lab.probes.options import EvalOptions
from lab.probes.store import FORMAT_VERSION
from lab.provenance import probing_origin
from lab.settings import Settings
from lab.study.job import current_rows
from lab.study.tracking import log_headline

# The new process reads where to import from, and then its task. multiprocessing would run the user's script again.
READ_AND_RUN = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer).run()"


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
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONIOENCODING": "utf-8"}
        for name in ("RANK", "WANDB_RUN_ID", "WANDB_SERVICE"):  # each job is a run of its own
            environment.pop(name, None)
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.log("train"), "ab") as log:
            command = [sys.executable, "-P", "-u", "-c", READ_AND_RUN]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment)
        assert process.stdin
        with process.stdin:
            pickle.dump(sys.path if INSTALLED else [str(ROOT), *sys.path], process.stdin)
            pickle.dump(self, process.stdin)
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
