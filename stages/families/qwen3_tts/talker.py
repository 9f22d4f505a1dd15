"""Qwen3-TTS's talker. Each position adds a token of text to a code, or to a whole frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from omnistage.stages.errors import InputError, PromptTooLongError, listed, quoted
from omnistage.stages.families.qwen3_tts.published import TtsConfig, parsed
from omnistage.stages.llm.config import llama_config
from omnistage.stages.llm.engine.request import Media
from omnistage.stages.llm.model import Layout, Model
from omnistage.stages.llm.transfers import upload
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.prompts.chat import ChatTemplate
from omnistage.stages.request.chunks import SpeakerCodes
from omnistage.stages.request.options import Style
from omnistage.stages.speech.talking.predictor import CodePredictor
from omnistage.stages.speech.talking.talker import NO_CODE, CodecTalker, TalkerPrompt

_CONTROL_CODES = 1024  # the end of the talker's vocabulary
_TASKS = {"base": "Base", "custom_voice": "CustomVoice", "voice_design": "VoiceDesign"}
_LANGUAGES = {
    "zh": "chinese", "en": "english", "de": "german", "it": "italian", "pt": "portuguese",
    "es": "spanish", "ja": "japanese", "ko": "korean", "fr": "french", "ru": "russian",
}  # fmt: skip


@dataclass(frozen=True)
class VoicePrompt:
    """The part of the talker's prompt that chooses the voice and the style."""

    preamble: list[int]  # the instructions and the role, which have no codes beside them
    codes: list[int]  # the language, and a named voice
    clone: SpeakerCodes | None
    ref_text_ids: list[int]  # the words of the clone's recording


def layout(checkpoint: Checkpoint) -> Layout:
    model_config = llama_config(parsed(TtsConfig, checkpoint).talker_config, qk_norm=True)
    weights = checkpoint.weights
    return Layout(
        model_config, weights.under("talker.model."), (weights, "talker.codec_head.weight"), "codec_embedding.weight"
    )


