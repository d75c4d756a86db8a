"""This module checks a whole study before its first run, and finds out what each run has already done."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import posenc
from data.corpus import Corpus
from data.errors import UserError
from data.files import digest
from lab import checkpoint
from lab.cli import table
from lab.device import choose_device, choose_dtype, dtype_name
from lab.inference.extend import Extension
from lab.options import as_list
from lab.plugins import is_from_a_file
from lab.probes.inputs import choose_lengths, halves
from lab.probes.options import EvalOptions, check_probes
from lab.probes.rows import USUAL_PROBES, Row, read_results
from lab.provenance import CODE, Origin, changes, probing_origin, weights_hash
from lab.specs import part_names
from lab.study.grid import Point, Study
from lab.study.sources import read_study_json
from lab.training.experiment import Experiment, advice, plan
from lab.training.folder import differences, stored_record
from lab.training.texts import load_text
from lab.transfer import describe_source
from settings import TEXT, Settings


@dataclass
class Job:
    """A job is one run of a study, which is trained and then probed, and what its folder holds so far."""

    point: Point
    experiment: Experiment
    probing: EvalOptions
    origin: Origin  # this identifies today's code and text
    record: dict[str, Any] | None  # this is the run's config.json
    weights: str = ""  # this is the hash of its checkpoint's weights
    is_trained: bool = False
    stale: str = ""  # this says why today's code and text might give other weights
    rows: list[Row] = field(default_factory=list)  # rows from older code are left out
    failure: str = ""
    is_due: bool = False

    @property
    def folder(self) -> Path:
        return self.point.folder

    @property
    def has_diverged(self) -> bool:
        return self.failure.startswith("diverged")

    @property
    def rows_file(self) -> Path:
        """Name the file by a hash of how the run is probed. Stored studies are found by it, so it must not change."""
        words = []
        for key in ("probes", "lengths", "reach", "extend", "samples"):
            if values := getattr(self.probing, key):
                words.append(f"--{key}={','.join(map(str, as_list(values)))}")
        if self.probing.half:
            words.append("--half")
        return self.folder / "eval" / f"study-{hashlib.sha256(repr(words).encode()).hexdigest()[:8]}.json"


def plan_study(study: Study) -> list[Job]:
    """Return a job for each point of the grid, or refuse the study. This writes nothing in its folder."""
    check_probes(study.options.probes)
    experiments = plan_experiments(study)
    sizes = {size for each in experiments if each.corpus.examples for size in each.corpus.examples.usual_sizes}
    block_sizes = {experiment.settings.block_size for experiment in experiments}
    probed_by = probing_origin(study.settings.plugin)
    extended = {point.folder for point in study.points if point.names & set(study.options.extend_arms or [point.arm])}
    origins: dict[tuple[str, str], Origin] = {}
    jobs = []
    for point, experiment in zip(study.points, experiments):
        key = point.arm, point.settings.init_from
        origins[key] = origins.get(key) or experiment.origin()
        probing = choose_probing(study, experiment.corpus, block_sizes, sizes, point.folder in extended)
        job = Job(point, experiment, probing, origins[key] | probed_by, stored_record(point.folder))
        check_run(job)
        read_outcome(job, probed_by, redo=study.settings.stale == "redo")
        jobs.append(job)
    return jobs


def plan_experiments(study: Study) -> list[Experiment]:
    """Check every run's settings. Each text and each source is read once, however many runs share it."""
    dtype: Any = dtype_name(choose_dtype(study.settings.dtype, choose_device(study.settings.device), study.stored))
    sources = {}
    for name in {point.settings.init_from for point in study.points if point.settings.inherits}:
        source = checkpoint.load(name)
        checkpoint.check_model(source, study.settings.stale)
        sources[name] = describe_source(source) | {"tokenizer": source["tokenizer"]}
    corpora: dict[tuple[Any, ...], Corpus] = {}

    def load_once(settings: Settings, source: checkpoint.Checkpoint | None) -> Corpus:
        if source and not source["settings"]:  # a run keeps a hub tokenizer as it was, however it would be read today
            with suppress(UserError):
                source = source | {"tokenizer": checkpoint.load(settings.out_dir)["tokenizer"]}
        key = (
            settings.init_from,
            digest(source and source["tokenizer"]),
            *(getattr(settings, name) for name in (*TEXT, "first_data", "answer_key", "task_size")),
        )
        corpora[key] = corpora.get(key) or load_text(settings, source)
        return corpora[key]

    experiments = []
    for point in study.points:
        try:
            experiment = plan(replace(point.settings, dtype=dtype), sources.get(point.settings.init_from), load_once)
        except (UserError, posenc.EncodingError) as error:
            raise UserError(f"arm {point.arm}: {error}") from None
        for name in part_names(experiment.settings.posenc):
            if not is_from_a_file(posenc.ENCODINGS[name]):
                raise UserError(
                    f"{name} is registered in this process alone, and each run has a process of its own. "
                    "Put its class in a file, and give that as plugin."
                )
        experiments.append(experiment)
    return experiments


