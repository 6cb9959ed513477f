"""The model card's layer, in which every position has weights of its own."""

import torch
from torch import Tensor, nn
from torch.types import Device

from lookthem.layers.activations import Activation
from lookthem.layers.mixer import RatioMixer
from lookthem.ops.checks import check_positive
from lookthem.ops.token_mlps import compute_token_coefficients


class LookThemLayer(RatioMixer):
    """Ratio attention over [B, num_tokens, in_features], with one head and no residual connection.

    Each position has two MLPs, `mod1` for a and `mod2` for d, and its own w (`trans_w`) and
    c (`trans_b`). The parameters have the model card's names and shapes, so its weights load.

    Args:
        num_tokens: The length of every input.
        in_features: Channels per token.
        hidden_dim: The MLPs' width.
        activation: The MLPs' activation, by name or as a function.
        backend: As for `ratio_attention`.
    """

    def __init__(
        self,
        num_tokens: int,
        in_features: int,
        hidden_dim: int,
        *,
        activation: Activation = "relu",
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            ("B", num_tokens, in_features), activation, backend, device=device, dtype=dtype
        )
        check_positive(num_tokens=num_tokens, in_features=in_features, hidden_dim=hidden_dim)
        self.num_tokens, self.in_features, self.hidden_dim = num_tokens, in_features, hidden_dim

        def allocate_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_tokens, *shape, device=device, dtype=dtype))

        self.mod1_w1, self.mod1_b1 = (
            allocate_parameter(in_features, hidden_dim),
            allocate_parameter(hidden_dim),
        )
        self.mod1_w2, self.mod1_b2 = allocate_parameter(hidden_dim, 1), allocate_parameter(1)
        self.mod2_w1, self.mod2_b1 = (
            allocate_parameter(in_features, hidden_dim),
            allocate_parameter(hidden_dim),
        )
        self.mod2_w2, self.mod2_b2 = allocate_parameter(hidden_dim, 1), allocate_parameter(1)
        self.trans_w, self.trans_b = allocate_parameter(1, 1), allocate_parameter(1)
        self.reset_parameters()

    def _get_mlps(self) -> tuple[tuple[Tensor, ...], ...]:
        return (
            (self.mod1_w1, self.mod1_b1, self.mod1_w2, self.mod1_b2),
            (self.mod2_w1, self.mod2_b1, self.mod2_w2, self.mod2_b2),
        )

    def reset_parameters(self) -> None:
        """Start each map as `nn.Linear` would. Zero biases would make d 0 for a blank token."""
        fan_ins = (self.in_features, self.in_features, self.hidden_dim, self.hidden_dim)
        for mlp in self._get_mlps():
            for parameter, fan_in in zip(mlp, fan_ins, strict=True):
                nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)
        nn.init.uniform_(self.trans_w, -1, 1)
        nn.init.zeros_(self.trans_b)

    def compute_coefficients(self, x: Tensor) -> Tensor:
        mod1, mod2 = self._get_mlps()
        weights = *mod1, *mod2, self.trans_w, self.trans_b
        return compute_token_coefficients(x, weights, self.activation, self.get_platform())

    def extra_repr(self) -> str:
        return f"{self.num_tokens}, {self.in_features}, {self.hidden_dim}, backend={self.backend!r}"
