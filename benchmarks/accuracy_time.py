"""Time to accuracy on CIFAR-10 on a CPU: lookthem against airbench93.

    git clone https://github.com/KellerJordan/cifar10-airbench AIRBENCH
    python benchmarks/accuracy_time.py CIFAR10 AIRBENCH

airbench93 is written for CUDA in float16. Here its own code runs on the CPU, with float32 weights
under autocast to the precision that lookthem picks, which is this processor's fastest. Neither
side uses test-time augmentation. Both times cover building the model and training it, from decoded
images; lookthem's also covers its checkpoints, its test pass and saving the model.

Both get the allocator settings of `lookthem train`. Otherwise airbench93, whose batches are
large, can spend most of its time on page faults.
"""

import argparse
import importlib
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from harness import describe_hardware

import lookthem
from lookthem.data import Preprocessing, open_dataset
from lookthem.training.precision import select_precision
from lookthem.utils.allocator import retain_freed_memory

PRECISION = select_precision("auto", torch.device("cpu"))
OPTIONS = {
    **{"model": "hybrid-quick", "batch_size": 256, "validation": 0, "report": False},
    **{"device": "cpu", "set": {"grow": 0.75, "freeze": 0.3, "weight_decay": 0.15}},
}


def run_airbench(checkout: Path, splits: dict[str, dict]) -> tuple[float, float]:
    sys.path.insert(0, str(checkout.resolve()))
    peer = importlib.import_module("airbench")

    def build_network() -> torch.nn.Module:
        net = peer.make_net93()
        forward = torch.autocast("cpu", PRECISION, torch.float32 != PRECISION)(net.forward)
        net.forward = lambda images: forward(images).float()
        return net

    cpu_patches = {
        "os.path.exists": lambda path: Path(path).suffix == ".pt" or Path(path).exists(),
        "torch.load": lambda path, **_: splits[Path(path).stem],
        "torch.Tensor.half": torch.Tensor.float,
        "torch.nn.Module.half": lambda module: module,
        "torch.nn.Module.cuda": lambda module: module,
        "torch.cuda.Event": lambda **_: mock.Mock(elapsed_time=lambda _: 0.0),
        "torch.cuda.synchronize": lambda: None,
    }
    importlib.import_module("torch._dynamo")  # torch.optim's import, excluded from the time
    torch.manual_seed(0)
    with ExitStack() as stack:
        for name, replacement in cpu_patches.items():
            stack.enter_context(mock.patch(name, replacement))
        start = time.perf_counter()
        net = peer.train93(make_net=build_network, verbose=False)
        seconds = time.perf_counter() - start
        return seconds, peer.evaluate(net, peer.CifarLoader("cifar10", train=False), tta_level=0)


def run_lookthem(data: str, epochs: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        result = lookthem.train(data, epochs=epochs, out=directory, **OPTIONS)
        return time.perf_counter() - start, result.accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="cifar10, or a local copy")
    parser.add_argument("airbench", type=Path, nargs="?", help="a checkout; omit to skip it")
    parser.add_argument("--epochs", type=int, default=14, help="lookthem's; 0 to skip it")
    args = parser.parse_args()
    retain_freed_memory()
    dataset, splits = open_dataset(args.data), {}
    for name, split in (("train", dataset.train), ("test", dataset.test)):
        decoded = split.load(Preprocessing(32, 32, 3))
        splits[name] = {
            "images": torch.tensor(decoded.images[np.arange(len(decoded))]),
            "labels": torch.tensor(decoded.labels),
            "classes": decoded.classes,
        }
    print(f"{describe_hardware()}, {PRECISION}")
    results = {}
    if args.epochs:
        results["lookthem"] = run_lookthem(args.data, args.epochs)
    if args.airbench:
        results["airbench93"] = run_airbench(args.airbench, splits)
    for name, (seconds, accuracy) in results.items():
        print(f"{name:12}{seconds:7.1f} s {accuracy:8.2%}")
    if len(results) == 2:
        print(f"lookthem takes {results['lookthem'][0] / results['airbench93'][0]:.2f} of the time")


if __name__ == "__main__":
    main()
