"""What is particular to the card's operator: its definition, and ratios at their extremes."""

import math
from dataclasses import replace

import pytest
import torch
from backend_cases import (
    Case,
    assert_errors_within,
    compute_errors,
    parametrize_cases,
    parametrize_causal,
)

from lookthem import ratio_attention
from lookthem.ops import attention_operator
from lookthem.ops.dispatch import NUMBA, TORCH
from lookthem.ops.ratio import grid, onnx, reference
from lookthem.ops.ratio.reference import EPSILON

REFERENCE, AUTO = Case(ratio_attention, "reference", NUMBA), Case(ratio_attention, "auto", NUMBA)
all_backends = parametrize_cases(lambda case: case.function is ratio_attention)
grid_backends = parametrize_cases(lambda case: case.backend.endswith("grid"))


@parametrize_causal
def test_the_reference_is_the_definition(causal):
    x, a, d, w, c, _ = (t[0, 0] for t in REFERENCE.draw_inputs(1, 1, 6, 3, torch.float64))
    mask = torch.tensor([False, True, True, False, True, True])
    expected = torch.zeros_like(x)
    for i in mask.nonzero().flatten():
        sources = [j for j in mask.nonzero().flatten() if (j < i if causal else j != i)]
        for j in sources:
            gate_weight = w[j] * math.tanh(a[i] / (d[j] + 1e-7)) + c[j]
            value_weight = w[j] * math.tanh(a[j] / (d[i] + 1e-7)) + c[j]
            expected[i] += (gate_weight * x[i] + value_weight * x[j]) / (2 * len(sources))
    y = ratio_attention(
        x[None], a[None], d[None], w, c, mask[None], causal=causal, backend="reference"
    )
    torch.testing.assert_close(y[0], expected, rtol=0, atol=1e-14)


def assert_within_three_times_plain_pytorch(case, shape, causal):
    inputs = case.draw_inputs(*shape)
    expected = case.compute_expected(inputs, causal=causal)
    errors, plain_errors = (
        compute_errors(each.run_both_passes(inputs, causal=causal), expected)
        for each in (case, REFERENCE)
    )
    assert all(e <= 3 * plain for e, plain in zip(errors, plain_errors, strict=True)), errors


@parametrize_cases(
    lambda case: (
        case.function is ratio_attention and not case.backend.endswith(("grid", "reference"))
    )
)
@parametrize_causal
@pytest.mark.parametrize("shape", [(8, 1, 19, 7), (2, 2, 67, 33), (4, 1, 130, 1), (1, 2, 64, 64)])
def test_float32_error_is_within_three_times_plain_pytorchs(case, causal, shape):
    assert_within_three_times_plain_pytorch(case, shape, causal)


@parametrize_causal
@pytest.mark.parametrize("shape", [(4, 1, 257, 33), (2, 1, 784, 1), (1, 2, 1001, 20)])
def test_auto_keeps_that_bound_on_long_inputs(causal, shape):
    assert_within_three_times_plain_pytorch(AUTO, shape, causal)


def set_hard_values(kind, a, d):
    generator = torch.Generator().manual_seed(1)
    if kind == "zero numerators":
        a[..., ::3] = 0
    elif kind == "tiny denominators":
        d[..., ::7], d[..., 1::7], d[..., 2::7] = 0, -EPSILON, 1e-9
    elif kind == "outliers":
        a[..., 5], a[..., 6], d[..., 7], d[..., 8] = 1e20, -1e-25, -1e15, 1e-30
    elif kind == "ten decades":
        for values in (a, d):
            values *= 10 ** (10 * torch.rand(values.shape, generator=generator) - 5)
    elif kind == "one blank token":
        a[..., 11], d[..., 11] = 0, 0
    elif kind == "one near-zero token":
        a[..., 11], d[..., 11] = 1.3e-7, 0
    elif kind == "a blank and a near-zero token":
        a[..., 11], d[..., 11], a[..., 90], d[..., 90] = 0, 0, 1.3e-6, 1e-6
    elif kind == "all equal":
        a.fill_(0.3), d.fill_(-0.7)


