"""Our Whisper against transformers', on real weights, and its windows in a batch."""

import functools

import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from omnistage.stages.errors import StageError
from omnistage.stages.host.messages import Cancel
from omnistage.stages.host.runner import Job, StageContext
from omnistage.stages.loading.hub import fetch_checkpoint
from omnistage.stages.media.voice_activity import RATE
from omnistage.stages.request.chunks import SAMPLE_RATE, Medium, Segment, Word
from omnistage.stages.request.options import Limits
from omnistage.stages.runners.whisper import DEFAULT_LISTENER, WhisperListener
from omnistage.stages.speech.hearing.whisper_slots import WhisperSlotTable
from omnistage.stages.speech.hearing.windows import SampleSpan, Window
from omnistage.stages.speech.hearing.word_times import first_frames, words_of
from support.files import recorded
from support.harness import Bench, commands, run_all, run_one
from support.media import listener, share_heard, spoken
from support.sounds import STORY, decode_sound, scene

TINY = "openai/whisper-tiny"
extended = functools.partial(pytest.param, marks=pytest.mark.extended)


@functools.cache
def ours(name):
    context = StageContext(stage="listener", model="", config={"model": name})
    return listener() if name == DEFAULT_LISTENER else WhisperListener(context)


@functools.cache
def theirs(name):
    folder = fetch_checkpoint(name)
    whisper = transformers.WhisperForConditionalGeneration
    return transformers.WhisperProcessor.from_pretrained(folder), whisper.from_pretrained(folder)


def request(sound, **style):
    return {"audio": [Medium(recorded(sound))], "style": style}, ["segments"]


def segments_in(result):
    return [segment for chunk in result["segments"] for segment in chunk.segments]


def reference(name, sound, style):
    """Each text token, with its logprob, start and end."""
    processor, model = theirs(name)
    samples = decode_sound(recorded(sound), RATE, Limits())
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    options = {"language": style.get("language"), "task": style.get("transcript_task", "transcribe")}
    if hint := style.get("transcript_hint"):
        options["prompt_ids"] = processor.get_prompt_ids(hint, return_tensors="pt")
    flags = "return_timestamps return_token_timestamps force_unique_generate_call return_dict_in_generate output_scores"
    result = model.generate(**inputs, **options, **dict.fromkeys(flags.split(), True), max_new_tokens=224)
    count = len(result["scores"])
    tokens, times = result["sequences"][0, -count:], result["token_timestamps"][0, -count - 1 :].tolist()
    logprobs = torch.cat(result["scores"]).log_softmax(-1).gather(1, tokens[:, None])[:, 0].tolist()
    rows = zip(tokens.tolist(), logprobs, times, times[1:])
    return [row for row in rows if row[0] < model.generation_config.eos_token_id]


@pytest.mark.parametrize(
    ("name", "count"), [(DEFAULT_LISTENER, 2), extended(TINY, 4), extended("openai/whisper-small", 4)]
)
def test_windows_heard_together_have_transformers_tokens_confidences_and_word_times(name, count, monkeypatch):
    monkeypatch.setattr("omnistage.stages.runners.whisper.fitted", lambda segments, _: segments)  # ours alone does that
    cases = [
        (scene(STORY[2], 0.3, STORY[8])[0], {}),
        (spoken(STORY[0]), {"transcript_hint": "A timetable."}),
        (scene(*[part for line in STORY[3:8] for part in (0.3, line)])[0], {"language": "en"}),
        (spoken("Guten Morgen, meine Freunde."), {"language": "de", "transcript_task": "translate"}),
    ][:count]
    results = run_all(ours(name), [request(sound, **style, transcript_words=True) for sound, style in cases])
    for (sound, style), result in zip(cases, results):
        expected, segments = reference(name, sound, style), segments_in(result)
        assert [token for segment in segments for token in segment.token_ids] == [row[0] for row in expected]
        for segment in segments:
            own = expected[: len(segment.token_ids)]
            assert segment.avg_logprob == pytest.approx(np.mean([row[1] for row in own]), abs=1e-3)
            assert [word.text.strip() for word in segment.words] == segment.text.split()
            for word in segment.words:
                own, expected = expected[: len(word.token_ids)], expected[len(word.token_ids) :]
                assert (word.start, word.end) == pytest.approx((own[0][2], own[-1][3]), abs=0.1)


def test_a_segment_that_is_begun_before_the_speech_ends_is_written_out():
    model = theirs(DEFAULT_LISTENER)[1]
    config, word = model.generation_config, 1000
    zero, end, texts = config.no_timestamps_token_id + 1, config.eos_token_id, WhisperSlotTable(model, 2)
    for slot, speech_end in enumerate((zero + 60, zero + 40)):
        texts.begin(slot, [config.decoder_start_token_id], 0, 0, speech_end)
    token_ids = []
    for wanted in (zero, word, zero + 50, zero + 50, end):
        logits = torch.zeros(2, model.config.vocab_size)
        logits[:, word], logits[:, wanted] = 20, 40
        token_ids.append(texts.sample(logits, with_noise=False)[:, 0].tolist())
    assert token_ids == [[zero] * 2, [word] * 2, [zero + 50] * 2, [zero + 50] * 2, [word, end]]


