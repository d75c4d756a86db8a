"""A study's results, arm by arm and seed by seed, and the comparisons between arms."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import pandas as pd

from data.errors import UserError
from lab import checkpoint
from lab.probes.plots import Curve, Point
from lab.probes.recall import ENOUGH
from lab.probes.rows import Key, Row
from lab.probes.stats import Interval, mean_interval
from lab.probes.store import to_csv
from lab.probes.verdict import judge
from lab.settings import Settings
from lab.study.grid import Run, Study
from lab.study.job import Job, stored_record
from lab.study.plan import Plan
from lab.training.folder import read_metrics

TOLERANCE = 0.05  # nats: a length holds while its loss stays within this of that at the training length


@dataclass
class Outcome:
    run: Run
    job: Job
    rows: list[Row]  # none where there is a problem
    metrics: list[dict[str, Any]]
    problem: str = ""
    damage: str = ""  # a lost file, which leaves its results standing

    @property
    def flags(self) -> list[str]:
        return [flag for flag in (self.problem, self.job.stale, self.damage) if flag]


def read_outcome(run: Run, job: Job) -> Outcome:
    metrics = read_metrics(run.folder)
    if job.failure or not job.finished:
        return Outcome(run, job, [], metrics, job.failure or "not finished")
    rows = job.rows
    final = metrics[-1] if metrics else {}
    if "val_loss" not in final or final["iter"] < job.experiment.settings.max_iters:
        return Outcome(run, job, rows, metrics, damage="its metrics.jsonl is missing or damaged")
    if final["val_loss"] > math.log(job.experiment.config.vocab_size) + 1:
        problem = f"diverged: its loss of {final['val_loss']:.3g} is far above a uniform guess's"
        return Outcome(run, job, [], metrics, problem)

    corpus = job.experiment.corpus
    limit = job.experiment.settings.eval_tokens
    scored = stored_record(run.folder) if job.stale else None
    fingerprint = scored["data_fingerprint"] if scored else corpus.fingerprint
    is_whole = len(corpus.val) - 1 <= limit and fingerprint == corpus.fingerprint
    targets = "all" if is_whole else f"{fingerprint[:12]}-{limit}"
    rows.append(Row("validation", "loss", 0, final["val_loss"], targets=targets))
    rows.append(Row("validation", "bpb", 0, final["val_bpb"], unit="bits/byte", targets=targets))
    return Outcome(run, job, rows, metrics, damage=checkpoint_damage(run))


def checkpoint_damage(run: Run) -> str:
    try:
        checkpoint.check_file(run.folder / "ckpt.pt")
    except UserError:
        return "its ckpt.pt is missing or damaged. Delete the run's folder to train it again"
    return ""


def as_frame(outcomes: list[Outcome]) -> pd.DataFrame:
    """Their rows, each with its run's seed and learning rate. A missing value is NaN."""
    records = [
        {"seed": outcome.run.seed, "learning_rate": outcome.run.learning_rate, **asdict(row)}
        for outcome in outcomes
        for row in outcome.rows
    ]
    columns = ["seed", "learning_rate", *(item.name for item in fields(Row))]
    return pd.DataFrame(records, columns=columns).astype({"value": float})


def band(frame: pd.DataFrame, x: str, y: str) -> list[Point]:
    """At each x, the mean over seeds, in a band from the lowest seed to the highest."""
    summary = frame.dropna(subset=y).groupby(x)[y].agg(["mean", "min", "max"])
    return [Point(*values) for values in summary.itertuples()]


