"""Ratio attention in few standard operators, for graphs that run outside PyTorch.

Such a runtime fuses little, so each [N, N] step costs a pass over memory. Without a mask or
causality this form has two: one product and one tanh, which both sums share.
"""

import torch
from torch import Tensor

from lookthem.ops.ratio import reference

_SATURATING = 1e30  # Stands for 1 / 0, where tanh(a / d) is the sign of a.


def mix_tokens(x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if mask is not None or causal:
        return reference.mix_tokens(x, coefficients, mask, causal)
    # Tokens go last: broadcasting is slow along an axis as short as a head's channels.
    values = x.flatten(2).mT.unflatten(1, x.shape[2:]).to(coefficients.dtype)  # [B, H, D, N]
    a, d, w, c = coefficients.flatten(2).mT.unflatten(1, (-1, 1)).chunk(4, dim=1)  # [B, H, 1, N]
    r = (d + reference.EPSILON).reciprocal().clamp(-_SATURATING, _SATURATING)
    scale = 1 / (2 * torch.sym_max(x.shape[1] - 1, 1))
    w, c = w * scale, c * scale
    gate_sums, mixed = [], []
    # One head's pairs stay in the cache between their two uses.
    for a_h, r_h, w_h, v_h in zip(*(t.split(1, dim=1) for t in (a, r, w, w * values)), strict=True):
        pairs = torch.tanh(a_h.mT * r_h)
        gate_sums.append(w_h @ pairs.mT)
        mixed.append(v_h @ pairs)
    # Both sums run over every j, so what j = i adds to each is subtracted.
    gate = torch.cat(gate_sums, 1) + c.sum(3, keepdim=True) - 2 * (w * torch.tanh(a * r) + c)
    y = gate * values + torch.cat(mixed, 1) + values @ c.mT
    return y.flatten(1, 2).mT.unflatten(2, x.shape[2:]).to(x.dtype)
