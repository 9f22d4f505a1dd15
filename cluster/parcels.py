"""Tensors between actors: in the object store, behind refs that the pipeline forwards unopened."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import ray

from omnistage.stages.chunks import Audio, Medium, Text

_TENSORLESS = (Text, Audio, Medium, str, bytes, int, float, np.ndarray)


@dataclasses.dataclass(frozen=True)
class Parcel:
    """A tensor as bytes, which Ray moves several times faster than a torch tensor."""

    content: Any  # an ObjectRef; for a single row, the bytes themselves
    dtype: str
    shape: tuple[int, ...]


def pack(value: Any) -> Any:
    torch = sys.modules.get("torch")  # a runner that never imported it has no tensors
    return _replace(value, torch.Tensor, _wrap) if torch else value


def refs_in(value: Any) -> list[Any]:
    parcels: list[Parcel] = []

    def note(parcel: Parcel) -> Parcel:
        parcels.append(parcel)
        return parcel

    _replace(value, Parcel, note)
    return [parcel.content for parcel in parcels if not isinstance(parcel.content, bytes)]


def unpack(value: Any, fetched: dict[Any, np.ndarray]) -> Any:
    def unwrap(parcel: Parcel) -> Any:
        import torch

        inline = isinstance(parcel.content, bytes)
        data = np.frombuffer(parcel.content, np.uint8) if inline else fetched[parcel.content]
        tensor = torch.empty(parcel.shape, dtype=getattr(torch, parcel.dtype))
        # A copy, so that the object store is free again as soon as the pipeline lets go.
        tensor.view(-1).view(torch.uint8).numpy()[:] = data
        return tensor

    return _replace(value, Parcel, unwrap)


def _wrap(tensor: Any) -> Parcel:
    data = tensor.detach().cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy()
    one_row = tensor.ndim < 2 or (len(tensor) <= 1 and data.nbytes <= 65536)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Parcel(data.tobytes() if one_row else ray.put(data), dtype, tuple(tensor.shape))


def _replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, _TENSORLESS):
        return value
    if isinstance(value, list | tuple):
        items = [_replace(item, kind, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):
        return {key: _replace(item, kind, change) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: _replace(getattr(value, f.name), kind, change) for f in dataclasses.fields(value) if f.init}
        return dataclasses.replace(value, **fields)
    return value
