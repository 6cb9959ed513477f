import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest


def test_export_reports_output_conflicts_and_missing_npm(run_cli, saved_model, monkeypatch):
    Path("existing.onnx").write_text("mine")
    assert "already exists" in run_cli("export", saved_model, "--out", "existing.onnx")[2]
    Path("existing").write_text("mine")
    assert "is a file" in run_cli("export", saved_model, "--format", "web", "--out", "existing")[2]
    assert Path("existing.onnx").read_text() == "mine"
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert "needs npm" in run_cli("export", saved_model, "--format", "web", "--offline")[2]


def test_export_names_the_packages_to_install(run_cli, saved_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnx onnxscript onnxruntime" in run_cli("export", saved_model)[2]


@pytest.mark.parametrize(("format", "out"), [("onnx", "page.html"), ("web", "model.onnx")])
def test_a_name_that_belongs_to_the_other_format_is_refused(
    run_cli, saved_model, tmp_path, format, out
):
    status, _, err = run_cli("export", saved_model, "--format", format, "--out", out)
    assert status == 1 and "is named for --format" in err
    assert not (tmp_path / out).exists()


def test_export_says_why_python_3_15_cannot_export(run_cli, saved_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("lookthem.exporting.onnx.sys", SimpleNamespace(version_info=(3, 15)))
    status, _, err = run_cli("export", saved_model)
    assert status == 1
    assert "onnxruntime, which has no build for Python 3.15" in err
