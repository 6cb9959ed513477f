"""Compiles the kernels for GPUs that need not be present, and prints their shared memory."""

import json
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lookthem.ops.log_ratio.triton import scan
from lookthem.ops.log_ratio_scores import triton as log_ratio_scores
from lookthem.ops.ratio.triton import grid, pairs
from lookthem.ops.shared_mlp import triton as shared_mlp
from lookthem.ops.token_mlps import triton as token_mlps
from lookthem.ops.triton import launch

run_kernel = triton.JITFunction.run


def mock_gpu(capability):
    """Make every launch only compile its kernel, and print its shared memory in bytes."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # each device has its own compiled kernels
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch.get_compute_capability = lambda device_index: capability // 10

    def compile_kernel(kernel, *arguments, **options):
        compiled = run_kernel(kernel, *arguments, **options | {"warmup": True})
        assert compiled.asm["cubin"]
        print(json.dumps([capability, kernel.__name__, compiled.metadata.shared]))

    triton.JITFunction.run = compile_kernel


def create_inputs(dtype, length):
    return torch.empty(1, length, 2, 64, dtype=dtype), torch.empty(1, length, 4, 2)


def compile_ratio(backend, dtype, length=128, mask=None, causal=False):
    x, coefficients = create_inputs(dtype, length)
    backend.forward(x, coefficients, mask, causal)
    backend.backward(x, x, coefficients, mask, causal)


def compile_log_ratio(dtype, mask=None, cu_seqlens=None, causal=False, grid_width=0):
    arguments = *create_inputs(dtype, 1024), mask, cu_seqlens, causal, grid_width
    y, denominator = scan.forward(*arguments)
    scan.backward(y, y, denominator, *arguments)


def compile_coefficients(dtype):
    x, weight, bias = (torch.empty(size, dtype=dtype) for size in [(2, 512), (64, 512), 64])
    arguments = x, weight, bias, torch.empty(64, 64, dtype=dtype), bias
    shared_mlp.backward(shared_mlp.forward(*arguments), *arguments)
    arguments = x[None], weight, bias, bias[:16], bias[:16], "sequence"
    outputs = log_ratio_scores.forward(*arguments)
    log_ratio_scores.backward(outputs[0], *outputs, *arguments)
    if dtype == torch.float32:
        arguments = [torch.empty(2, 2, 64) for _ in token_mlps.Operands._fields]
        token_mlps.backward(token_mlps.forward(*arguments), *arguments)


if __name__ == "__main__":
    # float32 needs the most shared memory, and bfloat16 has code that the interpreter cannot run.
    mock_gpu(80)
    compile_ratio(pairs, torch.float32, causal=True)
    compile_log_ratio(torch.float32, grid_width=32)
    compile_coefficients(torch.float32)

    mock_gpu(90)
    mask = torch.ones(1, 1024, dtype=torch.bool)
    compile_ratio(grid, torch.bfloat16, 1024, mask)
    compile_log_ratio(torch.bfloat16, mask, torch.zeros(3, dtype=torch.int32), causal=True)
    compile_coefficients(torch.bfloat16)
