"""Running the probes on one model: the text, the lengths and the methods that each one gets."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from data.corpus import Tokens
from data.tokenizer import Tokenizer
from lab.cli import progress_bar
from lab.inference.extend import USUAL_METHODS, Extension
from lab.inference.scoring import BATCH_TOKENS
from lab.probes.chunked import chunked
from lab.probes.decode import decode
from lab.probes.held_out import HeldOut
from lab.probes.hits import hits
from lab.probes.inputs import ProbeInput, choose_lengths, halves, longest, usual_lengths
from lab.probes.inspect import inspect
from lab.probes.length import length
from lab.probes.options import SAMPLES, EvalOptions
from lab.probes.order import order
from lab.probes.pairs import pairs
from lab.probes.position import position
from lab.probes.recall import recall
from lab.probes.rows import Row
from lab.probes.text import own_texts
from model import GPT

MEASURES: dict[str, Callable[[ProbeInput], Iterator[Row]]] = {
    "length": length,
    "position": position,
    "chunked": chunked,
    "order": order,
    "pairs": pairs,
    "recall": recall,
    "hits": hits,
    "decode": decode,
}


def probe_input(
    model: GPT, tokenizer: Tokenizer, text: HeldOut, options: EvalOptions, pretrained: bool
) -> tuple[ProbeInput, list[Row]]:
    """The options with their defaults, which are smaller for a pretrained model; and rows for what the text lacks."""
    L = model.config.block_size
    methods = options.extend or (["plain", "crop"] if pretrained else USUAL_METHODS)
    probe = ProbeInput(
        model,
        tokenizer,
        extensions=[Extension.parse(spec) for spec in methods],
        samples=options.samples or (4 if pretrained else SAMPLES),
        batch_tokens=options.batch_size * L or BATCH_TOKENS,
        synthetic=text.synthetic,
        training=text.training,
    )
    if not options.chosen_probes:
        return probe, []

    probe.documents = halves(text.documents)[1] if options.half else text.documents
    usual = usual_lengths(L, 4 if pretrained else 16)
    probe.lengths, probe.reach = choose_lengths(probe.documents, usual, options.lengths, options.reach)
    if "length" not in options.chosen_probes or options.lengths or options.reach:
        return probe, []
    note = f"the longest context that this text can supply is {longest(probe.documents):,} tokens"
    return probe, [Row("length", "plain", x, note=note) for x in usual if x not in probe.lengths]


def run_probes(probe: ProbeInput, options: EvalOptions, folder: Path) -> Iterator[Row]:
    """`folder` gets the pictures of `inspect`."""
    yield from own_texts(probe, options.text)
    cheap = ("length", "recall") if probe.synthetic else ("length",)  # unasked, only these try every method
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n}/{total} probes [{elapsed}{postfix}]"
    with progress_bar(total=len(options.chosen_probes), bar_format=layout, leave=False, miniters=0) as bar:
        scored = 0

        def advance(tokens: int) -> None:
            nonlocal scored
            scored += tokens
            bar.set_postfix_str(f"{scored:,} tokens scored")

        for name in options.chosen_probes:
            bar.set_description_str(name)
            extensions = probe.extensions if options.extend or name in cheap else [Extension()]
            chosen = replace(probe, extensions=extensions, progress=advance)
            yield from inspect(chosen, folder) if name == "inspect" else MEASURES[name](chosen)
            bar.update()


def tuning_loss(model: GPT, tokenizer: Tokenizer, documents: list[Tokens]) -> Iterator[Row]:
    """On the half of the text that no probe reads under --half. A study chooses learning rates by it."""
    unread = halves(documents)[0]
    size = min(model.config.block_size, longest(unread))
    return chunked(ProbeInput(model, tokenizer, unread, [size], size, samples=1024), "tuning")
