import csv
import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import lookthem
from lookthem.checkpoint.training_images import TRAINING_IMAGES_FILE
from lookthem.models.classifier import ImageClassifier
from lookthem.training.loop import Trainer
from lookthem.training.run_directory import RunDirectory
from lookthem.utils.errors import LookThemError


def read_weights(directory):
    return Path(directory, "model.safetensors").read_bytes()


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_defaults_learn_and_save_a_whole_run(photos):
    result = lookthem.train(photos, epochs=15)
    assert result.accuracy == 1
    assert [s["count"] for s in result.scores.values()] == [3, 7]
    names = ["config.json", "metrics.csv", "model.safetensors", "report.html", "run.json"]
    assert sorted(os.listdir(result.path)) == [
        *names,
        "statistics.safetensors",
        TRAINING_IMAGES_FILE,
    ]
    rows = list(csv.DictReader((result.path / "metrics.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows] == list(range(1, 16))
    assert float(rows[-1]["train_loss"]) < float(rows[0]["train_loss"])
    assert json.loads((result.path / "run.json").read_text())["settings"]["epochs"] == 15
    assert lookthem.evaluate(result.path, photos).accuracy == 1


def test_the_same_call_twice_makes_two_equal_models_and_a_seed_changes_them(photos, small_options):
    runs = [lookthem.train(photos, **small_options, seed=seed).path for seed in (0, 0, 1)]
    assert [run.as_posix() for run in runs] == ["runs/photos", "runs/photos-2", "runs/photos-3"]
    assert read_weights(runs[0]) == read_weights(runs[1]) != read_weights(runs[2])


def test_scoring_has_no_influence_on_the_weights(photos, small_options, write_photos, tmp_path):
    first = lookthem.train(photos, **small_options)
    other = shutil.copytree(photos, tmp_path / "other")
    write_photos(other / "test", {"red": 9}, seed=5)
    assert read_weights(lookthem.train(other, **small_options).path) == read_weights(first.path)
    unscored = lookthem.train(photos, **small_options, test=False, curves=False, report=False)
    assert read_weights(unscored.path) == read_weights(first.path)
    assert list(unscored.scores) == ["validation"]
    assert not (unscored.path / "report.html").exists()


def test_options_reach_the_model_and_the_recipe(photos, small_options):
    del small_options["epochs"]
    changes = {"mixer": "softmax", "activation": "gelu", "image_size": 24, "steps": 7}
    result = lookthem.train(
        photos, **small_options | changes, validation=0, set={"learning_rate": 0.01, "mlp_ratio": 3}
    )
    assert [row["step"] for row in result.history] == [3, 6, 7]
    config = lookthem.load(result.path).config
    built = config.architecture
    assert (built.mixer, built.activation, built.mlp_ratio) == ("softmax", "gelu", 3)
    assert config.preprocessing.shape == (24, 24, 3)
    settings = json.loads((result.path / "run.json").read_text())["settings"]
    assert settings["learning_rate"] == 0.01
    assert settings["training data"].startswith("33 images")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"steps": 5}, "epochs or steps"),
        ({"model": "huge"}, "hybrid-tiny"),
        ({"set": {"patch": 32, "stride": 32}}, "image_size of at least 32"),
        ({"heads": 5}, "heads"),
        ({"activation": "sine"}, "activation"),
        ({"validation": 1}, "validation"),
        ({"set": {"learning_rate": 10**400}}, "learning_rate"),
        ({"set": {"rate": 1}}, "learning_rate"),
        ({"set": {"learning_rate": "fast"}}, "learning_rate"),
        ({"set": {"momentum": 2}}, "momentum"),
        ({"init": "./absent"}, "init or model"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_bad_options_are_named_and_leave_no_directory(photos, small_options, options, message):
    with pytest.raises(LookThemError, match=message):
        lookthem.train(photos, out="out", **small_options | options)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "counts",
    [{"red": 1, "blue": 1}, {"red": 12, "blue": 1}, {"red": 7, "blue": 6, "green é": 2}],
)
def test_small_class_counts_train(tmp_path, write_photos, small_options, counts):
    result = lookthem.train(write_photos(tmp_path / "few", counts), **small_options)
    assert set(lookthem.load(result.path).classes) == set(counts)
    assert np.isfinite(result.history[-1]["train_loss"])


@pytest.mark.parametrize("size", [(1, 1), (2, 41)])
@pytest.mark.parametrize("model", [None, "one-layer", "pure-tiny"])
def test_images_of_any_shape_train(tmp_path, size, model):
    for colour in ("red", "blue"):
        (tmp_path / "odd" / colour).mkdir(parents=True)
        Image.new("RGB", size, colour).save(tmp_path / "odd" / colour / "only.png")
    assert np.isfinite(lookthem.train("odd", model=model, steps=2).scores["training"]["loss"])


def test_running_out_of_memory_says_what_to_change(photos, small_options, monkeypatch):
    monkeypatch.setattr(Trainer, "_train_batch", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(LookThemError, match="--batch-size"):
        lookthem.train(photos, **small_options)


@pytest.mark.parametrize(
    ("options", "expected_option"),
    [({"image_size": 128, "batch_size": 24}, "--image-size"), ({"width": 2048}, "--width")],
)
def test_a_run_too_large_for_memory_is_refused(
    photos, small_options, monkeypatch, options, expected_option
):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=5 * 10**6))
    lookthem.train(photos, **small_options)
    with pytest.raises(LookThemError, match=f"GB of memory.*{expected_option}"):
        lookthem.train(photos, **small_options | options)


