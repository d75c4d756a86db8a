"""A study's report: the answer first, then the evidence, then what it takes to reproduce it."""

import json
import secrets
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from lab import checkpoint
from lab.cli import table
from lab.files import write_json, write_text
from lab.inference.generate import short_sample
from lab.probes.inputs import ProbeInput
from lab.probes.inspect import inspect
from lab.probes.recall import ENOUGH
from lab.probes.rows import TITLES
from lab.probes.verdict import RULE
from lab.settings import EXPERIMENT
from lab.study import charts, findings, tables
from lab.study.document import Document, Picture
from lab.study.grid import Study
from lab.study.job import stored_record
from lab.study.results import TOLERANCE, Arm, as_csv, checkpoint_damage
from lab.training.tracking import Tracker

LEGEND = (
    "Losses are in nats a token, on held-out targets, as means over seeds; 1x is the training length. "
    f"“Holds to” is the longest context tried that stays within {TOLERANCE} nats of 1x. “Crop” is the loss at the "
    "longest length when all but the last 1x tokens are thrown away. It equals the loss at 1x by construction: "
    "flatness needs no long context. “Recall inside” is the best gain on a repeated span (accuracy, on the synthetic "
    f"task) inside the training length, and “recalls to” the distance up to which every seed scores {ENOUGH} or more."
)
LEADING = ("length", "recall", "hits", "order")  # the probes whose figures come first
BANDS = "In every figure a line is the mean over seeds, and its band runs from the lowest seed to the highest."


@dataclass
class Insides:
    """What each arm's first checkpoint shows, by the arm's name."""

    parameters: dict[str, int] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)
    pictures: dict[str, list[Picture]] = field(default_factory=dict)


def write_report(study: Study, arms: list[Arm]) -> str:
    """Writes results.csv, report.md and report.html, logs them to wandb, and returns the terminal's version."""
    write_text(study.folder / "results.csv", as_csv(arms))
    figures = study.folder / "figures"
    figures.mkdir(exist_ok=True)
    baseline = arms[study.arms.index(study.baseline)]
    insides = look_inside(study, arms, figures)
    headline = tables.headline(arms, insides.parameters)
    answers = list(findings.findings(arms, baseline))
    problems = list(findings.problems(arms))
    leading = [picture for probe in LEADING for picture in charts.probe_pictures(arms, probe, figures)]
    other_probes = [probe for probe in charts.CAPTIONS if probe not in LEADING]
    others = [picture for probe in other_probes for picture in charts.probe_pictures(arms, probe, figures)]

    page = Document(study.options.question or f"Ablation: {study.folder.resolve().name}")
    page.bullets(answers)
    page.table(headline)
    page.paragraph(LEGEND)
    if problems:
        page.heading("Flagged runs")
        page.bullets(problems)
    page.figures(leading)
    page.paragraph(BANDS)
    page.heading("What this can and cannot show")
    page.bullets(findings.caveats(arms, insides.parameters, study.tunes))
    add_far_context(page, arms)
    add_differences(page, arms, baseline, figures)
    if study.tunes:
        page.heading("Learning rates")
        page.paragraph("The mean loss on the half of the held-out text that no probe reads.")
        page.table(tables.tuning_table(arms))
    page.heading("Training")
    page.figures(charts.training_pictures(arms, figures))
    if others:
        page.heading("Probes")
        page.figures(others)
    add_extension_methods(page, arms, figures)
    add_insides(page, insides)
    add_reproduction(page, study, arms)
    page.write(study.folder)
    log_summary(study, arms[0], headline, [picture.path for picture in (*leading, *others)])

    at_1x = tables.comparison(arms, baseline, tables.loss_at(1))
    bullets = "\n".join(f"- {line}" for line in (*answers, *problems))
    return f"{table(headline)}\n\nLoss at 1x, paired by seed:\n{table(at_1x)}\n\n{bullets}"


def look_inside(study: Study, arms: list[Arm], figures: Path) -> Insides:
    insides = Insides()
    for arm in arms:
        outcome = next((outcome for outcome in arm.finished if not checkpoint_damage(outcome.run)), None)
        if outcome is None:
            continue
        model, tokenizer = checkpoint.unpack(checkpoint.load(outcome.run.folder))
        documents = outcome.job.experiment.corpus.val.documents()
        insides.parameters[arm.name] = sum(p.numel() for p in model.parameters())
        if model.config.causal:
            insides.samples[arm.name] = short_sample(model, tokenizer, documents[0][:8].tolist())
        if "inspect" in study.probes:
            with tempfile.TemporaryDirectory(dir=figures) as scratch:
                list(inspect(ProbeInput(model, tokenizer, documents, samples=16), Path(scratch)))
                drawn = sorted(Path(scratch).iterdir())
                moved = [path.replace(figures / f"{path.stem}-arm{arm.style}.png") for path in drawn]
            insides.pictures[arm.name] = [Picture(path) for path in moved]
    return insides


