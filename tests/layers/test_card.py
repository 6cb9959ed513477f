"""The card's two models. `card/` holds what the card's own code computed, in float64."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from lookthem import LookThem, LookThemLayer

FILES = ["base-model", "layer-n19-d7-h6", "layer-n2-d3-h4", "layer-n5-d1-h5"]


def run_both_passes(module, x, grad, *arguments, **options):
    x = x.detach().requires_grad_()
    y = module(x, *arguments, **options)
    names, parameters = zip(*module.named_parameters(), strict=True)
    grads = torch.autograd.grad(y, [x, *parameters], grad)
    keys = ["output", "grad_input", *(f"grad.{name}" for name in names)]
    return dict(zip(keys, [y, *grads], strict=True))


@pytest.mark.parametrize(
    "backend", ["auto", "reference", "blocked", "torch-grid", "numba", "numba-grid"]
)
@pytest.mark.parametrize("name", FILES)
def test_outputs_and_gradients_are_the_cards(name, backend):
    card = load_file(Path(__file__).parent / "card" / f"{name}.safetensors")
    sizes = [int(size) for size in re.findall(r"\d+", name)]
    module = (LookThemLayer if sizes else LookThem)(*sizes, backend=backend).double()
    module.load_state_dict({k.removeprefix("param."): v for k, v in card.items() if "param." in k})
    results = run_both_passes(module, card["input"], card["grad_output"])
    torch.testing.assert_close(results, {key: card[key] for key in results}, rtol=0, atol=1e-10)


@settings(max_examples=30)
@given(
    st.integers(0, 140), st.integers(1, 9), st.integers(1, 40), st.integers(1, 40), st.booleans()
)
def test_the_fused_layer_matches_plain_pytorch(batch, length, features, hidden, causal):
    torch.manual_seed(0)
    layer = LookThemLayer(length, features, hidden).double()
    x, grad = torch.randn(2, features, length, batch, dtype=torch.float64).permute(0, 3, 2, 1)
    mask = torch.rand(batch, length) > 0.2
    x[~mask] = torch.nan
    fused = run_both_passes(layer, x, grad, mask, causal=causal)
    layer.backend = "reference"
    torch.testing.assert_close(
        fused, run_both_passes(layer, x, grad, mask, causal=causal), rtol=1e-7, atol=1e-9
    )


def test_blank_tokens_have_ordinary_gradients_at_initialisation():
    for seed in range(40):
        torch.manual_seed(seed)
        layer, x = LookThemLayer(64, 1, 5), torch.randn(8, 64, 1)
        x[:, ::2] = 0
        results = run_both_passes(layer, x, torch.ones_like(x) / x.numel())
        assert max(value.abs().max() for value in results.values()) < 100


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loses_only_the_final_rounding(dtype):
    torch.manual_seed(0)
    layer, (x, grad) = LookThemLayer(32, 16, 8).to(dtype), torch.randn(2, 4, 32, 16).to(dtype)
    results = run_both_passes(layer, x, grad)
    expected = run_both_passes(layer.double(), x.double(), grad.double())
    for name, value in expected.items():
        assert results[name].dtype == dtype
        assert (results[name] - value).norm() <= torch.finfo(dtype).eps * value.norm(), name


def test_a_nan_stays_in_its_sample():
    layer, x = LookThemLayer(6, 4, 3), torch.randn(3, 6, 4)
    x[1, 2, 0] = torch.nan
    y = layer(x)
    assert y[1].isnan().all() and y[[0, 2]].isfinite().all()


def test_one_token_gives_zero():
    assert not LookThemLayer(1, 4, 3)(torch.randn(2, 1, 4)).any()


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 5, 7), (5, 1), (2, 5, 1, 1)])
@pytest.mark.parametrize("build_module", [LookThem, lambda: LookThemLayer(5, 1, 5)])
def test_a_wrong_shape_is_named(build_module, shape):
    with pytest.raises(ValueError, match=re.escape(f"[B, 5, 1], got {list(shape)}")):
        build_module()(torch.randn(shape))
