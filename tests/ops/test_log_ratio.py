"""What is particular to log-ratio attention: its definition, positions, packing and grids."""

import math
from itertools import accumulate, pairwise

import pytest
import torch
from backend_cases import (
    Case,
    assert_errors_within,
    draw_mask,
    parametrize_cases,
    parametrize_causal,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from lookthem import log_ratio_attention
from lookthem.ops.dispatch import NUMBA
from lookthem.ops.log_ratio import reference
from lookthem.ops.log_ratio.attention import LOG_RATIO

AUTO = Case(log_ratio_attention, "auto", NUMBA)
all_backends = parametrize_cases(lambda case: case.function is log_ratio_attention)
fast_backends = parametrize_cases(
    lambda case: case.function is log_ratio_attention and case.backend != "reference"
)


@parametrize_causal
def test_the_reference_is_the_definition(causal):
    inputs = AUTO.draw_inputs(1, 1, 7, 3, torch.float64)[:5]
    x, log_a, log_d, weight, step = (tensor[0, 0] for tensor in inputs)
    mask = torch.tensor([False, True, True, False, True, True, True])
    step *= 20
    position, expected = (step * mask).cumsum(0), torch.zeros_like(x)
    for i in mask.nonzero().flatten():
        total = 0.05
        for j in mask.nonzero().flatten():
            if j < i if causal else j != i:
                a, d = math.exp(log_a[j] + position[j]), math.exp(log_d[i] + position[i])
                score = (math.tanh(a / d) + math.tanh(d / a) - 1) * weight[j]
                expected[i], total = expected[i] + score * x[j], total + score
        expected[i] /= total
    y = log_ratio_attention(*inputs, mask[None], causal=causal, backend="reference")
    torch.testing.assert_close(y[0, 0], expected, rtol=0, atol=1e-13)


HARD_VALUES = {
    "no steps": lambda log_a, log_d, weight, step: step.zero_(),
    "long steps": lambda log_a, log_d, weight, step: step.mul_(100),
    "outlying steps": lambda log_a, log_d, weight, step: step[..., 30::45].fill_(1e30),
    "clamped scores": lambda log_a, log_d, weight, step: (log_a.mul_(9), log_d.mul_(9)),
    "distant queries": lambda log_a, log_d, weight, step: (log_d.sub_(8), step.add_(0.1)),
    "queries above every key": lambda log_a, log_d, weight, step: log_d.add_(8),
    "negative values": lambda log_a, log_d, weight, step: (weight.sub_(0.5), step.sub_(0.02)),
    "huge negative values": lambda log_a, log_d, weight, step: step[..., ::9].fill_(-1e30),
    "ten decades of weights": lambda log_a, log_d, weight, step: weight.pow_(4),
    "nearly equal scores": lambda log_a, log_d, weight, step: [
        t.mul_(0.05) for t in (log_a, log_d, step)
    ],
}


@all_backends
@parametrize_causal
@pytest.mark.parametrize("kind", HARD_VALUES)
def test_hard_values(case, causal, kind):
    inputs = case.draw_inputs(1, 1, case.long_length, 9)
    HARD_VALUES[kind](*inputs[1:5])
    case.assert_matches_reference(inputs, causal=causal)


@fast_backends
@parametrize_causal
def test_each_head_is_accurate_at_100_000_tokens(case, causal):
    """The float64 kernels stand in for the reference, which is quadratic."""
    if case.is_interpreted:
        pytest.skip("too slow for the interpreter")
    inputs = case.draw_inputs(1, 3, 100_000, 4)
    inputs[4][:, 2] = 0
    results = case.run_both_passes(inputs, causal=causal)
    expected = AUTO.run_both_passes([tensor.double() for tensor in inputs], causal=causal)
    for h in range(3):
        assert_errors_within(
            case.float32_bounds, [t[:, h] for t in results], [t[:, h] for t in expected]
        )


@fast_backends
@parametrize_causal
def test_many_blocks_of_chunks_match_the_reference(case, causal):
    if case.is_interpreted:
        pytest.skip("too slow for the interpreter")
    inputs = case.draw_inputs(1, 1, 2200, 3)
    inputs[4] *= 0.3
    case.assert_matches_reference(inputs, causal=causal)


@all_backends
def test_each_packed_sequence_gives_what_it_gives_alone(case):
    @settings(max_examples=2 if case.is_interpreted else 15)
    @given(st.lists(st.integers(0, 150), min_size=1, max_size=4), st.booleans(), st.booleans())
    def check_lengths(lengths, causal, is_masked):
        offsets = [0, *accumulate([5, *lengths])]
        inputs = case.draw_inputs(1, 2, offsets[-1], 5)
        mask = draw_mask(1, offsets[-1]) | (not is_masked)
        options = {"causal": causal, "cu_seqlens": torch.tensor(offsets)}
        results = case.run_both_passes(inputs, mask if is_masked else None, **options)
        parts = [
            case.compute_expected(
                [t[:, :, start:stop] for t in inputs], mask[:, start:stop], causal=causal
            )
            for start, stop in pairwise(offsets)
        ]
        expected = [torch.cat(each, 2) for each in zip(*parts, strict=True)]
        assert_errors_within(case.float32_bounds, results, expected)

    check_lengths()


@all_backends
@parametrize_causal
def test_a_nan_stays_in_its_packed_sequence(case, causal):
    inputs = case.draw_inputs(1, 1, 100, 3)
    options = {"causal": causal, "cu_seqlens": torch.tensor([0, 20, 45, 100], dtype=torch.int32)}
    clean = case.run_both_passes(inputs, **options)
    for tensor in inputs[:5]:
        tensor[:, :, 20] = torch.nan
    results = case.run_both_passes(inputs, **options)
    assert results[0][:, :, 20:45].isnan().all()
    others = [*range(20), *range(45, 100)]
    assert_errors_within(
        1e-5, [t[:, :, others] for t in results], [t[:, :, others].double() for t in clean]
    )


@fast_backends
def test_offsets_that_no_check_saw_stay_in_bounds(case):
    x, coefficients = (
        torch.randn(1, 40, 2, 3).to(case.device),
        torch.rand(1, 40, 4, 2).to(case.device),
    )
    offsets = torch.tensor([-(2**30), 10, 2**30, 2**30], dtype=torch.int32, device=case.device)
    y = LOG_RATIO(case.backend, x, coefficients, None, offsets, True, 0)
    expected = reference.mix_tokens(x, coefficients, None, offsets, True, 0)
    torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-5)


