"""Recordings as microphones make them, at 24 kHz."""

import re

import numpy as np
from scipy.signal import iirpeak, lfilter

from omnistage.stages.media.audio import decode_track
from omnistage.stages.request.chunks import SAMPLE_RATE
from support.media import spoken

STORY = [
    "The morning train left the station shortly after seven.",
    "Several children were playing football in the garden behind the school.",
    "My brother bought fresh bread and a bottle of milk.",
    "Heavy rain is expected across the country this weekend.",
    "The doctor opened the window and looked at the mountains.",
    "Please remember to water the flowers before you leave.",
    "An old fisherman was painting his little boat beside the river.",
    "The library closes early on the first Monday of every month.",
    "Nobody knew the answer to the final question.",
    "At midnight the orchestra finished playing and everyone went home.",
]


def hiss(seconds, decibels=-54, seed=0):
    noise = np.random.default_rng(seed).standard_normal(round(seconds * SAMPLE_RATE), np.float32)
    return noise * np.float32(10 ** (decibels / 20))


def tune(seconds):
    """Plucked notes with their overtones."""
    time = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    pitches = 262 * 2 ** (np.resize([0, 4, 7, 12, 9, 5, 2, 7], 2 * seconds) / 12)
    notes = [sum(np.sin(2 * np.pi * n * pitch * time) / n**2 for n in (1, 2, 3)) for pitch in pitches]
    return np.concatenate([0.3 * note * np.exp(-4 * time) for note in notes]).astype(np.float32)


def hum(pitch, seconds, syllables):
    """A rising "mm-hm" or a falling "hmm". The lips are closed, so nearly all its energy is below 500 Hz."""
    random = np.random.default_rng(pitch)
    time = np.linspace(0, 1, round(seconds * SAMPLE_RATE))
    if syllables == 2:
        contour = np.interp(time, [0, 0.4, 0.55, 1], [1, 0.95, 1.15, 1.35])
        voicing = np.interp(time, [0, 0.08, 0.35, 0.43, 0.5, 0.58, 0.85, 1], [0, 1, 0.9, 0.05, 0.05, 1, 0.9, 0])
    else:
        contour = np.interp(time, [0, 0.3, 1], [1.1, 1.15, 0.85])
        voicing = np.interp(time, [0, 0.1, 0.8, 1], [0, 1, 0.8, 0])
    jitter = np.interp(time, np.linspace(0, 1, 60), random.normal(1, 0.01, 60))
    pulses = np.diff(np.floor(np.cumsum(pitch * contour * jitter) / SAMPLE_RATE), prepend=0)
    breath = random.normal(0, 0.01, len(time)) * (1 - voicing) * np.sin(np.pi * time) ** 4
    source = lfilter([1], [1, -0.95], pulses * voicing + breath)
    resonances = (250, 80, 1), (1100, 200, 0.12), (2200, 250, 0.15)  # Hz, bandwidth and gain
    sound = sum(gain * lfilter(*iirpeak(hz, hz / width, SAMPLE_RATE), source) for hz, width, gain in resonances)
    return (0.3 * sound / np.abs(sound).max()).astype(np.float32)


def scene(*parts):
    """Of sentences, and seconds of hiss. Also gives each sentence's start and end."""
    sounds = [spoken(part) if isinstance(part, str) else hiss(part, seed=at) for at, part in enumerate(parts)]
    ends = np.cumsum([len(sound) / SAMPLE_RATE for sound in sounds])
    times = [(start, end) for part, start, end in zip(parts, [0, *ends], ends) if isinstance(part, str)]
    return np.concatenate(sounds), times


def words(text):
    return re.findall(r"[a-z0-9']+", text.lower())


def decode_sound(data, rate, limits, track=None):
    samples, _ = decode_track(data, rate, limits, track)
    return samples
