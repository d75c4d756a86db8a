"""A study's answer in tables and in words, all computed from its numbers."""

from collections.abc import Callable, Iterator
from statistics import mean, median

from lab.probes.recall import ENOUGH
from lab.stats import Interval
from lab.study.results import TOLERANCE, Arm, Key, baseline_of, paired, verdict

SHUFFLE: Key = ("order", "shuffle", 1)
Table = list[list[str]]


def figure(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None else f"{round(value, digits) + 0:.{digits}f}"


def signed(difference: Interval) -> str:
    estimate, low, high = (None if x is None else f"{round(x, 3) + 0:+.3f}" for x in difference)
    return f"{estimate}" + (f" [{low}, {high}]" if low else "")


def measures(arms: list[Arm]) -> dict[str, Callable[[Arm], Key]]:
    """What arms are compared on, where any has it."""
    found: dict[str, Callable[[Arm], Key]] = {
        "loss at 1x": lambda arm: arm.loss_key(1),
        "loss at 4x": lambda arm: arm.loss_key(4),
        "loss at 16x": lambda arm: arm.loss_key(16),
    }
    longest = max((key[2] for arm in arms for key in arm.keys("length")), default=0)
    if not any(key(arm)[2] == longest for key in found.values() for arm in arms):  # the user's own --lengths
        found[f"loss at {longest}"] = lambda arm: ("length", "plain", longest)
    found["cost of shuffling"] = lambda arm: SHUFFLE
    if any((arm.recall_inside() or 0) >= ENOUGH for arm in arms):
        found["recall at 2x"] = lambda arm: ("recall", "plain", 2 * arm.settings.block_size)
    if len({arm.outcomes[0].job.experiment.corpus.fingerprint for arm in arms}) > 1:  # nats do not compare then
        found["validation bits/byte"] = lambda arm: ("validation", "bpb", 0)
    return {name: key for name, key in found.items() if any(arm.points(key(arm)) for arm in arms)}


def far_measure(arms: list[Arm]) -> tuple[str, Callable[[Arm], Key]]:
    """What stands for "past the training length": recall on the synthetic task, or else the loss, at 4x if run."""
    if all(arm.settings.data == "recall" and arm.keys("recall") for arm in arms):
        return "recall at 2x", lambda arm: ("recall", "plain", 2 * arm.settings.block_size)
    far = [(name, key) for name, key in measures(arms).items() if name.startswith("loss") and name != "loss at 1x"]
    return far[0] if far else ("loss at 4x", lambda arm: arm.loss_key(4))


def headline(arms: list[Arm], parameters: dict[str, int]) -> Table:
    columns, names = measures(arms), ["holds to", "crop, longest", "recall inside", "recalls to"]
    rows = [["arm", "seeds", *columns, *names, "parameters", "tokens/s"]]
    for arm in arms:
        crop = max((key for key in arm.keys("length") if key[1] == "crop"), default=None)
        speeds = [m["tokens_per_sec"] for o in arm.seeds.values() for m in o.metrics if "tokens_per_sec" in m]
        rows.append(
            [
                arm.name + " (stale)" * any(o.job.stale for o in arm.outcomes),
                f"{len(arm.seeds)}/{len({o.run.seed for o in arm.outcomes})}",
                *(figure(arm.mean(key(arm))) for key in columns.values()),
                str(arm.holds_to() or "n/a"),
                figure(crop and arm.mean(crop)),
                figure(arm.recall_inside(), 2),
                str(arm.recalls_to() or "n/a"),
                f"{parameters[arm.name]:,}" if arm.name in parameters else "n/a",
                f"{median(speeds):,.0f}" if speeds else "n/a",
            ]
        )
    return rows


def comparison(arms: list[Arm], baseline: Arm, key: Callable[[Arm], Key]) -> Table:
    rows, tasks = [["arm", "mean", "less baseline [95%]", "verdict", "by seed"]], [arm.task for arm in arms]
    for arm in sorted(arms, key=lambda arm: tasks.index(arm.task)):
        points, row, base = arm.points(key(arm)), arm.row(key(arm)), baseline_of(arm, arms, baseline)
        difference = paired(arm, key(arm), base, key(base))
        if not points:
            words = ["", row.note if row else "no result"]
        elif arm is base:
            words = ["", "baseline"]
        else:
            words = [signed(difference), verdict(difference)] if difference else ["", "not comparable"]
        rows.append([arm.name, figure(arm.mean(key(arm))), *words, ", ".join(map(figure, points.values()))])
    return rows


def tuning_table(arms: list[Arm]) -> Table:
    rates = sorted({rate for arm in arms for rate in arm.tuning})
    rows = [["arm", *map(str, rates), "chosen"]]
    for arm in arms:
        cells = [figure(arm.tuning[rate]).replace("n/a", "failed") if rate in arm.tuning else "" for rate in rates]
        rows.append([arm.name, *cells, f"{arm.rate}" + " (at the edge)" * arm.at_edge])
    return rows


def problems(arms: list[Arm]) -> Iterator[str]:
    for arm in arms:
        for outcome in arm.outcomes:
            run = f"{arm.name}, seed {outcome.run.seed}" + f", rate {outcome.run.rate}" * bool(arm.tuning)
            yield from (f"{run}: {note}" for note in (outcome.problem, outcome.job.stale) if note)
        if arm.at_edge:
            yield f"{arm.name}: its best learning rate, {arm.rate}, is at the edge of the list. Try rates beyond it."


def against_baseline(arms: list[Arm], baseline: Arm, name: str, key: Callable[[Arm], Key]) -> Iterator[str]:
    groups: dict[str, dict[str, list[str]]] = {}  # baseline -> verdict -> arms
    for arm in arms:
        base = baseline_of(arm, arms, baseline)
        if arm is not base and (d := paired(arm, key(arm), base, key(base))):
            names = groups.setdefault(base.name, {}).setdefault(verdict(d), [])
            names.append(f"{arm.name} ({round(d[0], 3) + 0:+.3f})")
    for other, verdicts in groups.items():
        parts = "; ".join(f"{kind} for {', '.join(names)}" for kind, names in sorted(verdicts.items()))
        yield f"{name.capitalize()}, against {other}: {parts}."


def findings(arms: list[Arm], baseline: Arm) -> Iterator[str]:
    yield from against_baseline(arms, baseline, "loss at the training length", lambda arm: arm.loss_key(1))
    yield from against_baseline(arms, baseline, *far_measure(arms))
    held = {arm.name: length / arm.settings.block_size for arm in arms if (length := arm.holds_to())}
    tried = max((key[2] / arm.settings.block_size for arm in arms for key in arm.keys("length")), default=0)
    if tried > 1:
        groups = {
            times: ", ".join(name for name in held if held[name] == times) for times in sorted(held.values())[::-1]
        }
        parts = "; ".join(f"{times:.4g}x for {names}" for times, names in groups.items())
        yield f"Of lengths up to {tried:.4g}x, the loss stays within {TOLERANCE} nats to: {parts}."

    unable = [arm.name for arm in arms if (inside := arm.recall_inside()) is not None and inside < ENOUGH]
    reaching = [f"{distance} for {arm.name}" for arm in arms if (distance := arm.recalls_to())]
    if unable:
        who = "No arm can" if len(unable) == len(arms) else f"{', '.join(unable)} cannot"
        yield (
            f"{who} recall a span even inside the training length. For such a model a flat loss shows only that far "
            "context does no harm, which crop achieves by throwing it away."
        )
    if reaching:
        yield f"Recall is {ENOUGH} or above in every seed up to a distance of {'; '.join(reaching)}."
    for task in dict.fromkeys(arm.task for arm in arms):
        costs = sorted((cost, arm.name) for arm in arms if arm.task == task and (cost := arm.mean(SHUFFLE)) is not None)
        if len(costs) > 1:
            least, most = (f"{figure(cost, 2)} ({name})" for cost, name in (costs[0], costs[-1]))
            yield f"In nats a token, shuffling all but the nearest word costs from {least} to {most}."


def caveats(arms: list[Arm], parameters: dict[str, int], tuned: bool) -> list[str]:
    tokens = max(arm.settings.max_iters * arm.settings.step_sequences * arm.settings.block_size for arm in arms)
    seeds = round(mean(len({o.run.seed for o in arm.outcomes}) for arm in arms))
    size = f"at most {max(parameters.values(), default=0):,} parameters, trained on at most {tokens:,} tokens"
    return [
        f"These models have {size}. A short run partly ranks how fast an encoding is learnt, and gaps tend to shrink "
        "with training. It can show which encodings break past their training length, but not which is best at scale.",
        f"Intervals between arms are t intervals over {seeds} paired seeds on one fixed set of targets, with no "
        "correction for the number of comparisons. An interval that holds zero does not show that two arms are equal."
        if seeds > 1
        else "One seed gives no interval, so any difference here may be chance.",
        "A model that ignores its context is flat at every length. Only recall shows that far context is used.",
        "Each arm's learning rate was chosen on one half of the held-out text, and the probes read the other half."
        if tuned
        else "This study tried one learning rate for each arm, and a rate may suit some arms better than others.",
        "Speed was measured while other runs shared the machine. Use bench.py to compare speeds.",
    ]
