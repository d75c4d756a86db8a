"""The probes `length`, `chunked` and `position` are three ways to measure the loss against the context length."""

from collections.abc import Iterator
from functools import cache

import numpy as np

import probes
from data.examples import IGNORE, Window
from data.loader import Ids
from lab.inference.extend import Extension
from lab.inference.scoring import Floats
from lab.probes.inputs import ProbeInput
from lab.probes.rows import Row
from model import GPT
from posenc import EncodingError, require

TARGETS = 64  # this many tokens are scored at the end of each span
MASKED_TARGETS = 16  # they fit one window from a context of 64 on, so that more context is only added on the left
NO_CROP = "crop has no long window, so only the probe `length` measures it"


@probes.register("length", title="Loss on the same target tokens", x_name="context length")
def length(probe: ProbeInput) -> Iterator[Row]:
    """Score the same targets under each context length.

    The targets are the last TARGETS tokens of each span, and each sees over 3/4 of the context. A masked model is
    scored on the masked ones among the last MASKED_TARGETS tokens, in four times as many spans.
    """
    most_targets = TARGETS if probe.model.config.causal else MASKED_TARGETS
    # This limit makes the windows fit in the span at every length.
    targets = min(most_targets, max(1, probe.reach // 5))
    spans = probe.spans(probe.samples * TARGETS // most_targets, probe.reach, apart=targets)
    examples = spans.windows(probe.model)

    @cache  # the methods that change nothing at a length share the losses of the plain model
    def losses(model: GPT, context: int) -> list[Floats]:
        return tail_losses(probe, model, examples, targets, context)

    for extension in probe.extensions:
        for x in probe.lengths:
            context = min(x, probe.block_size) if extension.name == "crop" else x
            try:
                yield spans.row("length", extension, x, losses(extension.apply(probe.model, x), context))
            except EncodingError as error:
                yield Row("length", str(extension), x, note=str(error))


def tail_losses(probe: ProbeInput, model: GPT, examples: list[Window], targets: int, context: int) -> list[Floats]:
    """Return the losses of each example's last `targets` tokens under that context length."""
    windows = [window for example in examples for window in tail_windows(example, targets, context)]
    return by_span(probe.score(windows, model), len(examples))


def tail_windows(example: Window, targets: int, context: int) -> list[Window]:
    """Return windows of `context` tokens that together score the last `targets`, each from over 3/4 of a window."""
    inputs, all_targets = example
    first_target = len(inputs) - targets
    per_window = max(1, context // 4)
    windows: list[Window] = []
    for end in range(len(inputs), first_target, -per_window):
        start = end - context
        is_scored = np.arange(start, end) >= max(end - per_window, first_target)
        windows.append((inputs[start:end], np.where(is_scored, all_targets[start:end], IGNORE)))
    return windows[::-1]


def tail_contexts(targets: int, context: int) -> Ids:
    """Return how many tokens each target has before it in the windows of `tail_windows`."""
    from_end = np.arange(targets)[::-1]
    return context - from_end % max(1, context // 4)


def by_span(values: list[Floats], n_spans: int) -> list[Floats]:
    """Join the values of each span's windows. All spans have equally many."""
    per_span = len(values) // n_spans
    return [np.concatenate(values[start : start + per_span]) for start in range(0, len(values), per_span)]


@probes.register("chunked", title="Loss in disjoint windows", x_name="window in tokens")
def chunked(probe: ProbeInput, name: str = "chunked") -> Iterator[Row]:
    """Score the same text in disjoint windows of each length, as papers report it."""
    spans = probe.spans(max(1, probe.samples // 2), probe.reach, apart=probe.reach)
    examples = spans.windows(probe.model)
    sizes = [x for x in probe.lengths if x >= probe.block_size] or probe.lengths
    for extension in probe.extensions:
        for size in sizes:
            try:
                require(extension.name != "crop", NO_CROP)
                model = extension.apply(probe.model, size)
            except EncodingError as error:
                yield Row(name, str(extension), size, note=str(error))
                continue
            windows = [
                (inputs[start : start + size], targets[start : start + size])
                for inputs, targets in examples
                for start in range(0, probe.reach, size)
            ]
            yield spans.row(name, extension, size, by_span(probe.score(windows, model), len(spans)))


@probes.register("position", title="Loss along one long window", x_name="position")
def position(probe: ProbeInput) -> Iterator[Row]:
    """Score one long window, and give the mean loss in the stretch that ends at each x."""
    ends = stretch_ends(probe.block_size, max(probe.lengths))
    spans = probe.spans(probe.samples, probe.reach, apart=probe.reach)
    examples = spans.windows(probe.model)
    for extension in probe.extensions:
        size, why_shorter = longest_window(probe, extension)
        if size:
            windows = [(inputs[:size], targets[:size]) for inputs, targets in examples]
            losses = probe.score(windows, extension.apply(probe.model, size))
            # These are the positions of the losses.
            slots = [np.flatnonzero(targets != IGNORE) for _, targets in windows]
        for start, end in zip([0, *ends], ends):
            if end > size:
                yield Row("position", str(extension), end, note=why_shorter)
            else:
                stretches = [loss[(start <= slot) & (slot < end)] for loss, slot in zip(losses, slots)]
                yield spans.row("position", extension, end, stretches)


def stretch_ends(block_size: int, longest: int) -> list[int]:
    """Return positions that double up to the training length, and past it grow by the square root of 2."""
    exponents = [-3, -2, -1, *(k / 2 for k in range(2 * longest.bit_length()))]
    return sorted({min(longest, max(1, round(block_size * 2**exponent))) for exponent in exponents})


def longest_window(probe: ProbeInput, extension: Extension) -> tuple[int, str]:
    """Return the longest window that the method can score, and the reason if that is shorter than was asked for."""
    if extension.name == "crop":
        return 0, NO_CROP
    wanted = max(probe.lengths)
    why_shorter = ""
    for size in (wanted, min(wanted, probe.block_size)):
        try:
            extension.apply(probe.model, size)
            return size, why_shorter
        except EncodingError as error:
            why_shorter = str(error)
    return 0, why_shorter
