"""A classifier as one ONNX file, from uint8 pixels to probabilities."""

import copy
import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lookthem.checkpoint.config import RESIZING, STATISTICS_FILE
from lookthem.inference.classifier import Classifier
from lookthem.utils.errors import LookThemError, import_optional
from lookthem.utils.quantization import MIN_INT8_ELEMENTS

INPUT_NAME, OUTPUT_NAMES = "pixels", ("probabilities", "unfamiliarity")
OPSET = 20  # The first with Gelu.
TOLERANCE, INT8_TOLERANCE = 1e-3, 0.05
_UNFAMILIARITY_SENSITIVITY = 4  # It follows a logit, and a probability's slope is at most 1/4.

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


class _PixelClassifier(nn.Module):
    def __init__(self, classifier: Classifier, with_unfamiliarity: bool) -> None:
        super().__init__()
        self.model = copy.deepcopy(classifier.network).cpu()
        statistics = classifier.statistics if with_unfamiliarity else None
        self.classifier = Classifier(self.model, classifier.config, statistics=statistics)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        logits, *unfamiliarity = self.classifier.run_model(pixels, with_unfamiliarity=True)
        return logits.softmax(1), *unfamiliarity


def build_onnx_model(
    classifier: Classifier, *, int8: bool = False, unfamiliarity: bool = False
) -> bytes:
    """Serialize the classifier, after verifying its onnxruntime output against PyTorch."""
    if unfamiliarity and not classifier.statistics:
        raise LookThemError(
            f"the model has no {STATISTICS_FILE}, so its export cannot output unfamiliarity"
        )
    if sys.version_info >= (3, 15) and find_spec("onnxruntime") is None:
        raise LookThemError(
            "exporting needs onnxruntime, which has no build for Python 3.15 yet. Run the export "
            f"on Python 3.14, after `pip install {' '.join(_PACKAGES)}` there."
        )
    onnx, onnxscript, runtime = (
        import_optional(name, packages=" ".join(_PACKAGES), purpose="Exporting")
        for name in _PACKAGES
    )
    from lookthem.exporting.weight_storage import compress_weights  # Imports onnx.

    network = _PixelClassifier(classifier, unfamiliarity).eval()
    pixels = _generate_test_images(*classifier.preprocessing.shape)
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            network,
            (pixels[:2],),
            input_names=[INPUT_NAME],
            output_names=OUTPUT_NAMES[: 1 + unfamiliarity],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            dynamo=True,
            # The optimiser folds batch norms into weights, which then no longer fit in float16.
            # onnxruntime does the same as it loads the file.
            optimize=False,
            verbose=False,
        )
        assert program is not None
        onnxscript.optimizer.fold_constants(program.model, onnx_shape_inference=True)
        onnxscript.optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    _strip_debug_metadata(model.graph)
    onnx.helper.set_model_props(model, _build_metadata(classifier))
    logits, *scores = network.classifier.run_batch(pixels, with_unfamiliarity=True)
    expected = [output.numpy() for output in (logits.softmax(1), *scores)]

    def serialize_and_verify(min_int8_elements: int | None) -> bytes:
        compressed = copy.deepcopy(model)
        compress_weights(compressed.graph, min_int8_elements)
        contents = compressed.SerializeToString()
        session = runtime.InferenceSession(contents, providers=["CPUExecutionProvider"])
        for count in (1, len(pixels)):
            actual = session.run(None, {INPUT_NAME: pixels[:count].numpy()})
            _verify_outputs(
                actual, [output[:count] for output in expected], bool(min_int8_elements)
            )
        return contents

    contents = serialize_and_verify(None)  # The graph itself meets the strict tolerance.
    if not int8:
        return contents
    # Small layers are the sensitive ones, and hold few of the bytes.
    for min_elements in (MIN_INT8_ELEMENTS, 4 * MIN_INT8_ELEMENTS):
        with suppress(LookThemError):
            return serialize_and_verify(min_elements)
    return serialize_and_verify(16 * MIN_INT8_ELEMENTS)


def _verify_outputs(actual: list[np.ndarray], expected: list[np.ndarray], int8: bool) -> None:
    tolerance = INT8_TOLERANCE if int8 else TOLERANCE
    # Total variation distance: with many classes, each probability alone is small.
    checks = [("probabilities", np.abs(actual[0] - expected[0]).sum(1) / 2, tolerance)]
    if len(expected) > 1:
        errors = np.abs(actual[1] - expected[1]) / expected[1].clip(min=1)
        checks.append(("unfamiliarity scores", errors, _UNFAMILIARITY_SENSITIVITY * tolerance))
    for name, errors, limit in checks:
        if not errors.max() <= limit:
            raise LookThemError(
                f"the {'int8' if int8 else 'exported'} model's {name} differ from PyTorch's by "
                f"{errors.max():.2g}, more than {limit:g}, so nothing was written"
            )


def _build_metadata(classifier: Classifier) -> dict[str, str]:
    """The class names, and the preprocessing that precedes the graph."""
    level = classifier.preprocessing.background
    resizing = RESIZING | {
        "antialias": True,
        "background": "white" if level == 255 else "#" + f"{level:02x}" * 3,
        "white_level": classifier.preprocessing.white_level,
    }
    return {"classes": json.dumps(classifier.classes), "resizing": json.dumps(resizing)}


def _generate_test_images(height: int, width: int, channels: int) -> Tensor:
    """Smooth random images, whose unsaturated probabilities expose numerical errors."""
    generator = torch.Generator().manual_seed(0)
    count = 8 if height * width <= 128**2 else 2  # The graph holds all pairs of patches.
    coarse = torch.rand(count, channels, 7, 7, generator=generator)
    images = F.interpolate(coarse, (height, width), mode="bilinear")
    return (images * 255).byte().permute(0, 2, 3, 1).contiguous()


def _strip_debug_metadata(graph: Any) -> None:
    """The exporter's metadata contains stack traces, and so local file paths."""
    del graph.value_info[:]
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns about its own internals, which a user cannot act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
