import os
import socket
import subprocess
import sys

import pytest
import torch

from lookthem.utils.distributed import join_process_group
from lookthem.utils.errors import LookThemError

PROGRAM = """
import torch
from lookthem.utils.distributed import join_process_group
with join_process_group(torch.device("cpu")) as world:
    print(world.gather([world.rank]), world.sum(torch.tensor(1 + world.rank)).item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface")
def test_processes_join_with_any_launchers_variables():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    launchers = [
        {f"OMPI_COMM_WORLD_{k}": v for k, v in (("SIZE", "3"), ("RANK", "0"), ("LOCAL_SIZE", "3"))},
        {"PMI_SIZE": "3", "PMI_RANK": "1", "MPI_LOCALNRANKS": "3"},
        {"WORLD_SIZE": "3", "RANK": "2", "MASTER_ADDR": "127.0.0.1"},
    ]
    shared = os.environ | {"MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([sys.executable, "-c", PROGRAM], env=shared | env, stdout=subprocess.PIPE)
        for env in launchers
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert outputs == [b"[0, 1, 2] 6\n"] * 3


@pytest.mark.parametrize(
    ("environment", "device", "message"),
    [
        ({"WORLD_SIZE": "2"}, "cpu", "set RANK"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "cpu", "set RANK"),
        ({"WORLD_SIZE": "two"}, "cpu", "WORLD_SIZE must be"),
        ({"PMI_SIZE": "4", "PMI_RANK": "0", "MPI_LOCALNRANKS": "2"}, "cpu", "set MASTER_ADDR"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, "cuda", "set LOCAL_RANK"),
    ],
)
def test_an_incomplete_environment_is_rejected(monkeypatch, environment, device, message):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LookThemError, match=message), join_process_group(torch.device(device)):
        pass
