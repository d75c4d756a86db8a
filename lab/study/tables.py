"""What the arms of a study are compared on, and the tables that compare them."""

import math

from lab.probes.headline import SHUFFLE, perplexity
from lab.probes.recall import ENOUGH
from lab.probes.rows import TITLES, Key
from lab.probes.stats import Interval
from lab.probes.tables import signed
from lab.study.grid import in_words
from lab.study.results import Arm, Measure, baseline_of, is_clear, paired
from lab.study.sweeps import Sweep, ranking

Table = list[list[str]]


def loss_at(times: int) -> Measure:
    return lambda arm: arm.loss_key(times)


def recall_at_2x(arm: Arm) -> Key:
    return "recall", "plain", 2 * arm.settings.block_size


def measures(arms: list[Arm]) -> dict[str, Measure]:
    """Those that any arm has."""
    found = {f"loss at {times}x": loss_at(times) for times in (1, 4, 16)}
    longest = max((x for arm in arms for x in arm.select("length")["x"]), default=0)
    covered = {times * arm.settings.block_size for arm in arms for times in (1, 4, 16)}
    if longest not in covered:  # the user's own --lengths
        found[f"loss at {longest}"] = lambda arm: ("length", "plain", longest)
    found["Δ loss when shuffled"] = lambda arm: SHUFFLE
    if any(arm.recall_inside() >= ENOUGH for arm in arms):
        found["recall at 2x"] = recall_at_2x
    found["gain on bigrams 2x to 4x back"] = lambda arm: ("hits", "plain", 4 * arm.settings.block_size)
    tokenizations = {arm.outcomes[0].job.experiment.corpus.fingerprint for arm in arms}
    if len(tokenizations) > 1:  # nats do not compare then
        found["validation bits/byte"] = lambda arm: ("validation", "bpb", 0)
    return {name: key for name, key in found.items() if any(len(arm.by_seed(key(arm))) for arm in arms)}


def far_measure(arms: list[Arm]) -> tuple[str, Measure]:
    """What stands for "past the training length": recall on the synthetic task, or else the loss, at 4x if run."""
    if all(arm.settings.data == "recall" and len(arm.select("recall")) for arm in arms):
        return "recall at 2x", recall_at_2x
    for name, key in measures(arms).items():
        if name.startswith("loss") and name != "loss at 1x":
            return name, key
    return "loss at 4x", loss_at(4)


def ranked_measures(arms: list[Arm]) -> dict[str, Measure]:
    """What encodings are ranked by: one measure at the training length, and one past it."""
    far_name, far_key = far_measure(arms)
    return {"loss at 1x": loss_at(1), far_name: far_key}


def capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


def number(value: float, digits: int = 3) -> str:
    return "n/a" if math.isnan(value) else f"{value:z.{digits}f}"


def direction(difference: Interval) -> str:
    estimate, low, high = difference
    if low is None or high is None:
        return "one seed, no interval"
    if not is_clear(difference):
        return "no clear difference"
    return "higher" if estimate > 0 else "lower"


def headline(arms: list[Arm]) -> Table:
    columns = measures(arms)
    rows = []
    for arm in arms:
        is_stale = any(outcome.job.stale for outcome in arm.outcomes)
        cells = {
            "arm": f"{arm.label} (stale)" if is_stale else arm.label,
            "seeds": f"{len(arm.finished)}/{len(arm.chosen)}",
            "perplexity at 1x": number(perplexity(arm.mean(arm.loss_key(1))), 2),
            **{name: number(arm.mean(key(arm))) for name, key in columns.items()},
        }
        rows.append(list(cells.values()))
    return [list(cells), *rows]


