"""Probes are registered here. The built-in ones are in lab/probes/, and a plugin can add more.

A probe takes `(model, tokenizer, documents)`, and yields pairs of an x and one number for each document.
A built-in one takes a single ProbeInput, and yields finished rows.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar


class Probe(NamedTuple):
    function: Callable[..., Iterable[Any]]
    unit: str
    title: str
    x_name: str


PROBES: dict[str, Probe] = {}
F = TypeVar("F", bound=Callable[..., Iterable[Any]])


def register(name: str, unit: str = "", title: str = "", x_name: str = "x") -> Callable[[F], F]:
    def add(function: F) -> F:
        PROBES[name] = Probe(function, unit, title or name, x_name)
        return function

    return add
