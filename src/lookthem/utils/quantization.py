"""Symmetric int8 quantization of weights, with a scale for each output channel."""

import numpy as np

# Smaller tensors are cheap to keep exact, and include the sensitive patch embedding.
MIN_INT8_ELEMENTS = 8192


def quantize_weights(
    values: np.ndarray, input_axes: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The int8 values and the scales, whose product approximates `values`."""
    scale = (np.abs(values).max(input_axes, keepdims=True) / 127).clip(min=1e-30)
    return (values / scale).round().astype(np.int8), scale
