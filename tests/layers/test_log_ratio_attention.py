"""`LogRatioAttention`: its positions, initialisation, decoding and export."""

import copy
import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lookthem import LogRatioAttention, LookThemBlock, log_ratio_attention, mixing_map

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
POSITIONS = ["sequence", "grid", "none"]
parametrize_backend = pytest.mark.parametrize("backend", ["auto", "torch"])


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def compute_error(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def test_the_module_is_its_definition():
    module, x = LogRatioAttention(12, 3).double(), 5 * torch.randn(2, 9, 12).double()
    u, v, w, t = module.score_proj(x).mT.chunk(4, 1)
    log_a = 12 * torch.tanh(u / 2 / 12)
    log_d = 12 * torch.tanh((u / 2 + v + module.shift[:, None]) / 12)
    step = module.log_rate.exp()[:, None] * F.softplus(t + 0.54)
    y = log_ratio_attention(x.view(2, 9, 3, 4).transpose(1, 2), log_a, log_d, F.softplus(w), step)
    assert_close(module(x), module.out_proj(y.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-4), (torch.float64, 1e-8)])
def test_the_fused_module_matches_plain_pytorch(dtype, bound):
    sizes = st.tuples(st.integers(1, 3), st.integers(2, 12), st.integers(2, 12), st.integers(1, 9))

    @settings(max_examples=15)
    @given(sizes, st.sampled_from(POSITIONS), st.booleans(), st.sampled_from([1, 10]))
    def check_module(sizes, position, causal, scale):
        batch, height, width, heads = sizes
        torch.manual_seed(0)
        module = LogRatioAttention(3 * heads, heads, causal=causal, position=position, dtype=dtype)
        plain = copy.deepcopy(module).double()
        plain.backend = "reference"
        x = scale * torch.randn(batch, height * width, 3 * heads, dtype=dtype)
        options, results = {"grid_size": (height, width)} if position == "grid" else {}, []
        for each, leaf in ((module, x.clone()), (plain, x.double())):
            y = each(leaf.requires_grad_(), **options)
            results.append((y, *torch.autograd.grad(y, [leaf, *each.parameters()], x.cos().to(y))))
        for result, expected in zip(*results, strict=True):
            assert (result - expected).norm() <= bound * expected.norm()

    check_module()


def test_without_positions_it_is_permutation_equivariant():
    module, x, order = (
        LogRatioAttention(12, 3, position="none"),
        torch.randn(2, 150, 12),
        torch.randperm(150),
    )
    assert_close(module(x[:, order]), module(x)[:, order])


def test_a_grids_heads_start_on_each_neighbour():
    module = LogRatioAttention(8, 4, position="grid")
    nn.init.zeros_(module.score_proj.weight), nn.init.zeros_(module.score_proj.bias)
    weights = mixing_map(module, torch.randn(1, 35, 8), grid_size=(5, 7))
    assert (weights[0, :, 17].argmax(1) - 17).tolist() == [-1, 1, -7, 7]


@pytest.mark.parametrize("position", POSITIONS)
def test_a_causal_module_never_sees_a_later_token(position):
    block = LookThemBlock(8, 4, mixer=LogRatioAttention(8, 4, causal=True, position=position))
    x, options = torch.randn(1, 12, 8), {"grid_size": (3, 4)} if position == "grid" else {}
    changed = x.index_fill(1, torch.tensor([7]), torch.nan)
    assert torch.equal(block(x, **options)[:, :7], block(changed, **options)[:, :7])


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"causal": True}, {"causal": False}, "built with causal=True"),
        ({"position": "grid"}, {}, "needs grid_size"),
        ({"position": "grid"}, {"grid_size": (2, 2)}, r"of 6 tokens, got \(2, 2\)"),
        ({"position": "grid"}, {"cu_seqlens": torch.tensor([0, 6])}, "takes no cu_seqlens"),
        ({}, {"grid_size": (2, 3)}, 'needs position="grid"'),
        ({"position": "rotary"}, {}, "position must be one of sequence, grid, none"),
    ],
)
def test_bad_options_are_named(settings, options, message):
    with pytest.raises(ValueError, match=message):
        LogRatioAttention(8, 2, **settings)(torch.ones(1, 6, 8), **options)


