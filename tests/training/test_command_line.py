import ctypes
import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import lookthem
from lookthem.cli.main import COMMANDS, main

LOOKTHEM = [sys.executable, "-m", "lookthem"]


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_loads_no_torch(command):
    program = [sys.executable, "-X", "importtime", "-m", "lookthem", *command, "--help"]
    process = subprocess.run(program, capture_output=True, text=True, check=True)
    assert " ".join(["usage: lookthem", *command]) in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "tyro" in imported
    assert not imported & {"torch", "numba"}


def test_with_no_data_it_trains_on_the_bundled_digits():
    program = [*LOOKTHEM, "train", "--steps", "2"]
    process = subprocess.run(program, capture_output=True, text=True, check=True)
    *_, accuracy, _, model = process.stdout.splitlines()
    assert "accuracy" in accuracy
    assert Path(model.removeprefix("Model: "), "model.safetensors").exists()
    assert "epoch 1/1" in process.stderr and "epoch" not in process.stdout


def test_set_takes_numbers_strings_and_booleans(photos, small_flags):
    values = [
        "learning-rate=1e-2",
        "flip=True",
        "mixer=none",
        "convolutions=[1]",
        "channels=[8]",
        "pools=[2]",
    ]
    assert main(["train", str(photos), *small_flags, "--out", "out", "--set", *values]) == 0
    settings = json.loads(Path("out/run.json").read_text())["settings"]
    actual = [settings[name] for name in ("learning_rate", "flip", "mixer", "convolutions")]
    assert actual == [0.01, True, "none", [1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["./absent"], "absent"), (["--epochs", "0"], "epochs"), (["--out", "file/out"], "file")],
)
def test_an_error_prints_a_message_and_returns_1(arguments, message, capsys):
    Path("file").touch()
    assert main(["train", *arguments]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("lookthem: error: ") and message in err


@pytest.mark.parametrize("arguments", [["fly"], ["train", "--set", "flip"], ["train", "--fly"]])
def test_a_usage_error_has_status_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"lookthem {version('lookthem')}\n"


@pytest.mark.skipif(os.name != "posix", reason="Windows has no broken pipe signal")
def test_a_closed_pipe_ends_quietly():
    program = (
        "from lookthem.cli.main import *; COMMANDS['print'] = '__main__:print_line'\n"
        "def print_line() -> None: print('x')\n"
        "raise SystemExit(main(['print']))"
    )
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([sys.executable, "-c", program], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_only_the_command_line_changes_the_allocator(
    photos, small_options, small_flags, monkeypatch
):
    class Library(ctypes.CDLL):
        def mallopt(self, *arguments):
            calls.append(arguments)

    calls = []
    monkeypatch.setattr(ctypes, "CDLL", Library)
    lookthem.train(photos, **small_options)
    assert not calls
    assert main(["train", str(photos), *small_flags]) == 0
    assert calls
