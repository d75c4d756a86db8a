"""This module runs the probes on one model, each with its lengths and extension methods."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from inspect import signature
from numbers import Real
from pathlib import Path

import numpy as np
import torch

from data.corpus import Tokens
from data.errors import UserError
from lab.cli import progress_bar
from lab.inference.extend import USUAL_METHODS, Extension
from lab.inference.scoring import BATCH_TOKENS, consecutive_ids_note
from lab.probes import decode, exact, hits, order, pairs, recall  # noqa: F401 (they register their probes)
from lab.probes.held_out import LoadedRun
from lab.probes.inputs import FEW_DOCUMENTS, SAMPLES, ProbeInput, choose_lengths, longest, usual_lengths
from lab.probes.length import chunked
from lab.probes.options import EvalOptions
from lab.probes.rows import USUAL_PROBES, Row
from lab.probes.text import own_texts
from lab.probes.verdict import verdict_rows
from posenc import EncodingError, require
from probes import PROBES

PRETRAINED_SAMPLES = 4
PRETRAINED_TIMES = 4  # by default, a pretrained model is scored up to this multiple of its training length
LONG_CONTEXT = ("length", "position", "chunked", "recall", "hits", "hits_near", "hits_other", "passkey")


def make_input(run: LoadedRun, compared: Sequence[LoadedRun], options: EvalOptions, folder: Path) -> ProbeInput:
    """Return the input of a run's probes. Its defaults suit all the `compared` runs, so that they share targets."""
    text = run.text
    has_pretrained = any(other.is_pretrained for other in compared)  # such a model is large, and gets less work
    methods = ["plain", "crop"] if has_pretrained else USUAL_METHODS
    if text.examples or len(compared) > 1:
        methods = ["plain"]
    probe = ProbeInput(
        run.model,
        run.tokenizer,
        text.documents,
        extensions=[Extension.parse(spec) for spec in options.extend or methods],
        samples=options.samples or (PRETRAINED_SAMPLES if has_pretrained else SAMPLES),
        batch_tokens=options.batch_size * run.model.config.block_size or BATCH_TOKENS,
        synthetic=text.synthetic,
        training=text.training,
        trained=text.trained,
        examples=text.examples,
        folder=folder,
    )
    if text.examples:
        probe.lengths = sorted(options.lengths) or text.examples.usual_sizes
        if options.half and not text.examples.name:  # the other half of a file's examples is kept for tuning
            probe.examples = replace(text.examples, val=text.examples.val[1::2])
    elif options.runs_probes:
        texts = [other.text.documents for other in compared]
        block_sizes = [other.model.config.block_size for other in compared]
        times = PRETRAINED_TIMES if has_pretrained else 16
        probe.lengths, probe.reach = choose_lengths(texts, block_sizes, options.lengths, options.reach, times)
    return probe


def run_probes(
    run: LoadedRun, compared: Sequence[LoadedRun], options: EvalOptions, folder: Path
) -> Iterator[list[Row]]:
    """Yield the rows of each probe as it ends, and then the verdict and the loss for tuning."""
    probe = make_input(run, compared, options, folder)
    usual = ["exact"] if probe.examples else [name for name in USUAL_PROBES if name != "inspect" or len(compared) == 1]
    names = (options.probes or usual) if options.runs_probes else []
    if options.text:
        yield with_notes(own_texts(probe, options.text), run, probe)

    rows = []
    for name in names:
        takes_methods = options.extend or name == "length" or (name == "recall" and probe.synthetic)
        extensions = probe.extensions if takes_methods else [Extension()]
        with progress_bar(desc=name, unit=" tokens", leave=False) as bar:
            new_rows = measure(name, replace(probe, extensions=extensions, progress=bar.update))
            rows += new_rows
            # These two probes choose a default factor otherwise than `length` does, and a verdict is about one model.
            refitted = [extension for extension in extensions if extension.follows_length]
            if refitted and name in ("hits", "recall") and "length" in names:
                rows += measure(name, replace(probe, extensions=refitted, progress=bar.update, for_verdict=True))
        yield with_notes(new_rows, run, probe)
    if "length" in names and len(compared) == 1 and not (options.lengths or options.reach or probe.examples):
        wanted = usual_lengths([probe.block_size], PRETRAINED_TIMES if run.is_pretrained else 16)
        yield [left_out(probe.documents, x) for x in wanted if x not in probe.lengths]
    yield with_notes(verdict_rows(rows, probe.block_size), run, probe)

    if options.half and run.text.examples:  # a study chooses its learning rates by the row `tuning`
        windows = [window for _, window in run.text.examples.val[::2]]
        yield [Row("tuning", "plain", 0, float(np.concatenate(probe.score(windows)).mean()))]
    elif run.text.tuning:
        size = min(probe.block_size, longest(run.text.tuning))
        yield list(chunked(ProbeInput(run.model, run.tokenizer, run.text.tuning, [size], size, samples=1024), "tuning"))


def measure(name: str, probe: ProbeInput) -> list[Row]:
    """Run a registered probe. If it does not apply, one row says why."""
    function, unit, *_ = PROBES[name]
    try:
        is_for_text = name in (*USUAL_PROBES, "passkey")
        require(not (probe.examples and is_for_text), f"{name} needs running text, which --data can name")
        required = [each for each in signature(function).parameters.values() if each.default is each.empty]
        if len(required) == 1:  # a built-in probe takes the ProbeInput, and makes its own rows
            return list(function(probe))
        documents = [tokens.astype(np.int64) for tokens in probe.documents]
        rows = []
        with torch.no_grad():
            for x, numbers in function(probe.model, probe.tokenizer, documents):
                values = [np.array([] if number is None else [float(number)]) for number in numbers]
                if len(values) != len(documents) or not isinstance(x, Real):
                    raise UserError(f"the probe {name} must yield a number x, and a number or None for each document.")
                row = exact.one_each(documents).row(name, "plain", np.array(x).item(), values, unit)
                rows.append(replace(row, over=row.over and "documents"))
        return rows
    except EncodingError as error:
        return [Row(name, "plain", 0, note=str(error))]


def with_notes(rows: Iterable[Row], run: LoadedRun, probe: ProbeInput) -> list[Row]:
    """Note on each row if the model is stale, or if it was given other position ids than it was trained on."""
    noted = []
    for row in rows:
        notes = [row.note]
        if row.probe in LONG_CONTEXT and row.value is not None and "crop" not in row.variant:
            notes.append(consecutive_ids_note(run.model, max(probe.lengths) if row.probe == "position" else row.x))
        if reason := run.identity.get("stale_reason"):
            notes.append(f"stale: {reason}")
        noted.append(replace(row, note="; ".join(filter(None, notes))))
    return noted


def left_out(documents: list[Tokens], length: int) -> Row:
    note = f"fewer than {FEW_DOCUMENTS} held-out documents are this long; --lengths scores those few"
    if length > longest(documents):
        note = f"the longest context that this text can supply is {longest(documents):,} tokens"
    return Row("length", "plain", length, note=note)
