"""The kernels for fixed weights, against PyTorch in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from lookthem.ops.convolution import binding
from lookthem.ops.convolution.cpu import ACTIVATIONS

FUNCTIONS = {"none": lambda x: x, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-5, equal_nan=True)


def generate_case(seed):
    """An input, a window that fits it, and an activation."""
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    pairs = [
        (choose(values), choose(values)) for values in ([1, 2, 3, 5], [1, 2, 3], [0, 1], [1, 2])
    ]
    shape = choose([1, 2, 5]), choose([1, 3, 16, 37]), choose([9, 14]), choose([9, 21])
    return torch.randn(shape), binding.Window(*pairs), ACTIVATIONS[seed % len(ACTIVATIONS)]


@pytest.mark.parametrize("is_depthwise", [False, True])
@pytest.mark.parametrize("seed", range(24))
def test_convolution(seed, is_depthwise):
    x, window, activation = generate_case(seed)
    groups = x.shape[1] if is_depthwise else 1
    outputs = groups if is_depthwise else [1, 16, 24, 50, 7][seed % 5]
    weight, bias = torch.randn(outputs, x.shape[1] // groups, *window.size), torch.randn(outputs)
    weight /= weight[0].numel() ** 0.5
    expected = F.conv2d(x.double(), weight.double(), bias.double(), *window[1:], groups)
    weights = binding.pack_weights(weight, bias, is_depthwise=is_depthwise)
    layer = binding.bind_convolution(weights, window, x.shape, expected.shape, activation)
    del weights
    assert_matches(layer(x), FUNCTIONS[activation](expected))


@pytest.mark.parametrize("seed", range(12))
def test_max_pool(seed):
    x, window, activation = generate_case(seed)
    window = window._replace(padding=tuple(size // 2 for size in window.size), dilation=(1, 1))
    x[0, 0, 4, 4] = torch.nan
    scale, shift = torch.randn(2, x.shape[1], 1, 1)
    expected = F.max_pool2d(x, *window, ceil_mode=seed % 3 > 0).double() * scale + shift
    weights = binding.pack_weights(scale[..., None], shift.flatten(), is_depthwise=True)
    layer = binding.bind_convolution(
        weights, window, x.shape, expected.shape, activation, is_max_pool=True
    )
    assert_matches(layer(x), FUNCTIONS[activation](expected))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_range(activation):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e9, 1e9, torch.nan])])[:, None]
    weights = binding.pack_weights(torch.ones(1, 1, 1, 1), torch.zeros(1), is_depthwise=False)
    layer = binding.bind_linear(weights, x.shape, x.shape, activation)
    expected = FUNCTIONS[activation](x.double()).float()
    torch.testing.assert_close(layer(x), expected, rtol=1e-6, atol=1e-6, equal_nan=True)
    with pytest.raises(ValueError, match=r"x must be float32 \[1002, 1\]"):
        layer(x[:5])


@pytest.mark.parametrize("shape", [(1, 5, 7, 3), (3, 50, 32), (2, 1, 41)])
def test_moments(shape):
    x = 10 + torch.randn(shape)
    variance, mean = torch.var_mean(x.double().flatten(1, -2), 1, correction=0)
    expected = torch.cat([mean, (variance + 1e-3) ** 0.25], 1)
    assert_matches(binding.bind_moments(shape, 1e-3)(x), expected)
