"""A step's many small messages, pickled in one call."""

import pickle
from typing import Any

from omnistage.cluster.worker.protocol import Delivery
from omnistage.cluster.worker.tensors import PackedTensor
from omnistage.stages.host.messages import Chunk
from omnistage.stages.request.chunks import Audio, Text


class Bundle[Message](list[Message]):
    """Arrives as a list. Ray's pickler calls into Python for each object, so it gets only those that need it."""

    def __reduce__(self) -> tuple[Any, ...]:
        for_ray = {index: message for index, message in enumerate(self) if _needs_ray(message)}
        plain: list[Message | None] = list(self)
        for index in for_ray:
            plain[index] = None
        return _unbundle, (pickle.dumps(plain, pickle.HIGHEST_PROTOCOL), for_ray)


def _needs_ray(message: Any) -> bool:
    """Whether it may hold an object ref, which Ray must count, or a user's class, which Ray sends by value."""
    chunk = message.message if type(message) is Delivery else message
    if type(chunk) is not Chunk:
        return False
    kind = type(chunk.value)
    if kind is Text or kind is Audio:
        return False
    if kind is PackedTensor:
        return type(chunk.value.content) is not bytes
    return kind is not list or not set(map(type, chunk.value)) <= {int}


def _unbundle(plain: bytes, from_ray: dict[int, Any]) -> list[Any]:
    messages = pickle.loads(plain)
    for index, message in from_ray.items():
        messages[index] = message
    return messages
