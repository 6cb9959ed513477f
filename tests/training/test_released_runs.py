"""Runs that earlier releases saved must open and resume. Never rewrite those in `format-1`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import lookthem
from lookthem.models.presets import PRESETS
from lookthem.training import settings
from lookthem.training.migrations import migrate_optimizer_state
from lookthem.training.state import RunState

HYBRID_TINY = PRESETS["hybrid-tiny"]
OPTIONS = {
    **{"model": "hybrid-tiny", "width": 8, "heads": 2, "set": {"channels": [4, 4]}},
    **{"epochs": 4, "batch_size": 5, "device": "cpu", "precision": "float32", "report": False},
}


@pytest.fixture(autouse=True)
def _copy_runs_and_change_defaults(_use_temporary_directories, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-1"), ".", dirs_exist_ok=True)
    select_recipe = settings.select_recipe

    def select_other_recipe(*arguments, **options):
        architecture, recipe = select_recipe(*arguments, **options)
        return architecture, replace(recipe, learning_rate=0.5, freeze=0.5)

    monkeypatch.setattr(settings, "select_recipe", select_other_recipe)
    monkeypatch.setitem(PRESETS, "hybrid-tiny", PRESETS["hybrid-small"])  # It has other stages.


def test_a_finished_run_is_reported_and_left_alone():
    before = Path("finished/run.json").read_bytes()
    result = lookthem.train("stripes", out="finished", resume=True, **OPTIONS)
    assert [row["epoch"] for row in result.history] == [1, 2, 3, 4]
    assert Path("finished/run.json").read_bytes() == before


def test_an_unfinished_run_ends_as_it_would_have():
    lookthem.train("stripes", out="unfinished", resume=True, **OPTIONS)
    actual, expected = (lookthem.load(run).model.state_dict() for run in ("unfinished", "finished"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-3)  # Processors round differently.


def test_a_resumed_run_keeps_its_data_format_and_a_new_run_does_not():
    for out, expected in (("unfinished", 1), ("unfinished", 1), ("new", 2)):
        options = OPTIONS | {"model": "pure-tiny", "set": {}} if out == "new" else OPTIONS
        lookthem.train("stripes", out=out, resume=True, **options)
        assert json.loads(Path(out, "run.json").read_text())["settings"]["data_format"] == expected


def test_migration_keeps_every_value_of_the_optimizer_state():
    saved = RunState.read(Path("unfinished/.unfinished/state.safetensors")).tensors
    model = lookthem.load("finished").model
    migrated = migrate_optimizer_state(saved, model)
    # Format 1's order: Muon's weights by shape, and Adam's parameters as the model lists them.
    momenta = [saved[name] for name in sorted(saved) if name.startswith("optimizer.momentum.")]
    for key, expected in (
        ("exp_avg", saved["optimizer.mean"]),
        ("exp_avg_sq", saved["optimizer.square"]),
        ("momentum_buffer", torch.cat([momentum.flatten() for momentum in momenta])),
    ):
        names = [f"optimizer.{name}.{key}" for name, _ in model.named_parameters()]
        actual = torch.cat([migrated[name].flatten() for name in names if name in migrated])
        assert expected.any() and torch.equal(actual, expected)
    assert migrated["optimizer.head.bias.step"] == saved["optimizer.steps"] > 0


def test_another_command_is_still_refused(monkeypatch):
    monkeypatch.setitem(PRESETS, "hybrid-tiny", HYBRID_TINY)
    with pytest.raises(lookthem.LookThemError, match="epochs was 4 and is now 5"):
        lookthem.train("stripes", out="unfinished", resume=True, **OPTIONS | {"epochs": 5})
