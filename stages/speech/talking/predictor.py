"""The code predictor of Qwen3-Omni and Qwen3-TTS: a small decoder that gives the rest of a frame, one code a pass.

A frame takes 75 of its layers in a row, so their launches cost more than their work. That is why it has layers of
its own, with fewer kernels than the LLM's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from omnistage.stages.kernels import Kernels
from omnistage.stages.kernels.slots import SamplingTensors, aligned
from omnistage.stages.llm.config import ModelConfig, llama_config
from omnistage.stages.llm.layers.attention import RotaryEmbedding
from omnistage.stages.llm.layers.shard import Shard
from omnistage.stages.llm.tensor_parallel import TensorParallelGroup
from omnistage.stages.weights.matrix import OutputSlice
from omnistage.stages.weights.reader import Weights


class _Layer:
    def __init__(self, config: ModelConfig, shard: Shard, max_batch: int, num_codes: int) -> None:
        self._kernels = shard.kernels
        self._eps = config.eps
        hidden_size = config.hidden_size
        dim = config.head_dim
        attention = shard.under("self_attn.")
        heads = {"q_proj": config.num_heads, "k_proj": config.num_kv_heads, "v_proj": config.num_kv_heads}
        qkv = [OutputSlice(name, count * dim) for name, count in heads.items()]
        self._input_norm = shard.norm_weight("input_layernorm", hidden_size)
        self._qkv = attention.linear(qkv, hidden_size, bias=config.qkv_bias)
        self._qk_norms = torch.stack([attention.norm_weight(name, dim) for name in ("q_norm", "k_norm")])
        self._out = attention.linear([OutputSlice("o_proj", hidden_size)], config.num_heads * dim, bias=config.out_bias)
        mlp = shard.under("mlp.")
        gate_up = [OutputSlice(name, config.intermediate_size) for name in ("gate_proj", "up_proj")]
        self._mlp_norm = shard.norm_weight("post_attention_layernorm", hidden_size)
        self._gate_up = mlp.linear(gate_up, hidden_size)
        self._down = mlp.linear([OutputSlice("down_proj", hidden_size)], config.intermediate_size)
        self._cache = self._input_norm.new_empty(2, max_batch, num_codes, config.num_kv_heads, dim)

    def __call__(self, x: Tensor, positions: range, cos: Tensor, sin: Tensor) -> None:
        """Updates `x`, which is [positions * frames, hidden]. `cos` and `sin` are [codes, dim / 2]."""
        kernels = self._kernels
        qkv = kernels.norm_linear(x, self._qkv, self._input_norm, self._eps)
        outputs = [
            kernels.attend_frame(own, self._cache, self._qk_norms, cos[position], sin[position], self._eps, position)
            for position, own in zip(positions, qkv.chunk(len(positions)))
        ]
        kernels.add_linear(outputs[0] if len(outputs) == 1 else torch.cat(outputs), self._out, x)
        kernels.add_linear(kernels.norm_linear(x, self._gate_up, self._mlp_norm, self._eps, True), self._down, x)


class CodePredictor:
    """Every frame has the same layout, so all its passes and samples fit in the talker's CUDA graph."""

    def __init__(
        self, hf_config: Any, weights: Weights, kernels: Kernels, max_batch: int, width: int | None = None
    ) -> None:
        """`width` is the talker's. If it is another than the predictor's, every input is projected."""
        config = llama_config(hf_config, qk_norm=True)
        width = width or config.hidden_size
        passes = range(hf_config.num_code_groups - 1)
        self.num_codes = hf_config.num_code_groups
        self._kernels = kernels
        self._eps = config.eps
        shard = Shard(weights, kernels, TensorParallelGroup())
        layers = (shard.under(f"model.layers.{index}.") for index in range(config.num_layers))
        self._layers = [_Layer(config, layer, max_batch, self.num_codes) for layer in layers]
        self._norm = shard.norm_weight("model.norm", config.hidden_size)
        heads = (OutputSlice(f"lm_head.{index}", config.vocab_size) for index in passes)
        self._lm_heads = [shard.linear([head], config.hidden_size) for head in heads]
        tables = [weights.read(f"model.codec_embedding.{i}.weight", (config.vocab_size, width)) for i in passes]
        self._embeddings = torch.stack(tables)  # [passes, vocabulary, width]
        self._passes = torch.arange(len(passes), dtype=torch.int32, device=weights.device)
        positions = torch.arange(self.num_codes, device=weights.device).float().expand(3, -1)
        self._cos_sin = RotaryEmbedding(config, weights.device)(positions)
        self._narrow: Callable[[Tensor], Tensor] = lambda x: x
        if width != config.hidden_size:
            own = weights.under("small_to_mtp_projection.")
            self._narrow = kernels.linear(
                own.read("weight", (config.hidden_size, width)), own.read("bias", (config.hidden_size,))
            )

    def predict(
        self,
        hidden: Tensor,  # [frames, width]: the talker's hidden states
        first_embeds: Tensor,  # [frames, width]: the embeddings of the codes that the talker sampled
        params: SamplingTensors,
        slots: Tensor,  # [frames]
        counters: Tensor,  # [frames]
    ) -> Tensor:
        """The frames' other codes, [frames, codes - 1]."""
        count = len(hidden)
        # The width keeps each pass's row aligned, so that one compiled kernel serves them all.
        pass_counters = counters.new_empty(len(self._passes), aligned(count))[:, :count]
        torch.add(self._passes[:, None], counters, alpha=self.num_codes, out=pass_counters)
        codes: list[Tensor] = []
        for index, lm_head in enumerate(self._lm_heads):
            # The first pass takes the talker's hidden state and the first code together.
            positions = range(index + 1 if index else 0, index + 2)
            # For few rows, indexing is quicker than F.embedding.
            x = self._narrow(self._embeddings[index - 1][codes[-1]] if index else torch.cat([hidden, first_embeds]))
            for layer in self._layers:
                layer(x, positions, *self._cos_sin)
            logits = self._kernels.norm_linear(x[-count:], lm_head, self._norm, self._eps)
            codes.append(self._kernels.sample(logits, params, slots, pass_counters[index]))
        return torch.stack(codes, 1)

    def embed(self, codes: Tensor, first_embeds: Tensor) -> Tensor:
        """The sum of a frame's embeddings. `codes` is [frames, codes - 1]."""
        return torch.cat([first_embeds[:, None], self._embeddings[self._passes, codes]], 1).sum(1)
