"""Web pages of one file, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 820px; margin: 2em auto; padding: 0 1em; }
h2 { margin-top: 1.8em; font-size: 1.15em; }
table { border-collapse: collapse; width: 100%; }
td, th { text-align: left; padding: 4px 10px 4px 0; border-bottom: 1px solid #8884; }
svg { width: 100%; } svg text { font-size: 12px; fill: currentColor; }
pre { background: #8882; padding: 1em; overflow-x: auto; }
.bar { background: #3b7dd8; height: 12px; border-radius: 2px; }
.legend span { margin-right: 1.4em; display: inline-block; }
"""


def page(title: str, parts: Sequence[str]) -> str:
    """`title` is text, and `parts` are HTML."""
    head = (
        '<meta charset="utf-8"><meta name="viewport" '
        f'content="width=device-width"><title>{escape(title)}</title><style>{_STYLE}</style>'
    )
    body = "\n".join([f"<h1>{escape(title)}</h1>", *parts])
    return f'<!doctype html>\n<html lang="en">{head}\n{body}</html>\n'


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def line(cells: Sequence[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + line(header, "th") + "".join(line(row, "td") for row in rows) + "</table>"
