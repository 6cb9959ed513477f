"""A saved model, ready to classify images."""

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lookthem.checkpoint.config import ModelConfig
from lookthem.checkpoint.sources import ModelSource, resolve_model_directory
from lookthem.checkpoint.statistics import Statistics, read_statistics
from lookthem.checkpoint.storage import read_model
from lookthem.data import (
    UNNAMED_IMAGE,
    ImageError,
    Preprocessing,
    RowView,
    decode_batches,
    decode_image,
    find_images,
    log_skipped_image,
)
from lookthem.inference.graph_cache import GraphCache, is_fusion_supported
from lookthem.inference.polarity import match_polarity
from lookthem.inference.unfamiliarity import (
    compute_pixel_features,
    compute_unfamiliarity,
    describe_images,
)
from lookthem.layers.mixer import AttentionLayer
from lookthem.ops.torch_internals import is_unhooked_module
from lookthem.utils.devices import select_device
from lookthem.utils.errors import LookThemError

ImageSource = str | os.PathLike[str] | Image.Image

# A CPU is fastest while a batch's activations stay in its cache.
_CPU_BATCH_PIXELS = 1 << 16
_ACCELERATOR_BATCH_PIXELS = 1 << 20
_MAX_PIXELS_WITHOUT_KERNELS = 1 << 14
_MAX_IMAGES_WITHOUT_GRAPH = 32
_MAX_FILES_WITHOUT_POOL, _MAX_SMALL_FILE_BYTES = 256, 8 << 10


@dataclass(frozen=True)
class Prediction:
    """One image's most probable class. `top_k` maps the k most probable to probabilities.

    `unfamiliarity` measures how unlike the training images it is. It is None for a model that has
    no statistics of them.
    """

    path: str | None
    label: str
    probability: float
    top_k: dict[str, float]
    unfamiliarity: float | None = None

    @property
    def unfamiliar(self) -> bool | None:
        return None if self.unfamiliarity is None else self.unfamiliarity > 1


