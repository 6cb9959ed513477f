from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "tour.ipynb"


def test_the_notebook_runs_and_draws_its_pictures(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    text = NOTEBOOK.read_text(encoding="utf-8")
    assert text.count("STEPS = 300") == 1
    notebook = nbformat.reads(text.replace("STEPS = 300", "STEPS = 2"), as_version=4)
    NotebookClient(notebook, timeout=600).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 3
    assert any("Test accuracy" in output.get("text", "") for output in outputs)