@dataclass
class Arm:
    name: str
    style: int
    outcomes: list[Outcome]  # at every learning rate

    @cached_property
    def tuning(self) -> dict[float, float]:
        """The mean loss at each learning rate, if there are several. It is infinite where a seed failed."""
        runs = pd.Series([outcome.run.learning_rate for outcome in self.outcomes]).value_counts().sort_index()
        if len(runs) == 1:
            return {}
        losses = as_frame(self.outcomes).query("probe == 'tuning'").groupby("learning_rate")["value"]
        is_complete = losses.count().reindex(runs.index) == runs
        return losses.mean().reindex(runs.index).where(is_complete, math.inf).to_dict()

    @cached_property
    def learning_rate(self) -> float:
        return min(self.tuning, key=self.tuning.__getitem__, default=self.outcomes[0].run.learning_rate)

    @property
    def at_edge(self) -> bool:
        return bool(self.tuning) and self.learning_rate in (min(self.tuning), max(self.tuning))

    @cached_property
    def chosen(self) -> list[Outcome]:
        """A run for each seed, at the chosen learning rate."""
        return [outcome for outcome in self.outcomes if outcome.run.learning_rate == self.learning_rate]

    @property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.chosen if not outcome.problem]

    @property
    def settings(self) -> Settings:
        return self.chosen[0].job.experiment.settings

    @property
    def task(self) -> tuple[object, ...]:
        """Losses compare only within one."""
        settings = self.settings
        return (
            settings.objective,
            settings.val_data or settings.data,
            settings.text_key,
            settings.separator,
            settings.join,
        )

    def targets(self, probe: str) -> str:
        """The hash of what it scored."""
        return next(filter(None, self.select(probe)["targets"]), "")

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Seeds that scored other targets are never averaged. Those of a run that is not stale count."""
        rows = as_frame(sorted(self.finished, key=lambda outcome: bool(outcome.job.stale)))
        usual_targets = rows.groupby(["probe", "variant", "x"])["targets"].transform("first")
        return rows[rows["targets"] == usual_targets].sort_values("seed", kind="stable")

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return pd.DataFrame([line for outcome in self.finished for line in outcome.metrics])

    def select(self, probe: str, variant: str | None = None, x: int | None = None) -> pd.DataFrame:
        wanted = self.rows["probe"] == probe
        if variant is not None:
            wanted &= self.rows["variant"] == variant
        if x is not None:
            wanted &= self.rows["x"] == x
        return self.rows[wanted]

    def by_seed(self, key: Key) -> pd.Series:
        return self.select(*key).set_index("seed")["value"].dropna()

    def by_x(self, probe: str, variant: str = "plain") -> pd.Series:
        """The mean over seeds, in the order of x."""
        return self.select(probe, variant).groupby("x")["value"].mean()

    def mean(self, key: Key) -> float:
        """NaN where there is none."""
        return self.by_seed(key).mean()

    def loss_key(self, times: int) -> Key:
        return "length", "plain", times * self.settings.block_size

    def curve(self, probe: str, variant: str) -> Curve:
        return Curve(self.name, self.style, band(self.select(probe, variant), "x", "value"))

    def holds_to(self) -> int | None:
        """The longest length up to which the mean loss stays within TOLERANCE of that at the training length."""
        losses = self.by_x("length").loc[self.settings.block_size :]
        return last_before_failing(losses <= self.mean(self.loss_key(1)) + TOLERANCE)

    def verdict(self, variant: str = "plain") -> str:
        curves = (self.by_x(probe, variant).to_dict() for probe in ("length", "hits", "recall"))
        return judge(self.settings.block_size, *curves).words

    def recall_inside(self) -> float:
        """The best at any distance inside the training length."""
        return self.by_x("recall").loc[: self.settings.block_size - 1].max()

    def recalls_to(self) -> int | None:
        """The longest distance up to which every seed recalls."""
        return last_before_failing(self.select("recall", "plain").groupby("x")["value"].min() >= ENOUGH)


def last_before_failing(passes: pd.Series) -> int | None:
    unbroken = passes.index[passes.cummin()]
    return int(unbroken[-1]) if len(unbroken) else None


def collect(study: Study, plan: Plan) -> list[Arm]:
    arms = {name: Arm(name, style, []) for style, name in enumerate(study.arms)}
    for run in study.runs:
        arms[run.arm].outcomes.append(read_outcome(run, plan.jobs[run.folder]))
    return list(arms.values())


def by_targets(arms: list[Arm], probe: str) -> list[list[Arm]]:
    """Groups that may share a figure."""
    groups = defaultdict(list)
    for arm in arms:
        if arm.targets(probe):
            groups[arm.targets(probe)].append(arm)
    return list(groups.values())


def baseline_of(arm: Arm, arms: list[Arm], baseline: Arm) -> Arm:
    """The study's baseline, or for another objective or text the first arm that shares it."""
    return next(other for other in (baseline, *arms) if other.task == arm.task)


def paired(arm: Arm, key: Key, other: Arm, other_key: Key) -> Interval | None:
    """arm - other over the seeds that both have; None where there are none, or they did not score the same thing."""
    differences = (arm.by_seed(key) - other.by_seed(other_key)).dropna()
    targets = {*arm.select(*key)["targets"], *other.select(*other_key)["targets"]}
    if differences.empty or len(targets) > 1 or arm.task != other.task:
        return None
    return mean_interval(differences.tolist())


def as_csv(arms: list[Arm]) -> str:
    """Runs at a learning rate that was not chosen carry it in the arm's name."""
    records = []
    for arm in arms:
        for outcome in arm.outcomes:
            name = arm.name
            if outcome.run.learning_rate != arm.learning_rate:
                name += f" learning_rate={outcome.run.learning_rate}"
            flags = [Row("run", "", 0, note=flag) for flag in outcome.flags]
            records += [{"arm": name, "seed": outcome.run.seed} | asdict(row) for row in (*flags, *outcome.rows)]
    return to_csv(records)
