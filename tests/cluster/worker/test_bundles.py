import asyncio
import contextlib
import dataclasses

import numpy as np
import pytest
import ray.cloudpickle
import torch

from omnistage.cluster.requests.flow import Output
from omnistage.cluster.requests.query import Query, answer
from omnistage.cluster.worker import tensors
from omnistage.cluster.worker.bundles import Bundle
from omnistage.cluster.worker.protocol import Delivery
from omnistage.stages.host.messages import Chunk, End, Finished
from omnistage.stages.request.chunks import Alternatives, Audio, Text, Token, ToolCall, Usage


def test_a_bundle_arrives_whole_and_in_order_with_a_users_own_classes():
    class Own(Text):
        pass

    values = [Text("a", (1,), (Token("a", b"a", -1.0),)), Own("b"), [1, 2], [Own("c")], tensors.pack(torch.ones(1, 2))]
    sent = [Chunk("job", "port", number, value) for number, value in enumerate(values)]
    sent += [Delivery("client", 1, message) for message in (*sent, End("job", "port"))]
    sent += [Finished("job", "done", None, 0, 1), Chunk("job", "audio", 0, Audio(np.ones(3, np.float32)))]
    *arrived, sound = ray.cloudpickle.loads(ray.cloudpickle.dumps(Bundle(sent)))
    assert arrived == sent[:-1] and sound.value.samples.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", [Text, Audio, Token, ToolCall, Usage])
def test_every_field_of_a_chunk_survives_including_one_that_is_added_later(kind):
    fields = {field.name: f"its {field.name}" for field in dataclasses.fields(kind)}
    value = kind(**fields)
    object.__setattr__(value, "added", "later")
    sent = value if kind in (Text, Audio) else Text("", logprobs=(value,))
    [chunk] = ray.cloudpickle.loads(ray.cloudpickle.dumps(Bundle([Chunk("job", "port", 0, sent)])))
    arrived = chunk.value if kind in (Text, Audio) else chunk.value.logprobs[0]
    assert type(arrived) is kind and vars(arrived) == fields | {"added": "later"}


def test_a_tokens_alternatives_arrive_as_the_tokens_that_they_stand_for(monkeypatch):
    others = Token("é", "é".encode(), -0.5), Token("\ufffd", b"\xc3", -2.0)
    token = Token.of(b"a", -1.0, Alternatives(("é".encode(), b"\xc3"), (-0.5, -2.0)))
    [chunk] = ray.cloudpickle.loads(ray.cloudpickle.dumps(Bundle([Chunk("job", "text", 0, Text("a", (1,), (token,)))])))
    [arrived] = chunk.value.logprobs
    assert (len(arrived.top), arrived.top[-1], arrived.top[:1]) == (2, others[1], others[:1])

    async def flow():
        yield Output("thinker:text", chunk.value)

    monkeypatch.setattr(Query, "start", lambda *_: contextlib.nullcontext(flow()))
    [whole] = asyncio.run(answer(None, Query(messages=[], llm={"logprobs": 2}))).logprobs
    assert whole == Token("a", b"a", -1.0, others) and list(whole.others()) == list(arrived.others())


def test_a_steps_small_tensors_share_an_object_and_one_that_cannot_be_stored_fails_alone(monkeypatch):
    def put(arrays):
        if any(len(array) == 48 for array in arrays):
            raise MemoryError
        stored.append(arrays)
        return len(stored)

    stored = []
    monkeypatch.setattr(ray, "put", put)
    shapes = {"a": (2, 3), "b": (2, 2), "large": (2, 2**18), "unlucky": (4, 3)}
    chunks = [Chunk(job, "rows", 0, torch.ones(shape)) for job, shape in shapes.items()]
    packed = tensors.pack_events(chunks[:3], None)
    assert [(chunk.value.content, chunk.value.index) for chunk in packed] == [(1, 0), (1, 1), (2, 0)]
    *packed, failed = tensors.pack_events(chunks, None)
    assert [chunk.value.shape for chunk in packed] == [(2, 3), (2, 2), (2, 2**18)]
    assert (failed.job, failed.ending) == ("unlucky", "failed") and "could not be stored" in str(failed.error)


def test_tensors_that_stay_in_the_process_are_copied_and_skip_the_store():
    rows = torch.arange(6.0).view(2, 3).bfloat16()
    chunks = [Chunk("job", "rows", 0, {"all": rows}), Chunk("job", "rows", 1, rows[:1])]
    whole, single = map(tensors.opened_at_once, tensors.pack_events(chunks, None, lambda chunk: True))
    rows.zero_()
    assert (whole.value["all"].tolist(), single.value.tolist()) == ([[0, 1, 2], [3, 4, 5]], [[0, 1, 2]])
