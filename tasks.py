"""A task is a small problem with a right answer. `--data=task:copy` trains on one, and the probe `exact` tests it.

A task is a function from a numpy Generator and a size to an Example. One that is registered as "NAME/VARIANT" is a
further test of NAME, on another distribution.
"""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from numpy.random import Generator


class Example(NamedTuple):
    prompt: str
    answer: str  # the model must give this, and then end the text
    positions: Sequence[int] = ()  # a position id for each character of the prompt and the answer
    scored: Sequence[int] = ()  # if given, only these places in the answer count, and the model is told the others


Task = Callable[[Generator, int], Example]
TASKS: dict[str, Task] = {}
T = TypeVar("T", bound=Task)


def register(name: str) -> Callable[[T], T]:
    def add(task: T) -> T:
        TASKS[name] = task
        return task

    return add


@register("copy")
def copy(rng: Generator, size: int) -> Example:
    """Repeat `size` random letters."""
    text = "".join(rng.choice(list(string.ascii_lowercase), size))
    return Example(f"<{text}=", text)


@register("flipflop")
def flipflop(rng: Generator, size: int, ignored: float = 0.8) -> Example:
    """Follow `size` instructions to write, ignore or read a bit. A read gives the latest write (Liu et al. 2023)."""
    between = rng.choice(list("iwr"), max(0, size - 2), p=[ignored, (1 - ignored) / 2, (1 - ignored) / 2])
    instructions = ["w", *between, "r"]
    text = ""
    for instruction, bit in zip(instructions, rng.integers(2, size=len(instructions))):
        if instruction == "w":
            written = bit
        text += f"{instruction}{written if instruction == 'r' else bit}"
    answer = text[2:]
    return Example(text[:2], answer, scored=[place + 1 for place, letter in enumerate(answer) if letter == "r"])


register("flipflop/sparse")(partial(flipflop, ignored=0.98))


@register("addition")
def addition(rng: Generator, size: int) -> Example:
    """Add two numbers of up to `size` digits. All numbers are padded with zeros, and have their digits reversed."""
    lengths = rng.permutation([size, int(rng.integers(1, size + 1))]).tolist()
    a, b = (int("".join(map(str, rng.integers(10, size=int(length))))) for length in lengths)
    a_text, b_text, total = (str(number).zfill(n)[::-1] for number, n in ((a, size), (b, size), (a + b, size + 1)))
    return Example(f"{a_text}+{b_text}=", total)


COUPLED_POSITIONS = 32  # training draws its ids from below this, so that a table of this size is trained throughout


@register("addition_coupled")
def addition_coupled(rng: Generator, size: int) -> Example:
    """This is `addition`, in which the digits of one significance share a position id (Cho et al. 2024)."""
    start = int(rng.integers(max(1, COUPLED_POSITIONS - size - 1)))  # the id of + and =
    digits = range(start + 1, start + size + 1)
    return addition(rng, size)._replace(positions=[*digits, start, *digits, start, *digits, start + size + 1])


KEYS = string.ascii_letters + string.punctuation


@register("mqar")
def mqar(rng: Generator, size: int) -> Example:
    """Read `size` pairs of a key and a digit, and then give each key's digit in another order (Arora et al. 2023)."""
    if size > len(KEYS):
        raise ValueError(f"mqar has only {len(KEYS)} keys")
    keys = rng.choice(list(KEYS), size, replace=False)
    pairs = [f"{key}{value}" for key, value in zip(keys, rng.integers(10, size=size))]
    return Example("".join(pairs), "".join(rng.permutation(pairs)), scored=range(1, 2 * size, 2))
