"""The kernels leave the user's process as they found it. Each test runs in a new process."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import lookthem
from lookthem.ops.cpu import runtime

MATCHES_THE_REFERENCE = """
    import torch, lookthem
    torch.manual_seed(0)
    layer, x = lookthem.LookThemLayer(70, 37, 21), torch.randn(5, 70, 37, requires_grad=True)
    results = []
    for layer.backend in ("auto", "reference"):
        y = layer(x)
        results.append((y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)
"""


def run_program(tmp_path, program, **environment):
    script = tmp_path / "program.py"
    script.write_text(textwrap.dedent(program))
    command = [sys.executable, str(script)]
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, timeout=600
    )
    assert process.returncode == 0, process.stderr.decode()
    return process.stderr.decode()


def test_threads_random_state_and_dataloader_workers(tmp_path):
    program = """
    import multiprocessing, random, sys
    import numpy, torch, lookthem

    def get_random_states():
        arrays = numpy.random.get_state()[1], torch.get_rng_state()
        return random.getstate(), [array.tolist() for array in arrays]

    if __name__ == "__main__":
        assert not {"lookthem.data", "lookthem.training", "lookthem.cli"} & set(sys.modules)
        torch.set_num_threads(3)
        layer, x = lookthem.LookThemLayer(64, 32, 8), torch.randn(64, 64, 32)
        before = get_random_states()
        layer(x).sum().backward()
        assert torch.get_num_threads() == 3 and get_random_states() == before
        assert not {"torch._dynamo", "lookthem.data", "lookthem.training"} & set(sys.modules)

        layer.requires_grad_(False)
        for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
            loader = torch.utils.data.DataLoader(
                [x], None, collate_fn=layer, num_workers=1, multiprocessing_context=method
            )
            assert torch.equal(next(iter(loader)), layer(x))  # on one thread, and on three
    """
    run_program(tmp_path, program)


def test_an_install_with_nowhere_to_cache(tmp_path):
    # A file at the path of each cache directory stops even a superuser from writing there.
    package = tmp_path / "lookthem"
    shutil.copytree(
        Path(lookthem.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    for directory in list(package.glob("ops/**/")):
        blocker = directory / "__pycache__"
        blocker.touch()
    program = MATCHES_THE_REFERENCE + f"    assert lookthem.__file__.startswith({str(package)!r})"
    environment = {"HOME": str(blocker), "XDG_CACHE_HOME": str(blocker), "NUMBA_CACHE_DIR": ""}
    assert "lookthem is compiling the CPU kernel" in run_program(tmp_path, program, **environment)


def test_the_cache_key_covers_constants_that_are_compiled_in(monkeypatch):
    digest, read_bytes = runtime._hash_sources.__wrapped__(), Path.read_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: read_bytes(path).replace(b"= 1e-7", b"= 0")
    )
    assert runtime._hash_sources.__wrapped__() != digest


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="already narrow")
@pytest.mark.parametrize("layer", ["LookThemLayer(70, 37, 21)", "LogRatioAttention(37, 1)"])
def test_the_kernels_built_for_avx2(tmp_path, layer):
    features = "+avx,+avx2,+fma"
    program = MATCHES_THE_REFERENCE.replace("LookThemLayer(70, 37, 21)", layer)
    run_program(tmp_path, program, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)
