"""The command line: `optax-gradguard show` and `optax-gradguard report`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import rich.console
import rich.progress

import optax_gradguard
from optax_gradguard._run.run import Run
from optax_gradguard._storage.checkpoint import read_checkpoint
from optax_gradguard._storage.format import local_path
from optax_gradguard._storage.loading import read_log
from optax_gradguard._text.escaping import printable
from optax_gradguard._views.page import render_page, require_page_extras
from optax_gradguard._views.terminal import print_summary
from optax_gradguard.metrics import BaseProgressBar, JSONProgressBar, RichProgressBar

_SMALLEST_LOG_WITH_PROGRESS = 16 * 2**20


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status.

    Args:
        argv: The arguments, without the program's name; by default, those of this process.

    Examples:
        >>> tx, grads = gg.track_grad_norms(), {"w": jnp.ones(4)}
        >>> with gg.writers.JsonlWriter("run.jsonl") as writer:
        ...     writer.write(gg.read_report(tx.update(grads, tx.init(grads))[1]))
        >>> main(["report", "run.jsonl", "-o", "run.html"])
        Wrote run.html
        0
    """
    arguments = _parser().parse_args(argv)
    try:
        source = local_path(arguments.source, "SOURCE")
        if not source.exists():
            raise FileNotFoundError(f"There is no log or checkpoint at {source}.")
        if arguments.command == "show":
            print_summary(_read(source, arguments), str(source))
        else:
            page = _page_path(source, arguments.output)
            require_page_extras()
            text = render_page(_read(source, arguments), "/".join(_title_parts(source)))
            page.parent.mkdir(parents=True, exist_ok=True)
            page.write_text(text, encoding="utf-8")
            print(f"Wrote {printable(str(page))}")
    except (ValueError, OSError, ImportError) as error:
        print(f"optax-gradguard: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "source",
        metavar="SOURCE",
        help="a log from JsonlWriter, the folder of an Orbax checkpoint, or the root of a "
        "CheckpointManager (for its latest step)",
    )
    shared.add_argument(
        "--state", metavar="PLACE", help="the tracker or guard to read, if a checkpoint has several"
    )
    shared.add_argument(
        "--index",
        type=int,
        nargs="+",
        metavar="I",
        help="the member to read, if a checkpoint's state has batch axes from vmap",
    )
    parser = argparse.ArgumentParser(
        prog="optax-gradguard", description="Say what happened to the gradients of a run."
    )
    parser.add_argument("--version", action="version", version=optax_gradguard.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "show", parents=[shared], help="print what went wrong, and the worst leaves"
    )
    report = commands.add_parser("report", parents=[shared], help="write a page that works offline")
    report.add_argument(
        "-o", "--output", metavar="PAGE", help="the HTML file; by default, SOURCE's name with .html"
    )
    return parser


def _title_parts(source: Path) -> tuple[str, ...]:
    # A step's folder is named by a bare number. The rest of the path is no business of a reader's.
    return source.resolve().parts[-2 if source.is_dir() else -1 :]


def _page_path(source: Path, output: str | None) -> Path:
    if output is None:
        # Beside a log, but never among checkpoints, where a manager would find it.
        is_folder = source.is_dir()
        page = Path(f"{source.resolve().name}.html") if is_folder else source.with_suffix(".html")
    else:
        page = local_path(output, "--output")
    if page.is_dir():
        raise IsADirectoryError(f"{page} is a folder. Give -o a file name, such as run.html.")
    if page.exists() and (page.samefile(source) or page.suffix == ".jsonl"):
        raise ValueError(f"The page would overwrite the log {page}. Give -o another name.")
    return page


def _read(source: Path, arguments: argparse.Namespace) -> Run:
    if source.is_dir():
        return read_checkpoint(source, arguments.state, arguments.index and tuple(arguments.index))
    if arguments.state is not None or arguments.index is not None:
        raise ValueError(f"--state and --index are for checkpoints, and {source} is a log.")
    size = source.stat().st_size
    if size < _SMALLEST_LOG_WITH_PROGRESS:
        return read_log(source)
    # Not `create_progress_bar`, which starts a JAX backend to learn which process it is in.
    console = rich.console.Console(stderr=True)
    columns = rich.progress.Progress.get_default_columns()
    with rich.progress.Progress(
        *columns, console=console, disable=not console.is_terminal
    ) as shown:
        bar: BaseProgressBar = JSONProgressBar("Reading", total=size, file=sys.stderr)
        if console.is_terminal:
            bar = RichProgressBar(shown, shown.add_task("Reading", total=size))
        with bar:
            return read_log(source, bar.update)


if __name__ == "__main__":
    sys.exit(main())
