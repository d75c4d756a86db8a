"""This module reads a study's settings, and crosses those that have lists of values into arms and runs."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from data.errors import UserError
from data.reading.download import without_secrets
from lab.cli import command
from lab.configs import config_names, folder_name, read_configs
from lab.folders import check_folder
from lab.options import (
    VERBATIM,
    as_list,
    checked,
    convert,
    declared,
    is_given,
    is_list,
    nearest,
    option,
    refuse_unknown,
    split_list,
)
from lab.probes.options import ProbeOptions
from lab.study.sources import Source, find_source
from lab.training.earlier import following
from lab.training.folder import stored_record
from settings import EXPERIMENT, FIELDS, SOURCES, Settings

CORE = ["rope", "alibi", "t5", "sinusoidal", "learned", "none"]
REPEATS = ("seed", "learning_rate")  # axes within an arm: one is averaged over, the other is tuned
LABELS = ("summary", "wandb", "wandb_project", "wandb_run_name", "wandb_group")  # these settings change no result
MAX_RUNS = 5000
SIZE = {"n_layer", "n_embd", "block_size"}  # the default study sets these, which init_from must then override
Grid = dict[str, list[Any]]  # a grid lists the values of each setting


@dataclass(frozen=True)
class StudyOptions(ProbeOptions):
    baseline: str = option("", "the encoding or arm to compare with (default: the first)", group="the study")
    extend_arms: tuple[str, ...] = option(
        (), "the encodings or arms that get the extension methods (default: all)", group="the study"
    )
    half: bool = option(False, "score on half of the held-out text, as a list of learning rates does", switch=True)
    question: str = option("", "the report's title")
    jobs: int = option(
        0, "the number of runs at a time (default: one for each GPU, or else each core)", low=1, high=1024
    )
    shard: str = option("", "as in 0/4: do only every fourth run, starting with number 0, and make no report")
    dry_run: bool = option(False, "check the grid and print the plan", switch=True)

    @property
    def own_runs(self) -> slice:
        match = re.fullmatch(r"(\d+)/(\d+)", self.shard or "0/1")
        if not match or int(match[1]) >= int(match[2]):
            raise UserError(f"shard takes i/n with i from 0 to n - 1, not {self.shard!r}.")
        return slice(int(match[1]), None, int(match[2]))


@dataclass
class Point:
    """A point of the grid is one run: an arm, with one seed and one learning rate."""

    arm: str
    place: dict[str, Any]  # the arm's value on each axis along which arms are compared
    settings: Settings
    source: str  # this is the name in init_from, which is the same for all seeds

    @property
    def folder(self) -> Path:
        return Path(self.settings.out_dir)

    @property
    def names(self) -> set[str | None]:
        """Return the names by which `baseline` and `extend_arms` can choose this run."""
        return {self.arm, self.place.get("arm"), self.place.get("posenc")}


@dataclass
class Study:
    folder: Path
    points: list[Point]
    options: StudyOptions
    command: str  # this command reproduces the study
    stored: dict[str, Any] | None  # the config.json of a run that the folder already has

    @property
    def settings(self) -> Settings:
        """Return the first run's settings. Those that define no experiment, such as `stale`, hold for all runs."""
        return self.points[0].settings

    @cached_property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(point.arm for point in self.points))

    @cached_property
    def tunes(self) -> bool:
        """Return True if any arm has several learning rates."""
        return len({(point.arm, point.settings.learning_rate) for point in self.points}) > len(self.arms)


