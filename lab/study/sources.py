"""A study can continue from another. `init_from=STUDY` or `STUDY/ARM` gives each seed the run of its own seed."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from data.errors import UserError
from lab.training.folder import read_metrics, stored_record


class Source(NamedTuple):
    name: str  # the report calls the source by this name
    runs: dict[int, Path]  # this maps each seed to its run, and is empty if the source is not a study

    def for_seed(self, seed: int) -> str:
        """Return the checkpoint that this seed continues. The spread over seeds then includes the earlier training."""
        if not self.runs:
            return self.name
        if seed not in self.runs:
            raise UserError(f"{self.name} has no seed {seed}. It has: {', '.join(map(str, self.runs))}")
        folder = self.runs[seed]
        record = stored_record(folder)
        if not record or not any(line["iter"] == record["max_iters"] for line in read_metrics(folder)):
            raise UserError(f"init_from: {folder} has not finished. Run its study again, or leave its seed out.")
        return str(folder)


def read_study_json(folder: Path) -> dict[str, Any]:
    """Return study.json, with the runs of all its reports as `grids`, the latest first. A damaged one is empty."""
    try:
        stored = json.loads((folder / "study.json").read_bytes())
        return stored | {"grids": [stored["runs"], *stored.get("earlier", [])]}
    except (OSError, ValueError, KeyError, TypeError):
        return {"grids": []}


def find_source(init_from: str, in_use: Collection[Path]) -> Source:
    """Find the runs that `init_from` names. A study keeps the arm that has the runs `in_use`, which it began from."""
    path = Path(init_from)
    places = [path] if path.exists() else path.parents[:-1]  # an arm's name may hold a /
    folder = next((place for place in places if (place / "runs").is_dir() and not (place / "ckpt.pt").exists()), None)
    if folder is None or init_from in ("", "scratch") or path.is_relative_to(folder / "runs"):
        return Source(init_from, {})
    grids = read_study_json(folder)["grids"]
    if not grids:
        raise UserError(f"init_from: {folder} is no finished study. Run its command, to the report.")

    arms: dict[tuple[int, str], dict[int, Path]] = {}  # a key is the grid's age and the arm's name
    for age, runs in enumerate(grids):
        for run in runs:
            if run.get("chosen", True) and path in (folder, folder / run["arm"]):
                by_seed = arms.setdefault((age, run["arm"]), {})
                if run["seed"] in by_seed:
                    raise UserError(f"init_from: {folder} has not recorded its learning rates. Run its command again.")
                by_seed[run["seed"]] = folder / run["folder"]
    begun = [key for key, by_seed in arms.items() if any(run.resolve() in in_use for run in by_seed.values())]
    choices = begun or [(age, name) for age, name in arms if age == 0 or path != folder]
    if len({name for _, name in choices}) != 1:
        names = list(dict.fromkeys(run["arm"] for runs in grids for run in runs))
        example = folder / names[0]
        raise UserError(f"init_from must name one arm of {folder}, as in {example}. It has: {', '.join(names)}")
    age, name = choices[0]
    return Source(f"{folder / name}{' (of an earlier grid)' if age else ''}", arms[age, name])
