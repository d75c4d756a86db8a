"""A document is a page of text, tables and figures. It is written as Markdown, and as HTML that needs no other file."""

import base64
import html
import re
from collections.abc import Iterable
from pathlib import Path

from markdown_it import MarkdownIt

from data.files import write_text
from lab.reports.tables import Table, to_latex

PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{style}</style></head><body>
{body}</body></html>
"""
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 70rem; margin: 0 auto;
       padding: 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.7rem; line-height: 1.2; }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd; }
p, ul { max-width: 50rem; }
ul { padding-left: 1.2rem; }
li { margin: .3rem 0; }
table { display: block; overflow-x: auto; margin: .8rem 0; border-spacing: 0; font-size: .9rem;
        font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .55rem; border-bottom: 1px solid #e4e4e4; overflow-wrap: normal; }
th { vertical-align: bottom; border-color: #888; }
td { white-space: nowrap; }
tr > :first-child { text-align: left; position: sticky; left: 0; background: #fff; white-space: normal;
                    min-width: 9em; }
p:has(> img) { display: inline-block; vertical-align: top; width: 31%; margin: .5rem 2% .5rem 0; font-size: .9rem;
               color: #555; }
img { display: block; width: 100%; }
pre { background: #f5f5f5; padding: .7rem; white-space: pre-wrap; font-size: .85rem; }
@media (max-width: 50rem) { p:has(> img) { width: 100%; margin-right: 0; } table { font-size: .8rem; } }
"""
MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is not markup
LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?= )")


def plain(text: str) -> str:
    """Escape a text so that Markdown shows it as it is, on one line."""
    text = " ".join(text.split())
    text = MARKUP.sub(r"\\\g<0>", text)
    text = html.escape(text, quote=False)
    return LIST_MARKER.sub(r"\1\\\2", text)


class Document:
    """This builds Markdown block by block. All text is shown as it is, whatever a user put into a name."""

    def __init__(self, title: str, folder: Path) -> None:
        self.title = title
        self.folder = folder
        self.blocks: list[str] = []
        self.pictures: list[Path] = []
        self.heading(title, 1)

    def heading(self, text: str, level: int = 2) -> None:
        self.blocks.append(f"{'#' * level} {plain(text)}")

    def paragraphs(self, *texts: str) -> None:
        self.blocks += map(plain, texts)

    def bullets(self, items: Iterable[str]) -> None:
        self.blocks.append("\n".join(f"- {plain(item)}" for item in items))

    def code(self, text: str) -> None:
        fence = "```"
        while fence in text:
            fence += "`"
        self.blocks.append(f"{fence}text\n{text}\n{fence}")

    def table(self, rows: Table, name: str) -> None:
        write_text(self.folder / "tables" / f"{name}.tex", to_latex(rows))
        header, *body = (f"| {' | '.join(map(plain, row))} |" for row in rows)
        alignment = "|---|" + "--:|" * (len(rows[0]) - 1)
        self.blocks.append("\n".join([header, alignment, *body]))

    def figures(self, pictures: Iterable[Path], caption: str = "") -> None:
        for path in pictures:
            self.pictures.append(path)
            self.blocks.append(f"![{path.stem}]({path.relative_to(self.folder).as_posix()})\n{plain(caption)}")

    def write(self) -> None:
        """Write report.md, and report.html with the pictures inside it."""
        markdown = "\n\n".join(block for block in self.blocks if block) + "\n"
        write_text(self.folder / "report.md", markdown)

        def embed(image: re.Match[str]) -> str:
            png = (self.folder / image[1]).read_bytes()
            return f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}"'

        body = MarkdownIt("commonmark", {"html": False}).enable("table").render(markdown)
        body = re.sub(r'<img src="([^"]+)"', embed, body)
        write_text(self.folder / "report.html", PAGE.format(title=html.escape(self.title), style=STYLE, body=body))
