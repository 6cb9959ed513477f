"""Whatever is attached to a layer's submodules takes effect, although kernels bypass them."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, skip_init

from lookthem import LogRatioAttention, LookThemAttention, LookThemBlock, LookThemLayer

parametrize_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
parametrize_linear = pytest.mark.parametrize(
    ("layer_class", "name"),
    [
        (LookThemAttention, "hidden"),
        (LookThemAttention, "to_coefficients"),
        (LogRatioAttention, "score_proj"),
    ],
)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


class Double(nn.Module):
    def forward(self, x):
        return 2 * x


def replace_forward(linear):
    forward = linear.forward
    linear.forward = lambda x: 2 * forward(x)


DOUBLING_ATTACHMENTS = {
    "hook": lambda linear: linear.register_forward_hook(lambda _, __, y: 2 * y),
    "forward": replace_forward,
    "parametrization": lambda linear: [
        parametrize.register_parametrization(linear, name, Double()) for name in ("weight", "bias")
    ],
}


@parametrize_linear
@parametrize_dtype
@pytest.mark.parametrize("kind", DOUBLING_ATTACHMENTS)
def test_an_attachment_takes_effect_in_full_precision(layer_class, name, dtype, kind):
    layer, x = layer_class(16, 2, dtype=dtype), torch.randn(2, 9, 16, dtype=dtype)
    doubled = copy.deepcopy(layer)
    for parameter in getattr(doubled, name).parameters():
        parameter.data *= 2
    DOUBLING_ATTACHMENTS[kind](getattr(layer, name))
    torch.testing.assert_close(layer.compute_coefficients(x), doubled.compute_coefficients(x))


@parametrize_linear
@parametrize_dtype
def test_an_adapter_gets_a_gradient(layer_class, name, dtype):
    layer = layer_class(16, 2, dtype=dtype)
    linear = getattr(layer, name)
    forward, linear.adapter = linear.forward, nn.Linear(*linear.weight.T.shape, dtype=dtype)
    linear.forward = lambda x: forward(x) + linear.adapter(x)
    layer(torch.randn(2, 9, 16, dtype=dtype)).square().sum().backward()
    assert linear.adapter.weight.grad.any()


@parametrize_linear
def test_a_backward_pre_hook_takes_effect(layer_class, name):
    layer = layer_class(16, 2)
    getattr(layer, name).register_full_backward_pre_hook(lambda _, grads: (0 * grads[0],))
    layer(torch.randn(2, 9, 16, requires_grad=True)).square().sum().backward()
    assert not getattr(layer, name).weight.grad.any()


@pytest.mark.parametrize(
    "layer", [LookThemAttention(8, 2), LookThemLayer(5, 8, 4)], ids=["attention", "layer"]
)
def test_a_hook_on_the_activation_takes_effect(layer):
    x = torch.randn(2, 5, 8)
    layer.activation.register_forward_hook(lambda _, __, y: 0 * y)
    torch.testing.assert_close(layer.compute_coefficients(x), layer.compute_coefficients(-x))


@pytest.mark.parametrize("layer_class", [LookThemAttention, LookThemBlock, LogRatioAttention])
@parametrize_dtype
def test_offloading(layer_class, dtype):
    accelerate = pytest.importorskip("accelerate")
    layer, x = layer_class(16, 2, dtype=dtype), torch.randn(2, 9, 16, dtype=dtype)
    expected = layer(x)
    torch.testing.assert_close(accelerate.cpu_offload(layer, torch.device("cpu"))(x), expected)


@pytest.mark.parametrize(
    ("layer_class", "sizes"),
    [
        (LookThemAttention, (8, 2)),
        (LookThemBlock, (8, 2)),
        (LookThemLayer, (5, 8, 4)),
        (LogRatioAttention, (8, 2)),
    ],
)
def test_skip_init_and_factory_arguments(layer_class, sizes):
    state = torch.get_rng_state()
    layer = skip_init(layer_class, *sizes, dtype=torch.float64)
    assert torch.equal(torch.get_rng_state(), state)
    assert {(p.dtype, p.device.type) for p in layer.parameters()} == {(torch.float64, "cpu")}


def test_fsdp2_around_each_linear():
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    script = Path(__file__).with_name("shard_layers.py")
    process = subprocess.run([*command, script], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
