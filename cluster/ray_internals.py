"""Every use of Ray's private parts. pyproject.toml bounds Ray's version, and a test fails when they move."""

import contextlib
from collections.abc import Iterator
from typing import Any

import ray
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._common.network_utils import build_address, is_localhost
from ray._common.tls_utils import add_port_to_grpc_server
from ray._common.utils import get_default_system_temp_dir
from ray._private import node, ray_constants, worker
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.state import available_resources_per_node
from ray._private.utils import get_num_cpus
from ray._raylet import AuthenticationTokenLoader
from ray.experimental import internal_kv


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def on_the_head() -> dict[str, Any]:
    """Options for an actor that every request needs. Elsewhere, the loss of any one worker might stop them all."""
    return {"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE_NAME: 0.001}}


def loopback_only() -> contextlib.AbstractContextManager[None]:
    """Ray reads its switch for this from the environment only once, when it is imported."""
    return _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextlib.contextmanager
def without_idle_helpers() -> Iterator[None]:
    """For a Ray of one node that prints no logs. `ray.init` has no switch for these three Python processes.

    They are the autoscaler, the forwarder of logs, and what is left of the dashboard, which reports usage.
    """
    with contextlib.ExitStack() as stack:
        for start in ("start_monitor", "start_log_monitor", "start_api_server"):
            stack.enter_context(_replaced(node.Node, start, lambda *_, **__: None))
        yield


def keep_replica_on_loopback() -> None:
    """For a Serve replica's constructor, after which Serve opens a gRPC port on every interface, with no setting."""
    from ray.serve._private import replica

    host = ray.util.get_node_ip_address()
    if is_localhost(host):
        replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, build_address(host, 0))


def temporary_root() -> str:
    """Where Ray would make its folder: RAY_TMPDIR, or else the system's."""
    return get_default_system_temp_dir()


def session_folder() -> str:
    """This node's, which is removed with the cluster's other files."""
    return worker._global_node.get_session_dir_path()


def worker_deaths_unprinted() -> contextlib.AbstractContextManager[None]:
    """Ray prints a paragraph for each, whatever it is told. Its own logs keep them."""
    return _replaced(worker, "print_to_stdstream", lambda *_, **__: None)


def forget_cluster() -> None:
    """The next one has another token. And Serve would take it for this one, since job ids start anew on each."""
    from ray.serve.context import _disconnect

    AuthenticationTokenLoader.instance().reset_cache()
    _disconnect()


def free_resources() -> list[dict[str, float]]:
    """Of each node."""
    return list(available_resources_per_node().values())


def own_cpus_and_gpus() -> tuple[int, int]:
    """As a Ray that started here would count them."""
    visible = NvidiaGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    gpus = NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()
    return get_num_cpus(), gpus if visible is None else min(gpus, len(visible))


def write_note(namespace: str, key: str, text: str | None) -> None:
    """Into the head node's own table, which outlives any actor. None takes a note away."""
    if text is None:
        internal_kv._internal_kv_del(key, namespace=namespace)
    else:
        internal_kv._internal_kv_put(key, text, namespace=namespace)


def read_note(namespace: str, key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=namespace)


def _serve_client() -> Any:
    from ray.serve.context import _get_global_client  # only a process that deploys needs Serve

    return _get_global_client(raise_if_no_controller_running=False)


def serve_http_options() -> Any:
    """None if Serve does not run."""
    client = _serve_client()
    return client and client.http_config


def application_status(name: str) -> Any:
    """`serve.status` pickles classes as it goes, which takes the core that a loading stage needs."""
    return _serve_client().get_serve_status(name)


def route_prefixes() -> dict[str, str | None]:
    """By application."""
    return {name: app["route_prefix"] for name, app in _serve_client().get_serve_details()["applications"].items()}


def begin_deleting(application: str) -> None:
    """`serve.delete` gives up waiting before a drain does."""
    _serve_client().delete_apps([application], blocking=False)
