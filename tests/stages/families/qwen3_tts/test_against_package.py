"""Qwen3-TTS equals the `qwen-tts` package, on tiny checkpoints that the package's own classes wrote."""

import base64
import functools
import json
import shutil
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from safetensors.torch import load_file, save_file

from omnistage.stages.errors import ConfigError
from omnistage.stages.host.messages import Chunk, End, Open
from omnistage.stages.host.request_meta import RequestMeta
from omnistage.stages.request.chunks import Medium, Reference, Text
from omnistage.stages.runners.tts_codec import ClonerRunner, VocoderRunner
from omnistage.stages.runners.tts_talker import TtsTalkerRunner
from support.callers import python_of, run_caller
from support.harness import Bench, Chunks, run_all, run_one
from support.server import serving
from support.tiny_tts import as_wav, context, recording, shape

pytestmark = pytest.mark.extended
FRAMES = 40
SHAPES = {
    "custom": shape("custom_voice"),
    "small": shape("custom_voice", "0b6"),
    "design": shape("voice_design"),
    "base": shape("base"),
}
SOUNDS = {"long.npy": recording(11.03), "short.npy": recording(1.2, 1)}
TEXT, CHINESE = "Open the gate. It's 10 past 3!", "你好。今天天气很好！"
CASES = {
    "named": ("custom", {"text": TEXT, "speaker": "serena"}),
    "instructed": ("custom", {"text": TEXT, "speaker": "serena", "language": "English", "instruct": "Whisper."}),
    "dialect": ("custom", {"text": CHINESE, "speaker": "eric"}),
    "no_dialect": ("custom", {"text": "One line\nand the next", "speaker": "eric", "language": "english"}),
    "unprojected": ("small", {"text": TEXT, "speaker": "serena", "language": "Chinese"}),
    "designed": ("design", {"text": TEXT, "instruct": "\nA deep, slow voice."}),
    "undesigned": ("design", {"text": "A", "instruct": ""}),
    "more_frames_than_words": ("base", {"text": TEXT, "ref_audio": "long.npy", "ref_text": "Hello there."}),
    "more_words_than_frames": ("base", {"text": TEXT, "ref_audio": "short.npy", "ref_text": "Hi."}),
    "timbre": ("base", {"text": TEXT, "ref_audio": "short.npy", "x_vector_only_mode": True, "language": "English"}),
}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_tts")
    for name, samples in SOUNDS.items():
        np.save(folder / name, samples)
    (folder / "plan.json").write_text(json.dumps({"shapes": SHAPES, "cases": CASES, "frames": FRAMES}))
    run_caller(python_of("qwen_tts"), Path(__file__).with_name("qwen_tts_caller.py"), "plan.json", folder=folder)
    return folder


@functools.cache
def runner(kind, folder):
    return kind(context(folder))


def expected(folder, case):
    return np.load(folder / f"{case}.npz")


def cloned(folder, case):
    name, options = CASES[case]
    if "ref_audio" not in options:
        return {}
    reference = Reference(Medium(as_wav(SOUNDS[options["ref_audio"]])), options.get("ref_text", ""))
    return dict(run_one(runner(ClonerRunner, folder / name), {"ref_audio": reference}, ["speaker_codes"]))


def talker_inputs(folder, case):
    options = CASES[case][1]
    style = {"language": options.get("language"), "instructions": options.get("instruct", "")}
    inputs = {"text": Text(options["text"]), "style": style, "sampling": {"max_audio_length": FRAMES}}
    return inputs | cloned(folder, case) | ({"voice": options["speaker"]} if "speaker" in options else {})


def assert_same_sound(chunks, waveform):
    np.testing.assert_allclose(np.concatenate([chunk.samples for chunk in chunks]), waveform, rtol=0, atol=1e-4)


def test_the_references_are_worth_comparing_with(folder):
    answers = [expected(folder, case) for case in CASES]
    lengths = [len(answer["codes"]) for answer in answers]
    assert lengths.count(FRAMES) >= 2 and sum(length < FRAMES for length in lengths) >= 2
    assert len({answer["codes"].tobytes() for answer in answers}) == len(CASES)
    assert all(answer["waveform"].std() > 0.01 and np.mean(abs(answer["waveform"]) == 1) < 0.01 for answer in answers)
    assert len(np.unique(expected(folder, "more_frames_than_words")["heard"], axis=0)) > 50


