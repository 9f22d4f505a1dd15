"""What an encoder holds on the host does not grow with the model's context, or with the pages that wait."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from omnistage.stages.encoders import base
from omnistage.stages.host.messages import Cancel
from omnistage.stages.host.request_meta import RequestMeta
from omnistage.stages.request.chunks import Medium
from omnistage.stages.runners.encoders import VisionRunner
from omnistage.stages.torch_internals import free_unused_pinned_memory
from support.files import cat, paged, saved
from support.harness import Bench, commands, run_one
from support.models import checkpoint, context
from support.server import eventually


def vision(device="cpu", **config):
    own = context(checkpoint("qwen3_vl")[0], device, max_batch=16, **config)
    return VisionRunner(replace(own, hf_overrides={"text_config": {"max_position_embeddings": 2**22}}))


def rows_of(runner, data):
    [[pieces]] = run_one(runner, {"image": [Medium(data, "high")]}, ["embeds"])["embeds"]
    return torch.cat([piece.embeds.cpu() for piece in pieces])


def test_rows_that_pass_the_buffer_reach_the_host_in_parts(monkeypatch):
    whole = rows_of(vision(), picture := saved(cat((320, 224))))
    monkeypatch.setattr(base, "_BUFFER_BYTES", 3 * whole[0].nbytes)
    runner = vision()
    assert len(runner.encoder._host_buffer) == 3 < len(whole) and len(whole) % 3
    assert torch.equal(rows_of(runner, picture), whole)


def test_a_cancelled_documents_other_pages_are_not_read():
    runner, read = vision(), []
    preprocess = runner.encoder.preprocess_image

    def cancel_at_the_first(picture, low_detail):
        bench.host.post([Cancel("job")])
        eventually(lambda: bench.host._jobs["job"].job.ending)
        read.append(picture)
        return preprocess(picture, low_detail)

    runner.encoder.preprocess_image = cancel_at_the_first
    with Bench(runner) as bench:
        bench.host.post(list(commands("job", {"image": [Medium(paged([cat()] * 20, "PDF"))] * 2}, ["embeds"])))
        bench.result("job")
    assert (bench.finished["job"].ending, len(read)) == ("cancelled", 1)


@pytest.mark.gpu
def test_an_encoder_pins_a_bounded_amount_and_still_pins_an_ordinary_picture():
    def pinned_mb():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"] / 2**20

    def prepared(data):
        runner.prepare(
            job := SimpleNamespace(
                value=lambda kind, _: [Medium(data, "high")] * (kind == "image"),
                ending=None,
                cache_salt="",
                meta=RequestMeta(),
            )
        )
        return [item.inputs["pixels"] for item in job.state[0].pending]

    torch.cuda.init()
    free_unused_pinned_memory()
    before, runner = pinned_mb(), vision("cuda", max_pixels=2**24)
    assert runner.encoder._host_buffer.is_pinned() and runner.encoder._host_buffer.nbytes <= 2**27
    page = Image.new("RGB", (1024, 1024), "white")  # it needs no resizing, so it stays where it was decoded to
    assert [pixels.is_pinned() for pixels in prepared(saved(page))] == [True]
    document = paged([page.convert("1")] * 100, "TIFF")
    waiting = prepared(document)
    assert len(waiting) == 100 and sum(pixels.nbytes for pixels in waiting if pixels.is_pinned()) <= 2**25
    assert len(rows_of(runner, document)) == 100 * len(rows_of(runner, saved(page)))
    print(f"{pinned_mb() - before:.0f} MB are pinned")
    assert pinned_mb() - before < 300  # the buffer, and far less than the document's 400 MB
