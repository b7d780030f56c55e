"""One HTML file that needs nothing else: no script, no font, no network."""

from __future__ import annotations

import re
from collections.abc import Iterable
from html import escape
from pathlib import Path

from grpo_debug.figures import svg
from grpo_debug.figures.model import Figure, Plot, Table, cell_text
from grpo_debug.safe_text import printable

SIGNATURE = '<meta name="generator" content="grpo-debug">'
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 11pt/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 54rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6em } h2 { font-size: 1.25em; margin: 2em 0 .5em; border-bottom: 1px solid #999 }
h3 { font-size: 1em; margin: 1.3em 0 .3em } h2, h3 { break-after: avoid } p, ul { margin: .4em 0 }
h2 small { white-space: nowrap } small { font-weight: normal; color: #555 } a { color: #0b5cad }
code, pre { font: .9em/1.35 ui-monospace, monospace } pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% } tr, figure { break-inside: avoid }
th, td { text-align: left; vertical-align: top; padding: .25em .8em .25em 0; border-bottom: 1px solid #ddd }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(20rem, 100%), 1fr)); gap: 1em 1.5em;
  margin: 1em 0 }
figure { margin: 0; font-size: .88em } figcaption { font-weight: 600; margin-bottom: .2em }
figure.table { grid-column: 1 / -1; overflow-x: auto; font-variant-numeric: tabular-nums }
figure.table th { font-weight: normal; color: #555; border-color: #999; vertical-align: bottom }
.plot > svg { display: block; width: 100% } .plot text { font-size: 11px; fill: #444 }
.plot text.mark { fill: #000; paint-order: stroke; stroke: #fff; stroke-width: 3px }
.legend span { display: inline-block; margin-right: 1em }
@media print { body { margin: 0; max-width: none } }
"""


def document(title: str, body: str, style: str = "") -> str:
    """`body` is HTML."""
    return printable(
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">{SIGNATURE}\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}{style}</style>\n{body}\n</html>\n"
    )


def prose(text: str) -> str:
    """Plain text, with `code` between backticks."""
    return re.sub(r"π_(old|ref)", r"π<sub>\1</sub>", re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text)))


def bullets(texts: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{prose(text)}</li>' for text in texts)}</ul>"


def _table(table: Table) -> str:
    head = "".join(f"<th>{prose(name)}</th>" for name in table.columns)
    rows = "".join(f"<tr>{''.join(f'<td>{prose(cell_text(cell))}</td>' for cell in row)}</tr>" for row in table.rows)
    caption = f"<figcaption>{prose(table.title)}</figcaption>"
    return f'<figure class="table">{caption}<table><tr>{head}</tr>{rows}</table></figure>'


def figures(items: Iterable[Figure]) -> str:
    return f'<div class="figures">{"".join(svg.figure(x) if isinstance(x, Plot) else _table(x) for x in items)}</div>'


def is_ours(path: Path) -> bool:
    """Whether the file is a page that `document` made, which may be replaced."""
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(200)
