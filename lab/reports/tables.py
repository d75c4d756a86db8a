"""This module formats tables for a terminal, and as LaTeX for a document that uses booktabs."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest

from lab.cli import table
from lab.probes.rows import Row, titles

Table = list[list[str]]
ROWS_ON_A_PAGE = 14
COLUMNS = 5  # a terminal shows this many variants side by side
TOKENS = 64  # a terminal shows this many tokens of a text
ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[*"},  # after a \\, LaTeX would read these as its arguments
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
BREAK_POINT = re.compile(r"[/=:]|\\_")  # a long name in a narrow column may break after these
MINUS = re.compile(r"(?<![\w-])-(?=\d)")


def cell(row: Row | None) -> str:
    if row is None:
        return ""
    if row.value is None:
        return "n/a"
    if row.low is None or row.high is None:
        return f"{row.value:z.3f}"
    if row.unit in ("share", "accuracy"):  # its interval ends at 0 and 1, so it is not symmetric
        return f"{row.value:.3f} [{row.low:.3f}, {row.high:.3f}]"
    return f"{row.value:z.3f} ±{max(row.high - row.value, row.value - row.low):.3f}"


def number(value: float, sign: str = "") -> str:
    """Give three decimals, or more where those would show a small number as zero."""
    if math.isnan(value):
        return "n/a"
    return format(value, f"{sign}z.{'0e' if 0 < abs(value) < 0.0005 else '3f'}")


def token_table(rows: Iterable[Row]) -> str:
    """Show the loss of each token of the texts among the rows, side by side."""
    texts = [row.by_token[:TOKENS] for row in rows if row.by_token]
    columns = [[f"{token!r} {loss:z7.3f}" for token, loss in text] for text in texts]
    title = f"The loss of each token, up to the first {TOKENS}. text-tokens.csv has them all."
    return f"{title}\n{table(list(zip_longest(*columns, fillvalue='')), left=0)}"


def tables(rows: Sequence[Row]) -> str:
    """Show a block for each probe: its title, its values and its notes."""
    blocks = []
    for probe in dict.fromkeys(row.probe for row in rows):
        own = [row for row in rows if row.probe == probe]
        blocks.append("\n".join([*probe_lines(probe, own), *note_lines(own)]))
    return "\n\n".join(blocks)


def probe_lines(probe: str, rows: list[Row]) -> Iterator[str]:
    """Lay out a probe's rows with x down and variants across. A verdict is in words, among the notes."""
    title, x_name = titles(probe)
    scored = [row for row in rows if row.value is not None and probe != "verdict"]
    yield f"{probe}: {title} [{scored[0].unit}]" if scored else f"{probe}: {title}"
    if probe == "text":
        yield table([[repr(row.variant), f"{row.x} tokens", cell(row)] for row in scored])
        yield token_table(scored)
        return
    variants = list(dict.fromkeys(row.variant for row in scored))
    xs = sorted({row.x for row in rows})
    found = {row.key: row for row in rows}
    for start in range(0, len(variants), COLUMNS):
        shown = variants[start : start + COLUMNS]
        body = [[str(x), *(cell(found.get((probe, variant, x))) for variant in shown)] for x in xs]
        yield table([[x_name, *shown], *body], left=0)
    for over in dict.fromkeys(row.over for row in scored if row.over):
        counts = [row.n for row in scored if row.over == over]
        fewest, most = min(counts), max(counts)
        yield f"  {over} scored: {fewest:,}" + (f" to {most:,}" if most > fewest else "")


def note_lines(rows: Collection[Row]) -> Iterator[str]:
    """Yield each note once, with the variants that have it."""
    for probe, note in dict.fromkeys((row.probe, row.note) for row in rows if row.note):
        variants = dict.fromkeys(row.variant for row in rows if (row.probe, row.note) == (probe, note))
        yield f"  {probe} ({', '.join(variants)}): {note}"


def escape(text: str) -> str:
    text = " ".join(text.split()).translate(ESCAPES)
    text = MINUS.sub("$-$", text)
    text = re.sub(r"(^| )'(?=\w)", r"\1`", text)  # LaTeX opens a quotation with a backtick
    return re.sub("-(?=-)", "-{}", text)  # LaTeX would turn two hyphens into a dash


def to_latex(rows: Table, columns: str = "") -> str:
    """Return a tabular, whose first row is the header. With `columns` of fixed widths, the cells' lines wrap."""
    lines = []
    for row in rows:
        cells = [escape(text) for text in row]
        if columns:
            cells = [r"\raggedright " + cells[0], *(r"\raggedleft\hspace{0pt}" + text for text in cells[1:])]
            cells = [BREAK_POINT.sub(r"\g<0>\\allowbreak{}", text) for text in cells]
        lines.append(" & ".join(cells) + (r" \tabularnewline" if columns else r" \\"))
    columns = columns or "l" + "r" * (len(rows[0]) - 1)
    opening = [r"% Needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    return "\n".join([*opening, lines[0], r"\midrule", *lines[1:], r"\bottomrule", r"\end{tabular}", ""])


def to_latex_float(rows: Table, caption: str) -> str:
    """Return a table with its caption, as wide as the page. A long one goes on in further tables."""
    header, *body = rows
    share = min(0.17, 0.76 / max(1, len(header) - 1))
    widths = [1 - share * (len(header) - 1), *[share] * (len(header) - 1)]
    columns = "".join(rf"p{{\dimexpr {width:.3f}\linewidth-2.1\tabcolsep\relax}}" for width in widths)
    floats = []
    for start in range(0, len(body), ROWS_ON_A_PAGE):
        opening = r"\begin{table*}[tp]\centering" + rf"\caption{{{'Continued.' if start else escape(caption)}}}"
        tabular = to_latex([header, *body[start : start + ROWS_ON_A_PAGE]], columns)
        floats += [opening, r"\smallskip\scriptsize\setlength{\tabcolsep}{2pt}", tabular + r"\end{table*}"]
    return "\n".join(floats) + "\n"
