"""A server for the benchmark's own use."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from omnistage.cluster.runtime.endpoint import Http
from omnistage.stages.errors import StageError

MODEL_NAME = "bench"


@dataclass(frozen=True)
class Server:
    http: Http
    process: subprocess.Popen[bytes]

    @property
    def url(self) -> str:
        return f"http://{self.http.host}:{self.http.port}"

    def wait_until_healthy(self) -> None:
        while self.process.poll() is None:
            if self.http.is_ready():
                return
            time.sleep(0.25)
        raise StageError("the server did not start")

    def processes_of(self, stage: str) -> list[psutil.Process]:
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if f"Stage[{stage}" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def cpu_seconds(self, stage: str) -> float:
        """Of all the threads of that stage's processes."""
        times = [process.cpu_times() for process in self.processes_of(stage)]
        return sum(own.user + own.system for own in times)

    def memory_gb(self) -> float:
        """Of all its processes, with shared pages counted once where the system can tell."""
        root = psutil.Process(self.process.pid)
        total = 0
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
        return total / 1e9


def free_port() -> int:
    """Not one that the system hands out: a process of Ray's could be given it before the server listens."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", random.randrange(20000, 32000))) as probe:
            return probe.getsockname()[1]


@contextlib.contextmanager
def serving(deployment: dict[str, Any]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="omnistage-bench-") as folder:
        file = Path(folder, "deployment.json")
        file.write_text(json.dumps(deployment))
        with serving_model(str(file)) as server:
            yield server


@contextlib.contextmanager
def serving_model(*arguments: str) -> Iterator[Server]:
    """The arguments are those of `omnistage serve`."""
    port = free_port()
    own = "--port", str(port), "--served-model-name", MODEL_NAME
    with running([sys.executable, "-m", "omnistage.cluster", "serve", *arguments, *own], port) as server:
        yield server


@contextlib.contextmanager
def running(command: list[str], port: int) -> Iterator[Server]:
    """Any server that answers `/health` on that port, and stops on SIGTERM."""
    keyless = {name: value for name, value in os.environ.items() if name != "OMNISTAGE_API_KEY"}
    with tempfile.TemporaryDirectory(prefix="omnistage-bench-") as folder:
        log = Path(folder, "server.log")
        with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=keyless) as process:
            try:
                yield Server(Http(port=port), process)
            except StageError as error:
                last_lines = "\n".join(log.read_text().splitlines()[-5:])
                raise StageError(f"{error}. The server's last words:\n{last_lines}") from None
            finally:
                process.terminate()
