"""The kernels compile for real GPUs, and the package works without Triton. Neither needs a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lookthem

# sm_86 and sm_89 run the tiles of sm_80 in less shared memory, so theirs is the limit.
SHARED_MEMORY_LIMITS = {80: 99 * 1024, 90: 227 * 1024}


def run_python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    return process


def test_every_kernel_compiles_and_fits_in_shared_memory():
    pytest.importorskip("triton")
    process = run_python(Path(__file__).with_name("compile_kernels.py"))
    records = [json.loads(line) for line in process.stdout.splitlines()]
    sources = "".join(path.read_text() for path in Path(lookthem.__file__).parent.rglob("*.py"))
    assert {name for _, name, _ in records} == set(
        re.findall(r"@define_kernel\ndef (\w+)", sources)
    )
    for capability, name, shared_bytes in records:
        assert shared_bytes <= SHARED_MEMORY_LIMITS[capability], (capability, name)
    assert "FP_FUSION" not in process.stderr


def test_without_triton_the_modules_work_and_requesting_it_raises():
    program = """
import sys
sys.modules["triton"] = None
import pytest, torch, lookthem
device, backend = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "reference")
x = torch.randn(2, 9, 8, device=device)
for module_class in lookthem.LookThemAttention, lookthem.LogRatioAttention:
    module_class(8, 2, backend=backend, device=device)(x).sum().backward()
    with pytest.raises(ImportError, match="triton"):
        module_class(8, 2, backend="triton", device=device)(x)
"""
    run_python("-c", program)
