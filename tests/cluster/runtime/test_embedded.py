"""However a command ends, its own Ray goes with it. The servers of other files show SIGTERM and SIGKILL."""

import contextlib
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support import fakes
from support.rig import FAKE_OMNISTAGE, Exchange, chat_body, counted, environment, fake_server, still_running
from support.server import Server


def run(folder, *arguments, interrupt=False, **keys):
    """Returns the status and both outputs, having checked that none of its processes is left."""
    command = [*FAKE_OMNISTAGE, "run", fakes.write_deployment(folder, **keys), "--prompt", "Count.", *arguments]
    out, err, started = folder / "out", folder / "err", set()
    with out.open("w") as stdout, err.open("w") as stderr:
        # A shell starts a background job with SIGINT ignored, and its children would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        process = psutil.Popen(command, stdout=stdout, stderr=stderr, env=environment(), process_group=0)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            started.update(process.children(recursive=True))
        if interrupt and out.read_text():
            os.killpg(process.pid, signal.SIGINT)  # as a terminal sends it
            interrupt = False
        time.sleep(0.1)
    assert len(started) > 2
    assert not still_running(started)
    return process.returncode, out.read_text(), err.read_text().splitlines()


@pytest.mark.extended
def test_a_normal_exit(tmp_path):
    status, out, err = run(tmp_path)
    assert (status, out.split()) == (0, counted(5))
    assert err == ["Starting Ray", "Loading thinker", "The answer was cut off at the token limit."]


@pytest.mark.extended
def test_ctrl_c(tmp_path):
    status, _, err = run(tmp_path, "--max-tokens", "6000", interrupt=True)
    assert (status, [line for line in err if line]) == (130, ["Starting Ray", "Loading thinker"])


@pytest.mark.extended
def test_a_server_that_is_healthy_drains_though_a_replica_is_still_loading(tmp_path):
    talker = {"replicas": 2, "only_one": str(tmp_path / "loaded")}
    deployment, exchange = fakes.write_deployment(tmp_path, stages={"talker": talker}), Exchange()
    with fake_server(deployment, until=Server.healthy) as server, ThreadPoolExecutor() as pool:
        processes = server.descendants()
        streaming = pool.submit(exchange.run, server, chat_body(tokens=300, speak=True))
        assert exchange.streaming.wait(60)
        server.process.terminate()
        assert streaming.result().answered and exchange.text.split() == counted(300)
        assert server.process.wait(180) == 130
    assert f"request {exchange.id} done" in server.log.read_text() and "Serving" not in server.log.read_text()
    assert not still_running(processes)


@pytest.mark.extended
def test_a_deployment_that_cannot_fit_is_refused(tmp_path):
    status, _, [_, error] = run(tmp_path, stages={"thinker": {"cpus": 10_000}})
    assert status == 2
    assert error.startswith("Error: the deployment does not fit: stage 'thinker' (replica 1) needs")


@pytest.mark.parametrize("address", ["nowhere", "ray://127.0.0.1:1"])
def test_a_wrong_address_is_one_plain_message(tmp_path, address):
    command = [*FAKE_OMNISTAGE, "run", fakes.write_deployment(tmp_path), "--prompt", "Count.", "--address", address]
    ran = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert ran.returncode == 2
    assert "expected HOST:PORT" in ran.stderr.splitlines()[1]
