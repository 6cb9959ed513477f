"""Train the accuracy table's models, and print their test accuracy and size.

    python benchmarks/accuracy.py --out runs/accuracy [--cifar10 LOCAL_COPY ...] [--plot curves.png]

Finished runs are kept and stopped ones resume.
"""

import argparse
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import lookthem
from lookthem.utils.allocator import retain_freed_memory

NO_VALIDATION = {"validation": 0}
ONE_LAYER = {"model": "one-layer", "epochs": 11, "set": {"weight_decay": 0.181}} | NO_VALIDATION


def build_options(model: str, epochs: int, **recipe: float) -> dict[str, Any]:
    return {"model": model, "epochs": epochs, "batch_size": 256, "set": recipe} | NO_VALIDATION


RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "mnist-one-layer": ("mnist", ONE_LAYER),
    "mnist-no-layer": ("mnist", ONE_LAYER | {"mixer": "none"}),
    "mnist-pure": ("mnist", {"model": "pure-small", "epochs": 11} | NO_VALIDATION),
    "mnist-hybrid": ("mnist", {"model": "hybrid-small", "epochs": 11} | NO_VALIDATION),
    "cifar10-pure": ("cifar10", {"model": "pure-small", "epochs": 10} | NO_VALIDATION),
    "cifar10-log-ratio": (
        "cifar10",
        {"model": "log-ratio-small", "epochs": 10, "validation": 0.02},
    ),
    "cifar10-hybrid": ("cifar10", {"model": "hybrid-medium", "epochs": 10} | NO_VALIDATION),
    "cifar10-40-pure": (
        "cifar10",
        build_options(
            "pure-medium", 40, grow=0.7, freeze=0.5, weight_decay=0.07, shift=0.1, cutout=0.25
        ),
    ),
    "cifar10-40-hybrid": (
        "cifar10",
        build_options("hybrid-base", 40, grow=0.7, freeze=0.4, weight_decay=0.07),
    ),
    "tiny-imagenet-pure": (
        "tiny-imagenet",
        build_options(
            "pure-medium-64px", 20, grow=0.7, freeze=0.5, weight_decay=0.05, shift=0.0625, cutout=0
        ),
    ),
    "tiny-imagenet-hybrid": (
        "tiny-imagenet",
        build_options(
            "hybrid-medium-64px", 20, grow=0.6, freeze=0.4, weight_decay=0.07, cutout=0.25
        ),
    ),
}


def train_runs(runs: dict[Path, tuple[str, dict[str, Any]]], workers: int) -> None:
    """Train every run that has not finished. One small model alone leaves most of a GPU idle."""
    with ProcessPoolExecutor(
        workers, multiprocessing.get_context("spawn"), retain_freed_memory
    ) as pool:
        jobs = [
            pool.submit(lookthem.train, data, out=out, resume=True, report=False, **options)
            for out, (data, options) in runs.items()
            if not (out / "run.json").exists()
        ]
    for job in jobs:
        job.result()


def read_record(directory: Path) -> dict[str, Any]:
    return json.loads((directory / "run.json").read_text())


def plot_curves(out: Path, names: list[str], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    for axis, dataset in zip(axes, ("mnist", "cifar10", "tiny-imagenet"), strict=True):
        for name in (name for name in names if RUNS[name][0] == dataset):
            history = read_record(out / name)["history"]
            epochs, label = [row["epoch"] for row in history], name.removeprefix(f"{dataset}-")
            (line,) = axis.plot(epochs, [100 * r["train_accuracy"] for r in history], label=label)
            if history[-1]["val_accuracy"] is not None:
                scores = [100 * row["val_accuracy"] for row in history]
                axis.plot(
                    epochs, scores, "--", color=line.get_color(), label=f"{label}, validation"
                )
        axis.set(title=dataset, xlabel="epoch")
        axis.locator_params(axis="x", integer=True)
        if axis.lines:
            axis.legend()
    axes[0].set(ylabel="accuracy, %", ylim=(95, 100))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--workers", type=int, default=1, help="runs at a time")
    parser.add_argument("--only", default="", help="a regular expression for the runs' names")
    parser.add_argument("--plot", type=Path, help="where to save the learning curves")
    for name in ("mnist", "cifar10", "tiny-imagenet"):
        parser.add_argument(f"--{name}", dest=name, default=name, help="a local copy")
    args = parser.parse_args()
    selected = {name: run for name, run in RUNS.items() if re.search(args.only, name)}
    runs = {
        args.out / name: (vars(args)[data], options | {"half": True})
        for name, (data, options) in selected.items()
    }
    train_runs(runs, args.workers)
    for name in selected:
        accuracy = read_record(args.out / name)["scores"]["test"]["accuracy"]
        size = (args.out / name / "model.safetensors").stat().st_size
        print(f"{name:26}{accuracy:7.2%}{size:11,} bytes")
    if args.plot:
        plot_curves(args.out, list(selected), args.plot)


if __name__ == "__main__":
    main()
