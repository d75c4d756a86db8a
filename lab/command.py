"""This is the installed `nanopos` command. `nanopos train rope` does what `python train.py rope` does."""

import sys
from importlib import import_module

COMMANDS = {
    "train": "nanopos.train",
    "sample": "nanopos.sample",
    "eval": "nanopos.eval",
    "ablate": "nanopos.ablate",
    "bench": "nanopos.bench",
    "export": "nanopos.export",
    "prepare": "nanopos.data.prepare",
    "contract": "nanopos.lab.plugins",
}
USAGE = f"usage: nanopos {{{','.join(COMMANDS)}}} [arguments]\nEach has --help. Start with: nanopos train rope"


def main() -> None:
    name, *arguments = sys.argv[1:] or [""]
    if name in COMMANDS:
        import_module(COMMANDS[name]).main(arguments)  # the import comes late, since loading torch takes seconds
    elif name in ("-h", "--help"):
        print(USAGE)
    else:
        print(USAGE, file=sys.stderr)
        sys.exit(2)
