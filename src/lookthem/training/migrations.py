"""Converts the state of an unfinished format 1 run, which lookthem 0.2.0 saved."""

from torch import Tensor

from lookthem.models.classifier import ImageClassifier
from lookthem.training.muon import group_by_shape


def migrate_optimizer_state(saved: dict[str, Tensor], model: ImageClassifier) -> dict[str, Tensor]:
    """Split format 1's concatenated Adam moments and stacked Muon momenta by parameter."""
    if "optimizer.mean" not in saved:
        return saved
    tensors = {name: tensor for name, tensor in saved.items() if name != "optimizer.rate"}
    names: dict[Tensor, str] = {p: f"optimizer.{name}" for name, p in model.named_parameters()}
    patch_embedding, matrices, others = model.group_parameters()
    for index, group in enumerate([[patch_embedding.weight], *group_by_shape(matrices)]):
        for p, momentum in zip(group, tensors.pop(f"optimizer.momentum.{index}"), strict=True):
            tensors[f"{names[p]}.momentum_buffer"] = momentum
    for old_key, key in (("optimizer.mean", "exp_avg"), ("optimizer.square", "exp_avg_sq")):
        parts = tensors.pop(old_key).split([p.numel() for p in others])
        for p, part in zip(others, parts, strict=True):
            tensors[f"{names[p]}.{key}"] = part.view(p.shape)
    step_count = tensors.pop("optimizer.steps")
    return tensors | {f"{names[p]}.step": step_count for p in others}
