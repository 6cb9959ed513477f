"""Heads on a frozen backbone, by 3-fold cross-validation on training images, with no augmentation.

    python benchmarks/heads.py waste leaves

Each cell is the accuracy and, at the best temperature, the cross-entropy.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from harness import print_table
from photos import MODELS
from torch import Tensor, nn

import lookthem
from lookthem.checkpoint.initial_model import read_initial_model
from lookthem.data import ImageSet, open_dataset
from lookthem.models.backbone import transfer_backbone
from lookthem.models.multilayer import select_feature_layers
from lookthem.training.backbone.head import fit_head
from lookthem.training.calibration import fit_temperature
from lookthem.training.optimizer import compute_rate_factor

FOLD_COUNT, WIDTH, BATCH_SIZE = 3, 64, 32


class TokenHead(nn.Module):
    """A projection, one block with or without its mixer, mean pooling, and a linear layer."""

    def __init__(self, channels: int, class_count: int, has_mixer: bool) -> None:
        super().__init__()
        self.project = nn.Sequential(
            nn.LayerNorm(channels), nn.Dropout(0.2), nn.Linear(channels, WIDTH)
        )
        mixer = lookthem.LogRatioAttention(WIDTH, 4, position="grid")
        self.block = lookthem.LookThemBlock(WIDTH, 4, mlp_ratio=2, mixer=mixer)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, class_count))
        if not has_mixer:
            nn.init.zeros_(mixer.requires_grad_(False).out_proj.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        grid_size = (round(tokens.shape[1] ** 0.5),) * 2
        return self.head(self.block(self.project(tokens), grid_size=grid_size).mean(1))


def fit_token_head(
    tokens: Tensor, images: ImageSet, has_mixer: bool, args: argparse.Namespace
) -> Callable[[Tensor], Tensor]:
    torch.manual_seed(0)
    model, labels = (
        TokenHead(tokens.shape[2], len(images.classes), has_mixer),
        torch.tensor(images.labels),
    )
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    batches = [b for _ in range(args.epochs) for b in torch.randperm(len(labels)).split(BATCH_SIZE)]
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = args.rate * compute_rate_factor(step / len(batches), 0.1)
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[batch]), labels[batch], label_smoothing=0.1).backward()
        optimizer.step()
    return model.eval().requires_grad_(False)


def fit_linear_head(
    features: Tensor, images: ImageSet, group_sizes: list[int]
) -> Callable[[Tensor], Tensor]:
    head = fit_head(features[None], images, group_sizes)
    return lambda x: F.linear((x - head.mean) / head.scale, head.weight, head.bias)


def cross_validate(fit: Callable, inputs: Tensor, images: ImageSet) -> str:
    order = np.random.default_rng(0).permutation(len(images))
    order = order[np.argsort(images.labels[order], kind="stable")]
    logits, labels = torch.empty(len(images), len(images.classes)), torch.tensor(images.labels)
    for fold in range(FOLD_COUNT):
        train = np.setdiff1d(order, held_out := order[fold::FOLD_COUNT])
        logits[held_out] = fit(inputs[train], images.subset(train))(inputs[held_out])
    loss = F.cross_entropy(logits / fit_temperature(logits, labels), labels)
    return f"{(logits.argmax(1) == labels).float().mean():.1%} ({loss:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--init", default=MODELS["MobileNetV4"])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--rate", type=float, default=2e-3)
    args = parser.parse_args()

    initial = read_initial_model(args.init, None)
    backbone, preprocessing, rows = initial.model, initial.preprocessing, {}
    for data in args.data:
        images = open_dataset(data).train.load(preprocessing)
        batches = [preprocessing.normalize(x) for x in torch.tensor(images.images[:]).split(8)]
        architecture = replace(
            initial.architecture, feature_layers=select_feature_layers(backbone, batches[0][:1])
        )
        multilayer = architecture.build_model(len(images.classes), preprocessing.shape).eval()
        transfer_backbone(backbone, multilayer)
        with torch.no_grad():
            features = torch.cat([multilayer.forward_features(x) for x in batches])
            outputs = torch.cat([backbone.forward_features(x) for x in batches])
            pooled = backbone.forward_head(outputs, pre_logits=True)
        tokens = (
            outputs.flatten(2).mT if outputs.ndim == 4 else outputs[:, backbone.num_prefix_tokens :]
        )
        heads = {
            "Linear, on all depths": (
                partial(fit_linear_head, group_sizes=multilayer.group_sizes),
                features,
            ),
            "Linear, on timm's pooled features": (
                partial(fit_linear_head, group_sizes=[pooled.shape[1]]),
                pooled,
            ),
            "Log-ratio block": (partial(fit_token_head, has_mixer=True, args=args), tokens),
            "The block with no mixer": (
                partial(fit_token_head, has_mixer=False, args=args),
                tokens,
            ),
        }
        for name, (fit, inputs) in heads.items():
            rows.setdefault(name, []).append(cross_validate(fit, inputs, images))
    print_table(["Head", *(data.name for data in args.data)], rows)


if __name__ == "__main__":
    main()
