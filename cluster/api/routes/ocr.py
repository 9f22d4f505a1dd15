"""`/v1/ocr`, in the shape of Mistral's OCR API."""

import asyncio
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, NotRequired, TypedDict

from fastapi import APIRouter, Response
from pydantic import Field, NonNegativeInt

from omnistage.cluster.api.bodies import NonEmpty, Priority
from omnistage.cluster.api.errors import ApiError
from omnistage.cluster.api.exchange import Current, Exchange
from omnistage.cluster.api.media_urls import MediaLoader
from omnistage.cluster.api.wire import JsonRoute, json_response
from omnistage.cluster.batch.ledger import UNREAD
from omnistage.cluster.reading import fields
from omnistage.cluster.reading.findings import Finding
from omnistage.cluster.reading.page import DEFAULT_PROMPT, Annotation, PageReader, Reading
from omnistage.cluster.reading.workers import Workers
from omnistage.cluster.requests.query import Query, Reply
from omnistage.stages.documents import Body
from omnistage.stages.errors import InputError, quoted
from omnistage.stages.host.runner import Declaration
from omnistage.stages.reading import office
from omnistage.stages.reading.documents import OFFICE
from omnistage.stages.request.chat_options import ChatOptions, SchemaFormat

router = APIRouter(route_class=JsonRoute)
_PAGES_AT_ONCE = 8
_MISTRAL_NAMES = ("mistral-ocr",)
_PAGE_RANGE = re.compile(r"\s*(\d{1,9})(?:\s*-\s*(\d{1,9}))?\s*", re.ASCII)
_NO_EFFECT = "Accepted, with no effect: pictures and blocks are not cut out."


class DocumentUrl(Body):
    type: Literal["document_url"] = "document_url"
    document_url: NonEmpty
    document_name: str | None = Field(None, description="A label, with no effect on the reply.")


class UrlObject(Body):
    url: NonEmpty
    detail: Literal["auto", "high"] = "auto"


class ImageUrl(Body):
    type: Literal["image_url"] = "image_url"
    image_url: NonEmpty | UrlObject


class OcrRequest(Body):
    model: str | None = None
    document: DocumentUrl | ImageUrl
    pages: Annotated[list[NonNegativeInt], Field(fail_fast=True)] | Annotated[str, Field(max_length=4096)] | None = (
        Field(None, description="Counted from 0, as a list or as `0,2-4`.")
    )
    document_annotation_format: SchemaFormat | None = None
    document_annotation_prompt: str | None = None
    confidence_scores_granularity: Literal["page"] | None = None
    text_layer: str | None = Field(None, description="For a page that the client drew: the text that its PDF held.")
    priority: Priority = 0
    extract_header: Literal[False] = False
    extract_footer: Literal[False] = False
    include_image_base64: bool = Field(False, description=_NO_EFFECT)
    include_blocks: bool = Field(False, description=_NO_EFFECT)
    image_limit: int | None = Field(None, description=_NO_EFFECT)
    image_min_size: int | None = Field(None, description=_NO_EFFECT)

    @property
    def url(self) -> str:
        link = self.document.document_url if isinstance(self.document, DocumentUrl) else self.document.image_url
        return link if isinstance(link, str) else link.url


class Dimensions(TypedDict):
    dpi: int
    width: int
    height: int


class ConfidenceScores(TypedDict):
    average_page_confidence_score: float
    minimum_page_confidence_score: float


class OcrPage(TypedDict):
    index: int
    markdown: str
    images: list[None]
    dimensions: Dimensions | None
    confidence_scores: NotRequired[ConfidenceScores]
    findings: list[Finding]


class OcrUsage(TypedDict):
    pages_processed: int
    doc_size_bytes: int


class OcrReply(TypedDict):
    model: str
    status: Literal["completed", "incomplete"]
    pages: list[OcrPage]
    document_annotation: str | None
    fields: Sequence[fields.Field]
    usage_info: OcrUsage


@router.post("/v1/ocr", responses={200: {"model": OcrReply}})
async def read_document(body: OcrRequest, exchange: Current) -> Response:
    """A PDF, an image or an office file in; each page's Markdown, and a schema's checked fields, out."""
    await exchange.choose_model(body.model, families=_MISTRAL_NAMES)
    llm = _llm_of(exchange)
    annotation = await exchange.lane.run(_annotation_of, body, exchange, llm)

    async def answer(query: Query) -> Reply:
        [reply] = await exchange.answers([replace(query, priority=body.priority)])
        return reply

    workers = Workers(exchange.limits, exchange.caller.name)
    reader = PageReader(answer, workers, llm.page_recipe, llm.max_length, annotation)
    try:
        data = await MediaLoader(exchange.settings.allowed_media_hosts, exchange.limits, exchange.hold).load(body.url)
    except InputError as error:
        raise InputError(f"document: {error}", param="document") from None
    # A file, so that a long document is not sent to a worker again for each of its pages.
    with tempfile.NamedTemporaryFile(prefix="omnistage-ocr-", buffering=0) as file:
        path = Path(file.name)
        await asyncio.to_thread(path.write_bytes, data)
        read = await _read(path, body, reader, exchange)
    found = fields.merged(field for _, reading in read for field in reading.checked_fields)
    is_cut_off = any(finding["kind"] == "cut off" for _, reading in read for finding in reading.findings)
    reply: OcrReply = {
        "model": exchange.model,
        "status": "incomplete" if is_cut_off else "completed",
        "pages": [page for page, _ in read],
        "document_annotation": json.dumps(fields.as_object(found), ensure_ascii=False) if annotation else None,
        "fields": found,
        "usage_info": {"pages_processed": len(read), "doc_size_bytes": len(data)},
    }
    return json_response(reply)


