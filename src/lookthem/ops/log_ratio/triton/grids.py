"""The node grids, and the polynomials that evaluate K between tokens and nodes.

A token at coordinate c (its position plus `log_a` or `log_d`) spreads over evenly spaced nodes with
Gaussian weights. K is so smooth that a slightly sharpened K1 undoes this blur, for any q:

    K(c - q) = sum over nodes m of  gaussian(node_m - c) * K1(node_m - q)

So a run of tokens is equivalent to a fixed number of weighted nodes, its state. K2 does the same
between two states. Positions only increase, so the nodes cover a window that slides with them. K is
exp(-|z|) for whatever lies below the window, which is therefore folded into the lowest nodes.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev

from lookthem.ops.log_ratio.reference import SCORE_LIMIT, compute_similarity

Polynomial = tuple[float, ...]  # constant term last


class NodeGrid(NamedTuple):
    """All distances but `spacing` are in spacings."""

    node_count: int  # a power of two, since a state is a ring buffer
    spacing: float
    deviation: float  # of the Gaussian
    margin: int  # between a token and either end of the window
    lower_count: int  # nodes below the current position
    is_coarse: bool  # whether the polynomials are the cheaper kind, and a coordinate is one float32


def _create_grid(
    node_count: int, spacing: float, deviation: float, margin: int, is_coarse: bool
) -> NodeGrid:
    upper_count = math.ceil(SCORE_LIMIT / spacing) + 2 + margin
    return NodeGrid(node_count, spacing, deviation, margin, node_count - upper_count, is_coarse)


def _compute_features(z: np.ndarray, is_coarse: bool) -> tuple[np.ndarray, np.ndarray]:
    """K is `peak * polynomial(2 peak - 1)`, and -K' is that form times `odd_factor`."""
    if is_coarse:
        return np.exp(-np.abs(z)), np.sign(z)
    return np.cosh(z / 2) ** -2, np.tanh(z / 2)


def _fit_polynomials(
    grid: NodeGrid, blur_count: int, degrees: tuple[int, int]
) -> tuple[Polynomial, ...]:
    """K0, K1 or K2 and its negated derivative, by least squares on the error relative to K."""
    distances = 12 * torch.linspace(0, 1, 400, dtype=torch.float64, device="cpu")[1:] ** 2
    similarity = compute_similarity(distances).numpy()
    differences = compute_similarity(distances - 1e-5) - compute_similarity(distances + 1e-5)
    targets = similarity, differences.numpy() / 2e-5

    generator = np.random.default_rng(0)
    z, weights = distances.numpy()[:, None], 1 / similarity[:, None]
    for _ in range(blur_count):
        offsets = np.arange(-6, 7) - generator.uniform(-0.5, 0.5, (len(z), 1, 1))
        density = np.exp(-0.5 * (offsets / grid.deviation) ** 2) / grid.deviation
        weights = (weights[..., None] * density / math.sqrt(math.tau)).reshape(len(z), -1)
        z = (z[..., None] + offsets * grid.spacing).reshape(len(z), -1)

    peak, odd_factor = _compute_features(z, grid.is_coarse)
    polynomials = []
    for degree, factor, target in zip(degrees, (peak, peak * odd_factor), targets, strict=True):
        design = np.einsum(
            "pn,pnk->pk", weights * factor, chebyshev.chebvander(2 * peak - 1, degree)
        )
        solution = np.linalg.lstsq(design, target / similarity)[0]
        polynomials.append(tuple(chebyshev.cheb2poly(solution)[::-1].astype(np.float32).tolist()))
    return tuple(polynomials)


FINE_GRID = _create_grid(128, 1 / 4, 0.95, 4, is_coarse=False)
COARSE_GRID = _create_grid(64, 15 / 32, 0.68, 2, is_coarse=True)

# By `is_coarse`, then by how many of the two points are nodes: the polynomials of K and of -K'.
POLYNOMIALS = tuple(
    tuple(_fit_polynomials(grid, count, degrees[count]) for count in range(3))
    for grid, degrees in (
        (FINE_GRID, [(14, 15)] * 3),
        (COARSE_GRID, [(5, 6), (6, 7), (6, 9)]),
    )
)
