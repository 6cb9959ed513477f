"""The evenly spaced nodes on which the linear-time backends sum earlier tokens.

A source token spreads its value over a few nodes around its key, with B-spline weights. A table
carries node sums to other nodes, and a target token gathers from those around its query. K is so
smooth that this matches it to rounding error. K' has a table of its own, so that the gradients of
a pair's key and query cancel exactly; the gradient of `step` sums them over the whole sequence.

Beyond a distance of `tail`, K is a constant times exp(-distance). So a source or a node that far
below every later target moves up to a floor, and a target that far above every source moves down
to a ceiling, each with that factor. This bounds the number of nodes.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lookthem.ops.log_ratio.reference import SCORE_LIMIT

MIN_DECAY_EXPONENT = -44.0  # A smaller factor counts as 0: it would make slow, subnormal products.

# For a causal sequence so far: the nodes' sums of weight * [x, 1], [B, H, nodes, D + 1]; their
# rounding errors, without which a long run of single tokens would drift; and the last position
# modulo the spacing, as two summands [B, H, 2].
State = tuple[Tensor, Tensor, Tensor]


class NodeGrid(NamedTuple):
    """All distances but `spacing` are in spacings. A coordinate c uses nodes from floor(c) up."""

    spacing: float
    order: int  # nodes per token
    tail: int
    floor_distance: int  # from a position down to the floor for the tokens after it
    source_count: int
    target_count: int


def _build_grid(spacing: float, order: int, tail: int) -> NodeGrid:
    limit = round(SCORE_LIMIT / spacing)
    source_count = 2 * limit + tail + order + 1
    return NodeGrid(spacing, order, tail, limit + tail, source_count, source_count + tail + order)


# K is within 2e-7 and K' within 2e-6 in float32, and both within 2e-12 in float64.
NODE_GRIDS = {torch.float32: _build_grid(0.25, 8, 28), torch.float64: _build_grid(0.125, 12, 112)}


@cache
def build_basis_polynomials(grid: NodeGrid) -> np.ndarray:
    """[power, node]: each node's B-spline weight, as a polynomial in a coordinate's fraction."""
    fraction = np.polynomial.Polynomial([0, 1])
    weights = [fraction**0]
    for degree in range(1, grid.order):
        padded: list[Any] = [0, *weights, 0]
        weights = [
            ((fraction + degree - k) * padded[k] + (k + 1 - fraction) * padded[k + 1]) / degree
            for k in range(degree + 1)
        ]
    return np.stack([weight.coef for weight in weights], 1)


@cache
def build_tables(grid: NodeGrid) -> np.ndarray:
    """[2, 2 R + 1]: K and K' deconvolved by both B-splines, at target - source = -R to R."""
    size = 1 << math.ceil(math.log2(8 * grid.target_count))
    frequency = np.fft.fftfreq(size)
    ratio = np.exp(-np.abs(frequency * size * grid.spacing))
    similarity = np.tanh(ratio) + np.tanh(1 / ratio) - 1
    slope = np.sign(frequency) * (
        (1 - np.tanh(1 / ratio) ** 2) / ratio - ratio * (1 - np.tanh(ratio) ** 2)
    )
    spectra = np.fft.fft([similarity, slope]) / np.sinc(frequency) ** (2 * grid.order)
    radius = grid.target_count + 16  # kernels compute whole tiles
    return np.fft.ifft(spectra).real[:, np.arange(-radius, radius + 1)]


def get_state_shapes(
    batch: int, heads: int, features: int, dtype: torch.dtype
) -> list[tuple[int, ...]]:
    sums = batch, heads, NODE_GRIDS[dtype].source_count, features + 1
    return [sums, sums, (batch, heads, 2)]
