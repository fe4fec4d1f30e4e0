"""Reading our arrays, and no others, out of an Orbax checkpoint."""

import contextlib
import dataclasses
import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optax_gradguard._extras import import_extra
from optax_gradguard._run.find.finder import find_states
from optax_gradguard._run.model.sources import Run
from optax_gradguard._run.read.readings import run_of
from optax_gradguard._text.escaping import printable

_COMMIT_FILE = "commit_success.txt"
# After one read fails, the others that Orbax had begun end within this time on a local disk.
_ABANDONED_READS_SECONDS = 0.25
_ONE_AT_A_TIME = threading.Lock()


def read_checkpoint(path: Path) -> Run:
    """Reads a step's folder, or the latest finished step under a `CheckpointManager`'s root."""
    # In a thread of its own, since Orbax takes away the event loop of the thread that calls it.
    with _ONE_AT_A_TIME, _without_traces(), ThreadPoolExecutor(1) as thread:
        return thread.submit(_read, path).result()


@contextlib.contextmanager
def _without_traces() -> Iterator[None]:
    """Keeps Orbax from setting up the program's logging, and from printing errors of no use."""
    hook, silent = sys.unraisablehook, logging.NullHandler()

    def others_only(unraisable: Any) -> None:
        # After one read fails, Orbax closes its loop, and each other read would print this.
        if str(unraisable.exc_value) != "Event loop is closed":
            hook(unraisable)

    logging.root.addHandler(silent)  # With no handler, absl would call `logging.basicConfig`.
    sys.unraisablehook = others_only
    try:
        yield
    except ValueError as error:
        time.sleep(_ABANDONED_READS_SECONDS if error.__cause__ else 0)
        raise
    finally:
        sys.unraisablehook = hook
        logging.root.removeHandler(silent)


def _read(path: Path) -> Run:
    step_folder = _step_folder(path)
    ocp = import_extra("orbax.checkpoint", "orbax")
    handler = ocp.PyTreeCheckpointHandler()
    try:
        trees = {
            folder.relative_to(step_folder).parts: _our_part(ocp, handler, folder)
            for folder in _trees(step_folder)
        }
    finally:
        handler.close()
    states = [
        found._replace(keys=keys + found.keys, stream_depth=len(keys) + found.stream_depth)
        for item, tree in trees.items()
        for keys in [tuple(map(jax.tree_util.DictKey, item))]
        for found in find_states(tree)
    ]
    if all(found.kind == "stats" for found in states):
        raise ValueError(
            f"{printable(str(step_folder))} holds no state of `track_grad_norms` or "
            "`guard_anomalous_norms`. Save the optimizer's state along with the parameters."
        )
    run = run_of(states, lambda keys: jax.tree_util.keystr(keys, simple=True, separator="/"))
    notes = [] if step_folder == path else [f"This is the latest checkpoint, {step_folder.name}."]
    return dataclasses.replace(run, notes=(*map(printable, notes), *run.notes))


def _our_part(ocp: Any, handler: Any, folder: Path) -> Any:
    """A saved tree with our arrays restored. The manifests come first, and say which those are."""
    metadata = _metadata(handler, folder)

    def is_manifest(path: Any, leaf: Any) -> bool:
        return (
            jax.tree_util.DictKey("manifest") in path and getattr(leaf, "dtype", None) == np.uint8
        )

    tree = _restore(ocp, handler, folder, metadata, is_manifest)
    ours = {id(x) for found in find_states(tree) for x in jax.tree.leaves(found.arrays())}
    return _restore(
        ocp, handler, folder, metadata, lambda path, x: id(x) in ours or is_manifest(path, x)
    )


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
        if (match := re.fullmatch(r"(?:.*_)?([0-9]+)", child.name)) and _trees(child)
    ]
    # On a bucket, a step is written in place and a file marks its end. Orbax looks for that file
    # only at a bucket's address, and this may be a mount or a copy.
    is_marked = any((child / _COMMIT_FILE).is_file() for _, child in steps)
    for _, child in sorted(steps, reverse=True):
        if _is_finished(child) and (not is_marked or (child / _COMMIT_FILE).is_file()):
            return child
    if not steps and any(map(_is_finished, _trees(path))):
        return path
    raise ValueError(
        f"{printable(str(path))} holds no finished Orbax checkpoint. Pass the folder of a step, "
        "the root of a CheckpointManager, or a log file."
    )


def _is_finished(folder: Path) -> bool:
    ocp = import_extra("orbax.checkpoint", "orbax")
    return ocp.utils.is_checkpoint_finalized(_orbax_path(folder))


def _metadata(handler: Any, folder: Path) -> Any:
    try:
        return handler.metadata(_orbax_path(folder)).tree
    except (ValueError, KeyError, OSError) as error:
        raise _unreadable(folder, error) from error


def _restore(
    ocp: Any, handler: Any, folder: Path, metadata: Any, is_wanted: Callable[[Any, Any], bool]
) -> Any:
    """Restores some leaves as NumPy arrays, which need none of the devices they were saved from.

    The other leaves stay metadata.
    """
    item = jax.tree.map_with_path(
        lambda path, leaf: leaf if is_wanted(path, leaf) else ocp.PLACEHOLDER, metadata
    )
    if all(leaf is ocp.PLACEHOLDER for leaf in jax.tree.leaves(item)):
        return metadata
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata)
    request = ocp.args.PyTreeRestore(item, restore_args=as_numpy)
    try:
        restored = handler.restore(_orbax_path(folder), args=request)
    except Exception as error:  # Orbax wraps what its storage raises in a plain Exception.
        raise _unreadable(folder, error) from error
    return jax.tree.map(lambda old, new: old if new is ocp.PLACEHOLDER else new, metadata, restored)


def _orbax_path(folder: Path) -> Any:
    return import_extra("etils.epath", "orbax").Path(folder.absolute())


def _unreadable(folder: Path, error: Exception) -> ValueError:
    reason = re.split(r" \[(?:tensorstore_spec|source locations)", str(error))[0]
    return ValueError(
        printable(f"Orbax cannot read {folder} ({reason[:400]}). ")
        + "If it was copied, copy all of it; otherwise try an earlier step."
    )