def choose_probing(
    study: Study, corpus: Corpus, block_sizes: set[int], sizes: set[int], is_extended: bool
) -> EvalOptions:
    """Give every arm the same lengths and reach, whatever its block_size, and so the same targets."""
    options = study.options
    half = options.half or study.tunes
    methods = [str(Extension.parse(spec)) for spec in options.extend] if is_extended else ["plain"]
    stale: Any = "keep" if study.settings.stale == "keep" else "refuse"
    shared = EvalOptions(samples=options.samples, half=half, no_figures=True, plugin=study.settings.plugin, stale=stale)
    if corpus.examples:
        probes = dict.fromkeys(["exact", *(name for name in options.probes if name not in USUAL_PROBES)])
        methods = list(dict.fromkeys(["plain", *methods]))
        return replace(
            shared, probes=tuple(probes), lengths=options.lengths or tuple(sorted(sizes)), extend=tuple(methods)
        )

    documents = corpus.val.documents()
    if not documents:
        raise UserError(
            f"all the held-out text of {study.folder} is in its training text, so none of it can be scored. "
            "Its stored results are left as they are. Give other text, and another --out_dir."
        )
    if half:
        _, documents = halves(documents)
    lengths, _ = choose_lengths([documents], block_sizes, options.lengths)
    lengths, reach = choose_lengths([documents], block_sizes, {*lengths, *block_sizes})  # every arm needs its 1x
    probes = dict.fromkeys(["length", *(options.probes or USUAL_PROBES)])
    return replace(
        shared,
        probes=tuple(probe for probe in probes if probe != "inspect"),  # the report draws that one
        lengths=tuple(lengths),
        reach=reach,
        extend=tuple(dict.fromkeys(["plain", "crop", *methods])) if methods else (),
    )


def check_run(job: Job) -> None:
    """Find out how far the job has trained, and whether it is stale."""
    settings, record = job.experiment.settings, job.record
    has_other_outputs = False
    with suppress(UserError):  # the report names a checkpoint that is lost
        saved = checkpoint.load(job.folder)
        job.is_trained = saved["iter"] == settings.max_iters
        has_other_outputs = checkpoint.has_other_outputs(saved)
        job.weights = weights_hash(saved["model"].values())
    if not job.weights and not any(job.folder.glob("eval/study-*.json")):  # there is nothing that could be stale
        return

    if record is None:
        job.stale = "its config.json is missing, so its origin is unknown"
    elif not job.experiment.corpus.is_text_of(record):
        job.stale = "made before the text changed"
    elif changed := "the model" if has_other_outputs else changes(record.get("origin", {}), job.origin):
        job.stale = f"made before {changed} changed"
    elif record.get("precision", settings.dtype) != settings.dtype:
        job.stale = f"made in {record['precision']}, and the study is in {settings.dtype}"
    else:
        job.stale = record.get("stale_reason") or differences(settings, Settings.from_stored(record))


def read_outcome(job: Job, probed_by: Origin, redo: bool) -> None:
    """Read the job's rows if they still hold, or else why it has none, and decide whether it must run."""
    with suppress(UserError):  # damaged rows are measured again
        rows, stored = read_results(job.rows_file)
        is_current = stored.get("origin") == probed_by and stored.get("weights") == job.weights
        if (is_current or not job.weights) and not (job.stale and redo):
            job.rows = rows
    failure_file = job.folder / "failure.txt"
    failed_under = ""
    if failure_file.exists() and not job.rows:
        job.failure, _, failed_under = failure_file.read_text("utf-8", "replace").partition("\n")
    would_diverge_again = job.has_diverged and failed_under in ("", digest(job.origin)) and not redo
    job.is_due = not job.rows and not would_diverge_again


def one_for_each_run(jobs: list[Job]) -> list[Job]:
    """Leave out the jobs of arms that share another's runs. Seeds go in turn, so an interruption leaves whole ones."""
    by_folder: dict[Path, Job] = {}
    for job in sorted(jobs, key=lambda job: job.point.settings.seed):
        by_folder.setdefault(job.folder, job)
    return list(by_folder.values())


def refuse_stale(jobs: list[Job]) -> None:
    if listing := "".join(f"\n  {job.folder}: {job.stale}" for job in one_for_each_run(jobs) if job.stale):
        way_out = "Use them, flagged, with --stale=keep, or train them again with --stale=redo."
        raise UserError(f"some runs are out of date:{listing}\n{way_out}")


def describe(study: Study, jobs: list[Job], todo: list[Job]) -> str:
    """Return the notices about the study, and a table of what is left to do in each arm."""
    runs = one_for_each_run(jobs)
    due = {job.folder for job in todo}
    notices: list[str] = []
    rows = [["arm", "seeds", "runs", "to do"]]
    for arm in study.arms:
        own = [job for job in jobs if job.point.arm == arm]
        notices += advice(own[0].experiment)
        if own[0].point.settings.inherits:
            notices.append(f"continuing from {own[0].point.source}")
        seeds = ",".join(dict.fromkeys(str(job.point.settings.seed) for job in own))
        rows.append([arm, seeds, str(len(own)), str(sum(job.folder in due for job in own))])
    if earlier := sum(CODE not in job.record.get("origin", {}) for job in runs if job.record):
        notices.append(
            f"an earlier version of nanopos trained {earlier} of these runs. Their weights are kept, "
            "and edits to the code of training since then cannot be noticed."
        )
    reported = [run["arm"] for run in read_study_json(study.folder).get("runs", [])]
    if dropped := [arm for arm in dict.fromkeys(reported) if arm not in study.arms]:
        notices.append(f"the new report replaces one with {', '.join(dropped)}. The earlier command restores it.")
    work = f"{study.folder}: {len(todo)} of {len(runs)} runs to do"
    if trained := sum(job.is_trained and not job.stale for job in todo):
        work += f", of which {trained} are trained and need only the probes"
    return "\n".join([*dict.fromkeys(notices), work, table(rows, left=2)])
