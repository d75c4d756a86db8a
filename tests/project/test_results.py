"""Every figure in the README and docs/results.md is worked out here from the committed CSV files.

A figure must be in its cell of a table, or in its turn among the figures of its section. The words around it are free.
"""

import math
import re
from dataclasses import replace
from functools import cache

import pandas as pd
import pytest
from scipy.special import stdtrit
from scripts import ROOT

from lab.configs import read_config
from lab.probes.rows import Row, Totals
from lab.probes.statistics import subtract

PAGES = ["README.md", "docs/results.md"]
L = 128  # of the challenge
FOUR = ["t5", "rope", "alibi", "sinusoidal"]
BUDGETS = [300, 1200, 4800]


@cache
def read(name):
    return pd.read_csv(ROOT / "docs/results" / name)


@cache
def rows(study, probe, x, variant="plain"):
    frame = read(f"{study}/results.csv")
    return frame[(frame.probe == probe) & (frame.x == x) & (frame.variant == variant)]


def seeds(study, arm, probe, x, variant="plain"):
    frame = rows(study, probe, x, variant)
    return frame[frame.arm == arm].set_index("seed")["value"]


def mean(values, form=".2f"):
    return "n/a" if values.isna().all() else format(values.mean(), form.replace(".", "z."))


def interval(values):
    if values.isna().all():
        return "n/a"
    margin = stdtrit(len(values) - 1, 0.975) * values.sem()
    low, high = values.mean() - margin, values.mean() + margin
    return f"{values.mean():+z.3f} [{low:+z.3f}, {high:+z.3f}]"


def one_model(study, probe, x, variant="plain", form=".2f"):
    """With its interval over documents."""
    [row] = rows(study, probe, x, variant).itertuples()
    return f"{row.value:{form.replace('.', 'z.')}} ±{row.high - row.value:.2f}"


def published(arm, x=0):
    return read("published.csv").set_index(["arm", "x"])["value"][arm, x]


@cache
def by_document(study, arm, probe, x, variant="plain"):
    """A row for each seed, with its totals."""
    frame = read(f"{study}/totals.csv").query("arm == @arm and probe == @probe and x == @x and variant == @variant")
    found = []
    for line in frame.sort_values("seed").itertuples():
        totals = Totals(list(map(float, line.sums.split())), list(map(int, line.counts.split())))
        value = seeds(study, arm, probe, x, variant)[line.seed]
        assert sum(totals.sums) / sum(totals.counts) == pytest.approx(value, abs=1e-4)
        found.append(Row(probe, variant, x, value, totals=totals))
    assert len(found) >= 3
    return found


def paired(own, others=None, digits=2):
    """With its interval over seeds and documents. Without `others`, the rows are differences already."""
    zeros = [replace(row, value=0, totals=Totals([0] * len(row.totals.sums), row.totals.counts)) for row in own]
    difference = subtract(list(zip(own, others or zeros, strict=True)))
    return f"{difference.value:+z.{digits}f} ±{difference.margin:.{digits}f}"


def over_crop(study, arm, times, variant="plain", digits=2):
    losses = by_document(study, arm, "length", times * L, variant)
    return paired(losses, by_document(study, arm, "length", L), digits)


def hits(study, arm, times=4, variant="plain"):
    return paired(by_document(study, arm, "hits", times * L, variant))


def behind(study, arm, other, times=1, digits=2):
    return paired(*(by_document(study, name, "length", times * L) for name in (arm, other)), digits)


def copy_gains(study, arm):
    gains = seeds(study, arm, "validation", 0, "copy_gain")
    return f"{gains.min():z.2f}–{gains.max():z.2f}"


def budget(arm, updates, x=64):
    return seeds("budget", f"{arm} max_iters={updates}", "length", x)


def spread(updates):
    losses = [budget(arm, updates).mean() for arm in FOUR]
    return f"{max(losses) - min(losses):.2f}"


