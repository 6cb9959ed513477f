"""Behaviour of both operators and their modules that only a real GPU can show."""

import copy
from functools import partial

import pytest
import torch
from gpu_helpers import assert_relative_errors, both_orders, requires_gpu, run_module, run_operator

from lookthem import LogRatioAttention, LookThemAttention, LookThemLayer
from lookthem.ops.log_ratio.attention import LOG_RATIO
from lookthem.ops.ratio.attention import RATIO

pytestmark = requires_gpu
ratio_backends = pytest.mark.parametrize("backend", ["triton", "triton-grid"])
every_backend = pytest.mark.parametrize("backend", ["triton", "triton-grid", "log-ratio"])
BFLOAT16_TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps


def draw_inputs(batch_size, length):
    torch.manual_seed(0)
    x, grad = torch.randn(2, batch_size, length, 8, 64, dtype=torch.bfloat16, device="cuda")
    return grad, x, torch.randn(batch_size, length, 4, 8, device="cuda")


def run_backend(backend, grad, x, coefficients, causal=False):
    if backend == "log-ratio":
        return run_operator(LOG_RATIO, "triton", grad, x, coefficients, None, None, causal, 0)
    return run_operator(RATIO, backend, grad, x, coefficients, None, causal)


def test_auto_selects_the_kernels():
    def select_name(operator, length, dtype):
        x = torch.empty(1, length, 1, 8, dtype=dtype, device="cuda")
        return operator.select_backend("auto", x).name

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert select_name(RATIO, 64, dtype) == "triton"
        assert select_name(RATIO, 4096, dtype) == "triton-grid"
    assert select_name(RATIO, 64, torch.float64) == "blocked"
    assert select_name(LOG_RATIO, 64, torch.float64) == "torch"


@every_backend
def test_more_than_two_billion_elements(backend):
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free memory")
    inputs = draw_inputs(22_000, 192)
    assert inputs[0].numel() > 2**31
    last_samples = run_backend(backend, *(tensor[-2:] for tensor in inputs), causal=True)
    for result, expected in zip(run_backend(backend, *inputs, True), last_samples, strict=True):
        assert torch.equal(result[-2:], expected)
    del inputs, result
    torch.cuda.empty_cache()


@every_backend
@both_orders
def test_results_repeat_exactly_and_replay_from_a_cuda_graph(backend, causal):
    inputs = draw_inputs(2, 1500)
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        expected = run_backend(backend, *inputs, causal)
    finally:
        torch.use_deterministic_algorithms(False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run_backend(backend, *inputs, causal)
    for _ in range(5):
        graph.replay()
        assert all(map(torch.equal, replayed, expected))


@every_backend
def test_an_unaligned_tensor_after_an_aligned_one(backend):
    grad, x, coefficients = draw_inputs(2, 200)
    expected = run_backend(backend, grad, x, coefficients, causal=True)
    unaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    results = run_backend(backend, grad, unaligned, coefficients, causal=True)
    assert_relative_errors(results, expected, BFLOAT16_TOLERANCE)


@every_backend
@both_orders
def test_memory_is_linear(backend, causal):
    inputs = draw_inputs(1, 16_384)
    torch.cuda.reset_peak_memory_stats()
    baseline = torch.cuda.memory_allocated()
    run_backend(backend, *inputs, causal)
    # Log-ratio attention's backward pass also holds up to four states, each the size of x.
    copy_count = 7 if backend == "log-ratio" else 4
    assert torch.cuda.max_memory_allocated() - baseline < copy_count * inputs[0].nbytes


@ratio_backends
@both_orders
@pytest.mark.parametrize("distribution", ["normal", "one tiny token", "ten decades"])
def test_ratio_attention_in_bfloat16_on_extreme_values(backend, causal, distribution):
    grad, x, coefficients = inputs = draw_inputs(2, 1500)
    if distribution == "one tiny token":
        coefficients[:, 11, 0], coefficients[:, 11, 1] = 1.3e-7, 0
    elif distribution == "ten decades":
        coefficients[:, :, :2] *= 10 ** (10 * torch.rand_like(coefficients[:, :, :2]) - 5)
    results = run_backend(backend, grad, x, coefficients, causal)
    expected = run_backend("reference", *(tensor.double() for tensor in inputs), causal)
    assert_relative_errors(results, expected, BFLOAT16_TOLERANCE)


@ratio_backends
def test_saturated_pairs_have_no_gradient_in_bfloat16(backend):
    grad, x, coefficients = draw_inputs(2, 1500)
    coefficients[:, :, 0] += coefficients[:, :, 0].sign()
    coefficients[:, :, 1] *= 1e-6
    _, _, grad_a, grad_d, _, _ = run_backend(backend, grad, x, coefficients)
    assert not grad_a.any() and not grad_d.any()


@pytest.mark.parametrize("length", [64, 1024])
@pytest.mark.parametrize("mode", ["eager", "autocast", "compiled"])
@pytest.mark.parametrize(
    "create_module",
    [LookThemAttention, partial(LogRatioAttention, causal=True, backend="triton")],
    ids=["ratio", "log-ratio"],
)
def test_a_module_in_bfloat16(create_module, length, mode):
    torch.manual_seed(0)
    module = create_module(512, 8).to("cuda", torch.bfloat16)
    x = torch.randn(2, length, 512, dtype=torch.bfloat16, device="cuda")
    if isinstance(module, LookThemAttention):
        with torch.no_grad():  # gradients at a d near 0 would measure the MLP's last bit
            module.to_coefficients.bias[8:16] += 1.5
    reference = copy.deepcopy(module).double()
    reference.backend = "reference"
    expected = run_module(reference, x.double())
    assert_relative_errors(
        [module.compute_coefficients(x)], [reference.compute_coefficients(x.double())], 1e-6
    )
    call = module
    if mode == "autocast":
        x, call = x.float(), torch.autocast("cuda", torch.bfloat16)(module.float())
    elif mode == "compiled":
        call = torch.compile(module, fullgraph=True)
    results = run_module(module, x, call)
    assert all(result.dtype == x.dtype for result in results)
    assert_relative_errors(results, expected, BFLOAT16_TOLERANCE)


def test_lookthem_layer():
    torch.manual_seed(0)
    layer, x = LookThemLayer(100, 64, 32).cuda(), torch.randn(70, 100, 64, device="cuda")
    with torch.no_grad():
        layer.mod2_b2 += 1.5
    expected = run_module(copy.deepcopy(layer).double(), x.double())
    assert_relative_errors(run_module(layer, x), expected, 1e-5)
