"""Splits tanh(a / d) into a factor that depends on a and one that depends on d.

The axis log2 |d| is divided into fixed panels, each with 8 nodes, and

    tanh(a / d) = sum over nodes m of  tanh(a / d_m) * basis_m(d)

where `basis` holds the signed Lagrange weights on d's own panel, and 0 on the others. Eight panels
make a window, which is as many nodes as a program handles at once. A sequence costs one pass for
each window that holds one of its denominators, so any range is exact, and outliers cost little.
"""

import triton
import triton.language as tl

from lookthem.ops.ratio.triton.tokens import Tokens
from lookthem.ops.triton.tiles import Tile, Tiles, compute_tanh, create_mma_zeros

NODE_COUNT = tl.constexpr(64)
# On [0, 1], rounded to numbers that float32 represents exactly.
CHEBYSHEV_NODES = tl.constexpr(tuple(k / 512 for k in (5, 43, 114, 206, 306, 398, 469, 507)))
# Octave 0 starts at 2 ** -OCTAVE_BIAS. The typical range, 2 ** -26 to 2 ** 6, is whole windows.
OCTAVE_BIAS = tl.constexpr(122)
FIRST_TYPICAL_OCTAVE = tl.constexpr(OCTAVE_BIAS.value - 26)
TYPICAL_OCTAVE_COUNT = tl.constexpr(32)
MAX_WINDOWS = tl.constexpr(31)  # at one octave per panel; their bits fit in an int32


@triton.jit
def _locate_panel(d: Tile, OCTAVES: tl.constexpr) -> Tiles:
    """The panel of each denominator, its offset there from 0 to 1, and its sign (NaN for NaN)."""
    # Adding the epsilon leaves no number between 0 and 2 ** -47, so the lowest panel holds only 0.
    magnitude = tl.where(d == d, tl.minimum(tl.maximum(tl.abs(d), 2.0**-120), 2.0**120), 1.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    octave = (bits >> 23) - 127 + OCTAVE_BIAS
    mantissa = ((bits & 0x7FFFFF) | 0x3F800000).to(tl.float32, bitcast=True)
    offset = ((octave % OCTAVES).to(tl.float32) + tl.log2(mantissa)) * (1 / OCTAVES)
    return octave // OCTAVES, offset, tl.where(d < 0, -1.0, tl.where(d >= 0, 1.0, d))


@triton.jit
def compute_window_bits(d: Tile, OCTAVES: tl.constexpr) -> Tile:
    """For each denominator, an integer with the bit of its window set."""
    return 1 << (_locate_panel(d, OCTAVES)[0] // 8)


@triton.jit
def _compute_largest_reciprocal(panel: Tile, OCTAVES: tl.constexpr) -> Tile:
    return tl.exp2((panel * -OCTAVES + OCTAVE_BIAS).to(tl.float32))


@triton.jit
def _compute_lagrange_numerator(offset: Tile, node: Tile) -> Tile:
    product = 1.0
    for k in tl.static_range(8):
        product *= tl.where(node == k, 1.0, offset - CHEBYSHEV_NODES[k])
    return product


@triton.jit
def compute_factors(
    tokens: Tokens, window: Tile, OCTAVES: tl.constexpr, DTYPE: tl.constexpr
) -> Tiles:
    """tanh(a / d_m), its derivative by a, and basis_m(d): each [tokens, NODE_COUNT]."""
    column = tl.arange(0, NODE_COUNT)[None, :]
    node, panel = column % 8, window * 8 + column // 8
    node_offset = tl.zeros(node.shape, tl.float32)
    for k in tl.static_range(8):
        node_offset = tl.where(node == k, CHEBYSHEV_NODES[k], node_offset)
    r = _compute_largest_reciprocal(panel, OCTAVES) * tl.exp2(node_offset * -OCTAVES)
    zeros = create_mma_zeros(tokens.a.shape[0], NODE_COUNT)
    tanh, slope = compute_tanh(tokens.a[:, None] * r + zeros, DTYPE)

    own_panel, offset, sign = _locate_panel(tokens.d, OCTAVES)
    normalizer = 1 / _compute_lagrange_numerator(node_offset, node)
    weights = _compute_lagrange_numerator(offset[:, None], node) * normalizer * sign[:, None]
    basis = tl.where(tl.where(tokens.is_real, own_panel, -1)[:, None] == panel, weights, zeros)
    return tanh, slope * tl.where(window == 0, 0.0, r), basis


@triton.jit
def _is_unsaturated(a: Tile, panel: Tile, OCTAVES: tl.constexpr) -> Tile:
    """Whether tanh(a / d) varies with d anywhere on a panel."""
    return (a != 0) & (tl.abs(a) * _compute_largest_reciprocal(panel + 1, OCTAVES) < 10)


@triton.jit
def compute_panel_flags(tokens: Tokens, window: Tile, OCTAVES: tl.constexpr) -> Tile:
    """[tokens, 16]: whether d is on each panel of the window, then whether a is unsaturated."""
    column = tl.arange(0, 16)[None, :]
    panel = window * 8 + column % 8
    on_panel = (_locate_panel(tokens.d, OCTAVES)[0][:, None] == panel) & tokens.is_real[:, None]
    is_unsaturated = _is_unsaturated(tokens.a[:, None], panel, OCTAVES)
    return tl.where(column < 8, on_panel, is_unsaturated).to(tl.float32)


@triton.jit
def find_singleton_panels(
    tokens: Tokens, panel_counts: Tile, window: Tile, OCTAVES: tl.constexpr
) -> Tiles:
    """Given summed panel flags: whether each token's panel is in the window, whether its d is the
    only one on that panel, and whether its a is the only one that is unsaturated there."""
    singleton_bits = tl.sum((tl.sum(panel_counts, 0) == 1).to(tl.int32) << tl.arange(0, 16))
    panel = _locate_panel(tokens.d, OCTAVES)[0]
    in_window = panel // 8 == window
    bits = tl.where(in_window, singleton_bits >> (panel % 8), 0)
    is_only_a = ((bits & 256) != 0) & _is_unsaturated(tokens.a, panel, OCTAVES)
    return in_window, (bits & 1) != 0, is_only_a
