"""How time and memory grow with ten times the prompt, the reply or the queue."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from omnistage.cluster.bench.server import Server
from omnistage.cluster.bench.target import Figures, Load, Target
from omnistage.cluster.bench.workloads import VL_PROMPT, VL_REPLY, text_body

_PROMPT = 1024 + VL_PROMPT  # as long as the VL workload's, in text
LONGEST = 16384


def measure_growth(target: Target, server: Server, streams: int) -> Figures:
    """Each figure is the large job's over the usual one's, so 10 is linear."""
    target.say("Timing ten times the prompt, the reply and the queue")
    jobs: dict[str, Callable[[int], Load]] = {
        "prompt": lambda times: target.load(functools.partial(text_body, times * _PROMPT, 1), 1, 3),
        "reply": lambda times: target.load(functools.partial(text_body, reply=times * VL_REPLY), 1, 1),
        "queue": lambda times: target.load(text_body, times * streams, times * streams),
    }
    figures = {}
    for name, job in jobs.items():
        (usual, usual_gb), (large, large_gb) = (_watched(functools.partial(job, times), server) for times in (1, 10))
        figures[f"growth_{name}_time"] = large.seconds / usual.seconds
        figures[f"growth_{name}_memory"] = large_gb / usual_gb
    return figures


def _watched(job: Callable[[], Load], server: Server) -> tuple[Load, float]:
    """Also the peak of the host's and the GPU's memory together."""
    done = threading.Event()

    def peak() -> float:
        most = 0.0
        while not done.wait(0.5):
            most = max(most, used())
        return max(most, used())

    def used() -> float:
        free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
        return server.memory_gb() + (total - free) / 1e9

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(peak)
        try:
            load = job()
        finally:
            done.set()
        return load, watching.result()
