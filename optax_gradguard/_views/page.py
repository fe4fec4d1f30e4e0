"""The report page: one HTML file that needs nothing else."""

import base64
import importlib.resources
from typing import Any

import numpy as np

from optax_gradguard._diagnosis.counting import nonfinite_losses
from optax_gradguard._diagnosis.findings import when
from optax_gradguard._extras import import_extra
from optax_gradguard._run.run import VERDICTS, Run
from optax_gradguard._text.escaping import list_paths, printable
from optax_gradguard._views.summary import LEAF_HEADINGS, Summary, leaf_cells, summarize
from optax_gradguard._views.thinning import thin_grid, thin_line, thin_marks


def require_page_extras() -> tuple[Any, Any]:
    """Imports Jinja and plotly, or says how to install them."""
    return import_extra("jinja2", "plots"), import_extra("plotly", "plots")


def render_page(run: Run, title: str) -> str:
    """Builds the page of a run."""
    jinja2, plotly = require_page_extras()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    summary = summarize(run)
    # Importing `plotly.offline` for this file would also import IPython, where it is installed.
    library = importlib.resources.files(plotly) / "package_data" / "plotly.min.js"
    return environment.get_template("page.html").render(
        title=printable(title),
        summary=summary,
        findings=[(when(finding, run.history), finding) for finding in summary.findings],
        headings=LEAF_HEADINGS,
        lines=[(leaf.column, leaf_cells(leaf, run.history)) for leaf in summary.leaves],
        has_plots=bool(len(run.history) and run.history.paths),
        data=_plot_data(run, summary),
        library=library.read_text(encoding="utf-8"),
    )


def _plot_data(run: Run, summary: Summary) -> dict[str, Any]:
    history, grid = run.history, thin_grid(run.history)
    marks = {kind: getattr(history, kind).any(axis=1) for kind in VERDICTS}
    marks |= {"skipped": history.skipped, "loss": nonfinite_losses(run)}
    events = {kind: thin_marks(marked) for kind, marked in marks.items()}

    def curve(values: np.ndarray | None, marked: Any = ()) -> dict[str, str] | None:
        if values is None:
            return None
        indices = np.union1d(thin_line(values), marked).astype(int)
        indices = indices[np.isfinite(values[indices])]
        return {"x": _packed(history.steps[indices], "<f8"), "y": _packed(values[indices], "<f8")}

    return {
        "paths": [list_paths([path]) for path in history.paths],
        "medians": _log10([leaf.median for leaf in sorted(summary.leaves)]),
        "loss": curve(history.losses),
        "globalNorm": curve(history.global_norm, events["exploding"]),
        "events": {kind: history.steps[indices].tolist() for kind, indices in events.items()},
        "verdictBits": {kind: 1 << code for kind, code in VERDICTS.items()},
        "firstSteps": grid.first_steps.tolist(),
        "lastSteps": grid.last_steps.tolist(),
        "norms": _log10(grid.norms),
        "bounds": None if grid.bounds is None else _log10(grid.bounds),
        "percents": None if grid.fractions is None else _percents(grid.fractions),
        "verdicts": _packed(grid.verdicts, "u1"),
    }


def _log10(values: Any) -> str:
    """Packs logarithms, which hold any float64 norm in four bytes."""
    with np.errstate(all="ignore"):
        return _packed(np.log10(values), "<f4")


def _percents(fractions: np.ndarray) -> str:
    """Packs whole percents, rounded down, with 255 for a gap."""
    return _packed(np.nan_to_num(np.clip(fractions, 0, 1) * 100 + 1e-4, nan=255), "u1")


def _packed(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
