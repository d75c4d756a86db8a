"""What happens past the training length: the probes `length`, `position` and `chunked`."""

from collections.abc import Iterator

import numpy as np

from data.loader import IGNORE, examples
from lab.extend import Extension
from lab.probes.rows import Row
from lab.probes.subject import Subject
from lab.scoring import Floats, Window, mask_id
from posenc import EncodingError

TARGETS = 64  # at the end of each span
MASKED_TARGETS = 16  # they fit one window from a context of 64 on, so that more context is only added on the left


def tail_windows(span: Window, targets: int, context: int) -> list[Window]:
    """Windows of `context` tokens that score the last `targets` of a span, each with over 3/4 of that context."""
    (x, y), group, windows = span, max(1, context // 4), []
    for end in range(len(x), len(x) - targets, -group):
        scored = np.arange(end - context, end) >= max(end - group, len(x) - targets)
        windows.append((x[end - context : end], np.where(scored, y[end - context : end], IGNORE)))
    return windows


def joined(values: list[Floats], spans: int) -> list[Floats]:
    """The windows' values, span by span."""
    each = len(values) // spans
    return [np.concatenate(values[a : a + each]) for a in range(0, len(values), each)]


def length(s: Subject) -> Iterator[Row]:
    """The same targets under more and more context."""
    most = TARGETS if s.model.config.causal else MASKED_TARGETS
    targets = min(most, max(1, s.reach // 5))  # so that at every length, the windows fit in the span
    draw = s.draw(s.samples * TARGETS // most, s.reach, targets)
    spans = list(zip(*examples(np.stack(draw.spans), mask_id(s.model))))
    plain: dict[int, list[Floats]] = {}  # shared by the methods wherever they change nothing
    for extension in s.extensions:
        for x in s.lengths:
            try:
                model = extension.apply(s.model, x)
            except EncodingError as error:
                yield Row("length", str(extension), x, note=str(error))
                continue
            context = min(x, s.block_size) if extension.name == "crop" else x
            values = plain.get(context) if model is s.model else None
            if values is None:
                windows = [window for span in spans for window in tail_windows(span, targets, context)]
                values = joined(s.score(windows, model), len(spans))
            if model is s.model:
                plain[context] = values
            yield draw.row("length", extension, x, values)


def refuse_crop(extension: Extension) -> None:
    if extension.name == "crop":
        raise EncodingError("crop has no long window; the length probe measures it")


def position(s: Subject) -> Iterator[Row]:
    """The loss along one window, in stretches that end at x."""
    L, longest = s.block_size, max(s.lengths)
    doublings = [-3, -2, -1, *(k / 2 for k in range(2 * longest.bit_length()))]  # finer past the training length
    edges = sorted({min(longest, max(1, round(L * 2**k))) for k in doublings})
    draw = s.draw(s.samples, s.reach, s.reach)
    inputs, targets = examples(np.stack(draw.spans), mask_id(s.model))
    for extension in s.extensions:
        note, done = "", 0
        for size in (longest, min(longest, L)):  # an encoding that ends with its table still has the first part
            try:
                refuse_crop(extension)
                values = s.score(list(zip(inputs[:, :size], targets[:, :size])), extension.apply(s.model, size))
                done = size
                break
            except EncodingError as error:
                note = str(error)
        for a, b in zip([0, *edges], edges):
            if b > done:
                yield Row("position", str(extension), b, note=note)
            else:
                stretch = [v[(y[:a] != IGNORE).sum() : (y[:b] != IGNORE).sum()] for v, y in zip(values, targets)]
                yield draw.row("position", extension, b, stretch)


def chunked(s: Subject, probe: str = "chunked") -> Iterator[Row]:
    """The same text cut into disjoint windows of x tokens, whose first tokens have little context."""
    draw = s.draw(max(1, s.samples // 2), s.reach, s.reach)
    spans = list(zip(*examples(np.stack(draw.spans), mask_id(s.model))))
    for extension in s.extensions:
        for x in [x for x in s.lengths if x >= s.block_size] or s.lengths:
            windows = [(i[a : a + x], t[a : a + x]) for i, t in spans for a in range(0, s.reach, x)]
            try:
                refuse_crop(extension)
                yield draw.row(probe, extension, x, joined(s.score(windows, extension.apply(s.model, x)), len(spans)))
            except EncodingError as error:
                yield Row(probe, str(extension), x, note=str(error))