@all_backends
@pytest.mark.parametrize(("height", "width", "heads"), [(9, 11, 3), (1, 5, 2), (4, 3, 1)])
def test_the_later_heads_visit_a_grid_by_columns(case, height, width, heads):
    length, first = height * width, (heads + 1) // 2
    inputs, mask = case.draw_inputs(2, heads, length, 5), draw_mask(2, length)

    def call_operator(x, *arguments, backend):
        *scalars, mask = arguments
        coefficients = torch.stack([scalar.mT for scalar in scalars], 2)
        y = LOG_RATIO(backend, x.transpose(1, 2), coefficients, mask, None, False, width)
        return y.transpose(1, 2)

    results = Case(call_operator, case.backend, case.platform).run_both_passes(inputs, mask)
    order = torch.arange(length).view(height, width).T.flatten()
    by_row = case.compute_expected(inputs, mask)
    by_column = case.compute_expected([t[:, :, order] for t in inputs], mask[:, order])
    expected = [
        torch.cat([row[:, :first], column[:, first:, order.argsort()]], 1)
        for row, column in zip(by_row, by_column, strict=True)
    ]
    assert_errors_within(case.float32_bounds, results, expected)


@fast_backends
def test_a_causal_loss_on_early_tokens_gives_later_ones_no_gradient(case):
    inputs = case.draw_inputs(1, 2, case.long_length, 5)
    inputs[5][:, :, 100:] = 0
    assert not any(t[:, :, 100:].any() for t in case.run_both_passes(inputs, causal=True)[1:])


def test_the_second_derivative_where_a_key_equals_a_query():
    z = torch.zeros((), dtype=torch.float64)
    curvature = torch.func.hessian(reference.compute_similarity)(z)
    assert curvature.item() == pytest.approx(2 * (1 - 2 * math.tanh(1)) / math.cosh(1) ** 2)
