"""AdamW for a backbone's trainable layers, on a linear schedule."""

import torch
from torch import Tensor, nn

from lookthem.training.optimizer import compute_rate_factor, initialize_adam_state
from lookthem.training.recipes import Recipe


class BackboneOptimizer:
    """The counterpart of `ScheduledOptimizers` for `model`, which ends in the layer `head`."""

    def __init__(self, model: nn.Module, head: nn.Module, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        in_head = set(head.parameters())
        layers = [p for p in model.parameters() if p not in in_head]
        groups: list[dict] = [
            {"params": [p for p in layers if p.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in layers if p.ndim <= 1]},
            {"params": list(head.parameters())},
        ]
        betas = recipe.momentum, 0.99
        self.adam = torch.optim.AdamW(groups, betas=betas, weight_decay=0, fused=True)
        self.members: tuple[torch.optim.Optimizer, ...] = (self.adam,)
        initialize_adam_state(self.adam)

    def set_progress(self, progress: float) -> None:
        recipe, factor = self.recipe, compute_rate_factor(progress, self.recipe.warmup)
        peaks = recipe.learning_rate, recipe.learning_rate, recipe.adam_rate
        for group, peak in zip(self.adam.param_groups, peaks, strict=True):
            group["lr"] = factor * peak

    def step(self) -> None:
        self.adam.step()

    def get_state_tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, parameter in self.model.named_parameters()
            for key, tensor in self.adam.state[parameter].items()
        }
