"""Sums over earlier chunks through the nodes (see `nodes`), in plain PyTorch.

Token tensors are [B, H, chunks, size, ...], and node sums [B, H, chunks, channels, nodes]. Node 0
of a chunk's sums is at that chunk's floor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lookthem.ops.log_ratio.nodes import MIN_DECAY_EXPONENT, NODE_GRIDS, NodeGrid
from lookthem.ops.torch_internals import is_eager_call

SIMILARITY, SLOPE = 0, 1  # the tables
_CHUNKS_PER_BLOCK = 16  # A block takes log2 of this many rounds.
_SYMBOLIC_ROUND_COUNT = 20  # A graph for any length has one block, of up to 2 ** 20 chunks.


def _get_constants(like: Tensor) -> tuple[Tensor, Tensor]:
    from lookthem.ops.log_ratio.torch_tables import build_constants, get_cached_constants

    build = get_cached_constants if is_eager_call(like) else build_constants
    return build(like.dtype, like.device)


def _compute_decay(distance: Tensor, grid: NodeGrid) -> Tensor:
    exponent = -grid.spacing * distance
    return torch.where(exponent < MIN_DECAY_EXPONENT, 0, exponent.exp())


def _build_basis(coordinate: Tensor, node_count: int, like: Tensor) -> Tensor:
    """[..., size, nodes] weights. A coordinate outside the nodes moves to the last that fits."""
    grid = NODE_GRIDS[like.dtype]
    clamped = coordinate.clamp(0, node_count - grid.order)
    first = clamped.detach().floor()
    fraction, excess = (
        tensor.to(like.dtype).to(like.device)[..., None]
        for tensor in (clamped - first, (coordinate - clamped).abs())
    )
    *polynomials, weights = _get_constants(like)[0].unbind()
    for coefficients in reversed(polynomials):
        weights = weights * fraction + coefficients
    index = first.long().to(like.device)[..., None] + torch.arange(grid.order, device=like.device)
    zeros = like.new_zeros(*coordinate.shape, node_count)
    return zeros.scatter(-1, index, weights * _compute_decay(excess, grid))


def _raise_floor(sums: Tensor, distance: Tensor) -> Tensor:
    """The same sums above a floor that is higher by `distance` [B, H, chunks] nodes."""
    node_count, distance = sums.shape[4], distance.to(sums.device)[..., None]
    index = torch.arange(node_count, device=sums.device)
    decay = _compute_decay((distance - index).clamp(min=0).to(sums.dtype), NODE_GRIDS[sums.dtype])
    lowest = sums @ torch.where(index <= distance, decay, 0)[..., None]
    sources = torch.where(index == 0, node_count, (index + distance).clamp(max=node_count - 1))
    moved = torch.cat([sums, lowest], 4).gather(4, sources[..., None, :].expand_as(sums))
    return moved * ((index == 0) | (index + distance < node_count))[..., None, :]


def _accumulate_chunks(sums: Tensor, floors: Tensor) -> Tensor:
    """Add to each chunk's sums those of the chunks before it, doubling the reach in each round."""
    count = sums.shape[2]
    is_symbolic = isinstance(count, torch.SymInt)
    for round_index in range(_SYMBOLIC_ROUND_COUNT if is_symbolic else (count - 1).bit_length()):
        index = torch.arange(count, device=floors.device) - (1 << round_index)
        is_present, index = (index >= 0).to(sums.device)[:, None, None], index.clamp(min=0)
        distance = floors - floors.index_select(2, index)
        earlier = _raise_floor(sums.index_select(2, index.to(sums.device)), distance)
        sums = sums + torch.where(is_present, earlier, 0)
    return sums


def sum_earlier_chunks(
    sources: Tensor,
    targets: Tensor,
    position: Tensor,
    values: Tensor,
    table_indices: Sequence[int],
    carried: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """For each target, the sum of K(target - source) * value over the earlier chunks.

    Args:
        sources, targets, position: float64. `position` never falls.
        values: The sources' values.
        table_indices: `SIMILARITY` to sum with K, `SLOPE` with K', or both.
        carried: The node sums, [B, H, channels, nodes], of earlier tokens that end within a
            spacing of 0, and their rounding errors.

    Returns:
        The sums for each table, on a new first dimension. Then `carried` and the last
        position modulo the spacing, for the next call.
    """
    grid = NODE_GRIDS[values.dtype]
    ends = (position[..., -1].detach() / grid.spacing).floor()
    floors = ends.long() - grid.floor_distance  # once each chunk has been added
    if carried is None:
        zeros = values.new_zeros(*values.shape[:2], values.shape[4], grid.source_count)
        floor, total, error = floors[..., 0], zeros, zeros
    else:
        floor, (total, error) = torch.full_like(floors[..., 0], -grid.floor_distance), carried
    blocks: Any = [(sources / grid.spacing, targets / grid.spacing, values, floors)]
    if not isinstance(values.shape[2], torch.SymInt):
        blocks = zip(*(t.split(_CHUNKS_PER_BLOCK - 1, 2) for t in blocks[0]), strict=True)
    results, tables = [], _get_constants(values)[1]
    for sources, targets, values, floors in blocks:
        # Entry i of these sums and floors precedes chunk i, and the last follows them all.
        basis = _build_basis(sources - floors[..., None], grid.source_count, values)
        floor, floors = floors[..., -1], torch.cat([floor[..., None], floors], 2)
        inside = _accumulate_chunks(F.pad(values.mT @ basis, (0, 0, 0, 0, 1, 0)), floors)
        distances = floors - floors[..., 0, None]
        before = _raise_floor(total[:, :, None].expand_as(inside), distances)
        # A slice would make a symbolic length intractable.
        chunks = torch.arange(values.shape[2], device=floors.device)
        earlier = (before + inside).index_select(2, chunks.to(values.device))
        basis = _build_basis(
            targets - floors.index_select(2, chunks)[..., None], grid.target_count, values
        )
        results.append(torch.stack([basis @ (earlier @ tables[i]).mT for i in table_indices]))
        # Compensated summation. An error is dropped when the floor rises, which bounds the drift.
        is_unmoved = (distances[..., -1, None, None] == 0).to(values.device)
        addend = inside[:, :, -1] + torch.where(is_unmoved, error, 0)
        total = before[:, :, -1] + addend
        error = addend - (total - before[:, :, -1])
    return (
        torch.cat(results, 3),
        (total, error),
        position[:, :, -1, -1] - ends[..., -1] * grid.spacing,
    )
