import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize("name", ["swap_attention", "language_model"])
def test_an_example_prints_both_results(name, capsys):
    load_example(name)["main"](steps=4)
    assert re.search(r"Softmax .*\d\.\d.*\nLog-ratio .*\d\.\d", capsys.readouterr().out)


def test_the_language_model_generates_the_pattern_that_it_learned():
    example = load_example("language_model")
    torch.manual_seed(0)
    model = example["LanguageModel"](use_softmax=False)
    pattern = b"aab"  # The byte after "a" depends on the one before it, so this needs the state.
    example["train_model"](model, torch.tensor(list(pattern * 100)), steps=30)
    assert model.generate(pattern, 297, temperature=0.01) == pattern * 100


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b"short", "at least")])
def test_the_language_model_rejects_an_unusable_file(tmp_path, content, message):
    path = tmp_path / "book.txt"
    if content:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message) as error:
        load_example("language_model")["main"](text=path)
    assert "book.txt" in str(error.value)


@pytest.mark.parametrize("page", ["layer.md", "integrations.md"])
def test_the_snippets_in_the_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    assert snippets
    exec("\n".join(snippets), {})
