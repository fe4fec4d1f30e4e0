"""The one table: as plain text, for rich, and for notebooks."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

Styled = tuple[str, str]
"""A line of text, and its style as rich names it."""


def align(lines: Sequence[Sequence[str]], figures_from: int | None = None) -> list[str]:
    """Pads cells into columns. Those from `figures_from` on are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    first = len(widths) if figures_from is None else figures_from
    return [
        "  ".join(
            cell.ljust(width) if i < first else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(cells, widths, strict=True))
        ).rstrip()
        for cells in lines
    ]


class Table(NamedTuple):
    """A title, lines of cells of which the first holds the headings, and a closing note."""

    title: str
    lines: Sequence[Sequence[str]] = ()
    styles: Sequence[str] = ()
    """The style of each line."""
    note: str = ""

    def styled(self) -> list[Styled]:
        body = zip(align(self.lines), self.styles, strict=True)
        note = [(f"  {self.note}", "dim")] if self.note else []
        return [(self.title, "bold"), *((f"  {text}", style) for text, style in body), *note]

    def as_text(self) -> str:
        return "\n".join(text for text, _ in self.styled())

    def as_html(self) -> str:
        body = ""
        for i, cells in enumerate(self.lines):
            tag = "td" if i else "th"
            parts = (f'<{tag} style="text-align:left">{html.escape(x)}</{tag}>' for x in cells)
            body += f"<tr>{''.join(parts)}</tr>"
        # The classes keep a notebook from reading `$x$` in a path as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.title)}</b>'
            f"<table>{body}</table>{html.escape(self.note)}</div>"
        )


def as_rich(lines: Sequence[Styled]) -> Any:
    """Lines for a rich console, in which brackets are not taken for markup."""
    from rich.text import Text

    return Text("\n").join(Text(text, style) for text, style in lines)
