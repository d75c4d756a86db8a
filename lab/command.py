"""The installed `nanopos` command: `nanopos train rope` is `python train.py config/rope.py`."""

import runpy
import sys
from pathlib import Path

SCRIPTS = ("train", "sample", "eval", "ablate", "bench", "prepare")


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in SCRIPTS:
        asked = name in ("-h", "--help")
        usage = f"usage: nanopos {{{','.join(SCRIPTS)}}} [arguments]\nEach has --help. Start with: nanopos train rope"
        print(usage, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    root = Path(__file__).resolve().parent.parent
    sys.path.insert(0, str(root))  # ahead of any model.py or data/ of the user's
    sys.argv = sys.argv[1:]
    sys._xoptions["nanopos_command"] = True  # so that hints name the command that the user has
    runpy.run_path(str(root / ("data/prepare.py" if name == "prepare" else f"{name}.py")), run_name="__main__")
