"""Long clips through the vision stage: how many frames it takes, and how each family is told their times."""

import functools
import threading
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import transformers

from omnistage.cluster.bench.accuracy import long_clips
from omnistage.stages.errors import InputError
from omnistage.stages.host.runner import Job
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.prompts.assembly import with_media
from omnistage.stages.request.chunks import Medium, Segment, Transcript, Video
from omnistage.stages.request.clips import Span
from omnistage.stages.request.processor_options import ProcessorKwargs
from omnistage.stages.runners.encoders import VisionRunner, create_encoder
from support.clips import Film, filmed, moving_cat, numbered
from support.harness import run_all, run_one
from support.media import CAT
from support.models import SEEING, Question, backbone, checkpoint, context, photo, png, processed, text
from support.references import check, reference

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def event_clip(place, is_moving):
    event = long_clips.event(Random(f"events {place}"), is_moving)
    return event, Video(long_clips.clip_of(event))


@functools.cache
def vision(name):
    return VisionRunner(context(checkpoint(name)[0]))


def encoded(runner, video):
    [[outputs]] = run_one(runner, {"video": [video]}, ["embeds"])["embeds"]
    return outputs


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.extended] * (name != "qwen2_5_vl")) for name in SEEING]
)
def test_each_family_is_told_the_true_times_of_uneven_frames_and_of_a_range(name):
    event, whole = event_clip(0, False)  # it shows from 756 s, or 12:36
    runner = vision(name)
    tokenizer = Checkpoint(context(checkpoint(name)[0])).tokenizer
    for video in (whole, replace(whole, span=Span(756, 766), num_frames=4)):
        outputs = encoded(runner, video)
        first = outputs[0]
        assert event.is_among(first.seen.frame_times)
        assert sum(len(own.ids) for own in outputs) <= runner.encoder.max_positions * 2 / 3
        words = "".join(own.caption + tokenizer.decode(own.ids[~own.is_embed]) for own in outputs)
        config = runner.encoder._config if name in ("qwen2_5_vl", "keye") or "omni" in name else None
        if "omni" in name:
            position = (756 - first.seen.start) * config.position_id_per_seconds
            assert position in first.positions[0] and ("756.0 seconds" in words) == bool(video.span)
        elif config:
            assert 756 * config.vision_config.tokens_per_second in first.positions[0]
        elif name != "ernie":  # it has them drawn on its frames
            assert "756" in words or "757" in words or "12:36" in words


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl"])
def test_the_frames_fit_the_context_that_the_clip_is_given(name):
    video = Video(filmed(moving_cat(120, (280, 168), stride=2), fps=1))
    for length in (2000, 700):
        outputs = encoded(vision(name), replace(video, context_length=length))
        tokens = sum(len(own.ids) + 10 * bool(own.caption) for own in outputs)
        assert length / 8 < tokens <= length * 2 / 3


def test_the_encoder_begins_before_the_last_frame_is_ready_and_a_late_fault_fails_only_its_job(monkeypatch):
    runner = VisionRunner(context(checkpoint("qwen2_5_vl")[0]))
    video = Film(moving_cat(8)).medium
    expected = encoded(vision("qwen2_5_vl"), video)[0]
    preprocess, infer, began = runner.encoder.preprocess, runner.encoder.infer, threading.Event()

    def slowly(medium):
        *first, last = preprocess(medium)
        yield from first
        assert began.wait(30)
        if medium.detail == "low":
            raise InputError("it is damaged")
        yield last

    monkeypatch.setattr(runner.encoder, "preprocess", slowly)
    monkeypatch.setattr(runner.encoder, "infer", lambda items: began.set() or infer(items))
    asked = [video, replace(video, detail="low"), video, video]
    good, bad, *same = run_all(runner, [({"video": [own]}, ["embeds"]) for own in asked])
    assert str(bad) == "video 1: it is damaged"
    for result in (good, *same):
        [[[found]]] = result["embeds"]
        assert np.array_equal(found.positions, expected.positions)
        np.testing.assert_allclose(found.embeds, expected.embeds, atol=1e-5)