def order(arm, objective, scramble, probe="length", x=64, variant="plain"):
    return seeds("order", f"{arm} objective={objective} scramble={scramble}", probe, x, variant)


def pythia(probe, x, variant="plain"):
    return rows("pythia", probe, x, variant)["value"].item()


def at_1x(study, arm):
    return mean(seeds(study, arm, "length", L)) if arm == "rope" else behind(study, arm, "rope")


def leaderboard_table():
    study = "leaderboard"
    for arm in read_config(study)["arms"]:
        at_16x = [mean(seeds(study, arm, "length", 16 * L)), over_crop(study, arm, 16)]
        gains = [hits(study, arm), paired(by_document(study, arm, "hits_other", 4 * L))]
        yield [re.sub(" without", "", arm), at_1x(study, arm), *at_16x, *gains, copy_gains(study, arm)]


def bare_table():
    for arm in read_config("bare")["posenc"]:
        yield [arm, at_1x("bare", arm), over_crop("bare", arm, 16), copy_gains("bare", arm)]


def leaderboard_prose():
    yield from (behind("leaderboard", f"far without {part}", "far", 16) for part in ("harmonic", "shift"))


def prose_table():
    def bits(arm):
        return seeds("prose", arm, "validation", 0, "bpb")

    control = "far, prose alone"
    for arm in read_config("study_prose")["arms"]:
        per_byte = mean(bits(arm), ".3f") if arm == control else interval(bits(arm) - bits(control))
        gains = [over_crop("prose", arm, 16, digits=3), hits("prose", arm), hits("prose", arm, 16)]
        others = paired(by_document("prose", arm, "hits_other", 4 * L), digits=3)
        yield [arm.partition(",")[0], per_byte, *gains, others, copy_gains("prose", arm)]


def methods_table():
    for method in ["plain", *read_config("extensions")["extend"]]:
        yield [method, over_crop("extensions", "rope", 4, method), hits("extensions", "rope", 4, method)]


def train_short_table():
    def losses(arm, times):
        return by_document("short", arm, "length", times * L)

    for arm, own in read_config("train_short")["arms"].items():
        means = [mean(seeds("short", arm, "length", times * L), ".3f") for times in (1, 4)]
        logn = "" if "block_size" in own else mean(seeds("short", arm, "length", 4 * L, "logn"), ".3f")
        from_yarn = "" if arm == "YaRN at 4x" else paired(losses(arm, 4), losses("YaRN at 4x", 4))
        name = own["posenc"] if "max_iters" in own else ""
        yield [name, *means, logn, from_yarn, paired(losses(arm, 4), losses(arm, 1))]


def budget_table():
    for arm in [*FOUR, "none"]:
        from_rope = [budget(arm, updates) - budget("rope", updates) for updates in BUDGETS]
        cells = [mean(budget("rope", updates), ".3f") for updates in BUDGETS]
        if arm != "rope":
            cells = list(map(interval, from_rope))
        rises = [mean(budget(arm, updates, 256) - budget(arm, updates), "+.2f") for updates in (300, 4800)]
        yield [arm, *cells, *rises]


def nope_table():
    def loss(arm, encoding):
        return seeds("nope", f"{arm} {encoding}", "validation", 0, "loss")

    usual = loss("base", "none") - loss("base", "rope")
    for arm, own in read_config("study_nope")["arms"].items():
        rope, none = (loss(arm, encoding) for encoding in own.get("posenc", ["rope", "none"]))
        change = none - rope - usual
        explained = [interval(change), mean(-change / usual.mean(), ".0%")] if own else ["", ""]
        name = "canon" if "posenc" in own else " ".join(f"{key}={value}".lower() for key, value in own.items())
        yield [name, mean(rope, ".3f"), interval(none - rope), *explained]


