"""Smart Turn and Whisper on Kokoro's speech. With `-s` it prints the rates that docs/benchmarks.md gives."""

import asyncio
import itertools
import json
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from omnistage.cluster.api.realtime.listening.microphone import Microphone, Started, Stopped
from omnistage.cluster.api.realtime.listening.turns import Turns
from omnistage.cluster.api.realtime.settings import AudioIn
from omnistage.stages.media.encoding import pcm16
from omnistage.stages.media.recording import Recording
from omnistage.stages.request.chunks import SAMPLE_RATE
from omnistage.stages.request.options import Limits
from support.callers import python_of
from support.harness import run_one
from support.media import listener
from support.sounds import hiss, hum
from support.voices import kokoro, said_by, spoken_by, turn_detector

pytestmark = pytest.mark.extended
VOICES = ["af_heart", "am_michael", "bf_emma"]
TURNS = [  # the speaker hesitates at the bar
    "My phone number is | five five five, two one three four.",
    "I would like to book a table for | four people tonight.",
    "Can you tell me when the | next train leaves?",
    "I ordered a jacket last week and | it has not arrived.",
    "Please send the invoice to | my office in Leeds.",
    "The problem started when I | changed my password.",
    "I need to move my appointment because | I will be away.",
    "Is there a cheaper flight on | Thursday morning?",
]
PIPECAT = """
import json, sys, numpy
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
analyzer = LocalSmartTurnAnalyzerV3()
analyzer.set_sample_rate(int(sys.argv[2]))
print(json.dumps([analyzer._predict_endpoint(clip)["probability"] for clip in numpy.load(sys.argv[1]).values()]))
"""


def halves(voice, turn):
    """One utterance, cut between two words, so that its first half has the tune of an unfinished sentence."""
    [chunk] = said_by(voice, turn.replace("| ", ""))
    count = len(turn.partition("|")[0].split())
    cut = round(SAMPLE_RATE * (chunk.words[count - 1].end + chunk.words[count].start) / 2)
    fade = np.abs(np.arange(len(chunk.samples)) - cut).clip(max=480) / np.float32(480)
    return np.split(chunk.samples * fade, [cut])


def with_hiss(*parts):
    samples = np.concatenate([np.zeros(round(p * SAMPLE_RATE)) if np.isscalar(p) else p for p in parts])
    return (samples + hiss(len(samples) / SAMPLE_RATE, -60)).astype(np.float32)


def verdict(recording):
    return run_one(turn_detector(), {"audio": [recording]}, ["end_of_turn"])["end_of_turn"][0]


class RealStages:
    transcribes = True

    async def end_of_turn(self, audio):
        return verdict(audio.recording)

    async def transcribe(self, audio, options):
        inputs = {"audio": [audio.recording], "style": options.style()}
        return run_one(listener(), inputs, ["transcripts"])["transcripts"][0][0]


def seconds_of(kind, samples, vad, playing=0):
    """The seconds of the audio at which such signals come, were the stages to take no time."""

    async def listen():
        microphone = Microphone(Limits())
        turns = Turns(microphone, SimpleNamespace(seconds_left=playing), RealStages())
        settings = AudioIn(turn_detection={"type": vad})
        found = []
        for start in range(0, len(samples), 480):
            async for signal in turns.hear(pcm16(samples[start : start + 480]), settings):
                found += [microphone.position / SAMPLE_RATE] * isinstance(signal, kind)
        return found

    return asyncio.run(listen())


def test_a_turn_s_end_is_found_sooner_than_by_the_pause_and_with_fewer_wrong_cuts():
    rates = {}
    for vad in ("server_vad", "semantic_vad"):
        delays, cuts = [], []
        for (voice, turn), pause in zip(itertools.product(VOICES, TURNS), itertools.cycle([0.3, 0.7, 1.2])):
            first, second = halves(voice, turn)
            samples = with_hiss(0.5, first, pause, second, 4.5)
            end = len(samples) / SAMPLE_RATE - 4.5
            stops = seconds_of(Stopped, samples, vad)
            delays.append(stops[-1] - end)
            cuts.append(len(stops) > 1)
        rates[vad] = np.median(delays), np.mean(delays), sum(cuts)
        late = sum(delay > 1 for delay in delays)
        print(f"\n{vad}: median and mean delay, wrong cuts {np.round(rates[vad], 2)}; {late} of {len(cuts)} late")
    (median, _, wrong), (plain_median, _, plain_wrong) = rates["semantic_vad"], rates["server_vad"]
    assert median < plain_median and wrong < plain_wrong


def test_the_verdicts_are_those_of_smart_turn_s_own_code(tmp_path):
    pairs = [halves(*case) for case in itertools.product(VOICES, TURNS)]
    sounds = [with_hiss(0.3, *parts, 0.2) for first, second in pairs for parts in ([first], [first, second])]
    sounds.append(np.concatenate(sounds[:6]))  # longer than the model's window
    recordings = [Recording.of(pcm16(sound)) for sound in sounds]
    np.savez(tmp_path / "clips.npz", *(recording.samples(16_000).astype(np.float32) for recording in recordings))
    command = [python_of("pipecat"), "-c", PIPECAT, tmp_path / "clips.npz", "16000"]
    theirs = np.array(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    ours = np.array([verdict(recording) for recording in recordings])
    print(f"\nthe largest difference in {len(ours)} probabilities: {np.abs(ours - theirs).max():.4f}")
    assert np.array_equal(ours > 0.5, theirs > 0.5) and 0 < (ours > 0.5).sum() < len(ours)


def interruptions(sounds):
    """For each sound that interrupts a reply, the seconds of it that this took."""
    return [
        at - 0.5 for sound in sounds for at in seconds_of(Started, with_hiss(0.5, sound, 0.6), "semantic_vad", 9)[:1]
    ]


def test_backchannels_pass_and_objections_interrupt():
    burst = np.convolve(hiss(0.25, -8), np.ones(8) / 8, "same") * np.exp(-np.arange(SAMPLE_RATE // 4) / 1500)
    words = [spoken_by(voice, text) for voice in VOICES for text in ("Right.", "Yeah.", "Okay.")]
    words.append(np.concatenate([burst, burst]))  # for a cough
    objections = [spoken_by(voice, text) for voice in VOICES for text in ("No, wait.", "Stop.", "Hold on a second.")]
    delays = interruptions(objections)
    print(f"\nObjections interrupt after {np.round(sorted(delays), 2)} s")
    assert not interruptions(words)
    assert len(delays) == len(objections) and np.median(delays) < 0.5


def test_hums_with_closed_lips_pass_though_they_count_as_speech():
    shapes = (0.45, 2), (0.65, 2), (0.4, 1)
    hums = [hum(pitch, *shape) for pitch in (95, 120, 180, 220) for shape in shapes]
    assert all(seconds_of(Started, with_hiss(0.5, sound, 0.6), "server_vad") for sound in hums)
    assert not interruptions(hums)


@pytest.mark.xfail(strict=True, reason="Kokoro puts vowels into a hum, and Whisper hears words in half of them")
def test_kokoro_s_hums_pass():
    hums = [kokoro()._voices[voice].say(list("mh\u02c8m."), 1)[0] for voice in VOICES]
    hums += [spoken_by(voice, "Uh-huh.") for voice in VOICES]
    delays = interruptions(hums)
    print(f"\n{len(delays)} of {len(hums)} hums interrupt")
    assert not delays
