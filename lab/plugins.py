"""A plugin is a file with a user's own encodings, tasks or probes. It is imported only if the user names it."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import posenc
import probes
import tasks
from data.errors import UserError, notice
from data.files import ROOT
from lab.cli import Parser, listing, short_errors
from lab.device import torch_defaults
from lab.options import checked, option

PREFIX = "nanopos_plugin_"  # the name of a plugin's module starts with this


def plugin_option(group: str = "") -> Any:
    return option(
        (), "Python files that register your own encodings, tasks or probes", group=group, free=True, path=True
    )


@dataclass(frozen=True)
class PluginOptions:
    plugin: tuple[str, ...] = plugin_option()


def plugin_flags(files: Sequence[str]) -> list[str]:
    """Return the flag that a suggested command needs for these plugins, if there are any."""
    return [f"--plugin={','.join(files)}"] if files else []


def list_encodings() -> str:
    """List the encodings for --help, each with the first line of its docstring."""
    meanings = {name: (encoding.__doc__ or "").partition("\n")[0] for name, encoding in posenc.ENCODINGS.items()}
    return listing("encodings, as in rope:base=500, rope+alibi (both) or rope:window=32/ssmax (by layer)", meanings)


def registries() -> list[dict[str, Any]]:
    return [posenc.ENCODINGS, tasks.TASKS, probes.PROBES]


@contextmanager
def plugged_in(files: Iterable[str | Path]) -> Iterator[list[str]]:
    """Register what the files hold for a while, and yield their encodings' names."""
    before = [dict(registry) for registry in registries()]
    try:
        yield [name for file in files for name in import_plugin(Path(file))]
    finally:
        for registry, entries in zip(registries(), before):
            registry.clear()
            registry.update(entries)


def is_from_a_file(encoding: type[posenc.Encoding]) -> bool:
    """Return True if another process that is given the same plugins has this encoding too."""
    return encoding.__module__ == posenc.__name__ or encoding.__module__.startswith(PREFIX)


@torch_defaults()
def import_plugin(path: Path) -> list[str]:
    """Run a plugin's file, and return the names of the encodings that it has registered."""
    if not path.is_file():
        raise UserError(f"there is no plugin file {path}. Check the path in --plugin.")
    before = dict(posenc.ENCODINGS)
    module = ModuleType(f"{PREFIX}{path.stem.replace('.', '_')}")
    while module.__name__ in sys.modules:  # a model from an earlier reading needs that module, to be pickled
        module.__name__ += "_"
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module  # type hints and the compiler look for the module there
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module.__file__
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"cannot import the plugin {where}: {type(error).__name__}: {error}") from error
    names = [name for name, encoding in posenc.ENCODINGS.items() if before.get(name) is not encoding]
    own = [value for value in vars(module).values() if isinstance(value, type)]
    for old in dict.fromkeys([*before.values(), *own]):
        name = vars(old).get("name")
        if name in names and describe(old) != describe(posenc.ENCODINGS[name]):
            notice(f"warning: the encoding {name} is {describe(posenc.ENCODINGS[name])}, in place of {describe(old)}.")
    return names


def describe(encoding: type) -> str:
    if encoding.__module__ == posenc.__name__:
        return f"the built-in {encoding.__name__}"
    file = getattr(sys.modules.get(encoding.__module__), "__file__", "this process")
    return f"{encoding.__name__} from {file}"


CONTRACT = """Test what every encoding must do: causality, the cache, one compiled graph, gradients and checkpoints.

nanopos contract --plugin=my_enc.py
"""


def run_tests(name: str, *arguments: str, plugins: Sequence[Any] = ()) -> NoReturn:
    """Run one of the test files that come with nanopos, apart from any settings of the user's, and exit."""
    import pytest

    tests = ROOT / "tests"
    isolated = ["-c", os.devnull, f"--rootdir={tests}", f"--confcutdir={tests}", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([str(tests / name), "-q", *arguments, *isolated], plugins))


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        parser = Parser("contract", CONTRACT, PluginOptions)
        parser.prog = "nanopos contract"  # a clone has no script for it
        options = PluginOptions(**checked(PluginOptions, parser.read(argv)))
        with plugged_in(options.plugin) as names:
            if options.plugin and not names:
                raise UserError(
                    "the plugin registers no encoding to test. It needs a line such as @posenc.register(NAME)."
                )
            notice(f"testing {', '.join(names) or 'the built-in encodings'}")
            # -rfs lists failures and skips.
            run_tests("core/test_contract.py", f"--encodings={','.join(names)}", "-rfs")
