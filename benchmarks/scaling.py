"""Time and memory against length, for one sequence: forward plus backward, float32. Linux only."""

from functools import partial
from pathlib import Path

import torch
import tyro
from harness import (
    build_training_step,
    describe_hardware,
    measure_milliseconds,
    measure_peak_megabytes,
)
from matplotlib.figure import Figure
from peers import TorchAttention

from lookthem import LogRatioAttention

LENGTHS = (100, 200, 500, 1_000, 2_000, 5_000, 10_000, 20_000, 50_000, 100_000, 500_000)
MAX_SOFTMAX_LENGTH = 10_000
MAX_GROWTH = 11  # the target, from 50,000 to 500,000 tokens
Curve = dict[int, tuple[float, float]]  # length -> milliseconds, megabytes


def measure_curve(module: torch.nn.Module, dim: int, causal: bool, max_length: int) -> Curve:
    curve = {}
    for length in (length for length in LENGTHS if length <= max_length):
        step = build_training_step(
            module, torch.randn(1, length, dim), partial(module, causal=causal)
        )
        seconds = 0.3 if length < 5_000 else 1.0
        curve[length] = measure_milliseconds({"": step}, seconds)[""], measure_peak_megabytes(step)
    return curve


def draw_curves(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for column, (axes, label) in enumerate(
        zip(figure.subplots(1, 2), ("Time (ms)", "Peak memory (MB)"), strict=True)
    ):
        for name, curve in curves.items():
            values = [point[column] for point in curve.values()]
            colour = "C0" if name.startswith("Log-ratio") else "C1"
            axes.loglog(
                list(curve), values, ".--" if "causal" in name else ".-", c=colour, label=name
            )
        axes.set(xlabel="Tokens", ylabel=label)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.suptitle(f"Forward plus backward. {describe_hardware()}", fontsize=9)
    figure.savefig(path, dpi=110)


def main(dim: int = 256, heads: int = 8, plot: Path = Path("docs/scaling.png")) -> None:
    """Print what ten times the tokens costs, and plot the curves beside softmax attention's."""
    torch.manual_seed(0)
    print(describe_hardware())
    print("| Call | Tokens | Time | Peak memory |\n|---|---|---|---|")
    curves = {}
    for suffix, causal in (("", False), (", causal", True)):
        ours = measure_curve(LogRatioAttention(dim, heads, causal=causal), dim, causal, LENGTHS[-1])
        curves[f"Log-ratio{suffix}"] = ours
        softmax = TorchAttention(dim, heads)
        curves[f"Softmax{suffix}"] = measure_curve(softmax, dim, causal, MAX_SOFTMAX_LENGTH)
        for short in (5_000, 50_000):
            (time, memory), (long_time, long_memory) = ours[short], ours[10 * short]
            print(
                f"| Log-ratio{suffix} | {short:,} to {10 * short:,} "
                f"| {long_time / time:.1f}x ({time:.1f} to {long_time:.0f} ms) "
                f"| {long_memory / memory:.1f}x ({memory:.0f} to {long_memory:.0f} MB) |"
            )
    print(f"Target from 50,000 tokens: at most {MAX_GROWTH}x")
    draw_curves(curves, plot)


if __name__ == "__main__":
    tyro.cli(main)
