"""Qwen2.5-Omni: Qwen2.5-VL with an audio encoder, and a talker of one code a frame."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from omnistage.stages.encoders.qwen_audio import QwenAudio
from omnistage.stages.families.family import RANDOM_WEIGHTS, Family, lm_head_of
from omnistage.stages.families.qwen_omni.vision import OmniVision
from omnistage.stages.llm.config import llama_config, sectioned_axes
from omnistage.stages.llm.engine.request import Media
from omnistage.stages.llm.model import Layout, Model
from omnistage.stages.llm.transfers import upload
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.request.chunks import PromptIds
from omnistage.stages.speech.talking.talker import Talker, TalkerPrompt, TextToken, cache_ids_of, projected_embeddings
from omnistage.stages.speech.talking.token2wav import read_speakers


class Qwen25OmniAudio(QwenAudio):
    def model_class(self) -> Any:
        return self.modeling.Qwen2_5OmniAudioEncoder

    def num_embeds_for(self, frames: int) -> int:
        return ((frames - 1) // 2 + 1) // 2

    def padding(self, samples: int) -> int:
        return -samples % 160 + 480


def layout(checkpoint: Checkpoint) -> Layout:
    thinker = checkpoint.config.thinker_config
    weights = checkpoint.weights.under("thinker.")
    model_config = llama_config(thinker.text_config, qkv_bias=True, axes=sectioned_axes(thinker.text_config))
    lm_head = lm_head_of(weights, thinker)
    return Layout(
        model_config,
        weights.under("model."),
        lm_head,
        talker_layer=model_config.num_layers,
        talker_frame_s=Qwen25OmniTalker.frame_s,
    )


class Qwen25OmniTalker(Talker):
    temperature = 0.9
    top_k = 40
    top_p = 0.8
    frame_s = 0.02

    def __init__(self, checkpoint: Checkpoint) -> None:
        talker = checkpoint.config.talker_config
        self._config = talker
        weights = checkpoint.weights.under("talker.")
        speakers = read_speakers(checkpoint)
        weight = weights.read("thinker_to_talker_proj.weight", (talker.hidden_size, talker.embedding_size))
        bias = weights.read("thinker_to_talker_proj.bias", (talker.hidden_size,))
        self._projection = weight, bias
        self.voices = tuple(speakers)
        self._start_ids = {voice: int(speaker["bos_token"]) for voice, speaker in speakers.items()}
        self._text_embeds = projected_embeddings(checkpoint, lambda embeds: F.linear(embeds, weight))
        self.end_id = talker.tts_text_end_token_id
        self.pad_id = talker.tts_text_pad_token_id
        self.text_hidden_size = talker.embedding_size
        model_config = llama_config(talker, qkv_bias=True, axes=sectioned_axes(talker))
        lm_head = weights, "codec_head.weight"
        self.model = Model(
            Layout(model_config, weights.under("model."), lm_head, embedding_width=talker.embedding_size),
            checkpoint.context,
        )
        self.end_codes = talker.tts_codec_pad_token_id, talker.tts_codec_end_token_id
        # The vocoder has no embedding for the codes above its own.
        self.suppress(range(checkpoint.config.token2wav_config.dit_config.num_embeds + 1, model_config.vocab_size))

    def build_prompt(self, prompt: PromptIds, hidden: Tensor, first: TextToken, voice: str) -> TalkerPrompt:
        """An input is the projected sum of a code, a hidden state and a token. A medium has no token."""
        talker = self._config
        device = self.model.device
        codes = [talker.tts_codec_pad_token_id, talker.tts_codec_start_token_id]
        ending = [TextToken(self._start_ids[voice]), first]
        ending_hidden = self.text_hidden(ending)
        assert ending_hidden is not None
        hidden = upload(hidden, device, self.model.dtype)
        states = torch.cat([hidden, ending_hidden + self.model.embed(upload(codes, device))])
        text_ids = upload(np.append(prompt.ids, [token.id for token in ending]), device)
        is_text = upload(np.append(~prompt.is_embed, [True, True]), device, torch.bool)
        inputs = F.linear(states, *self._projection) + self._text_embeds[text_ids] * is_text[:, None]
        positions = np.concatenate([prompt.positions, np.tile(prompt.positions.max() + np.arange(1, 3), (3, 1))], 1)
        cache_ids = cache_ids_of(prompt, np.arange(len(prompt.ids)))
        media = Media(np.arange(len(inputs)), inputs[:, None])
        return TalkerPrompt((), (), positions, media, [*codes, talker.tts_codec_mask_token_id], cache_ids)

    def inputs(self, audio_embeds: Tensor, text_ids: Tensor, text_hidden: Tensor | None) -> Tensor:
        assert text_hidden is not None
        return F.linear(audio_embeds + text_hidden, *self._projection) + self._text_embeds[text_ids]


FAMILY = Family(
    name="Qwen2.5-Omni",
    model_types=("qwen2_5_omni",),
    checked_against=RANDOM_WEIGHTS,
    layout=layout,
    encoders={"image": OmniVision, "audio": Qwen25OmniAudio},
    speaking_prompt=(
        "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, "
        "capable of perceiving auditory and visual inputs, as well as generating text and speech."
    ),
    talker=Qwen25OmniTalker,
    graph="qwen2_5_omni",
    opt_in=("listener",),
)
