import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import lookthem
from lookthem.cli.main import main
from lookthem.training import loop
from lookthem.training.run_directory import METRIC_NAMES, RunDirectory
from lookthem.training.state import RunState
from lookthem.utils.errors import LookThemError

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")
STATE = ".unfinished/state.safetensors"


def read_outputs(directory):
    history = json.loads(Path(directory, "run.json").read_text())["history"]
    curves = [row | {"seconds": None} for row in history]
    return Path(directory, "model.safetensors").read_bytes(), curves, sorted(os.listdir(directory))


@pytest.fixture
def register_save_hook(monkeypatch):
    """Save after every step. The result takes a step, and a function to call after its save."""
    monkeypatch.setattr(loop, "STEP_SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop, "EPOCH_SAVE_INTERVAL_SECONDS", 0)
    actions, save = {}, RunDirectory.save_state

    def save_and_run_hook(directory, checkpoint):
        save(directory, checkpoint)
        actions.pop(checkpoint.record["step"], lambda: None)()

    monkeypatch.setattr(RunDirectory, "save_state", save_and_run_hook)
    return actions.__setitem__


@pytest.fixture
def train_until_interrupt(register_save_hook, photos, small_options):
    def run_training(**options):
        register_save_hook(3, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            lookthem.train(photos, **small_options | options)

    return run_training


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_kill_at_any_file_operation_loses_nothing_and_resumes_exactly(photos, small_options):
    options = json.dumps(small_options | {"batch_size": 16, "epochs": None, "steps": 3})
    script = Path(__file__).with_name("kill_at_each_file_operation.py")
    subprocess.run([sys.executable, script, photos, options], check=True, timeout=900)
    runs = list(Path().glob("killed-*"))
    assert len(runs) > 20
    for run in runs:
        assert read_outputs(run) == read_outputs("uninterrupted"), run
    for snapshot in Path().glob("snapshot-*"):
        if (snapshot / "config.json").exists():
            lookthem.load(snapshot)
        else:  # The new model was complete, and partly moved.
            assert (snapshot / STATE).exists() and (snapshot / ".unfinished/config.json").exists()


@requires_posix
def test_kill_9_from_outside_then_the_same_command_with_resume(photos, small_flags):
    arguments = ["train", str(photos), *small_flags, "--epochs", "40", "--no-curves"]
    setup = "from lookthem.training import loop; loop.EPOCH_SAVE_INTERVAL_SECONDS = 0; "
    program = setup + "from lookthem.cli.main import main; main()"
    with subprocess.Popen([sys.executable, "-c", program, *arguments]) as process:
        while process.poll() is None and not Path("runs/photos", STATE).exists():
            time.sleep(0.002)
        process.kill()
    assert not Path("runs/photos/config.json").exists()
    assert main([*arguments, "--resume"]) == main([*arguments, "--out", "uninterrupted"]) == 0
    assert os.listdir("runs") == ["photos"]
    assert read_outputs("runs/photos") == read_outputs("uninterrupted")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_resuming_is_exact_on_cuda(train_until_interrupt, photos, small_options):
    small_options |= {
        "device": "cuda",
        "epochs": 8,
        "image_size": 32,
        "set": {"grow": 0.6, "freeze": 0.4},
    }
    train_until_interrupt(out="out")
    lookthem.train(photos, out="out", resume=True, **small_options)
    assert read_outputs("out") == read_outputs(lookthem.train(photos, **small_options).path)


def test_resuming_is_exact_while_images_grow_and_after_the_stem_froze(
    train_until_interrupt, photos, small_options
):
    small_options |= {"image_size": 32, "set": {"grow": 0.8, "freeze": 0.3}}
    train_until_interrupt(out="out")
    lookthem.train(photos, out="out", resume=True, **small_options)
    assert read_outputs("out") == read_outputs(lookthem.train(photos, **small_options).path)


def test_ctrl_c_says_how_to_resume(register_save_hook, photos, small_flags, capsys):
    register_save_hook(2, lambda: signal.raise_signal(signal.SIGINT))
    command = ["train", str(photos), *small_flags, "--out", "out"]
    assert main(command) == 130
    assert "--resume" in capsys.readouterr().err
    assert main(command) == 1
    assert "unfinished run" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    assert "after step 2 of 6" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    assert "already finished" in capsys.readouterr().err


@requires_posix
def test_a_full_disk_keeps_the_last_state(register_save_hook, photos, small_flags, capsys):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    register_save_hook(2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1])))
    command = ["train", str(photos), *small_flags]
    try:
        status = main([*command, "--out", "out"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "--resume" in capsys.readouterr().err
    assert RunState.read(Path("out", STATE)).record["step"] == 2
    assert main([*command, "--out", "out", "--resume"]) == main([*command, "--out", "whole"]) == 0
    assert read_outputs("out") == read_outputs("whole")


def test_divergence_keeps_the_last_finite_state(
    register_save_hook, photos, small_options, monkeypatch
):
    register_save_hook(
        2,
        lambda: monkeypatch.setattr(
            "lookthem.training.optimizer.compute_rate_factor", return_infinity
        ),
    )
    with pytest.raises(LookThemError, match=r"diverged.*learning_rate="):
        lookthem.train(photos, out="out", **small_options)
    state = RunState.read(Path("out", STATE))
    assert state.record["step"] == 2
    assert all(tensor.isfinite().all() for tensor in state.tensors.values())


def return_infinity(*_):
    return float("inf")


def test_other_settings_and_other_data_are_refused_by_name(
    train_until_interrupt, photos, small_options, write_photos, tmp_path
):
    train_until_interrupt(out="out")
    state = Path("out", STATE).read_bytes()
    for change, message in [
        ({"epochs": 3}, "epochs was 2 and is now 3"),
        ({"mixer": "mean"}, "mixer was lookthem and is now mean"),
        ({"set": {"learning_rate": 0.123}}, "learning_rate was"),
        ({"validation": 0.3}, "validation was not set"),
        ({"seed": 1, "overwrite": True}, "seed was 0"),
    ]:
        with pytest.raises(LookThemError, match=message):
            lookthem.train(photos, out="out", resume=True, **small_options | change)
    edited = shutil.copytree(photos, tmp_path / "edited")
    write_photos(edited / "train", {"red": 1}, seed=9)
    with pytest.raises(LookThemError, match="training data was"):
        lookthem.train(edited, out="out", resume=True, **small_options)
    assert Path("out", STATE).read_bytes() == state
    lookthem.train(
        shutil.copytree(photos, tmp_path / "moved"), out="out", resume=True, **small_options
    )


def test_resume_finds_its_own_run_among_several(train_until_interrupt, photos, small_options):
    train_until_interrupt(seed=1)
    train_until_interrupt(seed=2)
    assert lookthem.train(photos, seed=1, resume=True, **small_options).path == Path("runs/photos")
    with pytest.raises(LookThemError, match="seed was 2 and is now 3"):
        lookthem.train(photos, seed=3, resume=True, **small_options)
    assert lookthem.train(photos, seed=2, resume=True, **small_options).path == Path(
        "runs/photos-2"
    )
    assert lookthem.train(photos, seed=3, resume=True, **small_options).path == Path(
        "runs/photos-3"
    )


def test_a_damaged_run_does_not_stop_another_from_resuming(
    train_until_interrupt, photos, small_options
):
    train_until_interrupt(seed=1)
    train_until_interrupt(seed=2)
    Path("runs/photos-2", STATE).write_bytes(b"junk")
    assert lookthem.train(photos, seed=1, resume=True, **small_options).path == Path("runs/photos")
    with pytest.raises(LookThemError, match="is damaged"):
        lookthem.train(photos, seed=2, resume=True, **small_options)


def test_a_finished_runs_score_is_not_given_for_other_test_images(
    photos, small_options, write_photos, tmp_path
):
    copy = shutil.copytree(photos, tmp_path / "copy")
    lookthem.train(copy, **small_options)
    write_photos(copy / "test", {"red": 5}, seed=9)
    with pytest.raises(LookThemError, match=r"test data was 7 images .* is now 10 images"):
        lookthem.train(copy, resume=True, **small_options)
    shutil.rmtree(copy / "test")
    with pytest.raises(LookThemError, match=r"test data was 7 images .* is now not set"):
        lookthem.train(copy, resume=True, **small_options)


def test_a_run_that_replaces_another_takes_nothing_from_it(photos, write_photos, tmp_path):
    options = {"model": "hybrid-tiny", "epochs": 1, "report": False}
    few = write_photos(tmp_path / "few", {"red": 3, "blue": 3})
    lookthem.train(few, out="out", **options)
    lookthem.train(photos, out="out", resume=True, overwrite=True, **options)
    assert read_outputs("out") == read_outputs(lookthem.train(photos, **options).path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b[:-4] + b"junk",
        lambda b: b.replace(b'"crc32"', b'"crc33"'),
        lambda b: b.replace(b'learning_rate\\": 0.0', b'learning_rate\\": 0.1'),
    ],
)
def test_a_damaged_state_is_named(train_until_interrupt, photos, small_options, damage):
    train_until_interrupt(out="out")
    Path("out", STATE).write_bytes(damage(Path("out", STATE).read_bytes()))
    with pytest.raises(LookThemError, match=r"state\.safetensors is damaged"):
        lookthem.train(photos, out="out", resume=True, **small_options)
    lookthem.train(photos, out="out", overwrite=True, **small_options)


def test_a_state_whose_header_changed_is_refused(train_until_interrupt, photos, small_options):
    train_until_interrupt(out="out")
    Path("out", STATE).write_bytes(Path("out", STATE).read_bytes().replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(LookThemError, match=r"state\.safetensors does not match"):
        lookthem.train(photos, out="out", resume=True, **small_options)


def test_a_finished_run_that_is_damaged_is_not_reported_as_the_result(photos, small_options):
    record = (lookthem.train(photos, out="out", **small_options).path / "run.json").read_text()
    scores = [
        ("scores", value) for value in ({}, {"test": {}}, {"test": dict.fromkeys(METRIC_NAMES)})
    ]
    for key, value in (("settings", 3), *scores, ("history", 0)):
        Path("out/run.json").write_text(json.dumps(json.loads(record) | {key: value}))
        with pytest.raises(LookThemError, match=r"contains a model, and its run\.json is damaged"):
            lookthem.train(photos, out="out", resume=True, **small_options)
    Path("out/run.json").write_text(record)
    Path("out/model.safetensors").write_bytes(b"junk")
    with pytest.raises(LookThemError, match=r"model\.safetensors is damaged"):
        lookthem.train(photos, out="out", resume=True, **small_options)
