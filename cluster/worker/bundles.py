"""A step's many small messages, serialised in one pass."""

import pickle
from typing import Any, TypeVar

from omnistage.cluster.worker.protocol import Delivery
from omnistage.cluster.worker.tensors import PackedTensor
from omnistage.stages.chunks import Audio, Text
from omnistage.stages.messages import Chunk

Message = TypeVar("Message")


class Bundle(list[Message]):
    """Arrives as a list. Ray calls into Python for each object that it serialises, which doubles that cost."""

    def __reduce__(self) -> tuple[Any, ...]:
        plain = [message if _is_plain(message) else None for message in self]
        others = {at: self[at] for at, message in enumerate(plain) if message is None}
        return _unbundle, (pickle.dumps(plain, pickle.HIGHEST_PROTOCOL), others)


def _is_plain(message: Any) -> bool:
    """It holds no object ref, and no class of a user's, which only Ray can send."""
    chunk = message.message if type(message) is Delivery else message
    if type(chunk) is not Chunk:
        return False
    if (kind := type(value := chunk.value)) is PackedTensor:
        return type(value.content) is bytes
    return kind is Text or kind is Audio or (kind is list and set(map(type, value)) <= {int})


def _unbundle(plain: bytes, others: dict[int, Any]) -> list[Any]:
    return [others[at] if message is None else message for at, message in enumerate(pickle.loads(plain))]
