"""Swap the attention in PyTorch's own transformer, and train both versions on the bundled digits.

python examples/swap_attention.py
"""

import time

import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional as F

from lookthem import replace_attention
from lookthem.data import Preprocessing, open_dataset

DIM, HEADS, PATCH, BATCH = 64, 4, 2, 50


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, DIM, 3 * PATCH, stride=PATCH, padding=PATCH)
        self.position = nn.Parameter(0.3 * torch.randn((28 // PATCH) ** 2, DIM))
        layer = nn.TransformerEncoderLayer(
            DIM, HEADS, 2 * DIM, 0, batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(images).flatten(2).mT + self.position).mean(1))


def main(steps: int = 400, seed: int = 0) -> None:
    digits, preprocessing = open_dataset(None), Preprocessing(28, 28, 1, (0.13,), (0.31,))
    (images, labels), (test_images, test_labels) = (
        (preprocessing.normalize(torch.tensor(split.images[:])), torch.tensor(split.labels))
        for split in (digits.train.load(preprocessing), digits.test.load(preprocessing))
    )
    for name in ("Softmax", "Log-ratio"):
        torch.manual_seed(seed)
        model = Transformer()
        if name == "Log-ratio":
            replace_attention(model)  # before the optimizer is created
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
        model(images[:BATCH]).mul(0).sum().backward()  # compiles the kernels before timing
        start = time.perf_counter()
        for batch in torch.randint(len(images), (steps, BATCH)):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
        seconds = time.perf_counter() - start
        with torch.inference_mode():
            accuracy = (model.eval()(test_images).argmax(1) == test_labels).float().mean()
        print(f"{name:9} {accuracy:.1%} of {len(test_labels)} held-out digits, {seconds:.0f} s")


if __name__ == "__main__":
    tyro.cli(main)
