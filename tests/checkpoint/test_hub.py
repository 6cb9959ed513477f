import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants
from saved_models import CLASSES

import lookthem
from lookthem.checkpoint.training_images import TRAINING_IMAGES_FILE
from lookthem.utils.errors import LookThemError


def test_publish_is_private_and_sends_only_the_model_and_its_card(
    run_cli, hub, saved_model, photos
):
    directory = Path(shutil.copytree(saved_model, "run"))
    for name in ("report.html", "run.json", TRAINING_IMAGES_FILE):
        (directory / name).write_text("private")
    assert run_cli("publish", directory, "someone/pets")[:2] == (0, f"{hub.url}/someone/pets\n")
    files = hub.files["someone/pets"]
    assert hub.private == {"someone/pets": True}
    assert sorted(files) == ["README.md", "config.json", "model.safetensors"]
    assert b"lookthem predict hf-hub:someone/pets" in files["README.md"]
    assert b"<img" not in files["README.md"]

    expected = run_cli("predict", saved_model, "photos", "--json")[:2]
    for name in ("hf-hub:someone/pets", "hf-hub:someone/pets@v1"):
        assert run_cli("predict", name, "photos", "--json")[:2] == expected
    assert "/someone/pets/resolve/v1/config.json" in hub.requests


def test_a_published_model_flags_unfamiliar_images(hub, monkeypatch, photos):
    lookthem.publish("cifar10", "someone/pets")
    expected = lookthem.load("cifar10").predict(photos[0])
    assert expected[0].unfamiliarity > 0
    assert lookthem.load("hf-hub:someone/pets").predict(photos[0]) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert lookthem.load("hf-hub:someone/pets").predict(photos[0]) == expected


def test_overwriting_removes_the_statistics_of_the_previous_model(hub, saved_model):
    lookthem.publish("mnist", "someone/pets")
    lookthem.publish(saved_model, "someone/pets", overwrite=True)
    assert sorted(hub.files["someone/pets"]) == ["README.md", "config.json", "model.safetensors"]


def test_a_downloaded_model_works_offline(hub, saved_model, monkeypatch):
    lookthem.publish(saved_model, "someone/pets")
    lookthem.load("hf-hub:someone/pets")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert lookthem.load("hf-hub:someone/pets").classes == CLASSES


def test_publish_rejects_a_visibility_mismatch_and_requires_overwrite(hub, saved_model):
    hub.private["someone/open"], hub.files["someone/open"] = False, {}
    with pytest.raises(LookThemError, match="is public, so nothing was sent"):
        lookthem.publish(saved_model, "someone/open")
    assert hub.files["someone/open"] == {}

    lookthem.publish(saved_model, "someone/open", private=False)
    directory = Path(shutil.copytree(saved_model, "run"))
    Path("card.md").write_text("My card")
    with pytest.raises(LookThemError, match="already has"):
        lookthem.publish(directory, "someone/open", private=False)
    lookthem.publish(directory, "someone/open", card="card.md", private=False, overwrite=True)
    assert hub.files["someone/open"]["README.md"] == b"My card"


def test_a_damaged_model_is_not_published(hub, saved_model):
    directory = Path(shutil.copytree(saved_model, "run"))
    (directory / "model.safetensors").write_bytes(b"?")
    with pytest.raises(LookThemError, match="damaged"):
        lookthem.publish(directory, "someone/pets")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("readme", "is_card"),
    [
        (b"# Project\nClient: Acme. Uses lookthem.", False),
        (b"---\ntitle: Acme\ntags: [lookthem]\n---\nNotes", False),
        (b"---\n: [\n---\nlibrary_name: lookthem", False),
        ("# Acme".encode("utf-16"), False),
        (b"---\nlibrary_name: lookthem\n---\nMy card", True),
        (b"---\r\nlibrary_name: lookthem\r\n---\r\nMy card", True),
    ],
)
def test_a_readme_is_uploaded_only_if_it_is_a_model_card(hub, saved_model, readme, is_card):
    directory = Path(shutil.copytree(saved_model, "run"))
    (directory / "README.md").write_bytes(readme)
    lookthem.publish(directory, "someone/pets")
    uploaded = hub.files["someone/pets"]["README.md"]
    assert uploaded == readme if is_card else b"A lookthem image classifier" in uploaded


@pytest.mark.parametrize(
    "path", ["client-acme/faces", "someone/pets@v1", "nope", "", "./a/b", Path("hf-hub:a/b")]
)
def test_a_path_is_never_sent_to_the_hub(hub, path):
    with pytest.raises(LookThemError, match=r"is not a model.*hf-hub:OWNER/NAME"):
        lookthem.load(path)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model_id", "message"),
    [
        ("someone/absent", "no such repository"),
        ("someone/gated", "is gated"),
        ("someone/other@missing", "no such revision"),
        ("someone/empty", "lacks config.json"),
        ("someone/other", "not a lookthem model"),
    ],
)
def test_each_download_failure_has_its_own_message(hub, model_id, message):
    hub.gated.add("someone/gated")
    hub.files["someone/empty"] = {}
    hub.files["someone/other"] = {"config.json": b"{}", "model.safetensors": b"huge"}
    with pytest.raises(LookThemError, match=message):
        lookthem.load(f"hf-hub:{model_id}")
    assert not any("safetensors" in path for path in hub.requests)


def test_offline_mode_is_named_as_the_cause(hub, saved_model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LookThemError, match=r"not cached.*offline mode is on"):
        lookthem.load("hf-hub:someone/pets")
    with pytest.raises(LookThemError, match=r"could not publish.*offline mode is on"):
        lookthem.publish(saved_model, "someone/pets")
    assert hub.requests == []
