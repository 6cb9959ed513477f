"""A residual block that stacks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from lookthem.layers.activations import Activation, build_activation
from lookthem.layers.attention import LookThemAttention
from lookthem.ops.checks import check_tokens
from lookthem.ops.masking import zero_padding


class LookThemBlock(nn.Module):
    """A pre-norm residual block over [B, N, dim] tokens: a token mixer, then a per-token MLP.

    Args:
        dim: Channels per token.
        num_heads: Heads of the default mixer.
        mlp_ratio: The MLP's width, as a multiple of `dim`.
        activation: The activation of the MLP and of the default mixer.
        mixer: A module called as `mixer(x, mask, causal=causal, **options)`, such as a
            `LogRatioAttention`, in place of `LookThemAttention`.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        mlp_ratio: float = 4,
        activation: Activation = "relu",
        mixer: nn.Module | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        if mixer is None:
            mixer = LookThemAttention(dim, num_heads, activation=activation, **factory)
        self.dim = dim
        self.mixer_norm = nn.LayerNorm(dim, **factory)
        self.mixer = mixer
        self.mlp_norm = nn.LayerNorm(dim, **factory)
        self.expand = nn.Linear(dim, round(dim * mlp_ratio), **factory)
        self.activation = build_activation(activation, **factory)
        self.contract = nn.Linear(self.expand.out_features, dim, **factory)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, causal: bool | None = None, **options: Any
    ) -> Tensor:
        """`mask` and `causal` are as for the mixer, which also gets `options`.

        `causal` defaults to the mixer's attribute of that name, or to False if it has none.
        """
        if causal is None:
            causal = getattr(self.mixer, "causal", False) is True
        check_tokens(x, mask, ("B", "N", self.dim))
        x = zero_padding(x, mask)
        x = x + self.mixer(self.mixer_norm(x), mask, causal=causal, **options)
        x = x + self.contract(self.activation(self.expand(self.mlp_norm(x))))
        return zero_padding(x, mask)
