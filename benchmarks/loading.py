"""Times loading and augmentation against torchvision's ImageFolder, and at scale.

    python benchmarks/loading.py thumbnails photos scale

The JPEG files are generated, and sit in the operating system's file cache for both loaders.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import torch
from harness import describe_hardware
from PIL import Image

from lookthem.data import Preprocessing, open_dataset
from lookthem.data.augmentation import augment
from lookthem.data.symmetry import decide_mirroring
from lookthem.training.recipes import select_image_size, select_recipe

EPOCHS, BATCH_SIZE, CLASS_COUNT, REPEATS = 10, 128, 10, 3
# Files, and their width and height.
CASES = {"thumbnails": (10_000, (32, 32)), "photos": (40, (4000, 3000))}
SCALING_COUNTS = (50_000, 500_000)


def encode_jpeg(size: tuple[int, int], seed: int) -> bytes:
    """Encode colour patches with fine noise, which compress about as well as a photo."""
    rng = np.random.default_rng(seed)
    scene = Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize(size)
    grain = Image.fromarray(rng.integers(0, 256, size[::-1], np.uint8)).convert("RGB")
    buffer = io.BytesIO()
    Image.blend(scene, grain, 0.08).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def write_dataset(root: Path, count: int, size: tuple[int, int]) -> None:
    files = [encode_jpeg(size, seed) for seed in range(7)]
    for label in range(CLASS_COUNT):
        (root / str(label)).mkdir(parents=True)
        for i in range(count // CLASS_COUNT):
            (root / f"{label}/{i}.jpg").write_bytes(files[i % len(files)])


def time_lookthem(root: Path, cache: Path, epochs: int) -> tuple[float, float, Preprocessing]:
    """Return the loading and total seconds, with training's size and augmentation."""
    os.environ["LOOKTHEM_CACHE"] = str(cache)
    start = time.perf_counter()
    split = open_dataset(root).evaluation
    preprocessing = split.fit_preprocessing(*select_image_size(split.image_size))
    train = split.load(preprocessing)
    load_seconds = time.perf_counter() - start
    preprocessing = preprocessing.fit_normalization(train.images)
    decide_mirroring(train.images, train.labels)  # Timed, but both loaders always mirror.
    _, recipe = select_recipe(train.images.shape, epochs=EPOCHS, is_mirror_safe=True)
    for epoch in range(epochs):
        for indices in torch.randperm(len(train)).split(BATCH_SIZE):
            pixels = torch.from_numpy(train.images[indices.numpy()])
            preprocessing.normalize(
                augment(pixels, seed=0, epoch=epoch, indices=indices, **recipe.augmentation)
            )
            torch.from_numpy(train.labels[indices.numpy()])
    return load_seconds, time.perf_counter() - start, preprocessing


def time_image_folder(root: Path, preprocessing: Preprocessing) -> float:
    """Return the seconds of a standard pipeline, with light augmentation and a worker per core."""
    from torchvision import datasets, transforms

    size, workers = (preprocessing.height, preprocessing.width), torch.get_num_threads()
    steps = [
        transforms.Resize(size),
        transforms.RandomCrop(size, padding=size[0] // 8),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(preprocessing.mean, preprocessing.std),
    ]
    start = time.perf_counter()
    data = datasets.ImageFolder(root, transforms.Compose(steps))
    batch = min(BATCH_SIZE, len(data) // workers)  # Every worker gets a share of even a small set.
    loader = torch.utils.data.DataLoader(
        data, batch, shuffle=True, num_workers=workers, persistent_workers=True
    )
    for _ in range(EPOCHS):
        for _ in loader:
            pass
    return time.perf_counter() - start


def compare_loaders(name: str, temporary_directory: Path) -> None:
    count, size = CASES[name]
    write_dataset(temporary_directory / "data", count, size)
    runs = [
        time_lookthem(temporary_directory / "data", temporary_directory / f"cache{i}", EPOCHS)
        for i in range(REPEATS)
    ]
    load_seconds, total = (statistics.median(run[i] for run in runs) for i in (0, 1))
    preprocessing = runs[0][2]
    peer = time_image_folder(temporary_directory / "data", preprocessing)
    print(
        f"{name}: {count:,} files, {size} to {preprocessing.shape}: ImageFolder {peer:.1f} s, "
        f"lookthem {total:.2f} s (first decoding {load_seconds:.2f} s), {peer / total:.1f}x"
    )


def measure_private_megabytes(process: psutil.Process) -> float:
    """Return the resident memory of a process and its workers, without mapped files."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children()):
            memory = member.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total / 2**20


def measure_scaling(temporary_directory: Path) -> None:
    for count in SCALING_COUNTS:
        root, cache = temporary_directory / str(count), temporary_directory / "cache"
        write_dataset(root, count, (32, 32))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            process = psutil.Process(pool.submit(os.getpid).result())
            peak = idle = measure_private_megabytes(process)
            first = pool.submit(time_lookthem, root, cache, 1)
            while wait([first], timeout=0.1).not_done:
                peak = max(peak, measure_private_megabytes(process))
            reload_seconds = pool.submit(time_lookthem, root, cache, 0).result()[0]
        load_seconds, total, _ = first.result()
        print(
            f"scale: {count:,} files: first load {load_seconds:.1f} s, "
            f"later loads {reload_seconds:.2f} s, "
            f"an epoch {total - load_seconds:.2f} s, memory +{peak - idle:.0f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="thumbnails|photos|scale")
    print(describe_hardware())
    for name in parser.parse_args().cases or [*CASES, "scale"]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            if name == "scale":
                measure_scaling(Path(temporary_directory))
            else:
                compare_loaders(name, Path(temporary_directory))


if __name__ == "__main__":
    main()