def add_far_context(page: Document, arms: list[Arm]) -> None:
    page.heading("Past the training length")
    page.paragraph(f"The verdicts follow one rule, on the means over seeds. {RULE}")
    page.table(tables.crop_table(arms))
    for probe in ("recall", "hits", "hits_near", "hits_other"):
        if any(len(arm.by_x(probe)) for arm in arms):
            page.heading(TITLES[probe][0], 3)
            page.table(tables.by_x_table(arms, probe))


def add_differences(page: Document, arms: list[Arm], baseline: Arm, figures: Path) -> None:
    page.heading("Differences, paired by seed")
    pictures = []
    for i, (name, key) in enumerate(tables.measures(arms).items()):
        page.heading(name.capitalize(), 3)
        page.table(tables.comparison(arms, baseline, key))
        pictures.append(charts.seeds_picture(arms, name, key, figures / f"seeds-{i}.png"))
    page.figures(pictures)


def add_extension_methods(page: Document, arms: list[Arm], figures: Path) -> None:
    name, key = tables.far_measure(arms)
    page.heading("Extension methods")
    page.paragraph(f"The {name}, with no retraining. A method is of use only where it beats crop.")
    page.table(tables.extension_table(arms, key))
    for probe in ("length", "recall", "hits"):
        page.figures(charts.variant_pictures(arms, probe, figures))


def add_insides(page: Document, insides: Insides) -> None:
    if insides.samples:
        page.heading("Samples")
        page.paragraph("Each arm's first seed continues the first eight tokens of the held-out text.")
    for name, sample in insides.samples.items():
        page.heading(name, 3)
        page.code(sample)
    if insides.pictures:
        page.heading("Inside the encodings")
    for name, pictures in insides.pictures.items():
        page.heading(name, 3)
        page.figures(pictures)


def add_reproduction(page: Document, study: Study, arms: list[Arm]) -> None:
    page.heading("Reproduce it")
    page.code(study.command)
    keys = [key for key in EXPERIMENT if key != "seed"]
    varied = [key for key in keys if len({getattr(arm.settings, key) for arm in arms}) > 1]
    rows = [[arm.name, *(str(getattr(arm.settings, key)) for key in varied)] for arm in arms]
    page.table([["arm", *varied], *rows])

    shared = {key: getattr(arms[0].settings, key) for key in keys if key not in varied}
    shared["seed"] = ",".join(dict.fromkeys(str(run.seed) for run in study.runs))
    records = [record for run in study.runs if (record := stored_record(run.folder))]
    hashes = {}
    for key in ("code_hash", "data_fingerprint"):
        hashes[key] = ",".join(dict.fromkeys(record[key] for record in records))
    versions = records[0]["versions"] if records else {}
    paragraphs = ["  ".join(f"{key}={value}" for key, value in facts.items()) for facts in (shared, hashes, versions)]
    page.code("\n\n".join(paragraphs))


def log_summary(study: Study, arm: Arm, headline: tables.Table, pictures: list[Path]) -> None:
    path = study.folder / "study.json"
    try:
        run_id = json.loads(path.read_bytes())["wandb_id"]
    except (OSError, ValueError, KeyError, TypeError):  # the rest of the file is written anew anyway
        run_id = secrets.token_hex(6)
    runs = [{"arm": run.arm, "seed": run.seed, "folder": f"runs/{run.folder.name}"} for run in study.runs]
    write_json(path, {"format_version": 1, "command": study.command, "wandb_id": run_id, "runs": runs})

    group = arm.settings.wandb_group or study.folder.resolve().name
    settings = replace(arm.settings, wandb_run_name="summary", wandb_group=group)
    tracker = Tracker()
    try:
        tracker.start(settings, study.folder, run_id, {"command": study.command, "arms": study.arms})
        tracker.log_table("results", headline[0], headline[1:])
        tracker.log_images(pictures)
    finally:
        tracker.finish()
