"""The tasks: their data, models, peers and time budgets.

Each task holds out two parts of its training data. "tuning" selects the learning rate, and
"evaluation" gives the reported score. No test set is read.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.evidence import peers
from benchmarks.evidence.network import TokenNetwork, TokenOptimizers
from lookthem import LogRatioAttention
from lookthem.data import Preprocessing, open_dataset
from lookthem.data.augmentation import augment
from lookthem.models.classifier import ImageClassifier
from lookthem.models.mixers import MeanPooling, SoftmaxAttention
from lookthem.models.presets import PRESETS
from lookthem.training.optimizer import ScheduledOptimizers
from lookthem.training.recipes import Recipe

Split = Literal["train", "tuning", "evaluation"]
LOG_RATIO, CONTROL = "log-ratio", "no-tanh"
_PEER_HEAD_DIM = 32


@dataclass(frozen=True)
class Sizes:
    """`seconds` is a run's time budget. `head_count` is log-ratio attention's.

    `rate_scale` multiplies the whole grid of learning rates, for every mixer.
    """

    seconds: float
    dim: int
    depth: int
    head_count: int
    batch_size: int
    evaluation_batch_count: int
    rate_scale: float = 1.0


class Task:
    """Subclasses fill `splits` with a tuple of tensors for each split, one row for each example.

    Attributes:
        mixers: The names that `build_model` takes.
        compiled_mixers: Those of them that have no fused kernel unless `torch.compile` makes one.
        metric: The key of `compute_scores` that selects the learning rate.
    """

    mixers: ClassVar[tuple[str, ...]]
    compiled_mixers: ClassVar[tuple[str, ...]] = ()
    metric: ClassVar[str] = "accuracy"
    label_smoothing: ClassVar[float] = 0.0
    splits: dict[Split, tuple[Tensor, ...]]

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.device = sizes, device

    def build_model(self, mixer: str) -> nn.Module:
        raise NotImplementedError

    def build_optimizers(
        self, model: Any, rate_scale: float, step_count: int, dtype: torch.dtype
    ) -> TokenOptimizers | ScheduledOptimizers:
        return TokenOptimizers(model, rate_scale, dtype)

    def build_batch(self, indices: Tensor, epoch: Tensor) -> tuple[Tensor, ...]:
        """The inputs and the targets of the given training examples. It must not synchronize."""
        return tuple(tensor[indices] for tensor in self.splits["train"])

    def compute_logits(self, model: Any, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.compute_logits(model, inputs).flatten(0, -2).float()
        return F.cross_entropy(logits, targets.flatten(), label_smoothing=self.label_smoothing)

    def compute_scores(self, model: nn.Module, split: Split) -> dict[str, float]:
        inputs, targets = self.splits[split]
        batches = inputs.split(self.sizes.batch_size)
        predictions = torch.cat([self.compute_logits(model, x).argmax(-1) for x in batches])
        return {"accuracy": 100 * (predictions == targets).float().mean().item()}

    def _split_examples(self, *tensors: Tensor) -> dict[Split, tuple[Tensor, ...]]:
        count = self.sizes.batch_size * self.sizes.evaluation_batch_count
        if len(tensors[0]) < 3 * count:
            raise ValueError(f"the data must have {3 * count} examples, got {len(tensors[0])}")
        parts = [t.to(self.device).tensor_split([count // 2, count // 2 + count]) for t in tensors]
        return dict(zip(("tuning", "evaluation", "train"), zip(*parts, strict=True), strict=True))

    def _build_mixer(self, name: str, **log_ratio_options: Any) -> nn.Module:
        dim, head_count = self.sizes.dim, max(1, self.sizes.dim // _PEER_HEAD_DIM)
        log_ratio_arguments = dim, self.sizes.head_count
        return {
            LOG_RATIO: partial(LogRatioAttention, *log_ratio_arguments, **log_ratio_options),
            CONTROL: partial(peers.NoTanhAttention, *log_ratio_arguments, **log_ratio_options),
            "softmax": partial(SoftmaxAttention, dim, head_count),
            "softmax-rotary": partial(peers.RotaryAttention, dim, head_count),
            "softmax-conv": partial(peers.ConvolutionalAttention, dim, head_count),
            "mamba-2": partial(peers.Mamba2Mixer, dim, head_count, min(64, dim // 2)),
            "conv": partial(peers.ConvolutionMixer, dim),
            "mean": partial(MeanPooling, dim),
        }[name]()

    def _build_network(
        self, embedding: nn.Module, class_count: int, mixer: str, **log_ratio_options: Any
    ) -> TokenNetwork:
        build_mixer = partial(self._build_mixer, mixer, **log_ratio_options)
        network = TokenNetwork(
            embedding, build_mixer, self.sizes.dim, self.sizes.depth, class_count
        )
        return network.to(self.device)


@cache
def _load_shuffled_images(data: str, side: int, channels: int) -> tuple[Tensor, Tensor]:
    """The training split's uint8 [N, side, side, channels] images, and their labels."""
    loaded = open_dataset(data).train.load(Preprocessing(side, side, channels))
    order = np.random.default_rng(0).permutation(len(loaded))
    return torch.from_numpy(loaded.images[order]), torch.from_numpy(loaded.labels[order])


