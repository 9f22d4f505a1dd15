"""`piper.talker`: speaks text sentence by sentence. The only importer of piper-tts, which is GPL-3.0."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from omnistage.stages.errors import ConfigError
from omnistage.stages.host.runner import StageContext
from omnistage.stages.loading.hub import VOICE_NAME, fetch
from omnistage.stages.media.audio import resample
from omnistage.stages.media.onnx_session import cpu_session
from omnistage.stages.request.chunks import SAMPLE_RATE
from omnistage.stages.runners.sentence_talker import DECLARATION, SentenceTalker

_VOICES_REPOSITORY = "rhasspy/piper-voices"


class PiperSettings(BaseModel):
    voices: list[str] = Field(["en_US-ljspeech-medium"], min_length=1)


def fetch_voice(voice: str) -> Path:
    """A voice is a name in Piper's collection or the path of an .onnx file."""
    if voice.endswith(".onnx"):
        if not (Path(voice).is_file() and Path(f"{voice}.json").is_file()):
            raise ConfigError(f"the voice {voice!r}, or the .json file beside it, does not exist")
        return Path(voice)
    name = VOICE_NAME.fullmatch(voice)
    if not name:
        expected = "a name like 'en_US-ljspeech-medium' or 'af_heart', or an .onnx file"
        raise ConfigError(f"the voice is {voice!r}, expected {expected}")
    locale, language, speaker, quality = name.group(1, 2, 3, 4)
    file = f"{language}/{locale}/{speaker}/{quality}/{voice}.onnx"
    return fetch(_VOICES_REPOSITORY, [file, f"{file}.json"]) / file


def fetch_voices(context: StageContext) -> dict[str, Path]:
    """Each voice's model, by name."""
    return {path.stem: path for path in map(fetch_voice, PiperSettings.model_validate(context.config).voices)}


class PiperVoice:
    times_words = False

    def __init__(self, path: Path, threads: int) -> None:
        import piper_tts

        config = piper_tts.PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_bytes()))
        self._voice = piper_tts.PiperVoice(session=cpu_session(path, threads), config=config)
        self.espeak_voice = config.espeak_voice

    def phonemize(self, text: str) -> list[str]:
        return _in_one_breath(self._voice.phonemize(text))

    def say(self, phonemes: list[str], speed: float) -> tuple[np.ndarray, np.ndarray]:
        from piper_tts import SynthesisConfig

        voice = self._voice
        # Piper's noise cannot be seeded for one request. Without it, the same text always sounds the same.
        pace = SynthesisConfig(length_scale=voice.config.length_scale / speed, noise_scale=0, noise_w_scale=0)
        waveform = np.asarray(voice.phoneme_ids_to_audio(voice.phonemes_to_ids(phonemes), pace))
        waveform = resample(waveform / max(np.abs(waveform).max(), 1e-8), voice.config.sample_rate, SAMPLE_RATE)
        return waveform, np.empty(0)


class PiperTalker(SentenceTalker):
    declaration = replace(DECLARATION, name="piper.talker", settings=PiperSettings, download=fetch_voices)

    def __init__(self, context: StageContext) -> None:
        super().__init__({name: PiperVoice(path, context.threads) for name, path in fetch_voices(context).items()})


def espeak_ipa(text: str, espeak_voice: str) -> str:
    """By the eSpeak that Piper's package has inside it."""
    return "".join(_in_one_breath(_espeak().phonemize(espeak_voice, text)))


@functools.cache
def _espeak() -> Any:
    from piper_tts.phonemize_espeak import EspeakPhonemizer

    return EspeakPhonemizer()


def _in_one_breath(parts: list[list[str]]) -> list[str]:
    """Joins a sentence's phonemes. eSpeak ends a part at the full stop of an initial, as in `J. K. Rowling`."""
    phonemes: list[str] = []
    for part in parts:
        if phonemes[-1:] == ["."]:
            phonemes.pop()
        phonemes += [" "] * bool(phonemes) + part
    return phonemes


RUNNERS = [PiperTalker]
