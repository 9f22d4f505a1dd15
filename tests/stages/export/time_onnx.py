"""Times SmolVLM's tower in PyTorch and in ONNX Runtime, by turns.

    python tests/stages/export/time_onnx.py FOLDER [THREADS]

FOLDER is from `omnistage build --builder onnx`.
"""

import statistics
import sys
import time
from pathlib import Path

import torch

from omnistage.cluster.plan.deployment import DEFAULT_MODEL
from omnistage.stages.host.runner import StageContext
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.runners.encoders import create_encoder

ROUNDS = 9


@torch.inference_mode()
def main(folder, threads=2):
    torch.set_num_threads(threads := int(threads))
    configs = {"torch": {}, "onnx": {"backend": "onnx", "engine_dir": Path(folder).resolve()}}
    contexts = (StageContext(stage="vision", model=DEFAULT_MODEL, config=c, threads=threads) for c in configs.values())
    encoders = {name: create_encoder(Checkpoint(own), "image") for name, own in zip(configs, contexts)}
    item = encoders["torch"].blank()
    item.inputs["tiles"].random_(256, generator=torch.Generator().manual_seed(0))
    expected, found = (encoder.infer([item]) for encoder in encoders.values())
    print(f"relative error {(found - expected).norm() / expected.norm():.1e}")
    times = {name: [] for name in encoders}
    for _ in range(ROUNDS):
        for name, encoder in encoders.items():
            wall, cpu = time.perf_counter(), time.process_time()
            encoder.infer([item])
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    for name, own in times.items():
        wall, cpu = (1000 * statistics.median(column) for column in zip(*own))
        print(f"{name}: {wall:.0f} ms, {cpu:.0f} ms of CPU for one tile (median of {ROUNDS}, threads: {threads})")


if __name__ == "__main__":
    main(*sys.argv[1:])
