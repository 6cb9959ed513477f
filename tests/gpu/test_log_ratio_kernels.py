"""Log-ratio attention's kernels against float64. With no GPU the small cases are interpreted."""

import pytest
import torch
from gpu_helpers import (
    DEVICE,
    assert_relative_errors,
    both_orders,
    ignore_interpreter_overflow,
    requires_gpu,
    run_operator,
)

from lookthem.ops.log_ratio.attention import LOG_RATIO

pytest.importorskip("triton")
from lookthem.ops.log_ratio.triton import grids, scan

pytestmark = ignore_interpreter_overflow

STEP_SCALES = 0.3, 3, 0.001, 0
# The output, then each gradient.
TOLERANCES = {
    torch.float32: (1e-5, 1e-4),
    torch.float16: (1e-3, 2e-3),
    torch.bfloat16: (1e-2, 2e-2),
}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def draw_inputs(batch_size, length, head_count, head_dim, dtype=torch.float32):
    """Some values of each coefficient lie outside its range."""
    torch.manual_seed(0)
    grad, x = torch.randn(2, batch_size, length, head_count, head_dim, device=DEVICE).to(dtype)
    coefficients = torch.randn(batch_size, length, 4, head_count, device=DEVICE)
    coefficients[:, :, :2] *= 5
    coefficients[:, :, 2:] += 1.5
    coefficients[:, :, 3] *= torch.tensor(STEP_SCALES[:head_count], device=DEVICE)
    coefficients[:, length // 3, 3, 0] = 1e4
    return grad, x, coefficients


def check_kernels(inputs, mask=None, offsets=None, causal=True, grid_width=0, precision=None):
    length = inputs[0].shape[1]
    cu_seqlens = offsets and torch.tensor(offsets, dtype=torch.int32, device=DEVICE)
    options = mask, cu_seqlens, causal, grid_width
    results = run_operator(LOG_RATIO, "triton", *inputs, *options)
    backend = "reference" if length <= 4096 else "torch"
    expected = run_operator(LOG_RATIO, backend, *(t.double() for t in inputs), *options)
    output_tolerance, gradient_tolerance = TOLERANCES[precision or inputs[0].dtype]
    assert_relative_errors(results[:1], expected[:1], output_tolerance)
    assert_relative_errors(results, expected, gradient_tolerance)


def test_the_coarse_grid_is_accurate_enough_for_bfloat16(monkeypatch):
    monkeypatch.setitem(scan.GRIDS, torch.float32, grids.COARSE_GRID)
    check_kernels(draw_inputs(1, 140, 1, 5), causal=False, precision=torch.bfloat16)


def test_a_head_wider_than_one_channel_block():
    check_kernels(draw_inputs(1, 70, 1, 72, torch.float16))


def test_a_nan_in_one_channel_block_reaches_the_others():
    _, x, coefficients = draw_inputs(1, 9, 1, 72)
    x[0, 4, 0, 70] = torch.nan
    y = scan.forward(x, coefficients, None, None, True, 0)[0]
    assert y[0, :4].isfinite().all() and y[0, 4:].isnan().all()


@pytest.mark.parametrize("offsets", [[0], [3, 7], [-50, 2**31 - 1], [9, -(2**31), 700, 5]], ids=str)
def test_invalid_offsets_never_address_a_neighbouring_row(offsets):
    grad, x, coefficients = draw_inputs(3, 12, 1, 4)
    for tensor in (grad, x, coefficients):
        tensor[::2] = torch.nan
    options = None, torch.tensor(offsets, dtype=torch.int32, device=DEVICE), True, 0
    results = run_operator(LOG_RATIO, "triton", grad[1:2], x[1:2], coefficients[1:2], *options)
    assert all(result.isfinite().all() for result in results)
    if offsets == [3, 7]:
        assert not any(result[:, :3].any() or result[:, 7:].any() for result in results)


@requires_gpu
@every_dtype
@both_orders
def test_lengths_from_2_to_100_000(dtype, causal):
    for length in (2, 64, 65, 129, 1000, 100_000):
        check_kernels(draw_inputs(max(1, 2000 // length), length, 4, 64, dtype), causal=causal)


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@both_orders
def test_scores_at_their_limits(dtype, causal):
    for log_a, log_d in ((12, 12), (12, -12), (-12, 12), (-12, -12)):
        inputs = draw_inputs(2, 1000, 4, 64, dtype)
        inputs[2][:, :, 0], inputs[2][:, :, 1] = log_a, log_d
        check_kernels(inputs, causal=causal)


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@both_orders
def test_hundreds_of_packed_sequences_with_padding(dtype, causal):
    inputs = draw_inputs(1, 4000, 3, 20, dtype)
    offsets = [0, *sorted(torch.randint(1000, 3000, (300,)).tolist()), 3500, 4000]
    check_kernels(inputs, torch.rand(1, 4000, device=DEVICE) > 0.2, offsets, causal)


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_grid_of_wide_heads(dtype):
    check_kernels(draw_inputs(2, 17 * 23, 3, 130, dtype), causal=False, grid_width=23)


@requires_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_reaches_only_later_outputs_of_its_sequence(dtype):
    inputs = draw_inputs(1, 1000, 3, 20, dtype)
    mask = torch.ones(1, 1000, dtype=torch.bool, device=DEVICE)
    options = mask, torch.tensor([0, 700, 1000], dtype=torch.int32, device=DEVICE), True, 0
    expected = run_operator(LOG_RATIO, "triton", *inputs, *options)
    for row in range(5):
        grad, x, coefficients = (tensor.clone() for tensor in inputs)
        (x[0, 300, :, 0] if row == 4 else coefficients[0, 300, row]).fill_(torch.nan)
        results = run_operator(LOG_RATIO, "triton", grad, x, coefficients, *options)
        assert torch.equal(results[0][:, :300], expected[0][:, :300])
        assert results[0][:, 300:700].isnan().all()
        for result, clean in zip(results, expected, strict=True):
            assert torch.equal(result[:, 700:], clean[:, 700:])
