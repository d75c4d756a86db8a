"""A row is one result of a probe. This module defines it, and writes rows to eval.json, to CSV and to wandb."""

import csv
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from data.errors import UserError, notice
from data.files import digest, write_json, write_text
from lab.checkpoint import is_pretrained
from lab.configs import folder_name
from lab.provenance import changes
from lab.tracking import Tracker
from probes import PROBES

Key = tuple[str, str, int]  # a row's key is its probe, its variant and its x
Interval = tuple[float, float | None, float | None]  # the estimate, then its bounds; one unit gives no bounds
SHUFFLE: Key = ("order", "shuffle", 1)
FORMAT_VERSION = 1
USUAL_PROBES = ("length", "position", "chunked", "order", "pairs", "recall", "hits", "decode", "inspect")
CURVES = {  # a probe's curve has these keys in wandb, for x and for y
    ("length", "plain"): ("length/context", "length/loss"),
    ("order", "shuffle"): ("order/words_intact", "order/cost"),
    ("hits", "plain"): ("hits/distance", "hits/gain"),
}


class Totals(NamedTuple):
    """Each document or window has the sum of its targets' values here, and the number of those targets."""

    sums: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Row:
    probe: str
    variant: str
    x: int
    value: float | None = None  # it is None where the probe does not apply, and then `note` says why
    low: float | None = None
    high: float | None = None
    n: int = 0  # the interval is over this many documents or windows
    unit: str = "nats/token"
    note: str = ""
    targets: str = ""  # rows with the same hash here scored the same text
    over: str = ""  # this says whether n counts documents or windows

    # The last two fields are the parts of the value, which results.csv leaves out.
    totals: Totals | None = field(default=None, compare=False, repr=False)  # a paired difference needs these
    # A row of --text has each token with its loss.
    by_token: tuple[tuple[str, float], ...] = field(default=(), compare=False, repr=False)

    @property
    def key(self) -> Key:
        return self.probe, self.variant, self.x

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RECORD_FIELDS}

    def stored(self) -> dict[str, Any]:
        return self.record() | ({"totals": self.totals._asdict()} if self.totals else {})

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Row":
        totals = Totals(**stored["totals"]) if "totals" in stored else None
        return cls(**{name: stored[name] for name in RECORD_FIELDS if name in stored}, totals=totals)


RECORD_FIELDS = [item.name for item in fields(Row) if item.compare]

# Some rows are not named after a registered probe. These are their titles, and the names of their x.
TITLES = {
    "hits_near": ("Gain over truncation on rare bigrams that occurred within the training length", "context length"),
    "hits_other": ("Gain over truncation on all other tokens", "context length"),
    "verdict": ("What happens past the training length", ""),
    "text": ("Loss of your own texts (lower is likelier)", "tokens"),
    "tuning": ("Loss on the half of the held-out text that no other probe reads", "window in tokens"),
}


def titles(probe: str) -> tuple[str, str]:
    return TITLES.get(probe) or (PROBES[probe].title, PROBES[probe].x_name)


def bootstrap(sums: NDArray[Any], counts: NDArray[Any]) -> Interval:
    """Return the mean over all targets and its 95% interval, by resampling whole documents or windows.

    Percentiles are too narrow with a few dozen units, so this is a t interval on the bootstrap's standard error.
    """
    n = len(sums)
    mean = float(sums.sum() / counts.sum())
    if n == 1:
        return mean, None, None
    picks = np.random.default_rng(0).integers(n, size=(2000, n))
    resampled_means = sums[picks].sum(1) / counts[picks].sum(1)
    error = resampled_means.std() * (n / (n - 1)) ** 0.5
    margin = float(stdtrit(n - 1, 0.975) * error)
    return mean, mean - margin, mean + margin


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)  # a larger exponent would overflow


