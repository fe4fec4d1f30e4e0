"""One thing that went wrong."""

import dataclasses
from typing import Any

from optax_gradguard._text.table import Styled


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that went wrong in a run, with its evidence and its cure. Made by `diagnose`.

    Attributes:
        code: `"nonfinite"`, `"spike"`, `"diverged"`, `"rate_too_high"`, `"uphill"`,
            `"no_gradient"`, `"lost_updates"`, `"stuck"`, `"restarted"` or `"rolled_back"`.
        step: Where it began, or None if it was counted at steps that nobody recorded.
        paths: The leaves that it is about, the likeliest cause first.
        source: The place of the state that recorded it, and the member of a batch. It is empty
            for a bare state.
        message: The evidence, in numbers.
        advice: What to do. It is empty if nothing needs doing.
    """

    code: str
    step: int | None
    paths: tuple[str, ...]
    source: str
    message: str
    advice: str
    _title: str = dataclasses.field(repr=False)
    _is_failing: bool = dataclasses.field(repr=False)
    """Whether the run still suffers from it at its end."""
    _span: tuple[int, int] = dataclasses.field(repr=False)
    """The steps between which it began."""
    _evidence: str = dataclasses.field(repr=False, default="norms")
    """The quantity that shows it best: "norms", "loss", or a key of `History.signals`."""
    _source_number: int = dataclasses.field(repr=False, default=0)
    _branch: int = dataclasses.field(repr=False, default=0)
    _where: str = dataclasses.field(repr=False, default="")
    """Its source, if the run has several, and its branch, if the run has left that."""

    def __str__(self) -> str:
        return "\n".join(text for text, _ in finding_lines(self))


def when(finding: Finding) -> str:
    """When and where a finding began, as far as that is known."""
    first, last = finding._span
    text = f"step {first:,}" if first == last else f"within steps {first:,} to {last:,}"
    return ", ".join(filter(None, [finding._where, text]))


def finding_lines(finding: Finding) -> list[Styled]:
    style = "bold red" if finding._is_failing else "bold yellow"
    lines = [(f"{when(finding)}: {finding._title} ({finding.code})", style)]
    lines.append((f"  {finding.message}", ""))
    return [*lines, (f"  Advice: {finding.advice}", "")] if finding.advice else lines


def as_dict(finding: Finding) -> dict[str, Any]:
    return {name: value for name, value in vars(finding).items() if not name.startswith("_")}
