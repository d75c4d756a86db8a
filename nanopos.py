"""In a clone, `nanopos.X` is the very same module as `X`, so that code written for the installed package runs here.

An install leaves this file out: see install/.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

__path__ = [str(Path(__file__).resolve().parent)]


class Alias(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name.startswith("nanopos.") and PathFinder.find_spec(name, path):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.removeprefix("nanopos."))


sys.meta_path.insert(0, Alias())
