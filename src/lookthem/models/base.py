"""The model card's five-token base model."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from lookthem.layers.mixer import RatioMixer
from lookthem.ops.precision import call_in_full_precision
from lookthem.ops.token_mlps import compute_token_coefficients
from lookthem.ops.torch_internals import is_unhooked_module

TOKEN_COUNT = HIDDEN_DIM = 5


def _is_plain_linear(module: Any) -> bool:
    return is_unhooked_module(module, nn.Linear) and module.bias is not None


def _is_plain_mlp(mlp: Any) -> bool:
    if not is_unhooked_module(mlp, nn.Sequential) or len(mlp) != 3:
        return False
    return is_unhooked_module(mlp[1], nn.ReLU) and all(map(_is_plain_linear, (mlp[0], mlp[2])))


def _stack_weights(copies: Iterable[nn.Module]) -> list[Tensor]:
    """The weights, as [N, inputs, outputs], and biases of each linear map of identical modules."""
    stacks = []
    for modules in zip(*(copy.modules() for copy in copies), strict=True):
        if isinstance(modules[0], nn.Linear):
            stacks.append(torch.stack([module.weight.T for module in modules]))
            stacks.append(torch.stack([module.bias for module in modules]))
    return stacks


class LookThem(RatioMixer):
    """Five scalar tokens, [B, 5, 1], through ratio attention and an MLP, to [B, 5].

    The parameters have the names of the card's looped class, so its state dict loads unchanged.
    """

    def __init__(
        self, *, backend: str = "auto", device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(("B", TOKEN_COUNT, 1), "relu", backend)
        linear = partial(nn.Linear, device=device, dtype=dtype)

        def build_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(linear(inputs, hidden), nn.ReLU(), linear(hidden, outputs))

        self.mod1 = nn.ModuleList(build_mlp(1, HIDDEN_DIM, 1) for _ in range(TOKEN_COUNT))
        self.mod2 = nn.ModuleList(build_mlp(1, HIDDEN_DIM, 1) for _ in range(TOKEN_COUNT))
        self.transform = nn.ModuleList(linear(1, 1) for _ in range(TOKEN_COUNT))
        self.mlp = build_mlp(TOKEN_COUNT, 2 * TOKEN_COUNT, TOKEN_COUNT)

    def compute_coefficients(self, x: Tensor) -> Tensor:
        groups = self.mod1, self.mod2, self.transform
        mlps = *self.mod1, *self.mod2
        if all(map(_is_plain_mlp, mlps)) and all(map(_is_plain_linear, self.transform)):
            weights = [stack for group in groups for stack in _stack_weights(group)]
            return compute_token_coefficients(x, weights, self.activation, self.get_platform())
        # Each module is called, so that hooks and adapters apply. A transform must stay affine.
        columns, endpoints = [], torch.arange(2, dtype=x.dtype, device=x.device)[:, None]
        for token, mod1, mod2, transform in zip(x.unbind(1), *groups, strict=True):
            a, d = call_in_full_precision(mod1, token), call_in_full_precision(mod2, token)
            c, w_plus_c = call_in_full_precision(transform, endpoints)
            columns.append(torch.stack(torch.broadcast_tensors(a, d, w_plus_c - c, c), 1))
        return torch.stack(columns, 1)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
        return self.mlp(super().forward(x, mask, causal=causal).squeeze(2))
