"""The mixers that the package lacks. Each maps [B, N, dim] to the same through `out_proj`."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lookthem import LogRatioAttention
from lookthem.models.mixers import SoftmaxAttention
from lookthem.ops.log_ratio.reference import DENOMINATOR_OFFSET, transpose_column_heads
from lookthem.ops.precision import disable_autocast

_CHUNK_SIZE = 64
_CONVOLUTION_SIZE = 4
_MAX_EXPONENT = 60.0


def normalize_rms(x: Tensor) -> Tensor:
    with disable_autocast(x):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6)


class CausalConvolution(nn.Module):
    """Depthwise, over a token and the three before it."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(_CONVOLUTION_SIZE, dim) - 0.5)

    def forward(self, x: Tensor) -> Tensor:
        padded, weight = F.pad(x, (0, 0, _CONVOLUTION_SIZE - 1, 0)), self.weight.to(x.dtype)
        terms = [padded[:, i : i + x.shape[1]] * weight[i] for i in range(_CONVOLUTION_SIZE)]
        return sum(terms[1:], terms[0])


class ConvolutionMixer(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.convolution, self.out_proj = CausalConvolution(dim), nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out_proj(self.convolution(x))


class ConvolutionalAttention(SoftmaxAttention):
    """Causal softmax attention after a short convolution, which joins each key to its value."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__(dim, num_heads)
        self.convolution = CausalConvolution(dim)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.convolution(x), causal=True)


class RotaryAttention(SoftmaxAttention):
    """Causal softmax attention with normalised queries and keys, and rotary positions."""

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).unbind(2)  # [B, N, H, D]
        frequencies = torch.logspace(0, -4, q.shape[3] // 2, device=x.device)
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * frequencies
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        q, k = (
            torch.cat([first * cos - second * sin, first * sin + second * cos], 3)
            for first, second in (normalize_rms(q).chunk(2, 3), normalize_rms(k).chunk(2, 3))
        )
        y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
        return self.out_proj(y.transpose(1, 2).flatten(2))


class RelativeBiasAttention(SoftmaxAttention):
    """Softmax attention on a square grid, with a learned bias for each head and offset.

    The bias starts as a penalty on distance, with a different slope for each head.
    """

    def __init__(self, dim: int, num_heads: int, side: int) -> None:
        super().__init__(dim, num_heads)
        offsets = torch.cartesian_prod(*[torch.arange(1 - side, side)] * 2)
        cells = torch.cartesian_prod(*[torch.arange(side)] * 2)
        is_offset = ((cells[:, None] - cells).flatten(0, 1) == offsets[:, None]).all(2)
        self.register_buffer("is_offset", is_offset.float())  # [offsets, N * N]
        slopes = torch.logspace(1, -3, num_heads, base=2)[:, None]
        self.bias = nn.Parameter(-slopes * offsets.float().norm(dim=1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        bias = (self.bias @ self.is_offset).view(1, -1, x.shape[1], x.shape[1])
        y = F.scaled_dot_product_attention(q, k, v, bias)
        return self.out_proj(y.transpose(1, 2).flatten(2))


def scan_chunks(queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor) -> Tensor:
    """Mamba-2's chunked form of `state = decay * state + key ⊗ value; y = query @ state`.

    Args:
        queries, keys: [B, N, S], shared by the heads.
        values: [B, N, H, D].
        log_decay: [B, N, H], in float32.
    """
    length, dtype = values.shape[1], values.dtype
    size = min(_CHUNK_SIZE, length)
    queries, keys, values, log_decay = (
        F.pad(t, (0, 0) * (t.ndim - 2) + (0, -length % size)).unflatten(1, (-1, size))
        for t in (queries, keys, values, log_decay)
    )

    def compute_decay_matrix(totals: Tensor) -> Tensor:
        return (totals[..., None] - totals[..., None, :]).clamp(max=0).exp().tril().to(dtype)

    totals = log_decay.cumsum(2)  # [B, chunks, size, H]
    scores = (queries @ keys.mT)[:, :, None] * compute_decay_matrix(totals.mT)
    y = (scores @ values.transpose(2, 3)).transpose(2, 3)
    if values.shape[1] > 1:
        decayed = values * (totals[:, :, -1:] - totals).exp().to(dtype)[..., None]
        states = (keys.mT @ decayed.flatten(3)).unflatten(3, values.shape[3:])
        chunk_decay = compute_decay_matrix(totals[:, :, -1].cumsum(1).mT)
        previous = F.pad(chunk_decay, (0, 0, 1, 0))[:, :, :-1]
        states = torch.einsum("bhij,bjshd->bishd", previous, states)
        y = y + (queries @ states.flatten(3)).view(y.shape) * totals.exp().to(dtype)[..., None]
    return y.flatten(1, 2)[:, :length]


class Mamba2Mixer(nn.Module):
    """Mamba-2's layer (Dao and Gu, 2024) with no expansion, since an MLP follows it."""

    def __init__(self, dim: int, num_heads: int, state_size: int) -> None:
        super().__init__()
        self.sizes = dim, state_size, state_size
        self.in_proj = nn.Linear(dim, dim + sum(self.sizes), bias=False)
        self.step_proj = nn.Linear(dim, num_heads, bias=False)
        self.convolution = CausalConvolution(sum(self.sizes))
        self.step_bias = nn.Parameter(torch.logspace(-3, -1, num_heads).expm1().log())
        self.log_rate = nn.Parameter(torch.linspace(1, 16, num_heads).log())
        self.skip = nn.Parameter(torch.ones(num_heads, 1))
        self.out_proj = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, inputs = self.in_proj(x).tensor_split([x.shape[2]], 2)
        values, keys, queries = F.silu(self.convolution(inputs)).split(self.sizes, 2)
        values = values.unflatten(2, (len(self.skip), -1))
        step = F.softplus(self.step_proj(x).float() + self.step_bias)
        scaled = values * step.to(values.dtype)[..., None]
        y = scan_chunks(queries, keys, scaled, -step * self.log_rate.exp())
        y = y + self.skip.to(values.dtype) * values
        return self.out_proj(normalize_rms(y.flatten(2) * F.silu(gate)))


class NoTanhAttention(LogRatioAttention):
    """The control: `LogRatioAttention` with K(z) = exp(z), the ratio without tanh.

    That K is a key's factor times a query's, so the sums take linear time in plain PyTorch.
    """

    def forward(self, x: Tensor, *, grid_size: tuple[int, int] | None = None) -> Tensor:
        values, coefficients = self.prepare_operands(x, None)
        log_a, log_d, weight, step = coefficients.unbind(2)  # [B, N, H]
        height, width = grid_size or (0, 0)
        position = transpose_column_heads(transpose_column_heads(step, width).cumsum(1), height)
        log_keys = log_a + position + weight.clamp(min=1e-20).log()
        sum_tokens = _sum_earlier_tokens if self.causal else _sum_other_tokens
        sums, log_scale = sum_tokens(F.pad(values, (0, 1), value=1), log_keys)
        log_offset = log_d + position - log_scale + math.log(DENOMINATOR_OFFSET)
        y = sums[..., :-1] / (sums[..., -1:] + log_offset.clamp(max=_MAX_EXPONENT).exp()[..., None])
        return self.out_proj(y.flatten(2).to(values.dtype))


def _sum_earlier_tokens(values: Tensor, log_keys: Tensor) -> tuple[Tensor, Tensor]:
    """The sum over j < i of `exp(log_keys_j - log_scale_i) * values_j`, and `log_scale`."""
    maxima = log_keys.detach().cummax(1).values
    log_scale = torch.cat([maxima[:, :1], maxima[:, :-1]], 1)
    terms = values * (log_keys - maxima).exp().to(values.dtype)[..., None]
    ones = torch.ones_like(values[:, :, 0, :1])
    sums = scan_chunks(ones, ones, terms, log_scale - maxima)
    return F.pad(sums, (0, 0, 0, 0, 1, 0))[:, :-1], log_scale


def _sum_other_tokens(values: Tensor, log_keys: Tensor) -> tuple[Tensor, Tensor]:
    """As `_sum_earlier_tokens`, over j != i."""
    log_scale, index = log_keys.detach().max(1, keepdim=True)
    terms = values * (log_keys - log_scale).exp()[..., None]
    # Subtracting the largest term from the total would cancel, so its row is summed separately.
    is_largest = (torch.arange(values.shape[1], device=index.device)[:, None] == index)[..., None]
    remainder = terms.masked_fill(is_largest, 0).sum(1, keepdim=True)
    return torch.where(is_largest, remainder, terms.sum(1, keepdim=True) - terms), log_scale
