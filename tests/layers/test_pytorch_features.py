"""With default settings, on short and long inputs, the layers work with the rest of PyTorch."""

import copy
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jvp, stack_module_state, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lookthem import LogRatioAttention, LookThemAttention, LookThemLayer
from lookthem.ops.log_ratio.attention import LOG_RATIO
from lookthem.ops.ratio.attention import RATIO

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DIM = 8


@pytest.fixture(params=[7, 460], ids=["short", "long"])
def x(request):
    torch.manual_seed(0)
    return torch.randn(2, request.param, DIM, dtype=torch.float64, device=DEVICE)


@pytest.fixture(params=[LookThemAttention, LogRatioAttention], ids=["ratio", "log-ratio"])
def attention(request, x):
    return request.param(DIM, 2).to(x)


@pytest.fixture(params=[LookThemAttention, LogRatioAttention, LookThemLayer])
def build_module(request, x):
    if request.param is not LookThemLayer:
        return lambda: request.param(DIM, 2).to(x)
    return lambda: LookThemLayer(x.shape[1], DIM, 4).to(x)


@pytest.fixture
def module(build_module):
    return build_module()


@pytest.fixture
def plain(module):
    duplicate = copy.deepcopy(module)
    duplicate.backend = "reference"
    return duplicate


def run_both_passes(call, module, x, *arguments, **options):
    x = x.detach().requires_grad_()
    y = call(x, *arguments, **options)
    return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])


def test_compile_in_one_graph(attention, x):
    torch.compiler.reset()
    module, x = attention.float(), x.float()
    mask = x[..., 0] > -1
    compiled = torch.compile(module, fullgraph=True)
    results = run_both_passes(compiled, module, x, mask, causal=True)
    eager = run_both_passes(module, module, x, mask, causal=True)
    assert_close(results, eager, rtol=1e-3, atol=1e-4)


def test_compile_traces_once_for_every_length(module, x):
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(run_both_passes(compiled, module, x), run_both_passes(module, module, x))
    other = x.repeat(2, 1 if isinstance(module, LookThemLayer) else 40, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(other.requires_grad_()), module(other))


def test_autocast_keeps_the_ratio_in_float32(module, x):
    module, x = module.float(), x.float()
    with torch.autocast(DEVICE, torch.bfloat16):
        y, (dx, *_) = run_both_passes(module, module, x)
    expected, (expected_dx, *_) = run_both_passes(module, module, x)
    assert y.dtype == torch.float32
    assert (y - expected).norm() < 0.01 * expected.norm()
    assert (dx - expected_dx).norm() < 0.02 * expected_dx.norm()


def test_vmap_over_inputs_masks_and_models(build_module, module, x):
    xs = torch.stack([x, x.flip(1), -x], dim=1)
    assert_close(vmap(module, in_dims=1)(xs), torch.stack([module(one) for one in xs.unbind(1)]))
    masks = xs[..., 0].transpose(0, 1) > 0
    assert_close(vmap(lambda mask: module(x, mask))(masks)[1], module(x, masks[1]))
    ensemble = [build_module() for _ in range(2)]
    ys = vmap(lambda weights: functional_call(module, weights, x))(stack_module_state(ensemble)[0])
    assert_close(ys[1], ensemble[1](x))


def test_per_sample_gradients(module, x):
    def compute_loss(weights, sample):
        return functional_call(module, weights, sample[None]).square().sum()

    grads = vmap(grad(compute_loss), in_dims=(None, 0))(dict(module.named_parameters()), x)
    expected = run_both_passes(module, module, x[1:])[1][1:]
    assert_close([value[1] for value in grads.values()], expected)


@pytest.mark.parametrize("causal", [False, True])
def test_second_derivatives(module, plain, x, causal):
    def compute_penalty_gradients(model):
        leaf = x.detach().requires_grad_()
        y = model(leaf, x[..., 0] > -1, causal=causal)
        (dx,) = torch.autograd.grad(y.square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [leaf, *model.parameters()])

    assert_close(compute_penalty_gradients(module), compute_penalty_gradients(plain))


