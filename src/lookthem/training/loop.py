"""The training loop, for any device and any number of processes.

The batches, their augmentation and the learning rate are functions of the seed and the step. So
the weights, the optimizers' state and the step are all that an exact resume needs.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from lookthem.data import ImageSet
from lookthem.data.augmentation import augment
from lookthem.inference.classifier import Classifier
from lookthem.inference.evaluation import score_images
from lookthem.inference.metrics import Evaluation
from lookthem.models.classifier import ImageClassifier
from lookthem.training.batches import BatchLoader
from lookthem.training.batchnorm import synchronize_batch_norm
from lookthem.training.calibration import extract_head_inputs
from lookthem.training.capacity import check_batch_memory, check_parameter_memory
from lookthem.training.cuda import GraphedFunction
from lookthem.training.migrations import migrate_optimizer_state
from lookthem.training.optimizer import ScheduledOptimizers
from lookthem.training.plan import Plan
from lookthem.training.precision import select_precision
from lookthem.training.state import RunState
from lookthem.training.step import Optimizers, TrainingStep
from lookthem.utils.distributed import CommunicationError, World
from lookthem.utils.errors import LookThemError, wrap_value_errors

logger = logging.getLogger("lookthem")

# The minimum time between saves: at the end of an epoch, and within one.
EPOCH_SAVE_INTERVAL_SECONDS, STEP_SAVE_INTERVAL_SECONDS = 2.0, 20.0
# Reading the loss synchronizes with an accelerator, so it happens once in this many steps.
_LOG_INTERVAL = 50


class DivergenceError(LookThemError):
    """The loss or the weights are no longer finite."""


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0  # Spent on steps, and not on validating or saving.
    history: list[dict[str, Any]] = field(default_factory=list)


class Trainer:
    def __init__(self, plan: Plan, world: World) -> None:
        self.plan, self.world, self.progress = plan, world, Progress()
        self.config = plan.config  # It gains a temperature after the last step.
        self.is_calibrated = False  # Whether `fit` has already set that temperature.
        sample = plan.sample_images()
        with wrap_value_errors():
            check_parameter_memory(plan.config, world)
        self.model = plan.build_model(sample)
        sample = sample.to(world.device)
        self.model.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if world.size > 1:
            synchronize_batch_norm(self.model, world)
        self.precision = select_precision(plan.options.precision, world.device)
        # For the report: the sum and the count of each image's losses since this process started.
        self.image_losses = np.zeros((2, len(plan.splits.train)))
        self._prepare_steps(sample)

    @property
    def step_count(self) -> int:
        return self.plan.step_count

    def describe_schedule(self) -> str:
        return f"{self.step_count:,} batches of {self.plan.recipe.batch_size}"

    def copy_state(self) -> RunState:
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self._get_state_tensors().items()
        }
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise self._build_divergence_error()
        return RunState(tensors, asdict(self.progress) | {"scaler": self.step.scaler.state_dict()})

    def restore_state(self, state: RunState) -> None:
        tensors, record = self._get_state_tensors(), state.record
        try:
            saved = migrate_optimizer_state(state.tensors, cast("ImageClassifier", self.model))
        except (KeyError, ValueError, RuntimeError):
            saved = {}
        self._copy_tensors(saved, tensors)
        self.progress = Progress(record["step"], record["seconds"], record["history"])
        if record["scaler"]:
            self.step.scaler.load_state_dict(record["scaler"])

    def fit(self, save_state: Callable[[RunState], None]) -> None:
        """Train to the plan's last step. The main process calls `save_state` periodically."""
        plan, progress, world = self.plan, self.progress, self.world
        log_interval = 1 if world.device.type == "cpu" else _LOG_INTERVAL
        saved_at = started_at = time.monotonic()
        with self._create_progress_bar() as bar:
            while progress.step < plan.step_count:
                if world.run_on_main(self._has_converged):
                    logger.info("Stopping early: the validation loss no longer improves.")
                    break
                epoch, start = divmod(progress.step, plan.steps_per_epoch)
                first_step = progress.step - start
                end_step = min(plan.step_count, first_step + plan.steps_per_epoch)
                self._set_training_mode()
                self.epoch.fill_(epoch)
                for batch in self.loader.iterate_epoch(epoch, start, end_step - first_step):
                    self.optimizers.set_progress(progress.step / plan.step_count)
                    self._get_step_function()(*batch)
                    self._pending_losses.append((batch[2], self.step.image_losses.clone()))
                    progress.step += 1
                    if progress.step % log_interval and progress.step < end_step:
                        continue
                    loss, accuracy = self._read_metrics()
                    progress.seconds += time.monotonic() - started_at
                    status = f"epoch {epoch + 1}/{plan.recipe.epochs}, loss {loss:.3f}"
                    bar.set_postfix_str(status, refresh=False)
                    bar.update(progress.step - bar.n)
                    interval = STEP_SAVE_INTERVAL_SECONDS
                    if progress.step == end_step:
                        self._finish_epoch(epoch + 1, loss, accuracy)
                        self.step.totals.zero_()
                        interval = 0 if end_step == plan.step_count else EPOCH_SAVE_INTERVAL_SECONDS
                    if world.is_main and time.monotonic() - saved_at >= interval:
                        save_state(self.copy_state())
                        saved_at = time.monotonic()
                    started_at = time.monotonic()
        self._step_functions.clear()

    def score_images(self, images: ImageSet) -> Evaluation:
        with self.wrap_divergence_errors():
            return score_images(Classifier(self.model.eval(), self.config), images, self.world)

    def compute_head_inputs(self, images: ImageSet, indices: np.ndarray) -> Tensor:
        """For training or validation `images`, on the CPU. Every process must call this."""
        classifier = Classifier(self.model.eval(), self.config)
        return extract_head_inputs(classifier, self.world, images, indices)

    def score_training_images(self, indices: np.ndarray) -> Evaluation:
        """The predictions to show beside the labels of images that may be mislabelled."""
        return self.score_images(self.plan.splits.train.subset(indices))

    @contextmanager
    def wrap_divergence_errors(self) -> Iterator[None]:
        try:
            yield
        except CommunicationError:
            raise
        except LookThemError as error:  # Decoded images fail only if the logits are not finite.
            raise self._build_divergence_error() from error

    def _prepare_steps(self, sample: Tensor) -> None:
        plan, world, precision = self.plan, self.world, self.precision
        recipe, train = plan.recipe, plan.splits.train
        if recipe.batch_size < world.size:
            raise LookThemError(
                f"batch_size {recipe.batch_size} is too small for {world.size} processes. Use "
                "fewer processes, or a larger --batch-size."
            )
        self.optimizers = self._build_optimizers(sample)
        if world.device.type in ("cpu", "cuda"):
            check_batch_memory(self.model, sample[:1], recipe.batch_size, precision, world)
        counts = np.bincount(train.labels, minlength=len(train.classes)).clip(min=1)
        prior = torch.from_numpy(counts / counts.sum()).float()
        self.step = TrainingStep(self.optimizers, prior, precision, world)
        self.loader = BatchLoader(train, recipe.batch_size, plan.options.seed, world)
        self.epoch = torch.zeros((), dtype=torch.int64, device=world.device)
        self._pending_losses: list[tuple[Tensor, Tensor]] = []
        self._step_functions: dict[tuple, Callable[..., None]] = {}

    def _build_optimizers(self, sample: Tensor) -> Optimizers:
        dtype = torch.bfloat16 if self.precision == torch.bfloat16 else torch.float32
        model = cast("ImageClassifier", self.model)
        return ScheduledOptimizers(model, self.plan.recipe, sample, dtype)

    def _set_training_mode(self) -> None:
        self.model.train()

    def _has_converged(self) -> bool:
        return False

    def _score_validation(self) -> Evaluation | None:
        images = self.plan.splits.validation
        return self.score_images(images) if images and self.plan.options.curves else None

    def _get_step_function(self) -> Callable[..., None]:
        plan, world = self.plan, self.world
        size = plan.compute_image_size(self.progress.step)
        # A graph is valid for one size and one set of trainable parameters.
        key = size, cast("ImageClassifier", self.model).stem.weight.requires_grad
        if key not in self._step_functions:
            use_graph = plan.options.cuda_graph and world.device.type == "cuda" and world.size == 1
            function = partial(self._train_batch, size)
            self._step_functions = {key: GraphedFunction(function) if use_graph else function}
        return self._step_functions[key]

    def _train_batch(
        self, size: tuple[int, ...], images: Tensor, labels: Tensor, indices: Tensor
    ) -> None:
        seed, augmentation = self.plan.options.seed, self.plan.recipe.augmentation
        images = augment(images, seed=seed, epoch=self.epoch, indices=indices, **augmentation)
        images = self.plan.config.preprocessing.normalize(images)
        if size != images.shape[2:]:
            images = F.interpolate(images, size, mode="bilinear")
        self.step(images, labels)

    def _read_metrics(self) -> tuple[float, float]:
        """The epoch's mean loss and accuracy so far. This synchronizes with the device."""
        loss, accuracy, batch_count = self.step.totals.tolist()
        if not math.isfinite(loss):
            raise self._build_divergence_error()
        indices, losses = (
            torch.cat(x).cpu().numpy() for x in zip(*self._pending_losses, strict=True)
        )
        np.add.at(self.image_losses.T, indices, np.c_[losses, np.ones_like(losses)])
        self._pending_losses.clear()
        return loss / batch_count, accuracy / batch_count

    def _copy_tensors(self, saved: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
        expected, actual = ({k: (v.shape, v.dtype) for k, v in t.items()} for t in (tensors, saved))
        if actual != expected:
            raise LookThemError(
                "The run's state.safetensors does not match its model: it is damaged, or from a "
                "newer lookthem. Finish it with that version, or omit --resume."
            )
        for name, tensor in tensors.items():
            tensor.copy_(saved[name])

    def _get_state_tensors(self) -> dict[str, Tensor]:
        return {
            **self.model.state_dict(prefix="model."),
            **{f"optimizer.{name}": v for name, v in self.optimizers.get_state_tensors().items()},
            "totals": self.step.totals,
        }

    def _build_divergence_error(self) -> DivergenceError:
        recipe = self.plan.recipe
        return DivergenceError(
            f"Training diverged by step {self.progress.step}: the loss or the weights are not "
            "finite. Start a new run with lower rates, such as --set "
            f"learning_rate={recipe.learning_rate / 4:g} adam_rate={recipe.adam_rate / 4:g}"
        )

    def _finish_epoch(self, epoch: int, loss: float, accuracy: float) -> None:
        plan, progress = self.plan, self.progress
        line = f"epoch {epoch}/{plan.recipe.epochs}: loss {loss:.3f}, training {accuracy:.1%}"
        if validation := self._score_validation():
            line += f", validation {validation.accuracy:.1%}"
        progress.history.append(
            {
                "epoch": epoch,
                "step": progress.step,
                "train_loss": loss,
                "train_accuracy": accuracy,
                "val_loss": validation and validation.loss,
                "val_accuracy": validation and validation.accuracy,
                "seconds": round(progress.seconds, 2),
            }
        )
        with tqdm.external_write_mode():
            logger.info("%s, %.0f s", line, progress.seconds)

    def _create_progress_bar(self) -> tqdm:
        return tqdm(
            total=self.step_count,
            initial=self.progress.step,
            unit="step",
            leave=False,
            dynamic_ncols=True,
            mininterval=0.2,
            disable=None if self.world.is_main else True,  # None: only on a terminal.
        )
