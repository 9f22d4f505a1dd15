"""One batch, from wherever it stands to its end."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp

from omnistage.cluster.api.batches.objects import Batch, BatchError, BatchErrors, Counts, Ending, File, now
from omnistage.cluster.api.batches.store import ANSWERS, FAILURES, Content, Shelf
from omnistage.cluster.api.middleware.gate import OWNER_KEY, Owner
from omnistage.cluster.batch.conveyor import Conveyor, RunProgress
from omnistage.cluster.batch.ledger import Ledger
from omnistage.cluster.batch.request_lines import BrokenLinesError, RequestLines
from omnistage.cluster.batch.results import Results, Tally
from omnistage.cluster.batch.senders import Answer, call_app

_REPORT_S = 0.5
_REPORTS_PER_QUOTA_CHECK = 10


class _FailedError(Exception):
    def __init__(self, code: str, message: str) -> None:
        self.error = BatchError(code=code, message=message)


async def on_thread[T](work: Callable[..., T], *arguments: Any) -> T:
    """When it is cancelled it still waits for the thread, whose files its caller is about to close."""
    task = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def is_called_off(batch: Batch) -> bool:
    return bool(batch.cancelling_at) or now() >= batch.expires_at


class Run:
    """Its caller holds the batch's lock."""

    def __init__(self, shelf: Shelf, batch: Batch, app: ASGIApp, model: str) -> None:
        self._shelf = shelf
        self._batch = batch
        self._app = app
        self._model = model
        self._work = shelf.work(batch.id)
        self._order = shelf.order(batch.id)
        self._results_path = self._work / "results.jsonl"

    async def to_end(self, conveyor: Conveyor) -> None:
        with (self._work / "input.jsonl").open("rb") as file, contextlib.closing(Ledger()) as ledger:
            source = RequestLines(file, self._batch.endpoint)
            with contextlib.closing(Results(self._results_path, self._model, source)) as results:
                errors = list[BatchError]()
                try:
                    await on_thread(self._prepare, source, ledger, results)
                    await self._answer(conveyor, source, ledger, results)
                except BrokenLinesError as broken:
                    errors = [BatchError(code=f.code, message=f.message, line=f.line) for f in broken.faults]
                except _FailedError as failure:
                    errors = [failure.error]
                await on_thread(self._finish, ledger, results, errors)

    def _prepare(self, source: RequestLines, ledger: Ledger, results: Results) -> None:
        if self._batch.cancelling_at and self._batch.in_progress_at:
            return  # it has only to end, and the ledger may need room that the disk lacks
        source.survey(ledger)
        if not ledger.count:
            raise _FailedError("empty_file", "the input file has no requests")
        self._batch.request_counts = Counts(total=ledger.count)
        if self._batch.model != self._model:
            message = f"the batch began with the model {self._batch.model!r}, and the server now has {self._model!r}"
            raise _FailedError("model_changed", message)
        results.go_on(ledger)
        self._batch.status = "in_progress"
        self._batch.in_progress_at = self._batch.in_progress_at or now()
        self._report(results.tally)

    async def _answer(self, conveyor: Conveyor, source: RequestLines, ledger: Ledger, results: Results) -> None:
        if is_called_off(self._batch):
            return
        answering = asyncio.create_task(conveyor.run(ledger.pending(), source, self._send, results, RunProgress()))
        try:
            reports = 0
            while not (await asyncio.wait([answering], timeout=_REPORT_S))[0]:
                await on_thread(self._report, results.tally)
                if is_called_off(self._batch):
                    return
                if not reports % _REPORTS_PER_QUOTA_CHECK and await on_thread(self._shelf.is_full):
                    raise _FailedError("quota_exceeded", self._shelf.quota_message())
                reports += 1
            answering.result()
        finally:
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)

    async def _send(self, path: str, body: bytes) -> Answer:
        owner = Owner(self._order.owner, self._order.key_id)
        answer = await call_app(self._app, path, body, **{OWNER_KEY: owner})
        if answer.status == 401:
            raise _FailedError("invalid_api_key", answer.message)
        return answer

    def _report(self, tally: Tally) -> None:
        batch = self._batch
        batch.request_counts = Counts(total=batch.request_counts.total, completed=tally.answered, failed=tally.failed)
        stored = self._shelf.batch(batch.id)
        if stored != batch:
            batch.cancelling_at = stored.cancelling_at if stored else None
            if not batch.cancelling_at:  # otherwise its last record comes next
                with contextlib.suppress(OSError):  # it only shows progress, and must not keep the batch from ending
                    self._shelf.update(batch)

    def _finish(self, ledger: Ledger, results: Results, errors: list[BatchError]) -> None:
        batch = self._batch
        tally = results.tally
        ending: Ending = "failed" if errors else "completed"
        if not errors:
            batch.status = "finalizing"
            batch.finalizing_at = now()
            self._report(tally)
            if batch.cancelling_at:
                ending = "cancelled"
            elif tally.answered + tally.failed < ledger.count:
                ending = "expired"
                results.go_on(ledger)
                for item in ledger.pending():
                    results.add_unasked(item, "batch_expired", "the completion window ended before it was answered")
        files = list[tuple[File, Path]]()
        batch.output_file_id, batch.request_counts.completed = self._add_file(files, ANSWERS)
        batch.error_file_id, batch.request_counts.failed = self._add_file(files, FAILURES)
        batch.status = ending
        batch.errors = BatchErrors(data=errors) if errors else None
        setattr(batch, f"{ending}_at", now())
        self._shelf.end(batch, files)

    def _add_file(self, files: list[tuple[File, Path]], suffix: str) -> tuple[str | None, int]:
        """Of the answers or the failures. Returns its id, unless there are none, and their count."""
        count = size = 0
        with self._results_path.open("rb") as results:
            for line in Content(results, suffix).selected_lines():
                count += 1
                size += len(line)
        if not count:
            return None, 0
        id, name = (self._order.output_id, "output") if suffix == ANSWERS else (self._order.error_id, "error")
        file = File(
            id=id,
            bytes=size,
            expires_at=now() + self._order.keep_seconds,
            filename=f"{self._batch.id}_{name}.jsonl",
            purpose="batch_output",
        )
        files.append((file, self._shelf.split_results(self._batch.id, self._results_path, suffix)))
        return id, count