def test_forward_mode_and_batched_gradients(module, plain, x):
    def compute_derivatives(model):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))).tangent
        curvature = hessian(lambda scale: model(x[:1] * scale).square().sum())(x[0, 0, :1])
        twice = jacfwd(jacfwd(lambda scale: model(x[:1] * scale).square().sum()))(x[0, 0, 0])
        leaf = x.detach().requires_grad_()
        rows = torch.autograd.grad(model(leaf), leaf, torch.stack([x, -x]), is_grads_batched=True)
        return tangent, curvature, twice, rows

    assert_close(compute_derivatives(module), compute_derivatives(plain))


def test_export_with_dynamic_batch_and_length(attention, x):
    module = attention
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(module, (x, x[..., 0] > 0), dynamic_shapes=(sizes, sizes))
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for shape in ((1, 3, DIM), (5, 900, DIM)):
        other = torch.randn(shape).to(x)
        assert_close(loaded(other, other[..., 0] > 0), module(other, other[..., 0] > 0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(module, x, reentrant):
    leaf = x.detach().requires_grad_()
    checkpoint(module, leaf, use_reentrant=reentrant).square().sum().backward()
    grads = [leaf.grad, *(parameter.grad for parameter in module.parameters())]
    assert_close(grads, run_both_passes(module, module, x)[1])


def test_a_copy_in_inference_mode(module, plain, x):
    duplicate = copy.deepcopy(module)
    with torch.inference_mode():
        assert_close(duplicate(x), plain(x))


def test_the_meta_device(module, x):
    y, grads = run_both_passes(module.to("meta"), module, x.to("meta"), causal=True)
    assert y.is_meta and y.shape == grads[0].shape == x.shape
    module.to_empty(device=DEVICE).reset_parameters()
    assert module(x).isfinite().all()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("operator", [RATIO, LOG_RATIO], ids=["ratio", "log-ratio"])
def test_opcheck(operator, x, causal):
    tokens = x.float().unflatten(2, (2, -1)).requires_grad_()
    coefficients = torch.randn(*x.shape[:2], 4, 2, device=DEVICE, requires_grad=True)
    options = (causal,) if operator is RATIO else (None, causal, 0)
    options = x[..., 0] > 0 if causal else None, *options, "auto"
    torch.library.opcheck(operator.forward_op, (tokens, coefficients, *options))
    detached = tokens.detach(), coefficients.detach(), *options
    saved = operator.forward_op(*detached) if operator.saves_outputs else ()
    torch.library.opcheck(operator.backward_op, (tokens.detach(), *saved, *detached))


@pytest.mark.parametrize("transform", ["jvp", "grad"])
def test_torch_func_inside_compile(attention, x, transform):
    torch.compiler.reset()
    module = attention
    call = {
        "jvp": lambda x: jvp(module, (x,), (x.flip(0),))[1],
        "grad": grad(lambda x: module(x).square().sum()),
    }[transform]
    assert_close(torch.compile(call, fullgraph=True, backend="aot_eager")(x), call(x))


def test_an_exported_program_refuses_forward_mode(attention, x):
    program = torch.export.export(attention, (x,)).module()
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        jvp(program, (x,), (x,))


@pytest.mark.parametrize("backend", ["auto", "blocked"])
def test_a_gradient_penalty_under_autocast_and_offloading(x, backend):
    def compute_penalty_gradient(backend):
        torch.manual_seed(0)
        layer = LookThemLayer(x.shape[1], DIM, 4, backend=backend).to(DEVICE)
        leaf = x.float().requires_grad_()
        (dx,) = torch.autograd.grad(layer(leaf).square().sum(), leaf, create_graph=True)
        return dx, leaf

    expected, leaf = compute_penalty_gradient("reference")
    (expected_second,) = torch.autograd.grad(expected.square().sum(), leaf)
    with torch.autograd.graph.save_on_cpu():
        # Where the MLPs are not fused, PyTorch's own backward formulas follow autocast.
        with torch.autocast("cpu", torch.bfloat16, enabled=backend == "auto"):
            dx, leaf = compute_penalty_gradient(backend)
        (second,) = torch.autograd.grad(dx.square().sum(), leaf)
    assert (dx - expected).norm() < 1e-3 * expected.norm()
    assert (second - expected_second).norm() < 1e-2 * expected_second.norm()
