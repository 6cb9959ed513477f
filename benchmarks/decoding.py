"""Decoding one token with `LogRatioAttention`, against softmax attention with a key-value cache."""

from functools import partial

import torch
import tyro
from harness import measure_milliseconds, print_table
from peers import decode_with_cache

from lookthem import LogRatioAttention
from lookthem.models.mixers import SoftmaxAttention

TARGETS = {4096: 5, 32_768: 30}


@torch.inference_mode()
def main(dim: int = 768, heads: int = 12, contexts: tuple[int, ...] = (512, 4096, 32_768)) -> None:
    """Print a Markdown table, for float32 and one sequence."""
    torch.manual_seed(0)
    layer, softmax = LogRatioAttention(dim, heads, causal=True), SoftmaxAttention(dim, heads)
    rows = {}
    for context in contexts:
        x, cache = torch.randn(1, 1, dim), torch.randn(2, 1, heads, context, dim // heads)
        _, state = layer.decode(torch.randn(1, context, dim))
        steps = {
            "peer": partial(decode_with_cache, softmax, x, cache),
            "layer": partial(layer.decode, x, state),
        }
        peer_time, time = measure_milliseconds(steps).values()
        rows[f"{context:,}"] = [
            f"{peer_time:.2f} ms, {cache.nbytes / 1e6:.1f} MB",
            f"{time:.2f} ms, {sum(tensor.nbytes for tensor in state) / 1e6:.1f} MB",
            f"{peer_time / time:.1f}x",
            f"{TARGETS[context]}x" if context in TARGETS else "",
        ]
    print_table(["Context", "Softmax", "Log-ratio", "Ratio", "Target"], rows)


if __name__ == "__main__":
    tyro.cli(main)
