"""The model families. Each file here that has a `FAMILY` is one."""

import functools
import importlib
import pkgutil

from omnistage.stages.checkpoint import Checkpoint
from omnistage.stages.errors import ConfigError, listed
from omnistage.stages.families.encoder import Encoder
from omnistage.stages.families.family import Family, Modality


@functools.cache
def families() -> tuple[Family, ...]:
    modules = (importlib.import_module(found.name) for found in pkgutil.iter_modules(__path__, f"{__name__}."))
    return tuple(module.FAMILY for module in modules if hasattr(module, "FAMILY"))


def family_of(model_type: str) -> Family:
    for family in families():
        if model_type in family.model_types:
            return family
    known = listed(name for family in families() for name in family.model_types)
    raise ConfigError(f"model_type is {model_type!r}, expected one of {known}")


def create_encoder(checkpoint: Checkpoint, modality: Modality) -> Encoder:
    encoder = family_of(checkpoint.model_type).encoders.get(modality)
    if encoder is None:
        raise ConfigError(f"model_type {checkpoint.model_type!r} has no {modality} encoder")
    return encoder(checkpoint)
