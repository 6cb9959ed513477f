import csv
import io
import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from saved_models import CLASSES, make_classifier, write_image

import lookthem
from lookthem.models.classifier import ImageClassifier
from lookthem.utils.errors import LookThemError


def test_json_matches_the_network_on_independently_prepared_images(run_cli, saved_model, photos):
    status, out, _ = run_cli("predict", saved_model, "photos", "--json")
    pixels = [np.array(Image.open(p).resize((32, 24), Image.Resampling.BILINEAR)) for p in photos]
    images = (np.stack(pixels) / 255 - (0.4, 0.5, 0.6)) / (0.2, 0.25, 0.3)
    expected = make_classifier().model(torch.tensor(images).float().movedim(3, 1)).softmax(1)
    assert status == 0
    assert len(set(expected.argmax(1).tolist())) > 1
    assert [json.loads(line) for line in out.splitlines()] == [
        {
            "path": os.path.join("photos", path.name),
            "label": CLASSES[row.argmax()],
            "probability": pytest.approx(row.max().item(), abs=1e-3),
            "unfamiliar": None,
            "unfamiliarity": None,
        }
        for path, row in zip(photos, expected, strict=True)
    ]


def test_top_k_is_sorted_and_capped(run_cli, saved_model, photos):
    line = json.loads(run_cli("predict", saved_model, photos[0], "--json", "--top-k", 99)[1])
    values = [entry["probability"] for entry in line["top_k"]]
    assert {entry["label"] for entry in line["top_k"]} == set(CLASSES)
    assert values == sorted(values, reverse=True)
    assert (values[0], sum(values)) == (line["probability"], pytest.approx(1))


def test_names_are_escaped(run_cli, saved_model, tmp_path):
    for name in ("=cmd().png", '@a,"b"\n\x1b[2J.png'):
        write_image(tmp_path / name)
    names = sorted(path.name for path in tmp_path.glob("*.png"))
    out = run_cli("predict", saved_model, *names, "--csv", "--top-k", 5)[1]
    header, *rows = csv.reader(io.StringIO(out))
    assert header[:5] == ["path", "label", "probability", "label_2", "probability_2"]
    assert [row[0] for row in rows] == [f"'{name}" for name in names]
    assert set(rows[0][1:-2:2]) == {*CLASSES, "'=1+1"} - {"=1+1"}
    assert '"007"' in out
    text = run_cli("predict", saved_model, *names)[1]
    assert len(text.splitlines()) == 2
    assert "\x1b" not in text


def test_an_unreadable_image_is_logged_and_skipped(run_cli, saved_model, photos):
    before = run_cli("predict", saved_model, "photos")[1].splitlines()
    photos[2].write_bytes(b"not an image")
    status, out, err = run_cli("predict", saved_model, "photos")
    assert (status, out.splitlines()) == (0, before[:2] + before[3:])
    assert "2.png" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos", "absent.png"], "no such file or directory: absent.png"),
        (["empty"], "no image"),
        (["broken.png"], "no image"),
        ([], "at least one"),
        (["photos", "--top-k", "0"], "at least 1"),
        (["photos", "--json", "--csv"], "one of"),
        (["photos", "--device", "cuda:99"], "no device"),
    ],
)
def test_failures_print_no_results(run_cli, saved_model, photos, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.png").touch()
    status, out, err = run_cli("predict", saved_model, *arguments)
    assert (status, out) == (1, "")
    assert message in err


def test_predict_accepts_paths_directories_and_pillow_images(saved_model, photos):
    classifier = lookthem.load(saved_model)
    expected = [p.probability for p in classifier.predict("photos")]
    mixed = classifier.predict([photos[0], Image.open(photos[1]), str(photos[2])])
    assert [p.path for p in mixed] == [str(photos[0]), None, str(photos[2])]
    assert [p.probability for p in mixed] == pytest.approx(expected[:3], abs=1e-4)
    assert classifier.predict([]) == []
    with pytest.raises(LookThemError, match="truncated"):
        classifier.predict([photos[0], Image.open(io.BytesIO(photos[1].read_bytes()[:200]))])
    with pytest.raises(ValueError, match=r"uint8 \['B', 24, 32, 3\]"):
        classifier.probabilities(np.zeros((1, 24, 32, 3), np.float32))
    with pytest.raises(TypeError, match="probabilities"):
        classifier.predict(np.zeros((1, 24, 32, 3), np.uint8))


def test_streaming_has_bounded_prefetch(saved_model, photos):
    consumed = itertools.count()
    stream = lookthem.load(saved_model, device="cpu").stream(photos[0] for _ in consumed)
    assert next(stream).path == str(photos[0])
    stream.close()
    assert next(consumed) < 200_000


def test_predict_restores_training_mode(photos):
    classifier = make_classifier()
    expected = classifier.predict(photos)
    classifier.model.train().head.eval()
    assert classifier.predict(photos) == expected
    assert (classifier.model.stem.training, classifier.model.head.training) == (True, False)


def test_help_loads_no_torch_and_one_image_no_compiler(saved_model, photos):
    code = """
import contextlib, sys
from lookthem.cli.main import main
for command in ("eval", "predict", "explain", "export", "publish"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert "torch" not in sys.modules
assert main(["predict", *sys.argv[1:]]) == 0
assert not {"numba", "sympy"} & sys.modules.keys()
"""
    command = [sys.executable, "-c", code, saved_model, photos[0]]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0
    assert "--top-k" in result.stdout


def test_a_name_that_the_output_cannot_encode_is_escaped(
    run_cli, saved_model, tmp_path, monkeypatch
):
    out = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", out)
    assert run_cli("predict", saved_model, write_image(tmp_path / "猫.png").name)[0] == 0
    assert out.buffer.getvalue().startswith(rb"\u732b.png")


def test_a_screenshots_name_is_printed_as_it_is(run_cli, saved_model, tmp_path):
    name = write_image(tmp_path / "Screenshot at 9.41\u202fAM.png").name
    assert run_cli("predict", saved_model, name)[1].split("\t")[0] == name


def test_an_unreadable_file_named_image_is_skipped(run_cli, saved_model, photos, tmp_path):
    (tmp_path / "image").touch()
    status, out, err = run_cli("predict", saved_model, "image", photos[0])
    assert (status, len(out.splitlines())) == (0, 1)
    assert "Skipped image" in err


def test_running_out_of_memory_is_a_message(run_cli, saved_model, photos, monkeypatch):
    monkeypatch.setattr(
        ImageClassifier, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    status, _, err = run_cli("predict", saved_model, photos[0])
    assert status == 1
    assert "ran out of memory" in err
