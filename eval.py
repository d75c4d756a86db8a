"""Measure how a trained model uses position: a table, eval.json and figures. The checkpoint is never changed.

python eval.py out/rope
python eval.py out/rope --probes=length --lengths=128,512,4096 --extend=plain,yarn
python eval.py out/rope --text "dog bites man" "man bites dog"
python eval.py config/studies/pretrained.py
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from data.errors import notice
from lab import checkpoint
from lab.cli import Parser, short_errors
from lab.device import out_of_memory, using_device
from lab.files import locked
from lab.inference.scoring import refuse_broken_weights
from lab.options import checked
from lab.plugins import plugged_in
from lab.probes.held_out import held_out_text
from lab.probes.options import EvalOptions, read_calls
from lab.probes.plots import draw_probes
from lab.probes.run import idle_options, probe_input, run_probes, tuning_loss
from lab.probes.store import add_results, read_results, results_folder, to_json
from lab.probes.tables import tables
from lab.probes.verdict import verdict_rows
from lab.provenance import model_origin, probing_origin, weights_hash
from lab.training.scaffold import mention_scaffold

MEMORY_ADVICE = "Lower --lengths or --batch_size."


def evaluate(
    run: str | Path | None = None, *, options: EvalOptions | None = None, **flags: Any
) -> list[dict[str, Any]]:
    """evaluate(run, probes=["length"]) is `python eval.py RUN --probes=length`. Returns this call's rows.

    A study passes `options`, already checked, in place of flags.
    """
    if str(run).endswith(".py"):
        return [row for call in read_calls(str(run)) for row in evaluate(**call | flags)]
    if options and flags:
        raise TypeError("options takes the place of flags")
    options = options or EvalOptions(**checked(EvalOptions, flags))
    run = checkpoint.find(run)
    with plugged_in(options.plugin), out_of_memory(MEMORY_ADVICE), using_device(options.device) as device:
        saved = checkpoint.load(run)
        model, tokenizer = checkpoint.unpack(saved)
        checkpoint.warn_of_changed_code(saved)
        mention_scaffold(saved)
        identity = {
            "weights": weights_hash(model.parameters()),
            "iter": saved["iter"],
            "posenc": model.posenc.spec,
            "origin": model_origin(model.posenc.spec, options.plugin) | probing_origin(),
        }
        model.to(device)
        refuse_broken_weights(model)

        text = held_out_text(run, saved, tokenizer, options)
        probe, left_out = probe_input(model, tokenizer, text, options, checkpoint.is_pretrained(run))
        for message in idle_options(probe, options):
            notice(message)

        folder = Path(options.out_dir or results_folder(run) / text.name)
        with locked(folder):
            read_results(folder / "eval.json")  # refuses a damaged file before the work, not after it
            rows = []
            for probe_rows in run_probes(probe, options, folder):
                rows += probe_rows
                add_results(folder, probe_rows, identity)  # at once, so that an interruption loses one probe at most
            rows += [*left_out, *verdict_rows(rows, model.config.block_size)]
            if options.half and text.documents:
                rows += tuning_loss(model, tokenizer, text.documents)
            all_rows = add_results(folder, rows, identity)
            if not options.no_figures:
                draw_probes(options.chosen_probes, rows, all_rows, model.config.block_size, folder)

    print(json.dumps(to_json(rows, **identity), indent=1) if options.json else tables(rows))
    notice(f"\n± is a 95% interval. Results and figures are in {folder}")
    return [asdict(row) for row in rows]


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        parser = Parser("eval", __doc__, EvalOptions)
        parser.add_run()
        evaluate(**parser.read(argv))


if __name__ == "__main__":
    main()
