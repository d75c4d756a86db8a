"""The probes `exact` and `passkey` measure the share of questions whose whole greedy answer is right.

A greedy answer is right exactly when each of its tokens is the likeliest after the right ones before it, so one pass
over the right answer decides it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

import probes
from data.errors import UserError
from data.examples import IGNORE, Window
from lab.inference.extend import Extension
from lab.probes.inputs import ProbeInput, Spans
from lab.probes.rows import Row
from posenc import EncodingError, require

DEPTHS = (0, 0.25, 0.5, 0.75, 1)  # the key is planted at these shares of the text
NEEDLE = " The pass key is {key}. Remember it."
QUESTION = " What is the pass key? The pass key is"


@probes.register("exact", title="Share of examples whose whole answer is right", x_name="size")
def exact(probe: ProbeInput) -> Iterator[Row]:
    require(probe.model.config.causal, "exact needs a causal model")
    if probe.examples is None:
        raise EncodingError("exact needs examples with answers: give --data=task:NAME, or files and --answer_key")
    for extension, size in product(probe.extensions, probe.lengths):
        try:
            for variant, windows in probe.examples.tests(size, 10 * probe.samples):
                yield share_row(probe, "exact", variant_name(variant, extension), size, windows, extension)
        except UserError as error:  # the task has no examples of this size
            yield Row("exact", str(extension), size, note=str(error))


@probes.register("passkey", title="Share of planted keys that the model repeats", x_name="context length")
def passkey(probe: ProbeInput) -> Iterator[Row]:
    """Plant a number of five digits in held-out text, and ask for it at the end (Mohtashami and Jaggi 2023)."""
    require(probe.model.config.causal, "passkey needs a causal model")
    spans = probe.spans(probe.samples, probe.reach, apart=16)
    keys = np.random.default_rng(0).integers(10_000, 100_000, len(spans))

    def continuing(text: str) -> list[int]:
        return probe.tokenizer.encode_piece(text, first=False).tolist()

    try:
        question = continuing(QUESTION)
        planted = [(continuing(NEEDLE.format(key=key)), continuing(f" {key}")) for key in keys]
    except UserError as error:  # a char vocabulary may lack these letters
        raise EncodingError(str(error)) from None
    shortest = 1 + len(question) + max(len(needle) + len(answer) for needle, answer in planted)
    for extension, length in product(probe.extensions, probe.lengths):
        if length < shortest:
            yield Row("passkey", str(extension), length, note=f"the key and the question need {shortest} tokens")
            continue
        by_depth = []
        for depth in DEPTHS:
            windows: list[Window] = []
            for span, (needle, answer) in zip(spans.tokens, planted):
                filler = span[len(span) - (length - len(needle + question + answer)) :].tolist()
                place = round(depth * len(filler))
                tokens = np.array([probe.tokenizer.eot, *filler[:place], *needle, *filler[place:], *question, *answer])
                windows.append((tokens[:-1], np.where(np.arange(length) >= length - len(answer), tokens[1:], IGNORE)))
            name = variant_name(f"depth={depth}", extension)
            by_depth.append(share_row(probe, "passkey", name, length, windows, extension))
        totals = [row.totals.sums for row in by_depth if row.totals]
        if totals:  # the mean over the depths, for each text
            row = one_each(spans.tokens).row("passkey", extension, length, list(np.transpose(totals)), "share")
            yield replace(row, over="examples")
        yield from by_depth if totals else [replace(by_depth[0], variant=str(extension))]


def variant_name(test: str, extension: Extension) -> str:
    if not test:
        return str(extension)
    return test if extension.name == "plain" else f"{test} {extension}"


def share_row(probe: ProbeInput, name: str, variant: str, x: int, windows: Sequence[Window], method: Extension) -> Row:
    try:
        require(bool(windows), "no held-out example has this size")
        if method.name == "crop":
            require(all(len(window) == 2 for window in windows), "crop would cut off an example's own position ids")
            L = probe.block_size
            require(all((targets[:-L] == IGNORE).all() for _, targets in windows), "the answer is too long to crop")
            windows = [(inputs[-L:], targets[-L:]) for inputs, targets in windows]
        needed = max(int(window[2].max()) + 1 if len(window) == 3 else len(window[0]) for window in windows)
        hits = probe.score(windows, method.apply(probe.model, needed), accuracy=True)
    except EncodingError as error:
        return Row(name, variant, x, note=str(error))
    are_right = [np.array([float(own.all())]) for own in hits]
    row = one_each([window[1] for window in windows]).row(name, variant, x, are_right, "share")
    return replace(row, over="examples")


def one_each(texts: Sequence[np.ndarray]) -> Spans:
    """Return spans in which each text is a document of its own, so that an interval is over the texts."""
    return Spans(list(texts), list(range(len(texts))))
