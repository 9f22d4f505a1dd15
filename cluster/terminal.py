"""What the command line shows while it works. Answers go to stdout, and everything else to stderr."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.table import Table
from rich.text import Text

errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and elsewhere a line for each change."""
    status, last = errors.status(""), ""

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


def print_table(columns: list[str], rows: list[tuple[str, ...]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)
