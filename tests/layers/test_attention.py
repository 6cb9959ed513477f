import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lookthem import LogRatioAttention, LookThemAttention, LookThemBlock, LookThemLayer, mixing_map

lengths = pytest.mark.parametrize("length", [9, 600])
modules = pytest.mark.parametrize(
    "build_module", [LookThemAttention, LookThemBlock, LogRatioAttention]
)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@modules
@lengths
@pytest.mark.parametrize("causal", [False, True])
def test_a_padded_sequence_gives_what_the_unpadded_one_gives(build_module, length, causal):
    module, x = build_module(12, 3).double(), torch.randn(1, length, 12, dtype=torch.float64)
    mask = torch.rand(1, length) > 0.4
    padded = x.masked_fill(~mask[..., None], torch.nan).requires_grad_()
    y, unpadded = module(padded, mask, causal=causal), module(x[mask][None], causal=causal)
    assert not y[~mask].any()
    torch.testing.assert_close(y[mask], unpadded[0])
    dx, *grads = torch.autograd.grad(y.square().sum(), [padded, *module.parameters()])
    assert dx.isfinite().all() and not dx[~mask].any()
    torch.testing.assert_close(
        grads, torch.autograd.grad(unpadded.square().sum(), [*module.parameters()])
    )


@modules
@lengths
def test_causal_outputs_ignore_later_tokens(build_module, length):
    module, x = build_module(12, 3), torch.randn(2, length, 12)
    changed = x.clone()
    changed[0, -4:], changed[1, -4:] = torch.nan, 1e4
    assert torch.equal(module(x, causal=True)[:, :-4], module(changed, causal=True)[:, :-4])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("build_module", [LookThemAttention, LogRatioAttention])
def test_the_mixing_map_reproduces_the_output(build_module, causal):
    attention, x, mask = build_module(12, 3), torch.randn(2, 7, 12), torch.rand(2, 7) > 0.3
    weights = mixing_map(attention, x, mask, causal=causal)
    mixed = torch.einsum("bhij,bjhd->bihd", weights, x.view(2, 7, 3, 4)).flatten(2)
    torch.testing.assert_close(attention.out_proj(mixed), attention(x, mask, causal=causal))
    rows = mixing_map(attention, x, mask, causal=causal, rows=slice(2, 4))
    torch.testing.assert_close(rows, weights[:, :, 2:4])
    layer = LookThemLayer(7, 12, 4)
    torch.testing.assert_close(
        mixing_map(layer, x, causal=causal)[:, 0] @ x, layer(x, causal=causal)
    )


@pytest.mark.parametrize(
    "build_module",
    [
        lambda **options: LookThemAttention(8, 2, **options),
        lambda **options: LookThemBlock(8, 2, **options),
        lambda **options: LookThemLayer(5, 8, 4, **options),
    ],
)
def test_the_activation_is_an_option(build_module):
    x, outputs = torch.randn(2, 5, 8), []
    for activation in ("relu", "tanh", torch.tanh, nn.Tanh(), nn.Tanh):
        torch.manual_seed(0)
        outputs.append(build_module(activation=activation)(x))
    assert not torch.allclose(outputs[0], outputs[1])
    assert all(torch.equal(outputs[1], output) for output in outputs[2:])
    with pytest.raises(ValueError, match="one of relu"):
        build_module(activation="swish")


def test_a_deep_stack_keeps_its_signal_and_its_gradient():
    stack = nn.Sequential(*(LookThemBlock(32, 4) for _ in range(12)))
    x = torch.randn(4, 20, 32, requires_grad=True)
    y = stack(x)
    y.backward(torch.randn_like(y))
    assert 0.5 < y.std() < 3 and 0.5 < x.grad.std() < 100


@pytest.mark.parametrize("sizes", [(10, 4), (8, 0), (0, 1)])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="must be"):
        LookThemAttention(*sizes)


@settings(max_examples=15)
@given(st.integers(1, 5), st.integers(1, 30), st.integers(1, 70), st.integers(0, 300))
def test_the_fused_module_matches_plain_pytorch(heads, features, hidden_dim, batch):
    torch.manual_seed(0)
    attention = LookThemAttention(heads * features, heads, hidden_dim=hidden_dim).double()
    x = torch.randn(batch, 7, heads * features, dtype=torch.float64, requires_grad=True)
    leaves, results = [x, *attention.parameters()], []
    for attention.backend in ("auto", "reference"):
        y = attention(x)
        results.append((y, torch.autograd.grad(y.square().sum(), leaves)))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-10)


def test_nothing_misshapen_reaches_a_kernel():
    attention, layer, x = LookThemAttention(8, 2), LookThemLayer(5, 8, 4), torch.randn(3, 5, 8)
    attention.to_coefficients.register_forward_hook(lambda _, __, output: output[:1])
    with pytest.raises(ValueError, match=r"expected \[3, 5, 4, 2\].*got \[1, 5, 4, 2\]"):
        attention(x)
    y = layer(x)
    layer.half()
    with pytest.raises(ValueError, match=r"must be torch\.float32"):
        y.sum().backward()


def test_an_activation_with_parameters_is_copied_and_runs_in_any_dtype():
    block = LookThemBlock(8, 2, activation=nn.PReLU()).bfloat16()
    assert block.activation.weight is not block.mixer.activation.weight
    block(torch.randn(2, 5, 8).bfloat16()).sum().backward()
    assert block.mixer.activation.weight.grad.any()


@pytest.mark.parametrize("dim", [6, 16, 40])
def test_bfloat16_tokens_give_the_coefficients_of_their_float32_copy(dim):
    layer, x = LookThemAttention(dim, 2), torch.randn(70, 3, dim).bfloat16().transpose(0, 1)
    x.requires_grad_()
    grad, results = torch.randn(3, 70, 4, 2), []
    for tokens in (x, x.float()):
        coefficients = layer.compute_coefficients(tokens)
        results.append(
            [coefficients, *torch.autograd.grad(coefficients, [x, layer.hidden.weight], grad)]
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)
