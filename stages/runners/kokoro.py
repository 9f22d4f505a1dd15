"""`kokoro.talker`: Kokoro-82M's voices, and beside them any of Piper's for the languages that it lacks."""

import importlib.util
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, Field

from omnistage.stages.documents import read_document
from omnistage.stages.encoders.attention import may_take_bfloat16
from omnistage.stages.errors import ConfigError
from omnistage.stages.host.runner import StageContext
from omnistage.stages.loading.hub import fetch
from omnistage.stages.request.chunks import SAMPLE_RATE
from omnistage.stages.runners.piper import PiperVoice, espeak_ipa, fetch_voice
from omnistage.stages.runners.sentence_talker import DECLARATION, SentenceTalker, Voice
from omnistage.stages.speech.talking.kokoro import FRAME, STYLE_SIZE, KokoroModel
from omnistage.stages.speech.talking.kokoro_graphs import GraphedKokoro
from omnistage.stages.speech.talking.kokoro_phonemes import in_kokoro_symbols
from omnistage.stages.speech.talking.kokoro_voices import ESPEAK_VOICES, NAME, is_kokoro_voice

DEFAULT_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_WEIGHTS = "onnx/model.onnx"
_FIRST_VOICE = "af_heart"
_STYLES = 510  # of a voice: one for each length of a sentence
_LEAD = 3 * FRAME  # a phoneme is heard this much before the frames that it is given
_AUDIBLE = 0.005  # of the peak
_MARGIN = 2 * FRAME  # of silence that stays at each end


class KokoroSettings(BaseModel):
    model: str = DEFAULT_KOKORO
    voices: list[str] | None = Field(None, min_length=1)  # by default, all of the model's


def fetch_kokoro(context: StageContext) -> tuple[Path, dict[str, Path]]:
    """The model's folder, and each voice's file by its name."""
    if not importlib.util.find_spec("onnx"):
        raise ConfigError(f"stage {context.stage!r}: Kokoro needs `pip install 'omnistage[kokoro]'`")
    settings = KokoroSettings.model_validate(context.config)
    named = [f"voices/{voice}.bin" for voice in settings.voices or [_FIRST_VOICE] if NAME.fullmatch(voice)]
    revision = context.revision if settings.model == context.model else None
    others = [] if settings.voices else ["voices/*.bin"]
    folder = fetch(settings.model, [_WEIGHTS, "tokenizer.json", *named], others, revision)
    found = sorted(path.stem for path in folder.glob("voices/*.bin") if _espeak_voice(path))
    paths = [_voice_file(voice, folder) for voice in settings.voices or [_FIRST_VOICE, *found]]
    return folder, {path.stem: path for path in paths}


def _espeak_voice(path: Path) -> str:
    return ESPEAK_VOICES.get(path.stem[0], "") if NAME.fullmatch(path.stem) else ""


def _voice_file(voice: str, folder: Path) -> Path:
    if not is_kokoro_voice(voice):
        return fetch_voice(voice)
    path = folder / f"voices/{voice}.bin" if NAME.fullmatch(voice) else Path(voice)
    if not _espeak_voice(path):
        raise ConfigError(
            f"the voice is {voice!r}, expected a name like 'af_heart' that begins with one of the letters "
            f"{', '.join(ESPEAK_VOICES)}; Kokoro's Japanese and Chinese are not supported"
        )
    if not path.is_file() or path.stat().st_size != 4 * _STYLES * STYLE_SIZE:
        raise ConfigError(f"the voice {voice!r} does not exist, or is not {_STYLES} x {STYLE_SIZE} float32 values")
    return path


class KokoroVoice:
    times_words = True

    def __init__(self, path: Path, model: KokoroModel | GraphedKokoro, vocabulary: Mapping[str, int]) -> None:
        self.espeak_voice = _espeak_voice(path)
        self._model = model
        self._vocabulary = vocabulary
        self._styles = torch.tensor(np.fromfile(path, "<f4"), device=model.device).view(_STYLES, STYLE_SIZE)

    def phonemize(self, text: str) -> list[str]:
        # Piper takes "c with cedilla" apart, which Kokoro has as one symbol. A nasal vowel is two for both.
        ipa = espeak_ipa(text, self.espeak_voice).replace(unicodedata.normalize("NFD", "\u00e7"), "\u00e7")
        return [symbol for symbol in in_kokoro_symbols(ipa, self.espeak_voice) if symbol in self._vocabulary]

    def say(self, phonemes: list[str], speed: float) -> tuple[np.ndarray, np.ndarray]:
        """The model puts about a second of silence around a sentence, which would delay a reply."""
        ids = torch.tensor([0, *map(self._vocabulary.__getitem__, phonemes), 0], device=self._model.device)
        waveform, durations = (own.cpu().numpy() for own in self._model(ids, self._styles[len(phonemes) - 1], speed))
        audible = np.flatnonzero(np.abs(waveform) >= _AUDIBLE * np.abs(waveform).max())
        start = max(0, audible[0] - _MARGIN)
        waveform = waveform[start : audible[-1] + _MARGIN].clip(-1, 1)
        bounds = FRAME * durations[:-1].cumsum() - _LEAD - start
        return waveform, bounds.clip(0, len(waveform)) / SAMPLE_RATE


class KokoroTalker(SentenceTalker):
    declaration = replace(
        DECLARATION, name="kokoro.talker", gpu_weight=1, settings=KokoroSettings, download=fetch_kokoro
    )

    def __init__(self, context: StageContext) -> None:
        folder, paths = fetch_kokoro(context)
        dtype = torch.bfloat16 if may_take_bfloat16(context) else torch.float32
        eager = KokoroModel(folder / _WEIGHTS, context.device, dtype)
        model = GraphedKokoro(eager) if context.device == "cuda" else eager
        vocabulary = read_document(folder / "tokenizer.json")["model"]["vocab"]
        voices: dict[str, Voice] = {
            name: KokoroVoice(path, model, vocabulary) if path.suffix == ".bin" else PiperVoice(path, context.threads)
            for name, path in paths.items()
        }
        super().__init__(voices, context.gpu_claims)


RUNNERS = [KokoroTalker]
