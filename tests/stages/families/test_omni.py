"""Both Omni families against transformers, on tiny random checkpoints."""

import functools

import numpy as np
import pytest
import torch

from omnistage.stages.errors import InputError
from omnistage.stages.host.messages import Cancel, Chunk, End, Open
from omnistage.stages.request.chunks import RawPrompt
from omnistage.stages.runners.code2wav import Code2WavRunner
from omnistage.stages.runners.talkers import Qwen3OmniTalkerRunner, Qwen25OmniTalkerRunner
from omnistage.stages.runners.token2wav import Token2WavRunner
from support import tiny
from support.harness import Bench, Chunks, commands, run_all, run_one
from support.models import (
    backbone,
    checkpoint,
    context,
    encode,
    relative_error,
    tokens,
)
from support.omni import GREEDY, QUESTIONS, TOKENS, expected

TALKERS = {"qwen3_omni": Qwen3OmniTalkerRunner, "qwen2_5_omni": Qwen25OmniTalkerRunner}
VOCODERS = {"qwen3_omni": Code2WavRunner, "qwen2_5_omni": Token2WavRunner}
THINKER_PORTS = ["text", "prompt_ids", "prefill_embeds", "accept_hidden"]
family = pytest.mark.parametrize("name", TALKERS)


@functools.cache
def encoded(name):
    return encode(context(checkpoint(name)[0]), QUESTIONS)


def talker_inputs(thought, voice, sampling):
    rows = {"embeds": thought["prefill_embeds"], "hidden": thought["accept_hidden"]}
    return rows | {"prompt_ids": thought["prompt_ids"], "voice": voice, "sampling": sampling}


class Speaker:
    def __init__(self, name, ranks=1, device="cpu", **config):
        self.name, own = name, context(checkpoint(name)[0], device, chunk_blocks=0, **config)
        self.thinker, self.talker, self.vocoder = backbone(own, ranks), TALKERS[name](own), VOCODERS[name](own)
        self.voice = self.talker.declaration.voices[1]

    def answer(self, inputs, sampling=GREEDY):
        thoughts = run_all(self.thinker, [(each | {"sampling": sampling}, THINKER_PORTS) for each in inputs])
        frames = run_all(self.talker, [(talker_inputs(each, self.voice, sampling), ["codes"]) for each in thoughts])
        options = {"voice": self.voice, "sampling": sampling}
        sounds = run_all(self.vocoder, [({"codes": each["codes"]} | options, ["audio"]) for each in frames])
        return [(thought, own["codes"], joined(sound)) for thought, own, sound in zip(thoughts, frames, sounds)]

    def check(self, indexes, inputs=None):
        answers = self.answer([(inputs or encoded(self.name))[index] for index in indexes])
        for index, (thought, codes, sound) in zip(indexes, answers):
            expected_tokens, expected_codes, waveform = expected(self.name, index)
            assert tokens(thought) == expected_tokens
            assert codes == expected_codes
            assert relative_error(sound, waveform) < 1e-3
        return [thought["text"][-1].usage for thought, _, _ in answers]

    def is_empty(self):
        return not self.thinker.metrics()["kv_blocks_used"] and not self.talker.metrics()["kv_blocks_used"]


def joined(result):
    assert not isinstance(result, Exception), result
    return np.concatenate([np.empty(0, np.float32), *(chunk.samples for chunk in result["audio"])])


@family
def test_the_references_are_worth_comparing_with(name):
    answers = [expected(name, index) for index in range(len(QUESTIONS))]
    assert len({str(codes) for _, codes, _ in answers}) == len(QUESTIONS)
    assert max(len(codes) for _, codes, _ in answers) > TOKENS  # the end and pad rows are reached
    assert all(waveform.std() > 0 and (waveform.abs() < 1).float().mean() > 0.5 for _, _, waveform in answers)


@family
def test_each_input_alone_then_a_mixed_batch_that_hits_the_prefix_cache(name):
    speaker = Speaker(name)
    for index, question in enumerate(QUESTIONS):
        speaker.check([index], {index: encode(context(checkpoint(name)[0]), [question])[0]})
    usages = speaker.check(range(len(QUESTIONS)))
    assert all(usage.cached_tokens >= usage.prompt_tokens - 16 for usage in usages)
    assert speaker.is_empty()


@family
def test_a_mixed_batch_on_two_ranks_with_chunked_prefill(name):
    Speaker(name, ranks=2, max_step_tokens=23).check(range(len(QUESTIONS)))


@pytest.mark.gpu
@family
def test_text_and_pictures_on_a_gpu_with_cuda_graphs(name):
    speaker = Speaker(name, device="cuda")
    assert speaker.thinker.model_runner.graphs and speaker.talker.engine.runner.graphs
    speaker.check([0, 1], encode(context(checkpoint(name)[0], "cuda"), QUESTIONS[:2]))


