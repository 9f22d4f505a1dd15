"""A real `omnistage serve` in a process of its own."""

import contextlib
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from omnistage.cluster.bench.server import free_port

OMNISTAGE = [sys.executable, "-m", "omnistage.cluster"]


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return result


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", timeout=30).status_code == 200

    def is_serving(self):
        """It is healthy sooner, once each stage has one replica."""
        return self.healthy() and "Serving" in self.log.read_text()


@contextlib.contextmanager
def serving(folder, *arguments, env=None):
    port, log = free_port(), folder / "serve.log"
    with log.open("w") as output:
        command = [*OMNISTAGE, "serve", *map(str, arguments), "--port", str(port)]
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=folder, env=env)
    try:
        server = Server(f"http://127.0.0.1:{port}", process, log)
        eventually(server.healthy, timeout=500)
        yield server
    finally:
        process.terminate()
        process.wait(timeout=180)