def test_the_initial_rates_and_shifts():
    module = LogRatioAttention(12, 6, device="meta").to_empty(device="cpu")
    module.reset_parameters()
    for linear in (module.score_proj, module.out_proj):  # what other libraries' initialisers reach
        assert linear.weight.abs().max() <= 12**-0.5
        linear.reset_parameters()
    rates = torch.tensor([3, math.sqrt(0.003), 0.001])
    assert_close(module.log_rate.exp(), rates.repeat(2))
    assert_close(module.shift, torch.cat([-rates, rates]))


def test_packing():
    module, x = LogRatioAttention(8, 2, causal=True), torch.randn(1, 100, 8)
    expected = torch.cat([module(part) for part in x.tensor_split([30], 1)], 1)
    assert_close(module(x, cu_seqlens=torch.tensor([0, 30, 100])), expected)
    with pytest.raises(ValueError, match="one row of tokens, got 2"):
        module(x.expand(2, -1, -1), cu_seqlens=torch.tensor([0, 100]))


def decode_in_parts(module, x, mask, cuts):
    state, outputs, shapes = None, [], set()
    for part, part_mask in zip(x.tensor_split(cuts, 1), mask.tensor_split(cuts, 1), strict=True):
        y, state = module.decode(part, state, part_mask)
        outputs.append(y)
        shapes.add(tuple(tensor.shape for tensor in state))
    assert len(shapes) == 1 and all(len(tensor) == len(x) for tensor in state)
    return torch.cat(outputs, 1)


@parametrize_backend
def test_any_cuts_give_what_one_call_gives(backend):
    @settings(max_examples=15)
    @given(st.lists(st.integers(0, 200), max_size=6), st.sampled_from(POSITIONS), st.booleans())
    @torch.no_grad()
    def check_cuts(cuts, position, is_masked):
        torch.manual_seed(0)
        module = LogRatioAttention(15, 5, causal=True, position=position, backend=backend).to(
            DEVICE
        )
        x, mask = (
            6 * torch.randn(2, 200, 15).to(DEVICE),
            torch.rand(2, 200).to(DEVICE) >= 0.3 * is_masked,
        )
        x[~mask] = torch.nan
        y = decode_in_parts(module, x, mask, sorted([*cuts, *range(150, 160)]))
        assert compute_error(y, module(x, mask)) < 1e-5

    check_cuts()


@pytest.mark.parametrize("position", ["sequence", "none"])
@torch.no_grad()
def test_decoding_after_a_million_tokens(position):
    module, x = (
        LogRatioAttention(4, 2, causal=True, position=position),
        torch.randn(1, 1_000_050, 4),
    )
    mask = torch.ones(x.shape[:2], dtype=torch.bool)
    y = decode_in_parts(module, x + 1, mask, [400_001, *range(1_000_000, 1_000_050)])
    expected = module.double()(x.double() + 1)
    assert compute_error(y[:, -50:], expected[:, -50:]) < 1e-5


@torch.no_grad()
def test_a_state_can_be_reused_reordered_and_moved_between_backends():
    module, x = LogRatioAttention(8, 4, causal=True), torch.randn(3, 90, 8)
    state, order = module.decode(x[:, :80])[1], torch.tensor([2, 2, 0])
    saved = copy.deepcopy(state)
    for module.backend in ("auto", "torch"):
        module.decode(x[:, 80:], state)
        assert_close(state, saved, rtol=0, atol=0)
        y, _ = module.decode(x[order, 80:], tuple(tensor[order] for tensor in state))
        assert_close(y, module(x)[order, 80:])
    with pytest.raises(ValueError, match=r"state\[0\] must have shape \[1, 4, "):
        module.decode(x[:1], state)


@parametrize_backend
@pytest.mark.parametrize("cuts", [[5], list(range(9))])
@torch.no_grad()
def test_a_nan_stays_in_its_samples_state(backend, cuts):
    module, x = LogRatioAttention(8, 2, causal=True, backend=backend), torch.randn(2, 9, 8)
    x[0, 3] = torch.nan
    y = decode_in_parts(module, x, torch.ones(2, 9, dtype=torch.bool), cuts)
    assert y[0, 3:].isnan().all() and y[0, :3].isfinite().all() and y[1].isfinite().all()


@pytest.mark.parametrize("log_rate", [1.1, 200.0, -200.0])
@torch.no_grad()
def test_one_token_at_a_large_batch_and_extreme_rates(log_rate):
    module, x = LogRatioAttention(8, 1, causal=True), torch.randn(300, 3, 8)
    module.log_rate.fill_(log_rate)
    y = decode_in_parts(module, x, torch.ones(300, 3, dtype=torch.bool), [1, 2])
    module.backend = "reference"
    assert_close(y, module(x))


