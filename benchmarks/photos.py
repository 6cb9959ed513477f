"""Photo sets: `train --init` with default settings, against logistic regression on frozen features.

    OMP_NUM_THREADS=1 python benchmarks/photos.py waste leaves --results photos.jsonl

Each directory has train/CLASS and test/CLASS. A time is the CPU seconds of a whole run, from
decoding the files to scoring the test images, without imports, downloads or compilation.
"""

import argparse
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from harness import print_table
from torchvision.datasets import ImageFolder

import lookthem
from lookthem.checkpoint.config import WEIGHTS_FILE
from lookthem.checkpoint.sources import resolve_model_directory
from lookthem.utils.allocator import retain_freed_memory

MODELS = {
    "tiny-imagenet": "tiny-imagenet",
    "MobileNetV4": "hf-hub:timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "DINOv2": "hf-hub:timm/vit_small_patch14_dinov2.lvd142m",
}
BASELINE_SIDE = 224

Result = dict[str, float]


def read_cpu_seconds() -> float:
    return sum(os.times()[:4])  # Of this process and its finished children.


def run_baseline(data: Path, model_directory: Path) -> Result:
    """timm's transform and pooled features, standardised, and logistic regression with C = 1."""
    start, source = read_cpu_seconds(), f"local-dir:{model_directory}"
    overlay = {"input_size": (3, BASELINE_SIDE, BASELINE_SIDE)}
    model = timm.create_model(source, True, pretrained_cfg_overlay=overlay, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    @torch.no_grad()
    def extract_features(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        images = ImageFolder(data / split, transform)
        features = [model(batch) for batch, _ in torch.utils.data.DataLoader(images, 8)]
        return torch.cat(features), torch.tensor(images.targets)

    (train, labels), (test, test_labels) = map(extract_features, ("train", "test"))
    train, test = ((x - train.mean(0)) / (train.std(0) + 1e-6) for x in (train, test))
    head = torch.nn.Linear(train.shape[1], int(labels.max()) + 1)
    torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(head(train), labels, reduction="sum")
        (loss := loss + head.weight.square().sum() / 2).backward()
        return loss

    optimizer.step(compute_loss)
    confidence, predicted = head(test).softmax(1).max(1)
    return {
        "accuracy": (predicted == test_labels).float().mean().item(),
        "confidence": confidence.mean().item(),
        "seconds": read_cpu_seconds() - start,
        "bytes": (model_directory / WEIGHTS_FILE).stat().st_size,
    }


def run_lookthem(data: Path, model_directory: Path, seed: int) -> Result:
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["LOOKTHEM_CACHE"] = temporary  # So that every run decodes the files.
        start, output = read_cpu_seconds(), Path(temporary, "model")
        # The test split is scored by `evaluate`, which also gives the confidence.
        lookthem.train(data, init=model_directory, out=output, seed=seed, device="cpu", test=False)
        evaluation = lookthem.evaluate(output, data, device="cpu")
        return {
            "accuracy": evaluation.accuracy,
            "confidence": float(evaluation.confidence.mean()),
            "seconds": read_cpu_seconds() - start,
            "bytes": (output / WEIGHTS_FILE).stat().st_size,
        }


def format_row(results: list[Result], seconds: dict[str, float | None]) -> list[str]:
    mean = {key: np.mean([result[key] for result in results]) for key in results[0]}
    return [
        f"{mean['accuracy']:.1%}",
        ", ".join(f"{100 * result['accuracy']:.1f}" for result in results),
        f"{mean['confidence']:.1%}",
        f"{mean['seconds']:.0f}",
        *(f"{mean['seconds'] / peer:.2f}" if peer else "" for peer in seconds.values()),
        f"{mean['bytes'] / 1e6:.1f} MB",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=3, help="for each timm model")
    parser.add_argument("--results", type=Path, help="append each run here, and skip those it has")
    args = parser.parse_args()

    retain_freed_memory()
    if "tiny-imagenet" in args.models:  # Compile its kernels, which is done once on a machine.
        with tempfile.TemporaryDirectory() as temporary:
            lookthem.train(
                init="tiny-imagenet", steps=1, validation=0.005, out=temporary, test=False
            )
    is_saved = args.results and args.results.exists()
    saved = dict(map(json.loads, args.results.read_text().splitlines())) if is_saved else {}

    def get_result(key: str, run: Callable[[], Result]) -> Result:
        if key not in saved:
            saved[key] = run()
            with open(args.results or os.devnull, "a") as file:
                print(json.dumps([key, saved[key]]), file=file)
        return saved[key]

    rows, tiny_seconds = {}, {}
    for data, name in itertools.product(args.data, args.models):
        directory = resolve_model_directory(MODELS[name], allow_timm=True)
        title, is_timm, peers = f"{data.name}, {name}", name != "tiny-imagenet", {}
        if is_timm:
            key = f"{title}, logistic regression"
            peers[key] = [get_result(key, partial(run_baseline, data, directory))]
        results = [
            get_result(f"{title}, seed {seed}", partial(run_lookthem, data, directory, seed))
            for seed in range(args.seeds if is_timm else 1)
        ]
        if not is_timm:
            tiny_seconds[data] = results[0]["seconds"]
        seconds = {
            "tiny": tiny_seconds.get(data),
            "frozen": peers[key][0]["seconds"] if peers else None,
        }
        for label, runs in (peers | {title: results}).items():
            rows[label] = format_row(runs, seconds)
    header = ["Run", "Test accuracy", "By seed", "Mean confidence", "CPU seconds"]
    print_table([*header, "÷ tiny-imagenet", "÷ logistic regression", "File"], rows)


if __name__ == "__main__":
    main()
