"""What the command line shows while it works. Answers go to stdout, and everything else to stderr."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and elsewhere a line for each change."""
    status = errors.status("")
    last = ""

    def show(text: str) -> None:
        nonlocal last
        if errors.is_terminal:
            status.update(Text(text))
            status.start()  # not sooner, so that it does not fight the download bars
        elif text != last:
            errors.print(text)
        last = text

    try:
        yield show
    finally:
        status.stop()


def awaited[T](items: Iterator[T], text: str) -> Iterator[T]:
    """On a terminal, shows the time that has passed until the first item comes. A page takes a CPU many seconds."""
    columns = SpinnerColumn(), text, TimeElapsedColumn()
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as display:
        display.add_task("", total=None)
        first = list(itertools.islice(items, 1))
    yield from first
    yield from items


def print_table(columns: list[str], rows: list[tuple[str, ...]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)
