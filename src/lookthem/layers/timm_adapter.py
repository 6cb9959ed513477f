"""Log-ratio attention with the call signature of the attention in timm's ViTs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lookthem.layers.log_ratio import LogRatioAttention
from lookthem.layers.patch_grid import PatchGrid
from lookthem.layers.softmax_masks import check_all, detect_causal_mask, to_boolean_mask
from lookthem.ops.checks import check_shape
from lookthem.ops.log_ratio import reference
from lookthem.ops.masking import zero_padding
from lookthem.ops.precision import disable_autocast


class TimmSelfAttention(LogRatioAttention):
    """The `attn` of a ViT block.

    The first `prefix_count` tokens (class, distillation and register tokens) have no position.
    They attend to every patch, and every patch attends to them, by content alone.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        prefix_count: int,
        grid: PatchGrid | None,
        proj_drop: nn.Module,
        **options: Any,
    ) -> None:
        super().__init__(dim, num_heads, **options)
        self.class_token_count = prefix_count
        self.prefix_count = 0 if self.position == "none" else prefix_count
        self.grid, self.proj_drop = grid, proj_drop

    @property
    def proj(self) -> nn.Linear:
        """timm's name for the output projection, which its `init_weights` rescales."""
        return self.out_proj

    def forward(  # type: ignore[override]
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """A boolean `attn_mask` is True where attention is allowed."""
        mask, causal = None, self.causal or bool(is_causal)
        if attn_mask is not None:
            check_shape("x", x, self.input_shape)
            mask, has_causal_pattern = _parse_attention_mask(attn_mask, x, self.class_token_count)
            causal = causal or has_causal_pattern
        if causal:  # Every token is then part of one sequence, in row-major order.
            return self.proj_drop(super().forward(x, mask, causal=True))

        values, coefficients = self.prepare_operands(x, mask)
        patch_values = values[:, self.prefix_count :]
        y = self.operator(self.backend, patch_values, *self._get_patch_options(coefficients, mask))
        if self.prefix_count:
            with disable_autocast(x):
                rows, columns = self._compute_prefix_weights(coefficients, mask)
            heads = values.transpose(1, 2)
            prefix_y = rows.to(y.dtype) @ heads[:, :, self.prefix_count :]
            from_prefix = columns.to(y.dtype) @ heads[:, :, : self.prefix_count]
            y = torch.cat([prefix_y.transpose(1, 2), y + from_prefix.transpose(1, 2)], 1)
        return self.proj_drop(self.out_proj(y.flatten(2)).to(x.dtype))

    def compute_mixing_matrix(  # type: ignore[override]
        self, x: Tensor, mask: Tensor | None, rows: slice, *, causal: bool | None
    ) -> Tensor:
        if self.causal or causal:
            return super().compute_mixing_matrix(x, mask, rows, causal=causal)
        coefficients = self.prepare_operands(x, mask)[1]
        patch_matrix = reference.compute_mixing_matrix(*self._get_patch_options(coefficients, mask))
        prefix_rows, prefix_columns = self._compute_prefix_weights(coefficients, mask)
        prefix_rows = F.pad(prefix_rows, (self.prefix_count, 0))
        return torch.cat([prefix_rows, torch.cat([prefix_columns, patch_matrix], 3)], 2)[:, :, rows]

    def _get_patch_options(self, coefficients: Tensor, mask: Tensor | None) -> tuple[Any, ...]:
        """The operator's arguments after `x`, for the patches alone."""
        coefficients = coefficients[:, self.prefix_count :]
        mask = None if mask is None else mask[:, self.prefix_count :]
        grid_width = 0 if self.grid is None else self.grid.get_size(coefficients.shape[1])[1]
        return coefficients, mask, None, False, grid_width

    def _compute_prefix_weights(
        self, coefficients: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The [B, H, prefix, patches] and [B, H, patches, prefix] blocks of the mixing matrix."""
        log_a, log_d, weight, _ = zero_padding(coefficients, mask).permute(2, 0, 3, 1)

        def compute_block(queries: slice, keys: slice) -> Tensor:
            z = log_a[:, :, None, keys] - log_d[:, :, queries, None]
            scores = reference.compute_similarity(z) * weight[:, :, None, keys]
            block = scores / (scores.sum(3, keepdim=True) + reference.DENOMINATOR_OFFSET)
            return block if mask is None else block * mask[:, None, queries, None]

        prefix, patches = slice(self.prefix_count), slice(self.prefix_count, None)
        return compute_block(prefix, patches), compute_block(patches, prefix)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, prefix_count={self.prefix_count}"


class TimmRopeSelfAttention(TimmSelfAttention):
    """For the attention classes whose second argument is a rotary embedding, which is unused."""

    def forward(  # type: ignore[override]
        self, x: Tensor, rope: Any = None, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        return super().forward(x, attn_mask, is_causal)


def _parse_attention_mask(attn_mask: Tensor, x: Tensor, prefix_count: int) -> tuple[Tensor, bool]:
    """The [B, N] padding mask and the causal flag. A token that none attends to is padding."""
    if not isinstance(attn_mask, Tensor):
        raise ValueError(
            f"attn_mask must be a tensor, got {type(attn_mask).__name__}: call the model's "
            'set_attn_backend("sdpa")'
        )
    batch_size, length = x.shape[:2]
    shape = (1,) * (4 - attn_mask.ndim) + tuple(attn_mask.shape)
    if len(shape) != 4 or not (
        shape[0] in (1, batch_size) and shape[2] in (1, length) and shape[3] == length
    ):
        raise ValueError(
            f"attn_mask must broadcast to [{batch_size}, heads, {length}, {length}], "
            f"got {list(attn_mask.shape)}"
        )
    is_allowed = to_boolean_mask("attn_mask", attn_mask, true_is_masked=False).reshape(shape)
    mask = is_allowed.any(2).any(1)
    if prefix_count:
        check_all(
            mask[:, :prefix_count] | ~is_allowed[:, :, :prefix_count].any(3).any(1),
            "attn_mask must not hide a class or register token that attends to others: "
            "log-ratio attention would treat it as padding, whose output is 0",
        )
    if shape[1:3] == (1, 1):  # One row for all queries, so no N x N comparison is needed.
        return mask.expand(batch_size, -1), False
    return mask.expand(batch_size, -1), detect_causal_mask(is_allowed, mask, is_causal=False)