@pytest.mark.parametrize(
    ("backend", "length", "call_size"),
    [("auto", 12_000, 1), ("auto", 12_000, 2), ("torch", 3_000, 2)],
)
@torch.no_grad()
def test_many_short_calls_do_not_drift(backend, length, call_size):
    module = LogRatioAttention(4, 1, causal=True, position="none", backend=backend)
    x, state = torch.randn(4, 4)[torch.randint(4, (1, length))], None
    for part in x.split(call_size, 1):
        y, state = module.decode(part, state)
    assert compute_error(y, module.double()(x.double())[:, -call_size:]) < 2e-6


@torch.no_grad()
def test_decoding_uses_a_subclasss_coefficients():
    class Halved(LogRatioAttention):
        def compute_coefficients(self, x):
            return super().compute_coefficients(x) / 2

    module, x = Halved(8, 2, causal=True), torch.randn(1, 4, 8)
    assert_close(decode_in_parts(module, x, torch.ones(1, 4, dtype=torch.bool), [2, 3]), module(x))


def test_gradients_flow_through_the_state():
    module, x = LogRatioAttention(8, 4, causal=True).double(), torch.randn(2, 150, 8).double()
    leaves, mask = [x.requires_grad_(), *module.parameters()], torch.ones(2, 150, dtype=torch.bool)
    outputs = decode_in_parts(module, x, mask, [70, 71]), module(x)
    assert_close(*(torch.autograd.grad(y[:, 100:].square().sum(), leaves) for y in outputs))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_decoding_refuses_a_backend_that_cannot_run(requires_grad):
    pytest.importorskip("triton")
    module = LogRatioAttention(8, 2, causal=True, backend="triton").requires_grad_(requires_grad)
    with pytest.raises(ValueError, match="backend 'triton' cannot run"):
        module.double().decode(torch.randn(1, 3, 8).double())


@parametrize_backend
@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiled_decoding_has_one_graph_for_all_lengths(backend, requires_grad):
    module = LogRatioAttention(8, 2, causal=True, backend=backend).requires_grad_(requires_grad)

    def decode_twice(x, mask):
        return module.decode(x, module.decode(x)[1], mask)

    torch.compiler.reset()
    compiled = torch.compile(decode_twice, backend="aot_eager", dynamic=True, fullgraph=True)
    for length, stance in [(5, "default"), (70, "fail_on_recompile"), (200, "fail_on_recompile")]:
        x, mask = torch.randn(3, length, 8), torch.rand(3, length) > 0.2
        with torch.compiler.set_stance(stance):
            outputs = compiled(x, mask)[0], decode_twice(x, mask)[0]
        assert_close(*outputs)
        if requires_grad:
            leaves = list(module.parameters())
            assert_close(*(torch.autograd.grad(y.square().mean(), leaves) for y in outputs))


def test_the_node_tables_are_built_on_first_use_even_by_a_compiler(monkeypatch):
    monkeypatch.delitem(sys.modules, "lookthem.ops.log_ratio.torch_tables", raising=False)
    module, x = LogRatioAttention(4, 1, causal=True), torch.randn(2, 1, 3, 4)
    decode_each = torch.vmap(lambda row: module.decode(row)[0])  # traces the plain PyTorch code
    y = torch.compile(decode_each, backend="eager", fullgraph=True)(x)
    assert_close(y[:, 0], module(x[:, 0]))
    assert module.to("meta").decode(x[0].to("meta"))[0].shape == (1, 3, 4)


@pytest.mark.parametrize("kind", ["any length", "grid"])
def test_onnx(kind):
    onnxruntime = pytest.importorskip("onnxruntime")
    is_grid = kind == "grid"
    module = LogRatioAttention(8, 4, causal=not is_grid, position="grid" if is_grid else "sequence")
    options = {"grid_size": (10, 15)} if is_grid else {}

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, x):
            return self.module(x, **options)

    sizes = {0: torch.export.Dim.DYNAMIC} | ({} if is_grid else {1: torch.export.Dim.DYNAMIC})
    program = torch.onnx.export(
        Wrapper().eval(),
        (torch.randn(2, 150 if is_grid else 10, 8),),
        dynamic_shapes=(sizes,),
        verbose=False,
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for length in [150] if is_grid else [5, 64, 700]:
        x = torch.randn(3, length, 8)
        (y,) = session.run(None, {"x": x.numpy()})
        assert compute_error(torch.from_numpy(y), module(x, **options)) < 1e-5