class TtsTalker(CodecTalker):
    temperature = 0.9
    top_k = 50
    top_p = 1.0
    frame_s = 0.08

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        config = parsed(TtsConfig, checkpoint)
        self._config = config
        talker = config.talker_config
        weights = checkpoint.weights.under("talker.")
        context = checkpoint.context
        hidden_size = talker.hidden_size
        text = talker.text_hidden_size
        self._text_embedding = weights.read("model.text_embedding.weight", (talker.text_vocab_size, text))
        self._up, self._down = (
            (weights.read(f"{name}.weight", (width, text)), weights.read(f"{name}.bias", (width,)))
            for name, width in (("text_projection.linear_fc1", text), ("text_projection.linear_fc2", hidden_size))
        )
        model = Model(layout(checkpoint), context)
        self.model = model
        self.predictor = CodePredictor(
            talker.code_predictor_config,
            weights.under("code_predictor."),
            model.kernels,
            context.max_batch,
            width=hidden_size,
        )
        checkpoint.refuse_unread("talker.")
        blank = transformers.PreTrainedConfig()  # or it warns of a model_type that it does not know
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, config=blank, trust_remote_code=False)
        self._template = ChatTemplate(tokenizer, True)
        self.pad_id = config.tts_pad_token_id
        self.voices = tuple(talker.spk_id) or ("default",)
        self.end_codes = (talker.codec_eos_token_id,)
        self.suppress(range(talker.vocab_size - _CONTROL_CODES, talker.vocab_size))
        self.clones = config.tts_model_type == "base"
        self.takes_instructions = not self.clones and config.tts_model_size != "0b6"

    def default_sampling(self) -> dict[str, Any]:
        stated = self._checkpoint.json("generation_config.json")
        given = {key: value for key, value in stated.items() if value is not None}
        defaults = {"repetition_penalty": given.get("repetition_penalty", 1.05), "min_audio_length": 2}
        for ours, theirs, switch in (("talker_", "", "do_sample"), ("cp_", "subtalker_", "subtalker_dosample")):
            for key in ("temperature", "top_k", "top_p"):
                defaults[ours + key] = given.get(theirs + key, getattr(self, key))
            defaults[f"{ours}temperature"] *= given.get(switch, True)
        return defaults | {"max_audio_length": given.get("max_new_tokens", 2048)}

    def encode(self, text: str) -> list[int]:
        return self._template.encode_literal(text)

    def voice_prompt(self, voice: str, style: Style, clone: SpeakerCodes | None, max_length: int) -> VoicePrompt:
        config = self._config
        talker = self._config.talker_config
        task = _TASKS[self._config.tts_model_type]
        if style.task_type not in (None, task):
            raise InputError(f"task_type is {style.task_type!r}, but this checkpoint's is {task!r}", param="task_type")
        if clone and not self.clones:
            raise InputError(f"a {task} checkpoint cannot clone a voice; a Base one can", param="ref_audio")
        if self.clones and not (clone or talker.spk_id):
            raise InputError("a Base checkpoint has no voice of its own: give it ref_audio", param="ref_audio")
        preamble = [config.im_start_token_id, *self.encode("assistant\n")]
        if style.instructions:
            asked = self.encode(f"user\n{style.instructions}")
            preamble = [config.im_start_token_id, *asked, config.im_end_token_id, *self.encode("\n"), *preamble]
        ref_text_ids = self.encode(clone.text) if clone else []
        length = len(preamble) + len(ref_text_ids)
        if length >= max_length:
            raise PromptTooLongError(
                f"instructions and ref_text take {length} tokens, and max_model_len is {max_length}"
            )
        language = self._language(style.language or "auto", "" if clone else voice)
        thought = talker.codec_think_id if language else talker.codec_nothink_id
        codes = [thought, talker.codec_think_bos_id, *language, talker.codec_think_eos_id]
        return VoicePrompt(
            preamble, codes + ([talker.spk_id[voice]] if talker.spk_id and not clone else []), clone, ref_text_ids
        )

    def build_prompt(self, voice_prompt: VoicePrompt, text: list[int]) -> tuple[TalkerPrompt, list[int]]:
        """Also gives the tokens of the text that did not fit beside it, one for each frame that follows.

        A clone's text runs beside its recording's frames and on. Any other voice reads all of it first.
        """
        config = self._config
        talker = self._config.talker_config
        device = self.model.device
        text_ids = [*voice_prompt.ref_text_ids, *text, config.tts_eos_token_id]
        pad = config.tts_pad_token_id
        pads = 1 if voice_prompt.clone else 1 + len(text_ids)
        clone = voice_prompt.clone
        codes = [NO_CODE] * len(voice_prompt.preamble) + voice_prompt.codes
        speaker_at = len(codes)
        codes += [NO_CODE] * bool(clone) + [talker.codec_pad_id] * pads + [talker.codec_bos_id]
        frames_at = len(codes)
        codes += [NO_CODE] * len(clone.frames if clone else ())
        ids = [
            *voice_prompt.preamble,
            *[pad] * (len(voice_prompt.codes) + bool(clone)),
            config.tts_bos_token_id,
            *text_ids,
        ]
        length = len(codes)
        beside = ids[:length] + [pad] * (length - len(ids))
        media = None
        if clone:
            at = np.array([speaker_at, *range(frames_at, length)])
            parts = [upload(clone.speaker[None], device, self.model.dtype)]
            if len(clone.frames):
                parts.append(self.embed_frames(upload(clone.frames, device)))
            media = Media(at, self.inputs(torch.cat(parts), upload(np.take(beside, at), device), None)[:, None])
        return TalkerPrompt(beside, codes, np.tile(np.arange(length), (3, 1)), media), ids[length:]

    def inputs(self, audio_embeds: Tensor, text_ids: Tensor, text_hidden: Tensor | None) -> Tensor:
        return audio_embeds + self._embed_text(text_ids)

    def _embed_text(self, ids: Tensor) -> Tensor:
        return F.linear(F.silu(F.linear(self._text_embedding[ids], *self._up)), *self._down)

    def _language(self, asked: str, voice: str) -> list[int]:
        """Its code, or none if the talker is to tell by the text. Some voices speak Chinese in a dialect."""
        talker = self._config.talker_config
        name = _LANGUAGES.get(asked.lower(), asked.lower())
        known = ["auto", *(own for own in talker.codec_language_id if "dialect" not in own)]
        if name not in known:
            raise InputError(f"language is {quoted(asked)}, expected one of {listed(known)}", param="language")
        if name in ("auto", "chinese"):
            name = talker.spk_is_dialect.get(voice) or name
        return [] if name == "auto" else [talker.codec_language_id[name]]
