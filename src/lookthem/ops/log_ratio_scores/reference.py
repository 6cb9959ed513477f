"""The definition of `LogRatioAttention`'s coefficients.

`x` is [B, N, dim], `weight` [4 H, dim], `bias` [4 H], and `log_rate` and `shift` are [H], in any
dtypes. The result is [B, N, 4, H] in the compute dtype: log_a, log_d, weight and step.
"""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

from lookthem.ops.log_ratio.reference import SCORE_LIMIT
from lookthem.ops.precision import compute_linear

Position = Literal["sequence", "grid", "none"]
POSITIONS: tuple[Position, ...] = get_args(Position)

SCORE_GAIN = 0.5
STEP_OFFSET = 0.54  # its softplus is 1


def activate_scores(scores: Tensor, log_rate: Tensor, shift: Tensor, position: Position) -> Tensor:
    """The coefficients, from the [B, N, 4 H] output of the score projection."""
    key, query, weight, step = scores.unflatten(2, (4, len(shift))).unbind(2)
    key = SCORE_GAIN * key
    query = key + query + shift.to(scores.dtype)
    log_a, log_d = (SCORE_LIMIT * torch.tanh(score / SCORE_LIMIT) for score in (key, query))
    if position == "sequence":
        step = F.softplus(step + STEP_OFFSET)
    else:
        step = torch.full_like(step, float(position == "grid"))
    return torch.stack([log_a, log_d, F.softplus(weight), log_rate.to(step.dtype).exp() * step], 2)


def compute_coefficients(
    x: Tensor, weight: Tensor, bias: Tensor, log_rate: Tensor, shift: Tensor, position: Position
) -> Tensor:
    return activate_scores(compute_linear(x, weight, bias), log_rate, shift, position)
