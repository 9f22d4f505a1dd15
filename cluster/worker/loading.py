"""Sets an actor's process up, and builds its runners."""

import contextlib
import functools
import gc
import logging
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import ray.cloudpickle

from omnistage.cluster import ray_internals
from omnistage.cluster.plan.placement import ActorPlan
from omnistage.cluster.worker import memory
from omnistage.stages.errors import ConfigError, StageError
from omnistage.stages.graph.importing import seldom_collecting
from omnistage.stages.host.runner import Runner, StageContext
from omnistage.stages.loading.gpu_support import require_supported

log = logging.getLogger(__name__)
_FIRST_PRIORITY = -3  # of a CUDA stream; PyTorch has none higher


class Loaded(NamedTuple):
    runner: Runner
    set_up_thread: Callable[[], None] = lambda: None  # for each thread that runs it


@seldom_collecting()
def load_runners(plan: ActorPlan) -> dict[str, Loaded]:
    device = plan.first.context.device
    threads = max(stage.context.threads for stage in plan.stages)
    # Set before torch is imported. Spinning threads would starve the stages that share the cores.
    os.environ |= {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "PASSIVE"}
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asked for none
    else:
        memory.keep_freed_memory()
    sys.setswitchinterval(0.0005)  # the step thread must not keep the event loop waiting
    try:
        factories = {stage.id: ray.cloudpickle.loads(stage.factory) for stage in plan.stages}
        gc.freeze()  # each collection while the runners load would search the libraries again
        torch = sys.modules.get("torch")
        if torch:
            torch.set_num_threads(threads)
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for every shape
        if device == "cuda" and torch:
            loaded = _load_on_gpu(plan, factories)
        else:
            loaded = {stage.id: Loaded(factories[stage.id](stage.context)) for stage in plan.stages}
    except ConfigError:
        raise
    except Exception as error:
        log.exception("stage %r did not load", plan.id)
        raise StageError(f"{type(error).__name__}: {error}") from None
    memory.return_freed_memory()
    gc.freeze()  # a full collection over the imported libraries would stall the streams
    return loaded


def _load_on_gpu(plan: ActorPlan, factories: Mapping[str, Callable[[StageContext], Runner]]) -> dict[str, Loaded]:
    import torch

    from omnistage.stages.loading.gpu_memory import hold_to_share, reserved_share

    gpu = torch.cuda.get_device_properties(0)
    require_supported(gpu.name, gpu.major, gpu.minor, plan.first.context.dtype)
    own = torch.cuda.get_device_properties(torch.cuda.current_device())
    claims = f"{ray_internals.session_folder()}/gpu-{own.uuid}"
    streams = _streams(plan)
    runners = dict[str, Runner]()
    # A stage sizes its caches by what the whole process holds, so its share grows by that of those before it.
    for stage in sorted(plan.stages, key=lambda stage: stage.gpu):
        share = stage.gpu + (reserved_share() if runners else 0)
        with streams.get(stage.id, contextlib.nullcontext()):
            runners[stage.id] = factories[stage.id](replace(stage.context, gpu_share=share, gpu_claims=claims))

    def rehearse(id: str) -> bool:
        with streams.get(id, contextlib.nullcontext()):
            return runners[id].rehearse()

    if torch.cuda.is_initialized():  # or its runners use none of PyTorch's memory
        whole = replace(stage.context, stage=plan.id, gpu_share=plan.gpu)
        hold_to_share(lambda: all(map(rehearse, runners)), whole)
    if not streams:
        return {id: Loaded(runner) for id, runner in runners.items()}
    return {id: Loaded(runner, functools.partial(torch.cuda.set_stream, streams[id])) for id, runner in runners.items()}


def _streams(plan: ActorPlan) -> dict[str, Any]:
    """Stages that share a process run side by side. The later in the graph goes first: its listener is waiting."""
    import torch

    later_first = reversed(plan.stages) if len(plan.stages) > 1 else ()
    return {stage.id: torch.cuda.Stream(priority=min(0, _FIRST_PRIORITY + at)) for at, stage in enumerate(later_first)}
