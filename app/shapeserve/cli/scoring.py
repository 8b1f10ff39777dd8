"""`shapeserve predict` for a file of rows."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from shapeserve.errors import InvalidRequest
from shapeserve.files import open_output
from shapeserve.host import usable_cores
from shapeserve.tasks.offline.job import Job, Tally, error_rows
from shapeserve.tasks.offline.reading import Tables
from shapeserve.tasks.offline.scorer import Scorer
from shapeserve.tasks.offline.writing import Writer, writer_for
from shapeserve.tasks.tables.feeds import no_rows

Target = tuple[Path, str]  # a file, and the suffix of its format


def score(
    tables: Tables, scorer: Scorer, kept: Sequence[str], out: Target | None, errors: Target | None
) -> None:
    """Each file appears whole or not at all. Without `out`, CSV goes to standard output."""
    with ExitStack() as stack:
        stack.enter_context(_ending_cleanly())
        stack.enter_context(closing(tables))
        with ExitStack() as errors_stack:
            writer = _open(stack, out, scorer)
            bad_rows = _open(errors_stack, errors, scorer) if errors else None
            with _progress(is_shown=out is not None) as report:
                tally = Job(scorer, writer, bad_rows, kept, usable_cores()).run(tables, report)
            if not (tally.scored or tally.bad):
                raise no_rows()
            writer.finish()
            if bad_rows is not None:
                if not tally.bad:  # so that it has its header
                    bad_rows.write(bad_rows.encode(*error_rows("line", [])))
                bad_rows.finish()
        where = f" in {errors[0]}" if errors else ""
        if not tally.scored:
            raise InvalidRequest(f"no row could be scored; the reasons are{where}")
    notes = [f"scored {_rows(tally.scored)}"]
    notes += [f"left out {_rows(tally.bad, 'bad ')}, listed{where}"] * bool(tally.bad)
    notes += [f"skipped {_rows(tally.empty, 'empty ')}"] * bool(tally.empty)
    print("; ".join(notes), file=sys.stderr)


def _rows(count: int, kind: str = "") -> str:
    return f"{count:,} {kind}row{'s' * (count != 1)}"


def _open(stack: ExitStack, target: Target | None, scorer: Scorer) -> Writer:
    file = stack.enter_context(open_output(target[0])) if target else sys.stdout.buffer
    writer = writer_for(target[1] if target else ".csv", file, scorer.vectors)
    return stack.enter_context(closing(writer))


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    """So that a job which is told to stop leaves no draft behind."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextmanager
def _progress(*, is_shown: bool) -> Iterator[Callable[[Tally], object]]:
    if not (is_shown and sys.stderr.isatty()):
        yield lambda tally: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("scoring", total=None)
        yield lambda tally: bar.update(
            task,
            total=1 if tally.share else None,
            completed=tally.share,
            description=_rows(tally.scored),
        )
