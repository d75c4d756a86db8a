"""The process in which checks run. A CUDA fault spoils its process for good, so one that has failed is replaced."""

import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import psutil
import torch

from data.errors import notice
from lab.device import using_device
from lab.files import replacing
from lab.fresh import send, start_fresh
from lab.plugins import plugged_in

Verdict = Literal["ok", "slow", "skipped", "FAILED"]


@dataclass
class Outcome:
    verdict: Verdict
    detail: str
    tokens_per_sec: float | None = None
    mfu: float | None = None
    peak_bytes: int | None = None  # of a GPU's memory


Check = Callable[[torch.device], Outcome]


@dataclass
class Worker:
    """It reads pickled checks from its stdin, and answers each in a file."""

    device: torch.device
    plugins: Sequence[str]
    folder: Path
    process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def answer(self) -> Path:
        return self.folder / "outcome.pickle"

    @property
    def log(self) -> Path:
        return self.folder / "worker.log"

    def ask(self, check: Check, time_limit: float) -> Outcome:
        """Whatever the check does, this returns. After a failure it shows what the check has printed."""
        self.answer.unlink(missing_ok=True)
        self.log.write_bytes(b"")
        if self.process is None:
            self.process = self.start()
        send(self.process, check)
        outcome = self.wait(time_limit)
        if outcome.verdict == "FAILED":
            self.stop()
            if printed := self.log.read_text("utf-8", "replace").strip():
                notice(printed[-6000:])
        return outcome

    def start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | {"NANOPOS_CACHE": str(self.folder / "cache")}
        return start_fresh(Worker(self.device, self.plugins, self.folder).run, self.log, environment)

    def wait(self, time_limit: float) -> Outcome:
        assert self.process
        deadline = time.monotonic() + time_limit
        while not self.answer.exists():
            if self.process.poll() is not None:
                return Outcome("FAILED", f"its process died with status {self.process.returncode}")
            if time.monotonic() > deadline:
                return Outcome("FAILED", f"it did not end within {time_limit:g} s")
            time.sleep(0.02)
        return pickle.loads(self.answer.read_bytes())

    def stop(self) -> None:
        """With all that it has started, such as torchrun's workers."""
        if self.process is None:
            return
        children = []
        if self.process.poll() is None:
            children = psutil.Process(self.process.pid).children(recursive=True)
        self.process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.communicate()
        self.process = None

    def run(self) -> None:
        """In the new process, until the other one closes the pipe."""
        with plugged_in(self.plugins), suppress(EOFError):
            while True:
                outcome = self.attempt(pickle.load(sys.stdin.buffer))
                with replacing(self.answer) as file:
                    pickle.dump(outcome, file)

    def attempt(self, check: Check) -> Outcome:
        try:
            with using_device(str(self.device)) as device:
                return check(device)
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            return Outcome("FAILED", f"{type(error).__name__}: {first_line}")
