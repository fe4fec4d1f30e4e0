"""A report in words: for a terminal, for rich and for notebooks."""

import html
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from optax_gradguard._core.state import Action
from optax_gradguard._text.escaping import printable

if TYPE_CHECKING:
    from optax_gradguard._run.report import Report

_MOST_LINES = 10
_DONE = {
    Action.FLAG: "flagged only",
    Action.CLIP: "clipped",
    Action.ZERO: "zeroed",
    Action.SKIP_LEAF: "leaf skipped",
    Action.SKIP_STEP: "step skipped",
}
_COLOURS = {"nonfinite": "bold red", "exploding": "yellow", "vanishing": "cyan"}


class _Line(NamedTuple):
    leaf: str
    norm: str
    verdict: str
    bound: str
    action: str


def headline(report: "Report") -> str:
    """The step in one line."""
    count = len(report.norms)
    leaves = f"{count} {'leaf' if count == 1 else 'leaves'}"
    if report.step == 0:
        return f"step 0: no update yet, {leaves}"
    verdicts = [f"{len(found)} {name}" for name in _COLOURS if (found := getattr(report, name))]
    text = f"step {report.step}: global norm {report.global_norm:.3g}, "
    text += f"{', '.join(verdicts) or 'none flagged'} of {leaves}"
    if report.skipped:
        text += f"; step skipped ({report.skip_streak} in a row, {report.total_skips} in all)"
    elif report.total_skips:
        text += f"; {report.total_skips} skipped earlier"
    return text + ("; clipped to max_global_norm" if report._globally_clipped else "")


def _table(report: "Report") -> tuple[list[_Line], str]:
    """The worst leaves (the largest, if all is well) under a header, and a note on the rest."""
    if report.step == 0 or not report.norms:
        return [], ""

    def excess(path: str) -> float:
        return report.norms[path] / report.bounds[path] if report.bounds.get(path) else math.inf

    ranked = [
        *((path, "nonfinite") for path in report.nonfinite),
        *((path, "exploding") for path in sorted(report.exploding, key=excess, reverse=True)),
        *((path, "vanishing") for path in sorted(report.vanishing, key=report.norms.__getitem__)),
    ] or [(path, "") for path in sorted(report.norms, key=report.norms.__getitem__, reverse=True)]
    lines = [_Line(*_Line._fields)]
    for path, verdict in ranked[:_MOST_LINES]:
        bound = (report._lower_bounds if verdict == "vanishing" else report.bounds).get(path)
        action = Action.SKIP_STEP if report.skipped else Action(report._actions.get(path, 0))
        lines.append(
            _Line(
                leaf=printable(path) or "(root)",
                norm=f"{report.norms[path]:.3g}",
                verdict=verdict or "ok",
                bound="-" if bound is None else f"{bound:.3g}",
                action=_DONE[action] if verdict else "-",
            )
        )
    rest = len(ranked) - _MOST_LINES
    kind = "flagged" if ranked[0][1] else "with smaller norms"
    return lines, f"... and {rest} more {kind}" if rest > 0 else ""


def _text_lines(report: "Report") -> list[tuple[str, str]]:
    """Each line of text, with its colour."""
    lines, note = _table(report)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = [(headline(report), "bold")]
    for line in lines:
        cells = "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        text.append((f"  {cells.rstrip()}", _COLOURS.get(line.verdict, "")))
    return [*text, (f"  {note}", "dim")] if note else text


def as_text(report: "Report") -> str:
    return "\n".join(line for line, _ in _text_lines(report))


def as_rich(report: "Report") -> Any:
    from rich.text import Text

    # `Text`, so that brackets in a path are not taken for markup.
    return Text("\n").join(Text(line, colour) for line, colour in _text_lines(report))


def as_html(report: "Report") -> str:
    lines, note = _table(report)
    body = ""
    for i, line in enumerate(lines):
        tag = "td" if i else "th"
        cells = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in line)
        body += f"<tr>{''.join(cells)}</tr>"
    # The classes keep a notebook from reading `$x$` in a path as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<b>{html.escape(headline(report))}</b><table>{body}</table>{note}</div>"
    )
