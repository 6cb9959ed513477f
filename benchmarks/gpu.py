"""Everything that needs a GPU, from a checkout: the tests, the timings and a short training run.

Prints Markdown, and saves the figures as gpu-<hardware>.json.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))  # the package need not be installed

from card import card_forward  # noqa: E402
from harness import Step, build_training_step  # noqa: E402

import lookthem  # noqa: E402

DIM, HEAD_COUNT, TOKEN_COUNT = 512, 8, 65_536
LENGTHS = (16, 64, 256, 1024, 4096, 16_384)


class ProjectedAttention(nn.Module):
    """The usual four projections, around a function of [B, N, H, D] queries, keys and values."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend
        self.in_proj = nn.Linear(DIM, 3 * DIM, bias=False)
        self.out_proj = nn.Linear(DIM, DIM, bias=False)

    def forward(self, x: Tensor, *, causal: bool) -> Tensor:
        q, k, v = self.in_proj(x).unflatten(2, (3, HEAD_COUNT, -1)).unbind(2)
        return self.out_proj(self.attend(q, k, v, causal).flatten(2))


def attend_with_cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)


def attend_with_fla(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """flash-linear-attention's cheapest kernel: causal, with no gate and no normalisation."""
    from fla.ops.linear_attn import chunk_linear_attn

    return chunk_linear_attn(q, k, v, normalize=False)[0]


def measure_gpu_milliseconds(steps: Mapping[str, Step], call_count: int = 20) -> dict[str, float]:
    """Wall time per call, Python included: the median of interleaved runs, after a warm-up run."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(8):
        for name, step in steps.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(call_count):
                step()
            torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start) / call_count)
    return {name: statistics.median(runs[1:]) for name, runs in times.items()}


def capture_graph(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def time_steps(label: str, steps: Mapping[str, Step]) -> dict[str, Any]:
    eager = measure_gpu_milliseconds(steps)
    replayed = measure_gpu_milliseconds(
        {name: capture_graph(step) for name, step in steps.items()}, 5
    )
    cells = (f"{eager[name]:.2f} ({replayed[name]:.2f})" for name in steps)
    print("|", " | ".join([label, *cells]), "|", flush=True)
    return {"case": label, "eager_ms": eager, "graph_ms": replayed}


def print_table_header(*columns: str) -> None:
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")


def time_attention(causal: bool) -> list[dict[str, Any]]:
    modules: dict[str, nn.Module] = {"cuDNN": ProjectedAttention(attend_with_cudnn)}
    if causal and find_spec("fla"):
        modules["flash-linear-attention"] = ProjectedAttention(attend_with_fla)
    modules["LookThemAttention"] = lookthem.LookThemAttention(DIM, HEAD_COUNT)
    modules["LogRatioAttention"] = lookthem.LogRatioAttention(
        DIM, HEAD_COUNT, causal=causal, backend="triton"
    )
    print_table_header("Causal" if causal else "Bidirectional", *modules)
    rows = []
    for length in LENGTHS:
        x = torch.randn(TOKEN_COUNT // length, length, DIM, dtype=torch.bfloat16, device="cuda")
        steps = {
            name: build_training_step(module.to(x), x, partial(module, causal=causal))
            for name, module in modules.items()
        }
        rows.append(time_steps(f"{x.shape[0]:,} x {length:,}", steps) | {"causal": causal})
    return rows


def time_layers() -> list[dict[str, Any]]:
    torch.manual_seed(0)
    print("Forward plus backward in milliseconds: eager (and replayed from a CUDA graph).")
    layer, x = lookthem.LookThemLayer(256, 64, 32).cuda(), torch.randn(128, 256, 64).cuda()
    calls = {"The model card's code": partial(card_forward, layer), "LookThemLayer": layer}
    print_table_header("float32", *calls)
    steps = {name: build_training_step(layer, x, call) for name, call in calls.items()}
    rows = [time_steps("B=128, N=256, D=64, H=32", steps)]
    if torch.cuda.get_device_capability()[0] >= 8:  # bfloat16 attention needs Ampere
        rows += time_attention(causal=True) + time_attention(causal=False)
    return rows


def run_tests() -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/gpu", "tests/ops"]
    command += ["-k", "(gpu or triton) and not test_compiling"]
    if find_spec("xdist"):
        command += ["-n", str(min(16, os.cpu_count() or 1))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "2"}
    process = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    print(process.stdout, flush=True)
    return {"passed": process.returncode == 0, "summary": process.stdout.splitlines()[-1]}


def run_training() -> dict[str, Any]:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory:
        result = lookthem.train(out=Path(directory) / "digits", device="cuda", report=False)
    seconds = time.perf_counter() - start
    print(f"Bundled digits: {result.accuracy:.2%} in {seconds:.1f} s, compilation included")
    return {"accuracy": result.accuracy, "seconds": seconds}


def main() -> None:
    sections = {"tests": run_tests, "speed": time_layers, "training": run_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs", help="where to save the figures")
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This script needs an NVIDIA GPU, and PyTorch finds none.")

    hardware = torch.cuda.get_device_name()
    figures: dict[str, Any] = {"hardware": hardware} | {n: version(n) for n in ("torch", "triton")}
    print(figures, flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / f"gpu-{re.sub('[^a-z0-9]+', '-', hardware.lower())}.json"
    for name in arguments.only:
        figures[name] = sections[name]()
        path.write_text(json.dumps(figures, indent=2) + "\n")
    print(f"Saved {path}")
    if "tests" in figures and not figures["tests"]["passed"]:
        sys.exit("Some tests failed.")


if __name__ == "__main__":
    main()
