"""The public functions' arguments, and their choice of backend."""

import re

import pytest
import torch

from lookthem import log_ratio_attention, ratio_attention
from lookthem.ops.dispatch import TORCH, Backend, select_backend
from lookthem.ops.log_ratio.attention import LOG_RATIO
from lookthem.ops.ratio.attention import RATIO

SHAPES = {
    ratio_attention: {"x": (2, 5, 3), "a": (2, 5), "d": (2, 5), "w": (5,), "c": (5,)},
    log_ratio_attention: {"x": (1, 2, 5, 3)}
    | dict.fromkeys(["log_a", "log_d", "weight", "step"], (1, 2, 5)),
}
RATIO_ERRORS = [
    ({"x": torch.ones(2, 5)}, "x must have shape [B, N, D] or [B, H, N, D], got [2, 5]"),
    ({"x": torch.ones(2, 5, 3, dtype=torch.long)}, "floating-point dtype, got torch.int64"),
    ({"a": torch.ones(2, 1)}, "a must have shape [2, 5], got [2, 1]"),
    ({"d": torch.ones(5)}, "d must have shape [2, 5], got [5]"),
    ({"w": torch.ones(1)}, "w must have shape [5], got [1]"),
    ({"c": torch.ones(5, 1)}, "c must have shape [5], got [5, 1]"),
    ({"c": torch.ones(5, device="meta")}, "c must be on x's device, cpu, got meta"),
    ({"mask": torch.ones(2, 5)}, "mask must be torch.bool"),
    ({"mask": torch.ones(5, dtype=torch.bool)}, "mask must have shape [2, 5], got [5]"),
    ({"backend": "fast"}, "backend must be one of auto, reference"),
]
LOG_RATIO_ERRORS = [
    ({"x": torch.ones(2, 5, 3)}, "x must have shape [B, H, N, D], got [2, 5, 3]"),
    ({"step": torch.ones(1, 1, 5)}, "step must have shape [1, 2, 5], got [1, 1, 5]"),
    ({"mask": torch.ones(1, 2, dtype=torch.bool)}, "mask must have shape [1, 5], got [1, 2]"),
    ({"cu_seqlens": torch.tensor([0.0, 5])}, "cu_seqlens must be torch.int32 or torch.int64"),
    ({"cu_seqlens": torch.tensor([[0, 5]])}, "cu_seqlens must have shape [S + 1], got [1, 2]"),
    ({"cu_seqlens": torch.tensor([2, 3])}, "cu_seqlens must rise from 0 to the 5 tokens"),
    ({"cu_seqlens": torch.tensor([0, 4, 2, 5])}, "cu_seqlens must rise from 0 to the 5 tokens"),
    ({"cu_seqlens": torch.tensor([0, 6])}, "cu_seqlens must rise from 0 to the 5 tokens"),
    ({"backend": "blocked"}, "backend must be one of auto, reference"),
]


def build_arguments(function):
    return {name: torch.ones(shape, requires_grad=True) for name, shape in SHAPES[function].items()}


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [(ratio_attention, *each) for each in RATIO_ERRORS]
    + [(log_ratio_attention, *each) for each in LOG_RATIO_ERRORS],
)
def test_bad_arguments_are_named(function, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        function(**build_arguments(function) | changes)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("operator", "device", "length", "expected"),
    [
        (RATIO, "cpu", 64, "numba"),
        (RATIO, "cpu", 1024, "numba-grid"),
        (RATIO, "meta", 64, "blocked"),
        (RATIO, "meta", 1024, "torch-grid"),
        (LOG_RATIO, "cpu", 64, "numba"),
        (LOG_RATIO, "meta", 64, "torch"),
    ],
)
def test_auto_is_fused_on_a_cpu_and_linear_on_long_inputs(
    operator, device, length, expected, causal
):
    x = torch.empty(1, length, 1, 8, device=device)
    assert operator.select_backend("auto", x, None, None, causal).name == expected


def test_auto_skips_a_backend_that_has_not_run_on_hardware():
    backends, x = [Backend("new", "math", TORCH, is_verified=False)], torch.empty(1)
    assert select_backend(backends, "auto", x) is None
    assert select_backend(backends, "new", x) is select_backend(backends, TORCH, x) is backends[0]


def test_a_backend_that_cannot_run_says_why():
    with pytest.raises(ValueError, match="'numba' cannot run: it needs CPU tensors, got meta"):
        RATIO.select_backend("numba", torch.empty(1, 2, 1, 8, device="meta"))


@pytest.mark.parametrize("function", SHAPES)
def test_a_gradient_with_no_storage(function):
    arguments = build_arguments(function)
    grads = torch.autograd.grad(function(**arguments).sgn().sum(), list(arguments.values()))
    assert not any(grad.clone().any() for grad in grads)
