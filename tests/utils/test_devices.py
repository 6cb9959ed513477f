from types import SimpleNamespace

import pytest
import torch

from lookthem.utils.devices import select_device
from lookthem.utils.errors import LookThemError


@pytest.fixture
def mock_gpus(monkeypatch):
    """GPUs are given as compute capabilities or, for ROCm, as architecture names."""

    def install_mocks(targets, *gpus):
        def get_gpu(device):
            return gpus[device.index or 0]

        monkeypatch.setattr(torch.version, "hip", "7.0" if isinstance(gpus[0], str) else None)
        for name, mock in {
            "accelerator.current_accelerator": lambda **_: torch.device("cuda"),
            "accelerator.device_count": lambda: len(gpus),
            "cuda.get_arch_list": targets.split,
            "cuda.get_device_capability": get_gpu,
            "cuda.get_device_properties": lambda d: SimpleNamespace(gcnArchName=get_gpu(d)),
            "cuda.get_device_name": lambda _: "Example GPU",
        }.items():
            monkeypatch.setattr(f"torch.{name}", mock)

    return install_mocks


@pytest.mark.parametrize(
    ("targets", "gpu", "expected"),
    [
        ("sm_75 sm_80 compute_90", (6, 1), "cpu"),
        ("sm_75 sm_80", (7, 0), "cpu"),
        ("sm_75 sm_80", (7, 5), "cuda"),
        ("sm_80 sm_86", (8, 9), "cuda"),
        ("sm_80 sm_90", (12, 0), "cpu"),
        ("sm_90 compute_90", (12, 0), "cuda"),
        ("sm_90a compute_90a", (9, 0), "cuda"),
        ("sm_100a compute_100a", (10, 3), "cpu"),
        ("sm_100f", (10, 3), "cuda"),
        ("compute_100f", (12, 0), "cpu"),
        ("gfx90a gfx1100", "gfx90a:sramecc+:xnack-", "cuda"),
        ("gfx90a gfx1100", "gfx1103", "cpu"),
        ("gfx11-generic", "gfx1103", "cuda"),
        ("gfx10-3-generic", "gfx1031", "cuda"),
        ("gfx10-3-generic", "gfx1010", "cpu"),
    ],
)
def test_auto_selects_only_a_gpu_with_kernels(mock_gpus, caplog, targets, gpu, expected):
    mock_gpus(targets, gpu)
    assert select_device() == torch.device(expected)
    assert ("no kernels for Example GPU" in caplog.text) == (expected == "cpu")


def test_an_unsupported_gpu_is_skipped_by_auto_and_rejected_by_name(mock_gpus):
    mock_gpus("sm_80", (6, 1), (8, 6))
    assert select_device() == select_device("cuda:1") == torch.device("cuda:1")
    with pytest.raises(LookThemError, match="only for sm_80"):
        select_device("cuda")
