"""Why a stage's last load failed. Its replica has no actor to ask meanwhile, so it leaves a note with Ray."""

import json
from collections.abc import Iterable

from omnistage.cluster import ray_internals
from omnistage.stages.errors import ConfigError, StageError


def post(namespace: str, stages: Iterable[str], failure: ConfigError | StageError | None) -> None:
    note = json.dumps({"config": isinstance(failure, ConfigError), "message": str(failure)}) if failure else None
    for stage in stages:
        ray_internals.write_note(namespace, stage, note)


def read(namespace: str, stages: Iterable[str]) -> dict[str, ConfigError | StageError]:
    notes = {stage: json.loads(note) for stage in stages if (note := ray_internals.read_note(namespace, stage))}
    return {stage: (ConfigError if note["config"] else StageError)(note["message"]) for stage, note in notes.items()}
