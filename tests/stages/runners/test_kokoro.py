"""Kokoro on its real weights."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein

from omnistage.stages.errors import ConfigError
from omnistage.stages.host.runner import StageContext
from omnistage.stages.request.chunks import SAMPLE_RATE, GivenText, Medium, Text
from omnistage.stages.runners.kokoro import KokoroTalker, fetch_kokoro
from omnistage.stages.speech.talking.kokoro import FRAME, KokoroModel
from omnistage.stages.speech.talking.padding import Extent, PaddedExtent
from support.files import recorded
from support.harness import Chunks, run_one
from support.media import listener, spoken
from support.models import relative_error
from support.sounds import STORY, words
from support.voices import kokoro, kokoro_folder, said_by, spoken_by

pytestmark = pytest.mark.extended


def heard(samples, **style):
    chunks = run_one(listener(), {"audio": [Medium(recorded(samples))], "style": style}, ["segments"])["segments"]
    return chunks[0].language, [segment for chunk in chunks for segment in chunk.segments]


def context(*voices):
    return StageContext(stage="talker", model="", config={"model": str(kokoro_folder()), "voices": list(voices)})


def test_it_equals_the_onnx_export_but_for_the_noise_that_the_export_leaves_out():
    exported = onnx.load(kokoro_folder() / "onnx/model.onnx")
    [excited] = [node for node in exported.graph.node if node.op_type == "Conv" and "noise_convs.0" in node.name]
    exported.graph.output.append(onnx.ValueInfoProto(name=excited.input[0]))
    voice = kokoro()._voices["af_heart"]
    ids = torch.tensor([0, *map(voice._vocabulary.get, voice.phonemize("Tom paid for the tea.")), 0])
    style = voice._styles[len(ids) - 3]
    inputs = {"input_ids": ids[None].numpy(), "style": style[None].numpy(), "speed": np.float32([1.2])}
    [expected], excitation = onnxruntime.InferenceSession(exported.SerializeToString()).run(None, inputs)
    with torch.inference_mode():
        model = voice._model
        encoded = model.encode(ids, style, 1.2, Extent(len(ids)))
        frames = Extent(int(encoded.durations.sum()))
        prosody = model.prosody(encoded, style[128:], frames)
        ours = model.waveform(model.decode(prosody, torch.tensor(excitation), style[:128], frames))
    np.testing.assert_allclose(ours, expected, atol=1e-3)


@torch.inference_mode()
def test_padding_changes_nothing():
    voice = kokoro()._voices["af_heart"]
    model = voice._model
    ids = torch.tensor([0, *map(voice._vocabulary.get, voice.phonemize("Tom paid for the tea.")), 0])
    style = voice._styles[len(ids) - 3]
    encoded = model.encode(ids, style, 1, Extent(len(ids)))
    padded = model.encode(
        torch.cat([ids, torch.arange(9)]), style, 1, PaddedExtent(len(ids) + 9, torch.tensor(len(ids)))
    )
    assert padded.durations.tolist() == encoded.durations.tolist() + [0] * 9
    length = encoded.durations.sum()
    frames, more = Extent(int(length)), PaddedExtent(int(length) + 7, length)
    prosody, longer = model.prosody(encoded, style[128:], frames), model.prosody(padded, style[128:], more)
    for expected, found in zip(prosody, longer):
        assert relative_error(found[..., : expected.shape[-1]], expected) < 1e-4
    # A phase jumps by a whole turn at the least change of the pitch, so both get the same from here on.
    noise = model.noise(more.size)
    excitation = model.excitation(prosody.pitch, noise[..., : frames.size * FRAME], frames)
    found = model.excitation(F.pad(prosody.pitch, (0, 14)), noise, more)
    assert relative_error(found[:, :11], F.pad(excitation, (0, 7 * 120))[:, :11]) < 1e-4
    spectrum = model.decode(prosody, excitation, style[:128], frames)
    found = model.decode(longer, F.pad(excitation, (0, 7 * 120)), style[:128], more)
    assert relative_error(torch.view_as_real(found), torch.view_as_real(F.pad(spectrum, (0, 7 * 120)))) < 1e-3


def test_bfloat16_changes_no_duration_and_leaves_the_sound_alone():
    voice = kokoro()._voices["af_heart"]
    rounded = KokoroModel(kokoro_folder() / "onnx/model.onnx", "cpu", torch.bfloat16)
    ids = torch.tensor([0, *map(voice._vocabulary.get, voice.phonemize("Tom paid for the tea.")), 0])
    (expected, durations), (found, own) = (model(ids, voice._styles[len(ids) - 3]) for model in (voice._model, rounded))
    decibels = 20 * torch.log10(expected.norm() / (found - expected).norm())
    print(f"\nbfloat16's error is {decibels:.1f} dB below the signal")
    assert torch.equal(own, durations) and 35 < decibels < torch.inf


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_whisper_hears_it_back_and_at_the_times_that_it_gives(device):
    as_served = replace(context("af_heart", "am_michael", "bf_emma"), auto_dtype=True, device=device)
    talker = KokoroTalker(as_served)
    errors, count, gaps = 0, 0, []
    for voice, lines in (("af_heart", STORY[:5]), ("am_michael", STORY[:5]), ("bf_emma", STORY[5:])):
        replies = (run_one(talker, {"text": GivenText(line), "voice": voice}, ["audio"]) for line in lines)
        chunks = [chunk for reply in replies for chunk in reply["audio"]]
        sounds = [np.pad(chunk.samples, (0, SAMPLE_RATE // 4)) for chunk in chunks]
        starts = np.cumsum([0, *map(len, sounds)]) / SAMPLE_RATE
        ours = [(word.text, start + word.end) for chunk, start in zip(chunks, starts) for word in chunk.words]
        assert [text for text, _ in ours] == " ".join(lines).split()
        _, segments = heard(np.concatenate(sounds), transcript_words=True)
        theirs = [word for segment in segments for word in segment.words]
        errors += Levenshtein.distance(words("".join(word.text for word in theirs)), words(" ".join(lines)))
        count += len(ours)
        gaps += [abs(end - word.end) for (_, end), word in zip(ours, theirs) if len(ours) == len(theirs)]
    print(f"\n{errors} errors in {count} words; ends differ by {np.percentile(gaps, [50, 95]).round(3)} s (p50, p95)")
    assert errors < 0.03 * count and len(gaps) > count / 2 and np.median(gaps) < 0.1  # Whisper's own are rough


def test_a_word_after_a_pause_is_timed_from_the_moment_that_its_sound_begins():
    chunks = said_by("af_heart", "Many were late. Only one left. Nobody minded. All was well.")
    for chunk in chunks:
        onset = np.argmax(np.abs(chunk.samples) > 0.05 * np.abs(chunk.samples).max()) / SAMPLE_RATE
        assert chunk.words[0].start == pytest.approx(onset, abs=0.075)
    assert len(chunks) == 4


def test_words_are_timed_as_they_are_written_across_sentences_and_pieces():
    text = "It costs $3.50, **said** Dr. Lee. \U0001f600 Call 987654321987 or 456789123 now."
    inputs = {"text": Chunks(map(Text, (text[:20], text[20:]))), "style": {"speed": 0.6}}
    chunks = run_one(kokoro(), inputs, ["audio"])["audio"]
    timed = [word for chunk in chunks for word in chunk.words]
    assert len(chunks) > 2 and [word.text for word in timed] == text.replace("\U0001f600", "").split()
    assert all(text[: word.said].endswith(word.text) for word in timed)
    assert all(0 <= w.start < w.end <= len(c.samples) / SAMPLE_RATE + 1e-6 for c in chunks for w in c.words)
    assert timed[2].end - timed[2].start > 1  # "three dollars and fifty cents"


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("spanish", "Vivo en una casa pequeña con mis dos gatos."),
        ("french", "Nous allons au marché pour acheter du pain."),
        ("italian", "Domani andiamo al mare con i nostri amici."),
        ("portuguese", "Eu não gosto de acordar muito cedo."),
    ],
)
def test_a_text_is_said_by_a_voice_of_its_language(language, text):
    found, segments = heard(spoken_by("af_heart", text))
    assert found == language and Levenshtein.normalized_distance(segments[0].text.strip(), text) < 0.2


def test_a_named_language_picks_among_kokoro_s_and_piper_s_voices():
    talker = KokoroTalker(context("ef_dora", "en_US-ljspeech-medium"))
    [chunk] = run_one(talker, {"text": GivenText("Hello."), "style": {"language": "en"}}, ["audio"])["audio"]
    np.testing.assert_allclose(chunk.samples, spoken("Hello."), atol=1e-3)


@pytest.mark.parametrize(("voice", "cause"), [("jf_alpha", "Japanese"), ("af_nobody", "no voices/af_nobody.bin")])
def test_a_voice_that_cannot_be_had_is_refused(voice, cause):
    with pytest.raises(ConfigError, match=cause):
        fetch_kokoro(context(voice))
