"""Preparing several models to score the same targets: one text, and one set of lengths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from data.errors import UserError, notice
from data.overlap import trained_on
from data.tokenizer import Tokenizer
from lab.probes.held_out import HeldOut
from lab.probes.inputs import choose_lengths, halves, supported, usual_lengths
from lab.probes.options import PRETRAINED_SAMPLES, EvalOptions
from model import GPT


@dataclass
class LoadedRun:
    name: str  # as the user gave it
    encoding: str  # as it was given in training
    model: GPT
    tokenizer: Tokenizer
    text: HeldOut
    is_pretrained: bool
    identity: dict[str, Any]  # what made it, for the results' file

    def shares_tokens_with(self, other: "LoadedRun") -> bool:
        return self.tokenizer.vocab == other.tokenizer.vocab


def share_text(runs: Sequence[LoadedRun]) -> None:
    """Runs with one tokenizer get the held-out text of the first that was trained here, less what any other saw."""
    groups: list[list[LoadedRun]] = []
    for run in runs:
        if group := next((group for group in groups if group[0].shares_tokens_with(run)), None):
            group.append(run)
        else:
            groups.append([run])

    for group in groups:
        trained = [run for run in group if not run.is_pretrained]
        owner = (trained or group)[0]
        text = owner.text
        for run in trained[1:]:
            text = without_training_text(text, run, owner)
        for run in group:
            run.text = text


def without_training_text(text: HeldOut, run: LoadedRun, owner: LoadedRun) -> HeldOut:
    held_out = {tokens.tobytes() for tokens in run.text.documents}
    is_seen = [tokens.tobytes() not in held_out for tokens in text.documents]
    if not any(is_seen):
        return text
    notice(f"{run.name} has other held-out text, and is scored on that of {owner.name}")
    if run.text.training:  # under --data there is none, and each run has already left out what it was trained on
        is_seen = trained_on(text.documents, run.text.training)
    if all(is_seen):
        raise UserError(
            f"{run.name} was trained on the held-out text of {owner.name}. Give text that is new to both as --data."
        )
    if any(is_seen):
        notice(f"left out {sum(is_seen):,} document(s) that {run.name} was trained on")
    return replace(text, documents=[tokens for tokens, seen in zip(text.documents, is_seen) if not seen])


def shared_options(runs: Sequence[LoadedRun], options: EvalOptions) -> EvalOptions:
    """With every default settled that would depend on the model."""
    if not options.chosen_probes:
        return options
    has_pretrained = any(run.is_pretrained for run in runs)
    block_sizes = {run.model.config.block_size for run in runs}
    fitting = sorted({x for size in block_sizes for x in usual_lengths(size, 4 if has_pretrained else 16)})
    texts = [halves(run.text.documents)[1] if options.half else run.text.documents for run in runs]
    if not options.reach:
        for run, documents in zip(runs, texts):
            fitting = supported(documents, fitting, max(block_sizes), run.text.rules) or fitting
    lengths, reach = choose_lengths(texts[0], fitting, options.lengths, options.reach)
    return replace(
        options,
        probes=options.probes or tuple(probe for probe in options.chosen_probes if probe != "inspect"),
        lengths=tuple(lengths),
        reach=reach,
        samples=options.samples or (PRETRAINED_SAMPLES if has_pretrained else 0),
    )
