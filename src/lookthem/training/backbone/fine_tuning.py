"""Fine-tuning a backbone's last layers. The frozen layers run once for each view of an image."""

import logging
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lookthem.data import ImageSet
from lookthem.inference.evaluation import summarize_logits
from lookthem.inference.metrics import Evaluation
from lookthem.models.backbone import get_linear_head
from lookthem.training.backbone.features import load_view, select_chunk_size
from lookthem.training.backbone.head import fit_head, sample_by_class
from lookthem.training.backbone.optimizer import BackboneOptimizer
from lookthem.training.backbone.partition import split_model
from lookthem.training.backbone.recipe import BackboneRecipe, is_plateau
from lookthem.training.chunks import map_chunks
from lookthem.training.loop import Trainer
from lookthem.training.precision import enable_autocast
from lookthem.training.state import RunState

logger = logging.getLogger("lookthem")

# For each process. It is a constant so that a run rounds alike when it resumes on another machine.
MAX_CACHE_BYTES = 2 << 30
_MAX_HEAD_IMAGES = 3000


class FineTuningTrainer(Trainer):
    @property
    def recipe(self) -> BackboneRecipe:
        return cast("BackboneRecipe", self.plan.recipe)

    def fit(self, save_state: Callable[[RunState], None]) -> None:
        is_finished = self.progress.step == self.step_count
        self._caches = {} if is_finished or not self.is_cached else self._build_caches()
        if self.progress.step == 0:
            self._initialize_head()
        super().fit(save_state)
        self._caches.clear()

    def _build_optimizers(self, sample: Tensor) -> BackboneOptimizer:
        self.prefix, self.suffix = split_model(self.model, sample[:1], self.recipe.unfreeze)
        self.model.requires_grad_(False)
        self.suffix.requires_grad_(True)
        with torch.no_grad():
            feature_count = self.prefix(sample[:1]).numel()
        splits, self.view_count = self.plan.splits, min(self.recipe.views, self.recipe.epochs)
        image_count = self.view_count * len(splits.train) + len(splits.validation or ())
        self.is_cached = 4 * feature_count * image_count <= MAX_CACHE_BYTES
        self.chunk_size = select_chunk_size(self.plan, self.world.device)
        return BackboneOptimizer(self.suffix, get_linear_head(self.model), self.recipe)

    def _set_training_mode(self) -> None:
        """Batch norms keep their pretrained statistics, and dropout is off."""
        self.model.eval()

    def _get_step_function(self) -> Callable[..., None]:
        return self._train_suffix

    def _train_suffix(self, images: Tensor, labels: Tensor, indices: Tensor) -> None:
        view = self.progress.step // self.plan.steps_per_epoch % self.view_count
        self.step(self._get_features(indices.cpu().numpy(), view), labels)

    def _has_converged(self) -> bool:
        losses = [row["val_loss"] for row in self.progress.history if row["val_loss"] is not None]
        return is_plateau(losses, self.recipe.early_stopping)

    def _score_validation(self) -> Evaluation | None:
        images = self.plan.splits.validation
        if not images or not (self.plan.options.curves or self.recipe.early_stopping):
            return None
        logits = self._run_suffix(np.arange(len(images)), view=None)
        if not logits.isfinite().all():
            raise self._build_divergence_error()
        return Evaluation(images, *summarize_logits(logits, images.labels))

    def _initialize_head(self) -> None:
        """Start from the best linear classifier, so that early gradients keep the features."""
        layer, train = get_linear_head(self.model), self.plan.splits.train
        indices = sample_by_class(train.labels, _MAX_HEAD_IMAGES, self.plan.options.seed)
        features, images = self._run_suffix(indices, 0, until=layer), train.subset(indices)
        head = self.world.run_on_main(lambda: fit_head(features[None], images, [layer.in_features]))
        weight = head.weight / head.scale
        with torch.no_grad():
            layer.weight.copy_(weight / head.temperature)
            if layer.bias is not None:
                layer.bias.copy_((head.bias - weight @ head.mean) / head.temperature)

    def _build_caches(self) -> dict[int | None, Tensor]:
        """The frozen layers' output, by view."""
        logger.info("Computing the frozen layers' features.")
        views: list[int | None] = [*range(self.view_count), None]
        return {
            view: map_chunks(
                partial(self._run_prefix, view=view),
                np.arange(len(images)),
                self.chunk_size,
                self.world,
            )
            for view in views
            if (images := self._get_images(view))
        }

    def _get_images(self, view: int | None) -> ImageSet:
        """The training images have numbered views, and None stands for the validation images."""
        splits = self.plan.splits
        return cast("ImageSet", splits.validation if view is None else splits.train)

    def _get_features(self, indices: np.ndarray, view: int | None) -> Tensor:
        if self.is_cached:
            return self._caches[view][indices].to(self.world.device)
        return self._run_prefix(indices, view)

    @torch.no_grad()
    def _run_prefix(self, indices: np.ndarray, view: int | None) -> Tensor:
        inputs = load_view(self.plan, self._get_images(view), indices, view, self.world.device)
        with enable_autocast(self.world.device, self.precision):
            return self.prefix(inputs).float()

    def _run_suffix(
        self, indices: np.ndarray, view: int | None, until: nn.Module | None = None
    ) -> Tensor:
        """The logits, or the input of the layer `until`."""

        def run_chunk(chunk: np.ndarray) -> Tensor:
            features, inputs = self._get_features(chunk, view), []
            if until is None:
                return self.suffix(features)
            with until.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
                self.suffix(features)
            return inputs[0]

        self.model.eval()
        return map_chunks(run_chunk, indices, self.chunk_size, self.world)