def test_speech_stands_among_the_frames_at_its_time_in_the_clip():
    video = Video(filmed(numbered(80), fps=1), num_frames=2, with_audio=True, span=Span(60, 80))
    said = [(1, 2, " One."), (2, 4, " Two."), (11, 12, " Three.")]
    transcript = Transcript.of([Segment(*own, (), 0, 0) for own in said])
    asked = [{"role": "user", "content": [{"type": "video"}, {"type": "audio", "track": True}]}]

    def prompt(name):
        [message], _ = with_media(asked, {"video": [encoded(vision(name), video)], "audio": []}, [transcript])
        return "".join(part.get("text", "<>") for part in message["content"]).split("\n")

    lines = ['Speech at 01:01 (61 s): "One. Two."', 'Speech at 01:11 (71 s): "Three."']
    assert prompt("smolvlm") == ["", "Frame at 60.00 s:<>", lines[0], "Frame at 70.00 s:<>", lines[1], ""]
    assert prompt("qwen2_5_vl") == ["<>", *lines, ""]


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("glm4v", marks=pytest.mark.extended)])
def test_a_short_clip_and_qwens_options_equal_transformers(name):
    (folder, model), film = checkpoint(name), Film(moving_cat(19, stride=5), fps=4)
    question, own = Question("What moves?", film=film), context(folder)
    sampled = {"do_sample_frames": True, "video_metadata": [{"total_num_frames": 19, "fps": 4, "duration": 4.75}]}
    size = {"shortest_edge": 4096, "longest_edge": 60_000}
    cases = [
        ({}, sampled | {"fps": 2}),
        ({"do_sample_frames": True, "fps": 1, "size": size}, sampled | {"fps": 1, "size": size}),
        ({"do_sample_frames": False}, {}),
    ]
    videos = [ProcessorKwargs(**kwargs).applied([Video(film.medium.data)])[0] for kwargs, _ in cases]
    inputs = [{"prompt": question.messages, "image": [encoded(vision(name), video)]} for video in videos]
    check(backbone(own), inputs, [reference(model, processed(folder, model, question, **own)) for _, own in cases])


def test_size_bounds_an_image_as_in_the_processor():
    folder, picture = checkpoint("qwen2_5_vl")[0], photo(CAT, (170, 120))
    processor = transformers.Qwen2VLImageProcessor.from_pretrained(folder)
    for size in ({"shortest_edge": 1024, "longest_edge": 9000}, {"shortest_edge": 50_000, "longest_edge": 2**30}):
        [medium] = ProcessorKwargs(size=size).applied([Medium(png(picture))])
        [item] = vision("qwen2_5_vl").encoder.preprocess(medium)
        assert len(item.ids) == processor([picture], size=size)["image_grid_thw"][0].prod() // 4


@pytest.mark.extended
@pytest.mark.parametrize("is_moving", [False, True])
def test_smolvlm2_by_default_takes_a_frame_of_the_event_at_each_of_twenty_places(is_moving):
    encoder = create_encoder(Checkpoint(context(SMOLVLM2)), "image")
    for place in range(20):
        event, video = event_clip(place, is_moving)
        clip = encoder.sample(video, low_detail=False)
        clip.frames.close()
        assert event.is_among(clip.times) and clip.times[-1] == 1199.5
        assert len(clip.times) == 64 if is_moving else len(clip.times) <= 20


@pytest.mark.extended
def test_smolvlm2_reads_a_sign_that_shows_for_ten_seconds_of_twenty_minutes():
    own = context(SMOLVLM2)
    runner, llm = VisionRunner(own), backbone(own)
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": long_clips.QUESTION}]}]
    for place, is_moving in ((0, False), (4, False), (5, True)):
        event, video = event_clip(place, is_moving)
        inputs = {"prompt": messages, "image": [encoded(runner, video)]}
        said = text(run_one(llm, inputs | {"sampling": {"max_tokens": 24, "temperature": 0}}, ["text"]))
        assert event.word in said.upper(), said


@pytest.mark.parametrize("has_feed", [True, False])
def test_a_step_that_failed_to_join_a_clip_is_tried_again_and_sends_no_loose_frames(monkeypatch, has_feed):
    runner = VisionRunner(context(checkpoint("qwen2_5_vl")[0]))
    runner._feeds = threading.Semaphore(int(has_feed))
    video = Film(moving_cat(8)).medium
    expected = encoded(vision("qwen2_5_vl"), video)[0]
    outbox = []
    job = Job("clip", ["video"], ["embeds"], outbox)
    job.inputs["video"].chunks.append([video])
    runner.prepare(job)
    runner.open(job)

    def run():
        while not job.ending:
            runner.estimate_step([job])
            runner.step([job])

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(runner.encoder, "finish", lambda medium, steps: 1 / 0)
        run()
    run()
    [[found]] = outbox[0].value
    np.testing.assert_allclose(found.embeds, expected.embeds, atol=1e-5)
