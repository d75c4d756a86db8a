"""A worker calls a function in a new process. multiprocessing cannot be used, as it would run the user's script again.

This file imports none of the model's code, so that each call runs the files as they are when it starts.
"""

import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from data.files import INSTALLED, ROOT

# The new process reads where to import from, and then what to call.
READ_AND_CALL = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer)()"
SLOW_IMPORTS = ("torch", "torch._dynamo", "wandb", "scipy.special", "matplotlib.figure")
CALLERS_OWN = ("RANK", "LOCAL_RANK", "WANDB_RUN_ID", "WANDB_SERVICE")  # variables of the caller's job and wandb run


class Worker:
    """A worker makes one call at a time, each in a new process.

    With `forks`, that is a copy of one which has done the slow imports. Only Linux without CUDA is safe to fork.
    """

    def __init__(self, environment: Mapping[str, str], forks: bool = False) -> None:
        environment = {"WANDB_ERROR_REPORTING": "false", **environment, "PYTHONIOENCODING": "utf-8"}
        self.environment = {name: value for name, value in environment.items() if name not in CALLERS_OWN}
        self.forks = forks
        self.process: subprocess.Popen[bytes] | None = None

    def run(self, work: Callable[[], object], log: Path) -> int:
        """Call `work`, add what it prints to the log, and return its exit status."""
        messages: list[object] = [(pickle.dumps(work), log)]
        if self.process is None or self.process.poll() is not None:
            self.close()
            command = [sys.executable, "-P", "-u", "-c", READ_AND_CALL]
            with log.open("ab") as file:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=file, env=self.environment
                )
            messages = [sys.path if INSTALLED else [str(ROOT), *sys.path], partial(serve, self.forks), *messages]
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):  # the process has died, which its status tells
            self.process.stdin.write(b"".join(map(pickle.dumps, messages)))
            self.process.stdin.flush()
        return int(self.process.stdout.readline() or self.process.wait())

    def stop(self) -> None:
        """Ask the current call to end. One that is training answers with a checkpoint."""
        if self.process:
            self.process.terminate()

    def close(self) -> None:
        if self.process:
            self.process.communicate()


def serve(forks: bool) -> None:
    """Make the calls that arrive on stdin. A copy's exit status goes to stdout, as a line."""
    statuses = os.dup(1)
    os.dup2(2, 1)
    if forks:
        for name in SLOW_IMPORTS:
            import_module(name)
        gc.freeze()
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        work, log = pickle.load(sys.stdin.buffer)
        child = os.fork() if forks else 0
        if child == 0:
            if forks:
                ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: the copy dies with this process
            print_to(log)
            pickle.loads(work)()
            return
        stop_child = partial(pass_on, child)
        handlers = {number: signal.signal(number, stop_child) for number in (signal.SIGINT, signal.SIGTERM)}
        _, status = os.waitpid(child, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with suppress(BrokenPipeError):  # the caller was killed
            os.write(statuses, b"%d\n" % os.waitstatus_to_exitcode(status))


def print_to(log: Path) -> None:
    """Send this process's stdout and stderr to the end of a file."""
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def pass_on(child: int, number: int, frame: object) -> None:
    with suppress(ProcessLookupError):  # it has just ended
        os.kill(child, number)
