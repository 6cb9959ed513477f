"""Timing and memory measurement that the layer benchmarks share."""

import ctypes
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

Step = Callable[[], object]


def describe_hardware() -> str:
    threads, vectors = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{name}, {threads} threads, {vectors}, torch {torch.__version__}"


def build_training_step(module: nn.Module, x: Tensor, call: Callable[[Tensor], Tensor]) -> Step:
    """Forward and backward, with the gradients of the input and of every parameter."""
    x, grad = x.detach().requires_grad_(), torch.randn_like(x)
    return lambda: torch.autograd.grad(call(x), [x, *module.parameters()], grad)


def measure_milliseconds(steps: Mapping[str, Step], seconds: float = 1.0) -> dict[str, float]:
    """Each step's median time. The steps are interleaved, so that noise slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    for _ in range(3):
        for name, step in steps.items():
            end = time.perf_counter() + seconds / 3
            while (start := time.perf_counter()) < end:
                step()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def measure_peak_megabytes(step: Step) -> float:
    """How far resident memory rises during a step, kernels' scratch included. Linux only."""

    def read_kilobytes(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+) kB", text)[0])

    step()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_kilobytes("VmRSS")
    step()
    return (read_kilobytes("VmHWM") - before) / 1024


def disable_heap_trimming() -> None:
    """Freeing one large block makes glibc keep freed memory, as in a real training run.

    Without it, page faults can slow a peer that allocates much up to threefold.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def print_table(header: list[object], rows: Mapping[str, list[str]]) -> None:
    print(describe_hardware())
    for cells in (header, ["---"] * len(header), *([name, *row] for name, row in rows.items())):
        print("|", " | ".join(map(str, cells)), "|")
