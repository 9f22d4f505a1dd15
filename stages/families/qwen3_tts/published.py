"""Qwen3-TTS's files. The codec is a checkpoint of its own, in a subfolder."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from omnistage.stages.documents import read_document
from omnistage.stages.errors import ConfigError, explain
from omnistage.stages.host.runner import StageContext
from omnistage.stages.loading.checkpoint import Checkpoint, download_checkpoint
from omnistage.stages.loading.hub import fetch

MODEL_TYPE = "qwen3_tts"
CODEC_FOLDER = "speech_tokenizer"


class _Transformer(BaseModel):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int | None = None
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: int = 32768
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    use_sliding_window: bool = False
    rope_theta: float = 10000
    rope_scaling: dict[str, Any] | None = None

    @property
    def rope_parameters(self) -> dict[str, Any]:
        """The talker's M-RoPE has the same position on every axis, which makes it plain."""
        scaling = self.rope_scaling or {}
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        if kind != "default":
            raise ConfigError(f"rope_type is {kind!r}, expected 'default'")
        return {"rope_type": kind, "rope_theta": self.rope_theta}


class PredictorConfig(_Transformer):
    head_dim: int = 128
    vocab_size: int
    num_code_groups: int


class TalkerConfig(_Transformer):
    code_predictor_config: PredictorConfig
    vocab_size: int
    text_vocab_size: int
    text_hidden_size: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_think_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int
    codec_language_id: dict[str, int]
    spk_id: dict[str, int] = {}
    spk_is_dialect: dict[str, str | Literal[False]] = {}


class SpeakerEncoderConfig(BaseModel):
    sample_rate: Literal[24000] = 24000
    mel_dim: int = 128
    enc_dim: int = 1024
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128


class TtsConfig(BaseModel):
    tts_model_type: Literal["base", "custom_voice", "voice_design"]
    tts_model_size: str | None = None
    talker_config: TalkerConfig
    speaker_encoder_config: SpeakerEncoderConfig = SpeakerEncoderConfig()
    im_start_token_id: int = 151644
    im_end_token_id: int = 151645
    tts_pad_token_id: int = 151671
    tts_bos_token_id: int = 151672
    tts_eos_token_id: int = 151673


class VocoderConfig(_Transformer):
    rms_norm_eps: float = 1e-5
    sliding_window: int
    num_quantizers: int
    codebook_size: int
    codebook_dim: int
    latent_dim: int
    decoder_dim: int
    upsample_rates: tuple[int, ...]
    upsampling_ratios: tuple[int, ...]


class CodecConfig(BaseModel):
    model_type: Literal["qwen3_tts_tokenizer_12hz"]
    input_sample_rate: Literal[24000] = 24000
    output_sample_rate: Literal[24000] = 24000
    encoder_valid_num_quantizers: int = 16
    encoder_config: dict[str, Any] = {}  # Mimi's
    decoder_config: VocoderConfig


def parsed[Config: BaseModel](kind: type[Config], checkpoint: Checkpoint) -> Config:
    try:
        return kind.model_validate(checkpoint.settings)
    except ValidationError as error:
        raise ConfigError(f"{checkpoint.folder / 'config.json'}: {explain(error)}") from None


def download_codec(context: StageContext) -> Path:
    download_checkpoint(context)
    needed = [f"{CODEC_FOLDER}/config.json"]
    if context.load_format != "dummy":
        needed.append(f"{CODEC_FOLDER}/*.safetensors")
    return fetch(context.model, needed, [f"{CODEC_FOLDER}/*.json"], context.revision) / CODEC_FOLDER


class CodecCheckpoint(Checkpoint):
    def __init__(self, context: StageContext) -> None:
        super().__init__(context, MODEL_TYPE)
        self.folder = download_codec(context)
        self.settings = read_document(self.folder / "config.json")