@family
@pytest.mark.parametrize("overlap", [False, True])
def test_a_preempted_talker_says_the_same(name, overlap):
    speaker = Speaker(name, prefix_cache=False)  # or the three would share their blocks
    opening = len(speaker.answer(encoded(name)[:1])[0][0]["prompt_ids"][0].ids) + (6 if name == "qwen3_omni" else 2)
    speaker.talker.engine.steps.depth, pool = 1 + 2 * overlap, speaker.talker.engine.scheduler.pool
    pool.acquire([], pool.free - 3 * -(-opening // 16))  # room for three to start, but not to grow
    long = GREEDY | {"max_audio_length": 30, "min_audio_length": 30}
    [(_, alone, _)] = speaker.answer(encoded(name)[:1], long)
    assert [codes for _, codes, _ in speaker.answer(encoded(name)[:1] * 3, long)] == [alone] * 3
    assert speaker.talker.metrics()["preemptions_total"]


@family
def test_overlapped_steps_give_the_same_text_and_speech(name):
    speaker = Speaker(name, max_step_tokens=40)
    speaker.thinker.engine.steps.depth = speaker.talker.engine.steps.depth = 2
    speaker.check(range(len(QUESTIONS)))


@pytest.mark.extended
@family
def test_drafts_change_no_speech(name, monkeypatch):
    speaker, said = Speaker(name, speculative_config={}), expected(name, 1)[0]
    guessed = [*said[:3], 3, *said[4:], *[3] * 9]

    def drafter(settings, prompt):
        whole = prompt + guessed
        return lambda ids, count: whole[len(ids) :][:count]

    monkeypatch.setattr("omnistage.stages.runners.input_processor.NgramDrafter", drafter)
    speaker.thinker.engine.steps.depth = 2
    speaker.check([1])
    assert 0 < speaker.thinker.engine.num_accepted < speaker.thinker.engine.num_drafted


@family
def test_seeded_speech_repeats_in_any_batch_and_another_seed_differs(name):
    speaker, sampling = Speaker(name), {"max_tokens": 5, "temperature": 0, "max_audio_length": 8, "min_audio_length": 8}
    [(_, alone, _)] = speaker.answer(encoded(name)[:1], sampling | {"seed": 1})
    assert speaker.answer(encoded(name), sampling | {"seed": 1})[0][1] == alone
    assert speaker.answer(encoded(name)[:1], sampling | {"seed": 2})[0][1] != alone


@family
def test_a_one_token_reply_is_spoken_and_an_empty_one_is_silent(name):
    speaker = Speaker(name)
    [(_, codes, sound)] = speaker.answer(encoded(name)[:1], GREEDY | {"max_tokens": 1, "min_audio_length": 3})
    assert len(codes) >= 3 and len(sound)
    [(_, codes, sound)] = speaker.answer(encoded(name)[:1], GREEDY | {"logit_bias": {tiny.END: 100}})
    assert not codes and not len(sound)
    assert speaker.is_empty()


def test_the_talker_starts_on_one_token_waits_for_the_next_and_is_freed_by_a_hang_up():
    speaker = Speaker("qwen3_omni")
    [(thought, codes, _)] = speaker.answer(encoded("qwen3_omni")[:1])
    inputs = talker_inputs(thought, speaker.voice, GREEDY)
    first, second, *_ = inputs.pop("embeds")
    with Bench(speaker.talker) as bench:
        opening = Open("a", (*inputs, "embeds"), frozenset(["codes"]))
        firsts = [Chunk("a", name, 0, v[0] if isinstance(v, Chunks) else v) for name, v in inputs.items()]
        bench.host.post([opening, *firsts, Chunk("a", "embeds", 0, first)])
        bench.until(lambda: len(bench.chunks["a"]["codes"]) == 1)
        bench.host.post([Chunk("a", "embeds", 1, second)])
        bench.until(lambda: len(bench.chunks["a"]["codes"]) == 2)
        bench.host.post([End("a", "hidden"), Cancel("a")])
        assert bench.result("a")["codes"] == codes[:2]
    assert bench.finished["a"].ending == "cancelled" and speaker.is_empty()


def test_qwen3_omnis_talker_is_sent_ids_and_only_the_medias_hidden_states():
    answers = Speaker("qwen3_omni").answer(encoded("qwen3_omni"))
    for thought, _, _ in answers:
        [hidden] = thought["accept_hidden"]
        assert len(hidden) == thought["prompt_ids"][0].is_embed.sum()
        assert thought["prefill_embeds"] == [[token] for token in tokens(thought)[:-1]]
    assert {len(thought["accept_hidden"][0]) > 0 for thought, _, _ in answers} == {False, True}


def test_a_stop_string_is_not_spoken():
    thinker = Speaker("qwen3_omni").thinker
    request = {"forced_text": "Fine. Halt here"}
    inputs = encoded("qwen3_omni")[0] | {"request": request, "sampling": {"stop": [" Halt"]}}
    assert len(run_one(thinker, inputs, THINKER_PORTS)["prefill_embeds"]) == len("Fine.")


def test_the_empty_thought_that_a_template_writes_changes_no_speech():
    speaker, turn = Speaker("qwen3_omni"), "<|im_start|>user\nHi<|im_end|>\n"

    def codes(prompt):
        inputs = {"prompt": RawPrompt(prompt), "request": {"forced_text": "Hello"}}
        thought = run_one(speaker.thinker, inputs, THINKER_PORTS)
        return run_one(speaker.talker, talker_inputs(thought, speaker.voice, GREEDY), ["codes"])["codes"]

    assert (
        codes(turn + "<|im_start|>assistant\n<think>\n\n</think>\n\n") == codes(turn + "<|im_start|>assistant\n") != []
    )
    with pytest.raises(InputError, match="an assistant's turn"):
        codes(turn)


def test_voice_cloning_is_refused():
    speaker = Speaker("qwen3_omni")
    [(thought, _, _)] = speaker.answer(encoded("qwen3_omni")[:1])
    with pytest.raises(InputError, match="ref_audio"):
        run_one(speaker.talker, talker_inputs(thought, speaker.voice, GREEDY) | {"ref_audio": ["x"]}, ["codes"])


@torch.inference_mode()
def test_streamed_code2wav_equals_the_unchunked_forward_in_a_batch_of_new_and_old_streams():
    folder, model = checkpoint("qwen3_omni")
    codes = [torch.randint(128, (n, 4), generator=torch.Generator().manual_seed(n)) for n in (1, 3, 37, 50, 12)]
    requests = [({"codes": Chunks(each.tolist())}, ["audio"]) for each in codes]
    with Bench(Code2WavRunner(context(folder)), cap=3) as bench:
        for job, request in enumerate(requests):
            bench.host.post(commands(str(job), *request, has_listener=job != 2))
        results = [bench.result(str(job)) for job in range(len(requests))]
    for each, result in zip(codes, results):
        assert len(joined(result)) == 1920 * len(each) - 555
        assert relative_error(joined(result), model.code2wav(each.T[None]).flatten()) < 1e-4
    lengths = [len(chunk.samples) for chunk in results[3]["audio"][:-1]]
    assert lengths == sorted(lengths) and 1920 <= lengths[0] < lengths[-1]
    assert len(results[2]["audio"]) == 3  # with no listener, every chunk is as long as can be


def test_streamed_token2wav_is_as_long_as_one_piece_and_near_it():
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    def log_mel(samples):
        bank = mel_filter_bank(513, 80, 0, 12000, 24000, mel_scale="slaney", norm="slaney")
        return spectrogram(samples, window_function(1024), 1024, 240, mel_filters=bank, log_mel="dB")

    def speak(blocks, seed):
        inputs = {
            "codes": Chunks(np.random.default_rng(0).integers(128, size=(150, 1)).tolist()),
            "sampling": {"seed": seed},
        }
        return run_one(Token2WavRunner(context(checkpoint("qwen2_5_omni")[0], chunk_blocks=blocks)), inputs, ["audio"])

    whole, streamed, reseeded = speak(0, 1), speak(4, 1), speak(0, 2)
    assert len(whole["audio"]) == 1 and len(streamed["audio"]) > 3
    assert len(joined(streamed)) == len(joined(whole)) == 150 * 480
    distance, unrelated = (
        np.abs(log_mel(joined(other)) - log_mel(joined(whole))).mean() for other in (streamed, reseeded)
    )
    print(f"mean log-mel distance: streamed {distance:.3f} dB, another seed {unrelated:.3f} dB")
    assert distance < unrelated / 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_stage_runs_in_float16(device):
    inputs = encode(context(checkpoint("qwen3_omni")[0], device, "float16"), QUESTIONS[3:])
    [(thought, codes, sound)] = Speaker("qwen3_omni", device=device, dtype="float16").answer(inputs)
    expected_tokens, expected_codes, waveform = expected("qwen3_omni", 3)
    assert tokens(thought)[:2] == expected_tokens[:2] and codes[:2] == expected_codes[:2]
    assert np.isfinite(sound).all() and relative_error(sound[:1000], waveform[:1000]) < 0.05