def details(arms: list[Arm], parameters: dict[str, int]) -> Table:
    rows = []
    for arm in arms:
        cropped = arm.by_x("length", "crop")
        cells = {
            "arm": arm.label,
            "max stable context": str(arm.holds_to() or "n/a"),
            "loss with truncation": number(cropped.iloc[-1]) if len(cropped) else "n/a",
            "recall within 1x": number(arm.recall_inside(), 2),
            "max recall distance": str(arm.recalls_to() or "n/a"),
            "parameters": f"{parameters[arm.name]:,}" if arm.name in parameters else "n/a",
            "tokens/s": f"{arm.metrics['tokens_per_sec'].median():,.0f}" if "tokens_per_sec" in arm.metrics else "n/a",
        }
        rows.append(list(cells.values()))
    return [list(cells), *rows]


def comparison(arms: list[Arm], key: Measure) -> Table:
    """Each arm follows the others that share its baseline."""
    rows = [["arm", "mean", "Δ vs baseline [95% CI]", "verdict", "by seed"]]
    groups = [(arm.level, arm.task) for arm in arms]
    for arm in sorted(arms, key=lambda arm: groups.index((arm.level, arm.task))):
        values = arm.by_seed(key(arm))
        other = baseline_of(arm, arms)
        difference = paired(arm, key(arm), other, key(other))
        if values.empty:
            words = ["", next(iter(arm.select(*key(arm))["note"]), "no result")]
        elif arm is other:
            words = ["", "baseline"]
        elif difference is None:
            words = ["", "not comparable"]
        else:
            words = [signed(difference), direction(difference)]
        rows.append([arm.label, number(values.mean()), *words, ", ".join(map(number, values))])
    return rows


def sweep_table(sweep: Sweep, key: Measure) -> Table:
    """The means, each with its rank among those of its column."""
    rankings = {value: ranking(sweep, value, key) for value in sweep.values}
    rows = [["arm", *(in_words({sweep.axis: value}) for value in sweep.values)]]
    for line in sweep.lines:
        cells = []
        for value, ranked in rankings.items():
            arm = line.arms.get(value)
            mean = number(arm.mean(key(arm))) if arm else ""
            has_rank = line.label in ranked and len(ranked) > 1
            cells.append(f"{mean} ({ranked.index(line.label) + 1})" if has_rank else mean)
        rows.append([line.label, *cells])
    return rows


def crop_table(arms: list[Arm]) -> Table:
    """The loss under a long context minus that under crop, which is the loss at 1x."""
    rows = [["arm", *(f"Δ vs truncation at {times}x" for times in (2, 4, 8, 16))]]
    for arm in arms:
        differences = [paired(arm, arm.loss_key(times), arm, arm.loss_key(1)) for times in (2, 4, 8, 16)]
        rows.append([arm.label, *(signed(difference) if difference else "n/a" for difference in differences)])
    return rows


def by_x_table(arms: list[Arm], probe: str) -> Table:
    xs = sorted({x for arm in arms for x in arm.by_x(probe).index})
    body = [[arm.label, *map(number, arm.by_x(probe).reindex(xs))] for arm in arms]
    return [[f"{TITLES[probe][1]}:", *map(str, xs)], *body]


def tuning_table(arms: list[Arm]) -> Table:
    learning_rates = sorted({learning_rate for arm in arms for learning_rate in arm.tuning})
    rows = [["arm", *map(str, learning_rates), "chosen"]]
    for arm in arms:
        losses = {key: "failed" if math.isinf(loss) else number(loss) for key, loss in arm.tuning.items()}
        chosen = f"{arm.learning_rate} (at the edge)" if arm.at_edge else str(arm.learning_rate)
        rows.append([arm.label, *(losses.get(learning_rate, "") for learning_rate in learning_rates), chosen])
    return rows


def extension_table(arms: list[Arm], key: Measure) -> Table:
    methods = list(dict.fromkeys(method for arm in arms for method in arm.select("length")["variant"]))
    rows = [["arm", *methods]]
    for arm in arms:
        probe, _, x = key(arm)
        rows.append([arm.label, *(number(arm.mean((probe, method, x))) for method in methods)])
    return rows
