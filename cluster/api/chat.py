"""`/v1/chat/completions`, streamed."""

import base64
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from omnistage.cluster.query import Query, pcm16
from omnistage.stages.chunks import Medium, Text

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(request: Request) -> StreamingResponse:
    body = await request.json()
    images, messages = [], []
    for message in body.pop("messages"):
        parts = []
        for part in message["content"]:
            if part["type"] == "image_url":
                images.append(Medium(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
                part = {"type": "image"}
            parts.append(part)
        messages.append({"role": message["role"], "content": parts})
    speak = "audio" in body.pop("modalities", ())
    voice = body.pop("audio", {}).get("voice")
    sampling = {key: value for key, value in body.items() if key not in ("model", "stream", "stream_options")}
    query = Query(messages=messages, images=images, sampling=sampling, speak=speak, voice=voice)
    flow = query.start(request.app.state.dispatcher)

    async def events() -> AsyncIterator[str]:
        with flow:
            pending = ""
            async for _, chunk in flow:
                delta: dict[str, Any]
                if isinstance(chunk, Text):
                    delta = {"content": chunk.text}
                else:
                    delta = {"audio": {"data": base64.b64encode(pcm16(chunk.samples)).decode()}}
                pending += f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]})}\n\n"
                if isinstance(chunk, Text) and chunk.usage:
                    usage = {
                        "prompt_tokens": chunk.usage.prompt_tokens,
                        "completion_tokens": chunk.usage.completion_tokens,
                    }
                    pending += f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n"
                if not flow.has_unread:
                    yield pending
                    pending = ""
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")
