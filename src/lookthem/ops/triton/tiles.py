"""Device functions that several operators' kernels use."""

from typing import TypeAlias

import triton
import triton.language as tl

# A tile has any shape, and may hold pointers. Triton's compiler rejects `type` statements' aliases.
Tile: TypeAlias = tl.tensor  # noqa: UP040
Tiles: TypeAlias = tl.tuple  # noqa: UP040


@triton.jit
def convert_to_mask(condition: Tile) -> Tile:
    """A scalar comparison that can be broadcast. Triton 3.9's interpreter would give integers."""
    return tl.where(condition, True, False)


@triton.jit
def _locate_tile(base: Tile, rows: Tile, height: Tile, columns: Tile, width: Tile) -> Tiles:
    in_bounds = (rows < height)[:, None] & (columns < width)[None, :]
    return base + (rows[:, None] * width + columns[None, :]), in_bounds


@triton.jit
def load_tile(base: Tile, rows: Tile, height: Tile, columns: Tile, width: Tile) -> Tile:
    """A tile of a contiguous [height, width] matrix, with zeros outside the matrix."""
    pointers, in_bounds = _locate_tile(base, rows, height, columns, width)
    return tl.load(pointers, in_bounds, 0.0)


@triton.jit
def store_tile(
    base: Tile, rows: Tile, height: Tile, columns: Tile, width: Tile, tile: Tile
) -> None:
    pointers, in_bounds = _locate_tile(base, rows, height, columns, width)
    tl.store(pointers, tile, in_bounds)


@triton.jit
def compute_tanh(z: Tile, DTYPE: tl.constexpr) -> Tiles:
    """tanh(z) and its derivative, as accurate as DTYPE needs. The derivative does reach 0."""
    if DTYPE.is_bf16():
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [z], tl.float32, is_pure=True, pack=1
        )
        slope = 1 - tanh * tanh
    else:
        decay = tl.exp2(tl.abs(z) * -2.8853900817779268)  # exp(-2 |z|)
        inverse = 1 / (1 + decay)
        magnitude = 1 - 2 * decay * inverse
        slope = 4 * decay * inverse * inverse
        # That difference cancels near 0, where a fitted polynomial replaces it.
        clamped = tl.minimum(tl.maximum(z, -1.0), 1.0)
        square = clamped * clamped
        series = (-0.00570404252 * square + 0.0206378615) * square - 0.0537391565
        series = (series * square + 0.133314318) * square - 0.333332813
        polynomial = clamped + clamped * square * series
        tanh = tl.where(tl.abs(z) < 0.625, polynomial, tl.where(z < 0, -magnitude, magnitude))
    return tanh, slope


@triton.jit
def create_mma_zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """Zeros in the tensor cores' layout, which every tile computed from them inherits. Triton would
    otherwise recompute such a tile for each use, in up to five times the instructions."""
    return tl.dot(tl.zeros([ROWS, 16], tl.float16), tl.zeros([16, COLUMNS], tl.float16))


@triton.jit
def copy_layout(tile: Tile, source: Tile) -> Tile:
    """`tile` in the register layout of `source`. LLVM removes the selection, but Triton doesn't."""
    return tl.where(tl.arange(0, tile.shape[1])[None, :] >= 0, tile, source)


@triton.jit
def matmul(left: Tile, right: Tile, DTYPE: tl.constexpr) -> Tile:
    """A product accumulated in float32. float16 uses tf32: the same mantissa, with more range."""
    if DTYPE.is_bf16():
        product = tl.dot(left.to(DTYPE), right.to(DTYPE))
    else:
        PRECISION: tl.constexpr = "tf32" if DTYPE.is_fp16() else "tf32x3"
        product = tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision=PRECISION)
    return product