HARD_KINDS = [
    "normal",
    "zero numerators",
    "tiny denominators",
    "outliers",
    "ten decades",
    "one blank token",
    "one near-zero token",
    "a blank and a near-zero token",
    "all equal",
]


@all_backends
@parametrize_causal
@pytest.mark.parametrize("kind", HARD_KINDS)
def test_hard_values(case, causal, kind):
    length = 1500 if case.backend.endswith("grid") and not case.is_interpreted else 150
    inputs = case.draw_inputs(1, 1, length, 9)
    set_hard_values(kind, *inputs[1:3])
    case.assert_matches_reference(inputs, causal=causal)


@grid_backends
@parametrize_causal
@pytest.mark.parametrize("kind", ["ten decades", "one blank token", "outliers"])
def test_the_grid_keeps_float64_accuracy(case, causal, kind):
    case.skip_unless_supported(torch.float64)
    inputs = case.draw_inputs(1, 1, 600, 5, torch.float64)
    set_hard_values(kind, *inputs[1:3])
    case.assert_matches_reference(inputs, bounds=1e-12, causal=causal)


@grid_backends
@parametrize_causal
def test_the_grid_stays_accurate_at_many_tokens(case, causal):
    if case.is_interpreted:
        pytest.skip("too slow for the interpreter")
    inputs = case.draw_inputs(1, 1, 20_000, 4)
    inputs[0] += 3  # sums that grow steadily lose the most
    inputs[3] += 1
    inputs[2] = inputs[2].sign() * (inputs[2].abs() + 1e-3)
    all_pairs = replace(AUTO, backend="numba")
    expected = all_pairs.run_both_passes([t.double() for t in inputs], causal=causal)
    assert_errors_within(1e-5, case.run_both_passes(inputs, causal=causal), expected)


@parametrize_causal
def test_the_torch_grid_without_reading_back_its_panels(monkeypatch, causal):
    monkeypatch.setattr(grid, "is_capturing", lambda _: True)
    case = Case(ratio_attention, "torch-grid", TORCH)
    case.assert_matches_reference(case.draw_inputs(1, 2, 150, 5), causal=causal)


@all_backends
def test_a_zero_denominator_gives_the_sign_and_no_gradient(case):
    x, w, c = torch.ones(1, 1, 3, 1), torch.ones(1, 1, 3), torch.zeros(1, 1, 3)
    a, d = torch.tensor([[[2.0, 0.0, -1e-20]]]), torch.full((1, 1, 3), -EPSILON)
    y, _, da, dd, _, _ = case.run_both_passes([x, a, d, w, c, x])
    torch.testing.assert_close(y.flatten(), torch.tensor([0.25, 0.0, -0.25]))
    assert not da.any() and not dd.any()


def test_each_head_is_a_call_of_its_own():
    x, a, d, w, c, _ = AUTO.draw_inputs(2, 3, 9, 4)
    y = ratio_attention(x, a, d, w[0], c[0])
    for h in range(3):
        expected = ratio_attention(x[:, h], a[:, h], d[:, h], w[0, h], c[0, h])
        torch.testing.assert_close(y[:, h], expected)


def test_the_blocked_backend_never_holds_all_pairs(monkeypatch):
    monkeypatch.setattr(attention_operator, "PAIRS_PER_BLOCK", 1 << 14)
    inputs = AUTO.draw_inputs(1, 1, 512, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        results = replace(AUTO, backend="blocked").run_both_passes(inputs)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 512 * 512
    assert_errors_within(1e-5, results, AUTO.compute_expected(inputs))


@pytest.mark.parametrize("length", [1, 2, 9])
def test_the_form_for_onnx_is_the_reference(length):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, length, 3, 5, generator=generator, dtype=torch.float64)
    coefficients = torch.randn(2, length, 4, 3, generator=generator, dtype=torch.float64)
    coefficients[0, 0, 1], coefficients[0, -1, 0] = -EPSILON, 0
    y, expected = (m.mix_tokens(x, coefficients, None, False) for m in (onnx, reference))
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-12)
