"""The "torch-grid" backend: linear time in plain PyTorch, for devices that have no kernel.

With r = 1 / d, both passes multiply matrices of pairs, tanh(r_i a_j) or its slope, by one vector
per token. Pairs within a chunk of tokens are computed directly. Pairs across chunks are
interpolated in log |r_i| from fixed nodes, so their matrix is `basis @ tanh(a * nodes).mT`. No sum
includes a token's pair with itself, so nothing has to be subtracted.

A panel is the range of |r| that one polynomial covers, and a window is the few panels of one matrix
product. A causal forward pass uses windows of fixed range and shape, so that a later token in
another window only adds exact zeros to earlier outputs. Listing the occupied panels is the only
host synchronisation. During the capture of a CUDA graph, every panel counts as occupied.

Per-token tensors are [B * H * chunk_count, chunk_size, D or 1].
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lookthem.ops.masking import zero_padding
from lookthem.ops.precision import disable_autocast
from lookthem.ops.ratio.reference import EPSILON

CHUNK_SIZE = 64
SCAN_RADIX = 16
OCTAVES_PER_PANEL = 3
PANELS_PER_WINDOW = 4
TANH_NODE_COUNTS = {torch.float32: 14, torch.float64: 30}  # per panel
SLOPE_NODE_COUNTS = {torch.float32: 20, torch.float64: 36}
FIRST_PANEL = -1  # of an aligned window, so that two windows cover |d| from 5e-7 to 8
SATURATION = 20.0  # the |z| above which the slope of tanh(z) is taken as 0


def _split_chunks(values: Tensor, chunk_size: int) -> Tensor:
    """Reshape [S, N, D] to [S * chunk_count, chunk_size, D], with zero padding."""
    if padding := -values.shape[1] % chunk_size:
        values = F.pad(values, (0, 0, 0, padding))
    return values.reshape(-1, chunk_size, values.shape[2])


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    if right.shape[2] > 1:
        return left @ right
    # BLAS is 5 times as fast with a row vector as with a column vector.
    return (right.reshape(len(right), 1, -1) @ left.mT).view(len(right), -1, 1)


def _sum_selected_rows(values: Tensor, pair_mask: Tensor) -> Tensor:
    """For each row of [S, N, D] `values`, sum the earlier, later or other rows, as in `pair_mask`.

    Unlike `cumsum`, matrix products are fast along this dimension and deterministic on a GPU.
    """
    sequence_count, length, width = values.shape
    chunks = _split_chunks(values, size := min(length, SCAN_RADIX))
    sums = _multiply_matrices(pair_mask[:size, :size].expand(len(chunks), -1, -1), chunks)
    if length > size:
        totals = chunks.sum(1).view(sequence_count, -1, width)
        sums += _sum_selected_rows(totals, pair_mask).reshape(-1, 1, width)
    return sums.view(sequence_count, -1, width)[:, :length]


class _Tokens:
    """A call's inputs in chunks. Padding has x, w, c and `scale` of 0, so it adds to no sum."""

    def __init__(self, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool) -> None:
        batch_size, self.length, self.head_count, _ = x.shape
        self.sequence_count, self.dtype = batch_size * self.head_count, coefficients.dtype
        self.mask, self.chunk_size = mask, min(self.length, CHUNK_SIZE)
        self.chunk_slices = slice(self.chunk_size), slice(self.chunk_size)
        lower = coefficients.new_ones(CHUNK_SIZE, CHUNK_SIZE).tril(-1)
        self.pair_mask = lower if causal else lower + lower.T  # 1 where token i attends to token j
        self.x, is_real = self.split_chunks(x), self.split_chunks(torch.ones_like(x[..., :1]))
        a, d, self.w, self.c = map(self.split_chunks, coefficients[..., None].unbind(2))
        largest = torch.finfo(self.dtype).max  # stands for 1 / 0, where tanh(r a) is the sign of a
        self.a = a.clamp(-largest, largest)
        self.r = torch.where(is_real > 0, 1 / (d + EPSILON), 1).clamp(-largest, largest)
        counts = self.sum_rows(is_real, self.pair_mask)
        self.scale = torch.where(counts > 0, is_real / (2 * counts), 0)

    def split_chunks(self, values: Tensor) -> Tensor:
        """Convert [B, N, H, D] `values` to chunks."""
        values = zero_padding(values, self.mask).to(self.dtype).transpose(1, 2).flatten(0, 1)
        return _split_chunks(values, self.chunk_size).contiguous()

    def merge_chunks(self, chunks: Tensor) -> Tensor:
        values = chunks.reshape(self.sequence_count, -1, chunks.shape[2])[:, : self.length]
        return zero_padding(values.unflatten(0, (-1, self.head_count)).transpose(1, 2), self.mask)

    def sum_rows(self, values: Tensor, pair_mask: Tensor) -> Tensor:
        """Apply `_sum_selected_rows` to each whole sequence."""
        rows = values.reshape(self.sequence_count, -1, values.shape[2])
        return _sum_selected_rows(rows, pair_mask).reshape(values.shape)

    def compute_states(self, factor: Tensor, values: Tensor, pair_mask: Tensor) -> Tensor:
        """For each chunk, sum `factor.mT @ values` over the chunks that `pair_mask` selects."""
        states = _multiply_matrices(factor.mT, values)
        return self.sum_rows(states.flatten(1)[:, None], pair_mask).view_as(states)

    def sum_over_a(
        self, values: Tensor, pair_mask: Tensor, basis: Tensor | None, table: Tensor
    ) -> Tensor:
        """Sum `f(a_j, r_i) values_j` over j, where `table` holds f(a, nodes)."""
        if basis is None:
            return _multiply_matrices(table.mT * pair_mask[self.chunk_slices], values)
        return _multiply_matrices(basis, self.compute_states(table, values, pair_mask))

    def sum_over_r(
        self, values: Tensor, pair_mask: Tensor, basis: Tensor | None, *tables: Tensor
    ) -> list[Tensor]:
        """Sum `f(a_i, r_j) values_j` over j, for each of `tables`."""
        if basis is None:
            return [_multiply_matrices(t * pair_mask[self.chunk_slices], values) for t in tables]
        states = self.compute_states(basis, values, pair_mask)
        return [_multiply_matrices(table, states) for table in tables]

    def mask_nonfinite_values(self) -> Tensor:
        """Zero the tokens that hold NaN or could overflow a sum, and return 1 for each of them.

        Otherwise 0 * NaN in a matrix product would carry them to earlier outputs.
        """
        bound = (self.x.abs().amax(2, keepdim=True) + 1) * (self.w.abs() + self.c.abs())
        is_finite = (bound * (4 * self.length) + 0 * self.a + 0 * self.r).isfinite()
        self.x, self.a, self.w, self.c = (
            torch.where(is_finite, values, 0) for values in (self.x, self.a, self.w, self.c)
        )
        self.r = torch.where(is_finite, self.r, 1)
        return (~is_finite).to(self.dtype)


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, which forbids host synchronisation."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _list_windows(panels: Tensor, panel_limit: int, alignment: int) -> Sequence[Tensor]:
    """Split into windows the runs of `alignment` panels that some token occupies."""
    if is_capturing(panels):
        occupied = torch.arange(-panel_limit, panel_limit + 1, device=panels.device)
    else:
        runs = ((panels - FIRST_PANEL) // alignment).unique()[:, None]
        occupied = runs * alignment + torch.arange(alignment, device=panels.device) + FIRST_PANEL
    return occupied.to(panels.dtype).view(-1, 1).split(PANELS_PER_WINDOW)


def _generate_bases(
    tokens: _Tokens, node_count: int, alignment: int
) -> Iterator[tuple[Tensor | None, Tensor]]:
    """Yield `(basis, nodes)`: within chunks, whose nodes are their own r, then for each window."""
    r = tokens.r
    yield None, r.mT
    if tokens.length == tokens.chunk_size:
        return
    largest = torch.finfo(r.dtype).max
    indices = torch.arange(node_count, dtype=r.dtype, device=r.device)
    angles = (indices + 0.5) * (math.pi / node_count)
    node_octaves = (1 + angles.cos()) * (OCTAVES_PER_PANEL / 2)  # Chebyshev nodes

    panel_limit = int(math.log2(largest)) // OCTAVES_PER_PANEL
    panels = (r.abs().log2() / OCTAVES_PER_PANEL).floor().nan_to_num(0)
    panels = panels.clamp(-panel_limit, panel_limit)
    octaves = (r.abs() / torch.exp2(panels * OCTAVES_PER_PANEL)).log2().clamp(min=-1e-3)
    distances = octaves - node_octaves
    # The barycentric formula for the Lagrange polynomials. A token on a node gets that node alone.
    weights = angles.sin() * (1 - indices % 2 * 2) / distances.masked_fill_(distances == 0, 1e-20)
    weights *= r.sign() / weights.sum(2, keepdim=True)

    for window in _list_windows(panels, panel_limit, alignment):
        basis = (panels[..., None] == window).to(r.dtype) * weights[:, :, None]
        nodes = torch.exp2(window * OCTAVES_PER_PANEL) * torch.exp2(node_octaves)
        yield basis.flatten(2), nodes.flatten().clamp(max=largest)


def _zero_singular_reciprocals(r: Tensor) -> Tensor:
    """Return `r`, with 0 where it stands for 1 / 0, which has no derivative."""
    return torch.where(r.abs() > torch.finfo(r.dtype).max ** 0.5, 0, r)


def _compute_slope(a: Tensor, r: Tensor) -> Tensor:
    """Compute r sech²(r a). `1 - tanh²` would have an absolute error, which a large r amplifies."""
    exponent = torch.threshold_((-2 * a.abs()) * r.abs(), -2 * SATURATION, -math.inf)
    sigmoid = exponent.sigmoid_()
    return sigmoid.addcmul_(sigmoid, sigmoid, value=-1).mul_(4 * _zero_singular_reciprocals(r))


def _dot_rows(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(2, keepdim=True)


def forward(x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    with disable_autocast(x):
        tokens = _Tokens(x, coefficients, mask, causal)
        nonfinite, pair_mask = tokens.mask_nonfinite_values(), tokens.pair_mask
        y = tokens.sum_rows(tokens.c * tokens.x, pair_mask)
        gate, wx = tokens.sum_rows(tokens.c, pair_mask), tokens.w * tokens.x
        alignment = PANELS_PER_WINDOW if causal else 1
        for basis, nodes in _generate_bases(tokens, TANH_NODE_COUNTS[tokens.dtype], alignment):
            tanh = (tokens.a * nodes).tanh_()
            y += tokens.sum_over_a(wx, pair_mask, basis, tanh)
            gate += tokens.sum_over_r(tokens.w, pair_mask, basis, tanh)[0]
        gate.masked_fill_(nonfinite + tokens.sum_rows(nonfinite, pair_mask) > 0, torch.nan)
        y.addcmul_(gate, tokens.x).mul_(tokens.scale)
    return tokens.merge_chunks(y).to(x.dtype).contiguous()


def backward(
    grad: Tensor, x: Tensor, coefficients: Tensor, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor]:
    with disable_autocast(x):
        tokens = _Tokens(x, coefficients, mask, causal)
        a, w, pair_mask = tokens.a, tokens.w, tokens.pair_mask
        g = tokens.split_chunks(grad) * tokens.scale
        dgate, awx = _dot_rows(g, tokens.x), a * w * tokens.x
        gate = tokens.sum_rows(tokens.c, pair_mask)
        dwx, dw, da, dlog_r = (torch.zeros_like(like) for like in (g, w, w, w))
        for basis, nodes in _generate_bases(tokens, SLOPE_NODE_COUNTS[tokens.dtype], 1):
            tanh, slope = (a * nodes).tanh_(), _compute_slope(a, nodes)
            tanh_w, slope_w = tokens.sum_over_r(w, pair_mask, basis, tanh, slope)
            tanh_g, slope_g = tokens.sum_over_r(g, pair_mask.T, basis, tanh, slope)
            gate += tanh_w
            dwx += tanh_g
            da += w * _dot_rows(tokens.x, slope_g) + dgate * slope_w
            dw += tokens.sum_over_a(dgate, pair_mask.T, basis, tanh)
            dlog_r += _dot_rows(g, tokens.sum_over_a(awx, pair_mask, basis, slope))
            dlog_r += w * tokens.sum_over_a(a * dgate, pair_mask.T, basis, slope)
        dcx = tokens.sum_rows(g, pair_mask.T)
        dd = -_zero_singular_reciprocals(tokens.r) * dlog_r
        dw += _dot_rows(tokens.x, dwx)
        dc = _dot_rows(tokens.x, dcx) + tokens.sum_rows(dgate, pair_mask.T)
        dx = dwx.mul_(w).addcmul_(tokens.c, dcx).addcmul_(gate, g)
    dcoefficients = tokens.merge_chunks(torch.cat([da, dd, dw, dc], 2)).mT
    return tokens.merge_chunks(dx).to(x.dtype).contiguous(), dcoefficients.contiguous()
