"""The routes. Those that touch the folder are synchronous, so they run on threads."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response, UploadFile
from fastapi import File as Form
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import Field

from omnistage.cluster.api.batches.objects import Batch, Deleted, File, Page, new_id, now
from omnistage.cluster.api.batches.store import BATCH, FILE, Content, Order, Shelf
from omnistage.cluster.api.bodies import Body
from omnistage.cluster.api.errors import ApiError
from omnistage.cluster.api.exchange import Current, Exchange
from omnistage.cluster.api.wire import FormRoute, JsonRoute
from omnistage.cluster.batch.request_lines import Endpoint
from omnistage.stages.errors import quoted

router = APIRouter()
_BYTES = "application/octet-stream"
_WINDOW_S = 24 * 3600
_Labels = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class Upload(Body):
    file: UploadFile
    purpose: Literal["batch"]
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    seconds: int | None = Field(None, ge=1, alias="expires_after[seconds]")


class Expiry(Body):
    anchor: Literal["created_at"]
    seconds: int = Field(ge=1)


class BatchRequest(Body):
    input_file_id: str
    endpoint: Endpoint
    completion_window: Literal["24h"]
    metadata: _Labels | None = Field(None, max_length=16)
    output_expires_after: Expiry | None = None


def _shelf(request: Request, exchange: Current) -> Iterator[Shelf]:
    if not exchange.settings.batches:
        raise ApiError(
            "this server keeps no files or batches: its deployment sets no server.batches.folder", status=404
        )
    try:
        yield request.app.state.batch_store.shelf(exchange.caller.name)
    except OSError as error:
        raise ApiError(f"the server cannot use its folder of batches: {error.strerror}", status=507) from None


Own = Annotated[Shelf, Depends(_shelf, scope="function")]


def create_file(body: Annotated[Upload, Form()], shelf: Own, exchange: Current) -> File:
    """A JSONL file of requests."""
    seconds = _kept_for(body.seconds, "expires_after", exchange)
    return shelf.add_file(body.file.file, body.file.size or 0, (body.file.filename or "")[:255], seconds)


router.add_api_route("/v1/files", create_file, methods=["POST"], route_class_override=FormRoute)


@router.get("/v1/files")
def list_files(
    shelf: Own,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Page[File]:
    def read(id: str) -> File | None:
        file = shelf.file(id)
        return file if file and purpose in (None, file.purpose) else None

    return _page(shelf.ids(FILE), read, after, limit, newest_first=order == "desc")


@router.get("/v1/files/{file_id}")
def retrieve_file(file_id: str, shelf: Own) -> File:
    return _found(shelf.file(file_id), "file", file_id)


def _content(file_id: str, request: Request, exchange: Current) -> Iterator[Content]:
    """It is open until the reply is sent, so a deletion meanwhile takes nothing from the reader."""
    with contextlib.contextmanager(_shelf)(request, exchange) as shelf:
        content = _found(shelf.open_content(retrieve_file(file_id, shelf).id), "file", file_id)
    with content.file:
        yield content


@router.get("/v1/files/{file_id}/content", response_class=FileResponse)
def retrieve_file_content(content: Annotated[Content, Depends(_content)]) -> Response:
    if content.is_whole:  # FileResponse serves ranges, but takes only a path
        return FileResponse(f"/dev/fd/{content.file.fileno()}", media_type=_BYTES)
    return StreamingResponse(content.selected_lines(), media_type=_BYTES)


@router.delete("/v1/files/{file_id}")
def delete_file(file_id: str, shelf: Own) -> Deleted:
    shelf.delete_file(retrieve_file(file_id, shelf).id)
    return Deleted(id=file_id)


def create_batch(body: BatchRequest, shelf: Own, exchange: Current) -> Batch:
    """It runs at low priority. Its lines are checked as it starts, and `errors` names those that are broken."""
    if _found(shelf.file(body.input_file_id), "file", body.input_file_id, "input_file_id").purpose != "batch":
        raise ApiError("input_file_id is a batch's output, expected a file with the purpose 'batch'", "input_file_id")
    asked = body.output_expires_after.seconds if body.output_expires_after else None
    seconds = _kept_for(asked, "output_expires_after", exchange)
    created = now()
    batch = Batch(
        id=new_id(BATCH),
        model=exchange.model,
        created_at=created,
        expires_at=created + _WINDOW_S,
        **body.model_dump(include={"input_file_id", "endpoint", "metadata"}),
    )
    order = Order(
        owner=exchange.caller.name,
        key_id=exchange.key.id,
        output_id=new_id(FILE),
        error_id=new_id(FILE),
        keep_seconds=seconds,
    )
    if not shelf.add_batch(batch, order):
        raise _missing("file", body.input_file_id, "input_file_id")
    return batch


router.add_api_route("/v1/batches", create_batch, methods=["POST"], route_class_override=JsonRoute)


@router.get("/v1/batches")
def list_batches(shelf: Own, after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20) -> Page[Batch]:
    return _page(shelf.ids(BATCH), shelf.batch, after, limit, newest_first=True)


@router.get("/v1/batches/{batch_id}")
def retrieve_batch(batch_id: str, shelf: Own) -> Batch:
    return _found(shelf.batch(batch_id), "batch", batch_id)


@router.post("/v1/batches/{batch_id}/cancel")
def cancel_batch(batch_id: str, shelf: Own) -> Batch:
    """What it has answered is kept."""
    batch = retrieve_batch(batch_id, shelf)
    if batch.ended_at and batch.status != "cancelled":
        raise ApiError(f"the batch has ended, with the status {batch.status!r}")
    shelf.cancel(batch.id)
    return retrieve_batch(batch_id, shelf)


def _kept_for(asked: int | None, param: str, exchange: Exchange) -> int:
    assert exchange.settings.batches
    most = exchange.settings.batches.keep_seconds
    if (asked or 0) > most:
        raise ApiError(f"{param} is {asked} seconds, and server.batches.keep_seconds is {most}", param)
    return asked or most


def _found[T](record: T | None, kind: str, id: str, param: str = "id") -> T:
    """To another key, it does not exist."""
    if record is None:
        raise _missing(kind, id, param)
    return record


def _missing(kind: str, id: str, param: str) -> ApiError:
    return ApiError(f"there is no {kind} {quoted(id)}; it may have expired", param, 404)


def _page[Stored: (File, Batch)](
    ids: list[str], read: Callable[[str], Stored | None], after: str, limit: int, newest_first: bool
) -> Page[Stored]:
    """`after` need not exist any more, as when a client deletes while it lists."""
    ids = [id for id in reversed(ids) if not after or id < after] if newest_first else [id for id in ids if id > after]
    found = list(itertools.islice(filter(None, map(read, ids)), limit + 1))
    first, last = (found[0].id, found[:limit][-1].id) if found else (None, None)
    return Page(data=found[:limit], first_id=first, last_id=last, has_more=len(found) > limit)
