"""A replacement for self-attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from lookthem.layers.activations import Activation
from lookthem.layers.mixer import RatioMixer
from lookthem.layers.parameters import assign_parameter
from lookthem.ops.checks import check_heads, check_positive
from lookthem.ops.precision import call_in_full_precision, cast_like_autocast
from lookthem.ops.shared_mlp import SHARED_MLP
from lookthem.ops.torch_internals import is_unhooked_module


class LookThemAttention(RatioMixer):
    """Multi-head ratio attention over [B, N, dim] tokens, for any length N.

    One small MLP reads each token and gives its a, d, w and c for every head. Each head mixes its
    own slice of the channels, and a linear map joins the heads. There are no queries, keys or
    values. Use it in a residual branch, as `LookThemBlock` does: its output starts small.

    Args:
        dim: Channels per token, a multiple of `num_heads`.
        num_heads: How many heads.
        hidden_dim: The MLP's width.
        activation: The MLP's activation, by name or as a function.
        backend: As for `ratio_attention`.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        hidden_dim: int = 32,
        activation: Activation = "relu",
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(("B", "N", dim), activation, backend, **factory)
        check_heads(dim, num_heads)
        check_positive(hidden_dim=hidden_dim)
        self.dim, self.num_heads = dim, num_heads
        self.hidden = nn.Linear(dim, hidden_dim, **factory)
        self.to_coefficients = nn.Linear(hidden_dim, 4 * num_heads, **factory)
        # Without a bias, padding and tokens that attend to nothing still come out as 0.
        self.out_proj = nn.Linear(dim, dim, bias=False, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for linear in (self.hidden, self.to_coefficients, self.out_proj):
            linear.reset_parameters()
        bias, heads = self.to_coefficients.bias, self.num_heads
        w = torch.empty(heads, device=bias.device, dtype=bias.dtype).uniform_(-1, 1)
        assign_parameter(bias, w, slice(2 * heads, 3 * heads))

    def compute_coefficients(self, x: Tensor) -> Tensor:
        first, second = self.hidden, self.to_coefficients
        mlp = first, self.activation, second
        if all(map(is_unhooked_module, mlp, (nn.Linear, nn.ReLU, nn.Linear))) and not (
            first.bias is None or second.bias is None
        ):
            weights = first.weight, first.bias, second.weight, second.bias
            x = SHARED_MLP(self.get_platform(), x.flatten(0, 1), *weights).unflatten(0, x.shape[:2])
        else:
            for function in mlp:
                x = call_in_full_precision(function, x)
        return x.unflatten(2, (4, self.num_heads))

    def cast_values(self, x: Tensor) -> Tensor:
        return cast_like_autocast(x)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
        """Mix [B, N, dim] tokens. `mask` and `causal` are as for `ratio_attention`."""
        return self.out_proj(super().forward(x, mask, causal=causal)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, num_heads={self.num_heads}, backend={self.backend!r}"
