"""What the attention layers share: each computes four scalars per token, then calls an operator."""

from typing import Any

from torch import Tensor, nn

from lookthem.layers.activations import Activation, build_activation
from lookthem.ops.attention_operator import AttentionOperator
from lookthem.ops.checks import Shape, check_device, check_tokens
from lookthem.ops.dispatch import Platform
from lookthem.ops.masking import ALL_ROWS, zero_padding
from lookthem.ops.precision import disable_autocast
from lookthem.ops.ratio import reference
from lookthem.ops.ratio.attention import RATIO


class AttentionLayer(nn.Module):
    operator: AttentionOperator
    num_heads = 1

    def __init__(self, input_shape: Shape, backend: str) -> None:
        super().__init__()
        self.operator.check_backend(backend)
        self.input_shape, self.backend = input_shape, backend

    def get_platform(self) -> str | Platform:
        return self.operator.get_platform(self.backend)

    def use_plain_pytorch(self) -> None:
        """Select the backend that needs no kernel, and so has no start-up time."""
        self.backend = self.operator.backends[-1].name

    def compute_coefficients(self, x: Tensor) -> Tensor:
        """Every token's four scalars, as [B, N, 4, heads] in float32 or better."""
        raise NotImplementedError

    def compute_mixing_matrix(
        self, x: Tensor, mask: Tensor | None, rows: slice, **options: Any
    ) -> Tensor:
        """As `mixing_map`."""
        raise NotImplementedError

    def cast_values(self, x: Tensor) -> Tensor:
        """The tokens in the dtype that they are mixed in."""
        return x

    def prepare_operands(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The operator's [B, N, H, D] tokens and their coefficients."""
        check_tokens(x, mask, self.input_shape)
        x = zero_padding(x, mask)  # or NaN would reach the gradients of the coefficients' weights
        # In this order, autograd can add the two gradients of x in place.
        values = self.cast_values(x).unflatten(2, (self.num_heads, x.shape[2] // self.num_heads))
        with disable_autocast(x):
            coefficients = self.compute_coefficients(x)
        check_device("the layer", coefficients, x)
        return values, coefficients


class RatioMixer(AttentionLayer):
    """The layers on the card's operator, which differ only in how they compute a, d, w and c."""

    operator = RATIO

    def __init__(
        self, input_shape: Shape, activation: Activation, backend: str, **factory: Any
    ) -> None:
        super().__init__(input_shape, backend)
        self.activation = build_activation(activation, **factory)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
        """Mix [B, N, D] tokens. `mask` and `causal` are as for `ratio_attention`."""
        return RATIO(self.backend, *self.prepare_operands(x, mask), mask, bool(causal)).flatten(2)

    def compute_mixing_matrix(  # type: ignore[override]
        self, x: Tensor, mask: Tensor | None, rows: slice, *, causal: bool | None
    ) -> Tensor:
        coefficients = self.prepare_operands(x, mask)[1]
        return reference.compute_mixing_matrix(coefficients, mask, bool(causal), rows)


def mixing_map(
    layer: AttentionLayer,
    x: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool | None = None,
    rows: slice = ALL_ROWS,
    **options: Any,
) -> Tensor:
    """How much each token takes from each token, as [B, heads, N, N], or only the given `rows`.

    Entry [b, h, i, j] multiplies head h's channels of token j in the output of token i, before
    any output projection. `mask`, `causal` and `options` are as for the layer's own call.
    """
    if not isinstance(layer, AttentionLayer):
        raise TypeError(
            "layer must be a LogRatioAttention, a LookThemAttention or a LookThemLayer, "
            f"got {type(layer).__name__}"
        )
    return layer.compute_mixing_matrix(x, mask, rows, causal=causal, **options)
