"""The probe `recall` measures whether a model can copy a span from a given distance.

A span of 16 tokens (L / 4 at most) ends the window, and is planted x tokens earlier too. Its first quarter is the cue,
and is not scored. Inside the training length, the window has L tokens.
On text the value is the nats gained, against another span in the earlier place. On the recall task it is the accuracy.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

import probes
from data.examples import IGNORE
from data.loader import Ids
from data.recall import SYMBOLS, symbol_ids
from lab.inference.extend import Extension, room_note
from lab.inference.scoring import Floats
from lab.probes.inputs import SAMPLES, ProbeInput, Spans, longest_supported, usual_lengths
from lab.probes.rows import Row
from lab.training.experiment import Experiment
from model import GPT
from posenc import EncodingError

ENOUGH = 0.25  # a model that gains fewer nats, or has a lower accuracy, has not learnt to copy
COPY_BUDGET = 0.015  # the share of the training between two validations that `copy_gain` may cost
CANNOT = "this model cannot recall even inside its training length, so these rows say nothing about its reach"


@probes.register("recall", title="Recall of a span that occurred before", x_name="distance in tokens")
def recall(probe: ProbeInput) -> Iterator[Row]:
    L = probe.window
    size, distances = size_and_distances(probe)
    if not distances:
        needed = "windows of 8 tokens or more" if probe.model.config.causal else "a causal model"
        yield Row("recall", "plain", 0, note=f"recall needs {needed}")
        return
    spans = recall_spans(probe, size)
    texts = np.stack(spans.tokens).astype(np.int64)
    unit = "accuracy" if probe.synthetic else "nats/token"

    measure = cache(partial(recall_at, probe, texts, size))
    inside = [np.concatenate(measure(x, Extension())).mean() for x in distances if x + size <= L]
    is_unable = bool(inside) and max(inside) < ENOUGH
    for extension in probe.extensions:
        for distance in distances:
            try:
                row = spans.row("recall", extension, distance, measure(distance, extension), unit)
            except EncodingError as error:
                row = Row("recall", str(extension), distance, note=str(error))
            if row.value is not None:
                notes = [CANNOT if is_unable else row.note, room_note(extension, distance + size, probe.block_size)]
                row = replace(row, note="; ".join(filter(None, notes)))
            yield row
    if probe.synthetic:
        for distance in distances:
            yield Row("recall", "chance", distance, 1 / len(SYMBOLS), unit=unit, targets=spans.hash)


def copy_gain(model: GPT, experiment: Experiment) -> float | None:
    """Return the recall at a quarter of the training length, for training's validations, or None if there is none.

    It has the default targets of eval.py, or fewer where those would slow the training.
    """
    settings, corpus = experiment.settings, experiment.corpus
    L = settings.block_size
    documents = corpus.val.documents()
    reach = max((x for x in usual_lengths([L]) if x <= longest_supported(documents, L)), default=0)
    # An update costs three forward passes.
    passes_trained = 3 * settings.step_sequences * min(settings.eval_interval, settings.max_iters)
    samples = min(SAMPLES, max(2, int(COPY_BUDGET * passes_trained / 2)))  # a sample takes two passes
    probe = ProbeInput(
        model, corpus.tokenizer, documents, [L], reach, samples=samples, synthetic=settings.data == "recall"
    )
    size, distances = size_and_distances(probe)
    if corpus.examples or not distances:
        return None
    texts = np.stack(recall_spans(probe, size).tokens).astype(np.int64)
    return float(np.concatenate(recall_at(probe, texts, size, distances[0], Extension())).mean())


def size_and_distances(probe: ProbeInput) -> tuple[int, list[int]]:
    """Return the size of the planted span, and the distances that fit. There are none if the probe does not apply."""
    L = probe.window
    size = min(16, L // 4)
    if size < 2 or not probe.model.config.causal:
        return size, []
    longest_window = min(max(*probe.lengths, L), probe.reach)
    return size, [x for x in (L * 2**k // 4 for k in range(20)) if x + size <= longest_window]


def recall_spans(probe: ProbeInput, size: int) -> Spans:
    if not probe.synthetic:
        return probe.spans(max(2, probe.samples), probe.reach, apart=size)
    symbols = symbol_ids(probe.tokenizer).astype(np.uint32)
    spans = Spans()
    for i in range(2 * probe.samples):
        # Drawn backwards, the targets do not depend on the reach.
        backwards = np.random.default_rng(i).choice(symbols, probe.reach + 1)
        spans.add(backwards[::-1], i)
    return spans


def recall_at(probe: ProbeInput, texts: Ids, size: int, distance: int, extension: Extension) -> list[Floats]:
    """Return the scores of the last `size` tokens of each text (N, reach + 1), without those of the cue."""
    endings = texts[:, -size:]
    repeated = score_planted(probe, texts, endings, distance, extension)
    if probe.synthetic:
        return repeated
    others = np.roll(endings, len(texts) // 2, 0) if len(texts) > 1 else texts[:, :size]
    controls = score_planted(probe, texts, others, distance, extension)
    return [control - loss for control, loss in zip(controls, repeated)]


def score_planted(probe: ProbeInput, texts: Ids, planted: Ids, distance: int, extension: Extension) -> list[Floats]:
    size = planted.shape[1]
    context = min(probe.reach, max(probe.window, distance + size))
    model = probe.far_model(extension, context, judged_at=2 * distance)
    windows = texts[:, -context - 1 :].copy()
    windows[:, -size - distance : -distance] = planted
    if extension.name == "crop":
        windows = windows[:, -probe.block_size - 1 :]
    n_scored = size - max(1, size // 4)
    targets = windows[:, 1:].copy()
    targets[:, :-n_scored] = IGNORE
    return probe.score(list(zip(windows[:, :-1], targets)), model, accuracy=probe.synthetic)
