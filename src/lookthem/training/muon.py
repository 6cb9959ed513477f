"""The Muon optimizer, from Jordan et al. (2024).

Unlike `torch.optim.Muon`, it takes convolution kernels, and batches weights of one shape.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum, with matrix products in `dtype`.

    A group with a `whitening` matrix descends as if its layer's inputs were multiplied by it.
    With a tensor as `lr`, a step can be captured in a CUDA graph.
    """

    def __init__(
        self, params: Any, lr: Any, momentum: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "dtype": dtype}
        super().__init__(params, defaults | {"whitening": None})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            self.state[weight]["momentum_buffer"] = weight.new_zeros(weight.flatten(1).shape)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weights in group_by_shape(p for p in group["params"] if p.grad is not None):
                self._update_weights(weights, group)
        return loss

    def _update_weights(self, weights: list[Any], group: dict[str, Any]) -> None:
        lr, momentum, whitening = group["lr"], group["momentum"], group["whitening"]
        if whitening is None:  # One row per output, which is a view of a channels-last kernel.
            gradients = [p.grad.movedim(1, -1).flatten(1) for p in weights]
        else:
            gradients = [p.grad.flatten(1) @ whitening for p in weights]
        buffers = [self.state[p]["momentum_buffer"] for p in weights]
        torch._foreach_lerp_(buffers, gradients, 1 - momentum)
        updates = torch.stack(torch._foreach_lerp(gradients, buffers, momentum))
        _, rows, columns = updates.shape
        updates = orthogonalize(updates, group["dtype"]) * (lr * max(1, rows / columns) ** 0.5)
        if whitening is None:
            updates = updates.contiguous().view(-1, *weights[0].movedim(1, -1).shape).movedim(-1, 2)
        else:
            updates = (updates @ whitening).view(-1, *weights[0].shape)
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(weights, updates.unbind())


def group_by_shape(weights: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for weight in weights:
        groups[weight.shape].append(weight)
    return list(groups.values())


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of `matrices` [G, m, n] close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(4):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