@dataclass(frozen=True, repr=False)
class Classifier:
    """A network (`model`) with its class names and preprocessing."""

    network: nn.Module  # Read-only. `model` is the same module, for a caller who may change it.
    config: ModelConfig
    directory: Path | None = None  # Where it was loaded from.
    statistics: Statistics | None = field(default=None, compare=False)
    graph_cache: GraphCache = field(default_factory=GraphCache, compare=False)

    @property
    def model(self) -> nn.Module:
        """The network. From now on every prediction calls it, so changes and hooks apply."""
        self.graph_cache.disable()
        return self.network

    @property
    def classes(self) -> tuple[str, ...]:
        return self.config.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return self.config.preprocessing

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def batch_size(self) -> int:
        pixels = _CPU_BATCH_PIXELS if self.device.type == "cpu" else _ACCELERATOR_BATCH_PIXELS
        return max(1, pixels // (self.preprocessing.height * self.preprocessing.width))

    def __repr__(self) -> str:
        height, width, channels = self.preprocessing.shape
        return f"<Classifier: {height}x{width}x{channels} images, {len(self.classes)} classes>"

    def match_polarity(self, pixels: Tensor) -> Tensor:
        return match_polarity(pixels, self.config.polarity) if self.config.polarity else pixels

    def run_model(self, pixels: Tensor, *, with_unfamiliarity: bool = False) -> tuple[Tensor, ...]:
        """uint8 [B, H, W, C] pixels to calibrated logits, for prediction and every export alike."""
        function = self._run_network
        if with_unfamiliarity and self.statistics:
            function = self._run_network_with_unfamiliarity
        return self.graph_cache.run(function, self.match_polarity(pixels))

    def _run_network(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return (self.network(self.preprocessing.normalize(pixels)) / self.config.temperature,)

    def _run_network_with_unfamiliarity(self, pixels: Tensor) -> tuple[Tensor, ...]:
        statistics = Statistics(*(tensor.to(pixels.device) for tensor in self.statistics or ()))
        network: Any = self.network
        head_inputs = compute_head_inputs(network, images := self.preprocessing.normalize(pixels))
        if is_unhooked_module(network, type(network)):
            logits = network.get_classifier()(head_inputs)
        else:  # Hooks on the whole network run only if it is called.
            logits = network(images)
        descriptors = describe_images(
            compute_pixel_features(pixels), head_inputs.float(), logits.float()
        )
        return logits / self.config.temperature, compute_unfamiliarity(statistics, descriptors)

    def compute_logits(self, pixels: np.ndarray | Tensor) -> Tensor:
        """One batch of uint8 [B, H, W, C] pixels to float32 [B, classes], on the CPU."""
        return self.run_batch(pixels, with_unfamiliarity=False)[0]

    def run_batch(self, pixels: np.ndarray | Tensor, *, with_unfamiliarity: bool) -> list[Tensor]:
        if not isinstance(pixels, Tensor):
            pixels = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
        if pixels.dtype != torch.uint8 or pixels.shape[1:] != self.preprocessing.shape:
            raise ValueError(
                f"pixels must be uint8 {['B', *self.preprocessing.shape]}, "
                f"got {pixels.dtype} {list(pixels.shape)}"
            )
        network, pixels = self.network, pixels.to(self.device)
        modules = [m for m in network.modules() if m.training] if network.training else []
        try:
            for module in modules:
                module.training = False
            with torch.no_grad():
                outputs = self.run_model(pixels, with_unfamiliarity=with_unfamiliarity)
        finally:
            for module in modules:
                module.training = True
        results = [output.float().cpu() for output in outputs]
        check_logits(results[0])
        return results

    def probabilities(self, pixels: np.ndarray | Tensor | RowView) -> Tensor:
        """Any number of uint8 [N, H, W, C] images to their probabilities, [N, classes]."""
        step = self.batch_size
        starts = range(0, max(len(pixels), 1), step)
        return torch.cat([self.compute_logits(pixels[i : i + step]).softmax(1) for i in starts])

    def predict(
        self, images: ImageSource | Iterable[ImageSource], *, top_k: int = 1
    ) -> list[Prediction]:
        """Classify files, directories (searched recursively) and Pillow images, in order.

        An unreadable file is logged and skipped. It is an error if none can be read.
        """
        return list(self.stream(images, top_k=top_k))

    def stream(
        self, images: ImageSource | Iterable[ImageSource], *, top_k: int = 1
    ) -> Iterator[Prediction]:
        """Like `predict`, but one prediction at a time, in constant memory."""
        if top_k < 1:
            raise LookThemError(f"top-k must be at least 1, not {top_k}")
        if isinstance(images, np.ndarray | Tensor) and images.ndim > 1:
            raise TypeError("predict takes paths and Pillow images; pass pixels to probabilities()")
        top_k = min(top_k, len(self.classes))
        inputs = [images] if isinstance(images, str | os.PathLike | Image.Image) else images
        has_images = False
        for sources, pixels in _decode_sources(
            _expand_directories(inputs), self.preprocessing, self.batch_size
        ):
            has_images = True
            logits, *unfamiliarity = self.run_batch(pixels, with_unfamiliarity=True)
            best = logits.softmax(1).topk(top_k)
            scores = unfamiliarity[0].tolist() if unfamiliarity else [None] * len(sources)
            for source, indices, values, score in zip(
                sources, best.indices.tolist(), best.values.tolist(), scores, strict=True
            ):
                top = {self.classes[i]: value for i, value in zip(indices, values, strict=True)}
                path = source if isinstance(source, str) else None
                yield Prediction(path, self.classes[indices[0]], values[0], top, score)
        if not has_images and not (isinstance(inputs, Sized) and len(inputs) == 0):
            raise LookThemError("found no image that could be read")


def check_logits(logits: Tensor) -> None:
    if not np.isfinite(logits.numpy()).all():
        raise LookThemError("the model outputs NaN or infinity: it has diverged or is damaged")


def compute_head_inputs(network: Any, images: Tensor) -> Tensor:
    """The [B, features] input of the linear layer that outputs the logits."""
    return network.forward_head(network.forward_features(images), pre_logits=True).flatten(1)


def load(model: "ModelSource | Classifier", *, device: str | torch.device = "auto") -> Classifier:
    """Open a model directory, a published model by name, or `hf-hub:OWNER/NAME`."""
    if isinstance(model, Classifier):
        if device != "auto":
            model.network.to(select_device(device))
        return model
    target = select_device(device)
    directory = resolve_model_directory(model)
    network, config = read_model(directory)
    statistics = read_statistics(directory, network)
    network.to(target, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Classifier(
        network, config, directory.absolute(), statistics, GraphCache(is_fusion_supported())
    )


def load_for_paths(model: ModelSource, paths: Sequence[str], *, device: str = "auto") -> Classifier:
    """Open a model that will classify `paths` and nothing more.

    For a few images, starting the CPU kernels or building a graph takes longer than it saves.
    """
    classifier = load(model, device=device)
    height, width, _ = classifier.preprocessing.shape
    if len(paths) > _MAX_IMAGES_WITHOUT_GRAPH or not all(map(os.path.isfile, paths)):
        return classifier
    classifier.graph_cache.disable()
    if (
        len(paths) * height * width <= _MAX_PIXELS_WITHOUT_KERNELS
        and classifier.device.type == "cpu"
    ):
        for module in classifier.network.modules():
            if isinstance(module, AttentionLayer):
                module.use_plain_pytorch()
    return classifier


def _expand_directories(images: Iterable[ImageSource]) -> Iterator[Any]:
    for image in images:
        if isinstance(image, Image.Image):
            yield image
        else:
            yield from find_images([image])


def _decode_sources(
    sources: Iterator[Any], preprocessing: Preprocessing, batch_size: int
) -> Iterator[tuple[list[Any], np.ndarray]]:
    """`decode_batches`, but for one image or a few small files with no pool, which is slower."""
    first_sources: list[Any] = []
    for source in sources:
        first_sources.append(source)
        if len(first_sources) > _MAX_FILES_WITHOUT_POOL or (
            len(first_sources) > 1 and not _is_small_file(source)
        ):
            sources = chain(first_sources, sources)
            yield from decode_batches(sources, preprocessing, batch_size, _handle_image_error)
            return
    for batch in batched(first_sources, batch_size):
        readable, images = [], []
        for source in batch:
            try:
                images.append(decode_image(source, preprocessing))
                readable.append(source)
            except ImageError as error:
                _handle_image_error(error)
        if readable:
            yield readable, np.stack(images)


def _is_small_file(source: Any) -> bool:
    is_file = isinstance(source, str) and os.path.isfile(source)
    return is_file and os.path.getsize(source) <= _MAX_SMALL_FILE_BYTES


def _handle_image_error(error: ImageError) -> None:
    # A Pillow image has no path, so skipping one would silently misalign the predictions.
    if error.name == UNNAMED_IMAGE:
        raise error
    log_skipped_image(error)