@pytest.mark.parametrize("case", [case for case, (name, _) in CASES.items() if name == "base"])
def test_a_recording_gives_the_same_speaker_and_frames(folder, case):
    [ours], theirs = cloned(folder, case)["speaker_codes"], expected(folder, case)
    assert ours.frames.tolist() == theirs["heard"].tolist()
    np.testing.assert_allclose(ours.speaker, theirs["speaker"], rtol=0, atol=1e-4 * abs(theirs["speaker"]).max())


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("cap", [1, 16], ids=["alone", "together"])
def test_the_codes_and_the_whole_waveform(folder, name, cap):
    cases = [case for case in CASES if CASES[case][0] == name]
    requests = [(talker_inputs(folder, case), ["codes"]) for case in cases]
    frames = run_all(runner(TtsTalkerRunner, folder / name), requests, cap)
    requests = [(dict(own) | cloned(folder, case), ["audio"]) for case, own in zip(cases, frames)]
    for case, own, sound in zip(cases, frames, run_all(runner(VocoderRunner, folder / name), requests, cap)):
        assert own["codes"] == expected(folder, case)["codes"].tolist(), case
        assert_same_sound(sound["audio"], expected(folder, case)["waveform"])


@pytest.mark.parametrize("case", ["named", "more_frames_than_words"])
def test_the_waveform_streams_from_its_first_frame(folder, case):
    theirs, clone = expected(folder, case), cloned(folder, case)
    first, *others = (Chunk("a", "codes", *each) for each in enumerate(theirs["codes"].tolist()))
    with Bench(runner(VocoderRunner, folder / CASES[case][0])) as bench:
        given = [Chunk("a", name, 0, value) for name, [value] in clone.items()]
        bench.host.post(
            [Open("a", ("codes", *clone), frozenset(["audio"]), RequestMeta(has_listener=True)), *given, first]
        )
        bench.until(lambda: bench.chunks["a"]["audio"])
        assert_same_sound(bench.chunks["a"]["audio"], theirs["waveform"][:1920])
        for command in (*others, End("a", "codes")):
            bench.host.post([command])
        assert_same_sound(bench.result("a")["audio"], theirs["waveform"])


def test_a_preempted_clone_says_the_same(folder):
    inputs = talker_inputs(folder, case := "more_words_than_frames")
    talker = TtsTalkerRunner(context(folder / "base", config={"kv_cache_gb": 7 * 16 * 512 / 2**30}))
    results = run_all(talker, [(inputs, ["codes"])] * 3)
    assert talker.metrics()["preemptions_total"]
    assert all(result["codes"] == Chunks(expected(folder, case)["codes"].tolist()) for result in results)


@pytest.mark.parametrize(
    ("kind", "file", "name"),
    [
        (TtsTalkerRunner, ".", "talker.extra"),
        (ClonerRunner, ".", "speaker_encoder.extra"),
        (ClonerRunner, "speech_tokenizer", "encoder.extra"),
        (VocoderRunner, "speech_tokenizer", "decoder.extra"),
    ],
)
def test_a_tensor_that_is_left_over_is_refused(folder, tmp_path, kind, file, name):
    shutil.copytree(folder / "base", tmp_path, dirs_exist_ok=True)
    tensors = load_file(folder / "base" / file / "model.safetensors")
    save_file(tensors | {name: next(iter(tensors.values())).clone()}, tmp_path / file / "model.safetensors")
    with pytest.raises(ConfigError, match=name):
        kind(context(tmp_path))


def test_serve_clones_through_openais_client(folder, tmp_path):
    (tmp_path / "voice.json").write_text(json.dumps({"model": str(folder / "base"), "stages": {"cloner": True}}))
    options = CASES[case := "more_frames_than_words"][1]
    sound = f"data:audio/wav;base64,{base64.b64encode(as_wav(SOUNDS[options['ref_audio']])).decode()}"
    extra = {"ref_audio": sound, "ref_text": options["ref_text"], "max_audio_length": FRAMES}
    with serving(tmp_path, "voice.json") as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        assert set(httpx.get(f"{server.url}/health").json()["stages"]) == {"cloner", "talker", "code2wav"}
        say = functools.partial(client.audio.speech.create, model="tts-1", voice="alloy", response_format="pcm")
        pcm = say(input=options["text"], extra_body=extra).content
    np.testing.assert_allclose(np.frombuffer(pcm, "<i2") / 2**15, expected(folder, case)["waveform"], atol=2e-4)
