"""Every script uses this module to read its command line, print tables, handle signals and report errors."""

import argparse
import atexit
import gc
import io
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import Field, dataclass
from types import FrameType
from typing import Any, NoReturn, get_args

from tqdm import tqdm

from data.errors import UserError, no_tqdm_monitor
from data.files import INSTALLED
from lab.options import as_list, declared, is_list, nearest
from posenc import EncodingError

STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Interrupted(KeyboardInterrupt):
    """Work has stopped on a signal, after saving what it had and saying how to go on."""

    def __init__(self, number: int = signal.SIGINT) -> None:
        super().__init__()
        self.status = 128 + number


def command(script: str, *arguments: object) -> str:
    """Return a command line to show to the user, in the form that they have: installed, or in a clone."""
    start = ["nanopos", script] if INSTALLED else ["python", f"{script}.py"]
    return shlex.join([*start, *map(str, arguments)])


@contextmanager
def short_errors() -> Iterator[None]:
    """Turn what is not a bug into one line and an exit status."""
    atexit.register(gc.freeze)  # collecting torch's objects at exit would take most of a second
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a console that is not UTF-8 must not end a run
    try:
        yield
    except BrokenPipeError:  # the output went to a program such as head, which has ended
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Interrupted as interruption:
        sys.exit(interruption.status)
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        sys.exit(130)
    except (FloatingPointError, ChildProcessError) as error:  # training diverged, or a study's run failed
        fail(error, 1)
    except (UserError, EncodingError, OSError) as error:
        fail(error, 2)


def fail(error: Exception, status: int) -> NoReturn:
    print(f"error: {error}", file=sys.stderr)
    sys.exit(status)


class Parser(argparse.ArgumentParser):
    """This parser has a flag for each option of some dataclasses. It leaves checking the values to the script.

    --help opens with the flags named in `common`, and ends with the `lists`. It shows any `defaults` in place of the
    dataclasses' own.
    """

    def __init__(
        self,
        script: str,
        description: str | None,
        *options: type,
        common: str = "",
        lists: Sequence[str] = (),
        defaults: Mapping[str, object] = {},
    ) -> None:
        super().__init__(
            command(script),
            description=description,
            epilog="\n\n".join(lists),
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self.flags = ["--help"]
        groups: dict[str, list[Field[Any]]] = {"most used": []}
        items = [item for owner in options for item in declared(owner).values()]
        self.switches = [f"--{item.name}" for item in items if item.metadata.get("switch")]
        title = "the rest" if common else "flags"
        for item in items:
            title = item.metadata["group"] or title
            groups.setdefault("most used" if item.name in common.split() else title, []).append(item)
        groups["most used"].sort(key=lambda item: common.split().index(item.name))
        for title, members in groups.items():
            group = self.add_argument_group(title)
            for item in members:
                if f"--{item.name}" in self.flags:
                    raise UserError(f"{item.name} is the name of a setting and of an option of {script}. Rename one.")
                self.flags.append(f"--{item.name}")
                help = help_text(item, defaults.get(item.name, item.default))
                group.add_argument(f"--{item.name}", default=argparse.SUPPRESS, help=help, **flag_form(item))

    def add_configs(self) -> None:
        self.usage = "%(prog)s [CONFIG ...] [--key=value ...]"
        self.add_argument(
            "configs", nargs="*", metavar="CONFIG", help="config files, presets or encodings; later ones win"
        )

    def add_run(self, several: bool = False) -> None:
        self.usage = f"%(prog)s [{'RUN ...' if several else 'RUN'}] [--key=value ...]"
        help = "a run folder, a checkpoint or hf:owner/name (default: the latest run)"
        self.add_argument("run", nargs="*" if several else "?", metavar="RUN", help=help)

    def read(self, argv: Sequence[str] | None) -> dict[str, Any]:
        """Return the given arguments by name. Dashes count as underscores, and a misspelt flag gets a suggestion."""
        words = []
        switched = {}  # argparse would refuse a switch with a value, as in --json=True
        for word in sys.argv[1:] if argv is None else argv:
            key, equals, value = word.partition("=")
            if key.startswith("--") and " " not in key:
                key = "--" + key[2:].replace("-", "_")
                if key not in self.flags:
                    raise UserError(f"unknown flag {key}.{nearest(key, self.flags)} See --help.")
            if equals and key in self.switches:
                switched[key[2:]] = value
            else:
                words.append(key + equals + value)
        return vars(self.parse_intermixed_args(words)) | switched

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def flag_form(item: Field[Any]) -> dict[str, Any]:
    """Return the arguments that tell argparse what follows the flag."""
    form: dict[str, Any] = {"metavar": placeholder(item)}
    if item.metadata.get("switch"):
        return {"action": "store_true"}
    if item.metadata.get("words"):
        return form | {"nargs": "+"}
    if item.type is bool or "true" in get_args(item.type):  # --bias alone means --bias=true
        return form | {"nargs": "?", "const": "true"}
    return form


def placeholder(item: Field[Any]) -> str:
    if is_list(item):
        return "TEXT" if item.metadata.get("words") else "A,B,..."
    if choices := get_args(item.type):
        return "|".join(map(str, choices))
    forms: dict[object, str] = {bool: "true|false", int: "N", float: "X", str: "TEXT"}
    return forms[item.type]


def help_text(item: Field[Any], default: object) -> str:
    text = item.metadata["help"].replace("%", "%%")  # argparse reads % as a format
    if default in ("", ()) or item.metadata.get("switch") or "default" in text:
        return text
    shown = ",".join(map(str, as_list(default)))
    if item.type is bool:
        shown = shown.lower()
    return f"{text} (default: {shown})"


def listing(title: str, meanings: Mapping[str, str]) -> str:
    """Format names and their meanings for the end of --help."""
    return f"{title}:\n" + table([(f"  {name}", meaning) for name, meaning in meanings.items()], left=2)


def progress_bar(shown: bool = True, **options: Any) -> "tqdm[NoReturn]":
    """Return a progress bar that is drawn only on a terminal."""
    with no_tqdm_monitor():
        return tqdm(disable=None if shown else True, dynamic_ncols=True, **options)


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Align the columns: the first `left` of them to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row[:left], widths[:left])]
        cells += [cell.rjust(width) for cell, width in zip(row[left:], widths[left:])]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Send the signals that ask a program to stop to `handler`, for a while. Only the main thread gets any."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    under_nohup = [each for each in STOP_SIGNALS if each.name == "SIGHUP" and signal.getsignal(each) == signal.SIG_IGN]
    handled = set(STOP_SIGNALS) - set(under_nohup) if in_main_thread else ()
    before = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, old_handler in before.items():
            signal.signal(number, old_handler)


@dataclass
class Signals:
    received: int = 0  # this is the number of the latest signal
    wait: bool = False  # until this is set there is nothing to save, and a signal raises at once


@contextmanager
def deferred_signals() -> Iterator[Signals]:
    """Record Ctrl-C, SIGTERM and SIGHUP for the caller to act on, so that no update or save is cut in half."""
    signals = Signals()

    def mark(number: int, frame: FrameType | None) -> None:
        if not signals.wait:
            raise Interrupted(number)
        signals.received = number

    with handling_signals(mark):
        yield signals
