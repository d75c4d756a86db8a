"""A study's answer in words, all computed from its numbers."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean

from lab.probes.recall import ENOUGH
from lab.study.results import TOLERANCE, Arm, baseline_of, by_targets, paired
from lab.study.tables import SHUFFLE, Measure, direction, far_measure, loss_at, number


def findings(arms: list[Arm], baseline: Arm) -> Iterator[str]:
    yield from other_targets(arms)
    yield from verdicts(arms)
    yield from against_baseline(arms, baseline, "loss at the training length", loss_at(1))
    yield from against_baseline(arms, baseline, *far_measure(arms))
    yield from lengths_held(arms)
    yield from recall_reached(arms)
    yield from shuffling_costs(arms)
    yield from scaffolds(arms)


def other_targets(arms: list[Arm]) -> Iterator[str]:
    groups = by_targets(arms, "length")
    if len(groups) > 1:
        names = "; ".join(", ".join(arm.name for arm in group) for group in groups)
        yield f"The arms scored different targets, so their losses compare only within each of these groups: {names}."


def verdicts(arms: list[Arm]) -> Iterator[str]:
    for arm in arms:
        if arm.finished and arm.verdict():
            yield f"{arm.name} {arm.verdict()}."


def scaffolds(arms: list[Arm]) -> Iterator[str]:
    for share in sorted({arm.settings.scaffold for arm in arms} - {0}):
        names = [arm.name for arm in arms if arm.settings.scaffold == share]
        who = "Every arm" if len(names) == len(arms) else ", ".join(names)
        yield f"{who} had a scaffold for copying in the first {share:.0%} of its updates, and none when it was scored."


def against_baseline(arms: list[Arm], baseline: Arm, name: str, key: Measure) -> Iterator[str]:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # baseline -> direction -> arms
    for arm in arms:
        other = baseline_of(arm, arms, baseline)
        difference = paired(arm, key(arm), other, key(other))
        if difference and arm is not other:
            groups[other.name][direction(difference)].append(f"{arm.name} ({difference[0]:+z.3f})")
    for other_name, by_direction in groups.items():
        parts = "; ".join(f"{way} for {', '.join(names)}" for way, names in sorted(by_direction.items()))
        yield f"{name.capitalize()}, against {other_name}: {parts}."


def lengths_held(arms: list[Arm]) -> Iterator[str]:
    tried = max((x / arm.settings.block_size for arm in arms for x in arm.select("length")["x"]), default=0)
    if tried <= 1:
        return
    groups = defaultdict(list)
    for arm in arms:
        if length := arm.holds_to():
            groups[length / arm.settings.block_size].append(arm.name)
    parts = "; ".join(f"{times:.4g}x for {', '.join(groups[times])}" for times in sorted(groups, reverse=True))
    yield f"Of lengths up to {tried:.4g}x, the loss stays within {TOLERANCE} nats to: {parts}."


def recall_reached(arms: list[Arm]) -> Iterator[str]:
    unable = [arm.name for arm in arms if arm.recall_inside() < ENOUGH]
    if unable:
        who = "No arm can" if len(unable) == len(arms) else f"{', '.join(unable)} cannot"
        yield (
            f"{who} recall a span even inside the training length. For such a model a flat loss shows only that far "
            "context does no harm, which crop achieves by throwing it away."
        )
    reaching = [f"{arm.recalls_to()} for {arm.name}" for arm in arms if arm.recalls_to()]
    if reaching:
        yield f"Recall is {ENOUGH} or above in every seed up to a distance of {'; '.join(reaching)}."


def shuffling_costs(arms: list[Arm]) -> Iterator[str]:
    by_task = defaultdict(list)
    for arm in arms:
        cost = arm.mean(SHUFFLE)
        if not math.isnan(cost):
            by_task[arm.task, arm.targets("order")].append((cost, arm.name))
    for costs in by_task.values():
        if len(costs) > 1:
            least, most = (f"{number(cost, 2)} ({name})" for cost, name in (min(costs), max(costs)))
            yield f"In nats a token, shuffling all but the nearest word costs from {least} to {most}."


def problems(arms: list[Arm]) -> Iterator[str]:
    for arm in arms:
        for outcome in arm.outcomes:
            run = f"{arm.name}, seed {outcome.run.seed}"
            if arm.tuning:
                run += f", learning rate {outcome.run.learning_rate}"
            for flag in outcome.flags:
                yield f"{run}: {flag}"
        if arm.at_edge:
            best = f"its best learning rate, {arm.learning_rate}"
            yield f"{arm.name}: {best}, is at the edge of the list. Try values beyond it."


def caveats(arms: list[Arm], parameters: dict[str, int], tuned: bool) -> Iterator[str]:
    tokens = max(arm.settings.max_iters * arm.settings.step_tokens for arm in arms)
    yield (
        f"These models have at most {max(parameters.values(), default=0):,} parameters, trained on at most {tokens:,} "
        "tokens. A short run partly ranks how fast an encoding is learnt, and gaps tend to shrink with training. "
        "It can show which encodings break past their training length, but not which is best at scale."
    )
    seeds = round(mean(len(arm.chosen) for arm in arms))
    if seeds > 1:
        yield (
            f"Intervals between arms are t intervals over {seeds} paired seeds on one fixed set of targets, with no "
            "correction for the number of comparisons. An interval that holds zero does not show that two arms are "
            "equal."
        )
    else:
        yield "One seed gives no interval, so any difference here may be chance."
    yield "A model that ignores its context is flat at every length. Only recall and hits show a use of far context."
    if tuned:
        yield "Each arm's learning rate was chosen on one half of the held-out text, and the probes read the other."
    else:
        yield "This study tried one learning rate for each arm, and it may suit some arms better than others."
    yield "Speed was measured while other runs shared the machine. Use bench.py to compare speeds."