def read_study(configs: Sequence[str | Path], flags: Mapping[str, object]) -> Study:
    """Combine the config files and the flags into a validated study."""
    stated = read_configs(configs or ["study"], flags.get("plugin"))
    own_keys = declared(StudyOptions)
    items = FIELDS | own_keys
    refuse_unknown([*stated, *flags], [*items, "arms"])
    flags = {key: value for key, value in flags.items() if key == "arms" or is_given(items[key], value)}
    given = stated | flags
    options = StudyOptions(**checked(StudyOptions, {key: given[key] for key in given if key in own_keys}))
    arms = read_arms(given.get("arms"))
    from_files = read_grid(stated)
    # The order of the flags must not rename an arm.
    from_flags = read_grid({key: flags[key] for key in FIELDS if key in flags})
    check_arms(arms, from_flags)

    shared: Grid = {"posenc": CORE if "" in arms else CORE[:1], "seed": [0, 1, 2]}
    shared |= from_files | from_flags
    [out_dir] = shared.pop("out_dir", [""])
    folder = Path(out_dir) if out_dir else default_folder(configs, from_flags)
    check_folder(folder, "ablate")
    records = list(filter(None, map(stored_record, sorted(folder.glob("runs/*")))))
    in_use = {Path(record["init_from"]).resolve() for record in records}
    source = cache(partial(find_source, in_use=in_use))
    if "init_from" in shared and "seed" not in from_flags and not (configs and "seed" in from_files):
        shared["seed"] = list(source(shared["init_from"][0]).runs) or shared["seed"]
    if any(len(shared.get(key, ())) > 1 for key in ("tokenizer", "vocab_size")) and "eval_tokens" not in from_flags:
        shared["eval_tokens"] = [2**23]  # bits per byte compare only on the same text, so validate on all of it

    grids = {name: shared | own | from_flags for name, own in arms.items()}
    check_grids(list(grids.values()))
    stored = records[0] if records else None
    points = cross(grids, folder, stored, source)
    # A study that has begun keeps its size.
    has_begun = any(point.settings.inherits and point.folder.exists() for point in points)
    if not configs and not has_begun:
        points = cross(grids, folder, stored, source, inherited=SIZE.difference(from_flags, *arms.values()))
    study = Study(folder, points, options, as_command(configs, flags), stored)
    for name in filter(None, (options.baseline, *options.extend_arms)):
        if not any(name in point.names for point in points):
            raise UserError(f"there is no arm {name}.{nearest(name, study.arms)} The arms are: {', '.join(study.arms)}")
    return study


def read_arms(arms: object) -> dict[str, Grid]:
    """Return each named arm's own settings. With none named, there is one arm whose name is empty."""
    if arms is None:
        return {"": {}}
    if not (isinstance(arms, dict) and arms and all(isinstance(own, dict) for own in arms.values())):
        raise UserError('arms maps each name to its own settings, as in arms = {"wide": {"n_embd": 256}}.')
    refuse_unknown([key for own in arms.values() for key in own], FIELDS)
    return {str(name): read_grid(own) for name, own in arms.items()}


def check_arms(arms: dict[str, Grid], flags: Grid) -> None:
    """Refuse arms that are meant to differ, but would end up sharing their runs."""
    for key in FIELDS:
        if key == "out_dir" and any(key in own for own in arms.values()):
            raise UserError("an arm takes no out_dir: its runs are in the study's folder.")
        if len({repr(own.get(key)) for own in arms.values()}) == 1 or key in LABELS:
            continue
        if key not in EXPERIMENT:
            raise UserError(f"the arms differ in {key}, and a study has one {key} for all. Run a study for each.")
        is_tuned = key == "learning_rate" and len(flags.get(key, ())) > 1  # then each arm gets its best of the list
        if key in flags and key != "seed" and not is_tuned:
            raise UserError(f"the arms differ in {key}, and --{key} would make them the same. Leave that flag out.")


def check_grids(grids: list[Grid]) -> None:
    if any(any(grid.get(key, ())) for grid in grids for key in ("stop_at", "overwrite")):
        raise UserError("a study takes neither stop_at nor overwrite. Interrupt it at will, or choose another out_dir.")
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    if count > MAX_RUNS:
        raise UserError(f"this grid has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it into several studies.")


def read_grid(values: Mapping[str, object]) -> Grid:
    """Return the checked values of the keys that are training settings."""
    keys = [key for key in values if key in FIELDS and is_given(FIELDS[key], values[key])]
    return {key: read_axis(key, values[key]) for key in keys}


def read_axis(key: str, value: object) -> list[Any]:
    """Return the checked values of a setting, from a list, a flag's commas or a single value."""
    if is_list(FIELDS[key]):
        return [convert(Settings, key, value)]
    is_one_value = key == "separator" or (key in SOURCES and os.path.exists(str(value)))
    if isinstance(value, str) and key in EXPERIMENT and not is_one_value:
        value = split_list(value)
    values = [
        convert(Settings, key, one) if key in VERBATIM or is_given(FIELDS[key], one) else FIELDS[key].default
        for one in as_list(value, key, MAX_RUNS)
    ]
    if not values:
        raise UserError(f"{key} has an empty list. Give it at least one value.")
    if len(values) > 1 and key not in EXPERIMENT:
        raise UserError(f"{key} takes one value, since it does not define an experiment and so cannot be an axis.")
    return list(dict.fromkeys(values))


