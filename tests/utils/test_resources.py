from types import SimpleNamespace

import pytest
import torch

from lookthem.utils import resources


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "300\n"}, 300),
        ("0::/", {"memory.max": "max\n"}, 1000),
        ("0::/job/step", {"job/memory.max": "200", "job/step/memory.max": "max"}, 200),
        ("3:cpu:/\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "400"}, 400),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, 1000),
    ],
)
def test_the_memory_limit_is_the_lowest_that_applies(
    monkeypatch, tmp_path, membership, files, expected
):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1000))
    assert resources.get_memory_limit() == expected


@pytest.mark.parametrize(
    ("quota", "process_count", "variable", "expected"),
    [
        (4, 1, "", [4, 16]),
        (4, 2, "", [2, 16]),
        (4, 8, "", [1, 16]),
        (32, 1, "", []),
        (4, 1, "16", []),
    ],
)
def test_threads_are_limited_and_restored(monkeypatch, quota, process_count, variable, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("joblib.cpu_count", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", (thread_counts := []).append)
    with resources.limit_threads(process_count):
        assert thread_counts == expected[:1]
    assert thread_counts == expected
