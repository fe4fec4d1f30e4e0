"""Reading our arrays, and no others, out of an Orbax checkpoint."""

import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optax_gradguard._extras import import_extra
from optax_gradguard._run.finding import Index
from optax_gradguard._run.reading import read_history, read_report
from optax_gradguard._run.run import Run, Totals, one_step
from optax_gradguard._text.escaping import list_paths, printable

_Keys = tuple[str | int, ...]
_UNFINISHED = ".orbax-checkpoint-tmp"


@dataclasses.dataclass(frozen=True)
class _Stored:
    """One of our states in a checkpoint, known by its metadata alone."""

    folder: Path
    tree: Any
    keys: _Keys
    fields: Mapping[str, Any]


def read_checkpoint(path: Path, state: str | None = None, index: Index = None) -> Run:
    """Reads a step's folder, or the latest step under a `CheckpointManager`'s root.

    Args:
        path: The folder.
        state: Where the state to read sits, if there are several.
        index: The member to read, if the state has batch axes and its members differ.
    """
    step_folder = _step_folder(path)
    ocp = import_extra("orbax.checkpoint", "orbax")
    handler = ocp.PyTreeCheckpointHandler()
    try:
        found: dict[str, _Stored] = {}
        for folder in _trees(step_folder):
            item, tree = folder.relative_to(step_folder).parts, _metadata(handler, folder)
            for keys, fields in _find_states(tree, ()):
                found["/".join(map(str, item + keys)) or "."] = _Stored(folder, tree, keys, fields)
        place = _choose(found, state, step_folder)
        restored = _restore(ocp, handler, found[place])
    finally:
        handler.close()
    notes = [] if step_folder == path else [f"This is the latest checkpoint, {step_folder.name}."]
    if others := [other for other in found if other != place]:
        notes.append(f"This is the state at {place}. --state reads {list_paths(others)}.")
    try:
        report = read_report(restored, index=index)
    except ValueError as error:
        raise ValueError(re.sub("`index=?`", "--index", str(error))) from None
    if jax.tree.leaves(restored.get("ring")):
        history = read_history(restored, index=index)
    else:
        history = one_step(report)
        notes.append("The state keeps its last step and counts only. For more, set history=K.")
    return Run(history, Totals.of(report), notes=tuple(map(printable, notes)), latest=report)


def _trees(folder: Path) -> list[Path]:
    """The folders of the pytrees that were saved together."""
    if (folder / "_METADATA").is_file():
        return [folder]
    return sorted(marker.parent for marker in folder.glob("*/_METADATA"))


def _step_folder(path: Path) -> Path:
    if (path / "_METADATA").is_file() or (path / "_CHECKPOINT_METADATA").is_file():
        return path
    steps = [
        (int(match[1]), child)
        for child in path.iterdir()
        if (match := re.fullmatch(r"(?:.*_)?([0-9]+)", child.name))
        and _UNFINISHED not in child.name
        and _trees(child)
    ]
    if steps:
        return max(steps)[1]
    if any(_UNFINISHED not in folder.name for folder in _trees(path)):
        return path
    raise ValueError(
        f"{printable(str(path))} holds no finished Orbax checkpoint. Pass the folder of a step, "
        "the root of a CheckpointManager, or a log file."
    )


def _metadata(handler: Any, folder: Path) -> Any:
    try:
        return handler.metadata(_orbax_path(folder)).tree
    except (ValueError, KeyError, OSError) as error:
        raise _unreadable(folder, error) from error


def _find_states(node: Any, keys: _Keys) -> Iterator[tuple[_Keys, Mapping[str, Any]]]:
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        return
    # By the two fields that every format keeps, so that a newer one is found and then refused.
    if "manifest" in node and "steps_seen" in node and "measured_at" not in node:
        yield keys, {name: value for name, value in node.items() if name != "inner_state"}
    for key, child in node.items():
        yield from _find_states(child, (*keys, key))


def _choose(found: Mapping[str, _Stored], wanted: str | None, folder: Path) -> str:
    name, places = printable(str(folder)), list_paths(list(found), 20)
    if not found:
        raise ValueError(
            f"{name} holds no state of `track_grad_norms` or `guard_anomalous_norms`. Save the "
            "optimizer's state along with the parameters."
        )
    if wanted is not None:
        if wanted not in found:
            raise ValueError(f"{name} has no state at {wanted!r}. --state can be {places}.")
        return wanted
    guards = [place for place, stored in found.items() if "interventions" in stored.fields]
    if len(guards or found) > 1:
        raise ValueError(f"{name} holds {len(found)} states. Choose with --state: {places}.")
    return next(iter(guards or found))


def _restore(ocp: Any, handler: Any, stored: _Stored) -> dict[str, Any]:
    """Restores a state as NumPy arrays, which need none of the devices that it was saved from."""
    ours = {id(leaf) for leaf in jax.tree.leaves(stored.fields)}
    item = jax.tree.map(lambda leaf: leaf if id(leaf) in ours else ocp.PLACEHOLDER, stored.tree)
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), stored.tree)
    request = ocp.args.PyTreeRestore(item, restore_args=as_numpy)
    try:
        restored = handler.restore(_orbax_path(stored.folder), args=request)
    except Exception as error:  # Orbax wraps what its storage raises in a plain Exception.
        raise _unreadable(stored.folder, error) from error
    for key in stored.keys:
        restored = restored[key]
    return {name: restored[name] for name in stored.fields}


def _orbax_path(folder: Path) -> Any:
    return import_extra("etils.epath", "orbax").Path(folder.absolute())


def _unreadable(folder: Path, error: Exception) -> ValueError:
    _hide_abandoned_reads()
    reason = re.split(r" \[(?:tensorstore_spec|source locations)", str(error))[0]
    return ValueError(
        printable(f"Orbax cannot read {folder} ({reason[:400]}). ")
        + "If it was copied, copy all of it; otherwise try an earlier step."
    )


def _hide_abandoned_reads() -> None:
    """After one read fails, Orbax closes its loop, and each other read would print a traceback."""
    hook = sys.unraisablehook

    def others_only(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            hook(unraisable)

    sys.unraisablehook = others_only
