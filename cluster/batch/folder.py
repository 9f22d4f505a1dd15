"""A folder as a job: the same question about each picture, document, clip and recording in it."""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omnistage.cluster.batch import readers
from omnistage.cluster.batch.ledger import LOW_PRIORITY, PAGE_MARK, Ledger, WorkItem
from omnistage.stages.errors import InputError, quoted

# The content says what a file is. The name only tells a damaged medium from a file that never was one.
_SUFFIXES = (
    ".pdf .jpg .jpeg .jfif .png .webp .gif .bmp .tif .tiff .heic .heif .avif .jp2 .ppm .pgm .pbm .tga .svg .eps "
    ".mp4 .m4v .mov .webm .mkv .avi .mpg .mpeg .flv .wmv .ogv .3gp "
    ".wav .w64 .aif .aiff .caf .flac .wv .mp3 .aac .m4a .ogg .oga .opus .amr .wma .ac3"
)
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".md", ".log")
_MEDIUM = "\0"  # stands for the base64, which need not pass through the JSON writer


@dataclass(frozen=True)
class Question:
    prompt: str
    schema: Mapping[str, Any] | None
    per_page: bool
    detail: str
    sampling: Mapping[str, Any]

    def body(self, kind: str, model: str) -> dict[str, Any]:
        link = {"url": f"data:;base64,{_MEDIUM}"} | ({} if kind == "audio" else {"detail": self.detail})
        content = [
            {"type": f"{kind}_url", f"{kind}_url": link},
            *[{"type": "text", "text": self.prompt}] * bool(self.prompt),
        ]
        body = {"messages": [{"role": "user", "content": content}], "model": model, "priority": LOW_PRIORITY}
        if self.schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.schema}}
        return body | dict(self.sampling)


class Folder:
    unit, is_whole = "pages", False

    def __init__(self, root: Path, question: Question, model: str, pool: readers.Readers, out: Path) -> None:
        self._root, self._question, self._model, self._readers = root.resolve(), question, model, pool
        self._out = out.resolve()
        options = {"per_page": question.per_page, "detail": question.detail, **question.sampling}
        self.terms: Mapping[str, Any] = {"prompt": question.prompt, "schema": question.schema, "options": options}
        self.passed_over, self.first_passed_over = 0, ""

    def survey(self, ledger: Ledger) -> None:
        for item in self._inspected():
            if not (item.needs or item.fault):
                self.passed_over, self.first_passed_over = self.passed_over + 1, self.first_passed_over or item.id
                continue
            for each in self._pages(item) if self._question.per_page and item.needs == "image" else [item]:
                if ledger.add(each):
                    raise InputError(f"two files would have the custom_id {quoted(each.id, 300)}; rename one")

    def request(self, item: WorkItem) -> tuple[str, bytes]:
        medium = self._readers.read(self._root / os.fsdecode(item.path), item.number)
        head, _, tail = json.dumps(self._question.body(item.needs, self._model)).encode().partition(rb"\u0000")
        return "/v1/chat/completions", b"".join([head, medium, tail])

    @staticmethod
    def _pages(item: WorkItem) -> Iterator[WorkItem]:
        for page in range(1, item.pages + 1):
            yield item._replace(id=f"{item.id}{PAGE_MARK}{page}", number=page, pages=1)

    def _inspected(self) -> Iterator[WorkItem]:
        pool, waiting = ThreadPoolExecutor(readers.COUNT), deque[Future[WorkItem]]()
        try:
            for path, fault in self._walk(self._root, ()):
                waiting.append(pool.submit(self._inspect, path, fault))
                if len(waiting) > 8 * readers.COUNT:
                    yield waiting.popleft().result()
            yield from (each.result() for each in waiting)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _inspect(self, path: Path, fault: str) -> WorkItem:
        relative = os.fsencode(path.relative_to(self._root))
        item = WorkItem(relative.decode(errors="backslashreplace"), "", "", 0, relative)
        if fault:
            return item._replace(fault=fault)
        try:
            kind, pages, digest = self._readers.inspect(path)
        except InputError as error:
            # A text that begins with "BM" or "P1" looks like a damaged picture.
            return item if path.suffix.lower() in _TEXT_SUFFIXES else item._replace(fault=str(error))
        if not kind and path.suffix.lower() in _SUFFIXES.split():
            unknown = "it is not a picture, PDF, clip or recording in a known format, or is damaged"
            return item._replace(fault=unknown if pages else "the file is empty")
        return item._replace(needs=kind, pages=pages, digest=digest)

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, str]]:
        """Files, and what cannot be read. `os.walk` would hold a folder's whole list, and follow a link in circles."""
        if (real := Path(os.path.realpath(folder))) in above:
            return
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith(".") or real / entry.name == self._out:
                        continue
                    if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                        yield Path(entry), "it is a link that leads nowhere"
                    elif entry.is_dir():
                        yield from self._walk(Path(entry), (*above, real))
                    elif entry.is_file():
                        yield Path(entry), ""
        except OSError as error:
            yield folder, f"cannot list the folder: {error.strerror}"
