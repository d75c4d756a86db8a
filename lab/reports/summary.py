"""A training run ends with a summary, which has a few seconds of probes and a sample."""

import json
import textwrap
from collections.abc import Callable, Iterable
from pathlib import Path

from data.files import write_text
from lab.cli import command
from lab.device import full_precision
from lab.plugins import plugin_flags
from lab.probes.exact import exact
from lab.probes.inputs import SAMPLES, ProbeInput, longest_supported
from lab.probes.length import length
from lab.probes.order import order
from lab.probes.rows import log_to_wandb
from lab.reports.tables import cell, tables
from lab.tracking import Tracker
from lab.training.experiment import Experiment
from model import GPT

Continuation = Callable[[GPT, list[int]], Iterable[int]]  # it draws the tokens that follow a prompt
TIMES = (1, 2, 4, 16)  # the context lengths, as multiples of the training length
BUDGET = {"cpu": 4e11, "mps": 2e12, "cuda": 5e13}  # the most FLOPs that the probe `length` may take


def window_flops(model: GPT, tokens: int) -> float:
    """Count the FLOPs of one forward pass over that many tokens."""
    config = model.config
    longer_attention = 2 * config.n_layer * config.n_embd * (tokens - config.block_size)
    return tokens * (model.flops_per_token() / 3 + longer_attention)


def affordable_input(model: GPT, experiment: Experiment) -> ProbeInput | None:
    """Choose the lengths and samples that fit the budget. Return None if the validation set is under one window."""
    L = model.config.block_size
    budget = BUDGET[model.device.type]
    documents = experiment.corpus.val.documents()
    affordable = [times * L for times in TIMES if times == 1 or window_flops(model, times * L) < budget / 2]
    lengths = [x for x in affordable if x <= longest_supported(documents, L)]
    if not lengths:
        return None
    samples = int(budget / sum(window_flops(model, tokens) for tokens in lengths))
    if not model.config.causal:  # it takes four windows for a sample
        samples //= 4
    samples = max(2, min(SAMPLES, samples))
    return ProbeInput(model, experiment.corpus.tokenizer, documents, lengths, lengths[-1], samples=samples)


@full_precision()  # training leaves TF32 on, and eval.py does not use it
def summarize(model: GPT, experiment: Experiment, tracker: Tracker, continuation: Continuation) -> str:
    """Probe the model briefly and sample from it. Log the results, and return them as text."""
    settings = experiment.settings
    next_step = f"Next: {command('eval', settings.out_dir, *plugin_flags(settings.plugin))}"
    if examples := experiment.corpus.examples:
        rows = list(exact(ProbeInput(model, examples.tokenizer, lengths=examples.usual_sizes, examples=examples)))
        log_to_wandb(tracker, rows, settings.block_size)
        return f"{tables(rows)}\n{next_step}"

    probe = affordable_input(model, experiment)
    rows = [*length(probe), *order(probe, ["shuffle"], most_intact=1)] if probe else []
    lines = ["Loss on the same held-out targets, in nats per token, with 95% intervals:"] if rows else []
    record = {}
    for row in rows:
        if row.probe == "length":
            times = row.x // settings.block_size
            lines.append(f"  {times:>2}x {row.x:>6} tokens  {cell(row)}  {row.note}".rstrip())
            record[f"summary/loss_{times}x"] = row.value
        else:
            lines.append(f"Shuffling all but the nearest word adds {cell(row)}  {row.note}".rstrip())
            record["summary/shuffle_cost"] = row.value
    if len(rows) <= len(TIMES):
        lines.append("Longer contexts are too slow for a summary, or too few held-out documents are that long.")
    line = {"iter": settings.max_iters} | {key: value for key, value in record.items() if value is not None}
    write_text(Path(settings.out_dir, "summary.jsonl"), json.dumps(line) + "\n")
    tracker.log(line)
    log_to_wandb(tracker, rows, settings.block_size)

    if model.config.causal:
        tokenizer = experiment.corpus.tokenizer
        tokens = continuation(model, [tokenizer.eot])  # a prompt from the user's text would reach wandb
        sample = "".join(tokenizer.stream(tokens, has_begun=False)).strip()
        tracker.log_table("sample", [["text"], [sample]])
        lines += ["A sample:", textwrap.indent(sample, "  ")]
        lines.append(f"Next: {command('sample', settings.out_dir, *plugin_flags(settings.plugin))}")
    return "\n".join([*lines, next_step])
