"""Device functions for K, and for the nodes that `grids` describes."""

import math

import triton
import triton.language as tl

from lookthem.ops.log_ratio.triton import grids
from lookthem.ops.triton.tiles import Tile, Tiles, copy_layout, create_mma_zeros

LOG2_E = tl.constexpr(math.log2(math.e))
SQRT_TAU = tl.constexpr(math.sqrt(math.tau))
NODE_BLOCK = tl.constexpr(64)
POLYNOMIALS = tl.constexpr(grids.POLYNOMIALS)


@triton.constexpr_function
def _get_polynomial(is_coarse: bool, blur_count: int, derivative: int) -> tuple:
    return POLYNOMIALS.value[is_coarse][blur_count][derivative]


@triton.jit
def _evaluate_polynomial(
    argument: Tile, DERIVATIVE: tl.constexpr, BLUR_COUNT: tl.constexpr, GRID: tl.constexpr
) -> Tile:
    COEFFICIENTS: tl.constexpr = _get_polynomial(GRID.is_coarse, BLUR_COUNT, DERIVATIVE)
    total = COEFFICIENTS[0]
    for k in tl.static_range(1, len(COEFFICIENTS)):
        total = total * argument + COEFFICIENTS[k]
    return total


@triton.jit
def compute_similarity(z: Tile, BLUR_COUNT: tl.constexpr, GRID: tl.constexpr) -> Tiles:
    """K(z) and -dK/dz between two points, of which BLUR_COUNT are nodes.

    A coarse grid takes z in units of ln 2. A product with -1 compiles to nothing, unlike `-`.
    """
    if GRID.is_coarse:
        peak = tl.exp2(tl.abs(z) * -1.0)
        odd_peak = peak
    else:
        decay = tl.exp2(tl.abs(z) * -LOG2_E)
        inverse = 1 / (1 + decay)
        peak = 4 * decay * inverse * inverse
        odd_peak = peak * (1 - decay) * inverse
    similarity = peak * _evaluate_polynomial(2 * peak - 1, 0, BLUR_COUNT, GRID)
    magnitude = odd_peak * _evaluate_polynomial(2 * peak - 1, 1, BLUR_COUNT, GRID)
    # The slope's magnitude is below |z|, so one instruction gives it the sign of z.
    return similarity, tl.clamp(z, -magnitude, magnitude, tl.PropagateNan.ALL)


@triton.jit
def compute_origin(position: Tile, GRID: tl.constexpr) -> Tile:
    """The coordinate of the lowest node in spacings, for a state at a float64 `position`."""
    return tl.floor(position * (1 / GRID.spacing)) - GRID.lower_count


@triton.jit
def compute_node_ranks(slots: Tile, origin: Tile, GRID: tl.constexpr) -> Tile:
    """For each ring buffer slot, how many nodes lie below its node."""
    return (slots - origin.to(tl.int64).to(tl.int32)) & (GRID.node_count - 1)


@triton.jit
def compute_basis(ranks: Tile, offsets: Tile, scales: Tile, GRID: tl.constexpr) -> Tile:
    """[tokens, nodes] weights, times `scales`, of tokens `offsets` spacings above the origin."""
    clamped = tl.maximum(offsets, GRID.margin * 1.0)
    scales *= tl.exp2((offsets - clamped) * (GRID.spacing * LOG2_E)) / (GRID.deviation * SQRT_TAU)
    distance = clamped[:, None] - ranks.to(tl.float32)[None, :]
    distance = copy_layout(distance, create_mma_zeros(distance.shape[0], distance.shape[1]))
    return scales[:, None] * tl.exp2(distance * distance * (-0.5 * LOG2_E / GRID.deviation**2))


@triton.jit
def split_coordinates(coordinates: Tile, GRID: tl.constexpr) -> Tiles:
    """float64 coordinates as two float32 terms, of which the first subtract exactly.

    A coarse grid has only the first, in units of ln 2.
    """
    leading = coordinates * LOG2_E if GRID.is_coarse else tl.floor(coordinates * 256) * (1 / 256)
    return leading.to(tl.float32), (coordinates - leading).to(tl.float32)