def order_table():
    for objective, name in (("causal", "causal"), ("mlm", "masked")):
        for arm in ("rope", "none"):
            real, scrambled = (order(arm, objective, scramble) for scramble in ("none", "words"))
            costs = [order(arm, objective, scramble, "order", 1, "shuffle") for scramble in ("none", "words")]
            pairs = [order(arm, objective, scramble, "pairs", 1, "exchange") for scramble in ("none", "words")]
            shares = [mean(values, ".0%") for values in pairs]
            losses = [mean(real, ".3f"), interval(scrambled - real)]
            yield [name, arm, *losses, interval(costs[0]), mean(costs[1], "+.3f"), *shares]


def pretrained_tables():
    for variant, name in (("shuffle", "words"), ("sentence", "sentences")):
        yield [name, *(one_model("gpt2", "order", x, variant) for x in (1, 8, 32, 64, 128))]
    for method in ("plain", "linear", "ntk", "yarn", "rerope", "crop"):
        losses = [one_model("pythia", "length", x, method) for x in (4096, 8192)]
        gains = [
            one_model("pythia", probe, x, method, "+.2f") for probe in ("hits", "hits_other") for x in (4096, 8192)
        ]
        yield [method, *losses, *([""] * 4 if method == "crop" else gains)]


def nats(arm, x, other, other_x):
    """Between two published perplexities."""
    return f"{math.log(published(arm, x) / published(other, other_x)):.2f}"


def read_out(variant):
    return seeds("budget", "none max_iters=4800", "decode", 1, variant)


def budget_prose():
    yield from map(spread, BUDGETS)


def bigram_floor():
    return mean(order("rope", "causal", "none", "pairs", 1, "bigram"), ".0%")


def order_prose():
    yield bigram_floor()
    yield mean(order("none", "mlm", "none") - order("rope", "mlm", "words"))


def papers_prose():
    """A group for each row of the comparison that has figures: the published ones, and then ours."""
    press = [published(arm, 512) for arm in FOUR]
    yield f"{math.log(max(press) / min(press)):.2f}"

    yield from (nats("none causal", 0, f"{arm} causal", 0) for arm in ("learned", "alibi"))

    yield nats("none masked", 0, "learned masked", 0)
    yield mean(order("none", "mlm", "none") - order("rope", "mlm", "none"))

    yield f"{published('readout', 4) / published('chance', 4):.0%}"
    yield mean(read_out("readout") / read_out("chance"), ".0%")

    yield f"{published('llama plain', 8192) - published('llama plain', 4096):.1f}"
    yield f"{pythia('length', 4096) - pythia('length', 2048):.1f}"

    yield f"{published('llama plain', 4096) - published('llama rerope', 16384):.2f}"
    yield f"{pythia('length', 2048) - pythia('length', 8192, 'rerope'):.2f}"


def first_run_prose():
    run = read("primer/comparison.csv").query("run == 'out/rope'").set_index(["probe", "variant", "x"])
    losses = [run.loc["length", "plain", x] for x in (128, 256, 512, 2048)]
    for row in (*losses, run.loc["order", "shuffle", 1]):
        yield f"{row.value:.3f} ±{row.high - row.value:.3f}"


def findings_prose():
    """A group for each bullet."""
    yield mean(order("none", "mlm", "none", "pairs", 1, "exchange"), ".0%")
    yield from (mean(order(arm, "causal", "none", "pairs", 1, "exchange"), ".0%") for arm in ("none", "rope"))
    yield bigram_floor()
    yield mean(order("rope", "causal", "words") - order("rope", "causal", "none"))

    yield from (over_crop("leaderboard", arm, 16) for arm in ("rope", "alibi", "far"))

    yield spread(300)
    yield spread(4800)