@pytest.mark.parametrize("seed", range(5))
def test_the_alignment_is_transformers(seed):
    attention = torch.rand(3, 1 + 7 * seed + 2, 90 - 20 * seed, generator=torch.Generator().manual_seed(seed))
    scaled = (attention - attention.mean(1, True)) / attention.std(1, correction=0, keepdim=True)
    tokens, frames = _dynamic_time_warping(-_median_filter(scaled, 7).mean(0).double().numpy())
    assert first_frames(attention, 7).tolist() == frames[np.diff(tokens, prepend=-1) > 0].tolist()


@pytest.mark.parametrize(
    ("language", "words"),
    [
        ("en", [' "Well-known,', " isn't", " it", " - 3.5?"]),
        ("zh", ["我", "饕", "餮。", "好"]),
        ("de", [" Grüße", " öl"]),
    ],
)
def test_words_keep_their_marks_and_their_letters_whole(language, words):
    tokenizer = theirs(DEFAULT_LISTENER)[0].tokenizer
    tokens = tokenizer.encode("".join(words), add_special_tokens=False)
    assert [word.text for word in words_of(tokens, range(len(tokens) + 1), tokenizer.decode, language)] == words


def test_a_segment_is_split_where_a_pause_was_left_out():
    window = Window((SampleSpan(10 * RATE, 13 * RATE), SampleSpan(50 * RATE, 53 * RATE)))
    words = Word(0, 1, " a", (1,)), Word(1, 3.4, " b", (2,)), Word(2.6, 4, " c", (3,)), Word(4, 5.5, " d", (4,))
    pieces = window.placed(Segment(0, 5.6, " a b c d", (1, 2, 3, 4), -1, 0, words))
    assert [(each.start, each.end, each.text) for each in pieces] == [(10, 13, " a b"), (50, 52.6, " c d")]
    assert window.after(4) == Window((SampleSpan(51 * RATE, 53 * RATE),))


@pytest.mark.extended
def test_sparse_speech_shares_a_window_and_keeps_its_times(monkeypatch):
    sound, times = scene(*[part for line in STORY[:6] for part in (7, line)])
    added, add = [], listener().engine.add
    monkeypatch.setattr(listener().engine, "add", lambda asr_request: (added.append(asr_request), add(asr_request)))
    segments = segments_in(run_one(listener(), *request(sound)))
    assert len(sound) > 60 * SAMPLE_RATE and len(added) == 1 and len(segments) == 6
    for line, segment, time in zip(STORY, segments, times):
        assert share_heard(line, segment.text) >= 0.7
        assert (segment.start, segment.end) == pytest.approx(time, abs=1)


@pytest.fixture(scope="module")
def long_sound():
    return scene(*[part for line in STORY * 3 for part in (line, 0.4)])[0]


@pytest.mark.extended
def test_one_long_sound_fills_a_batch_and_reads_as_it_does_window_by_window(long_sound, monkeypatch):
    runner, sizes = ours(TINY), []
    step = runner.engine.step
    monkeypatch.setattr(runner.engine, "step", lambda: (sizes.append(len(runner._running)), step()))
    together = segments_in(run_one(runner, *request(long_sound)))
    assert max(sizes) >= 4
    monkeypatch.setattr(runner.engine, "num_slots", 1)
    alone = segments_in(run_one(runner, *request(long_sound)))
    assert [(s.start, s.end, s.token_ids) for s in together] == [(s.start, s.end, s.token_ids) for s in alone]
    assert share_heard(" ".join(STORY), "".join(segment.text for segment in together)) >= 0.85


@pytest.mark.extended
def test_a_short_sound_overtakes_a_long_one_whose_cancelling_frees_its_places(long_sound):
    runner = ours(TINY)
    with Bench(runner) as bench:
        bench.host.post(list(commands("long", *request(np.tile(long_sound, 3)))))
        bench.until(lambda: bench.chunks["long"]["segments"])
        bench.host.post(list(commands("short", *request(spoken(STORY[2])))))
        assert share_heard(STORY[2], segments_in(bench.result("short"))[0].text) >= 0.7
        assert "long" not in bench.finished
        bench.host.post([Cancel("long")])
        bench.result("long")
    assert not runner._running and not runner.engine._seqs


def test_a_window_whose_segments_cannot_be_made_fails_its_job_and_not_the_step(monkeypatch):
    """The host would try the step again, and by then the window has left its queue."""
    runner = listener()
    monkeypatch.setattr(runner, "_segments", lambda request, part: 1 / 0)
    job = Job("job", ["audio"], ["segments"], [])
    job.inputs["audio"].chunks.append([Medium(recorded(spoken(STORY[2])))])
    runner.prepare(job)
    while not job.ending:
        runner.step([job])
    runner.close(job)
    assert isinstance(job.error, ZeroDivisionError)


def test_a_step_that_fails_ends_its_requests_and_not_the_listener(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(listener().engine, "step", lambda: 1 / 0)
        [failure] = run_all(listener(), [request(spoken(STORY[2]))])
    assert isinstance(failure, StageError) and not listener().engine._seqs
