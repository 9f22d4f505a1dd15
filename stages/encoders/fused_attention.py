"""The attention of Qwen3's vision blocks in four kernels. transformers' takes some twenty, most of them for RoPE."""

from typing import Any

from torch import Tensor, nn

from omnistage.stages.encoders.packed_vit import rotary_attention
from omnistage.stages.kernels import Kernels


class FusedVisionAttention(nn.Module):
    """Takes over the projections of transformers' module, and with them any adapter's hooks."""

    def __init__(self, attention: Any, kernels: Kernels) -> None:
        super().__init__()
        self.qkv = attention.qkv
        self.proj = attention.proj
        self._heads = attention.num_heads
        self._kernels = kernels

    def forward(
        self, x: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], max_seqlen: int, **_: Any
    ) -> Tensor:
        attend = rotary_attention(self._kernels, x, self._heads, *position_embeddings)
        return self.proj(attend(self.qkv(x), cu_seqlens, max_seqlen).flatten(1))


def fuse_attention(model: Any, kernels: Kernels) -> None:
    """The kernel takes each angle once, where the model's rotary table repeats it for the other half of a head."""
    for block in model.blocks:
        block.attn = FusedVisionAttention(block.attn, kernels)
    model.rotary_emb.register_forward_hook(
        lambda module, inputs, tables: tuple(table.chunk(2, -1)[0].contiguous() for table in tables)
    )
