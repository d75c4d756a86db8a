"""A user's own encodings, from files that the user names. Nothing else ever causes one to be imported."""

import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import posenc
from data.errors import UserError, notice
from lab.options import option

PREFIX = "nanopos_plugin_"  # of a plugin's module


def plugin_option() -> Any:
    return option((), "Python files that register your own encodings, imported first", free=True, path=True)


@contextmanager
def plugged_in(files: Iterable[str | Path]) -> Iterator[list[str]]:
    """Gives the names of the files' encodings. They are gone afterwards, so that each call reads its own files."""
    before = dict(posenc.ENCODINGS)
    try:
        yield [name for file in files for name in import_plugin(Path(file))]
    finally:
        posenc.ENCODINGS.clear()
        posenc.ENCODINGS.update(before)


def is_from_a_file(encoding: type[posenc.Encoding]) -> bool:
    """Whether another process, given the same plugins, has it too."""
    return encoding.__module__ == posenc.__name__ or encoding.__module__.startswith(PREFIX)


def import_plugin(path: Path) -> list[str]:
    """Returns the names that it has registered."""
    if not path.is_file():
        raise UserError(f"there is no plugin file {path}.")
    before = dict(posenc.ENCODINGS)
    module = ModuleType(f"{PREFIX}{path.stem.replace('.', '_')}")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module  # where type hints and the compiler look for it
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module.__file__
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"cannot import the plugin {where}: {type(error).__name__}: {error}") from error
    names = [name for name, encoding in posenc.ENCODINGS.items() if before.get(name) is not encoding]
    if not names:
        notice(f"warning: {path} registers no encoding. It needs `from nanopos import posenc` and `@posenc.register`.")
    return names
