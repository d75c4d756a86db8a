"""A table as LaTeX, for `\\input` in a document that uses booktabs. All text is escaped here."""

import re
import textwrap
from collections.abc import Sequence

ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[*"},  # which would be an argument of the \\ before them
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': "''",
        "Δ": r"$\Delta$",
        "±": r"$\pm$",
    }
)
MINUS = re.compile(r"(?<![\w-])-(?=\d)")
HEADER_WIDTH = 12  # characters in a line; long headers would push a table off the page


def escape(text: str) -> str:
    text = " ".join(text.split()).translate(ESCAPES)
    text = MINUS.sub("$-$", text)
    return re.sub("-(?=-)", "-{}", text)  # or two would become a dash


def header_cell(text: str, alignment: str) -> str:
    lines = textwrap.wrap(text, HEADER_WIDTH, break_long_words=False, break_on_hyphens=False)
    if len(lines) < 2:
        return escape(text)
    stacked = r" \\ ".join(map(escape, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{stacked}\end{{tabular}}"


def to_latex(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first row is the header. The first `left` columns are aligned to the left, and the rest to the right."""
    header, *body = rows
    alignments = "l" * left + "r" * (len(header) - left)
    lines = [
        r"% Needs \usepackage{booktabs}",
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        " & ".join(map(header_cell, header, alignments)) + r" \\",
        r"\midrule",
        *(" & ".join(map(escape, row)) + r" \\" for row in body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
