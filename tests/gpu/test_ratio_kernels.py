"""Ratio attention's kernel paths that the shared suite misses, interpreted if there is no GPU."""

import pytest
import torch
from gpu_helpers import (
    DEVICE,
    assert_relative_errors,
    both_orders,
    ignore_interpreter_overflow,
    run_operator,
)

from lookthem import ratio_attention
from lookthem.ops.ratio.attention import RATIO
from lookthem.ops.ratio.reference import EPSILON

pytest.importorskip("triton")
from lookthem.ops.ratio.triton import grid

pytestmark = ignore_interpreter_overflow


def draw_inputs(*shape, dtype=torch.float32):
    torch.manual_seed(0)
    x, grad = torch.randn(2, *shape).to(DEVICE, dtype)
    return grad, x, torch.randn(*shape[:2], 4, shape[2]).to(DEVICE)


def check_backend(backend, grad, x, coefficients, mask, causal, tolerance):
    results = run_operator(RATIO, backend, grad, x, coefficients, mask, causal)
    widened = coefficients.double()
    widened[:, :, 1] = (coefficients[:, :, 1] + EPSILON).double() - EPSILON
    expected = run_operator(RATIO, "reference", grad.double(), x.double(), widened, mask, causal)
    assert_relative_errors(results, expected, tolerance)


@both_orders
def test_a_sequence_in_parts_with_denominators_outside_the_saved_windows(monkeypatch, causal):
    monkeypatch.setattr(grid, "MIN_CHUNKS_PER_PART", 2)
    grad, x, coefficients = draw_inputs(1, 200 if DEVICE == "cpu" else 330, 1, 5)
    coefficients[0, 7, 1], coefficients[0, -30, 1] = -EPSILON, 1e4
    coefficients[0, 100, 0] = 3e4
    mask = torch.arange(x.shape[1], device=DEVICE)[None] % 9 > 0
    check_backend("triton-grid", grad, x, coefficients, mask, causal, 1e-5)


@pytest.mark.parametrize("backend", ["triton", "triton-grid"])
def test_a_head_wider_than_one_channel_block(monkeypatch, backend):
    monkeypatch.setattr(grid, "MIN_CHUNKS_PER_PART", 1)
    check_backend(backend, *draw_inputs(1, 70, 2, 72, dtype=torch.float16), None, False, 2e-3)


def test_a_token_with_tiny_a_and_d_among_zero_numerators_in_another_part(monkeypatch):
    monkeypatch.setattr(grid, "MIN_CHUNKS_PER_PART", 1)
    grad, x, coefficients = draw_inputs(1, 110, 1, 5)
    coefficients[0, :9, 0] = 0
    coefficients[0, 99, :2, 0] = torch.tensor([-2e-5, 1e-5])
    check_backend("triton-grid", grad, x, coefficients, None, False, 1e-5)


def test_float64_is_refused():
    x, *scalars = (
        torch.ones(size).to(DEVICE).double() for size in [(1, 2, 3), (1, 2), (1, 2), 2, 2]
    )
    with pytest.raises(ValueError, match=r"float16, got torch\.float64"):
        ratio_attention(x, *scalars, backend="triton")
