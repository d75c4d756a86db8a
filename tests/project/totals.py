"""Totals by document, which a study's results.csv lacks, so that published intervals can be worked out again.

PYTHONPATH=. python tests/project/totals.py out/study_challenge > docs/results/NAME/totals.csv
"""

import csv
import json
import sys
from pathlib import Path

from lab.probes.rows import SHUFFLE, read_results

if __name__ == "__main__":
    study, records = Path(sys.argv[1]), {}
    with open(study / "results.csv", encoding="utf-8") as file:
        targets = {(row["probe"], row["variant"], int(row["x"]), row["targets"]) for row in csv.DictReader(file)}
    for run in json.loads((study / "study.json").read_text())["runs"]:
        files = (study / run["folder"]).glob("eval/study-*.json") if run["chosen"] else []
        for row in (row for path in files for row in read_results(path)[0]):
            is_used = row.key == SHUFFLE or (row.probe in ("length", "hits", "hits_other") and row.variant != "crop")
            if row.totals and is_used and (*row.key, row.targets) in targets:
                sums = " ".join(f"{value:.4f}" for value in row.totals.sums)
                records[run["arm"], run["seed"], *row.key] = sums, " ".join(map(str, row.totals.counts))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["arm", "seed", "probe", "variant", "x", "sums", "counts"])
    writer.writerows((*key, *totals) for key, totals in records.items())
