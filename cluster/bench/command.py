"""Serves a real-size model on random weights, checks it, and times it."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from omnistage.cluster import terminal
from omnistage.configs import SHAPES
from omnistage.stages.errors import ConfigError, InputError, StageError
from omnistage.stages.runner import StageContext

REPORT_VERSION = 1


def bench(
    workload: Annotated[Literal["vl", "omni"], typer.Argument(help="Qwen2.5-VL-7B, or Qwen3-Omni-30B-A3B.")] = "vl",
    report: Annotated[Path | None, typer.Option("--json", help="Also write the figures to this file.")] = None,
    streams: Annotated[int, typer.Option(min=2, max=256, help="Clients in the figures under load.")] = 64,
    baseline: Annotated[bool, typer.Option(help="For vl, time transformers too.")] = True,
    shape: Annotated[
        Path | None, typer.Option(help="A config.json of the same family, in place of the real one.")
    ] = None,
) -> None:
    """Measure speed over HTTP, on random weights of a real model's size."""
    import torch

    from omnistage.cluster.bench.baseline import measure_transformers
    from omnistage.cluster.bench.stand_in import write_stand_in
    from omnistage.cluster.bench.workloads import MODEL_NAME, WORKLOADS
    from omnistage.stages.agreement import measure_agreement

    chosen, say = WORKLOADS[workload], terminal.errors.print
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not shape:
        raise ConfigError("the real-size benchmarks need a GPU, and there is none; --shape takes a smaller model")
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise InputError(f"cannot write {str(report)!r}: it is a folder, or its folder is missing")
    with tempfile.TemporaryDirectory(prefix="omnistage-bench-") as name:
        folder = Path(name)
        write_stand_in(folder, shape or SHAPES / chosen.shape)
        deployment = {"model": name, "served_model_name": MODEL_NAME, "load_format": "dummy"}
        with _server(folder, deployment | {"stages": {"thinker": {"max_model_len": 2048}}}) as (url, process):
            say("Checking the logits against the PyTorch definitions, while the server starts")
            context = StageContext(
                stage="thinker", model=name, device=device, load_format="dummy", hf_overrides=chosen.check_overrides
            )
            agreement = measure_agreement(context)
            say(f"Error against float32: ours {agreement.ours:.2e}, PyTorch's bfloat16 {agreement.pytorch:.2e}")
            if not agreement.holds:
                raise StageError("the logits do not agree with the PyTorch definitions, so nothing was timed")
            _wait_until_healthy(url, process)
            ours = chosen.measure(url, streams, say)
        theirs = {}
        if baseline and workload == "vl":
            say("Timing transformers")
            theirs = measure_transformers(folder, streams, device)

    setting = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "shape": (shape or Path(chosen.shape)).name,
        "weights": "random",
        **{package: version(package) for package in ("torch", "transformers", "ray")},
    }
    print(", ".join(f"{key}: {value}" for key, value in setting.items()))
    columns = {"omnistage": ours} | ({"transformers": theirs} if theirs else {})
    terminal.print_table(["Figure", *columns], [(key, *(f"{c[key]:.4g}" for c in columns.values())) for key in ours])
    if report:
        document = {"version": REPORT_VERSION, **setting, "logit_error": agreement._asdict(), "figures": columns}
        report.write_text(json.dumps(document, indent=2) + "\n")


@contextlib.contextmanager
def _server(folder: Path, deployment: dict[str, Any]) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    (file := folder / "deployment.json").write_text(json.dumps(deployment))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "omnistage.cluster", "serve", str(file), "--port", str(port), "--api-key", ""]
    log = folder / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield f"http://127.0.0.1:{port}", process
        except StageError as error:
            last_lines = "\n".join(log.read_text().splitlines()[-5:])
            raise StageError(f"{error}. The server's last words:\n{last_lines}") from None
        finally:
            process.terminate()


def _wait_until_healthy(url: str, process: subprocess.Popen[bytes]) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None:
        with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=5):
            return
        time.sleep(0.25)
    raise StageError("the server did not start")
