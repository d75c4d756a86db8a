"""A study's findings in detail, its problems and its limits, all computed from its numbers."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import mean

from lab.probes.recall import ENOUGH
from lab.study.results import TOLERANCE, Arm, Measure, baseline_of, by_targets, paired
from lab.study.sweeps import Sweep, ranking, reversals
from lab.study.tables import capitalized, direction, ranked_measures


def findings(arms: list[Arm]) -> Iterator[str]:
    yield from other_targets(arms)
    for name, key in ranked_measures(arms).items():
        yield from against_baseline(arms, name, key)
    yield from lengths_held(arms)
    yield from recall_reached(arms)
    yield from scaffolds(arms)


def names(arms: list[Arm]) -> str:
    """Labels may hold commas."""
    separator = "; " if any("," in arm.label for arm in arms) else ", "
    return separator.join(arm.label for arm in arms)


def other_targets(arms: list[Arm]) -> Iterator[str]:
    by_hash: dict[str, list[Arm]] = defaultdict(list)
    for group in by_targets(arms, "length"):
        by_hash[group[0].targets("length")] += group
    if len(by_hash) > 1:
        groups = " and ".join(f"[{names(group)}]" for group in by_hash.values())
        yield f"The arms scored different targets, so their losses compare only within each of these groups: {groups}."


def verdicts(arms: list[Arm]) -> Iterator[str]:
    for arm in arms:
        if arm.finished and arm.verdict():
            yield f"{arm.label} {arm.verdict()}."


def ranking_changes(sweep: Sweep, key: Measure) -> Iterator[str]:
    found = list(reversals(sweep, key))
    for words, is_clear in found:
        if is_clear:
            yield f"{words}. On both sides, the 95% interval of their difference excludes zero."
        else:
            yield f"{words}, which may be chance."
    if not found and all(len(ranking(sweep, value, key)) > 1 for value in sweep.values):
        yield "The ranking is the same at every value."


def scaffolds(arms: list[Arm]) -> Iterator[str]:
    for share in sorted({arm.settings.scaffold for arm in arms} - {0}):
        helped = [arm for arm in arms if arm.settings.scaffold == share]
        who = "Every arm" if len(helped) == len(arms) else names(helped)
        yield f"{who} had a scaffold for copying in the first {share:.0%} of its updates, and none when it was scored."


def against_baseline(arms: list[Arm], name: str, key: Measure) -> Iterator[str]:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # heading -> direction -> arms
    for arm in arms:
        other = baseline_of(arm, arms)
        difference = paired(arm, key(arm), other, key(other))
        if difference and arm is not other:
            where = f" with {arm.level}" if arm.level else ""
            heading = f"{capitalized(name)}{where}, Δ vs {other.short_label}"
            groups[heading][direction(difference)].append(f"{arm.short_label} ({difference[0]:+z.3f})")
    for heading, by_direction in groups.items():
        parts = "; ".join(f"{way} for {', '.join(labels)}" for way, labels in sorted(by_direction.items()))
        yield f"{heading}: {parts}."


def lengths_held(arms: list[Arm]) -> Iterator[str]:
    tried = max((x / arm.settings.block_size for arm in arms for x in arm.select("length")["x"]), default=0)
    if tried <= 1:
        return
    groups = defaultdict(list)
    for arm in arms:
        if length := arm.holds_to():
            groups[length / arm.settings.block_size].append(arm)
    for times, group in sorted(groups.items(), reverse=True):
        who = "every arm" if len(group) == len(arms) else names(group)
        limit = f"{times:.4g}x, the longest context tried," if times == tried else f"{times:.4g}x"
        yield f"The loss stays within {TOLERANCE} nats of that at 1x up to {limit} for {who}."


def recall_reached(arms: list[Arm]) -> Iterator[str]:
    unable = [arm for arm in arms if arm.recall_inside() < ENOUGH]
    if unable:
        who = "No arm can" if len(unable) == len(arms) else f"{names(unable)} cannot"
        yield (
            f"{who} recall a span even inside the training length. For such a model a flat loss shows only that far "
            "context does no harm, which truncation achieves by throwing it away."
        )
    reaching = [f"{arm.recalls_to()} for {arm.label}" for arm in arms if arm.recalls_to()]
    if reaching:
        yield f"Recall is {ENOUGH} or above in every seed up to a distance of {'; '.join(reaching)}."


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
