"""A job's requests, listed in a temporary database so that memory does not grow with them."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from omnistage.stages.errors import StageError

PAGE_MARK = "#page="
LOW_PRIORITY = 10_000  # behind the requests of every API key


class WorkItem(NamedTuple):
    """One request, which gets one line of the results."""

    id: str
    digest: str  # of its file or its line
    needs: str  # what it asks of the model besides text, as words: image, video, audio and speech
    number: int  # its page or its line
    path: bytes = b""
    place: str = ""  # where its line begins
    pages: int = 1
    fault: str = ""  # why it cannot be asked


class Source(Protocol):
    """A folder or a file of requests."""

    unit: str  # what `WorkItem.pages` counts
    terms: Mapping[str, Any]  # the prompt, schema and options that all its requests share
    is_whole: bool  # else items may have been taken out since they were answered

    def survey(self, ledger: "Ledger") -> None: ...

    def request(self, item: WorkItem) -> tuple[str, bytes]:
        """The route and the body. It blocks, and several threads call it at once."""


class Ledger:
    """It is made anew for each run: only the results say what is done."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._run("PRAGMA journal_mode = OFF")
        self._run(f"CREATE TABLE items ({', '.join(WorkItem._fields)}, done DEFAULT 0, UNIQUE (id))")
        self._run("CREATE INDEX in_order ON items (path, number)")
        self.count = 0

    def add(self, item: WorkItem) -> WorkItem | None:
        """Or returns the item that has its id already."""
        if not self._run(f"INSERT OR IGNORE INTO items VALUES ({'?, ' * len(item)}0)", *item).rowcount:
            return self.find(item.id)
        self.count += 1
        return None

    def find(self, id: str) -> WorkItem | None:
        row = self._run("SELECT * FROM items WHERE id = ?", id).fetchone()
        return row and WorkItem(*row[:-1])

    def mark_done(self, id: str) -> None:
        self._run("UPDATE items SET done = 1 WHERE id = ?", id)

    def mark_pages_done(self, id: str) -> None:
        self._run("UPDATE items SET done = 1 WHERE id BETWEEN ? AND ?", id + PAGE_MARK, f"{id}{PAGE_MARK}~")

    def left(self) -> tuple[int, int]:
        """Items, and their pages."""
        items, pages = self._run("SELECT COUNT(*), TOTAL(pages) FROM items WHERE NOT done").fetchone()
        return items, int(pages)

    def needs(self) -> set[str]:
        rows = self._run("SELECT DISTINCT needs FROM items WHERE NOT done")
        return {word for (needs,) in rows for word in needs.split()}

    def pending(self) -> Iterator[WorkItem]:
        with _disk_errors():
            for row in self._run("SELECT * FROM items WHERE NOT done ORDER BY path, number"):
                yield WorkItem(*row[:-1])

    def close(self) -> None:
        self._database.close()

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        with _disk_errors():
            return self._database.execute(statement, values)


@contextlib.contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise StageError(f"cannot list the requests in the temporary folder, which TMPDIR names: {error}") from None
