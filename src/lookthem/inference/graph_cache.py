"""Running a network whose weights no longer change through fused graphs."""

import logging
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from lookthem.inference.recording import TensorFunction, build_replay, record_graph

logger = logging.getLogger("lookthem")

_TOLERANCE = 1e-4  # Relative to the largest logit.


class GraphCache:
    """A graph for each input shape. Graphs copy the weights, so `disable` must precede a change."""

    def __init__(self, is_enabled: bool = False) -> None:
        self.is_enabled = is_enabled
        self._graphs: dict[Hashable, TensorFunction] = {}
        self._packed_weights: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, (self.is_enabled,)  # Graphs hold addresses.

    def disable(self) -> None:
        self.is_enabled, self._graphs, self._packed_weights = False, {}, {}

    def run(self, function: TensorFunction, x: Tensor) -> tuple[Tensor, ...]:
        """`function(x)`, whose first output is the logits. `x` has pixels, from 0 to 255."""
        if not (self.is_enabled and x.is_cpu and len(x)) or torch.is_autocast_enabled("cpu"):
            return function(x)
        x = x.contiguous()
        if graph := self._graphs.get(key := (function, x.shape, x.dtype)):
            return graph(x)
        try:
            self._graphs[key], outputs = self._build_graph(function, x)
        except Exception:  # A timm model runs arbitrary code. An error of its own recurs below.
            logger.debug("The network runs without a fused graph.", exc_info=True)
            self.disable()
            return function(x)
        return outputs

    def _build_graph(
        self, function: TensorFunction, x: Tensor
    ) -> tuple[TensorFunction, tuple[Tensor, ...]]:
        from lookthem.inference.fusion import fuse_graph  # Imports Numba.

        # The result of a call that the recorder cannot see, such as a C++ extension's, becomes a
        # constant. Only another input than the recorded one exposes that, at any batch size.
        sample = x if self._graphs else 255 - x
        graph, recorded_outputs = record_graph(function, sample)
        expected, *_ = recorded_outputs if sample is x else function(x)
        fuse_graph(graph, self._packed_weights)
        outputs = (replay := build_replay(graph))(x)
        if not (error := (outputs[0] - expected).abs().max()) <= _TOLERANCE * expected.abs().max():
            raise ArithmeticError(f"the graph's logits differ by {error:.2g}")
        return replay, outputs


def is_fusion_supported() -> bool:
    """The kernels' tiles are sized for x86, and are not known to beat PyTorch's elsewhere."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")
