"""Fitting a `MultiLayerClassifier`'s head in closed form, on a backbone that stays frozen.

A step computes the features of one view of one image, and a saved state is the features so far.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lookthem.data import ImageSet
from lookthem.inference.evaluation import summarize_logits
from lookthem.inference.metrics import Evaluation, format_accuracy
from lookthem.models.multilayer import MultiLayerClassifier
from lookthem.training import loop
from lookthem.training.backbone.features import load_view, select_chunk_size
from lookthem.training.backbone.head import MAX_ROWS, fit_head, sample_by_class
from lookthem.training.backbone.recipe import BackboneRecipe
from lookthem.training.chunks import map_chunks
from lookthem.training.precision import enable_autocast
from lookthem.training.state import RunState
from lookthem.utils.errors import LookThemError
from lookthem.utils.quantization import MIN_INT8_ELEMENTS, quantize_weights

logger = logging.getLogger("lookthem")

_CHUNKS_PER_GATHER = 4


class FrozenBackboneTrainer(loop.Trainer):
    model: MultiLayerClassifier

    @property
    def step_count(self) -> int:
        return len(self.features)

    def describe_schedule(self) -> str:
        return (
            f"a linear head on {self.features.shape[1]:,} frozen features, from {self.view_count} "
            f"view{'s' * (self.view_count > 1)} of {len(self.indices):,} images"
        )

    def _prepare_steps(self, sample: Tensor) -> None:
        plan, recipe = self.plan, cast("BackboneRecipe", self.plan.recipe)
        if plan.options.precision == "auto":  # The head is fitted to what `predict` computes.
            self.precision = torch.float32
        self.model.eval().requires_grad_(False)
        for weight in self.model.backbone.parameters():
            _round_for_storage(weight)
        self.indices = sample_by_class(plan.splits.train.labels, MAX_ROWS, plan.options.seed)
        self.view_count = min(recipe.views + int(recipe.turns), MAX_ROWS // len(self.indices))
        self.upright_view_count = min(recipe.views, self.view_count)
        row_count = self.view_count * len(self.indices)
        self.features = torch.empty(row_count, self.model.head.in_features, dtype=torch.float32)
        self.chunk_size = select_chunk_size(plan, self.world.device)

    def copy_state(self) -> RunState:
        return RunState({"features": self.features[: self.progress.step]}, asdict(self.progress))

    def restore_state(self, state: RunState) -> None:
        self.progress = loop.Progress(state.record["step"], state.record["seconds"])
        self._copy_tensors(state.tensors, self.copy_state().tensors)

    def fit(self, save_state: Callable[[RunState], None]) -> None:
        progress, world, train = self.progress, self.world, self.plan.splits.train
        saved_at, block_size = time.monotonic(), _CHUNKS_PER_GATHER * self.chunk_size * world.size
        with self._create_progress_bar() as bar:
            while progress.step < self.step_count:
                started_at = time.monotonic()
                view, start = divmod(progress.step, len(self.indices))
                indices = self.indices[start : start + block_size]
                block = self._compute_features(train, indices, view)
                self.features[progress.step : progress.step + len(block)] = block
                progress.step += len(block)
                progress.seconds += time.monotonic() - started_at
                bar.update(len(block))
                if world.is_main and time.monotonic() - saved_at >= loop.STEP_SAVE_INTERVAL_SECONDS:
                    save_state(self.copy_state())
                    saved_at = time.monotonic()
        self._fit_head()

    def compute_head_inputs(self, images: ImageSet, indices: np.ndarray) -> Tensor:
        if images is self.plan.splits.validation:
            features = self._validation_features[indices]
        elif images is self.plan.splits.train and len(images) == len(self.indices):
            features = self.features[indices]
        else:
            features = self._compute_features(images, indices)
        return self.model.forward_head(features.to(self.world.device), pre_logits=True).cpu()

    def score_training_images(self, indices: np.ndarray) -> Evaluation:
        """Leave-one-out predictions, since the head itself reproduces even a wrong label."""
        images = self.plan.splits.train.subset(indices)
        logits = self.held_out_logits[np.searchsorted(self.indices, indices)]
        return Evaluation(images, *summarize_logits(logits, images.labels))

    def _fit_head(self) -> None:
        model, progress, splits = self.model, self.progress, self.plan.splits
        images, started_at = splits.train.subset(self.indices), time.monotonic()
        views = self.features.view(self.view_count, len(images), -1)
        view_counts = 1, self.upright_view_count, self.view_count
        head = self.world.run_on_main(
            lambda: fit_head(views, images, model.group_sizes, view_counts)
        )
        model.feature_mean.copy_(head.mean)
        model.feature_scale.copy_(head.scale)
        model.head.load_state_dict({"weight": head.weight, "bias": head.bias})
        progress.seconds += time.monotonic() - started_at
        # The temperature is fitted to whichever has more images: this or the validation split.
        if len(images) > len(splits.validation or ()):
            self.config = replace(self.config, temperature=head.temperature)
            self.is_calibrated = True
        self.held_out_logits = head.held_out_logits / head.temperature
        held_out = self.score_training_images(self.indices)
        self.image_losses[0] = -1  # An image that was not sampled is never a suspect.
        self.image_losses[0, self.indices], self.image_losses[1] = held_out.losses, 1
        logger.info("Leave-one-out accuracy: %s", format_accuracy(held_out.accuracy, len(images)))
        fitted = self._score_features(images, views[0])
        self._finish_epoch(1, fitted.loss, fitted.accuracy)

    def _score_validation(self) -> Evaluation | None:
        images = self.plan.splits.validation
        if not images or not self.plan.options.curves:
            return None
        return self._score_features(images, self._validation_features)

    def _score_features(self, images: ImageSet, features: Tensor) -> Evaluation:
        logits = self.model.forward_head(features.to(self.world.device)).cpu()
        return Evaluation(images, *summarize_logits(logits, images.labels))

    @cached_property
    def _validation_features(self) -> Tensor:
        images = cast("ImageSet", self.plan.splits.validation)
        return self._compute_features(images, np.arange(len(images)))

    def _compute_features(self, images: ImageSet, indices: np.ndarray, view: int = 0) -> Tensor:
        """View 0 is the plain image. The augmented views follow, and then the turned ones."""
        turn_count = max(0, view + 1 - self.upright_view_count)
        augmented_view = view if view and not turn_count else None

        def compute_chunk(chunk: np.ndarray) -> Tensor:
            inputs = load_view(self.plan, images, chunk, augmented_view, self.world.device)
            if turn_count:
                inputs = F.interpolate(inputs.rot90(turn_count, (2, 3)), inputs.shape[2:])
                inputs = inputs.contiguous(memory_format=torch.channels_last)
            with enable_autocast(self.world.device, self.precision):
                return self.model.forward_features(inputs)

        features = map_chunks(compute_chunk, indices, self.chunk_size, self.world)
        if not features.isfinite().all():
            raise LookThemError(f"The backbone outputs NaN or infinity in {self.precision}.")
        return features


def _round_for_storage(weight: Tensor) -> None:
    """Round `weight` in place as an int8 export and the float16 file will.

    The head amplifies small changes of its features, but adapts to those made before it is fitted.
    """
    if weight.ndim > 1 and weight.numel() >= MIN_INT8_ELEMENTS:
        values, scale = quantize_weights(weight.cpu().numpy(), tuple(range(1, weight.ndim)))
        weight.copy_(torch.from_numpy(values * scale))
    if weight.ndim > 1 and (rounded := weight.half()).isfinite().all():
        weight.copy_(rounded)
