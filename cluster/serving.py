"""`omnistage serve`: runs a deployment with its HTTP API until it is told to stop."""

import contextlib
import signal
import threading

from omnistage.cluster import terminal
from omnistage.cluster.blueprint import Blueprint
from omnistage.cluster.startup import Http, deploy


def serve_until_stopped(blueprint: Blueprint, address: str | None, http: Http) -> None:
    with contextlib.ExitStack() as stack:
        with terminal.progress() as progress:
            service = stack.enter_context(deploy(blueprint, address, http, progress))
        stop = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        print(f"Serving {service.model_name} at http://{http.host}:{http.port}", flush=True)
        stop.wait()
