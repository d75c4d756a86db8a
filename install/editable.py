"""Installed, the tree is the package `nanopos`, so its plain imports (`from model import GPT`) need that prefix.

A wheel gets it when it is built. An editable install must read the tree as it is, so there this file is installed as
`nanopos.py`, and adds the prefix as each module is loaded.
"""

import re
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType

OWN = "(?:data|lab|model|posenc|tasks|probes|settings|optim|train|sample|eval)"


def add_prefix(source: str) -> str:
    """Add `nanopos.` to the imports of our own modules. Every line keeps its number."""
    source = re.sub(rf"(?m)^( *)from ({OWN}(?:\.\w+)*) import ", r"\1from nanopos.\2 import ", source)
    return re.sub(rf"(?m)^( *)import ({OWN})$", r"\1from nanopos import \2", source)


class PrefixLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Compile the source each time, since __pycache__ holds the same files without the prefix."""
        return compile(add_prefix(self.get_source(fullname) or ""), self.path, "exec")


class PrefixFinder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("nanopos.") else None
        if spec and spec.origin:
            spec.loader = PrefixLoader(name, spec.origin)
        return spec


if __name__ == "nanopos":
    sys.meta_path.insert(0, PrefixFinder())
