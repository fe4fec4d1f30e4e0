"""The summary of a run, for a terminal."""

import rich.console
from rich.text import Text

from optax_gradguard._diagnosis.findings import when
from optax_gradguard._run.run import Run
from optax_gradguard._text.escaping import printable
from optax_gradguard._text.table import align
from optax_gradguard._views.summary import LEAF_HEADINGS, leaf_cells, summarize

_MOST_LEAVES = 10
_COLOURS = {
    "nonfinite": "bold red",
    "exploding": "bold yellow",
    "vanishing": "bold cyan",
    "skipped": "bold magenta",
    "clear": "bold green",
}


def print_summary(run: Run, title: str) -> None:
    """Prints what went wrong, and the worst leaves."""
    summary = summarize(run)
    console = rich.console.Console()

    def line(text: str = "", style: str = "") -> None:
        # `Text`, so that brackets in a path are not taken for markup. Unwrapped, for grep.
        encodable = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style), soft_wrap=True)

    line(f"{printable(title)}: {summary.extent}", "bold")
    for note in summary.notes:
        line(f"Note: {note}")
    line()
    for finding in summary.findings:
        start = when(finding, run.history)
        line(f"{start}: {finding.title}" if start else finding.title, _COLOURS[finding.kind])
        line(f"  {finding.detail}")
    if run.latest is not None and run.latest.flagged:
        line(f"\nThe last update, {run.latest}")
    if not len(run.history) or not summary.leaves:
        return
    rows = [LEAF_HEADINGS, *(leaf_cells(x, run.history) for x in summary.leaves[:_MOST_LEAVES])]
    line()
    for i, text in enumerate(align(rows, figures_from=1)):
        line(text, "" if i else "bold")
    if (rest := len(summary.leaves) - _MOST_LEAVES) > 0:
        line(f"... and {rest:,} more, which `optax-gradguard report` lists", "dim")
