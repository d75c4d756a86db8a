"""The flags that choose probes, which eval.py and ablate.py share. Imports nothing heavy."""

from lab.cli import Parser, UserError, listed, nearest, number

PROBES = ("length", "position", "chunked", "order", "pairs", "recall", "decode", "inspect")
SAMPLES = 24


def probe_name(name: str) -> str:
    if name not in PROBES:
        raise UserError(f"unknown probe {name!r}.{nearest(name, PROBES)} There are: {', '.join(PROBES)}")
    return name


def add_probe_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--probes", type=listed(probe_name), help=f"some of {','.join(PROBES)}")
    add("--lengths", type=listed(number(int, 1)), help="contexts in tokens (default: up to 16x the training length)")
    add(
        "--extend",
        type=listed(str),
        help="some of plain,crop,window,linear,ntk,yarn,llama3,logn,rerope,\nwith options as in yarn:factor=4",
    )
    add("--samples", type=number(int, 1), help=f"long windows to score; short ones are a multiple (default: {SAMPLES})")
