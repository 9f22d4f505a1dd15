"""What computes: the graph, the registry and the runner interface. Only `__all__` is public."""

from omnistage.stages.chunks import Audio, Text
from omnistage.stages.errors import ConfigError, InputError, StageError
from omnistage.stages.graph import Graph, load_graph
from omnistage.stages.registry import StageRegistry, builtin_registry
from omnistage.stages.runner import Declaration, Input, Job, Runner, StageContext

__all__ = [
    "Audio",
    "ConfigError",
    "Declaration",
    "Graph",
    "Input",
    "InputError",
    "Job",
    "Runner",
    "StageContext",
    "StageError",
    "StageRegistry",
    "Text",
    "builtin_registry",
    "load_graph",
]
