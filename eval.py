"""Measure how a trained model uses position: a table, eval.json and figures. The checkpoint is never changed.

python eval.py out/rope
python eval.py out/rope --probes=length --lengths=128,512,4096 --extend=plain,yarn
python eval.py out/rope --text "dog bites man" "man bites dog"
python eval.py out/rope out/alibi
python eval.py config/studies/pretrained.py
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch

from data.errors import UserError, notice
from lab import checkpoint
from lab.cli import Parser, short_errors
from lab.configs import folder_name
from lab.device import out_of_memory, using_device
from lab.folders import owning
from lab.inference.extend import borrowed
from lab.inference.scoring import refuse_broken_weights
from lab.options import as_list, checked
from lab.plugins import plugged_in
from lab.probes.held_out import LoadedRun, probed_text, share_text
from lab.probes.options import EvalOptions, check_probes, list_probes, read_calls
from lab.probes.rows import Row, add_results, read_results, results_folder, to_json, write_token_losses
from lab.probes.run import run_probes
from lab.provenance import outputs, probing_origin, weights_hash
from lab.reports.comparison import comparison_folder, short_names, write_comparison
from lab.reports.figures import draw_probes
from lab.reports.pictures import draw_attention
from lab.reports.tables import tables
from lab.training.scaffold import warn_of_scaffold
from model import GPT

MEMORY_ADVICE = "Lower --lengths or --batch_size."
CLOSING = "Each interval is at 95% confidence. Results and figures are in"


def evaluate(
    run: str | Path | Sequence[str | Path] | None = None,
    *,
    model: GPT | None = None,
    options: EvalOptions | None = None,
    **flags: Any,
) -> list[dict[str, Any]]:
    """Probe a run, and return this call's rows. The keywords are the script's flags, as in probes=["length"].

    A list of runs is compared with its first. A `model` that was changed in memory takes the place of the run's own.
    A study passes `options`, already checked, in place of flags.
    """
    names = as_list(run) or [None]
    is_config = any(str(name).endswith(".py") for name in names)
    if model is not None:
        if is_config or len(names) > 1 or not isinstance(model, GPT):
            raise UserError("model= takes a GPT, not compiled, and goes with one run: not several, or a config file.")
        flags = {"device": str(model.device)} | flags
    if is_config:
        if len(names) > 1:
            raise UserError("a config file lists calls of its own. Give it alone, or give only runs.")
        return [row for call in read_calls(str(names[0])) for row in evaluate(**call | flags)]
    options = options or EvalOptions(**checked(EvalOptions, flags))
    with plugged_in(options.plugin), out_of_memory(MEMORY_ADVICE), using_device(options.device) as device:
        check_probes(options.probes)
        runs = [load_run(checkpoint.find(name), options) for name in names]
        share_text(runs, options)
        if len(runs) > 1:
            return evaluate_several(runs, options, device)
        if model is not None:
            return evaluate_edited(runs[0], model, options, device)
        return evaluate_one(runs[0], options, device)


def load_run(name: str, options: EvalOptions) -> LoadedRun:
    saved = checkpoint.load(name)
    model, tokenizer = checkpoint.unpack(saved)
    refuse_broken_weights(model)
    stale_reason = checkpoint.check_model(saved, options.stale)
    warn_of_scaffold(saved)
    identity = {
        "weights": weights_hash(model.parameters()),
        "iter": saved["iter"],
        "posenc": model.posenc.spec,
        "origin": {"the model": outputs(model)} | probing_origin(options.plugin),
        "stale_reason": stale_reason,
    }
    text = probed_text(name, saved, tokenizer, options)
    return LoadedRun(name, model, tokenizer, text, checkpoint.is_pretrained(name), identity)


def evaluate_one(run: LoadedRun, options: EvalOptions, device: torch.device) -> list[dict[str, Any]]:
    folder = Path(options.out_dir or run.folder)
    with owning(folder, "eval"), borrowed(run.model, device):
        read_results(folder / "eval.json")  # this refuses a damaged file before the work begins
        rows = []
        for new_rows in run_probes(run, [run], options, folder):
            rows += new_rows
            # Each probe's rows are saved as it ends, so that an interruption loses little.
            all_rows = add_results(folder, new_rows, run.identity)
        show_texts(run, rows, options, folder)
        if not options.no_figures:
            draw_probes(rows, all_rows, run.model.config.block_size, folder)

    records = [row.record() for row in rows]
    print(json.dumps(to_json(records, **run.identity), indent=1) if options.json else tables(rows))
    notice(f"\n{CLOSING} {folder}")
    return records


def evaluate_edited(run: LoadedRun, model: GPT, options: EvalOptions, device: torch.device) -> list[dict[str, Any]]:
    """Probe a model that was edited in memory. No hash can identify such an edit, so its rows join no earlier ones."""
    name = f"edited-{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(options.out_dir or run.folder / name)
    _, stored = read_results(folder / "eval.json")
    is_own = folder.resolve() in (run.folder.resolve(), results_folder(run.name).resolve())
    if is_own or not stored.get("weights", name).startswith("edited"):
        raise UserError(f"{folder} is for a stored model's own results. With model=, give another out_dir, or none.")
    with borrowed(model, device):
        refuse_broken_weights(model)
    identity = run.identity | {"weights": name, "posenc": model.posenc.spec, "origin": {}}
    edited = replace(run, model=model, identity=identity)
    return evaluate_one(edited, replace(options, out_dir=str(folder)), device)


def evaluate_several(runs: list[LoadedRun], options: EvalOptions, device: torch.device) -> list[dict[str, Any]]:
    """Probe the runs on the same targets. Each run's own eval.json stays as it is, since its targets may be others."""
    folder = Path(options.out_dir or comparison_folder(runs))
    with owning(folder, "eval"):
        rows_by_run = []
        for run, label in zip(runs, short_names(runs)):
            notice(f"probing {run.name}")
            own_folder = folder / folder_name(label)
            with borrowed(run.model, device):  # the model then returns to the CPU, to make room for the next
                batches = run_probes(run, runs, options, own_folder)
                rows_by_run.append([row for batch in batches for row in batch])
                show_texts(run, rows_by_run[-1], options, own_folder)
        result, shown = write_comparison(runs, rows_by_run, folder, draws=not options.no_figures)

    print(json.dumps(result, indent=1) if options.json else shown)
    notice(f"\n{CLOSING} {folder}")
    return result["rows"]


def show_texts(run: LoadedRun, rows: list[Row], options: EvalOptions, folder: Path) -> None:
    if options.text:
        write_token_losses(folder, rows)
        if not options.no_figures:
            draw_attention(run.model, run.tokenizer, options.text, folder)


def main(argv: Sequence[str] | None = None) -> None:
    common = "probes lengths extend text data samples out_dir json device plugin"
    with short_errors():
        parser = Parser("eval", __doc__, EvalOptions, common=common, lists=[list_probes()])
        parser.add_run(several=True)
        evaluate(**parser.read(argv))


if __name__ == "__main__":
    main()
