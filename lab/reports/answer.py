"""This module chooses the measures by which a study compares its arms, and writes the report's opening sentences."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from lab.probes.rows import SHUFFLE, USUAL_PROBES, titles
from lab.reports.evidence import difference_cell, finding, label, listed, mean_cell, scored_rows, shared_seeds
from lab.reports.tables import number
from lab.study.results import Arm, Comparison, Measure, differences, mean
from probes import PROBES

LOSS = Measure("length", times=1, name="loss at 1x", meaning="the loss at the training length")
SHUFFLE_COST = Measure(
    *SHUFFLE, name="shuffle cost", meaning="the rise in loss when all but the nearest word of the context are shuffled"
)
RECALL = Measure(
    "recall",
    times=2,
    name="recall at 2x",
    meaning="the score for copying a span that was planted two training lengths back",
)
HITS = Measure(
    "hits",
    times=4,
    name="hits at 4x",
    meaning="the gain over a truncated context on rare bigrams that last occurred two to four training lengths back",
)
OTHER_TOKENS = Measure(
    "hits_other",
    times=4,
    name="other tokens at 4x",
    meaning="the same gain on the tokens that repeat no rare bigram, where a value below zero is a rise in their loss",
)
COPY_GAIN = Measure(
    "validation",
    "copy_gain",
    name="copy gain",
    meaning="the score for copying a span that was planted a quarter of the training length back",
)
VALIDATION = Measure("validation", "loss", name="validation loss", meaning="the final loss on the validation set")
BITS_PER_BYTE = Measure("validation", "bpb", name="validation loss", meaning="the validation loss for each byte")


def far_losses(arms: Sequence[Arm]) -> list[Measure]:
    """Return the measures of the loss at 4x and 16x, and at the longest context if that is neither."""
    found = [
        Measure("length", times=n, name=f"loss at {n}x", meaning=f"the loss at {n} times the training length")
        for n in (4, 16)
    ]
    longest = max((x for arm in arms for x in arm.xs("length")), default=0)
    if {longest / arm.block_size for arm in arms} not in ({1}, {4}, {16}):
        name = f"loss at {longest:,} tokens"
        found.append(Measure("length", x=longest, name=name, meaning=f"the {name} of context"))
    return [measure for measure in found if any(arm.all_rows(measure) for arm in arms)]


def other_curves(arms: Sequence[Arm]) -> list[list[Measure]]:
    """Return a list of measures for each curve of `exact`, of `passkey` and of the user's own probes."""
    keys = [key for arm in arms for rows in arm.seeds.values() for key in rows]
    curves: dict[tuple[str, str], list[Measure]] = defaultdict(list)
    for probe, variant, x in dict.fromkeys(keys):
        if probe in PROBES and probe not in USUAL_PROBES and not variant.startswith("depth"):
            title, x_name = titles(probe)
            place = f"at {x_name} {x:,}" + ("" if variant == "plain" else f", {variant}")
            meaning = f"the {title[0].lower()}{title[1:]} {place}"
            curves[probe, variant].append(Measure(probe, variant, x, name=f"{probe} {place}", meaning=meaning))
    return [sorted(curve) for curve in curves.values()]


def choose_measures(arms: Sequence[Arm]) -> tuple[list[Measure], list[Measure]]:
    """Return all the measures that any arm has, and the three at most with which the report opens."""
    far = far_losses(arms)
    experiments = [arm.jobs[0].experiment for arm in arms]
    # Nats per token compare only under one tokenizer.
    has_one_tokenizer = len({tuple(each.corpus.tokenizer.vocab) for each in experiments}) == 1
    validation = VALIDATION if has_one_tokenizer else BITS_PER_BYTE
    curves = other_curves(arms)
    others = [each for curve in curves for each in (curve[-3:] if curve[0].variant == "plain" else curve[-1:])]
    candidates = (LOSS, *far, SHUFFLE_COST, RECALL, HITS, OTHER_TOKENS, *others, validation)
    measures = [each for each in candidates if scored_rows(arms, each)]
    largest_first = sorted(others, key=lambda each: (each.variant != "plain", -each.x))
    wanted = [LOSS, *far[-1:], *largest_first, HITS, SHUFFLE_COST]
    if all(each.settings.data == "recall" for each in experiments):
        wanted.insert(0, RECALL)
    if not has_one_tokenizer:
        wanted.insert(0, BITS_PER_BYTE)
    return measures, [each for each in wanted if each in measures or each in far][:3]


def opening(arms: Sequence[Arm], baseline: Arm, pairs: Sequence[Comparison], measures: Sequence[Measure]) -> list[str]:
    """Return a sentence for each measure. Where the arms have two or three texts or objectives, return one for each."""
    compared = {pair.arm for pair in pairs if pair.arm.task == pair.reference.task}
    baselines = [arm for arm in arms if arm not in compared]
    if not (measures and compared and 1 < len(baselines) <= 3):
        return [answer(baseline, pairs, measure) for measure in measures] or ["No run has results."]
    by_task = {own: [pair for pair in pairs if pair.arm.task == pair.reference.task == own.task] for own in baselines}
    return [answer(own, own_pairs, measures[0]) for own, own_pairs in by_task.items()]


def answer(baseline: Arm, pairs: Sequence[Comparison], measure: Measure) -> str:
    """Give the baseline's value, and then each other value of each axis under its finding, in one sentence."""
    value = f"not available ({baseline.why_missing(measure)})"
    if rows := scored_rows([baseline], measure):
        value = f"{number(mean(baseline.values(measure)))} {rows[0].unit}".removesuffix(" share")
        if len(rows) < len(baseline.seeds):
            value += f", in the {len(rows)} of {len(baseline.seeds)} seeds that have one,"
    found = differences(pairs, measure)
    by_change = defaultdict(list)  # a change has a pair for each setting of the other axes
    for pair in pairs:
        by_change[label(pair.arm, [pair.axis])].append(pair)

    by_finding = defaultdict(list)
    for change, own in by_change.items():
        findings = Counter(finding(pair, measure, found.get(pair)) for pair in own)
        words = next(iter(findings))
        if len(own) > 1:
            words = listed(f"{each.partition(',')[0]} in {count}" for each, count in findings.items())
            words += f" of {len(own)} settings of the other axes"
            gaps = sorted(found[pair].value for pair in own if pair in found)
            figures = " to ".join(dict.fromkeys(number(gap, "+") for gap in gaps[:1] + gaps[-1:])) or "n/a"
        elif difference := found.get(own[0]):
            figures = difference_cell(difference, shared_seeds(own[0])).removesuffix("*")
            if words == "not clearly different":
                figures += f", where the study could show a gap of {number(difference.smallest_gap)}"
        else:
            arm = own[0].arm
            figures = f"its own is {mean_cell(arm, measure)}" if arm.rows(measure) else arm.why_missing(measure)
        by_finding[words].append(f"{change} ({figures})")
    clauses = "".join(f"; it is {words} for {listed(changes)}" for words, changes in by_finding.items())
    return f"T{measure.meaning[1:]} is {value} for {label(baseline)}{clauses}."
