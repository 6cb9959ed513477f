"""Inputs and error measures for the one suite that every backend of every operator passes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec

import pytest
import torch
from torch.nn import functional as F

from lookthem import log_ratio_attention, ratio_attention
from lookthem.ops.dispatch import NUMBA, TORCH, TRITON, Platform
from lookthem.ops.log_ratio.attention import LOG_RATIO
from lookthem.ops.ratio.attention import RATIO
from lookthem.ops.ratio.reference import EPSILON

DEFAULT_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEP_SCALES = (0.05, 2.0, 0.002, 0.4)  # of the heads, in turn


@dataclass(frozen=True)
class Case:
    function: Callable
    backend: str
    platform: Platform

    @property
    def device(self):
        return "cpu" if self.platform is NUMBA else DEFAULT_DEVICE

    @property
    def is_interpreted(self):
        return self.platform is TRITON and self.device == "cpu"

    @property
    def long_length(self):
        """A length that crosses every tile and chunk boundary."""
        return 150 if self.is_interpreted else 333

    @property
    def float32_bounds(self):
        """Relative errors of the output, then of the five gradients."""
        return [1e-5] * 6 if self.function is ratio_attention else [1e-5] + [1e-4] * 5

    def skip_unless_supported(self, dtype):
        if self.platform is TRITON and dtype == torch.float64:
            pytest.skip("the Triton kernels have no float64")
        if self.is_interpreted and dtype == torch.bfloat16:
            pytest.skip("Triton's interpreter has no bfloat16")

    def draw_inputs(self, batch, heads, length, features, dtype=torch.float32, seed=0):
        """x, the four scalars, and the output's gradient."""
        generator = torch.Generator().manual_seed(seed)
        tokens, scalars = (batch, heads, length, features), (batch, heads, length)
        shapes = tokens, scalars, scalars, scalars, scalars, tokens
        inputs = [torch.randn(shape, generator=generator) for shape in shapes]
        if self.function is log_ratio_attention:
            scales = torch.tensor(STEP_SCALES).repeat(heads)[:heads, None]
            inputs[3:5] = F.softplus(inputs[3]), scales * F.softplus(inputs[4])
        return [tensor.to(dtype) for tensor in inputs]

    def run_both_passes(self, inputs, mask=None, **options):
        """The output and the five gradients, on the CPU."""
        *leaves, grad = (tensor.detach().to(self.device) for tensor in inputs)
        leaves = [leaf.requires_grad_() for leaf in leaves]
        mask = None if mask is None else mask.to(self.device)
        y = self.function(*leaves, mask, backend=self.backend, **options)
        return [result.cpu() for result in (y.detach(), *torch.autograd.grad(y, leaves, grad))]

    def compute_expected(self, inputs, mask=None, **options):
        """The reference in float64, with the ratio's denominator rounded as the inputs' is."""
        wide = [tensor.double() for tensor in inputs]
        if self.function is ratio_attention and inputs[2].dtype != torch.float64:
            wide[2] = (inputs[2].float() + EPSILON).double() - EPSILON
        reference = replace(self, backend="reference", platform=TORCH)
        return reference.run_both_passes(wide, mask, **options)

    def assert_matches_reference(self, inputs, mask=None, bounds=None, **options):
        results = self.run_both_passes(inputs, mask, **options)
        expected = self.compute_expected(inputs, mask, **options)
        assert_errors_within(bounds or self.float32_bounds, results, expected)


CASES = [
    Case(function, backend, platform)
    for function, operator in ((ratio_attention, RATIO), (log_ratio_attention, LOG_RATIO))
    for backend, platform in operator.platforms.items()
    if platform is not TRITON or find_spec("triton")
]


def parametrize_cases(predicate=lambda case: True):
    cases = [case for case in CASES if predicate(case)]
    names = [
        f"{case.function.__name__.removesuffix('_attention')}-{case.backend}" for case in cases
    ]
    return pytest.mark.parametrize("case", cases, ids=names)


parametrize_causal = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def draw_mask(batch, length, seed=0):
    return torch.rand(batch, length, generator=torch.Generator().manual_seed(seed)) > 0.3


def compute_errors(results, expected):
    """Relative errors. A NaN counts as infinitely wrong."""
    errors = (
        (result.double() - value).norm() / value.norm().clamp(min=1e-30)
        for result, value in zip(results, expected, strict=True)
    )
    return [float(error.nan_to_num(torch.inf)) for error in errors]


def assert_errors_within(bounds, results, expected):
    errors = compute_errors(results, expected)
    bounds = bounds if isinstance(bounds, list) else [bounds] * len(errors)
    assert all(error <= bound for error, bound in zip(errors, bounds, strict=True)), errors
