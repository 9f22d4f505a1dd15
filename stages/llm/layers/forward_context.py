"""What the layers are given for one step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from omnistage.stages.kernels.attention import AttentionMetadata
from omnistage.stages.kernels.recurrent import RecurrentMetadata
from omnistage.stages.llm.speculation.state_rollback import StateRollback

Projection = Callable[[Tensor], Tensor]
Deepstack = Tensor  # [tokens, layers, hidden], added after the first layers; 0 for a token of text
LayerCache = tuple[Tensor, ...]  # attention's [2, slots, KV heads, dim], or a recurrent layer's conv and SSM states


@dataclass(frozen=True)
class KvCache:
    layers: list[LayerCache]
    # The hidden states that enter `talker_layer` are paged like the KV cache, so a prefix hit has them too.
    talker_layer: int | None = None
    talker_hidden: Tensor | None = None  # [slots, hidden]
    state_rollback: StateRollback | None = None  # for drafts over a recurrent state

    @property
    def nbytes(self) -> int:
        talker_hidden = () if self.talker_hidden is None else (self.talker_hidden,)
        return sum(tensor.nbytes for layer in (*self.layers, talker_hidden) for tensor in layer)


class TokenMetadata(NamedTuple):
    """What some decoders must know of each token besides its position. Tensors are int32, [tokens]."""

    variants: Tensor  # which pool of experts it takes
    behind: Tensor  # the tokens before it in its image, if that image attends both ways
    ahead: Tensor  # the same of the tokens after it
    long: Tensor  # whether its sequence takes LongRoPE's long frequencies
    token_ids: Tensor
    adapters: Tensor  # its LoRA adapter's slot, or 0
    recurrent: RecurrentMetadata
    has_variants: bool  # if not, every variant and adapter is 0


@dataclass(frozen=True)
class ForwardContext:
    cos_sin: tuple[Tensor, ...]  # each [tokens, head_dim / 2]
    attention: AttentionMetadata
    cache: KvCache
    deepstack: Deepstack | None = None
    given_metadata: TokenMetadata | None = None
    layer_input: Tensor | None = None  # [tokens, width]: one layer's own embedding of each token
    output_rows: Tensor | None = None  # in the last layer, the only tokens whose hidden states will be read

    @property
    def metadata(self) -> TokenMetadata:
        assert self.given_metadata is not None, "the decoder must set `needs_metadata`"
        return self.given_metadata