# Where each figure belongs, by heading. No other section may have any.
TABLES = {
    "The leaderboard": leaderboard_table,
    "Bare encodings": bare_table,
    "Far context on prose": prose_table,
    "Extension methods": methods_table,
    "Train short, then extend": train_short_table,
    "Does the ranking last?": budget_table,
    "Why does having no encoding cost so much?": nope_table,
    "What is word order worth?": order_table,
    "Pretrained models": pretrained_tables,
}
PROSE = {
    "nanopos": first_run_prose,
    "What it finds": findings_prose,
    "The leaderboard": leaderboard_prose,
    "Does the ranking last?": budget_prose,
    "What is word order worth?": order_prose,
    "Beside the published results": papers_prose,
}
NO_RESULTS = ["95%", "3.11"]  # the level of the intervals, and Python's version


def sections():
    """(heading, text) of both pages."""
    for page in PAGES:
        text = re.sub("<img .*?>", "", (ROOT / page).read_text(encoding="utf-8"))
        text = text.replace("Physics of Language Models, part 4.1", "")  # this number is in a paper's title
        for section in re.split("\n##+ ", text.removeprefix("# ")):
            heading, _, body = section.partition("\n")
            yield heading, body


def numbers(text):
    return re.findall(r"[-+±]?\d+(?:[.,]\d+)*%?", text)


def measured(numbers):
    """Those that must be results. A whole number may as well be a length, a size or a year."""
    return [number for number in numbers if re.search("[.%]", number) and number not in NO_RESULTS]


def is_value(cell):
    return cell == "n/a" or bool(re.search(r"\d[.%]", cell) and not re.search("[a-z]", cell))


def label(cell):
    """What a cell that is no value names: an encoding, a method, an objective or what was shuffled."""
    return " ".join(re.findall("(?<=`)[^` ]+(?=`)|causal|masked|words|sentences", cell))


def table_and_prose(section):
    """The rows that hold values, as lists of cells, and the numbers of all other lines."""
    table, prose = [], []
    for line in section.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if any(map(is_value, cells)):
            table.append([cell if is_value(cell) else label(cell) for cell in cells])
        else:
            prose += numbers(line)
    return table, prose


SECTIONS = dict(sections())


def test_each_heading_with_figures_is_there_once():
    headings = [heading for heading, _ in sections()]
    assert len(headings) == len(SECTIONS)
    assert [heading for heading in TABLES | PROSE if heading not in headings] == []


@pytest.mark.parametrize("heading", SECTIONS)
def test_every_figure_follows_from_a_committed_file(heading):
    table, prose = table_and_prose(SECTIONS[heading])
    expected_table = TABLES[heading]() if heading in TABLES else []
    assert sorted(table) == sorted(expected_table)

    expected = numbers(" ".join(PROSE[heading]())) if heading in PROSE else []
    assert measured(prose) == measured(expected)
    rest = iter(prose)
    assert [number for number in expected if number not in rest] == []  # the whole numbers too are there, in turn


def test_every_duration_stands_beside_its_command():
    text = "\n".join(SECTIONS.values())
    found = re.findall(r"^ *(.*?)[ #]*(\d+) min\b", text, re.MULTILINE)
    assert sorted(found) == sorted((row.command, str(row.minutes)) for row in read("times.csv").itertuples())


def test_the_presets_agree_on_the_leader():
    leader = read_config("far")["posenc"]
    assert read_config("leaderboard")["arms"]["far"] == {"posenc": leader}
    assert leader in read_config("study_challenge")["posenc"]
    assert read_config("study_prose")["arms"]["far"] == {"posenc": leader}
    assert all(own in read_config("leaderboard")["arms"].values() for own in read_config("overview")["arms"].values())


def test_the_readme_gives_the_sizes_of_the_code():
    def lines(*patterns):
        return sum(path.read_text("utf-8").count("\n") for pattern in patterns for path in ROOT.glob(pattern))

    section = SECTIONS["The code"].replace(",", "")
    stated = dict(re.findall(r"\[`(\w+\.py)`\].*? \| (\d+) \|", section))
    stated["lab/**/*.py"], stated["data/**/*.py"] = re.findall(r"about (\d+)", section)
    assert len(stated) == 6
    for pattern, count in stated.items():
        assert int(count) == pytest.approx(lines(pattern), rel=0.05), pattern
