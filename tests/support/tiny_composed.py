"""Tiny checkpoints, as they are published, of the families that transformers lacks.

Each reference is put together from transformers' modules of other models that have the same architecture.
"""

import json

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.dots3_note import modeling_dots3_note as dots3
from transformers.models.paddleocr_vl import modeling_paddleocr_vl as paddle
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from omnistage.cluster.bench.stand_in import write_tokenizer
from support.tiny import CONTROLS, MEDIA_IDS, ROLES, VOCABULARY, decoder, randomised
from support.tiny_processed import TOWER, own_tokenizer

PIXELS = {"size": {"shortest_edge": 56 * 56, "longest_edge": 280 * 280}, "temporal_patch_size": 1}


def publish(model, folder, tokenizer, config, names, **colours):
    """Its config names modelling code, as the published one does, and there is none to run."""
    pictures = transformers.Qwen2VLImageProcessor(**PIXELS, **colours)
    videos = transformers.Qwen2VLVideoProcessor(**PIXELS, **colours)
    transformers.Qwen2_5_VLProcessor(pictures, tokenizer, videos).save_pretrained(folder)
    tensors = {}
    for name, tensor in model.state_dict().items():
        for own, published in names.items():
            name = name.replace(own, published)
        tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    rope = dict(config.pop("rope_parameters"))
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if "mrope_section" in rope else None}
    config |= {"tie_word_embeddings": False, "auto_map": {"AutoConfig": "configuration.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    return model


class Dots(transformers.Qwen2ForCausalLM):
    """Qwen2, and the tower of dots3 without its experts and its query and key norms."""

    placeholders = {"image": "<|img|><|imgpad|><|endofimg|>"}

    def __init__(self, config):
        super().__init__(config)
        vision = TOWER | {"adapter_in_dim": 32, "adapter_out_dim": 64, "mlp_layer_types": ["dense"] * 2}
        self.vision_tower = dots3.Dots3NoteVisionModel(dots3.Dots3NoteVisionConfig(**vision))
        for block in self.vision_tower.blocks:
            block.attn.q_norm = block.attn.k_norm = nn.Identity()

    def generate(self, input_ids, pixel_values=None, image_grid_thw=None, mm_token_type_ids=None, **options):
        embeds = self.model.embed_tokens(input_ids)
        if pixel_values is not None:
            embeds[mm_token_type_ids == 1] = self.vision_tower(pixel_values, image_grid_thw).pooler_output
        return super().generate(input_ids=input_ids, inputs_embeds=embeds, **options)


def dots(folder):
    tokenizer = own_tokenizer(folder, None, ["<|img|>", "<|endofimg|>"], image_token="<|imgpad|>")
    vision = TOWER | {
        "embed_dim": 32, "hidden_size": 64, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 1,
        "num_channels": 3, "rms_norm_eps": 1e-5, "use_bias": False, "post_norm": True,
    }  # fmt: skip
    config = decoder(model_type="dots_ocr", attention_bias=True, image_token_id=tokenizer.image_token_id)
    names = {"patch_embed.": "patch_embed.patchifier.", "vision_tower.norm.": "vision_tower.post_trunk_norm."}
    model = randomised(Dots, transformers.Qwen2Config(**decoder()))
    for layer in range(2):
        mlp = f"vision_tower.blocks.{layer}.mlp."
        names |= {mlp + "gate_proj": mlp + "fc1", mlp + "down_proj": mlp + "fc2", mlp + "up_proj": mlp + "fc3"}
    return publish(model, folder, tokenizer, config | {"vision_config": vision}, names)


class KeyeTower(nn.Module):
    """PaddleOCR-VL's tower and projector, which descend from Keye's. They take patches row by row."""

    dtype, spatial_merge_size = torch.float32, 2

    def __init__(self, vision):
        super().__init__()
        config = transformers.PaddleOCRVLConfig(vision_config=vision, text_config={"hidden_size": 64})
        self.vision_model = paddle.PaddleOCRVisionTransformer(config.vision_config)
        self.mlp_AR = paddle.PaddleOCRProjector(config)

    def forward(self, pixel_values, grid_thw, **_):
        rows = []
        for patches, grid in zip(pixel_values.split(grid_thw.prod(1).tolist()), grid_thw):
            frames, height, width = grid.tolist()
            patches = patches.view(frames, height // 2, width // 2, 2, 2, -1).transpose(2, 3).reshape(1, -1, 3, 14, 14)
            whole = torch.tensor([0, patches.shape[1]])  # a clip's frames attend to each other
            features = self.vision_model(patches, grid_thw=grid[None], cu_seqlens=whole).last_hidden_state
            rows.append(self.mlp_AR(features, grid[None]))
        return BaseModelOutputWithPooling(pooler_output=torch.cat(rows))


def keye(folder):
    """Qwen2.5-VL's positions around Qwen3's attention."""
    write_tokenizer(folder, VOCABULARY, CONTROLS, ROLES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    vision = TOWER | {"image_size": 84, "patch_size": 14, "spatial_merge_size": 2, "tokens_per_second": 2}
    vision |= {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}

    def build():
        unused = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8, "tokens_per_second": 2}
        config = transformers.Qwen2_5_VLConfig(text_config=decoder(True), vision_config=unused, **MEDIA_IDS)
        model = transformers.Qwen2_5_VLForConditionalGeneration(config)
        text = transformers.Qwen3Config(**decoder(head_dim=16), attn_implementation="sdpa")
        for index, layer in enumerate(model.model.language_model.layers):
            layer.self_attn = qwen3.Qwen3Attention(text, index)
        model.model.visual = KeyeTower(vision)
        return model

    config = decoder(True, model_type="Keye", head_dim=16, vision_config=vision, **MEDIA_IDS)
    names = {"model.visual.mlp_AR": "mlp_AR", "model.visual": "visual", "model.language_model": "model"}
    return publish(randomised(build), folder, tokenizer, config, names, image_mean=[0.5] * 3, image_std=[0.5] * 3)


WRITERS = {"dots": dots, "keye": keye}