def test_a_rare_class_is_learned(tmp_path, write_photos, small_options):
    write_photos(tmp_path / "imbalanced/train", {"red": 150, "green é": 40, "blue": 2})
    write_photos(tmp_path / "imbalanced/test", {"red": 10, "green é": 10, "blue": 10}, seed=1)
    result = lookthem.train(
        tmp_path / "imbalanced", **small_options | {"epochs": 12, "batch_size": 32}
    )
    assert result.scores["test"]["mean_class_accuracy"] == 1


@pytest.mark.parametrize(
    ("model", "sides"), [("hybrid-tiny", [16, 16, 24, 24, 24, 24, 32, 32]), ("one-layer", [32] * 8)]
)
def test_images_grow_to_full_size_unless_the_model_is_tied_to_one(photos, model, sides):
    sizes = []

    def record_size(module, inputs):
        if isinstance(module, ImageClassifier) and module.training and not inputs[0].is_meta:
            sizes.append(inputs[0].shape[2:])

    with torch.nn.modules.module.register_module_forward_pre_hook(record_size):
        lookthem.train(photos, model=model, image_size=32, steps=8, set={"grow": 0.75})
    assert sizes == [(side, side) for side in sides]


def test_an_archives_run_is_named_without_its_extensions(photos, small_options):
    archive = shutil.make_archive("pets", "gztar", photos)
    assert lookthem.train(archive, **small_options).path == Path("runs/pets")


def test_one_class_is_refused(tmp_path, write_photos):
    with pytest.raises(LookThemError, match="two classes"):
        lookthem.train(write_photos(tmp_path / "one", {"red": 4}))


def test_fine_tuning_starts_from_the_saved_weights(photos, small_options, write_photos, tmp_path):
    source = lookthem.train(photos, **small_options).path
    pair = write_photos(tmp_path / "pair", {"red": 6, "blue": 6})
    zero_rates = {"learning_rate": 0, "adam_rate": 0}
    tuned = lookthem.train(pair, init=source, epochs=1, image_size=32, set=zero_rates).path
    assert lookthem.load(tuned).classes == ("blue", "red")
    assert lookthem.load(tuned).preprocessing.shape == (32, 32, 3)
    before, after = (load_file(path / "model.safetensors") for path in (source, tuned))
    assert torch.equal(before["stem.weight"], after["stem.weight"])
    with pytest.raises(LookThemError, match="cannot change the model's width"):
        lookthem.train(pair, init=source, width=32)


def test_a_model_is_replaced_only_on_request_and_only_by_a_finished_run(photos, small_options):
    lookthem.train(photos, out="out", **small_options)
    before = read_files("out")
    with pytest.raises(LookThemError, match="--overwrite"):
        lookthem.train(photos, out="out", seed=1, **small_options)
    with pytest.raises(LookThemError, match="seed was 0 and is now 1"):
        lookthem.train(photos, out="out", seed=1, resume=True, **small_options)
    with pytest.raises(LookThemError, match="diverged"):
        lookthem.train(photos, out="out", overwrite=True, set={"adam_rate": 1e38}, **small_options)
    assert read_files("out") == before
    lookthem.train(photos, out="out", seed=1, overwrite=True, report=False, **small_options)
    assert read_weights("out") != before["model.safetensors"]
    assert "report.html" not in read_files("out")


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", ["config.json", "metrics.csv", "run.json"])
def test_the_users_own_files_are_safe(photos, small_options, name, resume):
    Path(name).write_text("{}")
    with pytest.raises(LookThemError, match=name):
        lookthem.train(photos, out=".", resume=resume, **small_options)
    assert Path(name).read_text() == "{}"


def test_overwrite_preserves_the_model_of_other_data_with_the_same_name(
    photos, small_options, write_photos
):
    first = lookthem.train(photos, **small_options).path
    other = write_photos(Path("other/photos"), {"red": 3, "blue": 3})
    (first / ".unfinished").mkdir()
    (first / ".unfinished/state.safetensors").write_text("junk")
    with pytest.raises(LookThemError, match="contains a run on other data"):
        lookthem.train(other, overwrite=True, **small_options)
    assert lookthem.train(f"{photos}/", overwrite=True, **small_options).path == first


@pytest.mark.parametrize("options", [{"heads": 5}, {"activation": "x"}, {"set": {"momentum": 2}}])
def test_bad_settings_are_refused_before_the_data_is_opened(small_options, options):
    with pytest.raises(LookThemError, match="must"):
        lookthem.train("./absent", **small_options | options)


def test_two_runs_never_share_a_directory(photos, small_options):
    locked = RunDirectory(Path("runs/photos"))
    assert locked.try_lock()
    for _ in range(2):  # A refusal must leave the lock in force.
        with pytest.raises(LookThemError, match="Another run"):
            lookthem.train(photos, out=locked.path, overwrite=True, **small_options)
    assert lookthem.train(photos, **small_options).path == Path("runs/photos-2")
    locked.unlock()


def test_the_process_state_is_unchanged(photos, small_options):
    def get_global_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return generators, random.getstate(), torch.get_num_threads(), torch.is_grad_enabled()

    with torch.no_grad():
        before = get_global_state()
        lookthem.train(photos, **small_options)
        assert get_global_state() == before


def test_a_tilde_with_no_matching_user_is_literal(photos, small_options):
    assert lookthem.train(photos, out="~draft", **small_options).path == Path("~draft")


def test_an_invalid_out_changes_no_existing_file(photos, small_options):
    Path("config.json").write_text("mine")
    Path("empty").mkdir()
    for out, message in (("", "out is empty"), ("config.json", "is a file"), ("empty", "at least")):
        with pytest.raises(LookThemError, match=message):
            lookthem.train(
                photos, out=out, overwrite=True, **small_options | {"set": {"stride": 32}}
            )
    assert Path("config.json").read_text() == "mine"
    assert Path("empty").is_dir()
