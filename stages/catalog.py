"""What the cluster may know of model families, without importing one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from omnistage.configs import GRAPHS
from omnistage.stages.errors import ConfigError
from omnistage.stages.graph import Graph, load_graph

ENCODER_RUNNERS = {"encoder.vision": "image", "encoder.audio": "audio"}


class ModelFacts(NamedTuple):
    model_type: str
    graph: Graph
    opt_in: tuple[str, ...]  # stages of that graph that a deployment must ask for
    modalities: frozenset[str]


def look_up(model: str, overrides: Mapping[str, Any]) -> ModelFacts:
    """Reads the model's config and nothing else."""
    from omnistage.stages.checkpoint import read_config
    from omnistage.stages.families import family_of

    config = read_config(model, overrides)
    try:
        family = family_of(config.get("model_type", ""))
    except ConfigError as error:
        raise ConfigError(f"{model}: {error}") from None
    graph = load_graph(GRAPHS / f"{family.graph}.json")
    absent = [
        s.id for s in graph.stages if s.runner in ENCODER_RUNNERS and ENCODER_RUNNERS[s.runner] not in family.encoders
    ]
    if config.get("enable_audio_output") is False:
        absent.append("talker")
    return ModelFacts(config["model_type"], graph.without(absent), family.opt_in, frozenset(family.encoders))


def supported_models() -> list[tuple[str, str, str, str]]:
    """For each family: its name, its model types, what it takes, and what it was checked against."""
    from omnistage.stages.families import families

    return [
        (family.name, ", ".join(family.model_types), ", ".join(["text", *family.encoders]), family.checked_against)
        for family in families()
    ]
