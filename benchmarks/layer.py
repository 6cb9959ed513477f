"""`LookThemLayer` against the model card's way of computing it: forward plus backward, float32."""

from functools import partial

import torch
import tyro
from card import card_forward
from harness import (
    Step,
    build_training_step,
    describe_hardware,
    disable_heap_trimming,
    measure_milliseconds,
    measure_peak_megabytes,
)

from lookthem import LookThemLayer

Shape = tuple[int, int, int, int]
TARGETS = {
    (128, 16, 64, 16): 8,
    (128, 64, 64, 32): 100,
    (32, 256, 64, 32): 100,
    (32, 784, 1, 5): 100,
}
NEARBY = {
    (100, 19, 60, 20): 8,
    (112, 70, 72, 24): 100,
    (24, 225, 56, 40): 100,
    (40, 625, 3, 8): 100,
}
MEMORY_SHAPE = (32, 256, 64, 32)


def build_steps(shape: Shape) -> dict[str, Step]:
    layer, x = LookThemLayer(*shape[1:]), torch.randn(shape[:3])
    card = partial(card_forward, layer)
    torch.testing.assert_close(layer(x[:2]), card(x[:2]), atol=1e-3, rtol=1e-3)
    return {
        "card": build_training_step(layer, x, card),
        "ours": build_training_step(layer, x, layer),
    }


def main(nearby: bool = False) -> None:
    """Print a Markdown table.

    Args:
        nearby: Also time shapes near the targets' that fit no vector width.
    """
    torch.manual_seed(0)
    disable_heap_trimming()
    print(describe_hardware())
    print("| B, N, D, H | Card (ms) | LookThem (ms) | Ratio | Target |\n|---|---|---|---|---|")
    for shape, target in (TARGETS | NEARBY if nearby else TARGETS).items():
        card, ours = measure_milliseconds(build_steps(shape)).values()
        print(f"| {str(shape)[1:-1]} | {card:.1f} | {ours:.2f} | {card / ours:.1f}x | {target}x |")
    card, ours = map(measure_peak_megabytes, build_steps(MEMORY_SHAPE).values())
    print(f"Peak memory at {MEMORY_SHAPE}: {card:.0f} MB against {ours:.1f} MB, {card / ours:.0f}x")


if __name__ == "__main__":
    tyro.cli(main)
