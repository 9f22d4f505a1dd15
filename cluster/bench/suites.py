"""The benchmarks that start their own server."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from omnistage.cluster.bench import gpu_memory, growth, traffic
from omnistage.cluster.bench.bare import bare_tokens_per_s
from omnistage.cluster.bench.baseline import measure_transformers, transformers_decode_rate
from omnistage.cluster.bench.checks.agreement import Agreement, measure_agreement
from omnistage.cluster.bench.conversation import measure_conversation, measure_crowd
from omnistage.cluster.bench.recovery import seconds_until_back
from omnistage.cluster.bench.report import Report, own_setting
from omnistage.cluster.bench.server import MODEL_NAME, Server, serving
from omnistage.cluster.bench.stand_in import write_stand_in
from omnistage.cluster.bench.target import Body, Target
from omnistage.cluster.bench.video import measure_video
from omnistage.cluster.bench.workloads import asking, measure_omni, measure_vl, omni_body, vl_body
from omnistage.cluster.plan.blueprint import draw_up
from omnistage.cluster.plan.deployment import DEFAULT_MODEL, merged
from omnistage.configs import DEPLOYMENTS, SHAPES
from omnistage.stages.documents import read_document
from omnistage.stages.errors import ConfigError, StageError
from omnistage.stages.host.runner import StageContext

Say = Callable[[str], None]
_CPU_REPLY = 64
_CPU_STREAMS = 8
_SPEAKING = ["thinker", "talker", "code2wav"]
_OMNI_IN_INT4 = DEPLOYMENTS / "qwen3-omni-int4-40gb.yaml"


def vl(shape: Path | None, streams: int, baseline: bool, say: Say, quantization: str | None = None) -> Report:
    with random_checkpoint(shape, "qwen2.5-vl-7b.json", quantization) as (context, report):
        watch = gpu_memory.GpuWatch(deployment_of(context, growth.LONGEST))
        with checked_server(context, growth.LONGEST, {}, report, say) as (server, target), watch.watching():
            first = traffic.first_request_ratio(target, vl_body, "first_token_ms")
            ours = report.figures["omnistage"] = measure_vl(target, streams) | first
            say("Timing the text alone")
            served = target.curve[-1].tokens_per_s, traffic.text_tokens_per_s(target, streams)
            ours |= traffic.measure_vl_traffic(target, streams, served[1])
            ours |= traffic.measure_text_streams(target, server, streams)
            ours |= growth.measure_growth(target, server, streams)
            ours |= watch.under_stress("vl7b", target, vl_body, streams)
        say("Timing a start with the kernels compiled, and a thinker's return from a kill")
        began = time.perf_counter()
        with serving(deployment_of(context, growth.LONGEST)) as server:
            server.wait_until_healthy()
            ours["vl7b_ready_s"] = time.perf_counter() - began
            ours["stage_back_s"] = seconds_until_back(Target(server.url, MODEL_NAME, say), server)
        say("Timing the text through Serve's proxy")
        with serving(deployment_of(context, growth.LONGEST) | {"server": {"replicas": 2}}) as server:
            server.wait_until_healthy()
            proxied = Target(server.url, MODEL_NAME, say)
            traffic.text_tokens_per_s(proxied, streams)  # warms up
            ours["vl7b_proxy_share"] = traffic.text_tokens_per_s(proxied, streams) / served[1]
        say("Timing the bare engine")
        for name, over_http, bare in zip(("vl7b", "vl7b_text"), served, bare_tokens_per_s(context, streams)):
            ours |= {f"{name}_tokens_per_s_{streams}": over_http, f"{name}_http_share": over_http / bare}
        if baseline:
            say("Timing transformers")
            report.figures["transformers"] = measure_transformers(Path(context.model), streams, context.device)
    return report


def omni(shape: Path | None, streams: int, say: Say, quantization: str | None = None, shared: bool = False) -> Report:
    fewer_layers = {"thinker_config": {"text_config": {"num_hidden_layers": 4}}}  # so that float32 fits too
    with contextlib.ExitStack() as stack:
        context, report = stack.enter_context(random_checkpoint(shape, "qwen3-omni-30b-a3b.json", quantization))
        most = {"max_batch": 4 * streams} if streams > 64 else {}  # past a cap, requests would wait and never stall
        base: dict[str, Any] = {"stages": dict.fromkeys(_SPEAKING, most)}
        if quantization == "int4" and not shape:
            base = read_document(_OMNI_IN_INT4)
            base["stages"] = gpu_memory.as_on_smaller_gpu(base["stages"], 40e9)
        if shared:
            base["shared_actors"] = [_SPEAKING]
            report.setting["shared_actor"] = "+".join(_SPEAKING)
        watch = gpu_memory.GpuWatch(deployment_of(context, growth.LONGEST, base))
        _, target = stack.enter_context(
            checked_server(context, growth.LONGEST, {} if shape else fewer_layers, report, say, base)
        )
        stack.enter_context(watch.watching())
        first = traffic.first_request_ratio(target, omni_body, "first_audio_ms")
        ours = report.figures["omnistage"] = measure_conversation(target) | measure_omni(target, streams) | first
        ours |= traffic.measure_omni_traffic(target, streams) | measure_crowd(target, streams)
        ours |= watch.under_stress("omni", target, omni_body, streams)
    return report


def video(shape: Path | None, say: Say) -> Report:
    """Pruning is a setting of the server, so two start side by side, and each is timed while the other idles."""
    with random_checkpoint(shape, "qwen2.5-vl-7b.json") as (context, report), contextlib.ExitStack() as stack:
        thinker = {"max_model_len": 4096, "kv_cache_gb": 1}
        deployment = {"model": context.model, "load_format": "dummy", "stages": {"thinker": thinker}}
        servers = {rate: stack.enter_context(serving(deployment | {"video_pruning_rate": rate})) for rate in (0, 0.75)}
        say("Starting the servers")
        for server in servers.values():
            server.wait_until_healthy()
        for rate, server in servers.items():
            report.figures[f"rate {rate}"] = measure_video(Target(server.url, MODEL_NAME, say, curve=report.curve))
    return report


def cpu(baseline: bool, say: Say) -> Report:
    """The default pipeline, on its real weights."""
    questions = (f"{number}. Tell me a long story about the sea." for number in range(1000))

    def body() -> Body:
        return asking({"type": "text", "text": next(questions)}, max_tokens=_CPU_REPLY, temperature=0)

    draw_up(None).download()
    say("Starting the server")
    began = time.perf_counter()
    with serving({"device": "cpu"}) as server:
        server.wait_until_healthy()
        ready = time.perf_counter() - began
        target = Target(server.url, MODEL_NAME, say)
        target.load(body, 1, 1)  # warms up
        alone = target.point(body, 1, 3)
        together = target.point(body, _CPU_STREAMS, 2 * _CPU_STREAMS)
        ours = {
            "cpu_tokens_per_s_1": 1000 / alone.median("decode_step_ms"),
            f"cpu_tokens_per_s_{_CPU_STREAMS}": together.tokens_per_s,
            "cpu_ready_s": ready,
            "cpu_memory_gb": server.memory_gb(),
        }
    report = Report(own_setting("CPU", weights=DEFAULT_MODEL), {"omnistage": ours}, target.curve)
    if baseline:
        say("Timing transformers")
        rate = transformers_decode_rate(DEFAULT_MODEL, [next(questions) for _ in range(3)], _CPU_REPLY)
        report.figures["transformers"] = {"cpu_tokens_per_s_1": rate}
    return report


@contextlib.contextmanager
def random_checkpoint(
    shape: Path | None,
    real_shape: str,
    quantization: str | None = None,
    write: Callable[[Path, Path], None] = write_stand_in,
) -> Iterator[tuple[StageContext, Report]]:
    """A checkpoint of random weights, and a report to fill in."""
    on_gpu = torch.cuda.is_available()
    if not (on_gpu or shape):
        raise ConfigError("the real-size benchmarks need a GPU, and there is none; --shape takes a smaller model")
    device, dtype = ("cuda", "bfloat16") if on_gpu else ("cpu", "float32")
    shape = shape or SHAPES / real_shape
    config = {"quantization": quantization} if quantization else {}
    hardware = torch.cuda.get_device_name() if on_gpu else "CPU"
    setting = own_setting(hardware, shape=shape.name, weights="random", **config)
    with tempfile.TemporaryDirectory(prefix="omnistage-bench-") as folder:
        write(Path(folder), shape)
        context = StageContext(stage="thinker", model=folder, device=device, dtype=dtype, load_format="dummy")
        yield replace(context, config=config), Report(setting, {}, [])


def deployment_of(context: StageContext, longest: int, base: dict[str, Any] | None = None) -> dict[str, Any]:
    stages = {"thinker": {"max_model_len": longest, **context.config}}
    return merged(base or {}, {"model": context.model, "load_format": "dummy", "stages": stages})


@contextlib.contextmanager
def checked_server(
    context: StageContext,
    longest: int,
    check_overrides: dict[str, Any],
    report: Report,
    say: Say,
    base: dict[str, Any] | None = None,
) -> Iterator[tuple[Server, Target]]:
    with serving(deployment_of(context, longest, base)) as server:
        say("Checking the logits against the PyTorch definitions, while the server starts")
        require_agreement(measure_agreement(replace(context, hf_overrides=check_overrides)), report, say)
        server.wait_until_healthy()
        yield server, Target(server.url, MODEL_NAME, say, curve=report.curve)


def require_agreement(agreement: Agreement, report: Report, say: Say) -> None:
    say(f"Error against float32: ours {agreement.ours:.2e}, PyTorch's bfloat16 {agreement.pytorch:.2e}")
    if not agreement.holds:
        raise StageError("the logits do not agree with the PyTorch definitions, so nothing was timed")
    report.checks["logit_error"] = agreement._asdict()
