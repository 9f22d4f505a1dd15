"""Qwen3-Omni: a deepstack vision encoder, an audio encoder, an MoE thinker and a talker of 16 codes a frame."""

from typing import Any

import numpy as np
from torch import Tensor

from omnistage.stages.encoders.qwen_audio import QwenAudio
from omnistage.stages.errors import InputError
from omnistage.stages.families.family import RANDOM_WEIGHTS, Family, lm_head_of
from omnistage.stages.families.qwen_omni.vision import OmniVision
from omnistage.stages.llm.config import interleaved_axes, llama_config
from omnistage.stages.llm.engine.request import Media
from omnistage.stages.llm.model import Layout, Model
from omnistage.stages.llm.transfers import upload
from omnistage.stages.loading.checkpoint import Checkpoint
from omnistage.stages.request.chunks import PromptIds
from omnistage.stages.request.generation_config import GenerationConfig
from omnistage.stages.speech.talking.predictor import CodePredictor
from omnistage.stages.speech.talking.talker import (
    NO_CODE,
    Talker,
    TalkerPrompt,
    TextToken,
    cache_ids_of,
    projected_embeddings,
)

_CONTROL_CODES = 1024  # the end of the talker's vocabulary


class Qwen3OmniAudio(QwenAudio):
    def model_class(self) -> Any:
        return self.modeling.Qwen3OmniMoeAudioEncoder

    def num_embeds_for(self, frames: int) -> int:
        return self.modeling._get_feat_extract_output_lengths(frames, self.config.n_window)


def layout(checkpoint: Checkpoint) -> Layout:
    thinker = checkpoint.config.thinker_config
    weights = checkpoint.weights.under("thinker.")
    model_config = llama_config(thinker.text_config, qk_norm=True, axes=interleaved_axes(thinker.text_config))
    talker_layer = checkpoint.config.talker_config.accept_hidden_layer
    lm_head = lm_head_of(weights, thinker)
    deepstack_layers = len(thinker.vision_config.deepstack_visual_indexes)
    return Layout(
        model_config,
        weights.under("model."),
        lm_head,
        talker_layer=talker_layer,
        talker_frame_s=Qwen3OmniTalker.frame_s,
        deepstack_layers=deepstack_layers,
    )


class Qwen3OmniTalker(Talker):
    temperature = 0.9
    top_k = 50
    top_p = 1.0
    frame_s = 0.08

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self._config = config
        talker = config.talker_config
        weights = checkpoint.weights.under("talker.")
        context = checkpoint.context
        resize = checkpoint.modeling.Qwen3OmniMoeTalkerResizeMLP
        self._text_embeds = projected_embeddings(checkpoint, weights.under("text_projection.").load(resize, talker))
        self._from_hidden = weights.under("hidden_projection.").load(resize, talker)
        self.end_id = config.tts_eos_token_id
        self.pad_id = config.tts_pad_token_id
        model_config = llama_config(talker.text_config, qk_norm=True, axes=interleaved_axes(talker.text_config))
        self.model = Model(
            Layout(model_config, weights.under("model."), (weights, "codec_head.weight"), "codec_embedding.weight"),
            context,
        )
        self.predictor = CodePredictor(
            talker.code_predictor_config,
            weights.under("code_predictor."),
            self.model.kernels,
            context.max_batch,
        )
        self.voices = tuple(talker.speaker_id)
        self.end_codes = (talker.codec_eos_token_id,)
        self.suppress(range(model_config.vocab_size - _CONTROL_CODES, model_config.vocab_size))

    def build_prompt(self, prompt: PromptIds, hidden: Tensor, first: TextToken, voice: str) -> TalkerPrompt:
        """The user's turns, then nine fixed positions that end with the reply's first token."""
        config = self._config
        talker = self._config.talker_config
        ids = prompt.ids
        device = self.model.device
        turn = np.maximum.accumulate(np.where(ids == config.im_start_token_id, np.arange(len(ids)), 0))
        header = slice(turn[-1], turn[-1] + 3)  # an empty thought may follow it, which is not to be spoken
        if ids[header][:-1].tolist() != [config.im_start_token_id, config.assistant_token_id]:
            raise InputError("to be spoken, the reply must be in an assistant's turn")
        user_indexes = np.flatnonzero(ids[np.minimum(turn + 1, len(ids) - 1)] == config.user_token_id)
        ending = [*[self.pad_id] * 4, config.tts_bos_token_id, first.id]
        text_ids = [*ids[user_indexes].tolist(), *ids[header].tolist(), *ending]
        thinking = talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id
        codes = [*thinking, talker.speaker_id[voice], talker.codec_pad_id, talker.codec_bos_id]
        codes = [NO_CODE] * (len(text_ids) - len(codes)) + codes
        at = np.flatnonzero(prompt.is_embed[user_indexes])
        media = None
        if len(at):
            among_media = upload(prompt.is_embed.cumsum()[user_indexes[at]] - 1, device)
            media = Media(at, self._from_hidden(upload(hidden, device, self.model.dtype)[among_media])[:, None])

        positions = []
        start = 0.0
        for run in np.split(user_indexes, np.flatnonzero(np.diff(user_indexes) > 1) + 1) if len(user_indexes) else ():
            positions.append(prompt.positions[:, run] - prompt.positions[0, run[0]] + start)
            start = positions[-1].max() + 1
        positions.append(np.tile(start + np.arange(len(text_ids) - len(user_indexes)), (3, 1)))
        cache_ids = cache_ids_of(prompt, user_indexes)
        return TalkerPrompt(text_ids, codes, np.concatenate(positions, 1), media, cache_ids=cache_ids)

    def inputs(self, audio_embeds: Tensor, text_ids: Tensor, text_hidden: Tensor | None) -> Tensor:
        return audio_embeds + self._text_embeds[text_ids]


FAMILY = Family(
    name="Qwen3-Omni",
    model_types=("qwen3_omni_moe",),
    checked_against=RANDOM_WEIGHTS,
    layout=layout,
    encoders={"image": OmniVision, "audio": Qwen3OmniAudio},
    # Those of Qwen's own serving examples and demo. The Instruct checkpoint states only its talker's.
    sampling=GenerationConfig(temperature=0.6, top_p=0.95, top_k=20),
    talker=Qwen3OmniTalker,
    graph="qwen3_omni",
    opt_in=("listener",),
)
