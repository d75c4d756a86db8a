"""A study's report: the answer first, then the evidence, then what it takes to reproduce it."""

import json
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lab import checkpoint, folder
from lab.cli import table
from lab.figures import colour
from lab.files import write_json, write_text
from lab.generate import short_sample
from lab.probes.pictures import inspect
from lab.probes.recall import ENOUGH
from lab.probes.subject import Subject
from lab.settings import EXPERIMENT
from lab.study import charts, findings
from lab.study.document import Document
from lab.study.grid import Study
from lab.study.results import TOLERANCE, Arm, Key, as_csv
from lab.tracking import Tracker

LEGEND = (
    "Losses are in nats a token, on the same held-out targets, as means over seeds; 1x is the training length. "
    f"“Holds to” is the longest context tried that stays within {TOLERANCE} nats of 1x. “Crop” is the loss at the "
    "longest length when all but the last 1x tokens are thrown away. It equals the loss at 1x by construction: "
    "flatness needs no long context. “Recall inside” is the best gain on a repeated span (accuracy, on the synthetic "
    f"task) inside the training length, and “recalls to” the distance up to which every seed scores {ENOUGH} or more."
)


def look_inside(
    study: Study, arms: list[Arm], figures: Path
) -> tuple[dict[str, int], dict[str, str], dict[str, list[charts.Picture]]]:
    """From each arm's first checkpoint: its parameter count, a sample and the pictures of its encoding."""
    parameters, samples, pictures = {}, {}, {}
    for arm in (arm for arm in arms if arm.seeds):
        outcome = next(iter(arm.seeds.values()))
        model, tokenizer = checkpoint.load_model(outcome.run.folder)
        documents = outcome.job.experiment.corpus.val.documents()
        parameters[arm.name] = sum(p.numel() for p in model.parameters())
        if model.config.causal:
            samples[arm.name] = short_sample(model, tokenizer, documents[0][:8].tolist())
        if "inspect" in study.probes:
            with tempfile.TemporaryDirectory(dir=figures) as scratch:
                list(inspect(Subject(model, tokenizer, documents, [], 0, samples=16), Path(scratch)))
                drawn = sorted(Path(scratch).iterdir())
                pictures[arm.name] = [(p.replace(figures / f"{p.stem}-arm{arm.style}.png"), "") for p in drawn]
    return parameters, samples, pictures


def extension_table(arms: list[Arm], key: Callable[[Arm], Key]) -> findings.Table:
    methods = list(dict.fromkeys(found[1] for arm in arms for found in arm.keys("length")))
    rows = [["arm", *methods]]
    for arm in arms:
        probe, _, x = key(arm)
        rows.append([arm.name, *(findings.figure(arm.mean((probe, method, x))) for method in methods)])
    return rows


def reproduce(page: Document, study: Study, arms: list[Arm]) -> None:
    page.heading("Reproduce it")
    page.code(study.command)
    values = {key: [str(getattr(arm.settings, key)) for arm in arms] for key in EXPERIMENT if key != "seed"}
    varied = [key for key, column in values.items() if len(set(column)) > 1]
    page.table([["arm", *varied], *([arm.name, *(values[key][i] for key in varied)] for i, arm in enumerate(arms))])
    facts = {key: column[0] for key, column in values.items() if key not in varied}
    facts["seed"] = ",".join(map(str, dict.fromkeys(run.seed for run in study.runs)))
    configs = [config for run in study.runs if (config := folder.read_config(run.folder))]
    made = {
        key: ",".join(dict.fromkeys(config[key] for config in configs)) for key in ("code_hash", "data_fingerprint")
    }
    versions = configs[0]["versions"] if configs else {}
    page.code("\n\n".join("  ".join(f"{k}={v}" for k, v in part.items()) for part in (facts, made, versions)))


def write_report(study: Study, arms: list[Arm]) -> str:
    """Writes results.csv, report.md and report.html, logs them to wandb, and returns the terminal's version."""
    write_text(study.folder / "results.csv", as_csv(arms))
    figures = study.folder / "figures"
    figures.mkdir(exist_ok=True)
    baseline = arms[study.arms.index(study.baseline)]
    parameters, samples, insides = look_inside(study, arms, figures)
    headline, words = findings.headline(arms, parameters), list(findings.findings(arms, baseline))
    problems, probes = list(findings.problems(arms)), charts.probe_pictures(arms, figures)
    shown = [path for path, _ in probes.values()]

    page = Document(
        study.options.question or f"Ablation: {study.folder.resolve().name}", {a.name: colour(a.style) for a in arms}
    )
    page.bullets(words)
    page.table(headline)
    page.paragraph(LEGEND)
    if problems:
        page.heading("Flagged runs")
        page.bullets(problems)
    page.figures([probes.pop(name) for name in ("length", "recall") if name in probes])
    page.paragraph(
        "In every figure a line is the mean over seeds, and its band runs from the lowest seed to the highest."
    )
    page.heading("What this can and cannot show")
    page.bullets(findings.caveats(arms, parameters, study.tunes))
    page.heading("Differences, paired by seed")
    measures = findings.measures(arms)
    for name, key in measures.items():
        page.heading(name.capitalize(), 3)
        page.table(findings.comparison(arms, baseline, key))
    page.figures([charts.seeds_picture(arms, *m, figures / f"seeds-{i}.png") for i, m in enumerate(measures.items())])
    if study.tunes:
        page.heading("Learning rates")
        page.paragraph("The mean loss on the half of the held-out text that no probe reads.")
        page.table(findings.tuning_table(arms))
    page.heading("Training")
    page.figures(list(charts.training_pictures(arms, figures)))
    if probes:
        page.heading("Probes")
        page.figures(list(probes.values()))
    for name, pictures in insides.items():
        page.figures(pictures, fold=f"Inside {name}")
    page.heading("Extension methods")
    name, key = findings.far_measure(arms)
    page.paragraph(f"The {name}, with no retraining. A method is of use only where it beats crop.")
    page.table(extension_table(arms, key))
    page.figures(
        [picture for probe in ("length", "recall") for picture in charts.variant_pictures(arms, probe, figures)]
    )
    if samples:
        page.heading("Samples")
        page.paragraph("Each arm's first seed continues the first eight tokens of the held-out text.")
    for name, sample in samples.items():
        page.heading(name, 3)
        page.code(sample)
    reproduce(page, study, arms)
    page.write(study.folder)
    log_summary(study, arms[0], headline, shown)

    tables = [table(headline), table(findings.comparison(arms, baseline, lambda arm: arm.loss_key(1)))]
    tables[1] = f"Loss at 1x, paired by seed:\n{tables[1]}"
    return "\n\n".join([*tables, "\n".join(f"- {line}" for line in (*words, *problems))])


def log_summary(study: Study, arm: Arm, headline: findings.Table, pictures: list[Path]) -> None:
    path = study.folder / "study.json"
    run_id = json.loads(path.read_bytes())["wandb_id"] if path.exists() else secrets.token_hex(6)
    runs = [{"arm": run.arm, "seed": run.seed, "folder": f"runs/{run.folder.name}"} for run in study.runs]
    write_json(path, {"format_version": 1, "command": study.command, "wandb_id": run_id, "runs": runs})
    s = replace(
        arm.settings, wandb_run_name="summary", wandb_group=arm.settings.wandb_group or study.folder.resolve().name
    )
    with Tracker() as tracker:
        tracker.start(s, study.folder, run_id, {"command": study.command, "arms": study.arms})
        tracker.log_table("results", headline[0], headline[1:])
        tracker.log_images(pictures)
