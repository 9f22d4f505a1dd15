"""Finds a service's stage actors in Ray's table of names."""

from collections.abc import Iterable, Mapping
from typing import Any

import ray


def actor_name(stages: Iterable[str], replica: str) -> str:
    return ":".join([*stages, replica])


def find_actors(namespace: str, known: Mapping[str, Any]) -> dict[str, Any]:
    """The live rank-0 actors by `stage:replica`. One that hosts several stages is there for each."""
    return {key: known.get(key) or ray.get_actor(name, namespace) for key, name in _names(namespace).items()}


def find_actor(namespace: str, key: str) -> Any:
    return ray.get_actor(_names(namespace).get(key, key), namespace)


def _names(namespace: str) -> dict[str, str]:
    names = [found["name"] for found in ray.util.list_named_actors(True) if found["namespace"] == namespace]
    return {f"{stage}:{name.rpartition(':')[2]}": name for name in names for stage in name.split(":")[:-1]}
