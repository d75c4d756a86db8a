"""Whether far context is used at all: the probe `recall`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from data.loader import IGNORE, Ids
from data.recall import SYMBOLS, symbol_ids
from lab.extend import Extension
from lab.probes.rows import Row
from lab.probes.subject import Draw, Subject
from lab.scoring import Floats
from posenc import EncodingError

ENOUGH = 0.25  # in nats gained or in accuracy: a model that stays under this has not learnt to copy
CANNOT = "this model cannot recall even inside its training length, so these rows say nothing about its reach"


def recall(s: Subject) -> Iterator[Row]:
    """A span ends the window, and stood there before, x tokens earlier. Its first quarter is the cue, and not scored.

    On text: the nats gained, against another span in the earlier place. On the recall task: the accuracy.
    """
    L = s.block_size
    size = min(16, L // 4)
    distances = [
        x for x in (L * 2**k // 4 for k in range(20)) if x + size <= max(*s.lengths, L) and x + size <= s.reach
    ]
    if not s.model.config.causal or size < 2 or not distances:
        yield Row(
            "recall", "plain", 0, note="recall needs a causal model, and a block_size and a text of 8 tokens or more"
        )
        return
    if s.synthetic:
        symbols = symbol_ids(s.tokenizer).astype(np.uint32)
        # Drawn from the end, so that the targets do not depend on the reach.
        spans = [np.random.default_rng(i).choice(symbols, s.reach + 1)[::-1] for i in range(2 * s.samples)]
        draw = Draw(spans, list(range(len(spans))))
    else:
        draw = s.draw(max(2, s.samples), s.reach, size)
    texts = np.stack(draw.spans).astype(np.int64)

    def score(planted: Ids, x: int, extension: Extension) -> list[Floats]:
        window = texts[:, -min(s.reach, max(L, x + size)) - 1 :].copy()
        window[:, -size - x : -x] = planted
        targets = window[:, 1:].copy()
        targets[:, : -(size - max(1, size // 4))] = IGNORE
        return s.score_extended(list(zip(window[:, :-1], targets)), extension, hits=s.synthetic)

    @cache
    def measure(x: int, extension: Extension) -> list[Floats]:
        if extension != Extension() and x + size <= L and extension.apply(s.model, L) is s.model:
            return measure(x, Extension())  # the method changes nothing at this length
        values = score(texts[:, -size:], x, extension)
        if s.synthetic:
            return values
        other = np.roll(texts[:, -size:], len(texts) // 2, 0) if len(texts) > 1 else texts[:, :size]
        return [control - value for control, value in zip(score(other, x, extension), values)]

    rows, unit = [], "accuracy" if s.synthetic else "nats/token"
    for extension, x in product(s.extensions, distances):
        try:
            rows.append(draw.row("recall", extension, x, measure(x, extension), unit))
        except EncodingError as error:
            rows.append(Row("recall", str(extension), x, note=str(error)))
    inside = [np.concatenate(measure(x, Extension())).mean() for x in distances if x + size <= L]
    unable = bool(inside) and max(inside) < ENOUGH
    yield from (replace(row, note=CANNOT) if unable and row.value is not None else row for row in rows)
    if s.synthetic:
        yield from (Row("recall", "chance", x, 1 / len(SYMBOLS), unit="accuracy", targets=draw.hash) for x in distances)
