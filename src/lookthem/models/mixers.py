"""The baselines of the package's layers, and the construction of a classifier's mixer.

`x` and the result are [B, N, dim]. `mask` is boolean [B, N], and False for padding, which is never
read and whose output is 0. With `causal`, no token reads a later one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from lookthem.layers import LogRatioAttention, LookThemAttention, LookThemLayer
from lookthem.models.architecture import Architecture
from lookthem.ops.checks import check_tokens
from lookthem.ops.masking import zero_padding


class SoftmaxAttention(nn.Module):
    """Multi-head self-attention, computed in whichever of PyTorch's two ways is faster."""

    def __init__(
        self, dim: int, num_heads: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.dim, self.num_heads = dim, num_heads
        self.qkv = nn.Linear(dim, 3 * dim, device=device, dtype=dtype)
        self.out_proj = nn.Linear(dim, dim, device=device, dtype=dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
        check_tokens(x, mask, ("B", "N", self.dim))
        qkv = self.qkv(zero_padding(x, mask))
        q, k, v = qkv.unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        if mask is not None:
            allowed = mask[:, None, None, :]
            if causal:
                allowed = allowed.expand(-1, -1, x.shape[1], -1).tril()
            mixed = F.scaled_dot_product_attention(q, k, v, allowed)
        elif x.is_cpu and x.shape[1] <= 256 and not causal:  # Up to 7 times faster than fused.
            mixed = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return zero_padding(self.out_proj(mixed.transpose(1, 2).flatten(2)), mask)


class MeanPooling(nn.Module):
    """Every token gets a projection of the mean token."""

    def __init__(
        self, dim: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.out_proj = nn.Linear(dim, dim, device=device, dtype=dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
        check_tokens(x, mask, ("B", "N", self.out_proj.in_features))
        if mask is None and not causal:
            return self.out_proj(x.mean(1, keepdim=True)).expand_as(x)
        weights = zero_padding(torch.ones_like(x[..., :1], dtype=torch.float32), mask)
        totals, counts = (zero_padding(x, mask) * weights).cumsum(1), weights.cumsum(1)
        means = (totals / counts.clamp(min=1)).to(x.dtype)
        return zero_padding(self.out_proj(means if causal else means[:, -1:]).expand_as(x), mask)


class DepthwiseConvolution(nn.Module):
    """A depthwise 3x3 convolution over a grid of tokens in row-major order, then a projection."""

    def __init__(
        self, dim: int, *, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"bias": False, "device": device, "dtype": dtype}
        self.conv = nn.Conv2d(dim, dim, 3, padding=1, groups=dim, **factory)
        self.out_proj = nn.Linear(dim, dim, **factory)

    def forward(self, x: Tensor, *, grid_size: tuple[int, int]) -> Tensor:
        mixed = self.conv(x.unflatten(1, grid_size).permute(0, 3, 1, 2))
        return self.out_proj(mixed.permute(0, 2, 3, 1).flatten(1, 2))


# The mixers that are called with `grid_size`.
GRID_MIXERS = (LogRatioAttention, DepthwiseConvolution)


def get_output_parameters(mixer: Any) -> list[Tensor]:
    """The parameters that make `mixer`'s output 0 when they are. `LookThemLayer` has none."""
    return [] if isinstance(mixer, LookThemLayer) else list(mixer.out_proj.parameters())


def build_mixer(architecture: Architecture, token_count: int, **factory: Any) -> nn.Module | None:
    width, heads = architecture.width, architecture.heads
    match architecture.mixer:
        case "lookthem" if architecture.per_token_weights:
            return LookThemLayer(token_count, width, 16, **factory)
        case "lookthem":
            return LookThemAttention(width, heads, **factory)
        case "log-ratio":
            return LogRatioAttention(width, heads, position="grid", **factory)
        case "conv":
            return DepthwiseConvolution(width, **factory)
        case "softmax":
            return SoftmaxAttention(width, heads, **factory)
        case "mean":
            return MeanPooling(width, **factory)
        case "none":
            return None
