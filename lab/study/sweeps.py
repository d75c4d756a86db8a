"""A study seen along one axis with the others held fixed, and where the ranking of the encodings changes on it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import Any, NamedTuple

from lab.probes.styles import display_name
from lab.study.axes import option_axes, split_option
from lab.study.grid import in_words
from lab.study.results import Arm, Measure, by_level, is_clear, paired


@dataclass
class Line:
    label: str
    encoding: str
    arms: dict[Any, Arm] = field(default_factory=dict)  # by the axis's value


@dataclass
class Sweep:
    axis: str
    fixed: str  # the values of the other axes, in words
    lines: list[Line]

    @property
    def arms(self) -> list[Arm]:
        return [arm for line in self.lines for arm in line.arms.values()]

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.lines[0].arms)

    @property
    def values(self) -> list[Any]:
        values = list(dict.fromkeys(value for line in self.lines for value in line.arms))
        return sorted(values) if self.is_numeric else values


def sweeps(arms: list[Arm]) -> list[Sweep]:
    found = [sweep for axis in arms[0].coordinates for sweep in setting_sweeps(arms, axis)]
    for level in by_level(arms):
        for axis in option_axes([arm.settings.posenc for arm in level]):
            sweep = option_sweep(level, axis)
            if len(sweep.values) > 1:
                found.append(sweep)
    return found


def setting_sweeps(arms: list[Arm], axis: str) -> list[Sweep]:
    lines: dict[str, dict[str, Line]] = defaultdict(dict)  # by the other axes' values, then by name
    for arm in arms:
        fixed = in_words({key: value for key, value in arm.coordinates.items() if key != axis})
        line = lines[fixed].setdefault(arm.line, Line(arm.line_label, arm.settings.posenc))
        line.arms[arm.coordinates[axis]] = arm
    return [Sweep(axis, fixed, list(own.values())) for fixed, own in lines.items()]


def option_sweep(level: list[Arm], axis: str) -> Sweep:
    """An arm without the option is the same at every value. So is a named one, which may differ in anything."""
    lines: dict[str, Line] = {}
    constant = []
    for arm in level:
        value, rest = split_option(arm.settings.posenc, axis)
        if value is None or arm.line != arm.settings.posenc:
            constant.append(arm)
        else:
            lines.setdefault(rest, Line(display_name(rest), rest)).arms[value] = arm
    values = [value for line in lines.values() for value in line.arms]
    flat = [Line(arm.line_label, arm.settings.posenc, dict.fromkeys(values, arm)) for arm in constant]
    return Sweep(axis, level[0].level, [*lines.values(), *flat])


def ranking(sweep: Sweep, value: Any, key: Measure) -> list[str]:
    """The best first, of the lines that have a result on the same targets as the first that has any."""
    arms = {line.label: line.arms[value] for line in sweep.lines if value in line.arms}
    arms = {label: arm for label, arm in arms.items() if not math.isnan(arm.mean(key(arm)))}
    if not arms:
        return []
    first = next(iter(arms.values()))
    probe, _, _ = key(first)
    means = {label: arm.mean(key(arm)) for label, arm in arms.items() if arm.compares_with(first, probe)}
    return sorted(means, key=means.__getitem__, reverse=probe == "recall")


class Reversal(NamedTuple):
    words: str
    is_clear: bool  # whether the paired interval excludes zero on both sides of it


def reversals(sweep: Sweep, key: Measure) -> Iterator[Reversal]:
    """Each pair of lines that changes places between two neighbouring values."""
    arms = {line.label: line.arms for line in sweep.lines}
    for start, end in pairwise(sweep.values):
        before = ranking(sweep, start, key)
        after = ranking(sweep, end, key)
        for leader, follower in combinations([label for label in before if label in after], 2):
            if after.index(leader) < after.index(follower):
                continue
            pairs = [(arms[leader][value], arms[follower][value]) for value in (start, end)]
            clear = all(is_clear(paired(one, key(one), other, key(other))) for one, other in pairs)
            place = f"from {in_words({sweep.axis: start})} to {in_words({sweep.axis: end})}"
            if sweep.fixed:
                place += f" (with {sweep.fixed})"
            yield Reversal(f"{follower} overtakes {leader} {place}", clear)
