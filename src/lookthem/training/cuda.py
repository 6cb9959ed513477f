"""CUDA graphs and kernel settings."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic
from torch import Tensor

logger = logging.getLogger("lookthem")


class GraphedFunction:
    """Run `function` normally a few times, then capture it as a CUDA graph and replay that.

    A small model spends its time launching kernels, and a replay is one launch. `function` must
    take tensors of fixed shapes, update its results in place, and never synchronize.
    """

    WARMUP_CALLS = 3

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.call_count = 0

    def __call__(self, *inputs: Tensor) -> None:
        if self.call_count == self.WARMUP_CALLS:
            self._capture_graph(inputs)
        self.call_count += 1
        if self.graph is not None:
            for static_input, tensor in zip(self.inputs, inputs, strict=True):
                static_input.copy_(tensor)
            self.graph.replay()
            return
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):  # Warming up must be done off the default stream.
            self.function(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)

    def _capture_graph(self, inputs: tuple[Tensor, ...]) -> None:
        """Capturing runs nothing, so the weights are intact even if it fails."""
        self.inputs = [tensor.clone() for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        try:
            # The outer context restores the current stream, which a failed capture doesn't.
            with torch.cuda.stream(self.stream), torch.cuda.graph(graph, stream=self.stream):
                self.function(*self.inputs)
        except RuntimeError as error:
            logger.warning(
                "The step could not be captured as a CUDA graph, so it will be slower. If training "
                "now fails, add --no-cuda-graph. The cause: %s",
                error.__context__ or error,
            )
        else:
            self.graph = graph


@contextmanager
def configure_cuda(device: torch.device, *, deterministic: bool) -> Iterator[None]:
    """Make `device` current, with either deterministic kernels or the fastest ones."""
    with ExitStack() as stack:

        def set_flag(owner: object, name: str, value: bool) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        stack.enter_context(torch.cuda.device(device))
        set_flag(torch.backends.cudnn, "benchmark", not deterministic)
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            set_flag(torch.utils.deterministic, "fill_uninitialized_memory", False)
            torch.use_deterministic_algorithms(True, warn_only=True)
            stack.callback(torch.use_deterministic_algorithms, False)
        yield
