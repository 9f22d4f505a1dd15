"""The results file: OpenAI's batch output, and the only record of how far a job is.

Each line's `id` is `batch_req_`, the format's version, and digests of what its request was made of.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from omnistage.cluster.batch.ledger import Ledger, Source, WorkItem
from omnistage.cluster.batch.senders import Answer
from omnistage.stages.errors import InputError, StageError, quoted

VERSION = 1
_ID = re.compile(r"batch_req_(\d+)_(\w+)")
_START = b'{"id":"batch_req_'
_DIGITS = 8
_TERMS = {  # in the order of their digests
    "model": "another model",
    "options": "another kind of input, or another --per-page, --detail, --max-tokens or --temperature",
    "prompt": "another prompt",
    "schema": "another schema",
}


@dataclass
class Tally:
    answered: int = 0
    failed: int = 0
    cut_off: int = 0  # of those answered
    first_failure: str = ""

    def count(self, result: Mapping[str, Any]) -> None:
        if error := result.get("error"):
            self.failed += 1
            self.first_failure = self.first_failure or f"{quoted(result['custom_id'], 300)}: {error['message']}"
        else:
            body = result["response"]["body"]
            reasons = [choice.get("finish_reason") for choice in body.get("choices", ())]
            self.answered += 1
            self.cut_off += "length" in reasons or body.get("status") == "incomplete"


class Line(NamedTuple):
    number: int
    data: bytes
    result: dict[str, Any]


class Results:
    """Holds the file's lock until it is closed."""

    def __init__(self, path: Path, model: object, source: Source) -> None:
        self.tally, self._name, self._path, self._source = Tally(), repr(str(path)), path.resolve(), source
        terms = {"model": model, **source.terms}
        self._digests = [_digest(terms.get(key)) for key in _TERMS]
        self._was_there = self._path.exists()
        try:
            if self._was_there and not self._path.is_file():
                raise InputError(f"{self._name} is not a file, so a job could not go on from it")
            self._file = self._locked(self._path)
        except OSError as error:
            raise InputError(f"cannot write {self._name}: {error.strerror}") from None

    def go_on(self, ledger: Ledger, retry_failed: bool = False) -> None:
        """Marks what has a line as done. The file is changed only once all of it is known to be this job's."""
        self.tally, end, dropped, ended = Tally(), 0, False, True
        for line in self.lines():
            end, ended = end + len(line.data), line.data.endswith(b"\n")
            if line.result.get("error") and retry_failed:
                dropped = True
            elif line.result:
                self._check(line, ledger.find(id := line.result["custom_id"]))
                self.tally.count(line.result)
                ledger.mark_done(id)
                if line.result.get("error") and not self._source.is_whole:
                    ledger.mark_pages_done(id)  # of a document that would not open then
        with self._write_errors():
            if end < os.fstat(self._file).st_size:
                os.ftruncate(self._file, end)
            if not ended:
                os.write(self._file, b"\n")
            if dropped:
                self._drop_failures()

    def lines(self) -> Iterator[Line]:
        """All but a half-written last one. A blank line has an empty result."""
        with self._path.open("rb") as file:
            for number, data in enumerate(file, 1):
                if (result := _parsed(data)) is not None:
                    yield Line(number, data, result)
                elif not _START.startswith(data.strip(b"\0\r\n")[: len(_START)]) or any(map(bytes.strip, file)):
                    raise InputError(
                        f"line {number} of {self._name} is not a result of `omnistage batch`; "
                        "delete that line, or name another --out"
                    )

    def add(self, item: WorkItem, answer: Answer) -> None:
        error = None if answer.status == 200 else {"code": answer.code, "message": answer.message}
        self._append(item, {"status_code": answer.status, "request_id": answer.request_id, "body": answer.body}, error)

    def add_unasked(self, item: WorkItem, code: str, message: str) -> None:
        self._append(item, None, {"code": code, "message": message})

    def sync(self) -> None:
        with self._write_errors():
            os.fsync(self._file)

    def close(self) -> None:
        if not self._was_there and not os.fstat(self._file).st_size:
            self._path.unlink(missing_ok=True)
        os.close(self._file)

    def _append(self, item: WorkItem, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        id = f"batch_req_{VERSION}_{''.join(self._digests)}{_digest(item.digest)}{_digest(item.id, 2 * _DIGITS)}"
        result = {"id": id, "custom_id": item.id, "response": response, "error": error}
        data = memoryview(to_json(result) + b"\n")
        with self._write_errors():
            size = os.fstat(self._file).st_size
            try:
                while data:
                    data = data[os.write(self._file, data) :]
            except OSError:
                os.ftruncate(self._file, size)  # a shorter line may still fit, and must not follow half of this one
                raise
        self.tally.count(result)

    def _check(self, line: Line, item: WorkItem | None) -> None:
        _, _, version, rest = line.result["id"].split("_", 3)
        where, id = f"line {line.number} of {self._name}", quoted(line.result["custom_id"], 300)
        if version != str(VERSION):
            raise InputError(f"{where} is in version {version} of the format, expected {VERSION}")
        theirs = [rest[at : at + _DIGITS] for at in range(0, (len(_TERMS) + 1) * _DIGITS, _DIGITS)]
        for words, own, their in zip(_TERMS.values(), self._digests, theirs):
            if own != their:
                raise InputError(f"{where} is a result of {words}; name another --out, or delete the file")
        advice = "name another --out, or delete that line"
        if line.result.get("error"):
            return  # its input may have been mended since
        if item is None and self._source.is_whole:
            raise InputError(f"{where} answers {id}, which is not in the input; {advice}")
        if item and not item.fault and theirs[-1] != _digest(item.digest):
            what = "another request or prompt" if self._source.is_whole else "another file"
            raise InputError(f"{where} answers {what} than {id} is now; {advice}")

    def _drop_failures(self) -> None:
        """The file is replaced in one step, so that a kill leaves the old one or the new."""
        fresh = self._path.with_name(f".{self._path.name}.partial")
        locked = self._locked(fresh)
        try:
            with fresh.open("wb") as file:
                file.writelines(line.data for line in self.lines() if not line.result.get("error"))
            os.fchmod(locked, stat.S_IMODE(os.fstat(self._file).st_mode))
            os.fsync(locked)
            fresh.replace(self._path)
            self._file, locked = locked, self._file
        finally:
            fresh.unlink(missing_ok=True)
            os.close(locked)

    def _locked(self, path: Path) -> int:
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file), path.stat()):  # else its holder has just replaced it
                return file
        os.close(file)
        raise InputError(f"another job is writing {self._name}")

    @contextlib.contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StageError(f"cannot write {self._name}: {error.strerror}") from None


def _parsed(data: bytes) -> dict[str, Any] | None:
    if not (data := data.removeprefix(b"\xef\xbb\xbf").strip()):
        return {}
    with contextlib.suppress(ValueError):
        match result := from_json(data):
            case {"id": str(id), "custom_id": str(), "error": {"message": _}} if _ID.fullmatch(id):
                return result
            case {"id": str(id), "custom_id": str(), "response": {"body": dict()}, "error": None} if _ID.fullmatch(id):
                return result
    return None


def _digest(value: object, digits: int = _DIGITS) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:digits]
