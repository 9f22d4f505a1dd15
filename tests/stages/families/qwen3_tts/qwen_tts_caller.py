"""Runs in the `qwen-tts` package's venv. It writes tiny checkpoints in the published layout, and says each case."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from qwen_tts import Qwen3TTSModel
from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model
from qwen_tts.core.models import Qwen3TTSConfig, Qwen3TTSForConditionalGeneration
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import EncodecFeatureExtractor, Qwen2Tokenizer

CONTROLS = {"im_start": "<|im_start|>", "im_end": "<|im_end|>", "tts_pad": "<p>", "tts_bos": "<b>", "tts_eos": "<e>"}


def write_tokenizer(folder):
    """As published, it has no tokenizer.json. The package counts on the role being one token."""
    merges = [(word[:at], word[at]) for word in ("assistant", "user", "Ġthe") for at in range(1, len(word))]
    tokens = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    files = folder / "vocab.json", folder / "merges.txt"
    tokenizer = Qwen2Tokenizer(*files, additional_special_tokens=list(CONTROLS.values()))
    tokenizer.save_pretrained(folder)
    return {f"{key}_token_id": tokenizer.convert_tokens_to_ids(token) for key, token in CONTROLS.items()}


def randomised(model):
    """Nothing keeps its default, and the waveform stays clear of its clamp."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape)
        if name.endswith(("cluster_usage", "scale", "gamma")):
            tensors[name] = 0.5 + torch.rand(tensor.shape)
        elif tensor.dim() == 1:
            tensors[name] = name.endswith("weight") + (0.01 if name.startswith("encoder.") else 0.1) * noise
        elif "embed" in name:
            tensors[name] = noise
        else:
            gain = 0.5 if name.startswith("decoder.decoder.") else 1.5
            tensors[name] = gain * noise / tensor[0].numel() ** 0.5
    return tensors


def write(folder, config):
    (codec_folder := folder / "speech_tokenizer").mkdir(parents=True)
    codec, config = config.pop("speech_tokenizer"), config | write_tokenizer(folder)
    config["talker_config"]["text_vocab_size"] = 300
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"do_sample": false, "subtalker_dosample": false}')
    (folder / "preprocessor_config.json").write_text('{"processor_class": "Qwen3TTSProcessor"}')
    (codec_folder / "config.json").write_text(json.dumps(codec))
    EncodecFeatureExtractor().save_pretrained(codec_folder)
    tensors = randomised(Qwen3TTSForConditionalGeneration(Qwen3TTSConfig(**config)))
    tensors["talker.codec_head.weight"][config["talker_config"]["codec_eos_token_id"]] *= 1.5  # so that some end
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tensors = randomised(Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(**codec)))
    save_file(tensors, codec_folder / "model.safetensors", {"format": "pt"})


def say(model, options, frames):
    """Its last token makes no frame."""
    kind, inner, noted = model.model.tts_model_type, model.model.generate, {}
    if "ref_audio" in options:
        options["ref_audio"] = np.load(options["ref_audio"]), 24000

    def generate(**arguments):
        if clone := arguments.get("voice_clone_prompt"):
            noted["speaker"] = clone["ref_spk_embedding"][0]
            noted["heard"] = clone["ref_code"][0] if clone["icl_mode"][0] else torch.empty(0, 4)
        noted["codes"] = (result := inner(**arguments))[0][0]
        return result

    with mock.patch.object(model.model, "generate", generate):
        method = getattr(model, f"generate_{'voice_clone' if kind == 'base' else kind}")
        [waveform], _ = method(**options, max_new_tokens=frames + 1)
    return {"waveform": waveform} | {key: value.numpy() for key, value in noted.items()}


torch.manual_seed(0)
torch.set_num_threads(1)
plan, models = json.loads(Path(sys.argv[1]).read_text()), {}
for name, shape in plan["shapes"].items():
    write(Path(name), shape)
    models[name] = Qwen3TTSModel.from_pretrained(name)
for case, (name, options) in plan["cases"].items():
    np.savez(case, **say(models[name], options, plan["frames"]))
