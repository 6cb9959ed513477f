"""The activations that a layer or a saved model can name."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

Activation = str | Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


def build_activation(activation: Activation, **factory: Any) -> Callable[[Tensor], Tensor]:
    """A layer's own instance of `activation`. `factory` holds its device and dtype."""
    if callable(activation):
        function = activation() if isinstance(activation, type) else activation
        return (
            copy.deepcopy(function).to(**factory) if isinstance(function, nn.Module) else function
        )
    if activation not in ACTIVATIONS:
        names = ", ".join(ACTIVATIONS)
        raise ValueError(f"activation must be a function or one of {names}, got {activation!r}")
    return ACTIVATIONS[activation]()
