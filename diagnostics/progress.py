"""Show how far long work has come, in a terminal or a notebook."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


class Step(str):
    """A line of text on what is being done, which `progress=` is called with."""

    share: float
    """About how much of the work is done, from 0 to 1."""
    best_db: float | None
    """The best SQNR against the model so far, simulated or executed."""

    def __new__(cls, text: str, share: float = 0.0, best_db: float | None = None) -> Step:
        step = super().__new__(cls, text)
        step.share, step.best_db = share, best_db
        return step


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows a step on standard error. A pipe or a file gets nothing."""
    # Bound to the stream itself, since the library swaps sys.stderr while it exports.
    console = Console(file=sys.stderr, markup=False)
    line = TextColumn("{task.fields[best]}{task.description}", markup=False)
    columns = BarColumn(16), TimeElapsedColumn(), line
    # A notebook has no cursor to move, and shows an output that is replaced.
    is_live = console.is_terminal and not console.is_jupyter
    bar = Progress(*columns, console=console, transient=True, disable=not is_live)
    task = bar.add_task("loading", total=1, best="")
    with bar, _cell_output(console, bar) as refresh:

        def show(text: str) -> None:
            step = text if isinstance(text, Step) else Step(text, bar.tasks[0].completed)
            best = "" if step.best_db is None else f"best {step.best_db:.1f} dB; "
            bar.update(task, description=text, completed=step.share, best=best)
            refresh()

        yield show


@contextlib.contextmanager
def _cell_output(console: Console, bar: Progress) -> Iterator[Callable[[], None]]:
    if not console.is_jupyter:
        yield lambda: None
        return
    from IPython.display import Pretty, display

    output = display(bar.make_tasks_table(bar.tasks), display_id=True)
    try:
        yield lambda: output.update(bar.make_tasks_table(bar.tasks))
    finally:
        output.update(Pretty(""))
