"""How every script reads flags, talks to the user and exits. Imports nothing heavy, so that --help is quick."""

import argparse
import difflib
import io
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from data.errors import DataError

ROOT = Path(__file__).resolve().parent.parent


class UserError(Exception):
    """A user's mistake. The message names the cause and the way out."""


def say(message: str) -> None:
    """A notice: to stderr, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(message, file=sys.stderr)


def command(script: str, *arguments: object) -> str:
    """A command line to show to the user, in the form that they use."""
    start = ["nanopos", script] if "nanopos_command" in sys._xoptions else ["python", f"{script}.py"]
    return shlex.join([*start, *map(str, arguments)])


def nearest(word: str, choices: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, list(choices), 1))


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn what is not a bug into one line and an exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a console that is not UTF-8 must not end a run
    try:
        yield
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        # posenc imports torch, so it is looked up and not imported.
        refusal = getattr(sys.modules.get("posenc"), "EncodingError", UserError)
        if not isinstance(error, (UserError, DataError, refusal, OSError, FloatingPointError)):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, FloatingPointError) else 2)


class Parser(argparse.ArgumentParser):
    """Takes dashes for underscores, and answers a misspelt flag with the nearest one."""

    def __init__(self, script: str, description: str | None) -> None:
        super().__init__(
            command(script), description=description, allow_abbrev=False, formatter_class=argparse.RawTextHelpFormatter
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        words = []
        for word in argv:
            key, equals, value = word.partition("=")
            if key.startswith("--") and " " not in key:
                key = "--" + key[2:].replace("-", "_")
                if key not in self._option_string_actions:
                    raise UserError(f"unknown flag {key}.{nearest(key, self._option_string_actions)} See --help.")
            words.append(key + equals + value)
        return self.parse_intermixed_args(words)


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite number in a range."""

    def read(text: str) -> Any:
        try:
            if low <= kind(text) <= high and math.isfinite(kind(text)):
                return kind(text)
        except (ValueError, OverflowError):
            pass
        what = "a whole number" if kind is int else "a number"
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"takes {what} {limits}, not {text!r}")

    return read


def listed(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """An argparse type for a list with commas, without repeats."""
    return lambda text: list(dict.fromkeys(read(part.strip()) for part in text.split(",")))


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns: the first `left` of them to the left, the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    cells = ([c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths))] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)
