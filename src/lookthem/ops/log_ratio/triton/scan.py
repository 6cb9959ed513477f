"""The "triton" backend: log-ratio attention in linear time, in four launches for each pass.

1. The position of each boundary between chunks, in float64.
2. Each chunk's own states, in parallel.
3. A scan that accumulates the states along each sequence. It is elementwise, so even a single
   sequence has hundreds of independent programs.
4. Each chunk's results, in parallel: all pairs inside it, and the states for the other chunks.
"""

from typing import Any

import torch
from torch import Tensor

from lookthem.ops.log_ratio.reference import DENOMINATOR_OFFSET
from lookthem.ops.log_ratio.triton.chunks import SCALAR_COUNT, Layout
from lookthem.ops.log_ratio.triton.grids import COARSE_GRID, FINE_GRID
from lookthem.ops.log_ratio.triton.pairs import backward_kernel, forward_kernel
from lookthem.ops.log_ratio.triton.states import (
    boundary_positions_kernel,
    chunk_states_kernel,
    scan_states_kernel,
)
from lookthem.ops.triton.launch import (
    count_blocks,
    launch_kernel,
    pad_tile_size,
    select_channel_block_size,
)

CHUNK_SIZE = 64
GRIDS = {torch.float32: FINE_GRID, torch.float16: FINE_GRID, torch.bfloat16: COARSE_GRID}
POSITION_OPTIONS = {"BLOCK": 32, "num_warps": 8}
SCAN_OPTIONS = {"ROWS": 8, "num_warps": 2, "UNROLL": 4}


class _Pass:
    """The sizes, workspaces and launches of one forward or backward call."""

    def __init__(
        self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, causal: bool,
        grid_width: int, is_backward: bool,
    ) -> None:  # fmt: skip
        batch_size, length, head_count, head_dim = x.shape
        channel_block = select_channel_block_size(x)
        chunk_size = min(CHUNK_SIZE, pad_tile_size(length))
        direction_count = 1 if causal else 2
        state_count = direction_count * (1 + is_backward)
        self.layout = Layout(
            head_count, head_dim, channel_block, chunk_size, direction_count, state_count
        )
        self.x, self.node_grid = x, GRIDS[x.dtype]
        self.mask, self.cu_seqlens, self.grid_width = mask, cu_seqlens, grid_width or None
        self.length, self.total_heads = length, batch_size * head_count
        self.block_count = count_blocks(head_dim, channel_block)
        self.boundary_count = (length - 1) // chunk_size
        self.sequence_count = 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1
        self.chunk_count = self.boundary_count + self.sequence_count  # an upper bound if packed

        blocks = self.total_heads * self.block_count
        self.scalars = x.new_empty(
            blocks * self.chunk_count * SCALAR_COUNT.value * chunk_size, dtype=torch.float32
        )
        self.positions = self.states = None
        if self.boundary_count:
            state_size = state_count * (channel_block + 1) * self.node_grid.node_count
            state_dtype = x.dtype if x.dtype == torch.bfloat16 else torch.float32
            self.states = x.new_empty(blocks * self.boundary_count * state_size, dtype=state_dtype)
            self.positions = x.new_empty(
                self.total_heads * self.boundary_count, dtype=torch.float64
            )

    def allocate_result(self, like: Tensor, *shape: int, padding: float = 0.0) -> Tensor:
        """No program writes the tokens that lie outside every packed sequence."""
        return like.new_empty(shape) if self.cu_seqlens is None else like.new_full(shape, padding)

    def launch_on_chunks(self, kernel: Any, *tensors: Tensor | None) -> None:
        launch_kernel(
            kernel, (self.total_heads * self.chunk_count, self.block_count), self.x.device,
            *tensors, self.scalars, self.positions, self.states, self.mask, self.cu_seqlens,
            self.grid_width, self.length, self.sequence_count, self.chunk_count, self.layout,
            self.node_grid, num_warps=self.layout.chunk_size // 16, num_stages=1,
        )  # fmt: skip

    def compute_states(self, coefficients: Tensor, *backward_inputs: Tensor | None) -> None:
        program_count, device = self.total_heads * self.sequence_count, self.x.device
        if self.boundary_count:
            launch_kernel(
                boundary_positions_kernel, (program_count,), device, coefficients, self.positions,
                self.mask, self.cu_seqlens, self.grid_width, self.length, self.sequence_count,
                self.layout, **POSITION_OPTIONS,
            )  # fmt: skip
        self.launch_on_chunks(chunk_states_kernel, self.x, coefficients, *backward_inputs)
        if self.boundary_count > 1:
            row_blocks = count_blocks(self.layout.channel_block + 1, SCAN_OPTIONS["ROWS"])
            grid = program_count, self.block_count, row_blocks * self.layout.state_count
            launch_kernel(
                scan_states_kernel, grid, device, self.states, self.positions, self.cu_seqlens,
                self.length, self.sequence_count, self.layout, self.node_grid, **SCAN_OPTIONS,
            )  # fmt: skip


def forward(
    x: Tensor, coefficients: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, causal: bool,
    grid_width: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    call = _Pass(x, mask, cu_seqlens, causal, grid_width, is_backward=False)
    y = call.allocate_result(x, *x.shape)
    denominator = call.allocate_result(coefficients, *x.shape[:3], padding=DENOMINATOR_OFFSET)
    if call.sequence_count:
        call.compute_states(coefficients, None, None, None)
        call.launch_on_chunks(forward_kernel, x, y, denominator)
    return y, denominator


def backward(
    grad: Tensor, y: Tensor, denominator: Tensor, x: Tensor, coefficients: Tensor,
    mask: Tensor | None, cu_seqlens: Tensor | None, causal: bool, grid_width: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    call = _Pass(x, mask, cu_seqlens, causal, grid_width, is_backward=True)
    batch_size, length, head_count, _ = x.shape
    grad_x = call.allocate_result(x, *x.shape)
    by_block = call.allocate_result(
        coefficients, batch_size, length, call.block_count * 4, head_count
    )
    if call.sequence_count:
        call.compute_states(coefficients, grad, y, denominator)
        call.launch_on_chunks(backward_kernel, x, coefficients, grad, grad_x, by_block)
    if call.block_count == 1:
        return grad_x, by_block
    return grad_x, by_block.unflatten(2, (call.block_count, 4)).sum(2)