def default_folder(configs: Sequence[str | Path], flags: Grid) -> Path:
    """Name the study's folder. Lists stay out of the name, so that a new seed or arm finds the runs that are there."""
    scalars = {key: values[0] for key, values in flags.items() if len(values) == 1 and key not in ("posenc", *REPEATS)}
    stems = config_names(configs)
    if not stems or not stems[0].startswith("study"):
        stems.insert(0, "study")
    return Path("out", folder_name(*stems, **{key: scalars[key] for key in scalars if key in EXPERIMENT}))


def cross(
    grids: dict[str, Grid],
    study_folder: Path,
    stored: dict[str, Any] | None,
    find: Callable[[str], Source],
    inherited: Collection[str] = (),
) -> list[Point]:
    """List the points of the grids. A run is found by a hash of its experiment, however the grid around it changes.

    New runs split their text as the `stored` one did. One with init_from takes the `inherited` settings from there.
    """
    folders = {path.name[-8:]: path for path in sorted(study_folder.glob("runs/*"), reverse=True)}
    digests: dict[str, str] = {}  # in a large grid, two hashes may have the same first eight digits
    earlier = Settings.from_stored(stored) if stored else Settings()
    points = []
    for name, grid in grids.items():
        axes = [key for key, values in grid.items() if len(values) > 1]  # posenc is first
        compared = [axis for axis in axes if axis not in REPEATS]
        shared = [axis for axis in compared if all(other.get(axis) == grid[axis] for other in grids.values())]
        for values in itertools.product(*grid.values()):
            chosen = dict(zip(grid, values))
            settings = Settings.of(**chosen)
            source = find(settings.init_from)
            if settings.inherits:
                kept = {key: chosen[key] for key in chosen if key not in inherited}
                settings = Settings.of(**kept | {"init_from": source.for_seed(settings.seed)})
            settings = following(settings, earlier)

            digest = experiment_hash(settings)
            key = digest[:8] if digests.setdefault(digest[:8], digest) == digest else digest[8:16]
            varied = {axis: chosen[axis] for axis in (*axes, "seed") if axis != "posenc"}
            new_folder = study_folder / "runs" / f"{folder_name(settings.posenc, **varied)}-{key}"
            # Arms with equal settings share their runs.
            settings = replace(settings, out_dir=str(folders.setdefault(key, new_folder)))

            own_name = arm_name(name, [axis for axis in compared if axis not in shared], chosen)
            place = {"arm": own_name} if name else {"posenc": settings.posenc}
            place |= {axis: chosen[axis] for axis in shared}
            points.append(Point(arm_name(name, compared, chosen), place, settings, source.name))
    return points


def arm_name(name: str, axes: list[str], values: Mapping[str, Any]) -> str:
    words = [values[axis] if axis == "posenc" else f"{axis}={values[axis]}" for axis in axes]
    return " ".join(filter(None, [name, *words])) or values["posenc"]


def experiment_hash(settings: Settings) -> str:
    """Hash the settings that differ from their defaults, so that a setting which is added later renames no run."""
    own = settings.overrides(settings.explicit.intersection(EXPERIMENT))
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()


def as_command(configs: Sequence[str | Path], flags: Mapping[str, object]) -> str:
    """Return the command that reproduces the study, or a Python call where flags cannot express its settings."""
    given = {key: as_literal(value) for key, value in flags.items() if key != "dry_run" and value is not None}
    if all(fits_a_flag(key, value) for key, value in given.items()):
        words = [f"--{key}={','.join(map(str, as_list(value)))}" for key, value in given.items()]
        return command("ablate", *configs, *words)
    arguments = [repr(str(name)) for name in configs] + [f"{key}={value!r}" for key, value in given.items()]
    return f"from nanopos.ablate import ablate\nablate({', '.join(arguments)})"


def as_literal(value: object) -> Any:
    """Return the value in a form whose repr needs no import. A Path or one of numpy's numbers becomes text."""
    if isinstance(value, Mapping):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [as_literal(item) for item in value]
    return value if type(value) in (bool, int, float) else without_secrets(str(value))


def fits_a_flag(key: str, value: object) -> bool:
    """Return True if a flag can give this value. Its commas separate the items of a list, except in `separator`."""
    if isinstance(value, list):
        return bool(value) and key != "separator" and not any("," in str(item) for item in value)
    return key != "arms"
