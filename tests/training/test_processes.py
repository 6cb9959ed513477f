"""Real jobs of several processes, on this machine's loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import lookthem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback interface")

# Trains once uninterrupted, once in float32, and once with a process that dies in step 5.
JOB = """
import json, os, signal, sys
import lookthem
from lookthem.cli.main import main
from lookthem.training import loop, optimizer

data, options, small_flags = json.loads(sys.argv[1])
lookthem.train(data, out="uninterrupted", **options)
lookthem.train(data, out="exact", **options | {"precision": "float32"})

def compute_rate_factor(progress, *rest, original=optimizer.compute_rate_factor):
    if progress == 4 / 6 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return original(progress, *rest)

optimizer.compute_rate_factor, loop.STEP_SAVE_INTERVAL_SECONDS = compute_rate_factor, 0
sys.exit(main(["train", data, "--out", "killed", *small_flags]))
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_concurrently(*commands):
    """Run (arguments for python, environment) pairs at once. Gives (status, stdout, stderr)s."""
    shared = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, *arguments], env=shared | environment, **pipes)
        for arguments, environment in commands
    ]
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return [(process.returncode, *out) for process, out in zip(processes, outputs, strict=True)]


def build_torchrun_command(port, *arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", port]
    return ["-m", "torch.distributed.run", *address, *arguments], {}


def test_three_processes_match_one_end_when_one_dies_and_resume_exactly(
    photos, small_options, small_flags
):
    # Three can't share these batches evenly. With no launcher, nothing but the job itself can
    # notice the death.
    small_options["batch_size"], small_flags = 11, [*small_flags, "--batch-size", "11"]
    job = ["-c", JOB, json.dumps([str(photos), small_options, small_flags])]
    world = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    ranks = [{"RANK": r, "LOCAL_RANK": r, "LOCAL_WORLD_SIZE": "3"} for r in "012"]
    results = run_concurrently(*((job, world | rank) for rank in ranks))
    assert [status for status, _, _ in results] == [1, -signal.SIGKILL, 1], results
    assert "lost the connection" in results[0][2] and "--resume" in results[0][2]
    assert "Traceback" not in results[0][2] + results[2][2]

    command = ["-m", "lookthem", "train", str(photos), "--out", "killed", *small_flags, "--resume"]
    [(status, out, err)] = run_concurrently(
        build_torchrun_command(find_free_port(), "--nproc-per-node", "3", *command)
    )
    assert status == 0, err
    assert err.count("Resuming after step 4 of 6") == 1
    assert out.count("Test accuracy") == out.count("of 7 images") == 1
    assert Path("killed/model.safetensors").read_bytes() == (
        Path("uninterrupted/model.safetensors").read_bytes()
    )

    single = lookthem.train(photos, **small_options | {"precision": "float32"})
    shared = json.loads(Path("exact/run.json").read_text())["history"]
    assert [row["step"] for row in shared] == [row["step"] for row in single.history]
    for measure in ("train_loss", "val_loss"):
        assert shared[0][measure] == pytest.approx(single.history[0][measure], rel=1e-3)
    names = [set(load_file(Path(run, "model.safetensors"))) for run in ("exact", single.path)]
    assert names[0] == names[1]


def test_two_launchers_as_two_nodes_score_each_image_once(photos, small_options):
    model = lookthem.train(
        photos, **small_options | {"image_size": 160, "epochs": 1}
    ).path  # Batches of 2.
    command, port = ["-m", "lookthem", "eval", str(model), str(photos), "--json"], find_free_port()
    nodes = [
        build_torchrun_command(port, "--nnodes", "2", "--node-rank", rank, *command)
        for rank in "01"
    ]
    (first, out, err), (second, second_out, _) = run_concurrently(*nodes)
    assert (first, second, second_out) == (0, 0, ""), err
    expected = lookthem.evaluate(model, photos, device="cpu").to_json()
    assert json.loads(out) == json.loads(json.dumps(expected))


@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_backbone_trains_alike_in_one_process_and_in_two(photos, fine_tune):
    timm = pytest.importorskip("timm")
    inputs = {"input_size": (3, 32, 32)}
    model = timm.create_model("test_efficientnet", num_classes=5, pretrained_cfg_overlay=inputs)
    timm.models.save_for_hf(model, "backbone", safe_serialization=True)
    flags = ["--init", "backbone", "--device", "cpu", "--precision", "float32", "--out", "two"]
    flags += ["--epochs", "2"] if fine_tune else ["--batch-size", "3"]
    arguments = ["--nproc-per-node", "2", "-m", "lookthem", "train", photos, *flags]
    command = build_torchrun_command(find_free_port(), *arguments)
    ((status, _, errors),) = run_concurrently(command)
    assert status == 0, errors
    options = {"epochs": 2 if fine_tune else None, "device": "cpu", "precision": "float32"}
    expected = lookthem.train(photos, init="backbone", report=False, **options).history
    actual = json.loads(Path("two/run.json").read_text())["history"]
    for name in ("train_loss", "val_loss"):
        assert actual[-1][name] == pytest.approx(expected[-1][name], abs=1e-3)