def _llm_of(exchange: Exchange) -> Declaration:
    graph = exchange.graph
    if not graph.readers("image") or not graph.readers("messages"):
        raise ApiError("this deployment cannot read pages: it needs a vision stage and an LLM")
    declarations = [exchange.dispatcher.declaration(stage.id) for stage in graph.readers("messages")]
    return max(declarations, key=lambda declaration: declaration.max_length)


def _annotation_of(body: OcrRequest, exchange: Exchange, llm: Declaration) -> Annotation | None:
    format = body.document_annotation_format
    if not format:
        if body.document_annotation_prompt:
            raise ApiError("document_annotation_prompt needs document_annotation_format", "document_annotation_prompt")
        return None
    if not llm.page_recipe.follows_instructions:
        message = f"{exchange.model!r} only converts pages, so a schema needs a model that follows instructions"
        raise ApiError(message, "document_annotation_format")
    ChatOptions(response_format=format).check(exchange.limits.max_schema_depth)
    fields.check_schema(format.json_schema.schema_)
    prompts = body.document_annotation_prompt or DEFAULT_PROMPT, format.json_schema.description
    return Annotation(format.json_schema.schema_, "\n\n".join(filter(None, prompts)))


async def _read(path: Path, body: OcrRequest, reader: PageReader, exchange: Exchange) -> list[tuple[OcrPage, Reading]]:
    kind, count = await reader.workers.inspect(path)
    if kind not in ("image", OFFICE):
        raise ApiError("the document is no PDF, image, DOCX, PPTX or XLSX in a known format", "document")
    indexes = _indexes(body.pages, count, exchange.limits.max_pages)
    if body.text_layer and (count > 1 or kind == OFFICE):
        raise ApiError("text_layer goes with a single page", "text_layer")
    if kind == OFFICE:
        if not office.is_installed():
            raise ApiError("reading an office file needs `pip install 'omnistage[office]'`", "document", code=UNREAD)
        reading = await reader.read_text(await reader.workers.from_office(path))
        return [(_page_of(0, reading, None, body), reading)]
    if reader.annotation and len(indexes) > 1:
        reader = replace(reader, annotation=reader.annotation.of_one_part())
    turn = asyncio.Semaphore(_PAGES_AT_ONCE)

    async def read(position: int, index: int) -> tuple[OcrPage, Reading]:
        async with turn:
            try:
                page = await reader.workers.look(path, index + 1, reader.recipe.dpi)
                if position < _PAGES_AT_ONCE:  # later pages take the room of these
                    exchange.hold(len(page.image))
                page = page._replace(text_layer=body.text_layer or page.text_layer)
                reading = await reader.read(page, index)
            except InputError as error:
                raise error.within(f"the page with index {index}") if count > 1 else error from None
        width, height = page.size
        return _page_of(index, reading, {"dpi": reader.recipe.dpi, "width": width, "height": height}, body), reading

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(read(*each)) for each in enumerate(indexes)]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def _indexes(asked: list[int] | str | None, count: int, max_pages: int) -> list[int]:
    """Mistral's clients ask for a range such as the first eight pages, so those past the end are passed over."""
    if isinstance(asked, str):
        matches = [_PAGE_RANGE.fullmatch(part) for part in asked.split(",")]
        if not all(matches):
            raise ApiError(f"pages is {quoted(asked)}, expected numbers and ranges such as '0,2-4'", "pages")
        ranges = [range(int(own[1]), min(count, int(own[2] or own[1]) + 1)) for own in matches if own]
        asked = [index for own in ranges for index in own[: max_pages + 1]]
    indexes = range(count) if asked is None else sorted({index for index in asked if index < count})
    if not indexes:
        raise ApiError(f"pages names none of the document's {count}, which are counted from 0", "pages")
    if len(indexes) > max_pages:
        raise ApiError(f"the request has more pages than max_pages, which is {max_pages}; choose some", "pages")
    return list(indexes)


def _page_of(index: int, reading: Reading, dimensions: Dimensions | None, body: OcrRequest) -> OcrPage:
    page: OcrPage = {
        "index": index,
        "markdown": reading.markdown,
        "images": [],
        "dimensions": dimensions,
        "findings": reading.findings,
    }
    if body.confidence_scores_granularity and reading.probabilities:
        page["confidence_scores"] = {
            "average_page_confidence_score": fmean(reading.probabilities),
            "minimum_page_confidence_score": min(reading.probabilities),
        }
    return page
