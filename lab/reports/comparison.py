"""eval.py compares several runs as the arms of a study with one seed, whose baseline is the first run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data.errors import notice
from data.files import digest, write_json, write_text
from lab.cli import table
from lab.configs import folder_name
from lab.folders import drafting
from lab.probes.held_out import LoadedRun
from lab.probes.rows import FORMAT_VERSION, Row, to_csv
from lab.reports.charts import probe_pictures
from lab.reports.evidence import results_table, transposed
from lab.reports.figures import drawable
from lab.reports.tables import note_lines, to_latex, token_table
from lab.study.results import Arm, Comparison, Measure, comparisons


def short_names(runs: Sequence[LoadedRun]) -> list[str]:
    """Name the runs without the folders that all share, as ckpt-100 and ckpt-200. A repeated one gets a number."""
    paths = [Path(run.name).parts or (".",) for run in runs]
    n_shared = len(os.path.commonprefix(paths))
    names = ["/".join(parts[n_shared:] or parts[-1:]).removesuffix(".pt") for parts in paths]
    return [f"{name} #{i + 1}" if name in names[:i] else name for i, name in enumerate(names)]


def comparison_folder(runs: Sequence[LoadedRun]) -> Path:
    """Return a folder among the first run's own results, which is another one for any other list of runs."""
    first, *others = runs
    paths = [run.name if run.name.startswith("hf:") else os.path.abspath(run.name) for run in runs]
    name = folder_name("vs", *(Path(run.name).stem for run in others))
    return first.folder / f"{name}-{digest(paths)[:6]}"


def write_comparison(
    runs: Sequence[LoadedRun], rows_by_run: Sequence[list[Row]], folder: Path, draws: bool
) -> tuple[dict[str, Any], str]:
    """Write the comparison's files. Return what comparison.json holds, and the text for a terminal."""
    arms: list[Arm] = []
    records = []
    notes = []
    for run, name, rows in zip(runs, short_names(runs), rows_by_run):
        config = run.model.config
        task = config.causal, tuple(run.tokenizer.vocab)
        arm = Arm(name, {"arm": name}, config.block_size, task, {0: {r.key: r for r in rows}})
        arms.append(arm)
        if task != arms[0].task:
            notice(f"{name} and {arms[0].name} have different tokenizers or objectives, so no Δ is given.")
        for row in rows:
            records.append({"run": run.name} | row.record())
            if arm is not arms[0]:
                difference = Comparison(arm, arms[0], "arm").difference(Measure(*row.key))
                records[-1] |= zip(
                    ("delta", "delta_low", "delta_high"), difference.interval if difference else [None] * 3
                )
        notes += [f"{name}:{line}" for line in note_lines(rows)]
        if any(row.by_token for row in rows):
            notes.append(f"{name}: {token_table(rows)}")

    scored = [row for rows in rows_by_run for row in rows if row.value is not None and row.probe != "verdict"]
    measures = [Measure(*row.key, name=" ".join(f"{row.probe}, {row.variant}, {row.x}".split())) for row in scored]
    shown = transposed(results_table(arms, comparisons(arms, arms[0]), list(dict.fromkeys(measures))))
    shown[0][0] = "probe, variant, x (unit)"
    identities = [{"run": run.name} | run.identity for run in runs]
    result = {"format_version": FORMAT_VERSION, "runs": identities, "rows": records}
    with drafting(folder) as draft:
        write_json(draft / "comparison.json", result)
        write_text(draft / "comparison.csv", to_csv(records))
        write_text(draft / "comparison.tex", to_latex(shown))
        for probe, rows in drawable(rows_by_run[0]).items() if draws else ():
            list(probe_pictures(arms, probe, draft / f"comparison-{probe}.png", rows[0].variant))
    units = " or ".join(sorted({row.over for row in scored if row.over})) or "the text"
    return result, "\n".join([table(shown), f"The intervals are over {units}, and not over seeds.", *notes])
