"""The host side of a call to either Triton backend of ratio attention."""

from typing import Any

import torch
from torch import Tensor

from lookthem.ops.triton.launch import count_blocks, launch_kernel, select_channel_block_size


class Pass:
    """The tensors, results and launches of one forward call, or with `grad` one backward call."""

    def __init__(
        self,
        grad: Tensor | None,
        x: Tensor,
        coefficients: Tensor,
        mask: Tensor | None,
        causal: bool,
    ) -> None:
        self.x, self.causal = x, causal
        self.batch_size, self.length, self.head_count, head_dim = x.shape
        self.channel_block = select_channel_block_size(x)
        self.block_count = count_blocks(head_dim, self.channel_block)
        self.result = torch.empty_like(x)  # y, or the gradient of x
        self.grad_coefficients = None
        if grad is not None:
            rows = self.block_count * self.batch_size
            self.grad_coefficients = coefficients.new_empty(rows, *coefficients.shape[1:])
        token_counts = None if mask is None else mask.cumsum(1, dtype=torch.int32)
        self.tensors = (x, grad, coefficients, token_counts, self.result, self.grad_coefficients)
        self.constants = {
            "HEAD_COUNT": self.head_count,
            "HEAD_DIM": head_dim,
            "CHANNEL_BLOCK": self.channel_block,
        }

    def launch(
        self, kernel: Any, part_count: int, *arguments: Any, depth: int = 1, **options: Any
    ) -> None:
        """Run `depth` programs for each part of each head's sequence and each channel block."""
        grid = (self.batch_size * part_count * self.head_count, self.block_count, depth)
        arguments = *self.tensors, self.batch_size, self.length, part_count, *arguments
        launch_kernel(kernel, grid, self.x.device, *arguments, **self.constants, **options)

    def collect_gradients(self) -> tuple[Tensor, Tensor]:
        assert self.grad_coefficients is not None
        if self.block_count == 1:
            return self.result, self.grad_coefficients
        return self.result, self.grad_coefficients.unflatten(0, (self.block_count, -1)).sum(0)
