"""This module gathers the rows of runs into arms, and pairs each arm with those that it is compared to."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from data.files import digest
from lab.probes.rows import Key, Row
from lab.probes.statistics import Difference, corrected, subtract
from lab.study.plan import Job
from lab.training.folder import read_metrics


class Measure(NamedTuple):
    """A measure is one number of every run, by which arms are compared."""

    probe: str
    variant: str = "plain"
    x: int = 0
    times: int = 0  # without x, it is measured at this multiple of the arm's training length
    name: str = ""  # this heads its column
    meaning: str = ""  # this names it in a sentence


@dataclass(eq=False)
class Arm:
    name: str
    place: dict[str, Any]  # this holds its value on each axis
    block_size: int
    task: object  # two arms' losses compare only where this is equal
    seeds: dict[int, dict[Key, Row]]  # a seed that failed has no rows
    jobs: list[Job] = field(default_factory=list)  # in a study, these are its seeds' jobs at the chosen learning rate
    # In a study, these are its jobs at every learning rate.
    tuning: dict[float, list[Job]] = field(default_factory=dict)

    def all_rows(self, measure: Measure) -> dict[int, Row]:
        key = measure.probe, measure.variant, measure.x or measure.times * self.block_size
        return {seed: rows[key] for seed, rows in self.seeds.items() if key in rows}

    def rows(self, measure: Measure) -> dict[int, Row]:
        """Return the row of each seed that has a value, or no rows if the seeds scored different targets."""
        rows = {seed: row for seed, row in self.all_rows(measure).items() if row.value is not None}
        return rows if len({row.targets for row in rows.values()}) == 1 else {}

    def values(self, measure: Measure) -> list[float]:
        return [row.value for row in self.rows(measure).values() if row.value is not None]

    def xs(self, probe: str, variant: str = "plain") -> list[int]:
        return sorted({key[2] for rows in self.seeds.values() for key in rows if key[:2] == (probe, variant)})

    def why_missing(self, measure: Measure) -> str:
        """Say why some or all of the seeds have no value."""
        reasons = [row.note for row in self.all_rows(measure).values() if row.value is None]
        if not all(self.seeds.values()):
            reasons.append("a run diverged or failed")
        otherwise = "its seeds scored different targets" if self.all_rows(measure) else "not measured"
        return "; ".join(dict.fromkeys(reasons)) or otherwise

    def rise(self, context: int) -> Difference | None:
        """Return the loss at this context minus that at the training length."""
        return paired(self.rows(Measure("length", x=context)), self.rows(Measure("length", times=1)))


def mean(values: Collection[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def collect(jobs: Sequence[Job]) -> list[Arm]:
    """Gather a study's runs into arms, each at its best learning rate."""
    by_arm: dict[str, dict[float, list[Job]]] = defaultdict(lambda: defaultdict(list))
    for job in jobs:
        by_arm[job.point.arm][job.experiment.settings.learning_rate].append(job)
    arms = []
    for name, by_rate in by_arm.items():
        chosen = min(by_rate.values(), key=tuning_score)
        point, settings = chosen[0].point, chosen[0].experiment.settings
        text = settings.val_data or (settings.data, settings.val_share)
        task = settings.objective, text, settings.text_key, settings.answer_key, settings.separator, settings.join
        seeds = {job.point.settings.seed: {row.key: row for row in rows_of(job)} for job in chosen}
        arms.append(Arm(name, point.place, settings.block_size, task, seeds, chosen, by_rate))
    return arms


def tuning_score(jobs: Sequence[Job]) -> tuple[int, float]:
    """Return the number of runs that failed, and the others' mean loss on the text that is kept for choices."""
    losses = [row.value for job in jobs for row in rows_of(job) if row.probe == "tuning" and row.value is not None]
    return len(jobs) - len(losses), mean(losses) if losses else math.inf


def final_scores(job: Job) -> dict[str, float]:
    lines = [line for line in read_metrics(job.folder) if line["iter"] == job.experiment.settings.max_iters]
    return {key: value for line in lines for key, value in line.items()}


def failure_of(job: Job) -> str:
    """Say why the run has no results, or return an empty string."""
    if not job.rows:
        return job.failure or "not finished, or not probed with today's code"
    loss = final_scores(job).get("val_loss", 0)
    is_far_off = loss > math.log(job.experiment.config.vocab_size) + 1
    return f"diverged: its loss of {loss:.3g} is far above a uniform guess's" if is_far_off else ""


def flags_of(job: Job) -> list[str]:
    """List all that a reader of the run's results must know."""
    flags = [failure_of(job)]
    if job.rows and job.stale:
        flags.append(f"stale: {job.stale}")
    if job.rows and not job.weights:
        flags.append(
            "its ckpt.pt is missing or damaged, so its rows may be of older code. Delete its folder to redo it"
        )
    if job.rows and job.experiment.corpus.val and "val_loss" not in final_scores(job):
        flags.append("its metrics.jsonl is missing or damaged")
    if job.record and "cut_share" not in job.record and job.experiment.corpus.val.cut_share:
        flags.append("an earlier version trained it, so its validation loss includes some text that it was trained on")
    return list(filter(None, flags))


def rows_of(job: Job) -> list[Row]:
    """Return the probes' rows and the final validation scores, or no rows if the run failed."""
    if failure_of(job):
        return []
    scores, settings = final_scores(job), job.experiment.settings
    if "val_loss" not in scores or not job.record:
        return job.rows
    corpus, fingerprint = job.experiment.corpus, job.record["data_fingerprint"]
    is_whole = len(corpus.val) - 1 <= settings.eval_tokens and fingerprint == corpus.fingerprint and not corpus.examples
    targets = "all" if is_whole else f"{fingerprint[:12]}-{settings.eval_tokens}"
    if job.record.get("cut_share"):  # another training text would have cut other targets
        targets += f"-{digest([settings.data, job.record['cut_share']])[:6]}"
    units = {"val_loss": "nats/token", "val_bpb": "bits/byte"}
    if "copy_gain" in scores:
        units["copy_gain"] = "accuracy" if settings.data == "recall" else "nats/token"
    final = [
        Row("validation", key.removeprefix("val_"), 0, scores[key], unit=units[key], targets=targets) for key in units
    ]
    return [*job.rows, *final]


class Comparison(NamedTuple):
    """An arm is compared with the one that has the baseline's value on this axis, and its own on all others."""

    arm: Arm
    reference: Arm
    axis: str

    def difference(self, measure: Measure) -> Difference | None:
        if self.arm.task != self.reference.task:
            return None
        return paired(self.arm.rows(measure), self.reference.rows(measure))


def comparisons(arms: Sequence[Arm], baseline: Arm) -> list[Comparison]:
    by_place = {frozenset(arm.place.items()): arm for arm in arms}
    return [
        Comparison(arm, by_place[frozenset((arm.place | {axis: value}).items())], axis)
        for axis, value in baseline.place.items()
        for arm in arms
        if arm.place[axis] != value
    ]


def paired(rows: dict[int, Row], others: dict[int, Row]) -> Difference | None:
    """Return rows - others over the seeds that have both. A seed gives all arms the same batches and shared weights."""
    return subtract([(row, others[seed]) for seed, row in rows.items() if seed in others])


def differences(pairs: Sequence[Comparison], measure: Measure) -> dict[Comparison, Difference]:
    """Return the differences of those pairs that have one, corrected for their number."""
    return corrected({pair: difference for pair in pairs if (difference := pair.difference(measure))})
