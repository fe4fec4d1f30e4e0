"""Reading a log file, line by line."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

from optax_gradguard._limits import LONGEST_LINE, LimitError
from optax_gradguard._run.model.history import History
from optax_gradguard._run.model.sources import Index, Run
from optax_gradguard._storage import format as _format
from optax_gradguard._storage.files import local_path, read_lines
from optax_gradguard._storage.records import Records
from optax_gradguard._text.escaping import printable


def load_history(
    path: str | os.PathLike[str],
    *,
    source: str | None = None,
    index: Index = None,
    branch: int | None = None,
) -> History:
    """Reads back what a `JsonlWriter` wrote: by default, the surviving line of the main source.

    If the paths changed on a resume, the history has all of them, with NaN where one was not
    recorded. A last line that was cut off is left out, with a warning.

    Args:
        path: The log. It may be compressed with gzip.
        source: The place of a state in the tree that was written, such as `"['critic']"`. The
            punctuation may be left out.
        index: The member of a batch of states.
        branch: If the run restarted or went back, which of its branches to read. They count
            from 0 in the order in which they were left, and the last is the surviving line.

    Raises:
        ValueError: If a line is damaged, or the log is past one of the limits or has a newer
            format. The message names the line.

    Examples:
        >>> tx = gg.track_grad_norms(history=8)
        >>> opt_state = tx.init({"w": jnp.zeros(())})
        >>> for norm in [1.0, jnp.inf, jnp.nan]:
        ...     _, opt_state = tx.update({"w": jnp.array(norm)}, opt_state)
        >>> with gg.writers.JsonlWriter("ring.jsonl") as writer:
        ...     writer.write(gg.read_history(opt_state))
        >>> gg.load_history("ring.jsonl").norms.tolist()
        [[1.0], [inf], [nan]]
    """
    run = read_log(local_path(path, "path"), as_format_1_read=branch is None)
    run = run.select(source, index, ("`source`", "`index`"))
    chosen, notes = run.sources[0], list(run.notes)
    if chosen.member and index is None:
        notes.append(f"This is {chosen.label}. Choose another with `index=`.")
    if branch is None and len(chosen.branches) > 1 and len(chosen.history):
        turn = chosen.branches[-2].turn
        if turn is not None and chosen.newest < turn.left_at:
            notes.append(
                f"The run went back to step {turn.came_to} and has reached step {chosen.newest}. "
                f"The steps after that, up to {turn.left_at}, are from before: `branch=` reads "
                "them."
            )
    for note in notes:
        warnings.warn(f"{printable(str(path))}: {note}", stacklevel=2)
    return chosen.branch(branch, "`branch`").history


def read_log(
    path: Path,
    on_progress: Callable[[int], None] = lambda count: None,
    as_format_1_read: bool = False,
) -> Run:
    """Reads a log. `on_progress` is told how many more bytes have been read."""
    name = printable(str(path))
    if path.is_dir():
        raise IsADirectoryError(f"{name} is a folder. Pass the file that a JsonlWriter wrote.")
    records = Records()
    cut: tuple[int, ValueError] | None = None
    for number, line in enumerate(read_lines(path, on_progress), start=1):
        if len(line) <= LONGEST_LINE and not line.lstrip(_format.BLANK):
            continue
        if cut is not None:
            raise _refusal(name, *cut, records.has_header)
        try:
            records.add(_format.parse_line(line))
        except _format.CutOffError as error:
            cut = number, error
        except ValueError as error:
            raise _refusal(name, number, error, records.has_header) from None
    if not records.has_header:
        state = "ends inside its first line" if cut else "is empty"
        raise ValueError(f"{name} {state}: no step has been written to it.")
    notes = [f"Line {cut[0]}, the last, was cut off and is left out."] if cut else []
    try:
        return records.finish(notes, as_format_1_read)
    except LimitError as error:
        raise LimitError(f"{name}: {error}") from None


def _refusal(name: str, number: int, error: ValueError, has_header: bool) -> ValueError:
    if isinstance(error, LimitError):
        return LimitError(f"{name}, line {number}: {error}")
    advice = " Mend or delete that line." if has_header else " Pass a log from a JsonlWriter."
    advice = "" if isinstance(error, _format.NewerFormatError) else advice
    return ValueError(f"{name}, line {number} {error}.{advice}")
