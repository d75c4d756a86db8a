"""A study as the user states it: settings, some with lists of values, crossed into arms and runs."""

import argparse
import hashlib
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab.cli import UserError, command, nearest, number
from lab.probes.options import PROBES, add_probe_flags
from lab.settings import EXPERIMENT, FIELDS, convert, folder_name, read_config, resolve, settings_parser

CORE = ["rope", "alibi", "t5", "sinusoidal", "learned", "none"]
STUDY_KEYS = ("probes", "lengths", "extend", "samples", "baseline", "question")
REPEATS = ("seed", "learning_rate")  # axes within an arm: one is averaged over, the other is tuned


@dataclass
class Run:
    arm: str
    given: dict[str, Any]  # one value for each setting
    folder: Path

    @property
    def seed(self) -> int:
        return self.given["seed"]

    @property
    def rate(self) -> float | None:
        return self.given.get("learning_rate")


@dataclass
class Study:
    folder: Path
    runs: list[Run]
    options: argparse.Namespace  # the flags that are not training settings
    command: str

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(run.arm for run in self.runs))

    @property
    def baseline(self) -> str:
        return self.options.baseline or self.arms[0]

    @property
    def probes(self) -> list[str]:
        return list(dict.fromkeys(["length", *(self.options.probes or PROBES)]))

    @property
    def tunes(self) -> bool:
        return any(len({run.rate for run in self.runs if run.arm == arm}) > 1 for arm in self.arms)


def shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"takes i/n with i from 0 to n - 1, not {text!r}")
    return int(match[1]), int(match[2])


def axis(key: str, value: object) -> list[Any]:
    """The checked values of a setting, from a file's list, a flag's commas or a single value."""
    if isinstance(value, str) and key in EXPERIMENT and not (key == "data" and Path(value).exists()):
        value = [part.strip() for part in value.split(",")]
    values = [convert(key, v) for v in (value if isinstance(value, (list, tuple, range)) else [value])]
    if not values or (len(values) > 1 and key not in EXPERIMENT):
        raise UserError(f"{key} takes {'one value: it does not define an experiment' if values else 'a value'}.")
    return list(dict.fromkeys(values))


def run_folder(study: Path, given: dict[str, Any], axes: list[str]) -> Path:
    """Found by a hash of the experiment, so that a run is reused however the grid around it changes."""
    usual = resolve({"optimizer": given.get("optimizer", "muon")})
    inherits = given.get("init_from", "scratch") != "scratch"
    own = {
        k: v
        for k, v in given.items()
        if k in EXPERIMENT and (inherits or v != getattr(usual, k) or k == "optimizer" and v != "muon")
    }
    key = hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:8]
    name = folder_name([given["posenc"]], {k: given[k] for k in (*axes, "seed") if k != "posenc"})
    return next(iter(sorted((study / "runs").glob(f"*-{key}"))), study / "runs" / f"{name}-{key}")


def cross(settings: dict[str, list[Any]], named: dict[str, dict[str, list[Any]]], folder: Path) -> list[Run]:
    runs: list[Run] = []
    folders: dict[str, Path] = {}  # arms that differ only in name share their runs
    for name, own in named.items():
        grid = settings | own
        axes = sorted((key for key, values in grid.items() if len(values) > 1), key=lambda key: key != "posenc")
        for values in itertools.product(*grid.values()):
            given = dict(zip(grid, values))
            words = [given[k] if k == "posenc" else f"{k}={given[k]}" for k in axes if k not in REPEATS]
            path = run_folder(folder, given, axes)
            arm = " ".join([name] * bool(name) + words) or given["posenc"]
            runs.append(Run(arm, given, folders.setdefault(path.name[-8:], path)))
    return runs


def parse(argv: list[str], description: str | None = None) -> Study:
    parser = settings_parser("ablate", description)
    add_probe_flags(parser)
    add = parser.add_argument
    add("--baseline", help="the arm that the others are compared with (default: the first)")
    add("--question", help="the report's title")
    add("--jobs", type=number(int, 1), help="runs side by side (default: one for each GPU, or else each core)")
    add("--shard", type=shard, metavar="i/n", help="do every n-th run from the i-th, counting from 0, and no report")
    add("--stale", choices=("keep", "redo"), help="what to do with runs made before the code or the text changed")
    add("--dry_run", action="store_true", help="check the grid and print the plan")
    options = parser.read(argv)

    stated: dict[str, Any] = {"posenc": CORE, "seed": [0, 1, 2]}
    for name in options.configs or ["study"]:
        stated |= read_config(name)
    for key in STUDY_KEYS:  # a file's value goes through the flag's own check
        value = stated.pop(key, None)
        if value is not None and getattr(options, key) is None:
            text = ",".join(map(str, value)) if isinstance(value, (list, tuple)) else value
            setattr(options, key, getattr(parser.read([f"--{key}={text}"]), key))
    arms = stated.pop("arms", {"": {}})
    if not (isinstance(arms, dict) and arms and all(isinstance(own, dict) for own in arms.values())):
        raise UserError('arms maps each name to its own settings, as in arms = {"wide": {"n_embd": 256}}.')
    flags = {key: axis(key, value) for key in FIELDS if (value := getattr(options, key)) is not None}
    if "" not in arms and stated["posenc"] is CORE:
        del stated["posenc"]
    settings = {"posenc": [CORE[0]]} | {key: axis(key, value) for key, value in stated.items()} | flags
    if any(len(settings.get(key, [])) > 1 for key in ("tokenizer", "vocab_size")) and "eval_tokens" not in flags:
        settings["eval_tokens"] = [2**23]  # bits per byte compare only on the same text, so validate on all of it
    named = {str(name): {key: axis(key, value) for key, value in own.items()} | flags for name, own in arms.items()}
    if any(
        values != [FIELDS[key].default] for key in ("stop_at", "overwrite") for values in [settings.get(key)] if values
    ):
        raise UserError("a study takes neither stop_at nor overwrite. Interrupt it at will, or choose another out_dir.")

    # Lists stay out of the name, so that a new seed or arm finds the runs that are there.
    scalars = {k: v[0] for k, v in flags.items() if len(v) == 1 and k not in ("posenc", *REPEATS)}
    stems = [Path(name).stem for name in options.configs or ["study"]]
    stems = stems if stems[0].startswith("study") else ["study", *stems]
    folder = Path(settings.pop("out_dir", [""])[0] or Path("out", folder_name(stems, scalars)))
    runs = cross(settings, named, folder)
    study = Study(folder, runs, options, command("ablate", *argv))
    if study.baseline not in study.arms:
        hint = nearest(study.baseline, study.arms)
        raise UserError(f"the baseline {study.baseline} is no arm.{hint} The arms are: {', '.join(study.arms)}")
    return study
