"""One suite over every backend of every attention operator."""

import pytest
import torch
from backend_cases import assert_errors_within, draw_mask, parametrize_cases, parametrize_causal
from hypothesis import given, settings
from hypothesis import strategies as st

from lookthem.ops.dispatch import NUMBA, TRITON

all_backends = parametrize_cases()
# For tests in which the reference would be compared with itself.
fast_backends = parametrize_cases(lambda case: case.backend != "reference")


@fast_backends
def test_any_shape_matches_the_reference(case):
    shapes = st.tuples(
        st.integers(1, 2), st.integers(1, 2), st.integers(1, case.long_length), st.integers(1, 70)
    )
    is_triton = case.platform is TRITON
    dtype, bounds = (
        (torch.float32, case.float32_bounds) if is_triton else (torch.float64, [1e-11] * 6)
    )

    @settings(max_examples=4 if is_triton else 25)
    @given(shapes, st.booleans(), st.booleans(), st.integers(0, 99))
    def check_shape(shape, is_masked, causal, seed):
        inputs = case.draw_inputs(*shape, dtype, seed)
        mask = draw_mask(shape[0], shape[2], seed) if is_masked else None
        results = case.run_both_passes(inputs, mask, causal=causal)
        expected = case.compute_expected(inputs, mask, causal=causal)
        for result, value, bound in zip(results, expected, bounds, strict=True):
            scale = max(1.0, value.abs().max().item())  # two tokens can give a gradient of nearly 0
            torch.testing.assert_close(result.double(), value, rtol=0, atol=bound * scale)

    check_shape()


@all_backends
@pytest.mark.parametrize("source", [0, 3, 4, 5], ids=["x", "third", "fourth", "dy"])
def test_one_token_far_larger_than_the_rest(case, source):
    inputs = case.draw_inputs(1, 1, case.long_length, 9)
    inputs[source][:, :, 20] *= 1e4
    case.assert_matches_reference(inputs)


@all_backends
@parametrize_causal
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_accurate_as_its_dtype(case, causal, dtype):
    case.skip_unless_supported(dtype)
    inputs = case.draw_inputs(1, 2, case.long_length, 24, dtype)
    results = case.run_both_passes(inputs, causal=causal)
    assert all(result.dtype == dtype for result in results)
    expected = case.compute_expected(inputs, causal=causal)
    assert_errors_within(2 * torch.finfo(dtype).eps, results, expected)


@parametrize_cases(lambda case: case.platform is NUMBA)
@pytest.mark.parametrize("features", [5, 16, 40])
def test_bfloat16_kernels_round_exactly_as_pytorch_would(case, features):
    x, *scalars, grad = case.draw_inputs(2, 3, 70, features)
    x, grad = x.bfloat16(), grad.bfloat16()
    x[1, 0, 0, 0] = torch.nan
    packed = case.run_both_passes([x, *scalars, grad])[:2]
    widened = case.run_both_passes([x.float(), *scalars, grad.float()])[:2]
    rounded = [result.bfloat16() for result in widened]
    torch.testing.assert_close(packed, rounded, rtol=0, atol=0, equal_nan=True)


@all_backends
@parametrize_causal
def test_padding_is_never_read_and_equals_removal(case, causal):
    inputs, mask = case.draw_inputs(2, 1, case.long_length, 5), draw_mask(2, case.long_length)
    mask[1] = False
    padded = [tensor.clone() for tensor in inputs]
    for tensor in padded:
        tensor.transpose(1, 2)[~mask] = torch.nan
    results = case.run_both_passes(padded, mask, causal=causal)
    assert not any(result.transpose(1, 2)[~mask].any() for result in results)
    expected = case.compute_expected([tensor[:1, :, mask[0]] for tensor in inputs], causal=causal)
    assert_errors_within(
        case.float32_bounds, [result[:1, :, mask[0]] for result in results], expected
    )


@all_backends
@pytest.mark.parametrize("factor", [1e-9, 1e9, torch.inf, torch.nan])
def test_a_later_token_never_changes_an_earlier_output(case, factor):
    start = case.long_length - 30
    inputs = [tensor.to(case.device) for tensor in case.draw_inputs(1, 1, case.long_length, 5)[:5]]
    before = case.function(*inputs, causal=True, backend=case.backend)
    for tensor in inputs:
        tensor[:, :, start:] *= factor
    after = case.function(*inputs, causal=True, backend=case.backend)
    assert not before[:, :, 0].any()
    assert torch.equal(after[:, :, :start], before[:, :, :start])
    assert not torch.equal(after[:, :, start:], before[:, :, start:])


@all_backends
@parametrize_causal
@pytest.mark.parametrize("source", range(5))
def test_a_nan_shows_in_its_own_sample_only(case, causal, source):
    inputs = case.draw_inputs(2, 1, 70 if case.is_interpreted else case.long_length, 3)
    clean = case.run_both_passes([tensor[1:] for tensor in inputs], causal=causal)
    inputs[source][0, 0, 4] = torch.nan
    results = case.run_both_passes(inputs, causal=causal)
    assert results[0][0, 0, -1].isnan().all()
    assert_errors_within(1e-6, [result[1:] for result in results], [t.double() for t in clean])


@parametrize_cases(lambda case: case.platform is NUMBA)
@pytest.mark.parametrize("source", range(6))
def test_no_nan_stays_in_a_kernels_padding(case, source):
    inputs = case.draw_inputs(2, 1, 70, 8, torch.float64)
    inputs[source][0, 0, 3] = torch.nan
    assert all(result[1].isfinite().all() for result in case.run_both_passes(inputs))


@all_backends
@parametrize_causal
def test_one_token_gives_zero(case, causal):
    results = case.run_both_passes(case.draw_inputs(2, 2, 1, 3), causal=causal)
    assert not any(result.any() for result in results)


@all_backends
@pytest.mark.parametrize("shape", [(0, 2, 5, 3), (2, 2, 0, 3), (2, 2, 5, 0)])
def test_empty_inputs(case, shape):
    inputs = case.draw_inputs(*shape)
    results = case.run_both_passes(inputs)
    assert [result.shape for result in results] == [t.shape for t in (inputs[0], *inputs[:5])]
    assert not any(result.any() for result in results)


@fast_backends
def test_strided_inputs_and_gradients(case):
    *leaves, grad = (tensor[::2, :, ::3] for tensor in case.draw_inputs(4, 2, 30, 6))
    leaves[0] = leaves[0].mT.contiguous().mT
    case.assert_matches_reference([*leaves, grad[:1, :1, :1, :1].expand(grad.shape)])


@fast_backends
def test_a_very_large_batch(case):
    if case.is_interpreted:
        pytest.skip("too slow for the interpreter")
    inputs = case.draw_inputs(70_000, 1, 3, 2)
    inputs[2] += inputs[2].sign()
    case.assert_matches_reference(inputs)
