"""One optimization step and its loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lookthem.training.backbone.optimizer import BackboneOptimizer
from lookthem.training.optimizer import ScheduledOptimizers
from lookthem.training.precision import enable_autocast
from lookthem.utils.distributed import World

Optimizers = ScheduledOptimizers | BackboneOptimizer


def compute_adjusted_loss(
    logits: Tensor, labels: Tensor, prior: Tensor, smoothing: float
) -> Tensor:
    """Summed cross-entropy with logit adjustment, whose minimum treats classes as equally likely.

    Adding the log of each class's frequency, `prior`, to the logits lets that term account for the
    imbalance, so the model's own logits don't. Smoothing goes towards the prior as well: a uniform
    target would make a rare class look likelier than a common one in every image. With balanced
    classes this is ordinary cross-entropy with label smoothing.
    """
    log_p = F.log_softmax(logits.float() + prior.log(), dim=1)
    one_hot = labels[:, None] == torch.arange(len(prior), device=labels.device)
    return -(log_p * ((1 - smoothing) * one_hot + smoothing * prior)).sum()


class TrainingStep:
    """Train on this process's shard of one batch, without synchronizing with the device."""

    def __init__(
        self, optimizers: Optimizers, prior: Tensor, precision: torch.dtype, world: World
    ) -> None:
        self.model, self.recipe, self.optimizers = optimizers.model, optimizers.recipe, optimizers
        self.prior, self.precision, self.world = prior.to(world.device), precision, world
        self.parameters = list(self.model.parameters())
        self.scaler = torch.GradScaler(world.device.type, enabled=precision == torch.float16)
        # Summed loss, summed accuracy and batch count since the epoch began, over all processes.
        self.totals = torch.zeros(3, device=world.device)
        self.image_losses = torch.zeros(0)  # Of the latest batch. A graph replay overwrites them.

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        self.model.zero_grad()
        with enable_autocast(self.world.device, self.precision):
            logits = self.model(images)
        smoothing, batch_size = self.recipe.label_smoothing, self.recipe.batch_size
        loss = compute_adjusted_loss(logits, labels, self.prior, smoothing) / batch_size
        self.scaler.scale(loss).backward()
        # Plain cross-entropy is reported, so that it can be compared with the validation loss.
        self.image_losses = -logits.detach().float().log_softmax(1).gather(1, labels[:, None])[:, 0]
        is_correct = logits.argmax(1) == labels
        metrics = torch.stack([self.image_losses.sum(), is_correct.sum()]) / batch_size
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        if self.world.size > 1:
            self._all_reduce([metrics, *gradients])
        if self.scaler.is_enabled():
            self._unscale_gradients(gradients)
        self.optimizers.step()
        self.totals[:2] += metrics
        self.totals[2] += 1

    def _all_reduce(self, tensors: list[Tensor]) -> None:
        # One bucket in a fixed order. DistributedDataParallel rebuilds its buckets after its
        # first step, which changes the rounding, so a resumed run would drift.
        total = self.world.sum(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, total.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    def _unscale_gradients(self, gradients: list[Tensor]) -> None:
        # `scaler.step` synchronizes to skip a step that overflowed. Zeroing its gradients doesn't.
        for optimizer in self.optimizers.members:
            self.scaler.unscale_(optimizer)
        has_overflow = ~nn.utils.get_total_norm(gradients).isfinite()
        for gradient in gradients:
            gradient.masked_fill_(has_overflow, 0)
        self.scaler.update()
