"""The baseline: the layer computed the model card's way, through [B, N, N, D] tensors."""

import torch
from torch import Tensor

from lookthem import LookThemLayer


def card_forward(layer: LookThemLayer, x: Tensor) -> Tensor:
    def compute_scalar(prefix: str) -> Tensor:
        w1, b1, w2, b2 = (getattr(layer, f"{prefix}_{name}") for name in ("w1", "b1", "w2", "b2"))
        hidden = (torch.einsum("bnd,ndh->bnh", x, w1) + b1).relu()
        return torch.einsum("bnh,nho->bno", hidden, w2) + b2

    def compute_weights(ratios: Tensor) -> Tensor:
        return torch.einsum("bijo,jop->bijp", ratios.tanh(), layer.trans_w) + layer.trans_b

    length = x.shape[1]
    a, d = compute_scalar("mod1"), compute_scalar("mod2") + 1e-7
    gates, weights = (
        compute_weights(a[:, :, None] / d[:, None]),
        compute_weights(a[:, None] / d[:, :, None]),
    )
    pairs = (gates * x[:, :, None] + weights * x[:, None]) / 2
    others = 1 - torch.eye(length, device=x.device)[..., None]
    return (pairs * others).sum(2) / (length - 1)
