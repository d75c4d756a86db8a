"""The few seconds of probes that end a training run."""

import textwrap

from lab.cli import UserError, command
from lab.experiment import Experiment
from lab.generate import short_sample
from lab.probes.length import length
from lab.probes.options import SAMPLES
from lab.probes.order import order
from lab.probes.rows import Row, cell
from lab.probes.run import choose_lengths
from lab.probes.subject import Subject, longest
from lab.tracking import Tracker
from model import GPT

BUDGET = {"cpu": 4e11, "mps": 2e12, "cuda": 5e13}  # FLOPs for the long windows


def summarize(model: GPT, experiment: Experiment, tracker: Tracker) -> str:
    s, tokenizer, documents = experiment.settings, experiment.corpus.tokenizer, experiment.corpus.val.documents()
    L, budget, lines = s.block_size, BUDGET[model.embed.weight.device.type], []

    def cost(x: int) -> float:
        return x * (model.flops_per_token() / 3 + 2 * s.n_layer * s.n_embd * (x - L))

    wanted = [L, 2 * L, 4 * L, 16 * L]
    rows = {x: Row("length", "plain", x, note="too slow for a summary") for x in wanted}
    rows |= {
        x: Row("length", "plain", x, note="no held-out document is that long") for x in wanted if x > longest(documents)
    }
    try:
        lengths, reach = choose_lengths(documents, [x for x in wanted if x == L or cost(x) < budget / 2])
    except UserError:  # the held-out text is shorter than one window
        lengths = []
    if lengths:
        samples = max(2, min(SAMPLES, int(budget / sum(map(cost, lengths))) // (1 if model.config.causal else 4)))
        subject = Subject(model, tokenizer, documents, lengths, reach, samples=samples)
        rows |= {row.x: row for row in length(subject)}
    lines.append("Loss on the same held-out targets, in nats a token, with 95% intervals:")
    lines += [f"  {x // L:>2}x {x:>6} tokens  {cell(row)}  {row.note}".rstrip() for x, row in rows.items()]
    record = {f"summary/loss_{x // L}x": row.value for x, row in rows.items()}
    if lengths:
        [shuffled] = order(subject, ["shuffle"], most=1)
        lines.append(f"Shuffling all but the nearest word adds {cell(shuffled)}  {shuffled.note}".rstrip())
        record["summary/shuffle_cost"] = shuffled.value
    tracker.log({"iter": s.max_iters} | {key: value for key, value in record.items() if value is not None})
    if model.config.causal and documents:
        sample = short_sample(model, tokenizer, documents[0][:8].tolist())
        tracker.log_table("sample", ["text"], [[sample]])
        lines += ["A sample:", textwrap.indent(sample, "  ")]
        lines.append(f"Next: {command('sample', s.out_dir)}")
    return "\n".join([*lines, f"Next: {command('eval', s.out_dir)}"])
