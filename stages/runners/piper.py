"""`piper.talker`: speaks text sentence by sentence. The only importer of piper-tts, which is GPL-3.0."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, Field

from omnistage.stages.chunks import SAMPLE_RATE, Audio
from omnistage.stages.errors import ConfigError
from omnistage.stages.hub import fetch
from omnistage.stages.media.sound import resample
from omnistage.stages.options import Style, parse_options
from omnistage.stages.prompts.sentences import first_sentence
from omnistage.stages.runner import Declaration, Input, Job, Runner, StageContext

_VOICES_REPOSITORY = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)")
_MARKDOWN = re.compile(r"\*{2,}|`+|^\s*(?:#+|[*-])\s|\*(?=\w)|(?<=\w)\*")  # it would be read out


class PiperSettings(BaseModel):
    voices: list[str] = Field(["en_US-ljspeech-medium"], min_length=1)


def fetch_voices(context: StageContext) -> dict[str, Path]:
    """Each voice's model, by name. A voice is a name in Piper's collection or the path of an .onnx file."""
    paths = []
    for voice in PiperSettings.model_validate(context.config).voices:
        if voice.endswith(".onnx"):
            if not (Path(voice).is_file() and Path(f"{voice}.json").is_file()):
                raise ConfigError(f"the voice {voice!r}, or the .json file beside it, does not exist")
            paths.append(Path(voice))
        elif name := _VOICE_NAME.fullmatch(voice):
            file = f"{name[2]}/{name[1]}/{name[3]}/{name[4]}/{voice}.onnx"
            paths.append(fetch(_VOICES_REPOSITORY, [file, f"{file}.json"], file) / file)
        else:
            raise ConfigError(f"the voice is {voice!r}, expected a name like 'en_US-ljspeech-medium' or an .onnx file")
    return {path.stem: path for path in paths}


@dataclass
class _Speech:
    voice: str
    speed: float
    unsaid: str = ""
    read: int = 0  # chunks
    said: int = 0  # samples
    characters: int = 0  # of the text, said so far


class PiperTalker(Runner):
    declaration = Declaration(
        name="piper.talker",
        kind="iterative",
        ports={"audio": "audio"},
        inputs={"text": Input(("text",), mandatory=True), "voice": Input(("request",)), "style": Input(("request",))},
        batches=True,
        style_fields=("speed",),
        request_aliases={"speaker": "voice"},
        settings=PiperSettings,
        download=fetch_voices,
    )

    def __init__(self, context: StageContext) -> None:
        import onnxruntime
        from piper import PiperConfig, PiperVoice

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = context.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it shares its cores
        self._voices = {
            name: PiperVoice(
                session=onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]),
                config=PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_bytes())),
            )
            for name, path in fetch_voices(context).items()
        }
        self.declaration = replace(self.declaration, voices=tuple(self._voices))

    def open(self, job: Job) -> None:
        job.state = _Speech(
            job.value("voice", self.declaration.voices[0]), parse_options(Style, job.value("style")).speed
        )

    def step(self, jobs: list[Job]) -> bool:
        """Says one sentence, for the job that has heard the least."""
        for job in sorted(jobs, key=lambda job: job.state.said):
            speech, stream = job.state, job.inputs["text"]
            speech.unsaid += "".join(chunk.text for chunk in stream.chunks[speech.read :])
            speech.read = len(stream.chunks)
            if length := first_sentence(speech.unsaid, stream.ended):
                self._say(job, speech.unsaid[:length])
                speech.unsaid = speech.unsaid[length:]
                return True
            if stream.ended:
                job.finish()
        return False

    def _say(self, job: Job, sentence: str) -> None:
        from piper import SynthesisConfig

        voice = self._voices[job.state.voice]
        job.state.characters += len(sentence)
        # Piper's noise cannot be seeded for one request. Without it, the same text always sounds the same.
        pace = SynthesisConfig(length_scale=voice.config.length_scale / job.state.speed, noise_scale=0, noise_w_scale=0)
        for chunk in list(voice.synthesize(_MARKDOWN.sub("", sentence).replace("\0", " "), pace)):
            samples = resample(chunk.audio_float_array, chunk.sample_rate, SAMPLE_RATE)
            job.state.said += len(samples)
            job.emit("audio", Audio(samples, job.state.characters))


RUNNERS = [PiperTalker]
