"""A study's results, arm by arm and seed by seed, and the comparisons between arms."""

import math
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from statistics import mean
from typing import Any

from lab import folder
from lab.figures import Curve
from lab.probes.recall import ENOUGH
from lab.probes.rows import Row, read_results, to_csv
from lab.settings import Settings
from lab.stats import Interval, mean_interval
from lab.study.grid import Run, Study
from lab.study.plan import Job, Plan

TOLERANCE = 0.05  # nats: a length holds while its loss stays within this of that at the training length
Key = tuple[str, str, int]  # probe, variant, x


@dataclass
class Outcome:
    run: Run
    job: Job
    rows: dict[Key, Row]  # empty where there is a problem
    metrics: list[dict[str, Any]]
    problem: str


def read_outcome(run: Run, job: Job) -> Outcome:
    metrics, problem = folder.read_metrics(run.folder), job.failure or ("" if job.finished else "not finished")
    rows = [] if problem else read_results(job.rows_file)[0]
    if rows:
        last, uniform = metrics[-1], math.log(job.experiment.config.vocab_size)
        corpus, limit = job.experiment.corpus, job.experiment.settings.eval_tokens
        targets = "all" if len(corpus.val) - 1 <= limit else f"{corpus.fingerprint[:12]}-{limit}"
        for variant, unit in (("loss", "nats/token"), ("bpb", "bits/byte")):
            rows.append(Row("validation", variant, 0, last[f"val_{variant}"], unit=unit, targets=targets))
        if last["val_loss"] > uniform + 1:
            problem, rows = f"diverged: its loss of {last['val_loss']:.3g} is far above a uniform guess's", []
    return Outcome(run, job, {row.key: row for row in rows}, metrics, problem)


@dataclass
class Arm:
    name: str
    style: int
    outcomes: list[Outcome]  # at every learning rate
    tuning: dict[float, float | None] = field(default_factory=dict)  # rate -> loss, None where a seed failed
    rate: float | None = None

    def __post_init__(self) -> None:
        rates = sorted({outcome.run.rate or 0.0 for outcome in self.outcomes})
        self.rate = self.outcomes[0].run.rate
        if len(rates) > 1:
            for rate in rates:
                mine = [outcome for outcome in self.outcomes if outcome.run.rate == rate]
                losses = [r.value for o in mine for r in o.rows.values() if r.probe == "tuning" and r.value is not None]
                self.tuning[rate] = mean(losses) if len(losses) == len(mine) else None
            self.rate = min(rates, key=lambda rate: math.inf if (loss := self.tuning[rate]) is None else loss)

    @property
    def at_edge(self) -> bool:
        return bool(self.tuning) and self.rate in (min(self.tuning), max(self.tuning))

    @property
    def seeds(self) -> dict[int, Outcome]:
        """The finished runs at the chosen rate."""
        return {o.run.seed: o for o in self.outcomes if o.run.rate == self.rate and not o.problem}

    @property
    def settings(self) -> Settings:
        return next(o for o in self.outcomes if o.run.rate == self.rate).job.experiment.settings

    def keys(self, probe: str) -> list[Key]:
        return list(dict.fromkeys(key for outcome in self.seeds.values() for key in outcome.rows if key[0] == probe))

    def row(self, key: Key) -> Row | None:
        return next((outcome.rows[key] for outcome in self.seeds.values() if key in outcome.rows), None)

    def points(self, key: Key) -> dict[int, float]:
        values = {seed: outcome.rows[key].value for seed, outcome in self.seeds.items() if key in outcome.rows}
        return {seed: value for seed, value in values.items() if value is not None}

    def mean(self, key: Key) -> float | None:
        return mean(points.values()) if (points := self.points(key)) else None

    def loss_key(self, times: int, variant: str = "plain") -> Key:
        return "length", variant, times * self.settings.block_size

    def curve(self, probe: str, variant: str, label: str = "", style: int | None = None) -> Curve:
        """The mean over seeds, in a band from the lowest seed to the highest."""
        found = {key[2]: list(self.points(key).values()) for key in self.keys(probe) if key[1] == variant}
        points = [(x, mean(values), min(values), max(values)) for x, values in found.items() if values]
        return Curve(label or self.name, self.style if style is None else style, points)

    def holds_to(self) -> int | None:
        """The longest length up to which the mean loss stays within TOLERANCE of that at the training length."""
        base, held = self.mean(self.loss_key(1)), None
        for key in sorted(key for key in self.keys("length") if key[1] == "plain" and key >= self.loss_key(1)):
            if base is None or (loss := self.mean(key)) is None or loss > base + TOLERANCE:
                break
            held = key[2]
        return held

    def recall_inside(self) -> float | None:
        """The best at any distance inside the training length."""
        keys = [key for key in self.keys("recall") if key[1] == "plain" and key[2] < self.settings.block_size]
        return max((value for key in keys if (value := self.mean(key)) is not None), default=None)

    def recalls_to(self, variant: str = "plain") -> int | None:
        """The longest distance up to which every seed recalls."""
        keys = sorted(key for key in self.keys("recall") if key[1] == variant)
        held = list(takewhile(lambda key: min(self.points(key).values(), default=0) >= ENOUGH, keys))
        return held[-1][2] if held else None

    @property
    def task(self) -> tuple[str, str]:
        """Losses compare only within one."""
        return self.settings.objective, self.settings.data


def collect(study: Study, plan: Plan) -> list[Arm]:
    outcomes = [read_outcome(run, plan.jobs[run.folder]) for run in study.runs]
    return [Arm(name, i, [o for o in outcomes if o.run.arm == name]) for i, name in enumerate(study.arms)]


def baseline_of(arm: Arm, arms: list[Arm], baseline: Arm) -> Arm:
    """The study's baseline, or for another objective or text the first arm that shares it."""
    return next(other for other in (baseline, *arms) if other.task == arm.task)


def paired(arm: Arm, key: Key, other: Arm, other_key: Key) -> Interval | None:
    """arm - other over the seeds that both have; None where there are none, or they did not score the same thing."""
    mine, theirs, a, b = arm.points(key), other.points(other_key), arm.row(key), other.row(other_key)
    if not (a and b and mine.keys() & theirs.keys()) or a.targets != b.targets or arm.task != other.task:
        return None
    return mean_interval([mine[seed] - theirs[seed] for seed in mine if seed in theirs])


def verdict(difference: Interval) -> str:
    estimate, low, high = difference
    if low is None or high is None:
        return "one seed, no interval"
    return "no clear difference" if low <= 0 <= high else "higher" if estimate > 0 else "lower"


def as_csv(arms: list[Arm]) -> str:
    """Runs at a rate that was not chosen carry that rate in the arm's name."""
    records = []
    for arm in arms:
        for outcome in arm.outcomes:
            name = arm.name + f" learning_rate={outcome.run.rate}" * (outcome.run.rate != arm.rate)
            flags = [Row("run", "", 0, note=note) for note in (outcome.problem, outcome.job.stale) if note]
            records += [
                {"arm": name, "seed": outcome.run.seed} | asdict(row) for row in (*flags, *outcome.rows.values())
            ]
    return to_csv(records)
