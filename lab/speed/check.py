"""`bench.py --check` runs the GPU tests on a device, in another process, since that may crash or hang."""

import faulthandler
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from data.errors import notice
from lab.plugins import plugged_in, run_tests
from lab.workers import Worker

TIME_LIMIT = 600  # seconds for one test, which may have to compile


class Line(NamedTuple):
    path: str
    verdict: str = "FAILED"  # it may also be ok, slow or skipped
    tokens_per_sec: str = ""
    mfu: str = ""
    peak_memory: str = ""
    seconds: str = ""
    detail: str = ""


class Recorder:
    """This plugin of pytest keeps a line for each test in a file, and leaves out the tests that already have one."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.lines = json.loads(file.read_text())

    def record(self, test: str, **cells: Any) -> None:
        self.lines[test] = Line(test.partition("::test_")[2], **cells)
        self.file.write_text(json.dumps(self.lines))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid not in self.lines]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.record(nodeid, detail=f"its process died, or it did not end within {TIME_LIMIT} s")
        faulthandler.dump_traceback_later(TIME_LIMIT, exit=True, file=2)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped:
            self.record(report.nodeid, verdict="skipped", detail=report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed:
            self.record(report.nodeid, detail=report.longrepr.reprcrash.message.splitlines()[0].replace("|", "\\|"))
        elif report.when == "call":
            self.record(report.nodeid, **dict(report.user_properties), seconds=f"{report.duration:.0f}")


def run_until_a_failure(plugins: Sequence[str], file: Path) -> None:
    with plugged_in(plugins):
        run_tests("lab/speed/test_gpu.py", "--exitfirst", "--tb=short", plugins=[Recorder(file)])


def try_paths(device: str, plugins: Sequence[str]) -> Iterator[Line]:
    """Yield a line for each test. A CUDA fault spoils its process, so after a failure the rest get a new one."""
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "lines.json"), Path(folder, "log")
        file.write_text("{}")
        n_done = 0
        while True:
            log.write_text("")
            with closing(Worker(os.environ | {"NANOPOS_CHECK_DEVICE": device})) as worker:
                status = worker.run(partial(run_until_a_failure, plugins, file), log)
            lines = [Line(*cells) for cells in json.loads(file.read_text()).values()][n_done:]
            yield from lines
            if status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
                return
            notice(log.read_text("utf-8", "replace")[-6000:])
            if not lines:
                raise ChildProcessError("the tests could not start.")
            n_done += len(lines)
