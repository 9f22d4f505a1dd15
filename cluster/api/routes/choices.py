"""What chat and text completions share: several flows as the choices of one reply, streamed or whole."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol, cast

from omnistage.cluster.api.bodies import Streamable
from omnistage.cluster.api.exchange import Exchange
from omnistage.cluster.api.replies import ChatChoiceDelta, CompletionHead, CompletionUsage, SeenVideo, TextChoice
from omnistage.cluster.api.timeline import timeline_of, with_timelines
from omnistage.cluster.api.wire import DONE, event
from omnistage.cluster.requests.flow import Flow
from omnistage.stages.request.chunks import Usage

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChoiceWriter[Whole](Protocol):
    usage: Usage

    async def deltas(self, values: Sequence[Any], last: bool) -> Sequence[ChatChoiceDelta | TextChoice]:
        """The streamed choices for some more of a flow's chunks."""

    async def whole(self, values: Sequence[Any]) -> Whole: ...


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(_IMPOSSIBLE, logprob)


def usage_of(usages: Sequence[Usage], n: int = 1) -> CompletionUsage:
    """A prompt counts once, however many choices it has."""
    prompt = sum(usage.prompt_tokens for usage in usages[::n])
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages[::n])},
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages),
            "accepted_prediction_tokens": sum(usage.accepted_prediction_tokens for usage in usages),
            "rejected_prediction_tokens": sum(usage.rejected_prediction_tokens for usage in usages),
        },
    }


def videos_of(usage: Usage) -> list[SeenVideo]:
    return [cast(SeenVideo, vars(seen) | {"frame_times": list(seen.frame_times)}) for seen in usage.videos]


def head_of(exchange: Exchange, id_prefix: str) -> CompletionHead:
    return {"id": f"{id_prefix}-{exchange.id}", "created": exchange.created, "model": exchange.model}


async def whole_choices[Whole](flows: Sequence[Flow], writers: Sequence[ChoiceWriter[Whole]]) -> list[Whole]:
    async def read(flow: Flow, writer: ChoiceWriter[Whole]) -> Whole:
        return await writer.whole([value async for _, value in flow])

    return await asyncio.gather(*map(read, flows, writers))


async def stream_choices(
    exchange: Exchange, body: Streamable, head: dict[str, Any], flows: Sequence[Flow], writers: Sequence[ChoiceWriter]
) -> AsyncIterator[bytes]:
    options = body.stream_options
    writes = _deltas(exchange, head, flows, writers)
    async for write in with_timelines(writes, head, flows) if options.continuous_timeline else writes:
        yield write
    extras: dict[str, Any] = {}
    if options.include_usage:
        extras["usage"] = usage_of([writer.usage for writer in writers], body.n)
    if options.include_timeline or options.continuous_timeline:
        extras["timeline"] = timeline_of(flows)
    yield (event(head | {"choices": []} | extras) if extras else b"") + DONE


async def _deltas(
    exchange: Exchange, head: dict[str, Any], flows: Sequence[Flow], writers: Sequence[ChoiceWriter]
) -> AsyncIterator[bytes]:
    async for index, values in exchange.batches(flows):
        deltas = await writers[index].deltas(values, last=not values)
        chunks = [{**head, "choices": [delta]} for delta in deltas]
        if not values and writers[index].usage.videos:  # a chunk of its own, with no choice, would break some clients
            chunks[-1]["videos"] = videos_of(writers[index].usage)
        yield b"".join(map(event, chunks))
