"""The coefficients of the card's layer, in which each position has two MLPs of its own.

The arguments are [B, N, D] tokens and `LookThemLayer`'s ten parameters, all in the compute dtype:
w1, b1, w2 and b2 for a, the same for d, then w and c. The result is [B, N, 4, 1].
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from lookthem.ops.dispatch import NUMBA, TRITON, Backend, Platform
from lookthem.ops.operator import Operator
from lookthem.ops.precision import call_in_full_precision, get_compute_dtype
from lookthem.ops.torch_internals import is_unhooked_module

Function = Callable[[Tensor], Tensor]


def compute_reference(x: Tensor, *weights: Tensor, activation: Function = torch.relu) -> Tensor:
    columns = []
    for w1, b1, w2, b2 in (weights[:4], weights[4:8]):
        hidden = torch.baddbmm(b1.unsqueeze(1), x.transpose(0, 1), w1)
        columns.append((call_in_full_precision(activation, hidden) * w2.mT).sum(2).T + b2.T)
    columns += [constant.flatten().expand_as(columns[0]) for constant in weights[8:]]
    return torch.stack(columns, dim=2).unsqueeze(3)


def _is_launch_bound(x: Tensor, w1: Tensor, *_: Tensor) -> bool:
    """On a GPU fusing saves launches, which stop mattering once the matrices are large."""
    return w1.shape[2] <= 64 and x.shape[0] * max(x.shape[2], 32) <= 1 << 16


TOKEN_MLPS = Operator(
    compute_reference,
    [
        Backend("numba", "lookthem.ops.token_mlps.cpu", NUMBA),
        Backend("triton", "lookthem.ops.token_mlps.triton", TRITON, _is_launch_bound),
    ],
)


def compute_token_coefficients(
    x: Tensor, weights: Sequence[Tensor], activation: Function, request: str | Platform
) -> Tensor:
    arguments = [tensor.to(get_compute_dtype(x)) for tensor in (x, *weights)]
    if is_unhooked_module(activation, nn.ReLU):
        return TOKEN_MLPS(request, *arguments)
    return compute_reference(*arguments, activation=activation)