def log_to_wandb(tracker: Tracker, rows: Sequence[Row], block_size: int) -> None:
    """Log the curves, and in the summary the few values that stand for a model. 1x is the training length."""
    measured = {row.key: row.value for row in rows if row.value is not None}
    others = {(name, "plain"): (f"{name}/x", f"{name}/value") for name, _, _ in measured if name not in USUAL_PROBES}
    for curve, (x_key, y_key) in ({key: keys for key, keys in others.items() if key[0] in PROBES} | CURVES).items():
        tracker.log_curve(x_key, y_key, {key[2]: value for key, value in measured.items() if key[:2] == curve})

    keys: dict[str, Key] = {f"loss_{times}x": ("length", "plain", times * block_size) for times in (1, 2, 4, 8, 16)}
    keys["shuffle_cost"] = SHUFFLE
    keys["pairs_accuracy"] = ("pairs", "exchange", 1)
    keys["pairs_bigram"] = ("pairs", "bigram", 1)
    keys["recall_near"] = ("recall", "plain", block_size // 4)
    keys["recall_2x"] = ("recall", "plain", 2 * block_size)
    keys["hits_4x"] = ("hits", "plain", 4 * block_size)
    keys["far_context_tokens"] = ("verdict", "plain", 0)
    values = {name: measured[key] for name, key in keys.items() if key in measured}
    if "loss_1x" in values:
        values["perplexity_1x"] = perplexity(values["loss_1x"])
    tracker.set_summary(values)


def results_folder(run: str) -> Path:
    if is_pretrained(run):
        model = run.removeprefix("hf:").replace("/", "--")
        return Path("out", folder_name("hf", model), "eval")
    path = Path(run)
    if path.is_dir():
        return path / "eval"
    return path.with_name("eval" if path.name == "ckpt.pt" else f"{path.stem}-eval")


def to_json(records: Sequence[dict[str, Any]], **identity: Any) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **identity, "rows": records}


def read_results(path: Path) -> tuple[list[Row], dict[str, Any]]:
    """Return the rows of an eval.json, and all that the file holds. Both are empty if there is no such file."""
    if not path.exists():
        return [], {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format {stored['format_version']}. Upgrade nanopos.")
        rows = [Row.from_stored(row) for row in stored["rows"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or not written by nanopos. Move it away.") from None
    return rows, stored


def add_results(folder: Path, rows: Sequence[Row], identity: dict[str, Any]) -> list[Row]:
    """Add rows to those that the folder has of the same weights and code, and return them all."""
    path = folder / "eval.json"
    earlier, stored = read_results(path)
    if earlier and stored.get("weights") != identity["weights"]:
        earlier = set_aside(path, stored.get("weights"), "are of other weights")
    elif earlier and stored.get("origin", {}).keys() != identity["origin"].keys():
        earlier = set_aside(path, digest(stored)[:12], "are of an earlier version, which may have scored training text")
    elif earlier and (changed := changes(stored.get("origin", {}), identity["origin"])):
        earlier = set_aside(path, digest(stored)[:12], f"were made before {changed} changed")
    merged = merge(earlier, rows)
    write_json(path, to_json([row.stored() for row in merged], **identity))
    write_text(folder / "results.csv", to_csv([row.record() for row in merged]))
    return merged


def set_aside(path: Path, tag: object, reason: str) -> list[Row]:
    kept_as = path.replace(path.with_name(f"eval-{tag}.json"))
    notice(f"the earlier results {reason}, and are kept as {kept_as}")
    return []


def merge(earlier: Sequence[Row], new: Sequence[Row]) -> list[Row]:
    """Add new rows to earlier ones. A `position` curve is replaced whole, since its points depend on its window."""
    redone = {row.variant for row in new if row.probe == "position"}
    kept = [row for row in earlier if not (row.probe == "position" and row.variant in redone)]
    by_key = {row.key: row for row in (*kept, *new)}
    return list(by_key.values())


def write_token_losses(folder: Path, rows: Sequence[Row]) -> None:
    records = [
        {"text": row.variant, "position": position, "token": token, "loss": loss}
        for row in rows
        for position, (token, loss) in enumerate(row.by_token, 1)
    ]
    write_text(folder / "text-tokens.csv", to_csv(records))


def to_csv(records: Sequence[dict[str, Any]]) -> str:
    columns = dict.fromkeys(key for record in records for key in record)
    lines = [[csv_cell(record.get(column)) for column in columns] for record in records]
    written: list[str] = []
    # The writer quotes a carriage return only if its own lines end with one, so that ending is changed afterwards.
    csv.writer(SimpleNamespace(write=written.append)).writerows([columns, *lines] if columns else [])
    return "".join(line.removesuffix("\r\n") + "\n" for line in written)


def csv_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"  # without the quote, a spreadsheet would run it as a formula
    if isinstance(value, float):
        return round(value, 6) + 0  # adding 0 turns -0.0 into 0.0
    return value
