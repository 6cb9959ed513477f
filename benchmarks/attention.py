"""The attention modules against `nn.MultiheadAttention` and linear attention, as whole modules."""

from functools import partial
from typing import Literal

import torch
import tyro
from harness import build_training_step, disable_heap_trimming, measure_milliseconds, print_table
from peers import LinearAttention, TorchAttention

from lookthem import LogRatioAttention, LookThemAttention

# Training-step ratios at 64, 256, 1,024 and 4,096 tokens, at each layer's default size.
TARGETS = {
    "log-ratio": {"Training step": (3, 3, 6, 20), "Causal": (3, 3, 5, 12)},
    "ratio": {"Training step": (2, 2, 5, 15)},
}
DEFAULT_SIZES = {"log-ratio": (256, 8), "ratio": (192, 4)}
TARGET_LENGTHS = (64, 256, 1024, 4096)


def main(
    layer: Literal["log-ratio", "ratio"] = "log-ratio",
    dim: int = 0,
    heads: int = 0,
    tokens: int = 4096,
    lengths: tuple[int, ...] = TARGET_LENGTHS,
    dtype: Literal["float32", "bfloat16"] = "float32",
    backend: str = "auto",
    all_cases: bool = False,
    seconds: float = 1.0,
) -> None:
    """Print a Markdown table of how many times longer the peer takes, and of the layer's time.

    Args:
        layer: `LogRatioAttention` or `LookThemAttention`.
        dim: Channels per token; 0 for the layer's default size.
        heads: Heads of every module; 0 for the layer's default size.
        tokens: Tokens in a training batch, at every length.
        lengths: Sequence lengths.
        dtype: The dtype of the modules and tokens.
        backend: The layer's backend.
        all_cases: Also time padding, inference, and linear attention as the peer.
        seconds: Roughly how long to time each call for.
    """
    torch.manual_seed(0)
    disable_heap_trimming()
    dim, heads = dim or DEFAULT_SIZES[layer][0], heads or DEFAULT_SIZES[layer][1]
    module_class = LogRatioAttention if layer == "log-ratio" else LookThemAttention
    module = causal_module = module_class(dim, heads, backend=backend)
    if layer == "log-ratio":
        causal_module = LogRatioAttention(dim, heads, causal=True, backend=backend)
    softmax, linear = TorchAttention(dim, heads), LinearAttention(dim, heads)
    rows: dict[str, list[str]] = {}
    for length in lengths:
        x = torch.randn(max(1, tokens // length), length, dim, dtype=getattr(torch, dtype))
        cases = {
            "Training step": (module, softmax, {}),
            "Causal": (causal_module, softmax, {"causal": True}),
        }
        if all_cases:
            mask = torch.arange(length) < torch.linspace(0.75, 1, len(x))[:, None] * length
            cases["With padding"] = module, softmax, {"mask": mask}
            cases["Against linear attention"] = module, linear, {}
        times = {}
        for name, (*pair, options) in cases.items():
            steps = [build_training_step(m.to(x).train(), x, partial(m, **options)) for m in pair]
            times[name] = measure_milliseconds({"layer": steps[0], "peer": steps[1]}, seconds)
        if all_cases:
            calls = {"layer": partial(module.eval(), x[:1]), "peer": partial(softmax.eval(), x[:1])}
            with torch.inference_mode():
                times["Inference at batch 1"] = measure_milliseconds(calls, seconds / 2)
        for name, time in times.items():
            cell = f"{time['peer'] / time['layer']:.1f}x ({time['layer']:.3g} ms)"
            rows.setdefault(name, []).append(cell)
    if lengths == TARGET_LENGTHS and backend == "auto":
        rows |= {f"Target: {n}": [f"{r}x" for r in ratios] for n, ratios in TARGETS[layer].items()}
    print_table(["Length", *lengths], rows)


if __name__ == "__main__":
    tyro.cli(main)
