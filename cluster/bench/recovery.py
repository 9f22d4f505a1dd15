"""Times how long a server is without an LLM whose process has died."""

import contextlib
import time

from omnistage.cluster.bench.server import Server
from omnistage.cluster.bench.target import Target
from omnistage.cluster.bench.workloads import text_body
from omnistage.stages.errors import StageError

_PATIENCE_S = 300
_RETRY_S = 0.1


def seconds_until_back(target: Target, server: Server) -> float:
    """From the kill of the thinker's processes to its next answer."""
    processes = server.processes_of("thinker")
    if not processes:
        raise StageError("the thinker's process was not found")
    killed = time.perf_counter()
    for process in processes:
        process.kill()
    while time.perf_counter() - killed < _PATIENCE_S:
        time.sleep(_RETRY_S)
        with contextlib.suppress(StageError):
            target.load(lambda: text_body(reply=1), 1, 1)
            return time.perf_counter() - killed
    raise StageError(f"the thinker did not answer within {_PATIENCE_S} s of its kill")