class ImageTask(Task):
    """A pure classifier of 32x32 images, with the package's default recipe."""

    mixers = LOG_RATIO, CONTROL, "softmax", "softmax-bias", "conv", "mean", "none", "lookthem"
    compiled_mixers = ("softmax-bias",)
    label_smoothing = Recipe.label_smoothing

    def __init__(self, sizes: Sizes, device: torch.device, data: str) -> None:
        super().__init__(sizes, device)
        images, labels = _load_shuffled_images(data, 32, 3)
        self.splits, self.class_count = self._split_examples(images, labels), int(labels.max()) + 1
        sample = self.splits["train"][0][:1000]
        self.preprocessing = Preprocessing(32, 32).fit_normalization(sample.cpu().numpy())
        self.sample = self.preprocessing.normalize(sample)

    def build_model(self, mixer: str) -> nn.Module:
        sizes = self.sizes
        # These mixers keep the head count and the branch gain that were tuned for them.
        architecture = replace(PRESETS["pure-small"], width=sizes.dim, depth=sizes.depth)
        if mixer not in ("softmax", "mean", "lookthem"):
            architecture = replace(architecture, heads=sizes.head_count, mixer_gain=1.0)
        base_mixer: Any = {CONTROL: LOG_RATIO, "softmax-bias": "softmax"}.get(mixer, mixer)
        model = ImageClassifier(replace(architecture, mixer=base_mixer), self.class_count)
        for block in model.stages[-1].blocks:
            if mixer == CONTROL:
                block.mixer = self._build_mixer(CONTROL, position="grid")
            elif mixer == "softmax-bias":
                block.mixer = peers.RelativeBiasAttention(sizes.dim, sizes.head_count // 2, 8)
        model.to(self.device, memory_format=torch.channels_last)
        model.initialize_weights(self.sample)
        return model

    def build_optimizers(
        self, model: Any, rate_scale: float, step_count: int, dtype: torch.dtype
    ) -> ScheduledOptimizers:
        recipe = Recipe(
            epochs=1,
            batch_size=self.sizes.batch_size,
            learning_rate=rate_scale * Recipe.learning_rate,
            adam_rate=rate_scale * Recipe.adam_rate,
            weight_decay=4 / math.sqrt(max(100, step_count)),
        )
        return ScheduledOptimizers(model, recipe, self.sample, dtype)

    def build_batch(self, indices: Tensor, epoch: Tensor) -> tuple[Tensor, ...]:
        images, labels = super().build_batch(indices, epoch)
        options = {"seed": torch.initial_seed(), "flip": True, "shift": Recipe.shift}
        return augment(images, epoch=epoch, indices=indices, **options), labels

    def compute_logits(self, model: Any, inputs: Tensor) -> Tensor:
        return model(self.preprocessing.normalize(inputs))


class TextTask(Task):
    """Predict each next byte of a text file. The end of the file is held out."""

    mixers = LOG_RATIO, CONTROL, "softmax-rotary", "mamba-2", "conv"
    compiled_mixers = "softmax-rotary", "mamba-2", "conv"
    metric = "bits"
    CONTEXT, LENGTH_FACTOR = 256, 8

    def __init__(self, sizes: Sizes, device: torch.device, data: str) -> None:
        super().__init__(sizes, device)
        text = torch.frombuffer(bytearray(Path(data).read_bytes()), dtype=torch.uint8)
        self.splits = self._split_examples(text.unfold(0, self.CONTEXT + 1, self.CONTEXT).flip(0))
        for split, (windows,) in self.splits.items():
            self.splits[split] = windows.flip(0)[:, :-1], windows.flip(0)[:, 1:]

    def build_model(self, mixer: str) -> nn.Module:
        return self._build_network(nn.Embedding(256, self.sizes.dim), 256, mixer, causal=True)

    def compute_logits(self, model: Any, inputs: Tensor) -> Tensor:
        return model.head(model(inputs.long()))

    def compute_loss(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return super().compute_loss(model, inputs, targets.long())

    def compute_scores(self, model: nn.Module, split: Split) -> dict[str, float]:
        """Bits for each byte, and for the same bytes in windows that are 8 times as long."""
        scores = {}
        for name, factor in (("bits", 1), ("long_bits", self.LENGTH_FACTOR)):
            shape = -1, self.sizes.batch_size // factor, self.CONTEXT * factor
            batches = zip(*(tensor.reshape(shape) for tensor in self.splits[split]), strict=True)
            losses = torch.stack([self.compute_loss(model, *batch) for batch in batches])
            scores[name] = losses.mean().item() / math.log(2)
        return scores


class RecallTask(Task):
    """Key-value pairs, then the keys in another order: predict each key's value."""

    mixers = LOG_RATIO, CONTROL, "softmax-conv", "mamba-2"
    compiled_mixers = "softmax-conv", "mamba-2"

    def __init__(self, sizes: Sizes, device: torch.device, pair_count: int) -> None:
        super().__init__(sizes, device)
        self.pair_count, self.key_count = pair_count, max(4 * sizes.dim, pair_count)
        # Training draws new examples, so the "train" split only gives the length of an epoch.
        count = 3 * sizes.batch_size * sizes.evaluation_batch_count
        self.splits = self._split_examples(*self._draw_examples(count))

    def _draw_examples(self, count: int) -> tuple[Tensor, Tensor]:
        shape, device = (count, self.pair_count), self.device
        keys = torch.rand(count, self.key_count, device=device).argsort(1)[:, : self.pair_count]
        values = torch.randint(self.key_count, shape, device=device)
        order = torch.rand(shape, device=device).argsort(1)
        pairs = torch.stack([keys, self.key_count + values], 2).flatten(1)
        return torch.cat([pairs, keys.gather(1, order)], 1), values.gather(1, order)

    def build_batch(self, indices: Tensor, epoch: Tensor) -> tuple[Tensor, ...]:
        return self._draw_examples(len(indices))

    def build_model(self, mixer: str) -> nn.Module:
        embedding = nn.Embedding(2 * self.key_count, self.sizes.dim)
        return self._build_network(embedding, self.key_count, mixer, causal=True)

    def compute_logits(self, model: Any, inputs: Tensor) -> Tensor:
        return model.head(model(inputs)[:, -self.pair_count :])


class FourierEmbedding(nn.Module):
    """Embeds coordinates through their sines at fixed random frequencies and phases."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", 4 * torch.randn(2, dim))
        self.register_buffer("phases", math.tau * torch.rand(dim))

    def forward(self, points: Tensor) -> Tensor:
        angles = torch.addcmul(self.phases, points[..., :1], self.frequencies[0])
        return angles.addcmul_(points[..., 1:], self.frequencies[1]).sin_()


class PointCloudTask(Task):
    """Classify a digit from a set of points, drawn in proportion to its pixels' intensity."""

    mixers = LOG_RATIO, CONTROL, "softmax", "mean"
    SIDE = 28

    def __init__(self, sizes: Sizes, device: torch.device, data: str, point_count: int) -> None:
        super().__init__(sizes, device)
        images, labels = _load_shuffled_images(data, self.SIDE, 1)
        self.point_count, self.class_count = point_count, int(labels.max()) + 1
        self.splits = self._split_examples(images.flatten(1), labels)
        for split in ("tuning", "evaluation"):
            self.splits[split] = self._draw_points(*self.splits[split])

    def _draw_points(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        totals = images.float().cumsum(1)
        uniforms = torch.rand(3, len(images), self.point_count, device=self.device)
        pixels = torch.searchsorted(totals, uniforms[0] * totals[:, -1:])
        points = torch.stack([pixels // self.SIDE, pixels % self.SIDE]) + uniforms[1:]
        return 2 / self.SIDE * points.movedim(0, 2).contiguous() - 1, labels

    def build_batch(self, indices: Tensor, epoch: Tensor) -> tuple[Tensor, ...]:
        return self._draw_points(*super().build_batch(indices, epoch))

    def build_model(self, mixer: str) -> nn.Module:
        embedding = FourierEmbedding(self.sizes.dim)
        return self._build_network(embedding, self.class_count, mixer, position="none")

    def compute_logits(self, model: Any, inputs: Tensor) -> Tensor:
        return model.head(model(inputs).mean(1))


@dataclass(frozen=True)
class TaskDefinition:
    """`data_option` names the option that gives the data. `time_fractions` are shorter runs."""

    title: str
    task_class: type[Task]
    arguments: tuple[int, ...]
    data_option: str | None
    large: Sizes
    small: Sizes
    time_fractions: tuple[float, ...] = ()


TASKS = {
    "text": TaskDefinition(
        "Text", TextTask, (), "text",
        Sizes(3, 256, 4, 8, 32, 64), Sizes(30, 96, 2, 6, 8, 32, rate_scale=4), (1 / 3, 2 / 3),
    ),
    "cifar10": TaskDefinition(
        "CIFAR-10", ImageTask, (), "cifar10",
        Sizes(3, 128, 4, 16, 512, 10), Sizes(60, 64, 2, 8, 64, 80), (1 / 3,),
    ),
    "recall-16": TaskDefinition(
        "Recall, 16 pairs", RecallTask, (16,), None,
        Sizes(2, 128, 2, 16, 256, 8), Sizes(60, 64, 2, 4, 32, 16),
    ),
    "recall-64": TaskDefinition(
        "Recall, 64 pairs", RecallTask, (64,), None,
        Sizes(3, 128, 2, 16, 64, 8), Sizes(90, 64, 2, 4, 8, 32),
    ),
    "points-64": TaskDefinition(
        "Point clouds, 64 points", PointCloudTask, (64,), "mnist",
        Sizes(1, 128, 4, 8, 256, 24), Sizes(15, 64, 2, 8, 32, 128),
    ),
    "points-512": TaskDefinition(
        "Point clouds, 512 points", PointCloudTask, (512,), "mnist",
        Sizes(1.5, 128, 4, 8, 64, 96), Sizes(60, 64, 2, 8, 8, 128), (1 / 3,),
    ),
}  # fmt: skip
