"""One run folder of a study, and how far it has come. Any of its files may be missing or damaged."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from data.errors import UserError
from lab.options import as_list
from lab.probes.options import EvalOptions
from lab.probes.rows import Row
from lab.probes.store import read_results
from lab.provenance import Origin, changes
from lab.study.grid import Run
from lab.training.experiment import Experiment
from lab.training.folder import read_metrics


@dataclass
class Job:
    """It is trained, then probed."""

    run: Run
    experiment: Experiment
    probing: EvalOptions
    probing_origin: Origin
    stale: str  # why its weights may not be those that today's code and text would give

    @property
    def rows_file(self) -> Path:
        """Named by a hash of how it is probed. Stored studies are found by it, so its spelling is fixed."""
        words = []
        for key in ("probes", "lengths", "reach", "extend", "samples"):
            if values := getattr(self.probing, key):
                words.append(f"--{key}={','.join(map(str, as_list(values)))}")
        if self.probing.half:
            words.append("--half")
        digest = hashlib.sha256(repr(words).encode()).hexdigest()
        return self.run.folder / "eval" / f"study-{digest[:8]}.json"

    @property
    def rows(self) -> list[Row]:
        return current_rows(self.rows_file, self.probing_origin)

    @property
    def failure_file(self) -> Path:
        return self.run.folder / "failure.txt"

    @property
    def failure(self) -> str:
        if not self.failure_file.exists() or self.rows:  # another copy of the study may have succeeded
            return ""
        return self.failure_file.read_text(encoding="utf-8", errors="replace")

    @property
    def finished(self) -> bool:
        """A run that diverged would only do so again. One that failed otherwise gets another try."""
        return bool(self.rows) or self.failure.startswith("diverged")

    @property
    def steps_done(self) -> int:
        return max((record["iter"] for record in read_metrics(self.run.folder)), default=0)


def current_rows(path: Path, probing_origin: Origin) -> list[Row]:
    """None if the file is missing or damaged, or the probes' code has changed since: probing again is cheap."""
    try:
        rows, stored = read_results(path)
    except UserError:
        return []
    return [] if changes(stored.get("origin", {}), probing_origin) else rows
