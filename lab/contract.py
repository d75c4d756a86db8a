"""Test what every encoding must do: causality, the cache, one compiled graph, gradients, checkpoints and bfloat16.

nanopos contract --plugin=my_enc.py
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from data.errors import UserError
from lab.cli import Parser, short_errors
from lab.files import ROOT
from lab.options import checked
from lab.plugins import plugged_in, plugin_option


@dataclass(frozen=True)
class ContractOptions:
    plugin: tuple[str, ...] = plugin_option()


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        flags = Parser("contract", __doc__, ContractOptions).read(argv)
        options = ContractOptions(**checked(ContractOptions, flags))
        if find_spec("pytest") is None:
            raise UserError("the contract tests need another package: pip install pytest")
        import pytest

        tests = ROOT / "tests"
        isolated = ["-c", os.devnull, f"--rootdir={tests}", f"--confcutdir={tests}", "-p", "no:cacheprovider"]
        with plugged_in(options.plugin) as names:
            if options.plugin and not names:
                raise UserError("there is no encoding to test.")
            sys.exit(pytest.main([str(tests / "test_contract.py"), "-q", f"--encodings={','.join(names)}", *isolated]))
