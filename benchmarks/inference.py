"""Time a saved model through each interface: in Python, in onnxruntime and from the command line.

    python benchmarks/inference.py MODEL [MODEL ...]
    python benchmarks/inference.py MODEL --files 1 10000 100000

onnxruntime gets the same number of threads. It is compared with `probabilities` on pixels, and with
`predict` on JPEG files, which both sides then decode and score for unfamiliarity. The command line
is timed whole, beside a process that only imports torch. Peak memory needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from harness import describe_hardware, measure_milliseconds
from PIL import Image

import lookthem
from lookthem.exporting.onnx import build_onnx_model
from lookthem.inference.classifier import Classifier

FILES_PER_DIRECTORY = 1000
COMMAND_LINE = "from lookthem.cli.main import main; assert main() == 0"


def create_session(classifier: Classifier, *, unfamiliarity: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would spin through PyTorch's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    contents = build_onnx_model(classifier, unfamiliarity=unfamiliarity)
    return onnxruntime.InferenceSession(contents, options)


def run_on_files(session: onnxruntime.InferenceSession, paths: list[Path]) -> None:
    _, height, width, channels = session.get_inputs()[0].shape
    images = (Image.open(path).convert("RGB" if channels == 3 else "L") for path in paths)
    pixels = np.stack(
        [image.resize((width, height), Image.Resampling.BILINEAR) for image in images]
    )
    session.run(None, {"pixels": pixels.reshape(-1, height, width, channels)})


def benchmark_model(name: str, seconds: float) -> None:
    classifier = lookthem.load(name, device="cpu")
    session = create_session(classifier, unfamiliarity=False)
    file_session = create_session(classifier, unfamiliarity=bool(classifier.statistics))
    for batch in (1, 64):
        shape = (batch, *classifier.preprocessing.shape)
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, f"{i}.jpg") for i in range(batch)]
            for path, image in zip(paths, pixels, strict=True):
                Image.fromarray(image.squeeze()).save(path)
            steps = {
                "probabilities": partial(classifier.probabilities, pixels),
                "onnx": partial(session.run, None, {"pixels": pixels}),
                "predict": partial(classifier.predict, paths),
                "onnx on files": partial(run_on_files, file_session, paths),
            }
            times = [*measure_milliseconds(steps, seconds).values()]
        cells = (f"{a:.3g} | {b:.3g} | {a / b:.2f}" for a, b in (times[:2], times[2:]))
        print(f"| {name} | {batch} | {' | '.join(cells)} |", flush=True)


def measure_process(code: str, *arguments: str) -> str:
    """A Python process's seconds and peak memory, as two cells of a table."""
    # The child reads its own peak, since the one that the kernel tells a parent is inherited.
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [sys.executable, "-c", f"{code}\n{report}", *arguments]
    start = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return f"{time.perf_counter() - start:.2f} | {int(output.splitlines()[-1]) / 1024:.0f}"


def benchmark_command(name: str, count: int) -> None:
    height, width, _ = lookthem.load(name, device="cpu").preprocessing.shape
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    with tempfile.TemporaryDirectory() as root:
        for i in range(count):
            directory = Path(root, str(i // FILES_PER_DIRECTORY))
            if i % FILES_PER_DIRECTORY:
                os.link(directory / "0.jpg", directory / f"{i}.jpg")
            else:
                directory.mkdir()
                Image.fromarray(pixels).resize((width, height)).save(directory / "0.jpg")
        cost = measure_process(COMMAND_LINE, "predict", name, root, "--json", "--device", "cpu")
    print(f"| predict {name}, {count:,} files | {cost} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--files", nargs="+", type=int, help="time the command on this many JPEGs")
    parser.add_argument("--seconds", type=float, default=0.6, help="per timing")
    arguments = parser.parse_args()
    print(describe_hardware())
    if arguments.files:
        print("| Command | Seconds | Peak MB |\n|---|---|---|")
        print(f"| import torch | {measure_process('import torch')} |")
        for name in arguments.models:
            for count in arguments.files:
                benchmark_command(name, count)
    else:
        print("| Model | Batch | probabilities, ms | ONNX | Ratio | predict, ms | ONNX | Ratio |")
        print("|---" * 8 + "|")
        for name in arguments.models:
            benchmark_model(name, arguments.seconds)


if __name__ == "__main__":
    main()
