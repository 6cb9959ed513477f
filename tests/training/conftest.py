import numpy as np
import pytest
from hub_server import hub  # noqa: F401
from PIL import Image

COLOURS = {"blue": (40, 40, 200), "green é": (40, 200, 40), "red": (200, 40, 40)}


def _write_photos(root, counts, seed=0):
    """Class directories of noisy images, which their colour tells apart."""
    random = np.random.default_rng(seed)
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for i in range(count):
            pixels = random.normal(COLOURS[name], 30, (16, 16, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{i}.png")
    return root


@pytest.fixture(autouse=True)
def _use_temporary_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOKTHEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_photos():
    return _write_photos


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "photos"
    _write_photos(root / "train", dict.fromkeys(COLOURS, 11))
    _write_photos(root / "test", {"blue": 3, "green é": 2, "red": 2}, seed=1)
    return root


@pytest.fixture
def small_options():
    """Options for a run of a fraction of a second: on `photos`, two epochs of three batches."""
    small = {"model": "hybrid-tiny", "width": 16, "heads": 2, "depth": 1, "image_size": 16}
    return small | {"epochs": 2, "batch_size": 12, "device": "cpu"}


@pytest.fixture
def small_flags(small_options):
    return [
        argument
        for k, v in small_options.items()
        for argument in (f"--{k.replace('_', '-')}", str(v))
    ]
