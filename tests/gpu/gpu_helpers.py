"""Markers, calls and error measures that the GPU tests share."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
ignore_interpreter_overflow = pytest.mark.filterwarnings("ignore::RuntimeWarning")
both_orders = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def run_operator(operator, backend, grad, x, coefficients, *options):
    """The output, the gradient of x, and the gradient of each of the four coefficients."""
    leaves = x.detach().requires_grad_(), coefficients.detach().requires_grad_()
    y = operator(backend, *leaves, *options)
    grad_x, grad_coefficients = torch.autograd.grad(y, leaves, grad)
    return y.detach(), grad_x, *grad_coefficients.unbind(2)


def run_module(module, x, call=None, **options):
    """The output, and the gradients of x and of each parameter."""
    x = x.detach().requires_grad_()
    y = (module if call is None else call)(x, **options)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], x.detach().cos())


def assert_relative_errors(results, expected_results, tolerance):
    errors = [
        ((result.double() - expected).norm() / expected.double().norm().clamp(min=1e-300)).item()
        for result, expected in zip(results, expected_results, strict=True)
    ]
    assert all(error <= tolerance for error in errors), errors


def assert_matches_reference(backend_module, reference, arguments, tolerance, saves_outputs=False):
    """Checks a backend's output and the gradients of all its tensor arguments against float64."""
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    leaves = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected = reference(*leaves, *arguments[len(leaves) :])
    grad = torch.randn(expected.shape, device=expected.device)
    outputs = backend_module.forward(*arguments)
    saved = outputs if saves_outputs else ()
    assert_relative_errors([outputs[0] if saves_outputs else outputs], [expected], 1e-6)
    gradients = backend_module.backward(grad, *saved, *arguments)
    assert_relative_errors(gradients, torch.autograd.grad(expected, leaves, grad), tolerance)
