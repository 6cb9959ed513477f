"""Log-ratio attention with the call signature of `nn.MultiheadAttention`."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lookthem.layers.log_ratio import LogRatioAttention
from lookthem.layers.softmax_masks import check_all, detect_causal_mask, to_boolean_mask
from lookthem.ops.checks import check_shape
from lookthem.ops.masking import ALL_ROWS


class TorchSelfAttention(LogRatioAttention):
    """The `self_attn` of `nn.TransformerEncoderLayer` and `nn.TransformerDecoderLayer`."""

    # PyTorch reads these to select its fused softmax kernels, and these values disable them.
    in_proj_bias = None
    _qkv_same_embed_dim = False

    def __init__(self, dim: int, num_heads: int, *, batch_first: bool, **options: Any) -> None:
        super().__init__(dim, num_heads, **options)
        self.embed_dim, self.batch_first = dim, batch_first

    @property
    def in_proj_weight(self) -> Tensor:
        """`nn.TransformerEncoder` reads its `requires_grad` before it builds a nested tensor."""
        return self.score_proj.weight

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """As `nn.MultiheadAttention`, except that the N x N weights are not computed by default."""
        _check_self_attention(query, key, value)
        causal = self.causal or bool(is_causal)
        if query.is_nested:
            if key_padding_mask is not None or attn_mask is not None or need_weights:
                raise ValueError(
                    "a nested query supports no key_padding_mask, attn_mask or need_weights"
                )
            return self._mix_nested_tokens(query, causal), None

        batched_shape = ("B", "N", self.dim) if self.batch_first else ("N", "B", self.dim)
        check_shape("query", query, batched_shape, ("N", self.dim))
        is_batched, batch_axis = query.ndim == 3, 0 if self.batch_first else 1
        x = query.transpose(0, batch_axis) if is_batched else query[None]
        batch_size, length = x.shape[:2]
        mask = None
        if key_padding_mask is not None:
            expected_shape = (batch_size, length) if is_batched else (length,)
            check_shape("key_padding_mask", key_padding_mask, expected_shape)
            mask = to_boolean_mask("key_padding_mask", key_padding_mask, true_is_masked=True)
            mask = mask.reshape(batch_size, length)
        if attn_mask is not None:
            check_shape("attn_mask", attn_mask, (length, length), ("B * heads", length, length))
            is_allowed = to_boolean_mask("attn_mask", attn_mask, true_is_masked=True)
            causal = detect_causal_mask(is_allowed, None, causal)

        y, weights = super().forward(x, mask, causal=causal), None
        if need_weights:
            weights = self.compute_mixing_matrix(x, mask, ALL_ROWS, causal=causal)
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        return y.transpose(0, batch_axis) if is_batched else y[0], weights

    def _mix_nested_tokens(self, x: Any, causal: bool) -> Tensor:
        if x.layout == torch.jagged:
            if x.lengths() is not None:
                raise ValueError("a jagged query must be contiguous: call query.contiguous()")
            y = super().forward(x.values()[None], causal=causal, cu_seqlens=x.offsets())
            return torch.nested.nested_tensor_from_jagged(y[0], x.offsets())
        sequences = x.unbind()
        lengths = [len(sequence) for sequence in sequences]
        cu_seqlens = torch.tensor([0, *accumulate(lengths)])
        y = super().forward(torch.cat(sequences)[None], causal=causal, cu_seqlens=cu_seqlens)
        return torch.nested.as_nested_tensor(list(y[0].split(lengths)))


def _check_self_attention(query: Tensor, key: Tensor, value: Tensor) -> None:
    """Hooks and wrappers can pass equal tensors that are not the same object."""
    for name, tensor in (("key", key), ("value", value)):
        if tensor is not query:
            check_shape(name, tensor, tuple(query.shape))
            check_all(
                tensor.isclose(query, rtol=0, atol=0, equal_nan=True),
                f"{name} must equal query: log-ratio attention is self-attention only",
            )
