"""Muon for the hidden matrices and Adam for the other parameters, on a linear schedule."""

import torch
from torch import Tensor

from lookthem.models.classifier import ImageClassifier
from lookthem.models.whitening import compute_whitening_matrix
from lookthem.training.muon import Muon
from lookthem.training.recipes import Recipe


def compute_rate_factor(progress: float, warmup: float) -> float:
    """The learning rate's factor when the fraction `progress` of the run is done."""
    warmup_factor = min(1.0, 0.1 + 0.9 * progress / warmup) if warmup else 1.0
    return warmup_factor * (1 - progress)


def initialize_adam_state(adam: torch.optim.Adam) -> None:
    """Adam would create its state in the first step, and a resume needs it before."""
    for group in adam.param_groups:
        for p in group["params"]:
            moments = {name: torch.zeros_like(p) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[p] = moments | {"step": p.new_zeros(())}


class ScheduledOptimizers:
    """The optimizers of `model`. Their rates and state are tensors that are updated in place.

    Args:
        images: Normalised training images on the model's device, to whiten the patches with.
        dtype: The precision of Muon's matrix products.
    """

    def __init__(
        self, model: ImageClassifier, recipe: Recipe, images: Tensor, dtype: torch.dtype
    ) -> None:
        self.model, self.recipe = model, recipe
        self.patch_embedding, matrices, others = model.group_parameters()
        kernel = self.patch_embedding.weight
        self.whitening = compute_whitening_matrix(images, kernel.shape[-1])
        self.rates = embedding_rate, muon_rate, adam_rate = [kernel.new_zeros(()) for _ in range(3)]
        groups = [{"params": [kernel], "lr": embedding_rate, "whitening": self.whitening}]
        groups.append({"params": matrices})
        self.muon = Muon(groups, muon_rate, recipe.momentum, recipe.weight_decay, dtype)
        self.adam = torch.optim.Adam(others, adam_rate, (0.9, 0.99), eps=1e-10, fused=True)
        self.members: tuple[torch.optim.Optimizer, ...] = self.muon, self.adam
        initialize_adam_state(self.adam)
        self.set_progress(0.0)

    def set_progress(self, progress: float) -> None:
        """Set the learning rates for the next step, from the fraction of the run that is done."""
        recipe, factor = self.recipe, compute_rate_factor(progress, self.recipe.warmup)
        share = max(0, 1 - progress / recipe.freeze) / (1 - progress) if recipe.freeze else 1
        peaks = share * recipe.learning_rate, recipe.learning_rate, recipe.adam_rate
        for rate, peak in zip(self.rates, peaks, strict=True):
            rate.fill_(factor * peak)
        self.patch_embedding.requires_grad_(share > 0)

    def step(self) -> None:
        # Fused Adam can always be captured, but warns if this flag is set outside a capture.
        is_capturing = self.whitening.is_cuda and torch.cuda.is_current_stream_capturing()
        self.adam.param_groups[0]["capturable"] = is_capturing
        self.muon.step()
        self.adam.step()

    def get_state_tensors(self) -> dict[str, Tensor]:
        state = self.muon.state | self.adam.state
        return {"whitening": self.whitening} | {
            f"{name}.{key}": tensor
            for name, parameter in self.model.named_parameters()
            for key, tensor in state[parameter].items()
        }
