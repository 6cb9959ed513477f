"""Log-ratio attention that stores its state in a Transformers cache."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from lookthem.layers import LogRatioAttention
from lookthem.transformers.configuration import LookThemConfig


class CachedLogRatioAttention(LogRatioAttention):
    """Causal attention, called as a decoder layer calls `LlamaAttention`."""

    def __init__(self, config: LookThemConfig, layer_idx: int) -> None:
        super().__init__(config.hidden_size, config.num_attention_heads, causal=True)
        self.layer_idx, self.state_count = layer_idx, config.number_of_conv_states

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        cu_seqlens: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """`attention_mask` is boolean [B, N]. `cu_seqlens` indexes the B * N tokens."""
        x, mask = hidden_states, attention_mask
        if cache is not None:
            return self._decode_with_cache(x, mask, cache), None
        if cu_seqlens is not None:
            x, mask = x.flatten(0, 1)[None], None if mask is None else mask.reshape(1, -1)
        return super().forward(x, mask, cu_seqlens=cu_seqlens).view_as(hidden_states), None

    def _decode_with_cache(self, x: Tensor, mask: Tensor | None, cache: Cache) -> Tensor:
        state: Any = None
        if cache.has_previous_state(self.layer_idx):
            state = [cache.get_recurrent_state(self.layer_idx, i) for i in range(self.state_count)]
            if torch.is_grad_enabled():  # The cache overwrites its tensors in place.
                state = [tensor.clone() for tensor in state]

        # Assisted generation rolls back rejected tokens, so it needs the state before each.
        length = x.shape[1]
        rollback_count = min(cache.get_recurrent_states_to_keep(self.layer_idx), length - 1)
        outputs, states, start = [], [], 0
        for end in range(length - rollback_count, length + 1):
            chunk_mask = None if mask is None else mask[:, start:end]
            y, state = self.decode(x[:, start:end], state, chunk_mask)
            outputs.append(y)
            states.append(state)
            start = end

        # The cache counts tokens only through its convolution state, so that gets 0 channels.
        empty_channels = x.new_empty(x.shape[0], 0, length)
        for index, history in enumerate(zip(*states, strict=True)):
            cache.update_conv_state(empty_channels, self.layer_idx, index, conv_kernel_size=1)
            cache.update_recurrent_state(list(history), self.layer_idx, index)  # type: ignore[arg-type]
        return torch.cat(outputs, 1)
