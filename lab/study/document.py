"""One report, written as Markdown and as a single HTML file. All text is escaped here, so none of it is markup."""

import base64
import html
import re
from collections.abc import Sequence
from pathlib import Path

from lab.files import write_text

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 70rem; margin: 0 auto;
       padding: 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.7rem; line-height: 1.2; } h2 { margin-top: 2.2rem; border-bottom: 1px solid #ddd; }
p, ul { max-width: 50rem; } ul { padding-left: 1.2rem; } li { margin: .3rem 0; }
.wide { overflow-x: auto; margin: .8rem 0; }
table { border-collapse: separate; border-spacing: 0; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .55rem; text-align: right; border-bottom: 1px solid #e4e4e4; overflow-wrap: normal; }
th { vertical-align: bottom; border-color: #888; } td { white-space: nowrap; }
tr > :first-child { text-align: left; position: sticky; left: 0; background: #fff; white-space: normal;
                    overflow-wrap: anywhere; min-width: 7em; max-width: 18em; }
i { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin-right: .4em; }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 26rem), 1fr)); gap: 1rem 2rem; }
figure { margin: 0; } img { width: 100%; } figcaption { font-size: .9rem; color: #555; }
pre { background: #f5f5f5; padding: .7rem; white-space: pre-wrap; font-size: .85rem; }
summary { cursor: pointer; font-weight: 600; padding: .3rem 0; }
.hint { display: none; font-size: .8rem; color: #555; margin: 0; }
@media (max-width: 40rem) {
  .hint { display: block; } table { font-size: .8rem; } th, td { padding: .3rem .35rem; }
}
"""


def plain(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    text = re.sub(r"([\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", html.escape(text, quote=False))


class Document:
    def __init__(self, title: str, colours: dict[str, str]) -> None:
        self.title, self.colours = title, colours
        self.markdown: list[str] = []
        self.html: list[str] = []
        self.heading(title, 1)

    def add(self, markdown: str, markup: str) -> None:
        self.markdown.append(markdown)
        self.html.append(markup)

    def heading(self, text: str, level: int = 2) -> None:
        self.add(f"{'#' * level} {plain(text)}", f"<h{level}>{html.escape(text)}</h{level}>")

    def paragraph(self, text: str) -> None:
        self.add(plain(text), f"<p>{html.escape(text)}</p>")

    def bullets(self, items: Sequence[str]) -> None:
        markup = "".join(f"<li>{html.escape(item)}</li>" for item in items)
        self.add("\n".join(f"- {plain(item)}" for item in items), f"<ul>{markup}</ul>")

    def code(self, text: str) -> None:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        self.add(f"{fence}text\n{text}\n{fence}", f"<pre>{html.escape(text)}</pre>")

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        lines = [f"| {' | '.join(map(plain, row))} |" for row in rows]
        lines.insert(1, "|---|" + "--:|" * (len(rows[0]) - 1))
        markup = "<tr>" + "".join(f"<th>{html.escape(cell)}</th>" for cell in rows[0]) + "</tr>"
        for name, *cells in rows[1:]:
            dot = f'<i style="background:{self.colours[name]}"></i>' if name in self.colours else ""
            markup += (
                f"<tr><td>{dot}{html.escape(name)}</td>{''.join(f'<td>{html.escape(c)}</td>' for c in cells)}</tr>"
            )
        hint = '<p class="hint">The table scrolls sideways.</p>' * (len(rows[0]) > 4)
        self.add("\n".join(lines), f'{hint}<div class="wide"><table>{markup}</table></div>')

    def figures(self, pictures: Sequence[tuple[Path, str]], fold: str = "") -> None:
        """Files in the report's figures/ folder, with captions. In HTML, `fold` hides them under that title."""
        markdown, markup = [f"### {plain(fold)}"] * bool(fold), ""
        for path, caption in pictures:
            markdown += [f"![{path.stem}](figures/{path.name})", plain(caption)]
            source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
            text = html.escape(caption)
            markup += f'<figure><img alt="{text or path.stem}" src="{source}"><figcaption>{text}</figcaption></figure>'
        markup = f'<div class="figures">{markup}</div>'
        folded = f"<details><summary>{html.escape(fold)}</summary>{markup}</details>"
        self.add("\n\n".join(filter(None, markdown)), folded if fold else markup)

    def write(self, folder: Path) -> None:
        write_text(folder / "report.md", "\n\n".join(filter(None, self.markdown)) + "\n")
        head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        head += f"<title>{html.escape(self.title)}</title><style>{STYLE}</style>"
        body = "\n".join(self.html)
        write_text(
            folder / "report.html",
            f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n',
        )
