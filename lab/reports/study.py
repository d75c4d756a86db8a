"""A study's report gives the answer first, then the evidence, and then the way to reproduce it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from data.files import write_text
from lab.cli import table
from lab.folders import drafting
from lab.probes.verdict import RULE, verdict_of
from lab.reports.answer import COPY_GAIN, choose_measures, far_losses, opening, other_curves
from lab.reports.charts import axis_pictures, file_stem, inspect_pictures, probe_pictures, training_pictures
from lab.reports.document import Document
from lab.reports.evidence import (
    covers,
    difference_cell,
    differences_table,
    label,
    listed,
    mean_cell,
    results_table,
    scored_rows,
    transposed,
)
from lab.reports.records import as_csv, log_report, varied_settings
from lab.reports.tables import number, to_latex_float
from lab.study.grid import Study
from lab.study.results import Arm, Comparison, Measure, comparisons, differences, flags_of, tuning_score
from settings import EXPERIMENT

TERMS = (
    "An arm is one configuration, and a target is a held-out token that is scored. Losses are in nats (natural-log "
    "units) per token, and lower is better. Recall and hits are gains, so higher is better. 4x is a context four times "
    "as long as in training."
)
DIFFERENCES = (
    "Δ is a difference that is paired by seed and by text, and ± its 95% confidence interval. "
    "A star marks a clear one: it is significant at 5% after Holm's correction for the number of comparisons."
)
DETAILS = (
    "Each interval holds by itself, and a finding allows for the number of comparisons, so an interval can exclude "
    "zero and not be clear. 'Due to the text' is the share of the variance that more seeds cannot shrink, and more "
    "held-out text can. 'Could show' is the smallest true difference that the study would call clear four times in "
    "five. No clear difference does not show that two arms are equal. An interval over windows, which are stretches "
    "of a few documents, does not cover other documents."
)
CAPTIONS = {
    "length": "Every length scores the same targets. A model that ignores its context has a flat line too.",
    "recall": "A span is repeated after this distance. On text, the score is the fall in its loss that the copy gives.",
    "hits": "This is real text, with nothing planted. Above zero, the model gains from what lies that far back.",
    "order": "All but the nearest words are shuffled. Zero means that their order does not matter to the model.",
    "hits_near": "A truncated context holds these repeats too. Below zero, the long context does harm.",
    "hits_other": "These tokens repeat no rare bigram. Below zero, the long context does harm.",
    "pairs": "This is how often the real sentence is the likelier one. A table of bigram counts is the floor to beat.",
    "position": "Each point is the mean over the stretch that ends there, so each has other targets.",
    "chunked": "Papers report this loss. Longer windows gain just by having fewer tokens with little context.",
    "decode": "This is the mean error in tokens, on held-out windows. Layer 0 is the embeddings.",
}
METHOD = (
    "One seed gives all arms the same batches and the same shared initial weights. An interval joins the variance "
    "over seeds and a jackknife over the text by Cochran and Cox's method. A short run of a small model partly ranks "
    "how fast an encoding is learnt. It shows which encodings break, and not which is best at scale."
)
ALWAYS_STATED = ("data", "n_layer", "n_head", "n_embd", "block_size", "batch_size", "max_iters", "learning_rate")


def write_report(study: Study, arms: list[Arm]) -> str:
    """Write results.csv and the report, log them to wandb, and return the text for a terminal."""
    wanted = study.options.baseline or arms[0].name
    baseline = min(arms, key=lambda arm: (arm.name != wanted, wanted not in arm.jobs[0].point.names))
    pairs = comparisons(arms, baseline)
    measures, headlines = choose_measures(arms)
    sentences = opening(arms, baseline, pairs, headlines)
    pairs = [pair for pair in pairs if pair.arm.task == pair.reference.task]  # other losses cannot be subtracted
    results = results_table(arms, pairs, measures)
    legend = list(explain(arms, pairs, measures))
    flagged = list(problems(arms))

    with drafting(study.folder) as draft:
        write_text(draft / "results.csv", as_csv(arms))
        write_text(draft / "tables/results.tex", to_latex_float(results, " ".join(legend)))
        page = Document(study.options.question or f"Ablation: {study.folder.resolve().name}", draft)
        page.paragraphs(*sentences)
        if flagged:
            page.heading("Flagged runs")
            page.bullets(flagged)
        page.heading("Results")
        page.paragraphs(TERMS)
        page.table(results, "results-tabular")
        page.paragraphs(*legend)
        add_copy_gains(page, arms)
        add_probes(page, arms, headlines)
        main_pictures = [study.folder / path.relative_to(draft) for path in page.pictures]
        add_differences(page, pairs, measures)
        add_far_context(page, arms)
        add_training(page, study, arms)
        add_methods(page, study, arms)
        page.write()
    log_report(study, arms, results[: 1 + len(arms)], main_pictures)

    names_above_units = transposed([name.replace(" (", "\n(").partition("\n")[::2] for name in results[0]])
    blocks = [table([*names_above_units, *results[1:]]), DIFFERENCES if pairs else "", "\n".join(flagged), *sentences]
    return "\n\n".join(filter(None, blocks))


def add_probes(page: Document, arms: list[Arm], headlines: Sequence[Measure]) -> None:
    folder = page.folder / "figures"
    page.heading("Probes")
    page.paragraphs(
        "A line is the mean over seeds, and its band runs from the lowest seed to the highest, or with one seed is "
        "its 95% interval. The lower panel has the paired differences from the first arm, with their intervals."
    )
    for probe, caption in CAPTIONS.items():
        page.figures(probe_pictures(arms, probe, folder / f"{probe}.png"), caption)
    for measure in headlines[:2]:
        page.figures(axis_pictures(arms, measure, folder))
    for curve in other_curves(arms):
        probe, variant, *_ = curve[0]
        name = file_stem(f"{probe} {variant}")
        page.figures(probe_pictures(arms, probe, folder / f"{name.removesuffix('-plain')}.png", variant))
        page.table(results_table(arms, [], [each for each in curve if scored_rows(arms, each)]), name)


def add_differences(page: Document, pairs: Sequence[Comparison], measures: Sequence[Measure]) -> None:
    if not pairs:
        return
    page.heading("Paired differences")
    page.paragraphs(DETAILS)
    for measure in measures:
        page.heading(measure.name.capitalize(), 3)
        page.table(differences_table(pairs, measure), f"differences-{file_stem(measure.name)}")


def explain(arms: list[Arm], pairs: Sequence[Comparison], measures: Sequence[Measure]) -> Iterator[str]:
    """Yield the sentences that explain the main table. They are its caption in LaTeX."""
    seeds = listed((len(arm.seeds) for arm in arms), "or")
    sentences = [f"Values are means over {seeds} seeds." if seeds != "1" else "Values are from one seed."]
    sentences.append("They are measured on held-out text, and 1x is a context of the training length.")
    sentences += [
        f"'{each.name}' is {each.meaning}." for each in measures if each.probe not in ("length", "validation")
    ]
    yield " ".join(sentences)
    by_cover = defaultdict(list)
    for measure in measures:
        if found := differences(pairs, measure):
            by_cover[listed((covers(pair, measure, found[pair]) for pair in found), "or")].append(measure.name)
    if by_cover:
        covered = "; ".join(f"{cover} for {listed(names)}" for cover, names in by_cover.items())
        yield f"{DIFFERENCES} The interval is over {covered}."


def problems(arms: list[Arm]) -> Iterator[str]:
    for arm in arms:
        for rate, jobs in arm.tuning.items():
            for job in jobs:
                run = f"{arm.name}, seed {job.point.settings.seed}"
                if len(arm.tuning) > 1:
                    run += f", learning rate {rate}"
                yield from (f"{run}: {flag}" for flag in flags_of(job))
        rate = arm.jobs[0].experiment.settings.learning_rate
        if len(arm.tuning) > 1 and any(arm.seeds.values()) and rate in (min(arm.tuning), max(arm.tuning)):
            yield f"{arm.name}: its best learning rate, {rate}, is at the edge of the list. Try beyond it."


def add_copy_gains(page: Document, arms: list[Arm]) -> None:
    gains = [{seed: row.value for seed, row in arm.rows(COPY_GAIN).items() if row.value is not None} for arm in arms]
    if seeds := sorted(set().union(*gains)):
        page.heading("Which runs have learnt to copy", 3)
        page.paragraphs(
            f"This is each run's copy gain, {COPY_GAIN.meaning}. Near zero, the run does not copy. If an arm's "
            "seeds differ widely here, its losses mostly show which seeds had learnt to copy."
        )
        rows = [[label(arm), *(number(own.get(seed, math.nan)) for seed in seeds)] for arm, own in zip(arms, gains)]
        page.table([["arm", *(f"seed {seed}" for seed in seeds)], *rows], "copy-gain")


def add_far_context(page: Document, arms: list[Arm]) -> None:
    far = far_losses(arms)
    contexts = sorted({x for arm in arms for x in arm.xs("length") if x > arm.block_size})
    if not (far and contexts):
        return
    page.heading("Past the training length")
    page.paragraphs(f"{RULE} So does one that has not learnt to copy, whatever its encoding.")
    page.bullets(filter(None, map(verdict_sentence, arms)))
    page.paragraphs(
        "This is the rise in loss over that at 1x, in nats per token. Below zero, the longer context helps."
    )
    rises = [
        [label(arm), *(difference_cell(arm.rise(x), len(arm.seeds)).rstrip("*") for x in contexts)] for arm in arms
    ]
    page.table([["arm", *(f"at {x:,} tokens" for x in contexts)], *rises], "rise-in-loss")

    page.heading("Extension methods", 3)
    page.paragraphs(
        f"This is {far[0].meaning}, in nats per token, with no retraining. 'plain' lets the context grow, and 'crop' "
        "truncates it to the training length. A method is of use only where it beats crop."
    )
    methods = dict.fromkeys(key[1] for arm in arms for rows in arm.seeds.values() for key in rows if key[0] == "length")
    losses = [[label(arm), *(mean_cell(arm, far[0]._replace(variant=name)) for name in methods)] for arm in arms]
    page.table([["arm", *methods], *losses], "extension-methods")


def verdict_sentence(arm: Arm) -> str:
    words, _, breaks_at = verdict_of(arm.seeds.values(), arm.block_size)
    broken = Measure("length", x=breaks_at)
    if missing := [row for row in arm.all_rows(broken).values() if row.value is None]:
        words += f"; it has no loss there in {len(missing)} of {len(arm.seeds)} seeds ({missing[0].note})"
    if failed := sum(not rows for rows in arm.seeds.values()):
        words = words and f"{words}, apart from {failed} of {len(arm.seeds)} seeds that diverged or failed"
    return words and f"{label(arm)} {words}."


def add_training(page: Document, study: Study, arms: list[Arm]) -> None:
    page.heading("Training")
    if study.tunes:
        page.paragraphs("This is the mean loss at each learning rate, on the half of the text that no probe reads.")
        rates = sorted({rate for arm in arms for rate in arm.tuning})
        rows = [["arm", *map(str, rates), "chosen"]]
        for arm in arms:
            scores = {rate: tuning_score(jobs) for rate, jobs in arm.tuning.items()}
            cells = {rate: f"{failed} failed" if failed else number(loss) for rate, (failed, loss) in scores.items()}
            chosen = str(arm.jobs[0].experiment.settings.learning_rate) if any(arm.seeds.values()) else "none"
            rows.append([label(arm), *(cells.get(rate, "") for rate in rates), chosen])
        page.table(rows, "learning-rates")
    page.figures(training_pictures(arms, page.folder / "figures"))
    if "inspect" in (study.options.probes or ["inspect"]) and not any(arm.xs("exact") for arm in arms):
        page.heading("The encoding and the attention of each arm's first seed")
        page.paragraphs(
            "Where they apply, these show the mean attention weight by distance, what the encoding does to the score "
            "of an equal query and key, and the vector of each position."
        )
        for arm in arms:
            for job in [job for job in arm.jobs if job.weights and not flags_of(job)][:1]:
                page.figures(inspect_pictures(job, page.folder / "figures" / job.folder.name), label(arm))


def add_methods(page: Document, study: Study, arms: list[Arm]) -> None:
    settings = [replace(arm.jobs[0].experiment.settings, init_from=arm.jobs[0].point.source) for arm in arms]
    varied = [key for key in varied_settings(settings) if key != "seed"]
    shared = {*ALWAYS_STATED, *settings[0].overrides(EXPERIMENT)} - {*varied, "seed"}
    stated = [f"{key}={getattr(settings[0], key)}" for key in EXPERIMENT if key in shared]
    cut_shares = listed((f"{arm.jobs[0].experiment.corpus.val.cut_share:.1%}" for arm in arms), "or")
    sentences = [f"The models were trained with nanopos, with {', '.join(stated)}, and otherwise its defaults."]
    if all(own.data.startswith("task:") for own in settings):
        sentences.append(f"They saw fresh examples of sizes up to {listed((own.task_size for own in settings), 'or')}.")
    else:
        sentences.append(f"Of the held-out text, {cut_shares} was not scored, because the training text has it too.")
    if study.tunes or study.options.half:
        sentences.append("The probes read one half of the held-out text; the other was kept for making choices.")
    page.heading("Methods")
    page.paragraphs(" ".join([*sentences, METHOD]))
    if varied:
        page.paragraphs("The arms differ in these settings.")
        rows = [[label(arm), *(str(getattr(own, key)) for key in varied)] for arm, own in zip(arms, settings)]
        page.table([["arm", *varied], *rows], "settings")
    page.paragraphs("To reproduce the study, run this in the same folder:")
    page.code(study.command)
